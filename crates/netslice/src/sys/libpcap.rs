//! Compiling filter expressions with the system's libpcap, which is loaded when first needed.

use super::packet::Instruction;
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex, PoisonError};

/// `struct bpf_program`.
#[repr(C)]
struct Compiled {
    len: u32,
    instructions: *mut Instruction,
}

type Handle = *mut c_void;

/// The loaded library. The lock is needed because the compiler of older versions is not re-entrant.
static LIBRARY: LazyLock<Option<Mutex<Library>>> = LazyLock::new(|| {
    // SAFETY: loading libpcap runs no code that depends on us.
    let load = |name: &str| unsafe { Library::new(name) }.ok();
    ["libpcap.so.1", "libpcap.so.0.8", "libpcap.so"].into_iter().find_map(load).map(Mutex::new)
});

/// Why an expression was not compiled.
pub enum CompileError {
    NotInstalled,
    /// Compilation failed, with this message.
    Failed(String),
}

/// Compiles `expression` as `tcpdump -r` would for a file that starts with the pcap `header`.
pub fn compile(expression: &str, mut header: [u8; 24]) -> Result<Vec<Instruction>, CompileError> {
    let library = LIBRARY.as_ref().ok_or(CompileError::NotInstalled)?;
    let library = library.lock().unwrap_or_else(PoisonError::into_inner);
    let expression =
        CString::new(expression).map_err(|_| CompileError::Failed("it has a NUL byte".into()))?;
    macro_rules! function {
        ($name:literal, $($signature:tt)*) => {
            *library.get::<unsafe extern "C" fn $($signature)*>($name).map_err(|_| CompileError::NotInstalled)?
        };
    }
    // SAFETY: the signatures are those of `pcap/pcap.h`, every buffer outlives the handle, and
    // libpcap's strings and instructions are copied before they are freed.
    unsafe {
        let open = function!("pcap_fopen_offline", (*mut libc::FILE, *mut c_char) -> Handle);
        let compile =
            function!("pcap_compile", (Handle, *mut Compiled, *const c_char, c_int, u32) -> c_int);
        let last_error = function!("pcap_geterr", (Handle) -> *const c_char);
        let free = function!("pcap_freecode", (*mut Compiled));
        let close = function!("pcap_close", (Handle));
        let failed =
            |text| CompileError::Failed(CStr::from_ptr(text).to_string_lossy().into_owned());

        let file = libc::fmemopen(header.as_mut_ptr().cast(), header.len(), c"r".as_ptr());
        if file.is_null() {
            return Err(CompileError::Failed("out of memory".into()));
        }
        let mut error = [0; 256];
        let handle = open(file, error.as_mut_ptr());
        if handle.is_null() {
            libc::fclose(file);
            return Err(failed(error.as_ptr()));
        }
        let mut compiled = Compiled { len: 0, instructions: std::ptr::null_mut() };
        let result =
            match compile(handle, &mut compiled, expression.as_ptr(), 1, 0) {
                0 => Ok(std::slice::from_raw_parts(compiled.instructions, compiled.len as usize)
                    .to_vec()),
                _ => Err(failed(last_error(handle))),
            };
        free(&mut compiled);
        close(handle);
        result
    }
}
