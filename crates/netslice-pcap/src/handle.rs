//! The drop-in's state for each `pcap_t` that names a netslice port.

use crate::port::{MAX_OPEN, OpenPort, Purpose, lock};
use crate::read::Reader;
use crate::system::{self, ERROR, ERROR_ACTIVATED, ERROR_NOT_ACTIVATED, Filter, Pcap, system};
use std::ffi::{c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

/// libpcap's own limit, which is also its default.
pub const MAX_SNAP: c_int = 262_144;
const NO_PORT: usize = usize::MAX;

/// The dead handle of each entry of [`HANDLES`] that is in use. Every call searches this table.
static PCAPS: [AtomicPtr<c_void>; MAX_OPEN] = [const { AtomicPtr::new(null_mut()) }; MAX_OPEN];
/// The high-water mark of the slots in use, which bounds that search.
static USED: AtomicUsize = AtomicUsize::new(0);
static HANDLES: [Handle; MAX_OPEN] = [const { Handle::unused() }; MAX_OPEN];

#[derive(Clone, Copy)]
pub struct Settings {
    pub snap: c_int,
    pub timeout_ms: c_int,
    /// The timestamp precision: 0 for microseconds, 1 for nanoseconds.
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
    /// The index of the open port, once the handle is activated.
    port: AtomicUsize,
    /// This stays locked while callbacks run, so it holds nothing that a callback's own calls need.
    pub reader: Mutex<Option<Reader>>,
    /// A filter from `pcap_setfilter`, which the reader takes over before its next packet.
    pub next_filter: Mutex<Option<Filter>>,
    pub has_next_filter: AtomicBool,
    /// A `pcap_direction_t`.
    pub direction: AtomicU32,
    pub is_nonblocking: AtomicBool,
    /// Whether the program has asked for the selectable descriptor.
    pub is_polled: AtomicBool,
    /// Set by `pcap_breakloop`.
    pub break_requested: AtomicBool,
    pub delivered: AtomicU32,
    pub missed: AtomicU32,
}

impl Handle {
    const fn unused() -> Self {
        Handle {
            name: Mutex::new(String::new()),
            settings: Mutex::new(Settings::DEFAULT),
            port: AtomicUsize::new(NO_PORT),
            reader: Mutex::new(None),
            next_filter: Mutex::new(None),
            has_next_filter: AtomicBool::new(false),
            direction: AtomicU32::new(0),
            is_nonblocking: AtomicBool::new(false),
            is_polled: AtomicBool::new(false),
            break_requested: AtomicBool::new(false),
            delivered: AtomicU32::new(0),
            missed: AtomicU32::new(0),
        }
    }

    /// Returns `None` for a handle that belongs to the system's libpcap.
    #[inline]
    pub fn of(pcap: Pcap) -> Option<&'static Handle> {
        if pcap.is_null() {
            return None;
        }
        let mut used = PCAPS.iter().zip(&HANDLES).take(USED.load(Acquire));
        used.find(|(slot, _)| slot.load(Relaxed) == pcap).map(|(_, handle)| handle)
    }

    fn pcap(&self) -> &'static AtomicPtr<c_void> {
        &PCAPS[((&raw const *self).addr() - HANDLES.as_ptr().addr()) / size_of::<Handle>()]
    }

    pub fn create(name: &str) -> Result<(Pcap, &'static Handle), &'static str> {
        let pcap = system::open_dead(MAX_SNAP, 0);
        if pcap.is_null() {
            return Err("out of memory");
        }
        let claim =
            |slot: &AtomicPtr<_>| slot.compare_exchange(null_mut(), pcap, SeqCst, SeqCst).is_ok();
        let Some(index) = PCAPS.iter().position(claim) else {
            // SAFETY: the dead handle was just opened, and nobody else has it.
            unsafe { system!(pcap_close(pcap => Pcap) -> ()) };
            return Err("64 handles of netslice are open");
        };
        let new = &HANDLES[index];
        *lock(&new.name) = name.into();
        *lock(&new.settings) = Settings::DEFAULT;
        *lock(&new.next_filter) = None;
        for flag in [&new.is_nonblocking, &new.is_polled, &new.break_requested] {
            flag.store(false, Relaxed);
        }
        for number in [&new.direction, &new.delivered, &new.missed] {
            number.store(0, Relaxed);
        }
        USED.fetch_max(index + 1, Release);
        Ok((pcap, new))
    }

    /// Leaves a message for `pcap_geterr`.
    #[cold]
    pub fn fail(&self, code: c_int, message: impl Display) -> c_int {
        let pcap = self.pcap().load(Relaxed);
        if !pcap.is_null() {
            // SAFETY: a dead handle stays open while it is in the table.
            unsafe { system::write_error(system::error_buffer(pcap), &message.to_string()) };
        }
        code
    }

    #[inline]
    pub fn try_port(&self) -> Option<&'static OpenPort> {
        OpenPort::at(self.port.load(Acquire))
    }

    /// Runs a call that needs the port to be open.
    #[inline]
    pub fn active(&self, work: impl FnOnce(&'static OpenPort) -> c_int) -> c_int {
        self.try_port().map_or_else(
            || self.fail(ERROR_NOT_ACTIVATED, "the handle has not been activated"),
            work,
        )
    }

    /// Runs a call that is valid only before activation.
    pub fn configure(&self, change: impl FnOnce(&mut Settings) -> c_int) -> c_int {
        match self.try_port() {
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
            match OpenPort::open(
                &lock(&self.name),
                Purpose::Capture { promiscuous: settings.promiscuous },
            ) {
                Ok(port) => {
                    *reader = Some(Reader::new(settings));
                    self.port.store(port, Release);
                    0
                }
                Err(error) => self.fail(ERROR, error),
            }
        })
    }

    /// Runs a function of the system's libpcap that depends on the snap length or the precision. It
    /// gets a temporary dead handle with the current settings.
    pub fn as_configured<T>(
        &self,
        work: impl FnOnce(Pcap) -> T,
        has_failed: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let Settings { snap, precision, .. } = *lock(&self.settings);
        let stand_in = system::open_dead(snap, precision);
        if stand_in.is_null() {
            return None;
        }
        let result = work(stand_in);
        // SAFETY: `stand_in` is open until the last call here, and its message ends with NUL.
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
        if let Some(port) = OpenPort::at(self.port.swap(NO_PORT, SeqCst)) {
            // In a callback or a signal handler the reader is locked, so its frames are freed later.
            if let Some(mut reader) = self.reader.try_lock().ok().and_then(|mut it| it.take()) {
                reader.finish(port);
            }
            let _ = port.reader.compare_exchange((&raw const *self).addr(), 0, SeqCst, SeqCst);
            port.close();
        }
        // SAFETY: the program has given the handle up.
        unsafe { system!(pcap_close(self.pcap().swap(null_mut(), SeqCst) => Pcap) -> ()) };
    }
}
