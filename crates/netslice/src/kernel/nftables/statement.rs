//! What a rule tests and does.

use super::{Side, Verdict};
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Ranges of numbers that are in order and do not overlap.
pub type Ranges = Vec<RangeInclusive<u128>>;

/// The bits of [`Field::State`].
pub mod ct_state {
    /// The packet fits no connection, or has not met the tracker yet.
    pub const INVALID: u32 = 1;
    /// Its connection has seen both directions.
    pub const ESTABLISHED: u32 = 1 << 1;
    /// It is an ICMP error about a connection.
    pub const RELATED: u32 = 1 << 2;
    /// Its connection has seen one direction.
    pub const NEW: u32 = 1 << 3;
    /// It is exempt from tracking.
    pub const UNTRACKED: u32 = 1 << 6;
    /// Its connection's source is translated. Only iptables has this as a state.
    pub const SNAT: u32 = 1 << 8;
    /// Likewise, its connection's destination.
    pub const DNAT: u32 = 1 << 9;
}

/// Something that a rule can read of a packet. A test of a field that the packet lacks fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// Bytes at this offset in the Ethernet header.
    Link(usize),
    /// Bytes at this offset in the IP header.
    Network(usize),
    /// Bytes at this offset in the header that follows the IP headers.
    Transport(usize),
    /// Bytes at an offset in the IPv6 extension header of a type. Without an offset, whether the
    /// packet has that header.
    ExtensionHeader(u8, Option<usize>),
    /// Likewise, for a TCP option.
    TcpOption(u8, Option<usize>),
    /// The length of the IP packet.
    Length,
    /// The EtherType.
    EtherType,
    /// One of `NFPROTO_*`.
    Family,
    /// The transport protocol.
    Protocol,
    /// One of `PACKET_*`, by the Ethernet destination.
    PacketType,
    /// The packet's mark.
    Mark,
    /// Something about one of the packet's devices.
    Device(Side, DeviceKey),
    /// The bits of [`ct_state`].
    State,
    /// The connection's `IPS_*` bits.
    Status,
    /// Zero in the direction of the connection's first packet, and one in the other.
    Direction,
    /// The connection's mark.
    ConnectionMark,
    /// The result of a route lookup.
    Route(RouteQuery),
    /// The largest MSS that the routes to both ends allow.
    RouteMss,
    /// A number from the rule itself.
    Constant(u32),
}

/// A property of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKey {
    /// The interface index.
    Index,
    /// The name, padded with zeros to 16 bytes.
    Name,
    /// One of `ARPHRD_*`.
    Type,
    /// The group number.
    Group,
    /// The kind, such as `veth`, padded like a name.
    Kind,
    /// Whether IPsec protects the packet on this side.
    Ipsec,
}

/// The `fib` expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteQuery {
    /// Whether the source address is looked up, or else the destination.
    pub of_source: bool,
    /// Whether the packet's mark takes part in the lookup.
    pub uses_mark: bool,
    /// The device that the route has to use.
    pub through: Option<Side>,
    /// What is wanted of the route.
    pub result: RouteResult,
}

/// What a [`RouteQuery`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteResult {
    /// One of `RTN_*`.
    AddressType,
    /// One if there is a route, and otherwise zero.
    Exists,
    /// The index or the name of the route's device, or zero without a route.
    Device(DeviceKey),
}

/// A number that is made of a field: `(field & mask) ^ xor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Header bytes are read in network byte order.
    pub field: Field,
    /// The field's length, from 1 to 16 bytes.
    pub len: usize,
    /// The bits that count.
    pub mask: u128,
    /// The bits that are flipped afterwards.
    pub xor: u128,
    /// Whether the constants that the kernel compares it with are in the host's byte order.
    pub(super) is_host_order: bool,
}

impl Operand {
    /// A whole field of `len` bytes, which is at most 16.
    pub fn new(field: Field, len: usize) -> Self {
        let len = len.clamp(1, 16);
        Operand { field, len, mask: u128::MAX >> (128 - 8 * len), xor: 0, is_host_order: false }
    }

    pub(super) fn in_host_order(field: Field, len: usize) -> Self {
        Operand { is_host_order: true, ..Self::new(field, len) }
    }

    pub(super) fn masked(self, mask: impl Into<u128>) -> Self {
        let mask = mask.into();
        Operand { mask: self.mask & mask, xor: self.xor & mask, ..self }
    }

    /// The highest number that the field can hold.
    pub fn max(&self) -> u128 {
        Self::new(self.field, self.len).mask
    }

    /// Reads one of the kernel's constants for this operand. Missing bytes at its end are zero.
    pub(super) fn number(&self, bytes: &[u8]) -> u128 {
        let padded = (0..self.len).map(|at| bytes.get(at).copied().unwrap_or(0));
        let append = |number: u128, byte: u8| number << 8 | u128::from(byte);
        if self.is_host_order && cfg!(target_endian = "little") {
            return padded.rev().fold(0, append);
        }
        padded.fold(0, append)
    }

    /// The test that this operand is within `ranges`, or with `negated` that it is outside them.
    pub(super) fn test(self, mut ranges: Ranges, negated: bool) -> Statement {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, merged| {
            let overlaps = next.start() <= merged.end();
            if overlaps {
                *merged = *merged.start()..=*merged.end().max(next.end());
            }
            overlaps
        });
        let ranges = if negated { self.complement(&ranges) } else { ranges };
        Statement::Test { operand: self, ranges }
    }

    /// The numbers that the field can hold, without those in `ranges`.
    pub fn complement(&self, ranges: &[RangeInclusive<u128>]) -> Ranges {
        let mut gaps = Ranges::new();
        let mut next = Some(0);
        for range in ranges {
            if let Some(first) = next.filter(|first| first < range.start()) {
                gaps.push(first..=range.start() - 1);
            }
            next = range.end().checked_add(1);
        }
        gaps.extend(next.map(|first| first..=self.max()).filter(|gap| !gap.is_empty()));
        gaps
    }
}

/// A token bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// How many tokens are added in `nanoseconds`. It is not zero.
    pub rate: u64,
    /// The period of the rate.
    pub nanoseconds: u64,
    /// How many tokens the bucket holds.
    pub capacity: u64,
    /// Whether each byte takes a token, or else each packet.
    pub counts_bytes: bool,
    /// Whether the rule goes on for the packets over the limit, or else for those within it.
    pub matches_excess: bool,
}

/// The answer to a packet that is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// A TCP reset.
    Reset,
    /// "Destination unreachable", with the code for ICMP and that for ICMPv6.
    Unreachable([u8; 2]),
}

/// A statement of the kernel's NAT.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    /// Such as `masquerade` or `DNAT`.
    pub name: String,
    /// Whether the source is translated, or else the destination.
    pub of_source: bool,
    /// The addresses that it translates to, leaving out the host's own.
    pub addresses: Vec<RangeInclusive<IpAddr>>,
}

/// A part of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// Ends the rule unless the operand is within one of the ranges.
    Test {
        /// What is tested.
        operand: Operand,
        /// The values that pass.
        ranges: Ranges,
    },
    /// Ends the rule unless the key is in the set.
    InSet {
        /// One operand, or several for a concatenation.
        key: Vec<Operand>,
        /// The set's name.
        set: String,
        /// Whether the key has to be missing from the set instead.
        negated: bool,
    },
    /// Takes the verdict that a map has for the key, and ends the rule if it has none.
    VerdictMap {
        /// One operand, or several for a concatenation.
        key: Vec<Operand>,
        /// The map's name.
        set: String,
    },
    /// Counts the packet.
    Count,
    /// Ends the rule, depending on a rate.
    Limit(Limit),
    /// Logs the packet with this prefix.
    Log(String),
    /// Sets the bits of the packet's mark to `(mark & keep) ^ value`.
    SetMark {
        /// The bits of the old mark that are kept.
        keep: u32,
        /// What is combined with them.
        value: Operand,
    },
    /// Likewise, for the connection's mark.
    SetConnectionMark {
        /// The bits of the old mark that are kept.
        keep: u32,
        /// What is combined with them.
        value: Operand,
    },
    /// Lowers the MSS option to this value.
    ClampMss(Operand),
    /// Exempts the packet from connection tracking.
    Untrack,
    /// Drops the packet, and tells its sender.
    Reject(Rejection),
    /// Ends the rule with a verdict.
    Verdict(Verdict),
    /// Translates the connection.
    Translate(Translation),
    /// Gives the connection to a helper, such as that for FTP.
    Helper,
    /// Anything else, by the name of its expression, match or target.
    Unknown(String),
}

impl Statement {
    /// The name of the set or map that the statement reads.
    pub fn set(&self) -> Option<&str> {
        match self {
            Statement::InSet { set, .. } | Statement::VerdictMap { set, .. } => Some(set),
            _ => None,
        }
    }
}
