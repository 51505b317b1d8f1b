//! Plain names that stand for ports, from `netslice exec --port NAME=PORT`.

use crate::port::OpenPort;
use crate::system::{self, interpose, system};
use netslice::PortSpec;
use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, Once};

pub struct Alias {
    pub name: String,
    pub port: String,
    /// Whether the port is on the device of that name, so that the kernel's answers about the name hold.
    pub is_same_device: bool,
}

/// `NETSLICE_PORTS` has one `NAME=PORT` in each line.
pub static ALL: LazyLock<Vec<Alias>> = LazyLock::new(|| {
    let text = std::env::var("NETSLICE_PORTS").unwrap_or_default();
    let alias = |(name, port): (&str, &str)| {
        let is_same_device = port.parse::<PortSpec>().is_ok_and(|it| it.device() == Some(name));
        Alias { name: name.into(), port: port.into(), is_same_device }
    };
    text.lines().filter_map(|line| line.split_once('=')).map(alias).collect()
});

pub fn find(name: &str) -> Option<&'static Alias> {
    ALL.iter().find(|alias| alias.name == name)
}

/// Whether `name` is for us to open, and not for the system's libpcap.
pub fn is_port(name: &str) -> bool {
    PortSpec::has_kind(name) || find(name).is_some()
}

/// Whether `name` is a port that the kernel knows nothing of, or would take for another device.
pub fn is_unknown_to_kernel(name: &str) -> bool {
    find(name).map_or_else(|| PortSpec::has_kind(name), |alias| !alias.is_same_device)
}

/// Opens the `xdp:` ports of the aliases. A program such as arp-scan keeps only the capability for a packet socket,
/// before it opens its device.
fn open_while_privileged() {
    static ONCE: Once = Once::new();
    let open = || {
        ALL.iter()
            .filter(|it| it.port.starts_with("xdp:"))
            .for_each(|it| OpenPort::open_ahead(&it.name))
    };
    if !ALL.is_empty() && system::has_libpcap() {
        ONCE.call_once(open);
    }
}

interpose! {
    fn cap_set_proc(capabilities: *mut c_void) -> c_int, if let () = Some(()) => {
        open_while_privileged();
        system!(cap_set_proc(capabilities => *mut c_void) -> c_int)
    };
}
