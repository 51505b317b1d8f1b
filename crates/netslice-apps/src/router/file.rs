//! Route files, in the words of `ip route`, `ip neighbour` and `ip address`.

use super::routes::Routes;
use super::target::{Interface, Target, Way};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::io::{BufRead, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const MAX_LINE: u64 = 1 << 16;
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

impl Routes {
    /// Adds the routes, neighbours and addresses of a file, and commits them. `name` is for errors.
    pub fn load(&mut self, name: &str, mut file: impl BufRead) -> Result<()> {
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            if (&mut file)
                .take(MAX_LINE)
                .read_until(b'\n', &mut bytes)
                .map_err(|error| Error::io(name, "read it", &error))?
                == 0
            {
                break;
            }
            let text = String::from_utf8_lossy(&bytes);
            let line = text.trim_start_matches('\u{feff}').trim();
            let outcome = match bytes.len() as u64 == MAX_LINE || bytes.contains(&0) {
                true => {
                    Err(Error::new("the file", "it is not lines of text").fix("save it as UTF-8"))
                }
                false => self.read_line(line.split(['#', ';']).next().unwrap_or_default()),
            };
            let shown = || {
                line.chars()
                    .take(200)
                    .map(|letter| if letter.is_control() { ' ' } else { letter })
                    .collect::<String>()
            };
            outcome.map_err(|error| {
                Error::new(format!("{name}:{number}"), format!("{error}\n  {number} | {}", shown()))
            })?;
            self.commit_now_and_then()?;
        }
        self.commit()
    }

    fn read_line(&mut self, line: &str) -> Result<()> {
        let mut words = Words(line.split_whitespace().peekable());
        if words.0.peek().is_none() {
            return Ok(());
        }
        words.keyword(&["ip"]);
        let ipv6 = words.keyword(&["-4", "-6"]).map(|family| family == "-6");
        let object = words.keyword(&["route", "neighbour", "neighbor", "neigh", "address", "addr"]);
        words.keyword(&["add", "replace"]);
        match object {
            None | Some("route") => self.read_route(words, ipv6),
            Some("address" | "addr") => {
                let text = words.word("an address")?;
                let address = text
                    .split('/')
                    .next()
                    .and_then(|address| address.parse().ok())
                    .zip(text.parse().ok());
                let (address, subnet) = address
                    .ok_or_else(|| Error::new(format!("`{text}`"), "that is not an address"))?;
                words
                    .keyword(&["dev"])
                    .ok_or_else(|| lacks("port", "address 198.18.0.1/24 dev 0"))?;
                let port = words.port(self.interfaces())?;
                words.finish("dev").and_then(|()| self.add_address(port, address, subnet))
            }
            Some(_) => self.read_neighbour(words),
        }
    }

    fn read_neighbour(&mut self, mut words: Words<'_>) -> Result<()> {
        let (address, mut port, mut mac) = (words.value("an address")?, None, None::<Mac>);
        while let Some(keyword) = words.keyword(&["dev", "lladdr", "nud", "permanent"]) {
            match keyword {
                "dev" => port = Some(words.port(self.interfaces())?),
                "lladdr" => mac = Some(words.value("an Ethernet address")?),
                _ => {}
            }
        }
        words.finish("dev and lladdr")?;
        let example = "neighbour 198.18.0.2 dev 0 lladdr 02:00:00:00:00:02";
        let port =
            port.or_else(|| self.port_towards(address)).ok_or_else(|| lacks("port", example))?;
        self.add_neighbour(port, address, mac.ok_or_else(|| lacks("lladdr", example))?);
        Ok(())
    }

    fn port_towards(&self, address: IpAddr) -> Option<usize> {
        let has = |interface: &Interface| {
            interface.addresses.iter().any(|(_, subnet)| subnet.contains(address))
        };
        let known = || {
            (0..self.interfaces().len())
                .find(|&port| self.snapshot().neighbours.contains_key(&(port, address)))
        };
        self.interfaces().iter().position(has).or_else(known)
    }

    fn read_route(&mut self, mut words: Words<'_>, ipv6: Option<bool>) -> Result<()> {
        let kind = words.keyword(&["blackhole", "unreachable", "prohibit", "unicast"]);
        let prefix = words
            .keyword(&["default"])
            .is_none()
            .then(|| read_prefix(words.word("a prefix")?))
            .transpose()?;
        let (mut metric, mut mtu, mut ways) = (0, None, vec![(None, None::<IpAddr>, 1)]);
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
                "dev" => ways[last].0 = Some(words.port(self.interfaces())?),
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
        self.add(prefix.or(Prefix::new(anywhere, 0)).unwrap_or(anywhere.into()), metric, target)
    }
}

fn read_prefix(text: &str) -> Result<Prefix> {
    let prefix: Prefix = text.parse().map_err(|error| Error::new(format!("`{text}`"), error))?;
    match text.split('/').next().and_then(|address| address.parse().ok()) == Some(prefix.network())
    {
        true => Ok(prefix),
        false => Err(Error::new(format!("`{text}`"), "it has bits beyond its length")
            .fix(format!("write {prefix}"))),
    }
}
