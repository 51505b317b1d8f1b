//! A graph that runs on threads of its own.

use crate::{keep_trying, lock, parse_flags, raise, to_json};
use netslice::cli::{Flags, Report};
use netslice::{Error, Result, Running, guest};
use netslice_apps::Reports;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

/// A wait sleeps without the lock, so that other threads can use the graph.
const POLL: Duration = Duration::from_millis(5);

#[pyclass(frozen, module = "netslice._native")]
pub struct Graph {
    process: u32,
    running: Mutex<Option<Running>>,
}

impl Graph {
    fn with<T>(&self, work: impl FnOnce(&mut Option<Running>) -> Result<T>) -> Result<T> {
        if self.process != std::process::id() {
            return Err(Error::new("the graph", "it is the parent process's"));
        }
        work(&mut lock(&self.running))
    }
}

fn stopped() -> Error {
    Error::new("the graph", "it has been stopped")
}

impl Drop for Graph {
    fn drop(&mut self) {
        let running = self.running.get_mut().ok().and_then(Option::take);
        if self.process == std::process::id() {
            let _ = running.map(Running::stop);
        } else {
            // A child of `fork` has none of its threads.
            std::mem::forget(running);
        }
    }
}

#[pymethods]
impl Graph {
    /// Starts the graph in the file at `path`, or in `text` if there is any.
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        text: Option<String>,
        words: Vec<String>,
    ) -> PyResult<Self> {
        let flags: Flags = parse_flags(&words)?;
        if flags.json || flags.interval.is_some() {
            return Err(raise(
                Error::new("json and interval", "the module prints nothing").fix("call stats()"),
            ));
        }
        let start = || {
            let registry = netslice_apps::registry();
            flags.start_graph(
                text.map_or_else(|| registry.load(&path), |text| registry.parse(&path, &text))?,
            )
        };
        let running = py.detach(|| guest::without_signals(start)).map_err(raise)?;
        Ok(Graph { process: std::process::id(), running: Some(running).into() })
    }

    /// The summary so far as JSON, or `None` if the run is ending.
    fn stats(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let sample =
            py.detach(|| self.with(|running| Ok(running.as_ref().and_then(Running::sample))));
        sample.map_err(raise)?.as_ref().map(to_json).transpose()
    }

    fn command(
        &self,
        py: Python<'_>,
        stage: Option<String>,
        words: Vec<String>,
    ) -> PyResult<Vec<String>> {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let ask = |running: &Running| match &stage {
            Some(stage) => running.command_stage(stage, &words),
            None => running.command(&words),
        };
        py.detach(|| self.with(|running| ask(running.as_ref().ok_or_else(stopped)?))).map_err(raise)
    }

    /// Returns whether the run has ended by the timeout.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let ended = keep_trying(py, timeout, |longest| {
            let has_ended = self.with(|running| {
                Ok(running.as_ref().is_none_or(|it| it.has_ended(Duration::ZERO)))
            })?;
            if !has_ended {
                std::thread::sleep(longest.min(POLL));
            }
            Ok(has_ended.then_some(()))
        })?;
        Ok(ended.is_some())
    }

    /// Ends the run. Returns its summary as JSON, and the failure that cut it short, if any did.
    fn stop(&self, py: Python<'_>) -> PyResult<(String, Option<String>)> {
        py.detach(|| {
            let finished =
                self.with(|running| running.take().ok_or_else(stopped)?.stop()).map_err(raise)?;
            let report =
                to_json(&Report { summary: &finished.summary, results: Reports::of(&finished) })?;
            Ok((report, finished.failure.map(|failure| failure.to_string())))
        })
    }
}
