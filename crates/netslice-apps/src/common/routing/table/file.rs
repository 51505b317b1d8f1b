//! Parsing route files, which have the syntax of `ip route`, `ip neighbour` and `ip address`.

use super::rib::Origin;
use super::routes::Routes;
use super::target::{Interface, NeighbourKey, Target, Way};
use crate::common::port_name::find_port;
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZero;
use std::str::FromStr;

const MAX_LINE: usize = 1 << 16;
const MAX_NEXT_HOPS: usize = 256;
/// The least MTU of IPv4 (RFC 791).
const MIN_MTU: u16 = 68;
const ROUTE_KEYWORDS: [&str; 12] = [
    "via", "dev", "nexthop", "weight", "metric", "mtu", "onlink", "linkdown", "proto", "scope",
    "src", "pref",
];

/// The words of a line that have not been read yet.
struct Words<'line>(std::iter::Peekable<std::str::SplitWhitespace<'line>>);

impl<'line> Words<'line> {
    /// Takes the next word if it is one of `keywords`, in any case.
    fn keyword(&mut self, keywords: &[&'static str]) -> Option<&'static str> {
        let word = self.0.peek()?;
        let keyword = keywords.iter().find(|keyword| word.eq_ignore_ascii_case(keyword))?;
        self.0.next();
        Some(keyword)
    }

    /// Takes the next word. `what` describes it for the error, as in "an address".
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

    /// Refuses any further word. `known` lists the keywords that could have followed.
    fn finish(&mut self, known: &str) -> Result<()> {
        let Some(word) = self.0.next() else { return Ok(()) };
        Err(Error::new(format!("`{word}`"), "that word is unknown here")
            .fix(format!("use {known}")))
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

/// A next hop as a line gives it, perhaps without its port.
struct ParsedHop {
    port: Option<usize>,
    gateway: Option<IpAddr>,
    weight: u16,
}

impl ParsedHop {
    const EMPTY: ParsedHop = ParsedHop { port: None, gateway: None, weight: 1 };
}

/// What follows the prefix of a route.
struct RouteOptions {
    /// Never empty.
    hops: Vec<ParsedHop>,
    metric: u32,
    mtu: Option<usize>,
}

/// The lines of `text`, which end in LF, CR LF or a lone CR.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split('\r'))
}

impl Routes {
    /// Adds the routes, neighbours and addresses in the text of a route file, and commits them.
    /// `name` is for errors.
    pub fn load(&mut self, name: &str, text: &str) -> Result<()> {
        let mut parser = Parser {
            interfaces: self.interfaces().to_vec(),
            neighbours: self.permanent_neighbours(),
        };
        parser.read(name, text, |statement| self.apply(statement))?;
        self.commit()
    }

    /// Replaces all that was loaded or added by what `text` says. If the text has a mistake, nothing
    /// changes. Returns whether a neighbour was removed.
    pub(crate) fn load_again(&mut self, name: &str, text: &str) -> Result<bool> {
        let mut interfaces = self.interfaces().to_vec();
        for (interface, added) in interfaces.iter_mut().zip(&self.added_addresses) {
            interface.addresses.retain(|address| !added.contains(address));
        }
        let mut parser = Parser { interfaces, neighbours: HashSet::new() };
        // A dry run finds mistakes before anything is changed.
        parser.clone().read(name, text, |_| Ok(()))?;
        self.reload(&[Origin::Static], |routes| {
            parser.read(name, text, |statement| routes.apply(statement))
        })?;
        for (added, interface) in self.added_addresses.iter_mut().zip(&parser.interfaces) {
            added.retain(|address| interface.addresses.contains(address));
        }
        let snapshot = self.edit();
        let before = snapshot.neighbours.len();
        snapshot.interfaces = parser.interfaces;
        snapshot.neighbours.retain(|key, it| !it.permanent || parser.neighbours.contains(key));
        Ok(snapshot.neighbours.len() < before)
    }

    fn permanent_neighbours(&self) -> HashSet<NeighbourKey> {
        let permanent = self.draft().neighbours.iter().filter(|(_, it)| it.permanent);
        permanent.map(|(key, _)| *key).collect()
    }

    fn apply(&mut self, statement: Statement) -> Result<()> {
        match statement {
            Statement::Address { port, address, subnet } => {
                self.add_address(port, address, subnet)?
            }
            Statement::Neighbour { port, address, mac } => self.add_neighbour(port, address, mac),
            Statement::Route { prefix, metric, target } => self.add(prefix, metric, target)?,
        }
        self.commit_if_due(super::routes::MAIN)
    }
}

/// Remembers the addresses and neighbours of earlier lines, so that a later line may omit its port.
#[derive(Clone)]
struct Parser {
    interfaces: Vec<Interface>,
    neighbours: HashSet<NeighbourKey>,
}

impl Parser {
    fn read(
        &mut self,
        name: &str,
        text: &str,
        mut apply: impl FnMut(Statement) -> Result<()>,
    ) -> Result<()> {
        for (index, line) in lines(text).enumerate() {
            let outcome = match self.read_line(line) {
                Ok(Some(statement)) => apply(statement),
                Ok(None) => Ok(()),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                let number = index + 1;
                let shown: String = line.trim().chars().take(200).collect();
                let cause = format!("{error}\n  {number} | {shown}");
                return Err(Error::new(format!("{name}:{number}"), cause));
            }
        }
        Ok(())
    }

    /// `None` for a line that is empty or only a comment.
    fn read_line(&mut self, line: &str) -> Result<Option<Statement>> {
        if line.len() >= MAX_LINE || line.contains('\0') {
            return Err(Error::new("the file", "it is not lines of text").fix("save it as UTF-8"));
        }
        // Files that were concatenated have a zero-width U+FEFF where each of them began.
        let line = line.trim_start_matches('\u{feff}');
        let line = line.split(['#', ';']).next().unwrap_or_default();
        if line.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error::new("the line", "it has bytes that are not UTF-8")
                .fix("save the file as UTF-8"));
        }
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

    /// The port whose subnet has `address`, or else the one that has it as a neighbour.
    fn port_towards(&self, address: IpAddr) -> Option<usize> {
        let has = |interface: &Interface| {
            interface.addresses.iter().any(|(_, subnet)| subnet.contains(address))
        };
        let known =
            || (0..self.interfaces.len()).find(|&port| self.neighbours.contains(&(port, address)));
        self.interfaces.iter().position(has).or_else(known)
    }

    /// `ipv6` is the family that `-4` or `-6` has named.
    fn read_route(&self, mut words: Words<'_>, ipv6: Option<bool>) -> Result<Statement> {
        let kind = words.keyword(&["blackhole", "unreachable", "prohibit", "unicast"]);
        let prefix = match words.keyword(&["default"]) {
            Some(_) => None,
            None => Some(read_prefix(words.word("a prefix")?)?),
        };
        let options = self.read_route_options(words)?;
        if let Some(prefix) = prefix
            && ipv6.is_some_and(|ipv6| ipv6 != prefix.network().is_ipv6())
        {
            return Err(Error::new(prefix, "it is not of the family that the line names"));
        }
        let target = match kind {
            Some("blackhole") => Target::Blackhole,
            Some("unreachable") => Target::Unreachable,
            Some("prohibit") => Target::Prohibit,
            _ => Target::Via(self.next_hops(&options)?),
        };
        let has_ipv6_gateway = options.hops[0].gateway.is_some_and(|gateway| gateway.is_ipv6());
        let prefix = prefix.unwrap_or_else(|| default_route(ipv6.unwrap_or(has_ipv6_gateway)));
        Ok(Statement::Route { prefix, metric: options.metric, target })
    }

    fn read_route_options(&self, mut words: Words<'_>) -> Result<RouteOptions> {
        let mut options = RouteOptions { hops: Vec::with_capacity(1), metric: 0, mtu: None };
        let mut hop = ParsedHop::EMPTY;
        while let Some(keyword) = words.keyword(&ROUTE_KEYWORDS) {
            match keyword {
                "via" => {
                    words.keyword(&["inet", "inet6"]);
                    hop.gateway = Some(words.value("an address")?);
                }
                "dev" => hop.port = Some(words.port(&self.interfaces)?),
                "nexthop" if hop.port.is_some() || hop.gateway.is_some() => {
                    options.hops.push(hop);
                    hop = ParsedHop::EMPTY;
                }
                "weight" => hop.weight = words.value::<NonZero<u16>>("a weight from 1 on")?.get(),
                "metric" => options.metric = words.value("a number")?,
                "mtu" => options.mtu = Some(words.value::<u16>("an MTU")?.max(MIN_MTU).into()),
                "nexthop" | "onlink" | "linkdown" => {}
                // `ip route show` prints the other keywords, whose values do not matter here.
                _ => _ = words.word("a value")?,
            }
        }
        words.finish("via, dev, nexthop, weight, metric or mtu")?;
        options.hops.push(hop);
        if options.hops.len() > MAX_NEXT_HOPS {
            let cause = format!("it has more than {MAX_NEXT_HOPS} next hops");
            return Err(Error::new("the route", cause));
        }
        Ok(options)
    }

    fn next_hops(&self, options: &RouteOptions) -> Result<Vec<Way>> {
        let mut hops = Vec::with_capacity(options.hops.len());
        for &ParsedHop { port, gateway, weight } in &options.hops {
            let Some(port) = port.or_else(|| self.port_towards(gateway?)) else {
                return Err(lacks("port", "198.19.0.0/16 via 198.18.0.2 dev 0"));
            };
            hops.push(Way { port, gateway, weight, mtu: options.mtu });
        }
        Ok(hops)
    }
}

fn default_route(ipv6: bool) -> Prefix {
    let any: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    Prefix::new(any, 0).unwrap_or(any.into())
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
