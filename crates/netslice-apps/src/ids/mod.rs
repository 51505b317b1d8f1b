//! A signature-based intrusion detector (IDS), which inline also drops (IPS). It has four stages:
//!
//! ```text
//!  ports ──► Decode ──► Reassemble ──► Detect ──► ports, if inline
//!              │ port scans              │ alerts
//!              └─────────► Log ◄─────────┘
//! ```
//!
//! | Stage | Job |
//! |---|---|
//! | [`Decode`] | checks headers and checksums, reassembles IP fragments, opens tunnels, and finds port scans |
//! | [`Reassemble`] | tracks flows, and puts TCP segments in order |
//! | [`Detect`] | parses the application layer, runs the rules, formats alerts, and gives the verdict |
//! | [`Log`] | queues their lines for the thread that writes them |
//!
//! The first three key their state by the pair of hosts, so each can have any number of replicas.
//! A stage passes what it has learned to the next in the frame's mark. Alerts travel as frames too.
//!
//! The stages do no I/O. [`IdsService`] reads the rules and writes the log beside them.

mod decode;
mod detect;
mod escape;
mod health;
mod ingress;
mod log;
mod mark;
mod network;
mod origin;
mod reassemble;
mod rules;
mod service;
mod settings;
mod table;

pub use decode::Decode;
pub use detect::Detect;
pub use log::{Alerts, Log};
pub use reassemble::Reassemble;
pub use rules::{Rules, Skipped};
pub use service::{IdsService, Report, load_rules, register};
pub use settings::{Event, Format, Mode, Settings};

use detect::{LostFlows, RuleSet};
use health::{Health, Limit};
use ingress::ActivePorts;
use netslice::{Context, Error, Graph, PortSpec, Result, Table, Time};
use rules::RuleSummary;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use table::host_counts::HostCounts;
use table::memcap::{FrameCap, Memcap};

/// How long an idle flow is kept.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long an idle, open TCP connection is kept while the detector fails closed. Linux's conntrack
/// has the same timeout.
const ESTABLISHED_TIMEOUT: Duration = Duration::from_secs(5 * 24 * 3600);
/// A connection that has not even sent a keep-alive for this long is the first to be evicted (RFC
/// 5382 §5).
const STALE_AGE: Duration = Duration::from_secs(124 * 60);

/// The state that all replicas of all four stages share.
struct IdsShared {
    settings: Settings,
    rules: Table<RuleSet>,
    /// Numbers each rule set, so that a flow can tell that the rules were reloaded.
    generations: AtomicU32,
    /// The cap on the bytes of all streams and flowbits.
    memory: Memcap,
    /// The cap on IP fragments that wait for their datagram.
    fragments: FrameCap,
    /// The cap on out-of-order TCP segments that wait for a gap to be filled.
    segments: FrameCap,
    scans: decode::Scans,
    /// The counts of `threshold` and `detection_filter`.
    thresholds: HostCounts<u64>,
    /// The bits of `xbits` and `hostbits`.
    host_bits: HostCounts<u64>,
    /// The connections that were evicted or timed out. Only a detector that fails closed keeps
    /// them.
    lost_flows: Option<LostFlows>,
    active_ports: ActivePorts,
    health: Health,
    alert_sender: log::AlertSender,
}

impl IdsShared {
    #[inline]
    fn is_inline(&self) -> bool {
        self.settings.mode == Mode::Inline
    }

    fn count(&self, limit: Limit, cx: &mut Context) {
        self.health.limits.count(limit, cx);
    }
}

/// A handle to one detector, from which its stages are made. Clones refer to the same detector.
#[derive(Clone)]
pub struct Ids(Arc<IdsShared>);

fn compile(rules: &Rules, format: Format, generation: u32) -> Result<RuleSet> {
    if rules.loaded() == 0 {
        return Err(Error::new("the rules", format!("none can be used: {rules}")));
    }
    RuleSet::new(rules, format, generation)
}

impl Ids {
    /// Creates a detector, and the queue from which its alerts are taken. Fails if no rule is
    /// loaded.
    pub fn new(rules: &Rules, settings: Settings) -> Result<(Self, Alerts)> {
        if !(1..=50_000_000).contains(&settings.max_flows) {
            return Err(Error::new("max_flows", "out of range").fix("use 1 to 50M"));
        }
        if settings.alert_format() == Format::Text
            && (settings.packet || !settings.events.is_empty())
        {
            return Err(Error::new("--format text", "it has no place for packets or events")
                .fix("use --format eve"));
        }
        let (alert_sender, alerts) = log::alert_queue();
        let shared = IdsShared {
            rules: Table::new(compile(rules, settings.alert_format(), 0)?),
            generations: 0.into(),
            memory: Memcap::new(settings.stream_memory as usize),
            fragments: FrameCap::new(decode::MAX_FRAGMENTS),
            segments: FrameCap::new(reassemble::MAX_EARLY_SEGMENTS),
            scans: decode::Scans::new(settings.alert_format()),
            thresholds: HostCounts::new(),
            host_bits: HostCounts::new(),
            lost_flows: settings.fails_closed().then(LostFlows::new),
            active_ports: ActivePorts::default(),
            health: Health::new(RuleSummary::of(rules)),
            alert_sender,
            settings,
        };
        Ok((Ids(Arc::new(shared)), alerts))
    }

    /// Swaps the rules between two batches. Flows keep their state.
    ///
    /// The call fails, and the old rules stay, if no rule can be used, if a `drop` rule in use
    /// would be skipped, or if a `drop` rule has a new syntax error. A new rule that is merely
    /// unsupported is skipped.
    pub fn set_rules(&self, rules: &Rules) -> Result<()> {
        let outcome = self.swap_rules(rules);
        self.set_reload_error(outcome.clone().err());
        outcome
    }

    fn swap_rules(&self, rules: &Rules) -> Result<()> {
        let generation = self.0.generations.fetch_add(1, Relaxed).wrapping_add(1);
        let set = compile(rules, self.0.settings.alert_format(), generation)?;
        let next = RuleSummary::of(rules);
        let mut control = self.0.health.control();
        control.rules.check_successor(&next, rules)?;
        control.rules = next;
        self.0.rules.publish(set);
        Ok(())
    }

    /// Tells `ctl health` why the last reload failed, or that it succeeded.
    fn set_reload_error(&self, error: Option<Error>) {
        self.0.health.control().reload_error = error;
    }

    /// Tells `ctl health` why alerts cannot be written, or that they can again.
    #[doc(hidden)]
    pub fn set_log_error(&self, error: Option<Error>) {
        self.0.health.control().log_error = error;
    }

    /// Describes each limit that the detector has met, with the time when that last happened.
    #[doc(hidden)]
    pub fn limits_met(&self) -> impl Iterator<Item = (String, Time)> {
        self.0.health.limits.met()
    }

    /// How many alerts were dropped because the queue was full.
    #[doc(hidden)]
    pub fn alerts_lost(&self) -> u64 {
        self.0.alert_sender.lost.load(Relaxed)
    }

    /// Builds the graph of the four stages behind one port, or in inline mode between two.
    pub fn graph(&self, ports: &[PortSpec]) -> Result<Graph> {
        let graph = Graph::new()
            .stage("decode", self.factory(Decode::new))
            .stage("reassemble", self.factory(Reassemble::new))
            .stage("detect", self.factory(Detect::new))
            .stage("log", self.factory(Log::new))
            .link("decode -> reassemble -> detect -> log")
            .link("decode.1 -> log");
        match (ports, self.0.is_inline()) {
            ([only], false) => Ok(graph.port("in", only.clone()).link("in -> decode")),
            ([left, right], true) => Ok(graph
                .port("left", left.clone())
                .port("right", right.clone())
                .link("left -> decode.0")
                .link("right -> decode.1")
                .link("detect.1 -> right")
                .link("detect.2 -> left")),
            _ => Err(Error::new("the ports", "it takes one to watch, or two to sit between")),
        }
    }

    /// Returns a function that makes each replica of a stage with `new`.
    fn factory<S>(&self, new: fn(&Ids) -> S) -> impl FnMut(usize) -> S + Send + use<S> {
        let ids = self.clone();
        move |_| new(&ids)
    }
}
