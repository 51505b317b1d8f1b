//! The third stage: runs the rules on each flow, and inline gives the verdict.
//!
//! A packet goes through [`inspector`], which finds its flow. From there [`inspect`] runs the rules
//! for single packets, and [`stream`] those for TCP streams. [`transaction`] runs those on the buffers
//! of HTTP, DNS and TLS. All ask a [`prefilter`] for candidates, and [`evaluate`] tries each candidate in full.

mod compile;
mod evaluate;
mod flow;
mod header_filter;
mod inspect;
mod inspector;
mod lost_flows;
mod mpm;
mod offload;
mod packet_tests;
mod placed;
mod prefilter;
mod state;
mod stream;
mod transaction;
mod window;

pub use compile::RuleSet;
pub use lost_flows::LostFlows;

use crate::common::offload::OffloadMode;
use crate::ids::health::Limit;
use crate::ids::log::lines::Lines;
use crate::ids::mark::{self, PacketClock};
use crate::ids::rules::Counts;
use crate::ids::table::FairTable;
use crate::ids::table::prefetch::prefetch_flows;
use crate::ids::{ESTABLISHED_TIMEOUT, IDLE_TIMEOUT, Ids, IdsShared};
use inspect::Scratch;
use inspector::{Flows, Inspector, UNINSPECTED, Verdict};
use netslice::cache::prefetch;
use netslice::flow_offload::Report;
use netslice::{
    Batch, Bucket, Buckets, Context, Needs, Replication, Result, Stage, Status, TableReader, Time,
};
use std::fmt;
use std::sync::Arc;

/// The buffers that are reserved for alerts, which are frames. One batch may raise many.
const ALERTS: usize = 8192;
/// The large ones among them, each of which takes many long lines.
const LARGE_ALERTS: usize = 128;
const LOG: usize = 0;

/// The answer to `ctl rules`.
#[derive(serde::Serialize)]
struct RulesAnswer {
    #[serde(flatten)]
    counts: Counts,
    reload_error: Option<String>,
}

impl fmt::Display for RulesAnswer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { loaded, skipped, drop_loaded, drop_skipped } = self.counts;
        writeln!(out, "{loaded} loaded, of which {drop_loaded} drop")?;
        write!(out, "{skipped} skipped, of which {drop_skipped} would drop")?;
        if let Some(error) = &self.reload_error {
            write!(out, "\nnot reloaded: {error}")?;
        }
        Ok(())
    }
}

/// The stage that runs the rules. Alerts leave by output 0. Inline, a frame that passes leaves by
/// output 1 if it came from the first port, and otherwise by output 2.
pub struct Detect {
    shared: Arc<IdsShared>,
    rules: TableReader<RuleSet>,
    flows: Flows,
    /// For each bucket, the verdict on its latest run of pseudo packets.
    verdicts: Box<[Verdict]>,
    scratch: Scratch,
    lines: Lines,
    clock: PacketClock,
}

impl Detect {
    /// Creates one replica.
    pub fn new(ids: &Ids) -> Self {
        Detect {
            shared: Arc::clone(&ids.0),
            rules: ids.0.rules.reader(),
            // Flows expire later here than in the reassembly stage, so the table is larger.
            flows: FairTable::new(ids.0.settings.max_flows as usize * 9 / 8 + 64, IDLE_TIMEOUT),
            verdicts: vec![None; Bucket::COUNT].into(),
            scratch: Scratch::default(),
            lines: Lines::new(LOG),
            clock: PacketClock::default(),
        }
    }

    fn inspector<'a>(&'a mut self, cx: &'a mut Context) -> (Inspector<'a>, &'a mut Flows) {
        let Detect { shared, rules, scratch, lines, flows, .. } = self;
        (Inspector { shared, set: rules.current(), scratch, lines, cx }, flows)
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let fails_closed = self.shared.settings.fails_closed();
        let (mut inspector, flows) = self.inspector(cx);
        flows.expire(
            now,
            |flow, idle| {
                fails_closed && flow.is_open() && !flow.is_blocked() && idle < ESTABLISHED_TIMEOUT
            },
            |_, table_key, flow| inspector.retire(table_key, flow, "timeout"),
        );
    }
}

impl Stage for Detect {
    fn needs(&self) -> Needs {
        let outputs = if self.shared.is_inline() { 3 } else { 1 };
        let offload =
            if self.shared.is_inline() { self.shared.settings.offload } else { OffloadMode::Off };
        offload
            .add_to(Needs::new())
            .holds(ALERTS)
            .holds_large(LARGE_ALERTS)
            .replication(Replication::ByFlow(mark::steering_hash))
            .parts_sides(1)
            .inputs(1..=1)
            .outputs(outputs..=outputs)
            .shared_command("rules", "count the rules in use, and show why a reload was refused")
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.flows)
    }

    fn start(&mut self, cx: &mut Context) {
        self.timer(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let now = self.clock.follow(batch);
        prefetch_flows(batch, &self.flows, |flow, frame| {
            flow.streams[usize::from(frame.mark() & mark::TO_CLIENT != 0)].prefetch()
        });
        let mut inspector = Inspector {
            shared: &self.shared,
            set: self.rules.current(),
            scratch: &mut self.scratch,
            lines: &mut self.lines,
            cx,
        };
        let mut frames = batch.drain().peekable();
        while let Some(mut frame) = frames.next() {
            // No earlier stage has read the payload, which may still be in another core's cache.
            if let Some(next) = frames.peek() {
                next.iter().step_by(64).take(24).for_each(prefetch);
            }
            let bucket = Bucket::of(mark::steering_hash(&mut frame));
            let marks = frame.mark();
            let is_pseudo = marks & mark::PSEUDO != 0;
            let pseudo_verdict = &mut self.verdicts[bucket.index()];
            let own_verdict = if mark::has_low(marks, mark::HEADER_ONLY) {
                inspector.judge_header(&frame)
            } else if marks & mark::INHERITS_VERDICT == 0 {
                let overflow = (marks & mark::NO_ROOM != 0).then_some(Limit::Segments.name());
                inspector.judge(&mut self.flows, &frame, bucket, now).or(overflow)
            } else {
                None
            };
            let inherits = marks & mark::BYPASS == mark::INHERITS_VERDICT
                || mark::has_low(marks, mark::FOLLOWS_PSEUDO);
            let verdict = if inherits { own_verdict.or(*pseudo_verdict) } else { own_verdict };
            // The first drop in a run of pseudo packets is the verdict on the whole run.
            if is_pseudo && (marks & mark::FIRST_PSEUDO != 0 || pseudo_verdict.is_none()) {
                *pseudo_verdict = verdict;
            }
            if verdict == Some(UNINSPECTED) {
                inspector.shared.health.limits.note(Limit::Uninspected, inspector.cx);
            }
            if is_pseudo || !inspector.shared.is_inline() {
                inspector.cx.consume(frame);
            } else if let Some(reason) = verdict {
                inspector.cx.discard(frame, reason);
            } else {
                inspector.cx.send(mark::output_of(marks), frame);
            }
        }
        self.expire(now, cx);
        self.lines.flush(cx);
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        offload::follow_report(&mut self.flows, report, self.clock.now, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let now = self.clock.tick(cx);
        if let Some(lost_flows) = &self.shared.lost_flows {
            lost_flows.age(cx.now());
        }
        self.expire(now, cx);
        let (mut inspector, flows) = self.inspector(cx);
        inspector.make_room_in_memory(flows, now);
        self.lines.flush(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        if words != ["rules"] {
            return Err(crate::common::no_such_command(words));
        }
        let control = self.shared.health.control();
        let reload_error = control.reload_error.as_ref().map(ToString::to_string);
        cx.answer(&RulesAnswer { counts: control.rules.counts, reload_error })
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        self.shared.health.report(self.shared.is_inline(), cx.now(), status);
        let bytes = self.shared.memory.used() as f64;
        status.gauge("ids_stream_bytes", "Memory that the streams have taken.", &[], bytes);
    }

    fn finish(&mut self, cx: &mut Context) {
        let (mut inspector, flows) = self.inspector(cx);
        flows.drain(|_, table_key, flow| inspector.retire(table_key, flow, "shutdown"));
        self.lines.flush(cx);
    }
}
