//! Route files, in the words of `ip route`, `ip neighbour` and `ip address`.

use super::ranked::Origin;
use super::routes::Routes;
use super::target::{Interface, Target, Way};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::collections::HashSet;
use std::io::{self, BufRead};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const MAX_LINE: usize = 1 << 16;
const MAX_WAYS: usize = 256;

/// The port that is named `name`: as it was given, by its device or pipe, or by its index.
pub fn find_port<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Result<usize> {
    let is_it = |known: &str| {
        let bare = known.split(',').next().unwrap_or(known);
        [known, bare, bare.split_once(':').map_or(bare, |(_, short)| short)].contains(&name)
    };
    let mut found =
        names.clone().enumerate().filter(|(_, known)| is_it(known)).map(|(index, _)| index);
    match (found.next(), found.next(), name.parse()) {
        (Some(only), None, _) => Ok(only),
        (None, _, Ok(index)) if index < names.clone().count() => Ok(index),
        (first, ..) => {
            let all: Vec<_> =
                names.enumerate().map(|(index, name)| format!("{index} ({name})")).collect();
            let cause = if first.is_some() {
                "several ports have that name"
            } else {
                "there is no such port"
            };
            Err(Error::new(format!("`{name}`"), cause)
                .fix(format!("choose from {}", all.join(", "))))
        }
    }
}

struct Words<'line>(std::iter::Peekable<std::str::SplitWhitespace<'line>>);

impl<'line> Words<'line> {
    /// Takes the next word if it is one of `keywords`, in any case.
    fn keyword(&mut self, keywords: &[&'static str]) -> Option<&'static str> {
        let found = keywords
            .iter()
            .copied()
            .find(|keyword| self.0.peek().is_some_and(|word| word.eq_ignore_ascii_case(keyword)));
        found.inspect(|_| _ = self.0.next())
    }

    fn word(&mut self, what: &str) -> Result<&'line str> {
        self.0
            .next()
            .ok_or_else(|| Error::new("the line", format!("it ends where {what} should follow")))
    }

    fn value<T: FromStr>(&mut self, what: &str) -> Result<T> {
        let word = self.word(what)?;
        word.parse().map_err(|_| Error::new(format!("`{word}`"), format!("that is not {what}")))
    }

    fn port(&mut self, interfaces: &[Interface]) -> Result<usize> {
        find_port(interfaces.iter().map(|interface| interface.name.as_str()), self.word("a port")?)
    }

    fn finish(&mut self, known: &str) -> Result<()> {
        self.0.next().map_or(Ok(()), |word| {
            Err(Error::new(format!("`{word}`"), "that word is unknown here")
                .fix(format!("use {known}")))
        })
    }
}

fn lacks(what: &str, example: &str) -> Error {
    Error::new("the line", format!("it has no {what}")).fix(format!("write it like {example}"))
}

/// What one line says.
enum Statement {
    Address { port: usize, address: IpAddr, subnet: Prefix },
    Neighbour { port: usize, address: IpAddr, mac: Mac },
    Route { prefix: Prefix, metric: u32, target: Target },
}

/// Reads up to the next LF, CR LF or lone CR, or until the line is too long. Returns false at the end.
fn next_line(file: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    while line.len() < MAX_LINE {
        let bytes = file.fill_buf()?;
        let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
            if bytes.is_empty() {
                break;
            }
            let len = bytes.len();
            line.extend(bytes);
            file.consume(len);
            continue;
        };
        let is_carriage_return = bytes[end] == b'\r';
        line.extend(&bytes[..end]);
        file.consume(end + 1);
        if is_carriage_return && file.fill_buf()?.first() == Some(&b'\n') {
            file.consume(1);
        }
        return Ok(true);
    }
    Ok(!line.is_empty())
}

impl Routes {
    /// Adds the routes, neighbours and addresses of a file, and commits them. `name` is for errors.
    pub fn load(&mut self, name: &str, file: impl BufRead) -> Result<()> {
        let mut parser =
            Parser { interfaces: self.interfaces().to_vec(), neighbours: self.fixed_neighbours() };
        parser.read(name, file, |statement| self.apply(statement))?;
        self.commit()
    }

    /// Has the contents of a file take the place of all that was loaded or added. If the file has a
    /// mistake, nothing changes. Returns whether a neighbour was taken out.
    pub(super) fn load_again(&mut self, name: &str, file: &[u8]) -> Result<bool> {
        let mut interfaces = self.interfaces().to_vec();
        for (interface, added) in interfaces.iter_mut().zip(&self.added_addresses) {
            interface.addresses.retain(|address| !added.contains(address));
        }
        let mut parser = Parser { interfaces, neighbours: HashSet::new() };
        parser.clone().read(name, file, |_| Ok(()))?;
        self.reload(&[Origin::Static], |routes| {
            parser.read(name, file, |statement| routes.apply(statement))
        })?;
        for (added, interface) in self.added_addresses.iter_mut().zip(&parser.interfaces) {
            added.retain(|address| interface.addresses.contains(address));
        }
        let snapshot = self.edit();
        let before = snapshot.neighbours.len();
        snapshot.interfaces = parser.interfaces;
        snapshot.neighbours.retain(|key, it| !it.fixed || parser.neighbours.contains(key));
        Ok(snapshot.neighbours.len() < before)
    }

    fn fixed_neighbours(&self) -> HashSet<(usize, IpAddr)> {
        let fixed = self.snapshot().neighbours.iter().filter(|(_, neighbour)| neighbour.fixed);
        fixed.map(|(key, _)| *key).collect()
    }

    fn apply(&mut self, statement: Statement) -> Result<()> {
        match statement {
            Statement::Address { port, address, subnet } => {
                self.add_address(port, address, subnet)?
            }
            Statement::Neighbour { port, address, mac } => self.add_neighbour(port, address, mac),
            Statement::Route { prefix, metric, target } => self.add(prefix, metric, target)?,
        }
        self.commit_now_and_then()
    }
}

/// Keeps what earlier lines have said, by which a later one may leave out its port.
#[derive(Clone)]
struct Parser {
    interfaces: Vec<Interface>,
    neighbours: HashSet<(usize, IpAddr)>,
}

impl Parser {
    fn read(
        &mut self,
        name: &str,
        mut file: impl BufRead,
        mut apply: impl FnMut(Statement) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        let mut number = 0;
        while next_line(&mut file, &mut bytes)
            .map_err(|error| Error::io(name, "read it", &error))?
        {
            number += 1;
            let text = String::from_utf8_lossy(&bytes);
            let line = text.trim_start_matches('\u{feff}').trim();
            let statement = if bytes.len() >= MAX_LINE || bytes.contains(&0) {
                Err(Error::new("the file", "it is not lines of text").fix("save it as UTF-8"))
            } else {
                self.read_line(line.split(['#', ';']).next().unwrap_or_default())
            };
            let outcome = statement.and_then(|statement| statement.map_or(Ok(()), &mut apply));
            outcome.map_err(|error| {
                let shown: String = line.chars().take(200).collect();
                Error::new(format!("{name}:{number}"), format!("{error}\n  {number} | {shown}"))
            })?;
        }
        Ok(())
    }

    fn read_line(&mut self, line: &str) -> Result<Option<Statement>> {
        let mut words = Words(line.split_whitespace().peekable());
        if words.0.peek().is_none() {
            return Ok(None);
        }
        words.keyword(&["ip"]);
        let ipv6 = words.keyword(&["-4", "-6"]).map(|family| family == "-6");
        let object = words.keyword(&["route", "neighbour", "neighbor", "neigh", "address", "addr"]);
        words.keyword(&["add", "replace"]);
        let statement = match object {
            None | Some("route") => self.read_route(words, ipv6),
            Some("address" | "addr") => self.read_address(words),
            Some(_) => self.read_neighbour(words),
        };
        statement.map(Some)
    }

    fn read_address(&mut self, mut words: Words<'_>) -> Result<Statement> {
        let text = words.word("an address")?;
        let address = text.split('/').next().and_then(|address| address.parse().ok());
        let (address, subnet) = address
            .zip(text.parse().ok())
            .ok_or_else(|| Error::new(format!("`{text}`"), "that is not an address"))?;
        words.keyword(&["dev"]).ok_or_else(|| lacks("port", "address 198.18.0.1/24 dev 0"))?;
        let port = words.port(&self.interfaces)?;
        words.finish("dev")?;
        self.interfaces[port].addresses.push((address, subnet));
        Ok(Statement::Address { port, address, subnet })
    }

    fn read_neighbour(&mut self, mut words: Words<'_>) -> Result<Statement> {
        let address = words.value("an address")?;
        let mut port = None;
        let mut mac = None::<Mac>;
        while let Some(keyword) = words.keyword(&["dev", "lladdr", "nud", "permanent"]) {
            match keyword {
                "dev" => port = Some(words.port(&self.interfaces)?),
                "lladdr" => mac = Some(words.value("an Ethernet address")?),
                _ => {}
            }
        }
        words.finish("dev and lladdr")?;
        let example = "neighbour 198.18.0.2 dev 0 lladdr 02:00:00:00:00:02";
        let port =
            port.or_else(|| self.port_towards(address)).ok_or_else(|| lacks("port", example))?;
        let mac = mac.ok_or_else(|| lacks("lladdr", example))?;
        self.neighbours.insert((port, address));
        Ok(Statement::Neighbour { port, address, mac })
    }

    fn port_towards(&self, address: IpAddr) -> Option<usize> {
        let has = |interface: &Interface| {
            interface.addresses.iter().any(|(_, subnet)| subnet.contains(address))
        };
        let known =
            || (0..self.interfaces.len()).find(|&port| self.neighbours.contains(&(port, address)));
        self.interfaces.iter().position(has).or_else(known)
    }

    fn read_route(&self, mut words: Words<'_>, ipv6: Option<bool>) -> Result<Statement> {
        let kind = words.keyword(&["blackhole", "unreachable", "prohibit", "unicast"]);
        let prefix = words
            .keyword(&["default"])
            .is_none()
            .then(|| read_prefix(words.word("a prefix")?))
            .transpose()?;
        let mut metric = 0;
        let mut mtu = None;
        let mut ways = vec![(None, None::<IpAddr>, 1)];
        let keywords = [
            "via", "dev", "nexthop", "weight", "metric", "mtu", "onlink", "linkdown", "proto",
            "scope", "src", "pref",
        ];
        while let Some(keyword) = words.keyword(&keywords) {
            let last = ways.len() - 1;
            match keyword {
                "via" => {
                    words.keyword(&["inet", "inet6"]);
                    ways[last].1 = Some(words.value("an address")?);
                }
                "dev" => ways[last].0 = Some(words.port(&self.interfaces)?),
                "nexthop" if ways[last].0.is_some() || ways[last].1.is_some() => {
                    ways.push((None, None, 1))
                }
                "weight" => {
                    ways[last].2 =
                        words.value::<std::num::NonZero<u16>>("a weight from 1 on")?.get()
                }
                "metric" => metric = words.value("a number")?,
                "mtu" => mtu = Some(words.value::<u16>("an MTU")?.max(68).into()),
                "nexthop" | "onlink" | "linkdown" => {}
                _ => _ = words.word("a value")?,
            }
        }
        words.finish("via, dev, nexthop, weight, metric or mtu")?;
        if ways.len() > MAX_WAYS {
            return Err(Error::new("the route", format!("it has more than {MAX_WAYS} next hops")));
        }
        if let Some(prefix) = prefix.filter(|it| ipv6 == Some(it.network().is_ipv4())) {
            return Err(Error::new(prefix, "it is not of the family that the line names"));
        }
        let ipv6 = ipv6.unwrap_or(ways[0].1.is_some_and(|gateway| gateway.is_ipv6()));
        let anywhere: IpAddr =
            if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let way = |&(port, gateway, weight): &(Option<usize>, Option<IpAddr>, u16)| {
            let port = port
                .or_else(|| self.port_towards(gateway?))
                .ok_or_else(|| lacks("port", "198.19.0.0/16 via 198.18.0.2 dev 0"))?;
            Ok(Way { port, gateway, weight, mtu })
        };
        let target = match kind {
            Some("blackhole") => Target::Blackhole,
            Some("unreachable") => Target::Unreachable,
            Some("prohibit") => Target::Prohibit,
            _ => Target::Via(ways.iter().map(way).collect::<Result<_>>()?),
        };
        let prefix = prefix.or(Prefix::new(anywhere, 0)).unwrap_or(anywhere.into());
        Ok(Statement::Route { prefix, metric, target })
    }
}

fn read_prefix(text: &str) -> Result<Prefix> {
    let prefix: Prefix = text.parse().map_err(|error| Error::new(format!("`{text}`"), error))?;
    if text.split('/').next().and_then(|address| address.parse().ok()) == Some(prefix.network()) {
        Ok(prefix)
    } else {
        Err(Error::new(format!("`{text}`"), "it has bits beyond its length")
            .fix(format!("write {prefix}")))
    }
}
