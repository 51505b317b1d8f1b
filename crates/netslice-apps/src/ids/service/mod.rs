//! What works beside a detector's stages: the log's writer, and reloading.

use super::output::{Output, Scribe};
use super::sources::Sources;
use super::{Inspection, Report};
use netslice::cli::{ReloadGuard, on_reload};
use netslice::files::FileUse;
use netslice::graph::{self, Registry, Service};
use netslice::{Error, Options, PortSpec, Result, Time};
use netslice_apps::ids::{Alerts, Decode, Detect, Ids, Log, Reassemble, Rules, Seat, Settings};
use netslice_apps::services::{require_stages, stage_of};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

const LOOK: Duration = Duration::from_millis(100);

pub struct Detector {
    pub ids: Ids,
    pub report: Report,
    unstarted: Option<(Sources, Output, Alerts)>,
    threads: Option<Threads>,
}

struct Threads {
    stopping: Arc<AtomicBool>,
    writing: JoinHandle<(u64, Result<()>)>,
    attending: JoinHandle<[usize; 2]>,
    _reloads: ReloadGuard,
}

pub fn register(registry: Registry) -> Registry {
    let ids = ("ids", |detector: &Detector| detector.ids.clone());
    let registry = stage_of(registry, ids, "decode", Decode::new);
    let registry = stage_of(registry, ids, "reassemble", Reassemble::new);
    let registry = stage_of(registry, ids, "detect", Detect::new);
    stage_of(registry, ids, "log", Log::new).service("ids", move |keys| {
        let seat = seat(keys)?;
        let sources = Sources::read(keys)?;
        let rules = sources.load()?;
        Detector::new(rules, sources, Output::read(keys)?, Inspection::read(keys)?.settings(seat))
    })
}

fn seat(keys: &mut graph::Settings) -> Result<Seat> {
    match keys.require::<String>("mode")?.to_lowercase().as_str() {
        "watch" => Ok(Seat::Watching),
        "inline" => Ok(Seat::Inline),
        "offline" => Ok(Seat::Offline),
        other => {
            Err(Error::new(format!("`{other}`"), "that is no mode")
                .fix("use watch, inline or offline"))
        }
    }
}

fn level_of(rules: &Rules) -> log::Level {
    if rules.skipped().is_empty() { log::Level::Info } else { log::Level::Warn }
}

impl Detector {
    pub fn new(
        rules: Rules,
        sources: Sources,
        output: Output,
        mut settings: Settings,
    ) -> Result<Self> {
        settings.format = output.format();
        let (ids, alerts) = Ids::new(&rules, settings)?;
        let rules_loaded = rules.loaded();
        let rules_skipped = rules.skipped().len();
        log::log!(level_of(&rules), "rules: {rules}");
        let report = Report { rules_loaded, rules_skipped, alerts_written: 0 };
        Ok(Detector { ids, report, unstarted: Some((sources, output, alerts)), threads: None })
    }
}

impl Service for Detector {
    fn complete(&mut self, stages: &[String]) -> Result<Vec<(String, PortSpec)>> {
        require_stages("the detector", &["decode", "reassemble", "detect", "log"], stages)
            .map(|()| Vec::new())
    }

    fn files(&self) -> Vec<FileUse> {
        let Some((sources, output, _)) = &self.unstarted else { return Vec::new() };
        sources.files().into_iter().chain(output.file_use()).collect()
    }

    fn check(&mut self, _: &Options) -> Result<()> {
        self.unstarted.iter().try_for_each(|(_, output, _)| output.check())
    }

    fn start(&mut self, options: &Options) -> Result<()> {
        let Some((sources, output, alerts)) = self.unstarted.take() else { return Ok(()) };
        let [reload, reopen, stopping] = [(); 3].map(|()| Arc::<AtomicBool>::default());
        let flags = [Arc::clone(&reload), Arc::clone(&reopen)];
        let _reloads = on_reload(move || flags.iter().for_each(|flag| flag.store(true, Relaxed)));
        let scribe = Scribe::open(output)?;
        let cpus = options.cpus.clone();
        let stops = Arc::clone(&stopping);
        let ids = self.ids.clone();
        let writing = std::thread::spawn(move || {
            let _ = cpus.map(|cpus| cpus.pin());
            scribe.run(&ids, &alerts, [&reopen, &stops])
        });
        let ids = self.ids.clone();
        let stops = Arc::clone(&stopping);
        let counts = [self.report.rules_loaded, self.report.rules_skipped];
        let attending =
            std::thread::spawn(move || attend(&ids, &sources, counts, [&reload, &stops]));
        self.threads = Some(Threads { stopping, writing, attending, _reloads });
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        let Some(Threads { stopping, writing, attending, _reloads }) = self.threads.take() else {
            return Ok(());
        };
        stopping.store(true, Relaxed);
        attending.thread().unpark();
        let ((alerts_written, outcome), [rules_loaded, rules_skipped]) = (writing.join().ok())
            .zip(attending.join().ok())
            .ok_or_else(|| Error::new("ids", "one of its threads has failed"))?;
        self.report = Report { rules_loaded, rules_skipped, alerts_written };
        outcome
    }
}

/// Reloads the rules on SIGHUP, and logs the limits that are met. Returns the counts of the rules in use.
fn attend(
    ids: &Ids,
    sources: &Sources,
    mut counts: [usize; 2],
    [reload, stopping]: [&AtomicBool; 2],
) -> [usize; 2] {
    let mut last_met = HashMap::new();
    loop {
        let is_last = stopping.load(Relaxed);
        warn_of_limits(ids, &mut last_met);
        if is_last {
            return counts;
        }
        if reload.swap(false, Relaxed) {
            match sources.load().and_then(|rules| ids.set_rules(&rules).map(|()| rules)) {
                Ok(rules) => {
                    counts = [rules.loaded(), rules.skipped().len()];
                    confirm_reload(&rules);
                }
                Err(error) => {
                    ids.set_reload_error(Some(error.clone()));
                    log::error!("not reloaded: {error}");
                }
            }
        }
        std::thread::park_timeout(LOOK);
    }
}

/// Scripts wait for this line after a SIGHUP, so it is printed under `--quiet` too.
fn confirm_reload(rules: &Rules) {
    let line = format!("reloaded the rules: {rules}");
    if log::log_enabled!(level_of(rules)) {
        log::log!(level_of(rules), "{line}");
    } else {
        netslice::cli::say(line);
    }
}

/// Warns once each time that a limit begins to degrade the detector.
fn warn_of_limits(ids: &Ids, last_met: &mut HashMap<String, Time>) {
    for (meaning, time) in ids.limits_met() {
        if last_met
            .insert(meaning.clone(), time)
            .is_none_or(|last| time.since(last) >= Ids::RECOVERY)
        {
            log::warn!("{meaning}");
        }
    }
}
