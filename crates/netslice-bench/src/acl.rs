//! An access list and traffic for it, which are the same in every run.
//!
//! The list begins by accepting what is established, and ends with a hundred rules that each accept ten
//! of the flows. Between those are rules that drop, with random prefixes and ports, which no flow matches.

use crate::random::Random;
use netslice::kernel::nftables::Mirror;
use netslice::wire::{Prefix, protocol};
use netslice_lab::Namespace;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

const FLOWS: u32 = 1000;
const ACCEPTING_RULES: u32 = 100;
const SOURCES: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const DESTINATIONS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);

/// The source and the destination of UDP.
pub type Flow = [SocketAddrV4; 2];

pub struct Rule {
    prefixes: [Prefix; 2],
    protocol: u8,
    /// The destination ports.
    ports: RangeInclusive<u16>,
    accepts: bool,
}

fn offset(network: Ipv4Addr, host: u64) -> Ipv4Addr {
    Ipv4Addr::from_bits(network.to_bits() + host as u32)
}

fn prefix(address: Ipv4Addr, len: u8) -> Prefix {
    Prefix::new(address.into(), len).unwrap_or_else(|| std::net::IpAddr::from(address).into())
}

/// Flow number `number` of a million. No host of the topologies has one of its addresses.
pub fn flow(number: u32) -> Flow {
    let mut random = Random(u64::from(number % FLOWS).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let subnet = u64::from(1 + number % ACCEPTING_RULES);
    let source = offset(SOURCES, subnet << 8 | random.below(256));
    let destination = offset(DESTINATIONS, 256 + random.below(65_000));
    let port = 1000 + random.below(1000) as u16;
    [
        SocketAddrV4::new(source, 2000 + (number / FLOWS) as u16),
        SocketAddrV4::new(destination, port),
    ]
}

pub fn flows() -> impl Iterator<Item = Flow> {
    (0..FLOWS).map(flow)
}

impl Rule {
    fn random(random: &mut Random) -> Self {
        let prefixes = [SOURCES, DESTINATIONS].map(|network| {
            let len = [0, 20, 24, 24, 28, 32, 32, 32][random.below(8) as usize];
            prefix(offset(network, random.below(1 << 16)), len)
        });
        let first = random.below(5000) as u16;
        let ports = match random.below(8) {
            0 => 0..=u16::MAX,
            1 | 2 => first..=first + random.below(100) as u16,
            _ => first..=first,
        };
        let protocol = [protocol::TCP, protocol::UDP][random.below(2) as usize];
        Rule { prefixes, protocol, ports, accepts: false }
    }

    fn matches(&self, flow: &Flow) -> bool {
        self.protocol == protocol::UDP
            && self
                .prefixes
                .iter()
                .zip(flow)
                .all(|(prefix, end)| prefix.contains((*end.ip()).into()))
            && self.ports.contains(&flow[1].port())
    }

    fn for_nft(&self) -> String {
        let Rule { prefixes, protocol, ports, accepts } = self;
        let mut text = String::new();
        for (name, prefix) in
            ["saddr", "daddr"].iter().zip(prefixes).filter(|(_, it)| it.bits() > 0)
        {
            text += &format!("ip {name} {prefix} ");
        }
        text += &format!("meta l4proto {protocol} ");
        match ports.len() {
            1 => text += &format!("th dport {} ", ports.start()),
            65_536 => {}
            _ => text += &format!("th dport {}-{} ", ports.start(), ports.end()),
        }
        text + if *accepts { "accept" } else { "drop" }
    }

    /// The rule as a line of ClassBench, which `dpdk-test-acl` reads.
    pub fn for_classbench(&self) -> String {
        let [source, destination] =
            self.prefixes.map(|it| format!("{}/{}", it.network(), it.bits()));
        let (first, last) = (self.ports.start(), self.ports.end());
        format!(
            "@{source}\t{destination}\t0 : 65535\t{first} : {last}\t{:#04x}/0xff",
            self.protocol
        )
    }
}

/// A list of `count` rules, which is at least a hundred.
pub fn rules(count: usize) -> Vec<Rule> {
    let flows: Vec<_> = flows().collect();
    let mut random = Random(22);
    let is_missed = |rule: &Rule| !flows.iter().any(|flow| rule.matches(flow));
    let dropping = std::iter::repeat_with(|| Rule::random(&mut random)).filter(is_missed);
    let accepting = (1..=ACCEPTING_RULES).map(|subnet| Rule {
        prefixes: [prefix(offset(SOURCES, u64::from(subnet) << 8), 24), prefix(DESTINATIONS, 0)],
        protocol: protocol::UDP,
        ports: 1000..=1999,
        accepts: true,
    });
    dropping.take(count.saturating_sub(ACCEPTING_RULES as usize)).chain(accepting).collect()
}

/// The text for `nft -f` that replaces the rule set with `count` rules. Before those, each packet's source
/// is looked up in a set of `blocked` addresses, if there are any.
pub fn ruleset(count: usize, blocked: usize) -> String {
    let mut text = String::from("flush ruleset\ntable ip acl {\n");
    let mut first_rules = String::from("ct state established accept\n");
    if blocked > 0 {
        let mut random = Random(1);
        let mut addresses = std::collections::BTreeSet::new();
        while addresses.len() < blocked {
            // They are all over the address space, but for the networks of the flows.
            let address = Ipv4Addr::from_bits(random.below(1 << 32) as u32);
            addresses
                .extend(Some(address).filter(|it| !prefix(SOURCES, 15).contains((*it).into())));
        }
        let elements: Vec<_> = addresses.iter().map(Ipv4Addr::to_string).collect();
        text += &format!(
            "set blocked {{ type ipv4_addr; elements = {{ {} }} }}\n",
            elements.join(",\n")
        );
        first_rules += "ip saddr @blocked drop\n";
    }
    let lines: Vec<_> = rules(count).iter().map(Rule::for_nft).collect();
    text += "chain forward { type filter hook forward priority 0; policy drop;\n";
    text + &first_rules + &lines.join("\n") + "\n}\n}\n"
}

pub fn load(namespace: &Namespace, ruleset: &str) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, ruleset)?;
    namespace.output(&format!("nft -f {}", file.path().display())).map(drop)
}

/// A rule set as netslice reads it back from a kernel.
pub fn mirror(ruleset: &str) -> io::Result<Mirror> {
    let namespace = Namespace::new()?;
    load(&namespace, ruleset)?;
    namespace.run(|| {
        let mut mirror = Mirror::open().map_err(io::Error::other)?;
        mirror.update().map_err(io::Error::other)?;
        Ok(mirror)
    })
}
