//! Probing for the BPF hooks on which a classifier can keep packets from the host.

use crate::sys::bpf::{self, BpfLink, Hook, Instruction};
use crate::sys::errno;

/// An index that no device has. The kernel checks the hook first, so `ENODEV` shows that the hook
/// exists.
const NO_DEVICE: u32 = i32::MAX as u32;

/// Where this process may attach a classifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hooks {
    /// The process lacks `CAP_BPF` or `CAP_NET_ADMIN`.
    None,
    /// Only an `xdp:` port can have a classifier, as before Linux 6.6.
    Xdp,
    /// A `packet:` port can have one too, through TCX.
    XdpAndTcx,
}

/// Probes the kernel, without attaching anything.
pub fn available_hooks() -> Hooks {
    const LOAD_ZERO: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction = |code| Instruction { code, registers: 0, offset: 0, immediate: 0 };
    let Ok(program) = bpf::load(Hook::TcxIngress, None, &[LOAD_ZERO, EXIT].map(instruction)) else {
        return Hooks::None;
    };
    match BpfLink::attach(program, NO_DEVICE, Hook::TcxIngress) {
        Err(error) if errno(&error) != libc::ENODEV => Hooks::Xdp,
        _ => Hooks::XdpAndTcx,
    }
}
