//! Queue counts, flags and driver names, through the ethtool ioctl. Unlike sysfs, it always speaks of the
//! calling thread's network namespace.

use super::check;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use std::io;
use std::os::fd::AsRawFd;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_FLAGS: u32 = 0x25;
const SET_FLAGS: u32 = 0x26;
const RX_VLAN: u32 = 1 << 8;
const GET_CHANNELS: u32 = 0x3c;
const SET_CHANNELS: u32 = 0x3d;

/// `struct ethtool_channels`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Channels {
    command: u32,
    pub max_receive: u32,
    pub max_transmit: u32,
    max_other: u32,
    pub max_combined: u32,
    pub receive: u32,
    pub transmit: u32,
    other: u32,
    pub combined: u32,
}

pub fn channels(device: &str) -> io::Result<Channels> {
    let mut channels = Channels { command: GET_CHANNELS, ..Channels::default() };
    // SAFETY: this is the command's structure.
    unsafe { call(device, &mut channels) }.map(|()| channels)
}

pub fn set_channels(device: &str, channels: Channels) -> io::Result<()> {
    // SAFETY: this is the command's structure.
    unsafe { call(device, &mut Channels { command: SET_CHANNELS, ..channels }) }
}

/// Turns the NIC's removal of VLAN tags on or off, and returns whether it was on.
pub fn set_vlan_stripping(device: &str, on: bool) -> io::Result<bool> {
    let mut flags = [GET_FLAGS, 0];
    // SAFETY: this is `struct ethtool_value`.
    unsafe { call(device, &mut flags) }?;
    let was_on = flags[1] & RX_VLAN != 0;
    if was_on != on {
        // SAFETY: as above.
        unsafe { call(device, &mut [SET_FLAGS, flags[1] ^ RX_VLAN]) }?;
    }
    Ok(was_on)
}

pub fn driver(device: &str) -> Option<String> {
    // `struct ethtool_drvinfo`: the command, then the name.
    let mut info = [0u8; 196];
    info[..4].copy_from_slice(&GET_DRIVER_INFO.to_ne_bytes());
    // SAFETY: this has the size of the command's structure.
    unsafe { call(device, &mut info) }.ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&info[4..36]).ok()?.to_string_lossy().into_owned())
}

/// # Safety
/// `command` must be the structure that its first word names.
unsafe fn call<T>(device: &str, command: &mut T) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut *command).cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(device.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: the request is ours, and the caller answers for the command.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })
        .map(drop)
}
