//! The compiled rules alone, for benchmarks and for fuzzing.

use crate::common::firewall::{
    Compiler, Counters, DeviceInfo, Environment, Packet, Phase, Program, ReplicaCounters, Routes,
    Slot, Unreadable,
};
use netslice::Time;
use netslice::kernel::nftables::{RouteQuery, Ruleset};
use std::cell::Cell;
use std::sync::Arc;

/// Evaluates rules without connections or routes, for packets from `left` to `right`.
pub struct Classifier {
    programs: [Program; 2],
    counters: Arc<ReplicaCounters>,
}

struct NoRoutes;

impl Routes for NoRoutes {
    fn query(&self, _: RouteQuery, _: &Packet<'_>) -> Result<u128, Unreadable> {
        Err(Unreadable::Unknown)
    }

    fn path_mtu(&self, _: &Packet<'_>) -> usize {
        usize::MAX
    }
}

impl Classifier {
    /// Compiles a rule set.
    pub fn new(ruleset: &Ruleset) -> Self {
        let counters = Counters::default();
        let devices = ["", "left", "right"]
            .map(|name| DeviceInfo { name: name.into(), ..DeviceInfo::default() });
        let firewall = Compiler::new(counters.clone()).compile(ruleset, &[], &devices);
        Classifier { programs: firewall.programs, counters: counters.for_replica() }
    }

    /// Whether every chain accepts an Ethernet frame with IP.
    #[inline]
    pub fn accepts(&self, frame: &[u8]) -> bool {
        let Some(mut packet) = Packet::read(frame, 1) else { return false };
        let program = &self.programs[usize::from(packet.is_ipv6)];
        let environment = Environment {
            now: Time::default(),
            counters: &self.counters,
            routes: &NoRoutes,
            log: None,
            audit: None,
            unlogged: &Cell::new(0),
        };
        let mut passes = |phase| {
            packet[Slot::Output] = if phase == Phase::AfterRouting { 2 } else { 0 };
            program.run(phase, &mut packet, &environment).is_ok()
        };
        Phase::PREROUTING.into_iter().all(&mut passes) && passes(Phase::AfterRouting)
    }
}
