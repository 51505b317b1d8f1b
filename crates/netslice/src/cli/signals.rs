//! Signal handling. SIGINT and SIGTERM stop all runs of a tool, including any that it starts later.
//! SIGHUP reloads if there is something to reload, and otherwise stops the runs too.

use crate::base::error::OrExplain;
use crate::{Result, Stopper};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

/// A second signal at least this long after the first kills the process. An earlier one may be the
/// same signal, sent to both the process and its group.
const FORCE_EXIT_DELAY: Duration = Duration::from_secs(1);

static FIRST_SIGNAL: OnceLock<Instant> = OnceLock::new();

fn runs() -> MutexGuard<'static, Vec<Weak<Stopper>>> {
    static RUNS: Mutex<Vec<Weak<Stopper>>> = Mutex::new(Vec::new());
    RUNS.lock().unwrap_or_else(PoisonError::into_inner)
}

type Reload = dyn Fn() + Send + Sync;

fn reloads() -> MutexGuard<'static, Vec<Weak<Reload>>> {
    static RELOADS: Mutex<Vec<Weak<Reload>>> = Mutex::new(Vec::new());
    RELOADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the function that was given to [`on_reload`] registered.
#[must_use]
pub struct ReloadGuard(#[expect(dead_code, reason = "dropping it is the signal")] Arc<Reload>);

/// Makes SIGHUP call `reload` instead of stopping the run, once signals are
/// [caught](catch_signals).
///
/// `reload` runs on the thread that also handles SIGTERM, so it should only wake another thread.
pub fn on_reload(reload: impl Fn() + Send + Sync + 'static) -> ReloadGuard {
    let reload: Arc<Reload> = Arc::new(reload);
    let mut all = reloads();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&reload));
    ReloadGuard(reload)
}

/// Whether a signal has asked the program to stop since [`catch_signals`].
pub fn interrupted() -> bool {
    FIRST_SIGNAL.get().is_some()
}

/// Catches SIGINT, SIGTERM and SIGHUP from now on. [`Flags::run`](super::Flags::run) does that itself.
pub fn catch_signals() -> Result<()> {
    static CAUGHT: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        let is_under_nohup = crate::sys::ignores_signal(SIGHUP);
        // With SIGXFSZ caught, a file that may not grow is an error like a full disk.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ])?;
        let listen = move || {
            for signal in signals.forever() {
                match signal {
                    SIGXFSZ => {}
                    SIGHUP if reload_all() || is_under_nohup => {}
                    _ => stop_all(signal),
                }
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(listen).map(drop)
    };
    CAUGHT.get_or_init(|| start().or_explain("netslice", "catch signals")).clone()
}

/// Calls the reload functions, and returns whether there were any.
fn reload_all() -> bool {
    let all: Vec<_> = reloads().iter().filter_map(Weak::upgrade).collect();
    for reload in &all {
        reload();
    }
    !all.is_empty()
}

fn stop_all(signal: i32) {
    if FIRST_SIGNAL.get_or_init(Instant::now).elapsed() > FORCE_EXIT_DELAY {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    for run in runs().iter().filter_map(Weak::upgrade) {
        run.stop();
    }
}

/// Stops the run on a signal, for as long as the result is kept.
pub fn subscribe(stopper: Stopper) -> Arc<Stopper> {
    let stopper = Arc::new(stopper);
    let mut runs = runs();
    runs.retain(|run| run.strong_count() > 0);
    runs.push(Arc::downgrade(&stopper));
    if interrupted() {
        stopper.stop();
    }
    stopper
}
