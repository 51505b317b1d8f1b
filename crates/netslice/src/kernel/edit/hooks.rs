//! Which hooks could keep a device's packets from the host.

use crate::sys::bpf::{self, Hook, Instruction, Link};
use crate::sys::errno;

/// The kernel looks for the device only once it has found the hook.
const NO_DEVICE: u32 = i32::MAX as u32;

/// Where this process may attach a classifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hooks {
    /// Nowhere, since it lacks `CAP_BPF` or `CAP_NET_ADMIN`.
    None,
    /// Only to an `xdp:` port, as before Linux 6.6.
    Xdp,
    /// To a `packet:` port too.
    XdpAndTcx,
}

/// Asks the kernel, and attaches nothing.
pub fn available_hooks() -> Hooks {
    const LOAD_ZERO: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction = |code| Instruction { code, registers: 0, offset: 0, immediate: 0 };
    let Ok(program) = bpf::load(Hook::TcxIngress, &[LOAD_ZERO, EXIT].map(instruction)) else {
        return Hooks::None;
    };
    match Link::attach(program, NO_DEVICE, Hook::TcxIngress) {
        Err(error) if errno(&error) != libc::ENODEV => Hooks::Xdp,
        _ => Hooks::XdpAndTcx,
    }
}
