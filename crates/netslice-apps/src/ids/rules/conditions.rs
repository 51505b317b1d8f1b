//! Parses the conditions on the headers and the size of a single packet.

use super::Bounds;
use super::text::{Parsed, bounds, negation};

/// How a set of flags is compared.
#[derive(Clone, Copy)]
pub enum Flags {
    Exactly,
    All,
    Any,
    None,
}

#[derive(Clone, Copy)]
pub enum HeaderField {
    PayloadSize,
    Ttl,
    IpId,
    Tos,
    Protocol,
    FragmentOffset,
    IcmpType,
    IcmpCode,
    IcmpId,
    IcmpSequence,
    Icmpv6Mtu,
    Sequence,
    Acknowledgment,
    Window,
    Mss,
}

#[derive(Clone, Copy)]
pub enum PacketTest {
    Field(HeaderField, Bounds),
    TcpFlags {
        how: Flags,
        flags: u8,
        ignored: u8,
    },
    /// The three flags of IPv4, as the low bits.
    IpFlags {
        how: Flags,
        flags: u8,
    },
    /// An IPv4 option of this type, or of any.
    IpOption(Option<u8>),
    SameIp,
    IsReassembled(bool),
}

const PROTOCOLS: [(&str, u8); 13] = [
    ("icmp", 1),
    ("igmp", 2),
    ("ipencap", 4),
    ("tcp", 6),
    ("udp", 17),
    ("ipv6", 41),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ipv6-icmp", 58),
    ("ospf", 89),
    ("pim", 103),
    ("sctp", 132),
];

const IP_OPTIONS: [(&str, u8); 10] = [
    ("eol", 0),
    ("nop", 1),
    ("rr", 7),
    ("ts", 68),
    ("sec", 130),
    ("lsrr", 131),
    ("esec", 133),
    ("cipso", 134),
    ("satid", 136),
    ("ssrr", 137),
];

fn look_up(table: &[(&str, u8)], name: &str) -> Option<u8> {
    table.iter().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1)
}

/// `names` has the letter of each bit, from the lowest.
fn flag_bits(letters: &str, names: &str) -> Parsed<u8> {
    let flag = |letter: char| match names.find(letter.to_ascii_uppercase()) {
        Some(bit) => Ok(1 << bit),
        None if "21".contains(letter) => Ok(if letter == '1' { 0x80 } else { 0x40 }),
        None if "0+*! ".contains(letter) => Ok(0),
        None => Err(format!("`{letter}` is no flag")),
    };
    letters.chars().try_fold(0, |all, letter| Ok(all | flag(letter)?))
}

fn comparison(letters: &str) -> Flags {
    match letters.chars().find(|letter| "+*!".contains(*letter)) {
        None => Flags::Exactly,
        Some('+') => Flags::All,
        Some('*') => Flags::Any,
        Some(_) => Flags::None,
    }
}

fn tcp_flags(value: &str) -> Parsed<PacketTest> {
    let (letters, ignored) = value.split_once(',').unwrap_or((value, ""));
    Ok(PacketTest::TcpFlags {
        how: comparison(letters),
        flags: flag_bits(letters, "FSRPAUEC")?,
        ignored: flag_bits(ignored, "FSRPAUEC")?,
    })
}

/// The protocol may be given by its name.
fn ip_protocol(value: &str) -> Parsed<Bounds> {
    let name = value.trim_start_matches(['!', '<', '>', ' ']);
    match look_up(&PROTOCOLS, name) {
        Some(number) => bounds(&value.replace(name, &number.to_string())),
        None => bounds(value),
    }
}

/// The type of service may be given like `x20`.
fn type_of_service(value: &str) -> Parsed<Bounds> {
    match negation(value).1.starts_with(['x', 'X']) {
        true => bounds(&value.replace(['x', 'X'], "0x")),
        false => bounds(value),
    }
}

/// Returns `None` if the keyword is of another kind.
pub fn parse(keyword: &str, value: &str) -> Option<Parsed<PacketTest>> {
    use HeaderField::*;
    let value = value.trim_matches('"');
    let (field, parse): (_, fn(&str) -> Parsed<Bounds>) = match keyword {
        "flags" | "tcp.flags" => return Some(tcp_flags(value)),
        "fragbits" => {
            let test = |flags| PacketTest::IpFlags { how: comparison(value), flags };
            return Some(flag_bits(value, "MDR").map(test));
        }
        "ipopts" if value.eq_ignore_ascii_case("any") => {
            return Some(Ok(PacketTest::IpOption(None)));
        }
        "ipopts" => {
            let kind = look_up(&IP_OPTIONS, value).ok_or(format!("`{value}` is no option"));
            return Some(kind.map(|kind| PacketTest::IpOption(Some(kind))));
        }
        "sameip" => return Some(Ok(PacketTest::SameIp)),
        "ip_proto" => (Protocol, ip_protocol),
        "tos" => (Tos, type_of_service),
        "dsize" => (PayloadSize, bounds),
        "ttl" => (Ttl, bounds),
        "id" => (IpId, bounds),
        "fragoffset" => (FragmentOffset, bounds),
        "itype" => (IcmpType, bounds),
        "icode" => (IcmpCode, bounds),
        "icmp_id" => (IcmpId, bounds),
        "icmp_seq" => (IcmpSequence, bounds),
        "icmpv6.mtu" => (Icmpv6Mtu, bounds),
        "seq" | "tcp.seq" => (Sequence, bounds),
        "ack" | "tcp.ack" => (Acknowledgment, bounds),
        "window" | "tcp.window" => (Window, bounds),
        "tcp.mss" => (Mss, bounds),
        _ => return None,
    };
    Some(parse(value).map(|bounds| PacketTest::Field(field, bounds)))
}
