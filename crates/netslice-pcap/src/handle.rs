//! What we keep for each `pcap_t` of ours.

use crate::read::Reader;
use crate::system::{self, ERROR, ERROR_ACTIVATED, ERROR_NOT_ACTIVATED, Filter, Pcap, system};
use crate::wire::{MAX_OPEN, Purpose, Wire, lock};
use std::ffi::{c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

/// libpcap's own limit, which is also its default.
pub const MAX_SNAP: c_int = 262_144;
const NO_WIRE: usize = usize::MAX;

/// The system's dead handle for each of [`HANDLES`] that is in use. These are searched at every call.
static PCAPS: [AtomicPtr<c_void>; MAX_OPEN] = [const { AtomicPtr::new(null_mut()) }; MAX_OPEN];
/// How many of those have ever been in use.
static USED: AtomicUsize = AtomicUsize::new(0);
static HANDLES: [Handle; MAX_OPEN] = [const { Handle::unused() }; MAX_OPEN];

#[derive(Clone, Copy)]
pub struct Settings {
    pub snap: c_int,
    pub timeout_ms: c_int,
    /// 1 for nanoseconds.
    pub precision: c_uint,
    pub promiscuous: bool,
    pub monitor_mode: bool,
}

impl Settings {
    pub const DEFAULT: Self = Settings {
        snap: MAX_SNAP,
        timeout_ms: 0,
        precision: 0,
        promiscuous: false,
        monitor_mode: false,
    };
}

#[repr(align(128))]
pub struct Handle {
    name: Mutex<String>,
    pub settings: Mutex<Settings>,
    wire: AtomicUsize,
    /// Locked while callbacks run, so nothing that they may call is in here.
    pub reader: Mutex<Option<Reader>>,
    pub next_filter: Mutex<Option<Filter>>,
    pub has_next_filter: AtomicBool,
    /// A `pcap_direction_t`.
    pub direction: AtomicU32,
    pub never_blocks: AtomicBool,
    pub is_polled: AtomicBool,
    pub breaks: AtomicBool,
    pub delivered: AtomicU32,
    pub missed: AtomicU32,
}

impl Handle {
    const fn unused() -> Self {
        Handle {
            name: Mutex::new(String::new()),
            settings: Mutex::new(Settings::DEFAULT),
            wire: AtomicUsize::new(NO_WIRE),
            reader: Mutex::new(None),
            next_filter: Mutex::new(None),
            has_next_filter: AtomicBool::new(false),
            direction: AtomicU32::new(0),
            never_blocks: AtomicBool::new(false),
            is_polled: AtomicBool::new(false),
            breaks: AtomicBool::new(false),
            delivered: AtomicU32::new(0),
            missed: AtomicU32::new(0),
        }
    }

    #[inline]
    pub fn of(pcap: Pcap) -> Option<&'static Handle> {
        let used = PCAPS.iter().zip(&HANDLES).take(USED.load(Acquire));
        used.filter(|_| !pcap.is_null())
            .find(|(its, _)| its.load(Relaxed) == pcap)
            .map(|(_, handle)| handle)
    }

    fn pcap(&self) -> &'static AtomicPtr<c_void> {
        &PCAPS[((&raw const *self).addr() - HANDLES.as_ptr().addr()) / size_of::<Handle>()]
    }

    pub fn create(name: &str) -> Result<(Pcap, &'static Handle), &'static str> {
        let pcap = Some(system::open_dead(MAX_SNAP, 0))
            .filter(|it| !it.is_null())
            .ok_or("out of memory")?;
        let claim =
            |slot: &AtomicPtr<_>| slot.compare_exchange(null_mut(), pcap, SeqCst, SeqCst).is_ok();
        let Some(index) = PCAPS.iter().position(claim) else {
            // SAFETY: nobody else has it.
            unsafe { system!(pcap_close(pcap => Pcap) -> ()) };
            return Err("64 handles of netslice are open");
        };
        let new = &HANDLES[index];
        *lock(&new.name) = name.into();
        *lock(&new.settings) = Settings::DEFAULT;
        *lock(&new.next_filter) = None;
        [&new.never_blocks, &new.is_polled, &new.breaks]
            .iter()
            .for_each(|it| it.store(false, Relaxed));
        [&new.direction, &new.delivered, &new.missed].iter().for_each(|it| it.store(0, Relaxed));
        USED.fetch_max(index + 1, Release);
        Ok((pcap, new))
    }

    /// Leaves a message for `pcap_geterr`.
    #[cold]
    pub fn fail(&self, code: c_int, message: impl Display) -> c_int {
        let pcap = self.pcap().load(Relaxed);
        if !pcap.is_null() {
            // SAFETY: it is open for as long as it is in the table.
            unsafe { system::write_error(system::error_buffer(pcap), &message.to_string()) };
        }
        code
    }

    #[inline]
    pub fn try_wire(&self) -> Option<&'static Wire> {
        Wire::at(self.wire.load(Acquire))
    }

    /// Runs a call that needs the port to be open.
    #[inline]
    pub fn active(&self, work: impl FnOnce(&'static Wire) -> c_int) -> c_int {
        self.try_wire().map_or_else(
            || self.fail(ERROR_NOT_ACTIVATED, "the handle has not been activated"),
            work,
        )
    }

    /// Runs a call that has to come before that.
    pub fn configure(&self, change: impl FnOnce(&mut Settings) -> c_int) -> c_int {
        match self.try_wire() {
            Some(_) => self.fail(ERROR_ACTIVATED, "the handle has been activated"),
            None => change(&mut lock(&self.settings)),
        }
    }

    pub fn set(&self, change: impl FnOnce(&mut Settings)) -> c_int {
        self.configure(|settings| {
            change(settings);
            0
        })
    }

    pub fn activate(&self) -> c_int {
        const ERROR_RFMON_NOTSUP: c_int = -6;
        self.configure(|&mut settings| {
            let Ok(mut reader) = self.reader.try_lock() else {
                return self.fail(ERROR, "a handle that was closed is still being read");
            };
            if settings.monitor_mode {
                return ERROR_RFMON_NOTSUP;
            }
            match Wire::open(
                &lock(&self.name),
                Purpose::Capture { promiscuous: settings.promiscuous },
            ) {
                Ok(wire) => {
                    *reader = Some(Reader::new(settings));
                    self.wire.store(wire, Release);
                    0
                }
                Err(error) => self.fail(ERROR, error),
            }
        })
    }

    /// Runs a call of the system's that goes by the snap length or the precision.
    pub fn as_configured<T>(
        &self,
        work: impl FnOnce(Pcap) -> T,
        has_failed: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let Settings { snap, precision, .. } = *lock(&self.settings);
        let stand_in = Some(system::open_dead(snap, precision)).filter(|it| !it.is_null())?;
        let result = work(stand_in);
        // SAFETY: it is open until here, and its message ends with NUL.
        unsafe {
            if has_failed(&result) {
                self.fail(
                    ERROR,
                    std::ffi::CStr::from_ptr(system::error_buffer(stand_in)).to_string_lossy(),
                );
            }
            system!(pcap_close(stand_in => Pcap) -> ());
        }
        Some(result)
    }

    pub fn close(&self) {
        crate::inject::flush();
        if let Some(wire) = Wire::at(self.wire.swap(NO_WIRE, SeqCst)) {
            // From a callback or a signal handler it is locked, and its frames go home later.
            if let Some(mut reader) = self.reader.try_lock().ok().and_then(|mut it| it.take()) {
                reader.finish(wire);
            }
            let _ = wire.reader.compare_exchange((&raw const *self).addr(), 0, SeqCst, SeqCst);
            wire.close();
        }
        // SAFETY: the program has given it up.
        unsafe { system!(pcap_close(self.pcap().swap(null_mut(), SeqCst) => Pcap) -> ()) };
    }
}
