//! The matches and targets that iptables-nft puts in a rule (`linux/netfilter/xt_*.h`).
//!
//! Each comes as a C structure in the host's byte order. Its function names the fields.

use super::Side;
use super::expressions::any_address;
use super::objects::text;
use super::statement::*;
use netslice_wire::protocol;
use std::net::IpAddr;
use std::ops::RangeInclusive;

const SOURCE_PORT: Field = Field::Transport(0);
const DESTINATION_PORT: Field = Field::Transport(2);
/// The offsets of the source and the destination in an IP header.
const IPV4_ADDRESSES: [usize; 2] = [12, 16];
const IPV6_ADDRESSES: [usize; 2] = [8, 24];
const ROUTING_HEADER: u8 = 43;

/// The structure of a match or a target.
#[derive(Clone, Copy)]
struct Info<'a>(&'a [u8]);

impl Info<'_> {
    fn bytes<const LEN: usize>(self, offset: usize) -> Option<[u8; LEN]> {
        self.0.get(offset..)?.first_chunk().copied()
    }

    fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    fn u16(self, offset: usize) -> Option<u16> {
        self.bytes(offset).map(u16::from_ne_bytes)
    }

    fn u32(self, offset: usize) -> Option<u32> {
        self.bytes(offset).map(u32::from_ne_bytes)
    }

    /// Two 16-bit numbers, the lowest and the highest.
    fn range(self, offset: usize) -> Option<Ranges> {
        Some(vec![self.u16(offset)?.into()..=self.u16(offset + 2)?.into()])
    }

    /// A `union nf_inet_addr`.
    fn address(self, offset: usize, ipv6: bool) -> Option<IpAddr> {
        Some(if ipv6 { self.bytes::<16>(offset)?.into() } else { self.bytes::<4>(offset)?.into() })
    }
}

fn equals(operand: Operand, value: impl Into<u128>, negated: bool) -> Statement {
    let value = value.into();
    operand.test(vec![value..=value], negated)
}

/// A translation to one of the host's own addresses.
pub fn to_host(name: &str, of_source: bool) -> Statement {
    Statement::Translate(Translation { name: name.into(), of_source, addresses: Vec::new() })
}

/// The statements for a match or a target in a table for IPv6 or IPv4, if it can be expressed.
pub fn decode(name: &str, revision: u32, info: &[u8], ipv6: bool) -> Option<Vec<Statement>> {
    let info = Info(info);
    let one = match (name, revision) {
        ("comment", _) => return Some(Vec::new()),
        ("tcp", 0) => return tcp(info),
        ("udp", 0) => return ports(info, info.u8(8)?),
        ("iprange", 1) => return address_ranges(info, ipv6),
        ("addrtype", 1) => return address_types(info),
        ("TCPMSS", 0) => return clamp_mss(info),
        ("multiport", 1) => multiport(info)?,
        ("icmp" | "icmp6", 0) => icmp(info, ipv6)?,
        ("conntrack", 1..=3) => conntrack(info, revision)?,
        ("state", 0) => in_state(info.u32(0)?, false),
        ("mark", 1) => mark_test(Field::Mark, info)?,
        ("connmark", 1) => mark_test(Field::ConnectionMark, info)?,
        ("limit", 0) => limit(info)?,
        ("dscp", 0) => traffic_class(ipv6, 0xfc, info.u8(0)? << 2, info.u8(1)?),
        ("tos", 1) => traffic_class(ipv6, info.u8(0)?, info.u8(1)?, info.u8(2)?),
        ("length", 0) => Operand::new(Field::Length, 4).test(info.range(0)?, info.u8(4)? != 0),
        ("ttl" | "hl", 0) => hop_limit(info, ipv6)?,
        ("pkttype", 0) => {
            equals(Operand::new(Field::PacketType, 1), info.u32(0)?, info.u32(4)? != 0)
        }
        ("rt", 0) => routing_header(info)?,
        ("policy", 0) => ipsec_policy(info)?,
        ("LOG", 0) => Statement::Log(text(info.0.get(2..32)?)),
        ("REJECT", 0) => Statement::Reject(rejection(info.u32(0)?, ipv6)?),
        ("MARK", 2) => Statement::SetMark { keep: !info.u32(4)?, value: constant(info.u32(0)?) },
        ("CONNMARK", 1 | 2) => connection_mark(info, revision)?,
        ("NOTRACK", _) => Statement::Untrack,
        ("CT", _) => conntrack_target(info)?,
        ("MASQUERADE", _) => to_host(name, true),
        ("REDIRECT", _) => to_host(name, false),
        ("SNAT" | "DNAT" | "NETMAP", _) => translation(name, revision, info, ipv6),
        _ => return None,
    };
    Some(vec![one])
}

fn constant(value: u32) -> Operand {
    Operand::new(Field::Constant(value), 4)
}

/// The range of source ports, and then that of destination ports.
fn ports(info: Info<'_>, inversions: u8) -> Option<Vec<Statement>> {
    Some(vec![
        Operand::new(SOURCE_PORT, 2).test(info.range(0)?, inversions & 1 != 0),
        Operand::new(DESTINATION_PORT, 2).test(info.range(4)?, inversions & 2 != 0),
    ])
}

fn tcp(info: Info<'_>) -> Option<Vec<Statement>> {
    let [option, mask, flags, inversions] = info.bytes(8)?;
    let mut tests = ports(info, inversions)?;
    let masked_flags = Operand::new(Field::Transport(13), 1).masked(mask);
    tests.push(equals(masked_flags, flags, inversions & 4 != 0));
    if option != 0 {
        let has_option = Operand::new(Field::TcpOption(option, None), 1);
        tests.push(equals(has_option, 1_u8, inversions & 8 != 0));
    }
    Some(tests)
}

fn multiport(info: Info<'_>) -> Option<Statement> {
    const PORTS: usize = 2;
    const BEGINS_RANGE: usize = 32;
    const INVERT: usize = 47;
    let [which, count] = info.bytes(0)?;
    let field = *[SOURCE_PORT, DESTINATION_PORT].get(usize::from(which))?;
    let mut ranges = Ranges::new();
    let mut indices = 0..usize::from(count);
    while let Some(first) = indices.next() {
        let last = if info.u8(BEGINS_RANGE + first)? != 0 { indices.next()? } else { first };
        ranges.push(info.u16(PORTS + 2 * first)?.into()..=info.u16(PORTS + 2 * last)?.into());
    }
    Some(Operand::new(field, 2).test(ranges, info.u8(INVERT)? != 0))
}

fn icmp(info: Info<'_>, ipv6: bool) -> Option<Statement> {
    const ANY_TYPE: u8 = 0xff;
    let [kind, first_code, last_code, invert] = info.bytes(0)?;
    let word = |code| u16::from_be_bytes([kind, code]).into();
    let range =
        if kind == ANY_TYPE && !ipv6 { 0..=0xffff } else { word(first_code)..=word(last_code) };
    Some(Operand::new(Field::Transport(0), 2).test(vec![range], invert & 1 != 0))
}

fn in_state(states: u32, negated: bool) -> Statement {
    equals(Operand::new(Field::State, 4).masked(states), 0_u8, !negated)
}

/// Only `--ctstate` is expressed.
fn conntrack(info: Info<'_>, revision: u32) -> Option<Statement> {
    const TESTED: usize = 146;
    const INVERTED: usize = 148;
    const STATES: usize = 150;
    const STATE: u16 = 1;
    /// Says that the rule was written as `-m state`.
    const ALIAS: u16 = 1 << 13;
    if info.u16(TESTED)? & !ALIAS != STATE {
        return None;
    }
    let listed = if revision == 1 { info.u8(STATES)?.into() } else { info.u16(STATES)? };
    let mut states = u32::from(listed & 0xf);
    for (bit, state) in [(6, ct_state::SNAT), (7, ct_state::DNAT), (8, ct_state::UNTRACKED)] {
        if listed >> bit & 1 != 0 {
            states |= state;
        }
    }
    Some(in_state(states, info.u16(INVERTED)? & STATE != 0))
}

fn mark_test(field: Field, info: Info<'_>) -> Option<Statement> {
    Some(equals(Operand::new(field, 4).masked(info.u32(4)?), info.u32(0)?, info.u8(8)? != 0))
}

fn limit(info: Info<'_>) -> Option<Statement> {
    /// The interval between packets is in units of 100 µs.
    const UNIT: u64 = 100_000;
    Some(Statement::Limit(Limit {
        rate: 1,
        nanoseconds: u64::from(info.u32(0)?) * UNIT,
        capacity: info.u32(4)?.into(),
        counts_bytes: false,
        matches_excess: false,
    }))
}

fn traffic_class(ipv6: bool, mask: u8, value: u8, invert: u8) -> Statement {
    let shift = if ipv6 { 4 } else { 0 };
    let operand = Operand::new(Field::Network(0), 2).masked(u16::from(mask) << shift);
    equals(operand, u16::from(value) << shift, invert != 0)
}

fn hop_limit(info: Info<'_>, ipv6: bool) -> Option<Statement> {
    let [mode, value] = info.bytes(0)?;
    let value = u128::from(value);
    // The modes are equal, different, less and greater.
    let (range, negated) = match mode {
        0 => (value..=value, false),
        1 => (value..=value, true),
        2 => (value..=255, true),
        _ => (0..=value, true),
    };
    Some(Operand::new(Field::Network(if ipv6 { 7 } else { 8 }), 1).test(vec![range], negated))
}

/// Only `--rt-type` is expressed.
fn routing_header(info: Info<'_>) -> Option<Statement> {
    const TYPE: u8 = 1;
    let [tested, inverted] = info.bytes(16)?;
    let kind = Operand::new(Field::ExtensionHeader(ROUTING_HEADER, Some(2)), 1);
    (tested == TYPE).then_some(equals(kind, info.u32(0)?, inverted & TYPE != 0))
}

/// Only `--pol ipsec` and `--pol none` without further conditions are expressed.
fn ipsec_policy(info: Info<'_>) -> Option<Statement> {
    const FIRST_CONDITIONS: usize = 74;
    const FLAGS: usize = 304;
    let flags = info.u16(FLAGS)?;
    let [is_inbound, _, is_none, is_strict] = [0, 1, 2, 3].map(|bit| flags >> bit & 1 != 0);
    let side = if is_inbound { Side::Input } else { Side::Output };
    let is_protected = Operand::new(Field::Device(side, DeviceKey::Ipsec), 1);
    (info.u8(FIRST_CONDITIONS)? == 0 && !is_strict).then(|| equals(is_protected, 1_u8, is_none))
}

fn address_ranges(info: Info<'_>, ipv6: bool) -> Option<Vec<Statement>> {
    let flags = info.u8(64)?;
    let (offsets, len) = if ipv6 { (IPV6_ADDRESSES, 16) } else { (IPV4_ADDRESSES, 4) };
    let mut tests = Vec::new();
    for (end, offset) in offsets.into_iter().enumerate() {
        if flags >> end & 1 != 0 {
            let operand = Operand::new(Field::Network(offset), len);
            let [first, last] = [0, 16].map(|at| operand.number(&info.0[32 * end + at..]));
            tests.push(operand.test(vec![first..=last], flags >> (4 + end) & 1 != 0));
        }
    }
    Some(tests)
}

/// `--limit-iface-in` and `--limit-iface-out` are not expressed.
fn address_types(info: Info<'_>) -> Option<Vec<Statement>> {
    let inversions = info.u32(4).filter(|&flags| flags < 4)?;
    let mut tests = Vec::new();
    for (end, of_source) in [true, false].into_iter().enumerate() {
        let listed = info.u16(2 * end)?;
        let result = RouteResult::AddressType;
        let query = RouteQuery { of_source, uses_mark: false, through: None, result };
        let types = (0..16).filter(|kind| listed >> kind & 1 != 0).map(|kind| kind..=kind);
        if listed != 0 {
            let negated = inversions >> end & 1 != 0;
            tests.push(Operand::new(Field::Route(query), 4).test(types.collect(), negated));
        }
    }
    Some(tests)
}

fn clamp_mss(info: Info<'_>) -> Option<Vec<Statement>> {
    const TO_PATH_MTU: u16 = 0xffff;
    let field = match info.u16(0)? {
        TO_PATH_MTU => Field::RouteMss,
        mss => Field::Constant(mss.into()),
    };
    let is_tcp = equals(Operand::new(Field::Protocol, 1), protocol::TCP, false);
    Some(vec![is_tcp, Statement::ClampMss(Operand::new(field, 2))])
}

/// `with` is one of `enum ipt_reject_with` or `enum ip6t_reject_with`.
fn rejection(with: u32, ipv6: bool) -> Option<Rejection> {
    let code = match (ipv6, with) {
        (false, 7) | (true, 6) => return Some(Rejection::Reset),
        (false, 0..=3) | (true, 0..=4) => with,
        (false, 5 | 6) => with + 4,
        (false, 8) => 13,
        (true, 7 | 8) => with - 2,
        _ => return None,
    };
    Some(Rejection::Unreachable([code as u8; 2]))
}

/// Shifted marks are not expressed.
fn connection_mark(info: Info<'_>, revision: u32) -> Option<Statement> {
    let [value, connection_mask, packet_mask] = [info.u32(0)?, info.u32(4)?, info.u32(8)?];
    let [shift, mode] = if revision == 1 { [0, info.u8(12)?] } else { info.bytes(13)? };
    let packet_mark = Operand::new(Field::Mark, 4).masked(packet_mask);
    let connection_mark = Operand::new(Field::ConnectionMark, 4).masked(connection_mask);
    // The modes are set, save and restore.
    match (shift, mode) {
        (0, 0) => {
            Some(Statement::SetConnectionMark { keep: !connection_mask, value: constant(value) })
        }
        (0, 1) => Some(Statement::SetConnectionMark { keep: !connection_mask, value: packet_mark }),
        (0, 2) => Some(Statement::SetMark { keep: !packet_mask, value: connection_mark }),
        _ => None,
    }
}

fn conntrack_target(info: Info<'_>) -> Option<Statement> {
    const NOTRACK: u16 = 1;
    const HELPER_NAME: usize = 12;
    if info.u16(0)? & NOTRACK != 0 {
        return Some(Statement::Untrack);
    }
    (info.u8(HELPER_NAME)? != 0).then_some(Statement::Helper)
}

fn translation(name: &str, revision: u32, info: Info<'_>, ipv6: bool) -> Statement {
    const MAPS_ADDRESS: u32 = 1;
    let range = || -> Option<RangeInclusive<IpAddr>> {
        let [flags, first, last] = if revision == 0 && !ipv6 { [4, 8, 12] } else { [0, 4, 20] };
        // NETMAP translates either end, depending on its chain.
        if info.u32(flags)? & MAPS_ADDRESS == 0 || name == "NETMAP" {
            return None;
        }
        Some(info.address(first, ipv6)?..=info.address(last, ipv6)?)
    };
    let addresses = range().map_or_else(any_address, |range| vec![range]);
    Statement::Translate(Translation { name: name.into(), of_source: name == "SNAT", addresses })
}
