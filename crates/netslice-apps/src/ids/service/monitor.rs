//! The thread that reloads the rules on SIGHUP, and logs the limits that the detector meets.

use super::{Report, Requests, load_rules, log_level};
use crate::ids::health::RECOVERY;
use crate::ids::{Ids, Rules};
use netslice::Time;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs until it is told to stop. Returns `report` with the counts of the rules then in use.
pub fn run(ids: &Ids, mut report: Report, requests: &Requests) -> Report {
    let mut last_met = HashMap::new();
    loop {
        let is_stopping = requests.stop.load(Relaxed);
        warn_of_limits(ids, &mut last_met);
        if is_stopping {
            return report;
        }
        if requests.reload_rules.swap(false, Relaxed) {
            match reload(ids) {
                Ok(rules) => {
                    report = Report::of(&rules);
                    confirm_reload(&rules);
                }
                Err(error) => {
                    ids.set_reload_error(Some(error.clone()));
                    log::error!("not reloaded: {error}");
                }
            }
        }
        std::thread::park_timeout(POLL_INTERVAL);
    }
}

fn reload(ids: &Ids) -> netslice::Result<Rules> {
    let rules = load_rules(&ids.0.settings)?;
    ids.set_rules(&rules)?;
    Ok(rules)
}

/// Scripts wait for this line after a SIGHUP, so it is printed under `--quiet` too.
fn confirm_reload(rules: &Rules) {
    let line = format!("reloaded the rules: {rules}");
    if log::log_enabled!(log_level(rules)) {
        log::log!(log_level(rules), "{line}");
    } else {
        netslice::cli::print_line(line);
    }
}

/// Warns once each time that a limit begins to degrade the detector.
fn warn_of_limits(ids: &Ids, last_met: &mut HashMap<String, Time>) {
    for (meaning, time) in ids.limits_met() {
        let previous = last_met.insert(meaning.clone(), time);
        if previous.is_none_or(|previous| time.since(previous) >= RECOVERY) {
            log::warn!("{meaning}");
        }
    }
}
