//! One packet's way through the host's policy, in the kernel's order: raw chains, connection tracking,
//! prerouting, the routing decision, forward and postrouting.

use super::forward::may_be_forwarded;
use super::route_queries::RouteQueries;
use super::slow_path::{Refusal, SlowPath};
use crate::common::firewall::tracker::{Arrival, Tracker, Tracking};
use crate::common::firewall::{Environment, Outcome, Packet, Phase, Program, Slot};
use crate::common::routing::policy::{Devices, Role, Route};
use crate::common::routing::table::{Adjacency, Target, Way};
use netslice::kernel::conntrack::{Connection, status};
use netslice::kernel::nftables::{Rejection, ct_state};
use netslice::wire::header::Ethernet;
use netslice::{Frame, Time};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

/// The drop reason of a packet that needs the kernel, where the kernel cannot take it.
pub const HOST_POLICY: &str = "host_policy";
/// DCCP, SCTP and UDP-Lite, for which the kernel has trackers of their own.
const KERNELS_PROTOCOLS: [u8; 3] = [33, 132, 136];

/// Where an accepted packet goes.
#[derive(Clone, Copy)]
pub enum Exit {
    Adjacent(Adjacency),
    Via(Way),
    /// Back to the stage, which has more to do with it.
    Stage,
    /// The same, for a packet that has to leave by this target and not by that of the main table.
    Diverted(u32),
}

/// What is to become of a packet.
#[derive(Clone, Copy)]
pub enum Verdict {
    Pass(Exit),
    Drop(&'static str),
    Reject(Rejection),
    /// The routes do not let it through.
    Refuse(Refusal),
    HandBack,
    /// It needs the kernel, which cannot take it, for the rule with this number or else for its route.
    Stranded(Option<u32>),
}

/// Why a packet has not reached its exit.
enum Stop {
    Verdict(Verdict),
    Kernel { rule: Option<u32>, translates_source: bool },
}

impl Stop {
    const KERNEL: Stop = Stop::Kernel { rule: None, translates_source: false };
}

impl From<Outcome> for Stop {
    #[inline(always)]
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Drop => Stop::Verdict(Verdict::Drop("firewall")),
            Outcome::Reject(rejection) => Stop::Verdict(Verdict::Reject(rejection)),
            Outcome::Kernel { rule, translates_source } => {
                Stop::Kernel { rule: Some(rule), translates_source }
            }
        }
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Stop::Verdict(Verdict::Refuse(refusal))
    }
}

/// The state of one packet on its way.
pub struct Traversal<'a> {
    pub role: Role,
    pub routes: RouteQueries<'a>,
    pub environment: &'a Environment<'a>,
    pub arrival: Arrival<'a>,
    /// The port that the packet has come by.
    pub input: usize,
    /// The port that the packet leaves by, if the stage has chosen it.
    pub output: Option<usize>,
    /// Whether the kernel would forward what is handed back on the packet's port.
    pub may_hand_back: bool,
    /// For a packet that has been made of fragments, the longest of those. They have been through the
    /// earliest chains, and it is they that have to fit the MTU.
    pub longest_fragment: Option<&'a Frame>,
    /// `None` until the packet has met the tracker.
    pub tracking: Option<Tracking>,
    /// A connection of ours that the kernel has to learn of before it gets the packet.
    pub handed_over: Option<Connection>,
}

fn contains(ranges: &[RangeInclusive<IpAddr>], address: IpAddr) -> bool {
    let next = ranges.partition_point(|range| *range.end() < address);
    ranges.get(next).is_some_and(|range| *range.start() <= address)
}

impl<'a> Traversal<'a> {
    #[inline(always)]
    fn tracker(&self, packet: &Packet<'_>) -> Option<&'a Tracker> {
        self.routes.policy.tracker_for(packet.is_ipv6)
    }

    /// The destination that routing goes by.
    #[inline(always)]
    fn destination(&self, packet: &Packet<'_>) -> IpAddr {
        self.arrival.inside.map_or_else(|| packet.destination(), |inside| (*inside.ip()).into())
    }

    #[inline(always)]
    pub fn run(
        &mut self,
        packet: &mut Packet<'_>,
        frame: &Frame,
        slow: &mut SlowPath,
        now: Time,
    ) -> Verdict {
        let result = self.traverse(packet, frame, slow, now);
        if let (Some(tracker), Some(tracking)) = (self.tracker(packet), self.tracking)
            && !tracker.confirm(tracking, packet, result.is_ok(), self.arrival)
        {
            return Verdict::Drop("table_full");
        }
        match result {
            Ok(exit) => Verdict::Pass(exit),
            Err(stop) => self.conclude(stop, packet),
        }
    }

    /// The verdict on a packet that has taken the [short way](super::settled), and met `outcome` there.
    pub fn conclude_outcome(&mut self, outcome: Outcome, packet: &mut Packet<'_>) -> Verdict {
        self.conclude(outcome.into(), packet)
    }

    #[inline(never)]
    fn conclude(&mut self, stop: Stop, packet: &mut Packet<'_>) -> Verdict {
        let verdict = match stop {
            Stop::Kernel { rule, translates_source } => {
                return self.hand_back(packet, rule, translates_source);
            }
            Stop::Verdict(verdict) => verdict,
        };
        // One of the kernel's helpers may be expecting this connection.
        let may_be_related =
            self.tracking == Some(Tracking::New) && self.routes.policy.firewall.has_helpers;
        if may_be_related && self.kernel_takes(packet, false) {
            return self.hand_back(packet, None, false);
        }
        if let (Verdict::Reject(Rejection::Reset), Some(tracker), Some(tracking)) =
            (verdict, self.tracker(packet), self.tracking)
        {
            tracker.close(tracking, packet, self.arrival);
        }
        verdict
    }

    /// Whether the kernel would do with the packet what is wanted. Beside a NAT it would not translate.
    fn kernel_takes(&self, packet: &Packet<'_>, translates_source: bool) -> bool {
        let Role::Nat { outside } = self.role else { return self.may_hand_back };
        let route = self.routes.route(packet, packet.destination());
        let stays_inside = route != Route::Unknown
            && self.routes.hops(route).iter().all(|hop| hop.port != outside);
        self.may_hand_back && self.arrival.inside.is_none() && (translates_source || stays_inside)
    }

    fn hand_back(
        &mut self,
        packet: &mut Packet<'_>,
        rule: Option<u32>,
        translates_source: bool,
    ) -> Verdict {
        let tracker = self.tracker(packet);
        if !self.kernel_takes(packet, translates_source) {
            if let (Some(tracker), Some(Tracking::Kernels(number))) = (tracker, self.tracking) {
                tracker.forget(number);
            }
            let route = self.routes.route(packet, self.destination(packet));
            return match (rule, self.routes.target(route)) {
                (None, Some(Target::Elsewhere)) => Verdict::Drop("other_device"),
                _ => Verdict::Stranded(rule),
            };
        }
        if let Some(tracker) = tracker {
            let tracking = self.track(tracker, packet);
            if translates_source {
                packet[Slot::Status] |= u64::from(status::SOURCE_NAT);
            }
            self.handed_over = tracker.leave_to_kernel(tracking, packet, self.arrival);
        }
        Verdict::HandBack
    }

    #[inline(always)]
    fn track(&mut self, tracker: &Tracker, packet: &mut Packet<'_>) -> Tracking {
        if let Some(tracking) = self.tracking {
            return tracking;
        }
        let is_exempt = packet[Slot::State] == u64::from(ct_state::UNTRACKED);
        let tracking =
            if is_exempt { Tracking::Without } else { tracker.track(packet, self.arrival) };
        self.tracking = Some(tracking);
        tracking
    }

    /// Whether a packet of no connection that we know may belong to one that the kernel knows.
    #[inline(never)]
    fn may_be_kernels(&self, tracker: &Tracker, tracking: Tracking, packet: &Packet<'_>) -> bool {
        let [destinations, sources] = &self.routes.policy.firewall.translated;
        let is_icmp_error = tracking == Tracking::Stray && packet.ports().is_none();
        tracker.is_importing.load(Relaxed)
            || KERNELS_PROTOCOLS.contains(&packet.protocol())
            || contains(destinations, packet.source())
            || contains(sources, packet.destination())
            || (is_icmp_error && !(destinations.is_empty() && sources.is_empty()))
    }

    #[inline(always)]
    fn traverse(
        &mut self,
        packet: &mut Packet<'_>,
        frame: &Frame,
        slow: &mut SlowPath,
        now: Time,
    ) -> Result<Exit, Stop> {
        let program = &self.routes.policy.firewall.programs[usize::from(packet.is_ipv6)];
        let destination = self.destination(packet);
        let mut route = self.routes.route(packet, destination);
        match self.routes.target(route) {
            // The kernel has the connections of other devices, so it has to run all of the chains.
            Some(Target::Elsewhere) if self.kernel_takes(packet, false) => {
                return Err(Stop::KERNEL);
            }
            // The host's input chains are still to come.
            Some(Target::Host) if matches!(self.role, Role::Tunnel { .. }) => {
                return Ok(Exit::Stage);
            }
            _ => {}
        }
        self.prerouting(program, packet)?;
        if packet[Slot::Mark] != 0 {
            route = self.routes.route(packet, destination);
        }
        let (exit, output) = match self.output {
            Some(output) => (Exit::Stage, output),
            None => self.choose_exit(route, packet, frame, slow, now)?,
        };
        packet[Slot::Output] = Devices::of_port(output);
        program.run(Phase::AfterRouting, packet, self.environment)?;
        if packet.is_first && !packet.is_ipv6 && self.role == (Role::Nat { outside: output }) {
            packet[Slot::Status] |= u64::from(status::SOURCE_NAT);
        }
        Ok(exit)
    }

    #[inline(always)]
    fn prerouting(&mut self, program: &Program, packet: &mut Packet<'_>) -> Result<(), Stop> {
        if self.longest_fragment.is_none() {
            program.run(Phase::BeforeReassembly, packet, self.environment)?;
        }
        program.run(Phase::BeforeTracking, packet, self.environment)?;
        if let Some(tracker) = self.tracker(packet) {
            match self.track(tracker, packet) {
                Tracking::Known(_) | Tracking::Without => {}
                Tracking::Kernels(_) => {
                    let translates_source =
                        packet[Slot::Status] & u64::from(status::SOURCE_NAT) != 0;
                    return Err(Stop::Kernel { rule: None, translates_source });
                }
                unknown
                    if self.may_be_kernels(tracker, unknown, packet)
                        && self.kernel_takes(packet, false) =>
                {
                    return Err(Stop::KERNEL);
                }
                Tracking::New | Tracking::Stray => {}
            }
        }
        program.run(Phase::BeforeTranslation, packet, self.environment)?;
        if let Some(inside) = self.arrival.inside {
            packet.translate_destination(inside);
        }
        program.run(Phase::BeforeRouting, packet, self.environment)?;
        match self.routes.policy.devices.get(packet[Slot::Input]).master {
            Some(vrf) => self.arrive_again(vrf, program, packet),
            None => Ok(()),
        }
    }

    /// A packet from a member of a VRF passes the prerouting hook a second time, as one from the VRF.
    #[inline(never)]
    fn arrive_again(
        &self,
        vrf: u64,
        program: &Program,
        packet: &mut Packet<'_>,
    ) -> Result<(), Stop> {
        packet[Slot::Input] = vrf;
        let is_first = std::mem::take(&mut packet.is_first);
        let outcome = Phase::PREROUTING
            .into_iter()
            .try_for_each(|phase| program.run(phase, packet, self.environment));
        packet.is_first = is_first;
        Ok(outcome?)
    }

    /// The routing decision. Returns the exit, and the port that the packet will leave by.
    #[inline(always)]
    fn choose_exit(
        &self,
        route: Route,
        packet: &Packet<'_>,
        frame: &Frame,
        slow: &mut SlowPath,
        now: Time,
    ) -> Result<(Exit, usize), Stop> {
        let snapshot = self.routes.snapshot;
        let number = match route {
            Route::Target(number) => number,
            Route::Blackhole => return Err(Refusal::BLACKHOLE.into()),
            Route::Prohibited => return Err(Refusal::PROHIBITED.into()),
            Route::Unknown => return Err(Stop::KERNEL),
        };
        let adjacency = snapshot.adjacencies.get(number as usize).copied().unwrap_or_default();
        let first_port = match snapshot.target(number) {
            _ if adjacency.mtu > 0 => usize::from(adjacency.port),
            Some(Target::Via(hops)) if !hops.is_empty() => hops[0].port,
            Some(Target::Elsewhere) => return Err(Stop::KERNEL),
            other => return Err(Refusal::of_target(other).into()),
        };
        match self.routes.has_reverse_path(packet, Devices::of_port(first_port)) {
            Ok(true) => {}
            Ok(false) => return Err(Stop::Verdict(Verdict::Drop("reverse_path"))),
            Err(_) => return Err(Stop::KERNEL),
        }
        if let Role::Nat { outside } = self.role {
            let goes_outside = snapshot.next_hops(number).iter().any(|hop| hop.port == outside);
            if goes_outside || self.input == outside || self.arrival.inside.is_some() {
                let output = if goes_outside { outside } else { first_port };
                if number == self.routes.fib.lookup(self.destination(packet)) {
                    return Ok((Exit::Stage, output));
                }
                // The main table may have no route for an error, so that has to be made here.
                slow.choose(frame, self.longest_fragment.unwrap_or(frame), number, snapshot, now)?;
                return Ok((Exit::Diverted(number), output));
            }
        }
        let fits = frame.len() <= Ethernet::LEN + usize::from(adjacency.mtu);
        if fits && frame.first_chunk().is_some_and(may_be_forwarded) {
            return Ok((Exit::Adjacent(adjacency), first_port));
        }
        let hop =
            slow.choose(frame, self.longest_fragment.unwrap_or(frame), number, snapshot, now)?;
        Ok((Exit::Via(hop), hop.port))
    }
}
