//! Finds the netslice port names on the program's command line.
//!
//! A port exists only once it is opened, so these are the names to list for a program that looks
//! its device up first.

use netslice::PortSpec;
use std::ffi::{CString, c_char, c_void};

const UP_AND_RUNNING: u32 = 0x6;

/// `pcap_if_t`.
#[repr(C)]
pub struct Device {
    next: *mut Device,
    name: *mut c_char,
    description: *mut c_char,
    addresses: *mut c_void,
    flags: u32,
}

/// The port names in arguments such as `pipe:a`, `-ipipe:a` and `--device=pipe:a`.
pub fn on_command_line() -> Vec<String> {
    let name = |word: String| {
        let value = word.split_once('=').map(|(_, value)| value);
        let forms = [Some(&*word), value, word.strip_prefix('-').and_then(|rest| rest.get(1..))];
        forms.into_iter().flatten().find(|form| PortSpec::has_kind(form)).map(String::from)
    };
    let words = std::env::args_os().filter_map(|word| word.into_string().ok());
    let mut names: Vec<_> = words.filter_map(name).collect();
    names.sort();
    names.dedup();
    names
}

/// Appends those names, and the aliases that no device has, to a device list, in memory that `pcap_freealldevs` can free.
///
/// # Safety
/// `list` has a list from `pcap_findalldevs`.
pub unsafe fn append_to(mut list: *mut *mut Device) {
    let has_no_device = |name: &CString| {
        // SAFETY: the string ends with NUL.
        unsafe { libc::if_nametoindex(name.as_ptr()) == 0 }
    };
    let aliases = crate::aliases::ALL.iter().filter_map(|alias| CString::new(&*alias.name).ok());
    let ports = on_command_line().into_iter().filter_map(|name| CString::new(name).ok());
    for name in ports.chain(aliases.filter(has_no_device)) {
        // SAFETY: the caller vouches for `list`, and all zeros is an entry without a name or a successor.
        unsafe {
            while !(*list).is_null() {
                list = &raw mut (**list).next;
            }
            let device = libc::calloc(1, size_of::<Device>()).cast::<Device>();
            let name = libc::strdup(name.as_ptr());
            if !device.is_null() && !name.is_null() {
                (*device).name = name;
                (*device).flags = UP_AND_RUNNING;
                *list = device;
            }
        }
    }
}
