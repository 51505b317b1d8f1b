//! The `bpf(2)` commands that netslice uses. We pin nothing, so every object of ours ends
//! with the process.

mod maps;

pub use maps::{Counter, PerCpuArray, PrefixKey, PrefixMap, SharedArray, SlotMap, SocketMap};

use super::check;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

/// The name of our programs and maps, as `bpftool` and `ip link` show it.
pub const NAME: &str = "netslice";

const PROGRAM_LOAD: u32 = 5;
const PROGRAM_BY_ID: u32 = 13;
const OBJECT_INFO: u32 = 15;
const LINK_CREATE: u32 = 28;

const PROGRAM_TYPE_SOCKET_FILTER: u32 = 1;
const PROGRAM_TYPE_SCHED_CLS: u32 = 3;
const PROGRAM_TYPE_XDP: u32 = 6;
const F_XDP_HAS_FRAGS: u32 = 1 << 5;
const F_XDP_DEV_BOUND_ONLY: u32 = 1 << 6;
const F_BEFORE: u32 = 1 << 3;

/// `struct bpf_insn`, on a little-endian machine.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    pub code: u8,
    /// The source register in the upper four bits, the destination in the lower.
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// Where a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Xdp { generic: bool, multi_buffer: bool },
    TcxIngress,
    TcxEgress,
}

impl Hook {
    /// The hook's `enum bpf_attach_type`.
    fn attach_type(self) -> u32 {
        match self {
            Hook::Xdp { .. } => 37,
            Hook::TcxIngress => 46,
            Hook::TcxEgress => 47,
        }
    }

    /// For XDP, `XDP_FLAGS_SKB_MODE` or `XDP_FLAGS_DRV_MODE`. At a TCX hook we go first, because
    /// another program, such as Cilium's, may end the chain.
    pub fn attach_flags(self) -> u32 {
        match self {
            Hook::Xdp { generic: true, .. } => 1 << 1,
            Hook::Xdp { generic: false, .. } => 1 << 2,
            Hook::TcxIngress | Hook::TcxEgress => F_BEFORE,
        }
    }
}

/// `union bpf_attr`, filled in field by field. The kernel requires the rest to be zero.
struct Attributes {
    bytes: [u8; 128],
    len: usize,
}

impl Attributes {
    fn new() -> Self {
        Attributes { bytes: [0; 128], len: 0 }
    }

    fn field(mut self, bytes: &[u8], align: usize) -> Self {
        let start = self.len.next_multiple_of(align);
        self.len = start + bytes.len();
        self.bytes[start..self.len].copy_from_slice(bytes);
        self
    }

    fn word(self, value: u32) -> Self {
        self.field(&value.to_ne_bytes(), 4)
    }

    fn fd(self, fd: &impl AsFd) -> Self {
        self.word(fd.as_fd().as_raw_fd() as u32)
    }

    fn pointer<T>(self, pointer: *const T) -> Self {
        self.field(&(pointer.expose_provenance() as u64).to_ne_bytes(), 8)
    }

    fn name(self) -> Self {
        self.field(NAME.as_bytes(), 1).field(&[0; 16 - NAME.len()], 1)
    }

    /// # Safety
    /// Every pointer must be valid for what `command` does with it.
    unsafe fn call(&mut self, command: u32) -> io::Result<i32> {
        let bytes = self.bytes.as_mut_ptr();
        let len = self.bytes.len();
        // SAFETY: the attributes are ours, and the caller answers for the pointers in them.
        check(unsafe { libc::syscall(libc::SYS_bpf, command, bytes, len) }).map(|fd| fd as i32)
    }

    /// # Safety
    /// As for [`call`](Self::call), and `command` must return a new descriptor.
    unsafe fn create(&mut self, command: u32) -> io::Result<OwnedFd> {
        // SAFETY: passed on to the caller.
        unsafe { Ok(OwnedFd::from_raw_fd(self.call(command)?)) }
    }
}

/// Loads a program for a device. An XDP program that calls a driver's kfuncs has to be `bound_to`
/// the device with that index.
pub fn load(hook: Hook, bound_to: Option<u32>, program: &[Instruction]) -> io::Result<OwnedFd> {
    match hook {
        Hook::Xdp { multi_buffer, .. } => {
            let frags = if multi_buffer { F_XDP_HAS_FRAGS } else { 0 };
            let bound = if bound_to.is_some() { F_XDP_DEV_BOUND_ONLY } else { 0 };
            let device = bound_to.unwrap_or(0);
            load_as(PROGRAM_TYPE_XDP, frags | bound, device, hook.attach_type(), program)
        }
        Hook::TcxIngress | Hook::TcxEgress => load_as(PROGRAM_TYPE_SCHED_CLS, 0, 0, 0, program),
    }
}

/// Loads a program for a socket.
pub fn load_socket_filter(program: &[Instruction]) -> io::Result<OwnedFd> {
    load_as(PROGRAM_TYPE_SOCKET_FILTER, 0, 0, 0, program)
}

/// Loads a program of the type `kind`. If the verifier rejects it, the error holds the end of the
/// verifier's log.
fn load_as(
    kind: u32,
    flags: u32,
    device: u32,
    expected_attach_type: u32,
    program: &[Instruction],
) -> io::Result<OwnedFd> {
    let attempt = |log: &mut [u8]| {
        let address = if log.is_empty() { std::ptr::null_mut() } else { log.as_mut_ptr() };
        let mut attributes = Attributes::new()
            .word(kind)
            .word(program.len() as u32)
            .pointer(program.as_ptr())
            .pointer(c"Dual MIT/GPL".as_ptr())
            .word(u32::from(!log.is_empty())) // log_level
            .word(log.len() as u32)
            .pointer(address)
            .word(0) // kern_version
            .word(flags)
            .name()
            .word(device)
            .word(expected_attach_type);
        // SAFETY: the program, the licence and the log have the lengths that are passed.
        unsafe { attributes.create(PROGRAM_LOAD) }
    };
    attempt(&mut []).map_err(|error| {
        let mut log = vec![0; 1 << 20];
        let _ = attempt(&mut log);
        let log = String::from_utf8_lossy(&log);
        let mut lines = log.trim_end_matches('\0').lines();
        match lines.rfind(|line| !line.is_empty() && !line.starts_with("processed")) {
            Some(reason) => io::Error::other(format!("the verifier says: {reason}")),
            None => error,
        }
    })
}

/// A BPF link, which keeps a program attached to a device for as long as it is open.
#[derive(Debug)]
pub struct BpfLink(#[expect(dead_code, reason = "closing it detaches the program")] OwnedFd);

impl BpfLink {
    pub fn attach(program: impl AsFd, device: u32, hook: Hook) -> io::Result<Self> {
        let link = Attributes::new().fd(&program).word(device).word(hook.attach_type());
        // SAFETY: no pointer is passed.
        unsafe { link.word(hook.attach_flags()).create(LINK_CREATE) }.map(BpfLink)
    }
}

/// The name of a loaded program. Needs `CAP_SYS_ADMIN`.
pub fn program_name(id: u32) -> Option<String> {
    // SAFETY: no pointer is passed.
    let program = unsafe { Attributes::new().word(id).create(PROGRAM_BY_ID) }.ok()?;
    // `struct bpf_prog_info` up to its name. With the counts zero, its pointers are not followed.
    let mut info = [0u8; 80];
    let mut query = Attributes::new().fd(&program).word(80).pointer(&raw mut info);
    // SAFETY: the kernel writes at most 80 bytes.
    unsafe { query.call(OBJECT_INFO) }.ok()?;
    let name = std::ffi::CStr::from_bytes_until_nul(&info[64..]).ok()?.to_str().ok()?;
    (!name.is_empty()).then(|| name.to_owned())
}
