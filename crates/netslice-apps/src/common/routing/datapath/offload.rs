//! What the routes and the host's policy ask of a flow that is offloaded.

use super::Forwarder;
use crate::common::firewall::tracker::seconds;
use crate::common::firewall::{Audit, CountedRules};
use crate::common::offload::forwarding;
use crate::common::routing::Way;
use crate::common::routing::table::Snapshot;
use netslice::Context;
use netslice::flow_offload::{Action, Flow, Forward, MAX_FLOWS, Report};
use netslice::wire::FlowKey;
use netslice::wire::header::Ethernet;
use std::net::IpAddr;

/// The rules that count each of one replica's flows.
#[derive(Default)]
pub struct FlowCounters {
    rules: Vec<CountedRules>,
    free: Vec<u32>,
}

impl FlowCounters {
    pub fn new(cx: &Context) -> Self {
        let capacity = if cx.offloaded_flows().is_some() { MAX_FLOWS } else { 0 };
        FlowCounters { rules: Vec::with_capacity(capacity), free: Vec::with_capacity(capacity) }
    }

    fn add(&mut self, rules: CountedRules) -> u32 {
        let Some(index) = self.free.pop() else {
            self.rules.push(rules);
            return self.rules.len() as u32 - 1;
        };
        self.rules[index as usize] = rules;
        index
    }
}

/// What a flow's note holds.
#[derive(Clone, Copy)]
pub struct Note {
    /// The stage's input.
    pub input: usize,
    /// An index into [`FlowCounters`].
    counters: u32,
    is_tracked: bool,
}

impl Note {
    pub fn of(flow: &Flow) -> Self {
        let bits = flow.note();
        Note {
            input: usize::from((bits >> 32) as u16),
            counters: bits as u32,
            is_tracked: bits >> 48 != 0,
        }
    }

    fn bits(self) -> u64 {
        u64::from(self.is_tracked) << 48 | (self.input as u64) << 32 | u64::from(self.counters)
    }
}

/// A flow as the firewall sees it: after the translation of its destination, and before that of its source.
fn as_tracked(flow: &Flow, forward: &Forward) -> FlowKey {
    let key = flow.key();
    FlowKey::new(key.protocol(), key.source(), forward.apply(flow).key().destination())
}

/// The next hops on `port` that any table has for `destination`. `main` is the main table's target.
fn hops(
    snapshot: &Snapshot,
    main: u32,
    destination: IpAddr,
    port: usize,
) -> impl Iterator<Item = &Way> {
    let tables = snapshot.other_tables.keys();
    let others = tables.filter_map(move |&table| Some(snapshot.lookup_in(table, destination)?.0));
    let all = others.chain([main]).flat_map(|number| snapshot.next_hops(number));
    all.filter(move |hop| hop.port == port)
}

impl Forwarder {
    /// Has the host's rules take notes on the next packet, for [`offload`](Self::offload).
    pub(crate) fn begin_audit(&mut self) {
        self.enforcer.audit = Audit::default();
        self.enforcer.is_auditing = true;
    }

    pub(crate) fn end_audit(&mut self) {
        self.enforcer.is_auditing = false;
    }

    pub(crate) fn tracks_connections(&mut self) -> bool {
        self.enforcer.policy.current().firewall.tracks.contains(&true)
    }

    /// Offloads the flow of the packet that was audited last, unless the host's policy has to see it.
    pub(crate) fn offload(&mut self, flow: Flow, forward: Forward, cx: &mut Context) -> bool {
        let destination = forward.apply(&flow).key().destination().ip();
        let main = self.fib.lookup(destination);
        let hops = hops(self.fib.snapshot.current(), main, destination, forward.output());
        let mut forward = forward.mtu(hops.filter_map(|hop| hop.mtu).min().unwrap_or(usize::MAX));

        let audit = &self.enforcer.audit;
        let policy = self.enforcer.policy.current();
        let Some(flows) = cx.offloaded_flows().filter(|_| !audit.varies.get()) else {
            return false;
        };
        let key = as_tracked(&flow, &forward);
        let tracker =
            policy.tracker_for(destination.is_ipv6()).filter(|_| !audit.is_untracked.get());
        if let Some(tracker) = tracker {
            let now = seconds(cx.now());
            match tracker.prepare_offload(&key, forward, &flows.windows(), &policy.tracking, now) {
                Some(checked) => forward = checked,
                None => return false,
            }
            if policy.tracking.verifies_checksums {
                forward = forward.only_valid_checksums();
            }
        }
        let counters = self.flow_counters.add(audit.counted.get());
        let note = Note { input: cx.input(), counters, is_tracked: tracker.is_some() };
        let is_offloaded = cx.offload(flow.with_note(note.bits()), Action::Forward(forward));
        if !is_offloaded {
            self.flow_counters.free.push(counters);
            tracker.inspect(|tracker| tracker.release(&key, &forward));
        }
        is_offloaded
    }

    /// Does for the packets of a report what they would have done here: they count in the rules, renew
    /// their connection, and have a stale neighbour confirmed.
    pub(crate) fn follow_report(&mut self, report: &Report, cx: &mut Context) {
        let Report { flow, packets, bytes, end, .. } = report;
        let Some(forward) = forwarding(report) else { return };
        let note = Note::of(flow);
        let ip_bytes = bytes.saturating_sub(packets * Ethernet::LEN as u64);
        for &rule in self.flow_counters.rules[note.counters as usize].numbers() {
            self.enforcer.counters.add(rule, *packets, ip_bytes);
        }
        let key = as_tracked(flow, &forward);
        let policy = self.enforcer.policy.current();
        let tracker = if note.is_tracked { policy.tracker.as_deref() } else { None };
        if end.is_some() {
            self.flow_counters.free.push(note.counters);
            tracker.inspect(|tracker| tracker.release(&key, &forward));
            return;
        }
        if tracker.is_some_and(|it| !it.renew(&key, &policy.tracking, seconds(cx.now()))) {
            cx.take_back(flow);
        }
        let destination = key.destination().ip();
        let main = self.fib.lookup(destination);
        let snapshot = self.fib.snapshot.current();
        for hop in hops(snapshot, main, destination, forward.output()) {
            self.slow.confirm_if_stale(
                (hop.port, hop.gateway.unwrap_or(destination)),
                snapshot,
                cx.now(),
            );
        }
    }
}
