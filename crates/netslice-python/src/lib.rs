//! `netslice._native`. The package in `python/` wraps it, and `_native.pyi` describes it.
//!
//! Results cross as JSON and as plain bytes, so that no Python object points into a packet buffer.

mod batch;
mod device_test;
mod flows;
mod graph;
mod port;

use clap::{Args, FromArgMatches};
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pyo3::create_exception!(
    netslice,
    Error,
    pyo3::exceptions::PyException,
    "A port, the kernel or a setting has refused."
);

/// Python handles signals only between our waits, so none is longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

fn raise(error: netslice::Error) -> PyErr {
    Error::new_err(error.to_string())
}

/// Take it only without the GIL, since its holder may be waiting for that.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn to_json(value: &impl serde::Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|error| Error::new_err(error.to_string()))
}

fn parse_flags<Flags: Args + FromArgMatches>(words: &[String]) -> PyResult<Flags> {
    netslice::cli::parse_flags(words.iter().map(String::as_str)).map_err(raise)
}

/// Calls `attempt` without the GIL until it has a result or `timeout` is over, and lets Python handle signals
/// in between. `attempt` is told for how long it may wait.
fn keep_trying<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    mut attempt: impl FnMut(Duration) -> netslice::Result<Option<T>> + Send,
) -> PyResult<Option<T>> {
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
    let started = Instant::now();
    loop {
        let left = timeout.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        let result = py.detach(|| attempt(left.min(LONGEST_WAIT))).map_err(raise)?;
        if result.is_some() || left.is_zero() {
            return Ok(result);
        }
        py.check_signals()?;
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    netslice::cli::start_log(true);
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<batch::Batch>()?;
    module.add_class::<flows::Flows>()?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<port::Port>()?;
    module.add_function(wrap_pyfunction!(device_test::device_test, module)?)
}
