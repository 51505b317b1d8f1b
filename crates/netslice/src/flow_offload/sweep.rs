//! Telling a stage what its flows have done, and ending those that are idle.

use super::layout::entry;
use super::table::{State, Table};
use super::{Action, Flow, MAX_FLOWS};
use crate::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A flow ends when the kernel has handled none of its packets for this long.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(1);
/// A program may still be at work on a flow that has just ended, so its slot rests for this long.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// How many flows are looked at between two batches.
const STEP: usize = 128;

/// What the kernel has done with a flow since the last report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The flow, as it was offloaded.
    pub flow: Flow,
    /// Its action.
    pub action: Action,
    /// A super-frame counts as one.
    pub packets: u64,
    /// With the Ethernet headers, and without padding or FCS.
    pub bytes: u64,
    /// Set in the last report, which comes a second or two after the flow has ended.
    pub end: Option<End>,
}

/// Why a flow is no longer offloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// It has been idle for [`IDLE_TIMEOUT`].
    Idle,
    /// A stage or the runtime has taken it back.
    TakenBack,
}

/// What we know of the flow in one slot.
pub struct Record {
    pub flow: Flow,
    pub action: Action,
    pub out_port: Option<usize>,
    pub end: Option<End>,
    /// The packets and bytes of all reports so far.
    reported: [u64; 2],
    /// When a sweep has first seen the flow, or last seen it move.
    active_at: Option<Time>,
    /// When a sweep has first seen that it has ended.
    ended_at: Option<Time>,
}

impl Record {
    pub fn new(flow: Flow, action: Action, out_port: Option<usize>) -> Self {
        Record {
            flow,
            action,
            out_port,
            end: None,
            reported: [0; 2],
            active_at: None,
            ended_at: None,
        }
    }

    /// Whether it is for the packets of `flow`, whatever its note.
    pub fn is_for(&self, flow: &Flow) -> bool {
        self.flow.with_note(0) == flow.with_note(0)
    }

    /// Whether `matches` holds for its packets as they arrive, or as they leave.
    pub fn shows_as(&self, matches: impl Fn(&Flow) -> bool) -> bool {
        matches(&self.flow)
            || matches!(self.action, Action::Forward(forward) if matches(&forward.apply(&self.flow)))
    }
}

/// The flows that one replica has offloaded.
pub struct OwnFlows {
    slots: Vec<u32>,
    /// The position in `slots` at which the sweep goes on.
    next: usize,
    pub next_sweep: Time,
    /// The reports that the stage has yet to get.
    pub reports: Vec<Report>,
}

impl OwnFlows {
    pub fn new(offloads_flows: bool) -> Self {
        let capacity = |full| if offloads_flows { full } else { 0 };
        OwnFlows {
            slots: Vec::with_capacity(capacity(MAX_FLOWS)),
            next: 0,
            next_sweep: Time::NEVER,
            reports: Vec::with_capacity(capacity(STEP)),
        }
    }

    pub fn add(&mut self, slot: u32, now: Time) {
        self.slots.push(slot);
        self.next_sweep = self.next_sweep.min(now + PERIOD);
    }

    /// Has the next steps go through all flows, from the first.
    pub fn restart_sweep(&mut self) {
        self.next = 0;
    }

    pub fn take_all_back(&self, table: &Table) {
        let mut state = table.state();
        for &slot in &self.slots {
            if state.records[slot as usize].end.is_none() {
                table.end(&mut state, slot, End::TakenBack);
            }
        }
    }

    /// Makes the reports of the next few flows, and returns whether the sweep is complete. In the run's
    /// `last` sweep no flow waits for its grace period.
    pub fn sweep_step(&mut self, table: &Table, now: Time, last: bool) -> bool {
        if self.next == 0 && !self.slots.is_empty() {
            table.renew_lease();
            table.follow_xdp_targets();
        }
        let mut state = table.state();
        for _ in 0..STEP {
            let Some(&slot) = self.slots.get(self.next) else {
                self.next = 0;
                self.next_sweep = if self.slots.is_empty() { Time::NEVER } else { now + PERIOD };
                return true;
            };
            let report = table.report(&mut state, slot, now, last);
            if report.end.is_some() {
                self.slots.swap_remove(self.next);
            } else {
                self.next += 1;
            }
            if report.packets > 0 || report.end.is_some() {
                self.reports.push(report);
            }
        }
        false
    }
}

impl Table {
    /// The slot is free again once this has returned an end.
    fn report(&self, state: &mut State, slot: u32, now: Time, last: bool) -> Report {
        let counts =
            [entry::PACKETS, entry::BYTES].map(|word| self.entry(slot)[word].load(Relaxed));
        let record = &mut state.records[slot as usize];
        let before = std::mem::replace(&mut record.reported, counts);
        let mut report = Report {
            flow: record.flow,
            action: record.action,
            packets: counts[0] - before[0],
            bytes: counts[1] - before[1],
            end: None,
        };
        if report.packets > 0 {
            record.active_at = Some(now);
        }
        if record.end.is_none() {
            if now.since(*record.active_at.get_or_insert(now)) >= IDLE_TIMEOUT {
                self.end(state, slot, End::Idle);
            }
            return report;
        }
        let key = record.flow.map_key();
        let has_just_ended = record.ended_at.is_none();
        if last || now.since(*record.ended_at.get_or_insert(now)) >= GRACE_PERIOD {
            report.end = record.end;
            state.free_slots.push(slot);
        }
        // The key may lead to a newer slot by now.
        if let Some(maps) = &self.kernel
            && has_just_ended
            && !state.slots.contains_key(&key)
        {
            maps.slots.remove(&key);
        }
        report
    }

    /// Takes back the flows that XDP can no longer send out of their port.
    fn follow_xdp_targets(&self) {
        let ports = self.state().ports.len();
        for port in 0..ports {
            let support = self.state().ports[port];
            if support.takes_xdp && !support.ask_for_xdp() {
                let mut state = self.state();
                state.ports[port].takes_xdp = false;
                self.end_all(&mut state, |record| record.out_port == Some(port));
            }
        }
    }
}
