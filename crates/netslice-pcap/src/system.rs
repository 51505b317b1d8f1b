//! Calls into the system's libpcap and C library, and declares their types.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub const ERROR: c_int = -1;
pub const ERROR_BREAK: c_int = -2;
pub const ERROR_NOT_ACTIVATED: c_int = -3;
pub const ERROR_ACTIVATED: c_int = -4;
const ERRBUF_SIZE: usize = 256;
const DLT_EN10MB: c_int = 1;

const LIBPCAP: [&CStr; 2] = [c"libpcap.so.1", c"libpcap.so.0.8"];

pub type Pcap = *mut c_void;

/// `struct pcap_pkthdr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub seconds: libc::time_t,
    pub fraction: libc::suseconds_t,
    pub captured: u32,
    pub len: u32,
}

/// `struct bpf_program`.
#[repr(C)]
pub struct Program {
    pub len: c_uint,
    pub instructions: *const libc::sock_filter,
}

/// Finds the system's definition of `name`, which the drop-in's hides, and caches it in `found`.
/// This takes no lock, since `close` may be called from a signal handler.
#[inline]
pub fn next_symbol(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    #[cold]
    fn find(name: &CStr) -> *mut c_void {
        // SAFETY: the strings end with NUL, and loading libpcap runs no code that depends on us.
        unsafe {
            // A plug-in's libpcap is not in the global scope.
            let loaded = LIBPCAP
                .into_iter()
                .chain([c"libcap.so.2"])
                .map(|it| crate::loader::system_dlopen()(it.as_ptr(), libc::RTLD_NOW));
            let scopes = [libc::RTLD_NEXT].into_iter().chain(loaded.filter(|it| !it.is_null()));
            scopes
                .map(|scope| libc::dlsym(scope, name.as_ptr()))
                .find(|it| !it.is_null())
                .unwrap_or_else(|| {
                    let name = name.to_string_lossy();
                    crate::messages::warn(format_args!("the system's libpcap has no {name}"));
                    libc::_exit(127)
                })
        }
    }
    if found.load(Relaxed).is_null() {
        found.store(find(CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()), Relaxed);
    }
    found.load(Relaxed)
}

/// Whether the program has loaded the system's libpcap.
pub fn has_libpcap() -> bool {
    // SAFETY: the strings end with NUL, and nothing new is loaded.
    let is_loaded = |name: &CStr| unsafe {
        !crate::loader::system_dlopen()(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD).is_null()
    };
    LIBPCAP.into_iter().any(is_loaded)
}

/// Calls the system's function. It is unsafe, and the types must be those of its header.
macro_rules! system {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        static FOUND: std::sync::atomic::AtomicPtr<std::ffi::c_void> =
            std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        let found = $crate::system::next_symbol(&FOUND, concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C-unwind" fn($($type),*) -> $result>(found)($($argument),*)
    }};
}
pub(crate) use system;

/// Defines functions that hide the system's. Each runs its body if its first expression gives
/// `Some`, and is otherwise the system's. C++ exceptions and cancellation may unwind through them.
macro_rules! interpose {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty, if let $ours:pat = $found:expr => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the signature is that of the system's header, and its manual page says what
            // the caller promises of each pointer.
            unsafe {
                match $found {
                    Some($ours) => $body,
                    None => $crate::system::system!($name($($argument => $type),*) -> $result),
                }
            }
        }
    )*};
}
pub(crate) use interpose;

pub fn open_dead(snap: c_int, precision: c_uint) -> Pcap {
    // SAFETY: the function takes only numbers.
    unsafe {
        system!(pcap_open_dead_with_tstamp_precision(DLT_EN10MB => c_int, snap => c_int, precision => c_uint) -> Pcap)
    }
}

/// # Safety
/// `pcap` is open.
pub unsafe fn error_buffer(pcap: Pcap) -> *mut c_char {
    // SAFETY: the caller upholds the contract above.
    unsafe { system!(pcap_geterr(pcap => Pcap) -> *mut c_char) }
}

/// # Safety
/// `buffer` is NULL, or has `PCAP_ERRBUF_SIZE` bytes.
pub unsafe fn write_error(buffer: *mut c_char, text: &str) {
    let len = text.len().min(ERRBUF_SIZE - 1);
    if !buffer.is_null() {
        // SAFETY: the caller upholds the contract above.
        unsafe {
            buffer.copy_from(text.as_ptr().cast(), len);
            buffer.add(len).write(0);
        }
    }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: each thread has its own `errno`.
    unsafe { libc::__errno_location().write(errno) };
}

/// A BPF program that libpcap has validated. An empty program accepts everything.
pub struct Filter {
    program: Vec<libc::sock_filter>,
    looks_for_tags: bool,
}

impl Filter {
    pub const ALL: Filter = Filter { program: Vec::new(), looks_for_tags: false };

    pub fn new(program: &[libc::sock_filter]) -> Result<Self, &'static str> {
        let asks_kernel = |it: &libc::sock_filter| {
            u32::from(it.code) & 0xe7 == libc::BPF_LD | libc::BPF_ABS
                && it.k >= libc::SKF_AD_OFF as u32
        };
        // SAFETY: the length is the array's.
        let is_valid = || unsafe {
            system!(bpf_validate(program.as_ptr() => *const libc::sock_filter, program.len() as c_int => c_int) -> c_int)
                != 0
        };
        if program.iter().any(asks_kernel) {
            Err(
                "inbound, outbound and ifindex need the kernel's filter; use pcap_setdirection, or tcpdump -Q",
            )
        } else if program.is_empty() || is_valid() {
            let is_for_tag = |it: &libc::sock_filter| {
                u32::from(it.code) == libc::BPF_JMP | libc::BPF_JEQ
                    && it.k == libc::ETH_P_8021Q as u32
            };
            Ok(Filter { program: program.into(), looks_for_tags: program.iter().any(is_for_tag) })
        } else {
            Err("the filter's program is not valid")
        }
    }

    /// Linux filters a frame without its outer VLAN tag, so that `port 22` also matches one that has a
    /// tag. The same is done here, unless the program looks for tags itself.
    #[inline]
    pub fn accepts(&self, frame: &mut [u8], len: u32) -> bool {
        self.program.is_empty() || self.run_untagged(frame, len)
    }

    #[inline(never)]
    fn run_untagged(&self, frame: &mut [u8], len: u32) -> bool {
        const TAG: usize = 4;
        if self.looks_for_tags
            || !matches!(frame.get(12..18), Some([0x81, 0, ..] | [0x88, 0xa8, ..]))
        {
            return self.run(frame, len);
        }
        frame[..12 + TAG].rotate_right(TAG);
        let accepts = self.run(&frame[TAG..], len - TAG as u32);
        frame[..12 + TAG].rotate_left(TAG);
        accepts
    }

    fn run(&self, frame: &[u8], len: u32) -> bool {
        // SAFETY: a valid program stays within itself, and checks each load against the last length.
        unsafe {
            system!(bpf_filter(self.program.as_ptr() => *const libc::sock_filter, frame.as_ptr() => *const u8, len => c_uint, frame.len() as c_uint => c_uint) -> c_uint)
                != 0
        }
    }
}
