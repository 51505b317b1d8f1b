//! `--search`: trials at one rate after another.

use crate::results::{Failure, SearchResult, SearchStep};
use crate::settings::TOO_MANY_FAULTS;
use crate::trial::{Tester, Trial};
use netslice::units::{Rate, si};
use netslice::{Error, Result};
use netslice_apps::generator::Traffic;
use netslice_apps::verdict::Search;

/// Returns the best trial that passed, or else the last.
pub fn run(tester: &Tester, traffic: &mut Traffic) -> Result<Trial> {
    let Tester { args, frontend, .. } = *tester;
    let ceiling = match traffic.resolved_rate()? {
        Some(rate) => rate,
        None => match tester.trial(traffic)?.results.forward.offered_pps {
            0.0 => {
                return Err(Error::new(
                    "--search",
                    "too few packets were sent to tell the port's rate",
                )
                .fix("give --rate"));
            }
            rate => Rate::Packets(rate),
        },
    };
    let (mut search, unit, in_unit): (_, _, fn(f64) -> Rate) = match ceiling {
        Rate::Packets(rate) => (Search::below(rate), "pps", Rate::Packets),
        Rate::Bits(rate) => (Search::below(rate), "bit/s", Rate::Bits),
    };
    let mut found = SearchResult { rate: None, unit, limited_by_tester: true, trials: Vec::new() };
    let mut kept: Option<Trial> = None;
    while let Some(rate) = search.next_rate() {
        // After a signal, one trial is still needed for the summary.
        if kept.is_some() && frontend.is_interrupted() {
            break;
        }
        traffic.rate = Some(in_unit(rate));
        let trial = tester.trial(traffic)?;
        if let Some(failure) = trial.finished.failure {
            return Err(failure);
        }
        let results = &trial.results;
        let valid = results.is_valid();
        let has_fault = results.directions().any(|way| args.test.fault_in(way).is_some());
        let passed = valid && !has_fault && !frontend.is_interrupted();
        let offered = results.total(|way| way.verdict.offered);
        let lost = results.total(|way| way.verdict.lost);
        let duplicates = results.total(|way| way.report.faults.duplicates);
        let reordered = results.total(|way| way.report.faults.reordered);
        frontend.progress(&format!(
            "{}: lost {lost} of {offered}, reordered {reordered}, duplicates {duplicates}{}",
            si(rate, unit),
            if valid { "" } else { ", invalid" }
        ));
        found.trials.push(SearchStep { rate, offered, lost, duplicates, reordered, valid, passed });
        if !passed {
            found.limited_by_tester = !valid;
        }
        if passed || search.best().is_none() {
            kept = Some(trial);
        }
        search.record(passed);
    }
    traffic.rate = None;
    found.rate = search.best();
    let mut trial = kept.ok_or_else(|| Error::new("--search", "no trial was run"))?;
    if found.rate.is_none() {
        trial
            .results
            .failed
            .get_or_insert(Failure { exit_code: TOO_MANY_FAULTS, reason: "no rate passed" });
    }
    trial.results.search = Some(found);
    Ok(trial)
}
