//! All of the detector's I/O: reading rule files, reloading them, and writing the alert log.

mod monitor;
mod output;
mod rotation;
mod sources;

pub use sources::load_rules;

use super::{Alerts, Decode, Detect, Ids, Log, Reassemble, Rules, Settings};
use crate::common::services::{require_stages, stage_of};
use netslice::cli::{ReloadGuard, on_reload};
use netslice::files::FileUse;
use netslice::graph::{Registry, Service};
use netslice::{Error, Options, PortSpec, Result};
use output::{AlertWriter, Written};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

/// Adds the service type `ids` and its four stage types to `registry`.
pub fn register(registry: Registry) -> Registry {
    let ids = ("ids", |service: &IdsService| service.ids.clone());
    let registry = stage_of(registry, ids, "decode", Decode::new);
    let registry = stage_of(registry, ids, "reassemble", Reassemble::new);
    let registry = stage_of(registry, ids, "detect", Detect::new);
    let registry = stage_of(registry, ids, "log", Log::new);
    registry.service("ids", |keys| {
        let mode = keys.require("mode")?;
        let settings = Settings { mode, ..keys.parse()? };
        IdsService::new(&load_rules(&settings)?, settings)
    })
}

/// The detector's part of a run's summary.
#[derive(Clone, serde::Serialize)]
pub struct Report {
    rules_loaded: usize,
    rules_skipped: usize,
    alerts_written: u64,
    /// The `sid` of up to 16 rules that took too many steps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rules_given_up: Vec<u32>,
}

impl Report {
    fn of(rules: &Rules) -> Self {
        Report {
            rules_loaded: rules.loaded(),
            rules_skipped: rules.skipped().len(),
            alerts_written: 0,
            rules_given_up: Vec::new(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} alerts from {} rules", self.alerts_written, self.rules_loaded)?;
        self.rules_given_up.iter().try_for_each(|sid| write!(out, "; gave up on sid {sid}"))
    }
}

/// A detector with the two threads that work beside its stages. One writes the alerts, and the
/// other reloads the rules on SIGHUP.
pub struct IdsService {
    ids: Ids,
    report: Report,
    /// The queue of alerts, until the writer's thread takes it.
    alerts: Option<Alerts>,
    threads: Option<Threads>,
}

/// What the threads are asked to do. They poll these flags.
#[derive(Default)]
struct Requests {
    reload_rules: AtomicBool,
    reopen_log: AtomicBool,
    stop: AtomicBool,
}

struct Threads {
    requests: Arc<Requests>,
    writer: JoinHandle<Written>,
    monitor: JoinHandle<Report>,
    _on_sighup: ReloadGuard,
}

/// Skipped rules are worth a warning.
fn log_level(rules: &Rules) -> log::Level {
    if rules.skipped().is_empty() { log::Level::Info } else { log::Level::Warn }
}

impl IdsService {
    /// A service that starts with `rules`, which [`load_rules`] has read for these settings.
    pub fn new(rules: &Rules, settings: Settings) -> Result<Self> {
        let (ids, alerts) = Ids::new(rules, settings)?;
        log::log!(log_level(rules), "rules: {rules}");
        Ok(IdsService { ids, report: Report::of(rules), alerts: Some(alerts), threads: None })
    }

    /// The detector, to make its stages from.
    pub fn ids(&self) -> &Ids {
        &self.ids
    }

    /// The counts of rules and alerts. They are final once the service has stopped.
    pub fn report(&self) -> &Report {
        &self.report
    }

    fn settings(&self) -> &Settings {
        &self.ids.0.settings
    }
}

impl Service for IdsService {
    fn complete(&mut self, stages: &[String]) -> Result<Vec<(String, PortSpec)>> {
        require_stages("the detector", &["decode", "reassemble", "detect", "log"], stages)?;
        Ok(Vec::new())
    }

    fn files(&self) -> Vec<FileUse> {
        let mut files = sources::file_uses(self.settings());
        files.extend(output::file_use(self.settings()));
        files
    }

    fn check(&mut self, _: &Options) -> Result<()> {
        output::check(self.settings())
    }

    fn start(&mut self, options: &Options) -> Result<()> {
        let Some(alerts) = self.alerts.take() else { return Ok(()) };
        let requests = Arc::new(Requests::default());
        let _on_sighup = on_reload({
            let requests = Arc::clone(&requests);
            move || {
                requests.reload_rules.store(true, Relaxed);
                requests.reopen_log.store(true, Relaxed);
            }
        });
        let alert_writer = AlertWriter::open(self.settings())?;
        let writer = thread::spawn({
            let ids = self.ids.clone();
            let requests = Arc::clone(&requests);
            let cpus = options.cpus.clone();
            move || {
                if let Some(cpus) = cpus {
                    let _ = cpus.pin();
                }
                alert_writer.run(&ids, &alerts, &requests)
            }
        });
        let monitor = thread::spawn({
            let ids = self.ids.clone();
            let requests = Arc::clone(&requests);
            let report = self.report.clone();
            move || monitor::run(&ids, report, &requests)
        });
        self.threads = Some(Threads { requests, writer, monitor, _on_sighup });
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        threads.requests.stop.store(true, Relaxed);
        threads.monitor.thread().unpark();
        let written = threads.writer.join().ok();
        let report = threads.monitor.join().ok();
        let Some((written, report)) = written.zip(report) else {
            return Err(Error::new("ids", "one of its threads has failed"));
        };
        let rules_given_up = self.ids.0.health.limits.given_up().map(|(_, sid)| sid).collect();
        self.report = Report { alerts_written: written.alerts, rules_given_up, ..report };
        written.first_error.map_or(Ok(()), Err)
    }
}
