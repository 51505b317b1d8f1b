//! Policy routing: choosing a table by the rules of `ip rule`.

use super::Devices;
use crate::common::firewall::{NO_DEVICE, Packet, Slot};
use crate::common::routing::table::{Fib, Snapshot, Target};
use netslice::kernel::policy::{RoutingRule, RuleAction};
use netslice::kernel::{LOCAL_TABLE, MAIN_TABLE};
use std::net::IpAddr;

/// The number of a device that no packet of ours comes by.
const OTHER_DEVICE: u64 = u64::MAX;

/// What the rules can select by.
#[derive(Clone, Copy)]
pub struct RouteRequest {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// A number in [`Devices`]. The host's own packets have no device.
    pub input: u64,
    pub vrf_table: Option<u32>,
    pub mark: u32,
    traffic_class: u8,
    protocol: u8,
    ports: [u16; 2],
}

impl RouteRequest {
    pub fn of(packet: &Packet<'_>, devices: &Devices) -> Self {
        let input = devices.routed_from(packet[Slot::Input]);
        RouteRequest {
            source: packet.source(),
            destination: packet.destination(),
            input,
            vrf_table: devices.get(input).vrf_table,
            mark: packet[Slot::Mark] as u32,
            traffic_class: packet.traffic_class(),
            protocol: packet.protocol(),
            ports: packet.ports().filter(|_| packet.fragment_header.is_none()).unwrap_or_default(),
        }
    }

    /// The request for the way back, for a packet that comes by `input`.
    pub fn reversed(self, input: u64) -> Self {
        let ports = [self.ports[1], self.ports[0]];
        RouteRequest { source: self.destination, destination: self.source, input, ports, ..self }
    }
}

/// The result of policy routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The number of a target, which is zero without a route.
    Target(u32),
    /// A rule drops the packet.
    Blackhole,
    Prohibited,
    /// Only the kernel can tell.
    Unknown,
}

/// A rule, with the number of its input device.
type Rule = (RoutingRule, Option<u64>);

/// The rules of one IP version, in order.
#[derive(Default)]
pub struct RoutingRules {
    rules: Vec<Rule>,
    /// Whether a forwarded packet can meet a rule before the main table, or one that drops it after that.
    diverts: bool,
    /// Whether a packet that the main table has no route for goes on to other tables.
    has_fallback: bool,
}

/// Whether all of a rule's selectors hold, leaving out its `not`.
fn selects((rule, input): &Rule, request: &RouteRequest) -> bool {
    let (class_mask, class) = rule.traffic_class;
    let mut ports = rule.ports.iter().zip(request.ports);
    input.is_none_or(|input| input == request.input)
        && rule.source.contains(request.source)
        && rule.destination.contains(request.destination)
        && (rule.mark.unwrap_or(0) ^ request.mark) & rule.mark_mask == 0
        && request.traffic_class & class_mask == class
        && rule.protocol.is_none_or(|protocol| protocol == request.protocol)
        && ports.all(|(range, port)| range.as_ref().is_none_or(|range| range.contains(&port)))
        && (!rule.is_for_vrfs || request.vrf_table.is_some())
        // A forwarded packet is bound to no device, and counts as root's.
        && rule.output.is_none()
        && rule.first_user == 0
}

impl RoutingRules {
    /// Takes the rules of one IP version from `all`.
    pub fn new(all: &[RoutingRule], is_ipv6: bool, devices: &Devices) -> Self {
        let number_of = |name: &String| match devices.infos.iter().position(|it| it.name == *name) {
            _ if name == "lo" => NO_DEVICE,
            Some(number) => number as u64,
            None => OTHER_DEVICE,
        };
        let of_version = all.iter().filter(|rule| rule.source.network().is_ipv6() == is_ipv6);
        let rules: Vec<Rule> =
            of_version.map(|rule| (rule.clone(), rule.input.as_ref().map(number_of))).collect();

        let has_vrfs = devices.settings.iter().any(|device| device.vrf_table.is_some());
        let can_act = |(rule, input): &&Rule| {
            let is_for_others = matches!(input, Some(NO_DEVICE | OTHER_DEVICE))
                || rule.output.is_some()
                || rule.first_user != 0
                || (rule.is_for_vrfs && !has_vrfs);
            let is_idle = matches!(rule.action, RuleAction::Nop | RuleAction::Lookup(LOCAL_TABLE));
            !is_idle && (rule.is_inverted || !is_for_others)
        };
        let mut acting = rules.iter().filter(can_act).map(|(rule, _)| rule);
        let begins_with_main = acting.next().is_some_and(RoutingRule::is_plain_main);
        let has_fallback = acting.clone().next().is_some();
        let only_looks_up = acting
            .all(|rule| matches!(rule.action, RuleAction::Lookup(_)) && !rule.has_other_conditions);
        // A kernel without policy routing lists no rules.
        let is_plain = rules.is_empty() || (begins_with_main && only_looks_up);
        RoutingRules { rules, diverts: !is_plain, has_fallback }
    }

    /// Whether the result for a forwarded packet can differ from that of the main table.
    #[inline]
    pub fn matter(&self, has_other_tables: bool) -> bool {
        self.diverts || (self.has_fallback && has_other_tables)
    }

    pub fn route(&self, request: &RouteRequest, fib: &Fib, snapshot: &Snapshot) -> Route {
        if self.rules.is_empty() {
            return Route::Target(fib.lookup(request.destination));
        }
        let mut rules = self.rules.as_slice();
        while let Some(entry @ (rule, _)) = rules.split_off_first() {
            let is_selected = selects(entry, request);
            if is_selected && rule.has_other_conditions {
                return Route::Unknown;
            }
            if is_selected == rule.is_inverted {
                continue;
            }
            let table = match rule.action {
                RuleAction::Lookup(table) if rule.is_for_vrfs => request.vrf_table.unwrap_or(table),
                RuleAction::Lookup(table) => table,
                RuleAction::Goto(priority) => {
                    // A jump to a priority that no rule has does nothing.
                    let target = rules.iter().position(|(later, _)| later.priority == priority);
                    rules = &rules[target.unwrap_or(0)..];
                    continue;
                }
                RuleAction::Nop => continue,
                RuleAction::Unreachable => break,
                RuleAction::Prohibit => return Route::Prohibited,
                _ => return Route::Blackhole,
            };
            let (number, len) = match table {
                MAIN_TABLE | LOCAL_TABLE => fib.lookup_with_len(request.destination),
                _ => match snapshot.lookup_in(table, request.destination) {
                    Some(found) => found,
                    None if snapshot.lacks_tables => return Route::Unknown,
                    None => continue,
                },
            };
            let is_suppressed = rule.suppressed_len.is_some_and(|longest| len <= longest);
            match snapshot.target(number) {
                Some(Target::Host) => return Route::Target(number),
                // Our main table has the routes of the local one too.
                _ if table == LOCAL_TABLE || number == 0 => {}
                Some(Target::Throw) => {}
                Some(Target::Via(_) | Target::Elsewhere) if is_suppressed => {}
                _ => return Route::Target(number),
            }
        }
        Route::Target(0)
    }
}
