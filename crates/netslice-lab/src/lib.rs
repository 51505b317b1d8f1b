//! Private network namespaces for netslice's demo, tests and benchmarks. Not a stable interface.
//!
//! The namespaces have no name and no uplink, and child processes die with their parent, so even
//! `kill -9` leaves nothing behind.

mod line;
mod links;
mod namespace;
mod process;
mod sites;
pub mod transfer;

pub use line::Line;
pub use namespace::{Counters, Namespace, enter_user_namespace};
pub use process::{Ended, Process, Signal};
pub use sites::Sites;

use std::io;
use std::time::{Duration, Instant};

/// The longest that any wait in this crate may take.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Polls until `condition` holds, and fails after [`WAIT_TIMEOUT`]. The error names `what` was awaited.
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) -> io::Result<()> {
    wait_within(WAIT_TIMEOUT, what, condition)
}

fn wait_within(
    timeout: Duration,
    what: &str,
    mut condition: impl FnMut() -> bool,
) -> io::Result<()> {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > timeout {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                format!("gave up waiting for {what}"),
            ));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Whether `program` is on the `PATH`.
pub fn installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}
