//! Policy routing: the rules of `ip rule` (`linux/fib_rules.h`).

use super::{malformed, prefix, text, word_at};
use crate::sys::netlink::{Link, Netlink, attribute};
use netlink_packet_core::NLM_F_DUMP;
use netslice_wire::Prefix;
use std::{fmt, io};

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
/// Besides those above and the TOS: flow, mark mask, tunnel, protocol, ports, DSCP and flow label.
const OTHER_SELECTORS: [u16; 8] = [11, 16, 12, 22, 23, 24, 25, 26];
const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

/// What a rule does with a packet that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RuleAction {
    /// Looks for a route in this table.
    Lookup(u32),
    /// Goes on with the rule of this priority.
    Goto(u32),
    /// Nothing.
    Nop,
    /// Drops in silence.
    Blackhole,
    /// Drops, and says that the destination is unreachable.
    Unreachable,
    /// Drops, and says that this is forbidden.
    Prohibit,
}

/// A rule of policy routing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutingRule {
    /// The lowest comes first.
    pub priority: u32,
    /// Whether it is for the packets that its selectors do not match.
    pub is_inverted: bool,
    /// The sources. They also tell the rule's family.
    pub source: Prefix,
    /// The destinations.
    pub destination: Prefix,
    /// The device that packets have arrived on, which is `lo` for the host's own.
    pub input: Option<String>,
    /// The device that a socket of the host is bound to.
    pub output: Option<String>,
    /// Whether it is only for devices in a VRF. A lookup is then in that VRF's table.
    pub is_for_vrfs: bool,
    /// The firewall mark.
    pub mark: Option<u32>,
    /// The lowest user that it is for. Forwarded packets are root's.
    pub first_user: u32,
    /// Whether it also selects by something else, such as ports, or passes over some routes.
    pub has_other_conditions: bool,
    /// What it does.
    pub action: RuleAction,
}

pub fn read(netlink: &mut Netlink) -> io::Result<Vec<RoutingRule>> {
    let replies = match netlink.ask(libc::RTM_GETRULE, NLM_F_DUMP, &[0; HEADER]) {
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
    let suppresses = |kind| number(kind).is_some_and(|value| value != u32::MAX);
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
        has_other_conditions: tos != 0
            || OTHER_SELECTORS.iter().any(|&kind| get(kind).is_some())
            || suppresses(SUPPRESS_GROUP)
            || suppresses(SUPPRESS_PREFIX_LEN),
        action: match action {
            1 => RuleAction::Lookup(number(TABLE).unwrap_or(table.into())),
            2 => RuleAction::Goto(number(GOTO)?),
            3 => RuleAction::Nop,
            7 => RuleAction::Unreachable,
            8 => RuleAction::Prohibit,
            _ => RuleAction::Blackhole,
        },
    })
}

impl RoutingRule {
    fn matches_all(&self) -> bool {
        !self.is_inverted
            && !self.has_other_conditions
            && !self.is_for_vrfs
            && (self.source.bits(), self.destination.bits(), self.first_user) == (0, 0, 0)
            && (&self.input, &self.output, self.mark) == (&None, &None, None)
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

/// `is_foreign` tells whether forwarded packets may come from a prefix.
pub fn first_that_applies(
    rules: &[RoutingRule],
    devices: &[&Link],
    is_foreign: impl Fn(Prefix) -> bool,
) -> Option<String> {
    for family in
        rules.chunk_by(|a, b| a.source.network().is_ipv6() == b.source.network().is_ipv6())
    {
        // Later rules see only packets that have no route, which we do not forward either.
        let is_main = |rule: &RoutingRule| rule.action == RuleAction::Lookup(MAIN_TABLE);
        let Some(main) = family.iter().position(|rule| is_main(rule) && rule.matches_all()) else {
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

/// As for `ip rule add`.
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
