//! Protocols, addresses and ports, and the variables that stand for them.

use super::text::{Parsed, integer, negation, split_outside};
use super::{Refusal, Scope};
use crate::ids::apps::App;
use netslice::wire::{FlowKey, Prefix, protocol};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

const DEEPEST: usize = 16;

const DEFAULTS: [(&str, &str); 25] = [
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
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Addresses,
    Ports,
}

/// In order and apart, with both ends.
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
        last.1 = if touches { last.1.max(next.1) } else { last.1 };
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
    /// So that rules share their sets, and nested variables are worked out once.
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

    /// Finds the mistakes in a variable.
    pub fn check(&mut self, name: &str) -> Parsed<()> {
        let [ports, addresses] =
            [Kind::Ports, Kind::Addresses].map(|kind| self.ranges(&format!("${name}"), kind, 0));
        if name.to_uppercase().contains("PORT") { addresses.or(ports) } else { ports.or(addresses) }
            .map(drop)
    }

    fn ranges(&mut self, text: &str, kind: Kind, depth: usize) -> Parsed<Ranges> {
        if let Some(known) = self.known.get(&(kind, text.into())) {
            return Ok(Arc::clone(known));
        } else if depth > DEEPEST {
            return Err("lists or variables are nested too deeply, or refer to themselves".into());
        }
        let ranges: Ranges = match (negation(text), text.strip_prefix('$')) {
            ((true, rest), _) => complement(&self.ranges(rest, kind, depth + 1)?).into(),
            (_, Some(name)) => {
                let value = self.values.get(&name.to_uppercase()).cloned();
                let value =
                    value.ok_or_else(|| format!("${name} is not set; use --var {name}=…"))?;
                self.ranges(&format!("[{value}]"), kind, depth + 1)?
            }
            _ if text.eq_ignore_ascii_case("any") => [(0, u128::MAX)].into(),
            _ if text.starts_with('[') => self.list(text, kind, depth)?.into(),
            _ => [range(text, kind)?].into(),
        };
        self.known.insert((kind, text.into()), Arc::clone(&ranges));
        Ok(ranges)
    }

    /// What its members have, or without any all, less what the negated ones have.
    fn list(&mut self, text: &str, kind: Kind, depth: usize) -> Parsed<Vec<(u128, u128)>> {
        let inner = text[1..].strip_suffix(']').ok_or("a `[` is not closed")?;
        let members = split_outside(inner, |letter| letter == ',');
        members.first().ok_or("a list is empty")?;
        let mut wanted = None::<Vec<_>>;
        let mut unwanted = Vec::new();
        for (negated, member) in members.into_iter().map(negation) {
            let list = if negated { &mut unwanted } else { wanted.get_or_insert_default() };
            list.extend(self.ranges(member, kind, depth + 1)?.iter());
        }
        unwanted.extend(wanted.map(|wanted| complement(&union(wanted))).unwrap_or_default());
        Ok(complement(&union(unwanted)))
    }

    /// `None` for all.
    fn set_of(&mut self, text: &str, kind: Kind) -> Result<Option<Ranges>, Refusal> {
        let (keyword, last) =
            if kind == Kind::Ports { ("ports", 65_535) } else { ("addresses", u128::MAX) };
        let ranges = self.ranges(text, kind, 0).map_err(|cause| (keyword.to_owned(), cause))?;
        match ranges.first() {
            Some(&(0, end)) if end >= last => Ok(None),
            Some(&(start, _)) if start <= last => Ok(Some(ranges)),
            _ => Err((keyword.into(), format!("`{text}` matches nothing"))),
        }
    }
}

#[derive(Clone, Default)]
pub struct Header {
    /// With ICMP, that of IPv6 too.
    pub protocol: Option<u8>,
    pub app: Option<App>,
    both_ways: bool,
    /// The source's addresses and ports, and the destination's.
    sets: [Option<Ranges>; 4],
}

impl Header {
    /// From the words after the action.
    pub fn parse(words: &[&str], variables: &mut Variables) -> Result<(Self, Scope), Refusal> {
        let &[name, from, from_ports, arrow @ ("->" | "<>"), to, to_ports] = words else {
            return Err(("header".into(), "write it like `alert tcp any any -> any 80`".into()));
        };
        let tcp = Some(protocol::TCP);
        let (protocol, app, scope) = match name.to_lowercase().as_str() {
            "ip" => (None, None, Scope::Either),
            "tcp" => (tcp, None, Scope::Either),
            "tcp-pkt" => (tcp, None, Scope::Packets),
            "tcp-stream" => (tcp, None, Scope::Streams),
            "udp" => (Some(protocol::UDP), None, Scope::Either),
            "icmp" => (Some(protocol::ICMP), None, Scope::Either),
            "http" | "http1" => (tcp, Some(App::Http), Scope::Either),
            "tls" | "ssl" => (tcp, Some(App::Tls), Scope::Either),
            "dns" => (None, Some(App::Dns), Scope::Either),
            other => return Err((format!("protocol {other}"), "it is not supported".into())),
        };
        let sets = [
            variables.set_of(from, Kind::Addresses)?,
            variables.set_of(from_ports, Kind::Ports)?,
            variables.set_of(to, Kind::Addresses)?,
            variables.set_of(to_ports, Kind::Ports)?,
        ];
        Ok((Header { protocol, app, both_ways: arrow == "<>", sets }, scope))
    }

    /// `key` goes the way that the packet does. The application is left to the caller.
    #[inline]
    pub fn holds(&self, key: &FlowKey) -> bool {
        let carried =
            if key.protocol() == protocol::ICMPV6 { protocol::ICMP } else { key.protocol() };
        self.protocol.is_none_or(|protocol| protocol == carried)
            && (self.sets.iter().all(Option::is_none) || self.has_ends(key))
    }

    fn has_ends(&self, key: &FlowKey) -> bool {
        if ![protocol::TCP, protocol::UDP].contains(&key.protocol())
            && (self.sets[1].is_some() || self.sets[3].is_some())
        {
            return false;
        }
        let has = |(set, value): (&Option<Ranges>, u128)| {
            set.as_ref().is_none_or(|set| {
                set.get(set.partition_point(|range| range.1 < value))
                    .is_some_and(|range| range.0 <= value)
            })
        };
        let [from, to] =
            [key.source(), key.destination()].map(|end| [bits(end.ip()), end.port().into()]);
        let fits = |ends: [[u128; 2]; 2]| self.sets.iter().zip(ends.into_iter().flatten()).all(has);
        fits([from, to]) || self.both_ways && fits([to, from])
    }
}
