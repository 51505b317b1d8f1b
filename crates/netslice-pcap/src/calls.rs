//! The interposed functions of `pcap/pcap.h`: those that a dead handle cannot serve.

use crate::aliases;
use crate::handle::{Handle, MAX_SNAP, Settings};
use crate::inject::{append_to_batch, inject};
use crate::names::{self, Device};
use crate::port::lock;
use crate::system::{self, ERROR, Filter, Header, Pcap, Program, interpose, system};
use netslice::Error;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

const WARNING_TSTAMP_TYPE_NOTSUP: c_int = 3;
const ERROR_TSTAMP_PRECISION_NOTSUP: c_int = -12;

type Callback = unsafe extern "C-unwind" fn(*mut u8, *const Header, *const u8);
type Dumper = *mut c_void;

/// Returns `name` if it names a netslice port, and not a device for the system's libpcap.
///
/// # Safety
/// `name` is NULL, or a string that lasts for `'a`.
unsafe fn port_name<'a>(name: *const c_char) -> Option<&'a str> {
    if name.is_null() {
        return None;
    }
    // SAFETY: the caller upholds the contract above.
    let name = unsafe { CStr::from_ptr(name) };
    name.to_str().ok().filter(|name| aliases::is_port(name))
}

fn snap_len(wanted: c_int) -> c_int {
    if (1..=MAX_SNAP).contains(&wanted) { wanted } else { MAX_SNAP }
}

impl Handle {
    /// # Safety
    /// `data` has `len` bytes.
    #[inline]
    unsafe fn inject(&self, pcap: Pcap, data: *const u8, len: usize) -> c_int {
        self.active(|port| {
            let is_frame = !data.is_null() && len <= c_int::MAX as usize;
            let (data, len) = if is_frame { (data, len) } else { (std::ptr::dangling(), 0) };
            // SAFETY: the caller upholds the contract above.
            let frame = unsafe { std::slice::from_raw_parts(data, len) };
            match inject(port, pcap.addr(), frame, self.is_nonblocking.load(Relaxed)) {
                Ok(()) => len as c_int,
                Err(errno) => self.refuse(errno),
            }
        })
    }

    #[cold]
    fn refuse(&self, errno: c_int) -> c_int {
        self.fail(ERROR, Error::io("the port", "send", &std::io::Error::from_raw_os_error(errno)));
        system::set_errno(errno);
        ERROR
    }

    fn descriptor(&self) -> c_int {
        let Some(port) = self.try_port() else { return -1 };
        // The reader may already hold frames, which the kernel cannot see.
        if !self.is_polled.swap(true, Relaxed) && self.delivered.load(Relaxed) > 0 {
            port.wake();
        }
        port.descriptor().unwrap_or(-1)
    }

    fn set_filter(&self, program: &[libc::sock_filter]) -> c_int {
        self.active(|_| match Filter::new(program) {
            Ok(filter) => {
                *lock(&self.next_filter) = Some(filter);
                self.has_next_filter.store(true, Release);
                0
            }
            Err(cause) => self.fail(ERROR, cause),
        })
    }

    /// Fills in `struct pcap_stat`. As on Linux, missed packets also count as received.
    fn stats(&self, stats: &mut [c_uint; 3]) -> c_int {
        self.active(|port| {
            let earlier = port.missed_before_fork();
            port.with(|slice| {
                self.missed.store((earlier + slice.account().missed) as u32, Relaxed)
            });
            let missed = self.missed.load(Relaxed);
            *stats = [self.delivered.load(Relaxed).wrapping_add(missed), missed, 0];
            0
        })
    }

    fn open_dump(&self, open: impl FnOnce(Pcap) -> Dumper) -> Dumper {
        self.as_configured(open, |handle| handle.is_null()).unwrap_or(null_mut())
    }
}

fn create(name: &str, explain: impl Fn(&str)) -> Option<(Pcap, &'static Handle)> {
    Handle::create(name).inspect_err(|cause| explain(cause)).ok()
}

interpose! {
fn pcap_create(device: *const c_char, error: *mut c_char) -> Pcap, if let name = port_name(device) =>
    create(name, |cause| system::write_error(error, cause)).map_or(null_mut(), |(pcap, _)| pcap);

fn pcap_open_live(device: *const c_char, snap: c_int, promiscuous: c_int, timeout_ms: c_int, error: *mut c_char) -> Pcap,
if let name = port_name(device) => {
    let Some((pcap, handle)) = create(name, |cause| system::write_error(error, cause)) else { return null_mut() };
    let snap = snap_len(snap);
    let promiscuous = promiscuous != 0;
    handle.set(|settings| *settings = Settings { snap, promiscuous, timeout_ms, ..Settings::DEFAULT });
    if handle.activate() == 0 {
        return pcap;
    }
    system::write_error(error, &CStr::from_ptr(system::error_buffer(pcap)).to_string_lossy());
    handle.close();
    null_mut()
};

fn pcap_lookupnet(device: *const c_char, net: *mut u32, mask: *mut u32, error: *mut c_char) -> c_int,
if let _ = port_name(device).filter(|name| aliases::is_unknown_to_kernel(name)) => {
    *net = 0;
    *mask = 0;
    0
};

fn pcap_findalldevs(list: *mut *mut Device, error: *mut c_char) -> c_int, if let () = Some(()) => {
    let code = system!(pcap_findalldevs(list => *mut *mut Device, error => *mut c_char) -> c_int);
    if code == 0 {
        names::append_to(list);
    }
    code
};

fn pcap_activate(pcap: Pcap) -> c_int, if let handle = Handle::of(pcap) => handle.activate();
fn pcap_close(pcap: Pcap) -> (), if let handle = Handle::of(pcap) => handle.close();

fn pcap_set_snaplen(pcap: Pcap, snap: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.set(|settings| settings.snap = snap_len(snap));
fn pcap_set_promisc(pcap: Pcap, on: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.set(|settings| settings.promiscuous = on != 0);
fn pcap_set_rfmon(pcap: Pcap, on: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.set(|settings| settings.monitor_mode = on != 0);
fn pcap_set_timeout(pcap: Pcap, milliseconds: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.set(|settings| settings.timeout_ms = milliseconds);
fn pcap_set_immediate_mode(pcap: Pcap, on: c_int) -> c_int, if let handle = Handle::of(pcap) => handle.set(|_| {});
fn pcap_set_buffer_size(pcap: Pcap, size: c_int) -> c_int, if let handle = Handle::of(pcap) => handle.set(|_| {});
fn pcap_can_set_rfmon(pcap: Pcap) -> c_int, if let handle = Handle::of(pcap) => handle.set(|_| {});
fn pcap_set_protocol_linux(pcap: Pcap, protocol: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.configure(|_| if protocol == 0 { 0 } else { handle.fail(ERROR, "choose a protocol with a filter") });
fn pcap_set_tstamp_type(pcap: Pcap, kind: c_int) -> c_int, if let handle = Handle::of(pcap) =>
    handle.configure(|_| if kind <= 0 { 0 } else { WARNING_TSTAMP_TYPE_NOTSUP });
fn pcap_set_tstamp_precision(pcap: Pcap, precision: c_uint) -> c_int, if let handle = Handle::of(pcap) =>
    if precision > 1 { ERROR_TSTAMP_PRECISION_NOTSUP } else { handle.set(|settings| settings.precision = precision) };
fn pcap_get_tstamp_precision(pcap: Pcap) -> c_uint, if let handle = Handle::of(pcap) => lock(&handle.settings).precision;
fn pcap_snapshot(pcap: Pcap) -> c_int, if let handle = Handle::of(pcap) => handle.active(|_| lock(&handle.settings).snap);

fn pcap_compile(pcap: Pcap, program: *mut Program, text: *const c_char, optimise: c_int, mask: u32) -> c_int,
if let handle = Handle::of(pcap) => {
    let compile = |pcap| system!(pcap_compile(pcap => Pcap, program => *mut Program, text => *const c_char, optimise => c_int, mask => u32) -> c_int);
    handle.as_configured(compile, |code| *code < 0).unwrap_or(ERROR)
};
fn pcap_setfilter(pcap: Pcap, program: *const Program) -> c_int, if let handle = Handle::of(pcap) =>
    match program.as_ref() {
        None => handle.fail(ERROR, "no filter was given"),
        Some(program) if program.instructions.is_null() => handle.set_filter(&[]),
        Some(program) => handle.set_filter(std::slice::from_raw_parts(program.instructions, program.len as usize)),
    };
fn pcap_setdirection(pcap: Pcap, direction: c_uint) -> c_int, if let handle = Handle::of(pcap) =>
    handle.active(|_| {
        if direction > 2 {
            return handle.fail(ERROR, "there is no such direction");
        }
        handle.direction.store(direction, Relaxed);
        0
    });

fn pcap_dump_open(pcap: Pcap, path: *const c_char) -> Dumper, if let handle = Handle::of(pcap) =>
    handle.open_dump(|pcap| system!(pcap_dump_open(pcap => Pcap, path => *const c_char) -> Dumper));
fn pcap_dump_open_append(pcap: Pcap, path: *const c_char) -> Dumper, if let handle = Handle::of(pcap) =>
    handle.open_dump(|pcap| system!(pcap_dump_open_append(pcap => Pcap, path => *const c_char) -> Dumper));
fn pcap_dump_fopen(pcap: Pcap, file: *mut libc::FILE) -> Dumper, if let handle = Handle::of(pcap) =>
    handle.open_dump(|pcap| system!(pcap_dump_fopen(pcap => Pcap, file => *mut libc::FILE) -> Dumper));

fn pcap_getnonblock(pcap: Pcap, error: *mut c_char) -> c_int, if let handle = Handle::of(pcap) =>
    handle.is_nonblocking.load(Relaxed).into();
fn pcap_setnonblock(pcap: Pcap, on: c_int, error: *mut c_char) -> c_int, if let handle = Handle::of(pcap) => {
    handle.is_nonblocking.store(on != 0, Relaxed);
    0
};
fn pcap_get_selectable_fd(pcap: Pcap) -> c_int, if let handle = Handle::of(pcap) => handle.descriptor();
fn pcap_fileno(pcap: Pcap) -> c_int, if let handle = Handle::of(pcap) => handle.descriptor();
fn pcap_stats(pcap: Pcap, stats: *mut [c_uint; 3]) -> c_int, if let handle = Handle::of(pcap) => {
    let mut counts = [0; 3];
    let code = handle.stats(&mut counts);
    stats.write(counts);
    code
};

fn pcap_loop(pcap: Pcap, count: c_int, callback: Callback, user: *mut u8) -> c_int, if let handle = Handle::of(pcap) =>
    handle.deliver(count, true, |header, bytes| callback(user, header, bytes));
fn pcap_dispatch(pcap: Pcap, count: c_int, callback: Callback, user: *mut u8) -> c_int, if let handle = Handle::of(pcap) =>
    handle.deliver(count, false, |header, bytes| callback(user, header, bytes));
fn pcap_next_ex(pcap: Pcap, header: *mut *const Header, bytes: *mut *const u8) -> c_int, if let handle = Handle::of(pcap) =>
    handle.next(|next_header, next_bytes| {
        *header = next_header;
        *bytes = next_bytes;
    });
fn pcap_next(pcap: Pcap, header: *mut Header) -> *const u8, if let handle = Handle::of(pcap) => {
    let mut bytes = null();
    handle.next(|next_header, next_bytes| {
        *header = *next_header;
        bytes = next_bytes;
    });
    bytes
};
fn pcap_breakloop(pcap: Pcap) -> (), if let handle = Handle::of(pcap) => {
    handle.break_requested.store(true, SeqCst);
    if let Some(port) = handle.try_port() {
        port.wake();
    }
};

}

/// The slow path of `pcap_inject`, for a frame that does not join a pending batch.
///
/// # Safety
/// As for `pcap_inject`.
#[inline(never)]
unsafe fn inject_slow(pcap: Pcap, data: *const u8, len: usize) -> c_int {
    // SAFETY: the caller upholds the contract above.
    unsafe {
        match Handle::of(pcap) {
            Some(handle) => handle.inject(pcap, data, len),
            None => system!(pcap_inject(pcap => Pcap, data => *const u8, len => usize) -> c_int),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pcap_inject(pcap: Pcap, data: *const u8, len: usize) -> c_int {
    // SAFETY: its manual page has the caller promise `len` bytes.
    unsafe {
        let is_frame = !data.is_null() && len <= c_int::MAX as usize;
        if is_frame && append_to_batch(pcap.addr(), std::slice::from_raw_parts(data, len)) {
            len as c_int
        } else {
            inject_slow(pcap, data, len)
        }
    }
}

interpose! {
    fn pcap_sendpacket(pcap: Pcap, data: *const u8, len: c_int) -> c_int, if let _ = Handle::of(pcap) =>
        pcap_inject(pcap, data, len as usize).min(0);
}
