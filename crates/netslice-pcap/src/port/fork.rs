//! Carries open ports across `fork`.
//!
//! A device's rings and buffers are shared memory, so either process can go on with them, even after it has
//! given up its privileges. A port to a peer depends on a thread, which a child lacks. If it has not been used
//! yet it is closed before the fork, and opened again by the process that uses it.

use super::claim::Claim;
use super::{MAX_OPEN, OpenPort, PORTS, PortUsers, USERS, lock, non_reentrant, open_port};
use crate::inject::MAX_FRAMES;
use netslice::port::Backend;
use netslice::{Batch, Error, Slice, guest};
use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{MutexGuard, Once};

/// A peer that floods would otherwise hold up the fork for ever.
const MAX_KEPT: usize = 16_384;

pub enum AfterFork {
    Own,
    /// Whichever process uses it first has it.
    Contested(Claim),
    /// The same, but it is closed meanwhile.
    Suspended(Claim),
    /// Another process has it, or it cannot be had. The text has yet to be shown.
    Lost(Option<&'static str>),
}

pub fn watch() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: a preloaded library is never unloaded.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
    });
}

thread_local! {
    /// Held across the fork, so that no other thread can have it then.
    static LOCKED: Cell<Option<MutexGuard<'static, [Option<PortUsers>; MAX_OPEN]>>> = const { Cell::new(None) };
}

extern "C" fn before() {
    non_reentrant(|| {
        let mut all = lock(&USERS);
        for (port, users) in PORTS.iter().zip(&mut *all) {
            if let Some(Err(error)) = users.as_mut().map(|users| port.prepare(users)) {
                crate::messages::warn(format_args!(
                    "a port cannot be passed on to a child: {error}"
                ));
            }
        }
        LOCKED.set(Some(all));
    });
}

extern "C" fn in_parent() {
    let Ok(Some(_locked)) = LOCKED.try_with(Cell::take) else { return };
    for port in PORTS.iter().filter(|port| port.has_forked.load(SeqCst)) {
        if let AfterFork::Contested(claim) = &mut *lock(&port.after_fork) {
            claim.after_fork();
        }
    }
}

extern "C" fn in_child() {
    const CAUSE: &str = "a child of fork cannot go on with it; open it after the fork";
    let _locked = LOCKED.try_with(Cell::take);
    for port in PORTS.iter().filter(|port| port.max_frame_len() > 0) {
        // A lock that another thread had at the fork would never be released.
        let Ok(mut state) = port.after_fork.try_lock() else {
            port.max_frame_len.store(0, SeqCst);
            continue;
        };
        if matches!(*state, AfterFork::Own) || port.slice.try_lock().is_err() {
            *state = AfterFork::Lost(Some(CAUSE));
            port.has_forked.store(true, SeqCst);
        }
    }
}

impl OpenPort {
    fn prepare(&self, users: &mut PortUsers) -> std::io::Result<()> {
        let mut state = lock(&self.after_fork);
        if matches!(*state, AfterFork::Own) && users.info.backend != Backend::Pcap {
            let claim = Claim::new()?;
            let has_thread =
                matches!(users.info.backend, Backend::Pipe | Backend::Memif | Backend::Channel);
            if has_thread && !self.suspend(users) {
                return Ok(());
            }
            *state =
                if has_thread { AfterFork::Suspended(claim) } else { AfterFork::Contested(claim) };
            self.has_forked.store(true, SeqCst);
        }
        match &mut *state {
            AfterFork::Contested(claim) => claim.before_fork(),
            _ => Ok(()),
        }
    }

    /// Closes the port unless it has been used, and returns whether it has done so.
    fn suspend(&self, users: &mut PortUsers) -> bool {
        let Ok(mut locked) = self.slice.try_lock() else { return false };
        if self.has_been_used.load(SeqCst) {
            return false;
        }
        let Some(mut slice) = locked.take() else { return false };
        drop(locked);
        let mut kept = lock(&self.kept);
        let mut batch = Batch::default();
        while kept.len() < MAX_KEPT && slice.receive(0, &mut batch).is_ok_and(|count| count > 0) {
            kept.extend(batch.iter().map(|frame| (frame.timestamp(), frame.to_vec())));
            slice.context().consume_all(&mut batch);
        }
        self.has_kept.store(!kept.is_empty(), Relaxed);
        users.earlier += &slice.close();
        true
    }

    #[cold]
    pub(super) fn deliver_kept(&self, slice: &mut Slice, batch: &mut Batch) {
        let mut kept = lock(&self.kept);
        while batch.len() < MAX_FRAMES
            && let Some((time, bytes)) = kept.front()
            && let Some(mut frame) = slice.context().create(bytes)
        {
            frame.set_timestamp(*time);
            batch.push(frame);
            kept.pop_front();
        }
        self.has_kept.store(!kept.is_empty(), Relaxed);
    }

    /// Returns whether this process may use the port, at its first try after a fork.
    #[cold]
    pub(super) fn resume(&self) -> bool {
        non_reentrant(|| {
            lock(&USERS)[self.index()].as_ref().is_some_and(|users| self.is_ours(users))
        }) == Some(true)
    }

    /// Takes the port for this process, if no other has.
    pub(super) fn is_ours(&self, users: &PortUsers) -> bool {
        let mut state = lock(&self.after_fork);
        let taken = match &mut *state {
            AfterFork::Own => Ok(()),
            AfterFork::Contested(claim) | AfterFork::Suspended(claim) if !claim.take() => {
                Err(Error::new(&users.name, "another process has used it since the fork"))
            }
            AfterFork::Contested(claim) if claim.is_parent() => Ok(()),
            AfterFork::Contested(_) => self
                .lock()
                .as_mut()
                .map_or(Ok(()), |slice| guest::without_signals(|| slice.continue_in_child())),
            AfterFork::Suspended(_) => open_port(&users.name, &users.purpose).map(|(slice, _)| {
                self.install(slice);
                // The descriptor knows nothing of the frames that were kept.
                self.wake();
            }),
            AfterFork::Lost(cause) => match cause.take() {
                Some(cause) => Err(Error::new(&users.name, cause)),
                None => return false,
            },
        };
        // Many programs ignore the error of a read.
        let is_ours = taken.inspect_err(|error| crate::messages::warn(error)).is_ok();
        *state = if is_ours { AfterFork::Own } else { AfterFork::Lost(None) };
        self.has_forked.store(!is_ours, SeqCst);
        is_ours
    }

    /// Whether another process may still want the port.
    pub fn is_contested(&self) -> bool {
        let is_contested = || matches!(&*lock(&self.after_fork), AfterFork::Contested(claim) if claim.is_contested());
        self.has_forked.load(SeqCst) && non_reentrant(is_contested) != Some(false)
    }

    /// Whether closing the port would take it from no other process.
    pub(super) fn may_close(&self) -> bool {
        let mut state = lock(&self.after_fork);
        let may_close = match &*state {
            AfterFork::Own | AfterFork::Suspended(_) => true,
            AfterFork::Contested(claim) => !claim.is_contested() && claim.take(),
            AfterFork::Lost(_) => false,
        };
        if may_close {
            *state = AfterFork::Own;
            self.has_forked.store(false, SeqCst);
            self.has_kept.store(false, Relaxed);
            lock(&self.kept).clear();
        }
        may_close
    }
}
