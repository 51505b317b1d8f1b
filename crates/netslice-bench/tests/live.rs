//! The benchmark program itself.
//!
//! This target is named like the live tests of `netslice-cli`, so that `--test live` builds both
//! programs. Some of those tests run `netslice-bench`.

use netslice_lab::{Process, Signal};
use std::io;
use std::process::Command;

const NETSLICE_BENCH: &str = env!("CARGO_BIN_EXE_netslice-bench");

#[test]
fn a_load_reports_its_rate_from_an_interrupt_on() -> io::Result<()> {
    for (load, field) in [("switch", "mpps"), ("relay", "mpps"), ("gateway", "both")] {
        let mut command = Command::new(NETSLICE_BENCH);
        command.args(["bench-load", load, "--slices", "1", "--duration", "100ms"]);
        let mut process = Process::spawn(&mut command)?.ready()?;
        process.signal(Signal::INT)?;
        let report = process.wait()?.json()?;
        assert!(report[field].as_f64() > Some(0.0), "{load}: {report}");
    }
    Ok(())
}
