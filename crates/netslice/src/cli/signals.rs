//! SIGINT and SIGTERM stop every run that a tool has, and any that it starts later.

use crate::error::OrExplain;
use crate::{Result, Stopper};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

/// A second signal this long after the first ends a process that will not stop. One that comes
/// sooner may be the same signal, sent to both the process and its group.
const IMPATIENCE: Duration = Duration::from_secs(1);

static FIRST_SIGNAL: OnceLock<Instant> = OnceLock::new();

fn runs() -> MutexGuard<'static, Vec<Weak<Stopper>>> {
    static RUNS: Mutex<Vec<Weak<Stopper>>> = Mutex::new(Vec::new());
    RUNS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether SIGINT or SIGTERM has come since [`catch_signals`].
pub fn interrupted() -> bool {
    FIRST_SIGNAL.get().is_some()
}

/// Catches both signals from now on. [`Flags::run`](super::Flags::run) does that itself.
pub fn catch_signals() -> Result<()> {
    static CAUGHT: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        // With SIGXFSZ caught, a file that may not grow is an error like a full disk.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
        let listen = move || signals.forever().filter(|&signal| signal != SIGXFSZ).for_each(handle);
        std::thread::Builder::new().name("signals".into()).spawn(listen).map(drop)
    };
    CAUGHT.get_or_init(|| start().or_explain("netslice", "catch signals")).clone()
}

fn handle(signal: i32) {
    if FIRST_SIGNAL.get_or_init(Instant::now).elapsed() > IMPATIENCE {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    runs().iter().filter_map(Weak::upgrade).for_each(|run| run.stop());
}

/// Stops the run on a signal, for as long as the result is kept.
pub fn subscribe(stopper: Stopper) -> Arc<Stopper> {
    let (stopper, mut runs) = (Arc::new(stopper), runs());
    runs.retain(|run| run.strong_count() > 0);
    runs.push(Arc::downgrade(&stopper));
    if interrupted() {
        stopper.stop();
    }
    stopper
}
