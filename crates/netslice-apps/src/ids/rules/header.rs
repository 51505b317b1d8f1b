//! Parses and matches a rule's header: its protocol, addresses and ports, and the variables for
//! those.

use super::text::{Parsed, integer, negation, split_outside};
use super::{Scope, SkipReason};
use crate::common::app_layer::App;
use netslice::wire::{FlowKey, Prefix, protocol};
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

const MAX_NESTING: usize = 16;

const DEFAULTS: [(&str, &str); 29] = [
    ("HOME_NET", "[10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,fc00::/7]"),
    ("EXTERNAL_NET", "!$HOME_NET"),
    ("AIM_SERVERS", "$EXTERNAL_NET"),
    ("DC_SERVERS", "$HOME_NET"),
    ("DNS_SERVERS", "$HOME_NET"),
    ("HTTP_SERVERS", "$HOME_NET"),
    ("SIP_SERVERS", "$HOME_NET"),
    ("SMTP_SERVERS", "$HOME_NET"),
    ("SQL_SERVERS", "$HOME_NET"),
    ("SSH_SERVERS", "$HOME_NET"),
    ("TELNET_SERVERS", "$HOME_NET"),
    ("DNP3_CLIENT", "$HOME_NET"),
    ("DNP3_SERVER", "$HOME_NET"),
    ("MODBUS_CLIENT", "$HOME_NET"),
    ("MODBUS_SERVER", "$HOME_NET"),
    ("ENIP_CLIENT", "$HOME_NET"),
    ("ENIP_SERVER", "$HOME_NET"),
    ("HTTP_PORTS", "80"),
    ("FILE_DATA_PORTS", "[$HTTP_PORTS,110,143]"),
    ("SHELLCODE_PORTS", "!80"),
    ("DNP3_PORTS", "20000"),
    ("FTP_PORTS", "21"),
    ("MODBUS_PORTS", "502"),
    ("ORACLE_PORTS", "1521"),
    ("SIP_PORTS", "[5060,5061]"),
    ("SSH_PORTS", "22"),
    ("TEREDO_PORTS", "3544"),
    ("GENEVE_PORTS", "6081"),
    ("VXLAN_PORTS", "4789"),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Addresses,
    Ports,
}

/// Sorted, disjoint, inclusive ranges of ports or of addresses. IPv4 is mapped into IPv6.
type Ranges = Arc<[(u128, u128)]>;

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn union(mut ranges: Vec<(u128, u128)>) -> Vec<(u128, u128)> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| {
        let touches = next.0 <= last.1.saturating_add(1);
        if touches {
            last.1 = last.1.max(next.1);
        }
        touches
    });
    ranges
}

fn complement(ranges: &[(u128, u128)]) -> Vec<(u128, u128)> {
    let starts = [Some(0)].into_iter().chain(ranges.iter().map(|range| range.1.checked_add(1)));
    let ends = ranges.iter().map(|range| range.0.checked_sub(1)).chain([Some(u128::MAX)]);
    starts.zip(ends).filter_map(|(start, end)| start.zip(end)).collect()
}

fn range(text: &str, kind: Kind) -> Parsed<(u128, u128)> {
    let port = |text: &str, open| {
        if text.trim().is_empty() { Ok(open) } else { integer::<u16>(text).map(u128::from) }
    };
    let address =
        |text: &str| text.trim().parse().map(bits).map_err(|_| format!("`{text}` is no address"));
    let (first, last) = match (kind, text.split_once(if kind == Kind::Ports { ':' } else { '-' })) {
        (Kind::Ports, Some((first, last))) => (port(first, 0)?, port(last, 65_535)?),
        (Kind::Ports, None) => (port(text, 0)?, port(text, 0)?),
        (Kind::Addresses, Some((first, last))) => (address(first)?, address(last)?),
        (Kind::Addresses, None) => {
            let net: Prefix =
                text.parse().map_err(|_| format!("`{text}` is no address or network"))?;
            let fixed = u32::from(net.bits()) + if net.network().is_ipv4() { 96 } else { 0 };
            (bits(net.network()), bits(net.network()) | u128::MAX.checked_shr(fixed).unwrap_or(0))
        }
    };
    if first <= last { Ok((first, last)) } else { Err(format!("`{text}` runs backwards")) }
}

pub struct Variables {
    values: HashMap<String, String>,
    /// A cache, so that rules share their sets and nested variables are resolved once.
    known: HashMap<(Kind, String), Ranges>,
}

impl Variables {
    pub fn new() -> Self {
        Variables {
            values: DEFAULTS.map(|(name, value)| (name.into(), value.into())).into(),
            known: HashMap::new(),
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.values.insert(name.to_uppercase(), value.into());
        self.known.clear();
    }

    /// Fails unless the variable is a valid set of ports or of addresses.
    pub fn check(&mut self, name: &str) -> Parsed<()> {
        let ports = self.ranges(&format!("${name}"), Kind::Ports, 0).map(drop);
        let addresses = self.ranges(&format!("${name}"), Kind::Addresses, 0).map(drop);
        // If it is neither, the name suggests which error is the helpful one.
        if name.to_uppercase().contains("PORT") { addresses.or(ports) } else { ports.or(addresses) }
    }

    fn ranges(&mut self, text: &str, kind: Kind, depth: usize) -> Parsed<Ranges> {
        if let Some(known) = self.known.get(&(kind, text.into())) {
            return Ok(Arc::clone(known));
        }
        if depth > MAX_NESTING {
            return Err("lists or variables are nested too deeply, or refer to themselves".into());
        }
        let ranges: Ranges = if let (true, rest) = negation(text) {
            complement(&self.ranges(rest, kind, depth + 1)?).into()
        } else if let Some(name) = text.strip_prefix('$') {
            let Some(value) = self.values.get(&name.to_uppercase()) else {
                return Err(format!("${name} is not set; use --var {name}=…"));
            };
            self.ranges(&format!("[{value}]"), kind, depth + 1)?
        } else if text.eq_ignore_ascii_case("any") {
            [(0, u128::MAX)].into()
        } else if text.starts_with('[') {
            self.list(text, kind, depth)?.into()
        } else {
            [range(text, kind)?].into()
        };
        self.known.insert((kind, text.into()), Arc::clone(&ranges));
        Ok(ranges)
    }

    /// Resolves a list to the union of its plain members, less its negated ones. A list without
    /// plain members starts from everything.
    fn list(&mut self, text: &str, kind: Kind, depth: usize) -> Parsed<Vec<(u128, u128)>> {
        let inner = text[1..].strip_suffix(']').ok_or("a `[` is not closed")?;
        let members = split_outside(inner, |letter| letter == ',');
        if members.is_empty() {
            return Err("a list is empty".into());
        }
        let mut wanted = None::<Vec<_>>;
        let mut unwanted = Vec::new();
        for (negated, member) in members.into_iter().map(negation) {
            let list = if negated { &mut unwanted } else { wanted.get_or_insert_default() };
            list.extend(self.ranges(member, kind, depth + 1)?.iter());
        }
        if let Some(wanted) = wanted {
            unwanted.extend(complement(&union(wanted)));
        }
        Ok(complement(&union(unwanted)))
    }

    /// Whether a field that has been resolved has a `!`, also through its variables.
    fn has_negation(&self, text: &str) -> bool {
        let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
        let name = |rest: &str| rest.split(|it| !is_in_name(it)).next().map(str::to_uppercase);
        let mut texts = vec![text];
        let mut seen = HashSet::new();
        while let Some(text) = texts.pop() {
            if text.contains('!') {
                return true;
            }
            let names =
                text.split('$').skip(1).filter_map(name).filter(|it| seen.insert(it.clone()));
            texts.extend(names.filter_map(|name| self.values.get(&name)).map(String::as_str));
        }
        false
    }

    /// Resolves one field of a header. Returns `None` if the field matches everything.
    fn set_of(&mut self, text: &str, kind: Kind) -> Result<Option<Ranges>, SkipReason> {
        let (keyword, last) =
            if kind == Kind::Ports { ("ports", 65_535) } else { ("addresses", u128::MAX) };
        let ranges = self.ranges(text, kind, 0).map_err(|cause| SkipReason::new(keyword, cause))?;
        match ranges.first() {
            Some(&(0, end)) if end >= last => Ok(None),
            Some(&(start, _)) if start <= last => Ok(Some(ranges)),
            _ => Err(SkipReason::new(keyword, format!("`{text}` matches nothing"))),
        }
    }
}

#[derive(Clone, Default)]
pub struct Header {
    /// The IP protocol, or `None` for any. ICMP includes ICMPv6.
    pub protocol: Option<u8>,
    pub app: Option<App>,
    /// Suricata tests such a rule on each packet, even if it has no other condition.
    pub negates_addresses: bool,
    both_ways: bool,
    /// The source's addresses and ports, and then the destination's. `None` matches everything.
    sets: [Option<Ranges>; 4],
}

impl Header {
    /// Parses the words after the action.
    pub fn parse(words: &[&str], variables: &mut Variables) -> Result<(Self, Scope), SkipReason> {
        let &[name, from, from_ports, arrow @ ("->" | "<>"), to, to_ports] = words else {
            return Err(SkipReason::new("header", "write it like `alert tcp any any -> any 80`"));
        };
        let tcp = Some(protocol::TCP);
        let (protocol, app, scope) = match name.to_lowercase().as_str() {
            "ip" => (None, None, Scope::Either),
            "tcp" => (tcp, None, Scope::Either),
            "tcp-pkt" => (tcp, None, Scope::Packets),
            "tcp-stream" => (tcp, None, Scope::Streams),
            "udp" => (Some(protocol::UDP), None, Scope::Either),
            "icmp" => (Some(protocol::ICMP), None, Scope::Either),
            "dns" => (None, Some(App::Dns), Scope::Either),
            other => match App::named(other).filter(|&app| app != App::Unknown) {
                Some(app) => (tcp, Some(app), Scope::Either),
                None => {
                    return Err(SkipReason::new(
                        format!("protocol {other}"),
                        "it is not supported",
                    ));
                }
            },
        };
        let sets = [
            variables.set_of(from, Kind::Addresses)?,
            variables.set_of(from_ports, Kind::Ports)?,
            variables.set_of(to, Kind::Addresses)?,
            variables.set_of(to_ports, Kind::Ports)?,
        ];
        let negates_addresses = variables.has_negation(from) || variables.has_negation(to);
        Ok((Header { protocol, app, negates_addresses, both_ways: arrow == "<>", sets }, scope))
    }

    /// Whether a packet with the flow key `key` matches. The caller tests the application protocol.
    #[inline]
    pub fn holds(&self, key: &FlowKey) -> bool {
        let ip_protocol =
            if key.protocol() == protocol::ICMPV6 { protocol::ICMP } else { key.protocol() };
        self.protocol.is_none_or(|protocol| protocol == ip_protocol)
            && (self.sets.iter().all(Option::is_none) || self.has_ends(key))
    }

    fn has_ends(&self, key: &FlowKey) -> bool {
        let [_, from_ports, _, to_ports] = &self.sets;
        let has_ports = [protocol::TCP, protocol::UDP].contains(&key.protocol());
        if !has_ports && (from_ports.is_some() || to_ports.is_some()) {
            return false;
        }
        self.leads(key.source(), key.destination())
            || (self.both_ways && self.leads(key.destination(), key.source()))
    }

    #[inline]
    fn leads(&self, from: SocketAddr, to: SocketAddr) -> bool {
        let [from_addresses, from_ports, to_addresses, to_ports] = &self.sets;
        contains(to_ports, to.port().into())
            && contains(from_ports, from.port().into())
            && contains(from_addresses, bits(from.ip()))
            && contains(to_addresses, bits(to.ip()))
    }

    /// The source's addresses and the destination's, unless the rule goes both ways.
    pub fn addresses(&self) -> Option<[AddressSet; 2]> {
        (!self.both_ways).then(|| [0, 2].map(|index| AddressSet(self.sets[index].clone())))
    }

    /// The lowest and the highest source port that can match, and the same for the destination.
    pub fn port_bounds(&self) -> [[u16; 2]; 2] {
        const ALL: [u16; 2] = [0, u16::MAX];
        let bounds = |set: &Option<Ranges>| {
            let ranges = set.as_deref()?;
            let ends = [ranges.first()?.0, ranges.last()?.1];
            Some(ends.map(|port| u16::try_from(port).unwrap_or(u16::MAX)))
        };
        if self.both_ways {
            return [ALL; 2];
        }
        [1, 3].map(|index| bounds(&self.sets[index]).unwrap_or(ALL))
    }

    /// Whether some ports within the [bounds](Self::port_bounds) do not match.
    pub fn has_port_gaps(&self) -> bool {
        [1, 3].iter().any(|&index| self.sets[index].as_ref().is_some_and(|set| set.len() > 1))
    }
}

/// The addresses of one side of a header.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AddressSet(Option<Ranges>);

impl AddressSet {
    pub fn contains(&self, address: IpAddr) -> bool {
        contains(&self.0, bits(address))
    }
}

#[inline]
fn contains(set: &Option<Ranges>, value: u128) -> bool {
    let Some(ranges) = set else { return true };
    let index = ranges.partition_point(|range| range.1 < value);
    ranges.get(index).is_some_and(|range| range.0 <= value)
}
