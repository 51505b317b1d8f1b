//! Tracks what keeps the detector from doing all of its job, for `ctl health`.

use super::rules::RuleSummary;
use netslice::{Context, Error, Status, Time};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a detector stays degraded after it has met a limit.
pub const RECOVERY: Duration = Duration::from_secs(30);
/// All replicas share the times, so a time is written at most this often.
const RESOLUTION: Duration = Duration::from_secs(1);

/// A resource limit that the detector can meet. The variants are in the order of [`LIMITS`].
#[derive(Clone, Copy)]
pub enum Limit {
    Flows,
    StreamMemory,
    Segments,
    Fragments,
    Scans,
    Thresholds,
    Heads,
    Steps,
    Log,
    Uninspected,
    Tunnels,
}

/// The name of each limit's counter, and the message for the log.
const LIMITS: [(&str, &str); 11] = [
    ("flows_full", "the flow table is full, and flows are evicted; raise --max-flows"),
    ("stream_memory_full", "the memory for streams is full; raise --stream-memory"),
    ("segments_full", "there is no room for more TCP segments that are out of order"),
    ("fragments_full", "there is no room for more fragments"),
    ("scan_table_full", "the table of port scans is full, and hosts are evicted"),
    (
        "threshold_table_full",
        "the table of thresholds or of host bits is full, and entries are evicted",
    ),
    ("heads_too_long", "an HTTP head, TLS greeting or DNS query was too long to inspect"),
    ("rules_given_up", "a rule took too many steps, and was given up"),
    ("log_full", "the log is too slow, and alerts are dropped"),
    ("uninspected", "packets that could not be inspected are dropped"),
    ("tunnels_too_deep", "a packet was in too many tunnels to be inspected"),
];

impl Limit {
    pub const fn name(self) -> &'static str {
        LIMITS[self as usize].0
    }
}

/// When each limit was last met.
#[derive(Default)]
pub struct Limits {
    /// The times in nanoseconds. Zero means never.
    times: [AtomicU64; LIMITS.len()],
    /// The IDs of the first rules that were given up, and in the last place that of the latest.
    given_up: [AtomicU64; 16],
}

impl Limits {
    /// Records the time only. This suits a limit whose frames are dropped, and so counted, under
    /// its name.
    pub fn note(&self, limit: Limit, cx: &Context) {
        let last = &self.times[limit as usize];
        if cx.now().since(Time::from_nanos(last.load(Relaxed))) >= RESOLUTION {
            last.store(cx.now().as_nanos(), Relaxed);
        }
    }

    /// Increments the limit's counter, and records the time.
    #[cold]
    pub fn count(&self, limit: Limit, cx: &mut Context) {
        cx.count(limit.name(), 1);
        self.note(limit, cx);
    }

    pub fn note_given_up(&self, rule_id: u64) {
        let [first @ .., latest] = &self.given_up;
        let takes_it = |place: &AtomicU64| {
            place.compare_exchange(0, rule_id, Relaxed, Relaxed).unwrap_or_else(|it| it ^ rule_id)
                == 0
        };
        if !first.iter().any(takes_it) {
            latest.store(rule_id, Relaxed);
        }
    }

    /// The rules that were given up, each as its `gid` and `sid`.
    pub fn given_up(&self) -> impl Iterator<Item = (u32, u32)> {
        let ids = self.given_up.iter().map(|it| it.load(Relaxed)).filter(|&id| id != 0);
        ids.map(|id| ((id >> 32) as u32, id as u32))
    }

    /// What each limit that has been met means, and when that last happened.
    pub fn met(&self) -> impl Iterator<Item = (String, Time)> {
        let times = self.times.iter().map(|last| Time::from_nanos(last.load(Relaxed)));
        let met = times.enumerate().filter(|(_, time)| *time > Time::default());
        met.map(|(index, time)| (self.meaning(index), time))
    }

    fn meaning(&self, index: usize) -> String {
        let (_, meaning) = LIMITS[index];
        if index != Limit::Steps as usize {
            return meaning.into();
        }
        let rules: Vec<_> =
            self.given_up().map(|(gid, sid)| format!("gid {gid}, sid {sid}")).collect();
        format!("{meaning}: {}", rules.join("; "))
    }
}

/// The state that only the control path changes.
pub struct ControlState {
    pub rules: RuleSummary,
    /// Why the last reload changed nothing.
    pub reload_error: Option<Error>,
    pub log_error: Option<Error>,
}

pub struct Health {
    pub limits: Limits,
    control: Mutex<ControlState>,
}

impl Health {
    pub fn new(rules: RuleSummary) -> Self {
        let control = ControlState { rules, reload_error: None, log_error: None };
        Health { limits: Limits::default(), control: control.into() }
    }

    pub fn control(&self) -> MutexGuard<'_, ControlState> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn report(&self, is_inline: bool, now: Time, status: &mut Status) {
        for (meaning, time) in self.limits.met() {
            if now.since(time) < RECOVERY {
                status.degraded(meaning);
            }
        }
        let control = self.control();
        if let Some(error) = &control.reload_error {
            status.degraded(format_args!("the rules were not reloaded: {error}"));
        }
        match &control.log_error {
            Some(error) if is_inline => status.degraded(error),
            // Alerts are all that a passive detector makes.
            Some(error) => status.failed(error),
            None => {}
        }
        let counts = control.rules.counts;
        if is_inline && counts.drop_skipped > 0 {
            let count = counts.drop_skipped;
            status
                .degraded(format_args!("{count} drop rules are skipped; `ids --check` lists them"));
        }
        for (state, count) in [("loaded", counts.loaded), ("skipped", counts.skipped)] {
            status.gauge("ids_rules", "Rules of the detector.", &[("state", state)], count as f64);
        }
    }
}
