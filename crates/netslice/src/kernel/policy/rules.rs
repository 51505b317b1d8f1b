//! Policy routing: the rules of `ip rule` (`linux/fib_rules.h`).

use super::{malformed, prefix, text, word_at};
use crate::kernel::{LOCAL_TABLE, MAIN_TABLE};
use crate::sys::netlink::{Link, Netlink, attribute, attributes};
use netlink_packet_core::NLM_F_DUMP;
use netslice_wire::Prefix;
use std::ops::RangeInclusive;
use std::{fmt, io};

/// The length of `struct fib_rule_hdr`.
const HEADER: usize = 12;
const INVERTED: u32 = 2;
const DESTINATION: u16 = 1;
const SOURCE: u16 = 2;
const INPUT_DEVICE: u16 = 3;
const GOTO: u16 = 4;
const PRIORITY: u16 = 6;
const MARK: u16 = 10;
const SUPPRESS_GROUP: u16 = 13;
const SUPPRESS_PREFIX_LEN: u16 = 14;
const TABLE: u16 = 15;
const OUTPUT_DEVICE: u16 = 17;
const VRF: u16 = 19;
const USERS: u16 = 20;
const MARK_MASK: u16 = 16;
const PROTOCOL: u16 = 22;
const SOURCE_PORTS: u16 = 23;
const DESTINATION_PORTS: u16 = 24;
const DSCP: u16 = 25;
const PORT_MASKS: [u16; 2] = [28, 29];
const DSCP_MASK: u16 = 30;
/// The attributes that do not select packets: the realm, padding and the rule's origin.
const NOT_SELECTORS: [u16; 3] = [11, 18, 21];
const DECODED: [u16; 20] = [
    DESTINATION,
    SOURCE,
    INPUT_DEVICE,
    GOTO,
    PRIORITY,
    MARK,
    SUPPRESS_GROUP,
    SUPPRESS_PREFIX_LEN,
    TABLE,
    OUTPUT_DEVICE,
    VRF,
    USERS,
    MARK_MASK,
    PROTOCOL,
    SOURCE_PORTS,
    DESTINATION_PORTS,
    DSCP,
    PORT_MASKS[0],
    PORT_MASKS[1],
    DSCP_MASK,
];
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_GOTO: u8 = 2;
const FR_ACT_NOP: u8 = 3;
const FR_ACT_UNREACHABLE: u8 = 7;
const FR_ACT_PROHIBIT: u8 = 8;

/// What a rule does with a packet that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RuleAction {
    /// Looks for a route in this table.
    Lookup(u32),
    /// Continues at the rule with this priority.
    Goto(u32),
    /// Does nothing.
    Nop,
    /// Drops silently.
    Blackhole,
    /// Drops, with an ICMP destination unreachable.
    Unreachable,
    /// Drops, with an ICMP administratively prohibited.
    Prohibit,
}

/// A rule of policy routing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutingRule {
    /// Rules are evaluated from the lowest priority number up.
    pub priority: u32,
    /// Whether the rule applies to the packets that its selectors do not match (`not`).
    pub is_inverted: bool,
    /// The source prefix, which also gives the rule's address family.
    pub source: Prefix,
    /// The destination prefix.
    pub destination: Prefix,
    /// The input device (`iif`), which is `lo` for the host's own packets.
    pub input: Option<String>,
    /// The device that the sending socket is bound to (`oif`).
    pub output: Option<String>,
    /// Whether the rule is only for devices in a VRF (`l3mdev`). A lookup then uses that VRF's
    /// table.
    pub is_for_vrfs: bool,
    /// The firewall mark.
    pub mark: Option<u32>,
    /// The bits of the mark that are compared.
    pub mark_mask: u32,
    /// The bits of the traffic class that are compared, and their value.
    pub traffic_class: (u8, u8),
    /// The transport protocol.
    pub protocol: Option<u8>,
    /// The source ports and the destination ports.
    pub ports: [Option<RangeInclusive<u16>>; 2],
    /// A route with a prefix of at most this length is passed over (`suppress_prefixlength`).
    pub suppressed_len: Option<u32>,
    /// The lowest user ID of the rule's `uidrange`. Forwarded packets count as root's.
    pub first_user: u32,
    /// Whether the rule has a condition that the fields above do not tell, such as a flow label.
    pub has_other_conditions: bool,
    /// What the rule does.
    pub action: RuleAction,
}

pub fn read(netlink: &mut Netlink) -> io::Result<Vec<RoutingRule>> {
    let replies = match netlink.request_raw(libc::RTM_GETRULE, NLM_F_DUMP, &[0; HEADER]) {
        // The kernel has only the main table.
        Err(error) if crate::sys::errno(&error) == libc::EOPNOTSUPP => Vec::new(),
        replies => replies?,
    };
    let is_unicast = |reply: &&Vec<u8>| {
        reply
            .first()
            .is_some_and(|&family| [libc::AF_INET, libc::AF_INET6].contains(&family.into()))
    };
    let rules = replies.iter().filter(is_unicast).map(|reply| read_rule(reply));
    rules.collect::<Option<_>>().ok_or_else(malformed)
}

fn read_rule(reply: &[u8]) -> Option<RoutingRule> {
    let (&[family, destination_len, source_len, tos, table, _, _, action, flags @ ..], rest) =
        reply.split_first_chunk::<HEADER>()?;
    let ipv6 = i32::from(family) == libc::AF_INET6;
    let get = |kind| attribute(rest, kind);
    let number = |kind| word_at(get(kind)?, 0);
    let suppressed = |kind| number(kind).filter(|&value| value != u32::MAX);
    let byte = |kind| get(kind)?.first().copied();
    let port = |kind, at: usize| Some(u16::from_ne_bytes(*get(kind)?.get(at..)?.first_chunk()?));
    let ports = |kind| Some(port(kind, 0)?..=port(kind, 2)?);
    let is_unknown = |(kind, _)| !DECODED.contains(&kind) && !NOT_SELECTORS.contains(&kind);
    let traffic_class = match (byte(DSCP), tos) {
        (Some(dscp), _) => (byte(DSCP_MASK).unwrap_or(0x3f) << 2, dscp << 2),
        (None, 0) => (0, 0),
        // IPv4 compares only the three TOS bits of RFC 791.
        (None, tos) => (if ipv6 { 0xfc } else { 0x1c }, tos),
    };
    Some(RoutingRule {
        priority: number(PRIORITY).unwrap_or(0),
        is_inverted: u32::from_ne_bytes(flags) & INVERTED != 0,
        source: prefix(get(SOURCE), ipv6, source_len)?,
        destination: prefix(get(DESTINATION), ipv6, destination_len)?,
        input: get(INPUT_DEVICE).map(text),
        output: get(OUTPUT_DEVICE).map(text),
        is_for_vrfs: get(VRF).is_some(),
        mark: number(MARK),
        first_user: number(USERS).unwrap_or(0),
        mark_mask: number(MARK_MASK).unwrap_or(0),
        traffic_class,
        protocol: byte(PROTOCOL).filter(|&protocol| protocol != 0),
        ports: [SOURCE_PORTS, DESTINATION_PORTS].map(ports),
        suppressed_len: suppressed(SUPPRESS_PREFIX_LEN),
        has_other_conditions: attributes(rest).any(is_unknown)
            || PORT_MASKS.iter().any(|&kind| port(kind, 0).is_some_and(|mask| mask != u16::MAX))
            || suppressed(SUPPRESS_GROUP).is_some(),
        action: match action {
            FR_ACT_TO_TBL => RuleAction::Lookup(number(TABLE).unwrap_or(table.into())),
            FR_ACT_GOTO => RuleAction::Goto(number(GOTO)?),
            FR_ACT_NOP => RuleAction::Nop,
            FR_ACT_UNREACHABLE => RuleAction::Unreachable,
            FR_ACT_PROHIBIT => RuleAction::Prohibit,
            _ => RuleAction::Blackhole,
        },
    })
}

impl RoutingRule {
    /// Whether this is `from all lookup main`.
    pub fn is_plain_main(&self) -> bool {
        self.action == RuleAction::Lookup(MAIN_TABLE)
            && !self.is_inverted
            && !self.has_other_conditions
            && !self.is_for_vrfs
            && self.source.bits() == 0
            && self.destination.bits() == 0
            && self.first_user == 0
            && self.input.is_none()
            && self.output.is_none()
            && self.mark_mask == 0
            && self.traffic_class == (0, 0)
            && self.protocol.is_none()
            && self.ports == [None, None]
            && self.suppressed_len.is_none()
    }

    fn may_match(&self, devices: &[&Link], is_foreign: impl Fn(Prefix) -> bool) -> bool {
        let is_ours = |name: &String| devices.iter().any(|device| device.name == *name);
        self.is_inverted
            || (self.input.as_ref().is_none_or(is_ours)
                && self.output.is_none()
                && !self.is_for_vrfs
                && self.first_user == 0
                && is_foreign(self.source))
    }
}

/// Describes the first rule that could divert forwarded packets from the main table. `is_foreign`
/// tells whether such packets may come from a prefix.
pub fn first_that_applies(
    rules: &[RoutingRule],
    devices: &[&Link],
    is_foreign: impl Fn(Prefix) -> bool,
) -> Option<String> {
    for family in
        rules.chunk_by(|a, b| a.source.network().is_ipv6() == b.source.network().is_ipv6())
    {
        // Later rules see only packets that have no route, which we do not forward either.
        let Some(main) = family.iter().position(RoutingRule::is_plain_main) else {
            return Some("the lack of a policy rule `from all lookup main`".into());
        };
        let diverts = |rule: &&RoutingRule| match rule.action {
            RuleAction::Lookup(LOCAL_TABLE | MAIN_TABLE) => false,
            RuleAction::Nop => false,
            _ => rule.may_match(devices, &is_foreign),
        };
        if let Some(rule) = family[..main].iter().find(diverts) {
            return Some(format!("the policy rule `{rule}`"));
        }
    }
    None
}

/// Writes the rule in the notation of `ip rule add`.
impl fmt::Display for RoutingRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.source.network().is_ipv6() { "ip -6" } else { "ip" };
        write!(out, "{family} rule pref {} ", self.priority)?;
        if self.is_inverted {
            write!(out, "not ")?;
        }
        match self.source.bits() {
            0 => write!(out, "from all ")?,
            _ => write!(out, "from {} ", self.source)?,
        }
        if self.destination.bits() > 0 {
            write!(out, "to {} ", self.destination)?;
        }
        if let Some(device) = &self.input {
            write!(out, "iif {device} ")?;
        }
        if let Some(mark) = self.mark {
            write!(out, "fwmark {mark:#x} ")?;
        }
        match self.action {
            RuleAction::Lookup(table) => write!(out, "lookup {table}"),
            RuleAction::Goto(priority) => write!(out, "goto {priority}"),
            other => write!(out, "{}", format!("{other:?}").to_lowercase()),
        }
    }
}
