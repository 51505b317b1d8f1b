//! `netslice gen --sink`, as a function.

use crate::{LONGEST_WAIT, parse_flags, raise, to_json};
use netslice::cli::{Flags, Report};
use netslice::{Finished, PortSpec, Result};
use netslice_tester::{Args, Endpoint, Frontend, MakeEndpoint};
use pyo3::prelude::*;
use std::cell::RefCell;

/// Runs without the GIL, and takes it only to let Python handle signals and to log.
#[derive(Default)]
struct Interpreter {
    /// What a signal handler has raised, such as `KeyboardInterrupt`.
    raised: RefCell<Option<PyErr>>,
}

impl Interpreter {
    fn call(&self, work: impl FnOnce(Python<'_>) -> PyResult<()>) {
        let mut raised = self.raised.borrow_mut();
        if raised.is_none() {
            *raised = Python::attach(work).err();
        }
    }
}

impl Frontend for Interpreter {
    fn run(
        &self,
        port: &PortSpec,
        flags: &Flags,
        make: MakeEndpoint,
    ) -> Result<Finished<Endpoint>> {
        let running = netslice::start(std::slice::from_ref(port), &flags.options, make)?;
        while !running.has_ended(LONGEST_WAIT) && !self.is_interrupted() {}
        running.stop()
    }

    fn is_interrupted(&self) -> bool {
        self.call(|py| py.check_signals());
        self.raised.borrow().is_some()
    }

    fn progress(&self, line: &str) {
        self.call(|py| {
            let logger = py.import("logging")?.call_method1("getLogger", ("netslice",))?;
            logger.call_method1("info", ("%s", line)).map(drop)
        });
    }
}

/// Runs the test that `words` describe. Returns its report as JSON and as text.
#[pyfunction]
pub fn device_test(py: Python<'_>, words: Vec<String>) -> PyResult<(String, String)> {
    let mut args: Args = parse_flags(&words)?;
    args.flags.quiet = true;
    py.detach(|| {
        let interpreter = Interpreter::default();
        let tested = args.prepare(&interpreter).and_then(|()| args.test_device(&interpreter));
        interpreter.raised.take().map_or(Ok(()), Err)?;
        let (finished, outcome) = tested.map_err(raise)?;
        finished.failure.map_or(Ok(()), Err).map_err(raise)?;
        args.plot(&outcome).map_err(raise)?;
        Ok((
            to_json(&Report { summary: &finished.summary, results: &outcome })?,
            outcome.to_string(),
        ))
    })
}
