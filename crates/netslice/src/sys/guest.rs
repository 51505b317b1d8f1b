//! Signal and panic handling for running inside a program that is written in another language.

use crate::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work` with signals blocked, so that the threads which it starts never receive the
/// program's signals.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set is one that the same call has filled in.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
        }
    }
    // SAFETY: all zeros is a valid set, and the calls touch only the two sets.
    let _restore = unsafe {
        let [mut blocked, mut before] = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        // A blocked fault signal would end the process without running the program's handler.
        for fault in
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS]
        {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        Restore(before)
    };
    work()
}

/// Runs `work`, and turns a panic into an error, since a panic must not unwind into C.
#[inline]
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| {
        Error::new("netslice", "it panicked")
            .with_kind(ErrorKind::Panicked)
            .fix("report this as a bug")
    })
}

/// Sleeps for `time`, and returns false if a signal interrupts the sleep.
pub fn pause(time: std::time::Duration) -> bool {
    let slept = time.try_into().map(|time| rustix::thread::nanosleep(&time));
    matches!(slept, Ok(rustix::thread::NanosleepRelativeResult::Ok))
}
