//! SIGINT and SIGTERM stop every run that a tool has, and any that it starts later. SIGHUP reloads
//! where there is something to reload, and otherwise does the same.

use crate::base::error::OrExplain;
use crate::{Result, Stopper};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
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

type Reload = dyn Fn() + Send + Sync;

fn reloads() -> MutexGuard<'static, Vec<Weak<Reload>>> {
    static RELOADS: Mutex<Vec<Weak<Reload>>> = Mutex::new(Vec::new());
    RELOADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the function that was given to [`on_reload`] in force.
#[must_use]
pub struct ReloadGuard(#[expect(dead_code, reason = "dropping it is the signal")] Arc<Reload>);

/// Has SIGHUP call `reload`, and not stop the run, once signals are [caught](catch_signals).
///
/// It is called on the thread that also takes SIGTERM, so it should only wake another.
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

/// Returns whether there was anything to reload.
fn reload_all() -> bool {
    let all: Vec<_> = reloads().iter().filter_map(Weak::upgrade).collect();
    all.iter().for_each(|reload| reload());
    !all.is_empty()
}

fn stop_all(signal: i32) {
    if FIRST_SIGNAL.get_or_init(Instant::now).elapsed() > IMPATIENCE {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    runs().iter().filter_map(Weak::upgrade).for_each(|run| run.stop());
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
