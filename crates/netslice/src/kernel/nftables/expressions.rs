//! From the expressions of a rule to its statements (`linux/netfilter/nf_tables.h`).
//!
//! The kernel's expressions load registers, change them and test them. The decoder follows what
//! each register would hold, so that a load and its test become one statement.

use super::objects::{number, string, value_of, verdict};
use super::statement::*;
use super::{Rule, Side, xtables};
use crate::sys::netlink::nftables::attributes::{EXPRESSION_DATA, EXPRESSION_NAME};
use crate::sys::netlink::{attribute, attributes};
use netlink_packet_core::parse_ip;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// The register file has this many words of four bytes. A longer value takes several.
const WORDS: usize = 16;
const VERDICT_REGISTER: u32 = 0;
const TCP_MSS_OPTION: u8 = 2;
/// The expressions, matches and targets that make the kernel track connections.
const NEED_TRACKING: [&str; 22] = [
    "ct",
    "nat",
    "masq",
    "redir",
    "connlimit",
    "flow_offload",
    "synproxy",
    "conntrack",
    "state",
    "connmark",
    "connbytes",
    "connlabel",
    "helper",
    "CONNMARK",
    "CONNSECMARK",
    "DNAT",
    "SNAT",
    "MASQUERADE",
    "REDIRECT",
    "NETMAP",
    "SYNPROXY",
    "cluster",
];

#[derive(Clone, Default)]
enum Register {
    #[default]
    Unknown,
    Loaded(Operand),
    Constant(Vec<u8>),
}

/// The state of one rule's decoding. Each method returns `None` for what it cannot express.
#[derive(Default)]
struct Decoder {
    registers: [Register; WORDS],
    statements: Vec<Statement>,
}

/// Decodes a list of expressions into `rule`. `ipv6` says that its table is of the family `ip6`, and
/// `key_len` gives the length of a set's keys.
pub fn decode(list: &[u8], ipv6: bool, key_len: impl Fn(&str) -> Option<usize>, rule: &mut Rule) {
    const XT_NAME: u16 = 1;
    const XT_REVISION: u16 = 2;
    const XT_INFO: u16 = 3;
    const DYNSET_NAME: u16 = 1;
    let mut decoder = Decoder::default();
    for (_, expression) in attributes(list) {
        let mut name = string(expression, EXPRESSION_NAME).unwrap_or_default();
        let data = attribute(expression, EXPRESSION_DATA).unwrap_or_default();
        let outcome = match name.as_str() {
            "match" | "target" => {
                name = string(data, XT_NAME).unwrap_or_default();
                let revision = number(data, XT_REVISION).unwrap_or(0);
                let info = attribute(data, XT_INFO).unwrap_or_default();
                if name == "comment" {
                    rule.comment = Some(super::objects::text(info));
                }
                let statements = xtables::decode(&name, revision, info, ipv6);
                statements.map(|new| decoder.statements.extend(new))
            }
            "dynset" => {
                rule.updated_set = string(data, DYNSET_NAME);
                None
            }
            name => decoder.expression(name, data, &key_len),
        };
        rule.needs_tracking |= NEED_TRACKING.contains(&name.as_str());
        if outcome.is_none() {
            decoder.registers = Default::default();
            decoder.statements.push(Statement::Unknown(name));
        }
    }
    rule.statements = decoder.statements;
}

/// The first word of the register that an attribute names.
fn word_of(data: &[u8], kind: u16) -> Option<usize> {
    match number(data, kind)? as usize {
        register @ 1..=4 => Some((register - 1) * 4),
        register @ 8..=23 => Some(register - 8),
        _ => None,
    }
}

fn wide_number(data: &[u8], kind: u16) -> Option<u64> {
    Some(u64::from_be_bytes(*attribute(data, kind)?.first_chunk()?))
}

/// Every address of both families.
pub fn any_address() -> Vec<RangeInclusive<IpAddr>> {
    vec![
        Ipv4Addr::UNSPECIFIED.into()..=Ipv4Addr::BROADCAST.into(),
        Ipv6Addr::UNSPECIFIED.into()..=Ipv6Addr::from_bits(u128::MAX).into(),
    ]
}

impl Decoder {
    fn expression(
        &mut self,
        name: &str,
        data: &[u8],
        key_len: impl Fn(&str) -> Option<usize>,
    ) -> Option<()> {
        match name {
            "immediate" => self.immediate(data),
            "payload" => self.payload(data),
            "meta" => self.meta(data),
            "ct" => self.conntrack(data),
            "exthdr" => self.extension(data),
            "fib" => self.fib(data),
            "rt" => self.route(data),
            "bitwise" => self.bitwise(data),
            "byteorder" => self.byte_order(data),
            "cmp" => self.compare(data),
            "range" => self.range(data),
            "lookup" => self.lookup(data, key_len),
            "nat" => self.nat(data),
            "masq" => self.emit(xtables::to_host("masquerade", true)),
            "redir" => self.emit(xtables::to_host("redirect", false)),
            "counter" => self.emit(Statement::Count),
            "notrack" => self.emit(Statement::Untrack),
            "limit" => self.emit(Statement::Limit(limit(data)?)),
            "log" => self.emit(log(data)?),
            "reject" => self.emit(Statement::Reject(rejection(data)?)),
            "objref" => self.emit(named_object(data)?),
            // `flow add` ends its rule, as a failed test does, for a packet that it does not offload.
            "flow_offload" => {
                self.emit(Operand::new(Field::Constant(0), 1).test(Vec::new(), false))
            }
            "last" => Some(()),
            _ => None,
        }
    }

    fn emit(&mut self, statement: Statement) -> Option<()> {
        self.statements.push(statement);
        Some(())
    }

    /// Writes the register that the attribute `kind` names, and forgets the values that it overlaps.
    fn store(&mut self, data: &[u8], kind: u16, value: Register) -> Option<()> {
        let words = |value: &Register| match value {
            Register::Unknown => 1,
            Register::Loaded(operand) => operand.len.div_ceil(4),
            Register::Constant(bytes) => bytes.len().div_ceil(4),
        };
        let first = word_of(data, kind)?;
        for (word, old) in self.registers.iter_mut().enumerate() {
            if word < first + words(&value) && first < word + words(old) {
                *old = Register::Unknown;
            }
        }
        self.registers[first] = value;
        Some(())
    }

    /// Every expression that loads has its destination register in attribute 1.
    fn load(&mut self, data: &[u8], operand: Operand) -> Option<()> {
        self.store(data, 1, Register::Loaded(operand))
    }

    fn loaded(&self, data: &[u8], kind: u16) -> Option<Operand> {
        match self.registers[word_of(data, kind)?] {
            Register::Loaded(operand) => Some(operand),
            _ => None,
        }
    }

    /// What a register gives to a statement that writes it to a field like `target`.
    fn written(&self, data: &[u8], kind: u16, target: Operand) -> Option<Operand> {
        match &self.registers[word_of(data, kind)?] {
            Register::Constant(bytes) => {
                Some(Operand::new(Field::Constant(target.number(bytes) as u32), target.len))
            }
            Register::Loaded(operand) => {
                let fits =
                    operand.len == target.len && operand.is_host_order == target.is_host_order;
                // The kernel loads the route's MSS in the order that each version of nft expects.
                (fits || operand.field == Field::RouteMss).then_some(*operand)
            }
            Register::Unknown => None,
        }
    }

    fn immediate(&mut self, data: &[u8]) -> Option<()> {
        const DESTINATION: u16 = 1;
        const DATA: u16 = 2;
        if number(data, DESTINATION)? != VERDICT_REGISTER {
            return self.store(data, DESTINATION, Register::Constant(value_of(data, DATA)?.into()));
        }
        match verdict(attribute(data, DATA)?)? {
            Some(verdict) => self.emit(Statement::Verdict(verdict)),
            // After `continue` the rule goes on.
            None => Some(()),
        }
    }

    fn payload(&mut self, data: &[u8]) -> Option<()> {
        const BASE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;
        let offset = number(data, OFFSET)? as usize;
        let len = number(data, LEN).filter(|len| (1..=16).contains(len))?;
        let field = match number(data, BASE)? as i32 {
            libc::NFT_PAYLOAD_LL_HEADER => Field::Link(offset),
            libc::NFT_PAYLOAD_NETWORK_HEADER => Field::Network(offset),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => Field::Transport(offset),
            _ => return None,
        };
        self.load(data, Operand::new(field, len as usize))
    }

    fn meta(&mut self, data: &[u8]) -> Option<()> {
        const KEY: u16 = 2;
        const SOURCE: u16 = 3;
        const META_SECPATH: i32 = 25;
        const META_IIFKIND: i32 = 26;
        const META_OIFKIND: i32 = 27;
        let input = |key| Field::Device(Side::Input, key);
        let output = |key| Field::Device(Side::Output, key);
        let operand = match number(data, KEY)? as i32 {
            libc::NFT_META_LEN => Operand::in_host_order(Field::Length, 4),
            libc::NFT_META_PROTOCOL => Operand::new(Field::EtherType, 2),
            libc::NFT_META_MARK => Operand::in_host_order(Field::Mark, 4),
            libc::NFT_META_NFPROTO => Operand::new(Field::Family, 1),
            libc::NFT_META_L4PROTO => Operand::new(Field::Protocol, 1),
            libc::NFT_META_PKTTYPE => Operand::new(Field::PacketType, 1),
            libc::NFT_META_IIF => Operand::in_host_order(input(DeviceKey::Index), 4),
            libc::NFT_META_OIF => Operand::in_host_order(output(DeviceKey::Index), 4),
            libc::NFT_META_IIFNAME => Operand::new(input(DeviceKey::Name), 16),
            libc::NFT_META_OIFNAME => Operand::new(output(DeviceKey::Name), 16),
            libc::NFT_META_IIFTYPE => Operand::in_host_order(input(DeviceKey::Type), 2),
            libc::NFT_META_OIFTYPE => Operand::in_host_order(output(DeviceKey::Type), 2),
            libc::NFT_META_IIFGROUP => Operand::in_host_order(input(DeviceKey::Group), 4),
            libc::NFT_META_OIFGROUP => Operand::in_host_order(output(DeviceKey::Group), 4),
            META_IIFKIND => Operand::new(input(DeviceKey::Kind), 16),
            META_OIFKIND => Operand::new(output(DeviceKey::Kind), 16),
            META_SECPATH => Operand::new(input(DeviceKey::Ipsec), 1),
            _ => return None,
        };
        match (attribute(data, SOURCE), operand.field) {
            (None, _) => self.load(data, operand),
            (Some(_), Field::Mark) => {
                let value = self.written(data, SOURCE, operand)?;
                self.emit(Statement::SetMark { keep: 0, value })
            }
            _ => None,
        }
    }

    fn conntrack(&mut self, data: &[u8]) -> Option<()> {
        const KEY: u16 = 2;
        const SOURCE: u16 = 4;
        let operand = match number(data, KEY)? as i32 {
            libc::NFT_CT_STATE => Operand::in_host_order(Field::State, 4).masked(0xff_u8),
            libc::NFT_CT_DIRECTION => Operand::new(Field::Direction, 1),
            libc::NFT_CT_STATUS => Operand::in_host_order(Field::Status, 4),
            libc::NFT_CT_MARK => Operand::in_host_order(Field::ConnectionMark, 4),
            _ => return None,
        };
        match (attribute(data, SOURCE), operand.field) {
            (None, _) => self.load(data, operand),
            (Some(_), Field::ConnectionMark) => {
                let value = self.written(data, SOURCE, operand)?;
                self.emit(Statement::SetConnectionMark { keep: 0, value })
            }
            _ => None,
        }
    }

    fn extension(&mut self, data: &[u8]) -> Option<()> {
        const TYPE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;
        const FLAGS: u16 = 5;
        const PROTOCOL: u16 = 6;
        const SOURCE: u16 = 7;
        const IPV6: u32 = 0;
        const TCP: u32 = 1;
        let kind = *attribute(data, TYPE)?.first()?;
        let asks_presence = number(data, FLAGS).unwrap_or(0) != 0;
        let offset = if asks_presence { None } else { Some(number(data, OFFSET)? as usize) };
        let len = number(data, LEN).filter(|len| (1..=16).contains(len))?;
        let field = match number(data, PROTOCOL).unwrap_or(IPV6) {
            IPV6 => Field::ExtensionHeader(kind, offset),
            TCP => Field::TcpOption(kind, offset),
            _ => return None,
        };
        let operand = Operand::new(field, if asks_presence { 1 } else { len as usize });
        match (attribute(data, SOURCE), field, len) {
            (None, ..) => self.load(data, operand),
            (Some(_), Field::TcpOption(TCP_MSS_OPTION, Some(2)), 2) => {
                let mss = self.written(data, SOURCE, operand)?;
                // The rule ends at a packet that has no such option.
                self.emit(operand.test(Vec::new(), true));
                self.emit(Statement::ClampMss(mss))
            }
            _ => None,
        }
    }

    fn fib(&mut self, data: &[u8]) -> Option<()> {
        const RESULT: u16 = 2;
        const FLAGS: u16 = 3;
        let flags = number(data, FLAGS)?;
        let [of_source, _, uses_mark, by_input, by_output, asks_presence] =
            [0, 1, 2, 3, 4, 5].map(|bit| flags >> bit & 1 != 0);
        let through = match (by_input, by_output) {
            (true, _) => Some(Side::Input),
            (_, true) => Some(Side::Output),
            _ => None,
        };
        let field = |result| Field::Route(RouteQuery { of_source, uses_mark, through, result });
        let operand = match number(data, RESULT)? {
            1 | 2 if asks_presence => Operand::new(field(RouteResult::Exists), 1),
            1 => Operand::in_host_order(field(RouteResult::Device(DeviceKey::Index)), 4),
            2 => Operand::new(field(RouteResult::Device(DeviceKey::Name)), 16),
            3 => Operand::in_host_order(field(RouteResult::AddressType), 4),
            _ => return None,
        };
        self.load(data, operand)
    }

    fn route(&mut self, data: &[u8]) -> Option<()> {
        const KEY: u16 = 2;
        const RT_TCPMSS: u32 = 3;
        const RT_XFRM: u32 = 4;
        let operand = match number(data, KEY)? {
            RT_TCPMSS => Operand::in_host_order(Field::RouteMss, 2),
            RT_XFRM => Operand::new(Field::Device(Side::Output, DeviceKey::Ipsec), 1),
            _ => return None,
        };
        self.load(data, operand)
    }

    fn bitwise(&mut self, data: &[u8]) -> Option<()> {
        const SOURCE: u16 = 1;
        const DESTINATION: u16 = 2;
        const MASK: u16 = 4;
        const XOR: u16 = 5;
        let operand = self.loaded(data, SOURCE)?;
        // A shift, and an operation on two registers, have no mask.
        let mask = value_of(data, MASK).filter(|mask| mask.len() >= operand.len)?;
        let mut result = operand.masked(operand.number(mask));
        result.xor ^= operand.number(value_of(data, XOR)?);
        self.store(data, DESTINATION, Register::Loaded(result))
    }

    fn byte_order(&mut self, data: &[u8]) -> Option<()> {
        const SOURCE: u16 = 1;
        const DESTINATION: u16 = 2;
        const SIZE: u16 = 5;
        let mut operand = self.loaded(data, SOURCE)?;
        if number(data, SIZE)? as usize != operand.len {
            return None;
        }
        operand.is_host_order = !operand.is_host_order;
        self.store(data, DESTINATION, Register::Loaded(operand))
    }

    /// The operand as a comparison with `constant` sees it, and that constant as a number. A shorter
    /// constant is compared with the operand's first bytes.
    fn against(operand: Operand, constant: &[u8]) -> Option<(Operand, u128)> {
        let padding = constant.get(operand.len..).unwrap_or_default();
        if constant.len() > operand.len.next_multiple_of(4) || padding.iter().any(|&it| it != 0) {
            return None;
        }
        let compared = operand.number(&[0xff; 16][..constant.len()]);
        Some((operand.masked(compared), operand.number(constant)))
    }

    fn compare(&mut self, data: &[u8]) -> Option<()> {
        const SOURCE: u16 = 1;
        const OPERATOR: u16 = 2;
        const DATA: u16 = 3;
        let (operand, value) = Self::against(self.loaded(data, SOURCE)?, value_of(data, DATA)?)?;
        let (range, negated) = match number(data, OPERATOR)? as i32 {
            libc::NFT_CMP_EQ => (value..=value, false),
            libc::NFT_CMP_NEQ => (value..=value, true),
            // The kernel compares bytes, which is no order of numbers in the host's byte order.
            _ if operand.is_host_order => return None,
            libc::NFT_CMP_LT => (value..=operand.max(), true),
            libc::NFT_CMP_LTE => (0..=value, false),
            libc::NFT_CMP_GT => (0..=value, true),
            libc::NFT_CMP_GTE => (value..=operand.max(), false),
            _ => return None,
        };
        self.emit(operand.test(vec![range], negated))
    }

    fn range(&mut self, data: &[u8]) -> Option<()> {
        const SOURCE: u16 = 1;
        const IS_NEGATED: u16 = 2;
        const FIRST: u16 = 3;
        const LAST: u16 = 4;
        let operand = self.loaded(data, SOURCE).filter(|operand| !operand.is_host_order)?;
        let (_, first) = Self::against(operand, value_of(data, FIRST)?)?;
        let (operand, last) = Self::against(operand, value_of(data, LAST)?)?;
        self.emit(operand.test(vec![first..=last], number(data, IS_NEGATED)? != 0))
    }

    fn lookup(&mut self, data: &[u8], key_len: impl Fn(&str) -> Option<usize>) -> Option<()> {
        const SET: u16 = 1;
        const SOURCE: u16 = 2;
        const DESTINATION: u16 = 3;
        const IS_NEGATED: u16 = 5;
        let set = string(data, SET)?;
        let mut word = word_of(data, SOURCE)?;
        let end = word + key_len(&set)?.div_ceil(4);
        let mut key = Vec::new();
        while word < end {
            let Register::Loaded(operand) = self.registers.get(word)? else { return None };
            key.push(*operand);
            word += operand.len.div_ceil(4);
        }
        if word != end || key.is_empty() {
            return None;
        }
        let negated = number(data, IS_NEGATED).unwrap_or(0) != 0;
        match number(data, DESTINATION) {
            None => self.emit(Statement::InSet { key, set, negated }),
            Some(VERDICT_REGISTER) => self.emit(Statement::VerdictMap { key, set }),
            // Only the packets that the map has an element for need the kernel.
            Some(_) => {
                self.emit(Statement::InSet { key, set, negated });
                None
            }
        }
    }

    fn nat(&mut self, data: &[u8]) -> Option<()> {
        const IS_DNAT: u16 = 1;
        const FIRST_ADDRESS: u16 = 3;
        const LAST_ADDRESS: u16 = 4;
        let address = |kind| match &self.registers[word_of(data, kind)?] {
            Register::Constant(bytes) => parse_ip(bytes).ok(),
            _ => None,
        };
        let addresses = match address(FIRST_ADDRESS) {
            Some(first) => vec![first..=address(LAST_ADDRESS).unwrap_or(first)],
            // The address comes from a map, or only the port changes.
            None => any_address(),
        };
        let of_source = number(data, IS_DNAT)? == 0;
        let name = if of_source { "snat" } else { "dnat" }.into();
        self.emit(Statement::Translate(Translation { name, of_source, addresses }))
    }
}

fn limit(data: &[u8]) -> Option<Limit> {
    const RATE: u16 = 1;
    const SECONDS: u16 = 2;
    const BURST: u16 = 3;
    const COUNTS_BYTES: u16 = 4;
    const IS_INVERTED: u16 = 5;
    let rate = wide_number(data, RATE).filter(|&rate| rate > 0)?;
    let burst = u64::from(number(data, BURST).unwrap_or(0));
    let counts_bytes = number(data, COUNTS_BYTES).unwrap_or(0) != 0;
    Some(Limit {
        rate,
        nanoseconds: wide_number(data, SECONDS)?.checked_mul(1_000_000_000)?,
        capacity: if counts_bytes { rate.saturating_add(burst) } else { burst },
        counts_bytes,
        matches_excess: number(data, IS_INVERTED).unwrap_or(0) != 0,
    })
}

fn log(data: &[u8]) -> Option<Statement> {
    const GROUP: u16 = 1;
    const PREFIX: u16 = 2;
    const LEVEL: u16 = 5;
    const AUDIT: u32 = 8;
    // A daemon listens for these packets, and only the kernel can give them to it.
    if attribute(data, GROUP).is_some() || number(data, LEVEL) == Some(AUDIT) {
        return None;
    }
    Some(Statement::Log(string(data, PREFIX).unwrap_or_default()))
}

fn rejection(data: &[u8]) -> Option<Rejection> {
    const TYPE: u16 = 1;
    const CODE: u16 = 2;
    /// No route, port unreachable, host unreachable and prohibited, for ICMP and ICMPv6.
    const ICMPX_CODES: [[u8; 2]; 4] = [[0, 0], [3, 4], [1, 3], [13, 1]];
    let code = || attribute(data, CODE)?.first().copied();
    Some(match number(data, TYPE)? as i32 {
        libc::NFT_REJECT_TCP_RST => Rejection::Reset,
        libc::NFT_REJECT_ICMP_UNREACH => Rejection::Unreachable([code()?; 2]),
        _ => Rejection::Unreachable(*ICMPX_CODES.get(usize::from(code()?))?),
    })
}

fn named_object(data: &[u8]) -> Option<Statement> {
    const TYPE: u16 = 1;
    const COUNTER: u32 = 1;
    const HELPER: u32 = 3;
    const EXPECTATION: u32 = 9;
    match number(data, TYPE)? {
        COUNTER => Some(Statement::Count),
        HELPER | EXPECTATION => Some(Statement::Helper),
        _ => None,
    }
}
