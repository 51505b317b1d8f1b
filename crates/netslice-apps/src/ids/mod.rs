//! An intrusion detector, as four stages:
//!
//! ```text
//!  ports ──► Decode ──► Reassemble ──► Detect ──► ports, if inline
//!              │ port scans              │ alerts
//!              └─────────► Log ◄─────────┘
//! ```
//!
//! The first three keep their state by pairs of hosts, so each can have any number of replicas. What
//! one has found out goes to the next in the frame's mark, and alerts are frames too.

mod alert;
mod apps;
mod compile;
mod connection;
mod decode;
mod defragment;
mod detect;
mod early;
mod escape;
mod evaluate;
mod eviction;
mod flow;
mod forgotten;
mod health;
mod ingress;
mod inspect;
mod log;
mod mark;
mod matcher;
mod memory;
mod network;
mod reassemble;
mod rules;
mod scans;
mod service;
mod settings;
mod stream;
mod table;
mod tracker;
mod warm;
mod window;

pub use decode::Decode;
pub use detect::Detect;
pub use log::{Alerts, Log};
pub use reassemble::Reassemble;
pub use rules::{Rules, Skipped};
pub use service::{IdsService, Report, load_rules, register};
pub use settings::{Format, Mode, Settings};

use compile::RuleSet;
use forgotten::Forgotten;
use health::{Health, Limit};
use ingress::ActivePorts;
use memory::{Held, Memory};
use netslice::{Context, Error, Graph, PortSpec, Result, Table, Time};
use rules::InUse;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use tracker::Tracker;

/// How long a flow is remembered without a packet.
const IDLE: Duration = Duration::from_secs(300);
/// The same for an open TCP connection while the detector fails closed, as in Linux's conntrack.
const OPEN_IDLE: Duration = Duration::from_secs(5 * 24 * 3600);
/// A connection that has not even sent a keep-alive in this time is the first to be evicted
/// (RFC 5382 §5).
const STALE: Duration = Duration::from_secs(124 * 60);

struct Shared {
    settings: Settings,
    rules: Table<RuleSet>,
    generations: AtomicU32,
    memory: Memory,
    fragments: Held,
    segments: Held,
    scans: scans::Scans,
    thresholds: Tracker<u64>,
    /// Only while it fails closed.
    forgotten: Option<Forgotten>,
    active_ports: ActivePorts,
    health: Health,
    outbox: log::Outbox,
}

impl Shared {
    #[inline]
    fn is_inline(&self) -> bool {
        self.settings.mode == Mode::Inline
    }

    fn count(&self, limit: Limit, cx: &mut Context) {
        self.health.limits.count(limit, cx);
    }
}

/// What the stages of one detector share. Clones are the same detector.
#[derive(Clone)]
pub struct Ids(Arc<Shared>);

fn compiled(rules: &Rules, format: Format, generation: u32) -> Result<RuleSet> {
    match rules.loaded() {
        0 => Err(Error::new("the rules", format!("none can be used: {rules}"))),
        _ => RuleSet::new(rules, format, generation),
    }
}

impl Ids {
    /// A detector, and where its alerts come out. Fails if no rule is loaded.
    pub fn new(rules: &Rules, settings: Settings) -> Result<(Self, Alerts)> {
        if !(1..=50_000_000).contains(&settings.max_flows) {
            return Err(Error::new("max_flows", "out of range").fix("use 1 to 50M"));
        }
        let (outbox, alerts) = log::outbox();
        let shared = Shared {
            rules: Table::new(compiled(rules, settings.alert_format(), 0)?),
            generations: 0.into(),
            memory: Memory::new(settings.stream_memory as usize),
            fragments: Held::new(defragment::MAX_HELD),
            segments: Held::new(connection::MAX_HELD),
            scans: scans::Scans::new(settings.alert_format()),
            thresholds: Tracker::new(),
            forgotten: settings.fails_closed().then(Forgotten::new),
            active_ports: ActivePorts::default(),
            health: Health::new(InUse::of(rules)),
            outbox,
            settings,
        };
        Ok((Ids(Arc::new(shared)), alerts))
    }

    /// Swaps the rules between two batches. Flows keep their state.
    ///
    /// It fails, and the old rules stay, if none can be used, if a `drop` rule in use would be skipped,
    /// or if a `drop` rule has a new syntax error. A new rule that is not supported is only skipped.
    pub fn set_rules(&self, rules: &Rules) -> Result<()> {
        let outcome = self.swap_rules(rules);
        self.set_reload_error(outcome.clone().err());
        outcome
    }

    fn swap_rules(&self, rules: &Rules) -> Result<()> {
        let generation = self.0.generations.fetch_add(1, Relaxed).wrapping_add(1);
        let set = compiled(rules, self.0.settings.alert_format(), generation)?;
        let next = InUse::of(rules);
        let mut condition = self.0.health.condition();
        condition.rules.check_successor(&next, rules)?;
        condition.rules = next;
        self.0.rules.publish(set);
        Ok(())
    }

    /// Tells `ctl health` why new rules could not be read. [`set_rules`](Self::set_rules) does that
    /// for its own errors.
    fn set_reload_error(&self, error: Option<Error>) {
        self.0.health.condition().reload_error = error;
    }

    /// Tells `ctl health` why alerts cannot be written, or that they can again.
    pub fn set_log_error(&self, error: Option<Error>) {
        self.0.health.condition().log_error = error;
    }

    /// A sentence about each limit that it has met, and when that last happened.
    pub fn limits_met(&self) -> impl Iterator<Item = (String, Time)> {
        self.0.health.limits.met()
    }

    /// How many alerts have been dropped, because those before were not taken in time.
    pub fn alerts_lost(&self) -> u64 {
        self.0.outbox.lost.load(Relaxed)
    }

    /// The stages behind one port, or if it is inline between two.
    pub fn graph(&self, ports: &[PortSpec]) -> Result<Graph> {
        let [first, second, third, last] = [(); 4].map(|()| self.clone());
        let graph = Graph::new()
            .stage("decode", move |_| Decode::new(&first))
            .stage("reassemble", move |_| Reassemble::new(&second))
            .stage("detect", move |_| Detect::new(&third))
            .stage("log", move |_| Log::new(&last))
            .link("decode -> reassemble -> detect -> log")
            .link("decode.1 -> log");
        match (ports, self.0.is_inline()) {
            ([only], false) => Ok(graph.port("in", only.clone()).link("in -> decode")),
            ([left, right], true) => {
                let links = [
                    "left -> decode.0",
                    "right -> decode.1",
                    "detect.1 -> right",
                    "detect.2 -> left",
                ];
                Ok(links.into_iter().fold(
                    graph.port("left", left.clone()).port("right", right.clone()),
                    Graph::link,
                ))
            }
            _ => Err(Error::new("the ports", "it takes one to watch, or two to sit between")),
        }
    }
}
