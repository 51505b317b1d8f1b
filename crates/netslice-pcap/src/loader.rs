//! Gives the drop-in to programs that load libpcap with `dlopen`, as scapy does.
//!
//! `dlsym` on a library's own handle passes over preloaded libraries. So such a program gets the handle of the
//! global scope instead, where our functions come before the system's.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// The C library's `dlopen`.
pub fn system_dlopen() -> Dlopen {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if FOUND.load(Relaxed).is_null() {
        // SAFETY: the string ends with NUL.
        FOUND.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()) }, Relaxed);
    }
    // SAFETY: the library that has `dlsym` has `dlopen` too, with this signature.
    unsafe { std::mem::transmute(FOUND.load(Relaxed)) }
}

unsafe extern "C" fn open_global_scope(_path: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: NULL stands for the program itself.
    unsafe { system_dlopen()(std::ptr::null(), flags) }
}

/// The function that is to open `path`, which is NULL or a string.
unsafe extern "C" fn choose(path: *const c_char) -> Dlopen {
    // SAFETY: `dlopen` asks the same of its path.
    let text = if path.is_null() { c"" } else { unsafe { CStr::from_ptr(path) } };
    let name = text.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    // SAFETY: the path is that of the program's own call.
    let load = || unsafe { system_dlopen()(path, libc::RTLD_LAZY | libc::RTLD_GLOBAL) };
    // If it is not found from here, the caller's own run path may have it.
    if name.starts_with(b"libpcap.so") && !load().is_null() {
        open_global_scope
    } else {
        system_dlopen()
    }
}

/// The system's `dlopen` searches the run path of the library that has called it, which it knows by the return
/// address. So this must jump there and not call it, which only assembly can promise.
// SAFETY: both versions keep the two arguments and the stack's alignment across the call of `choose`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "push rsi",
        "call {choose}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "hint #34",
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}
