//! A device's queues, settings and counters, through the ethtool ioctl. Unlike sysfs, the ioctl
//! always refers to the calling thread's network namespace.

use super::check;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use std::io;
use std::os::fd::AsRawFd;
use zerocopy::IntoBytes;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_COALESCING: u32 = 0x0e;
const GET_RING: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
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
    unsafe { call(device, &mut channels) }?;
    Ok(channels)
}

pub fn set_channels(device: &str, channels: Channels) -> io::Result<()> {
    // SAFETY: this is the command's structure.
    unsafe { call(device, &mut Channels { command: SET_CHANNELS, ..channels }) }
}

/// Turns VLAN stripping (`rxvlan`) on or off, and returns whether it was on.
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

/// The driver's name, and how many counters it has.
fn driver_info(device: &str) -> Option<(String, usize)> {
    // `struct ethtool_drvinfo`.
    let mut info = [0u32; 49];
    info[0] = GET_DRIVER_INFO;
    // SAFETY: this has the size of the command's structure.
    unsafe { call(device, &mut info) }.ok()?;
    Some((c_string(info[1..9].as_bytes()), info[45] as usize))
}

fn c_string(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn driver(device: &str) -> Option<String> {
    Some(driver_info(device)?.0)
}

/// The current and the maximum size of the RX ring.
pub fn receive_ring(device: &str) -> Option<(u32, u32)> {
    let mut ring = [GET_RING, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: this is `struct ethtool_ringparam`.
    unsafe { call(device, &mut ring) }.ok()?;
    Some((ring[5], ring[1]))
}

/// The RX interrupt coalescing time in microseconds (`rx-usecs`), and whether it is adaptive.
pub fn coalescing(device: &str) -> Option<(u32, bool)> {
    let mut settings = [0u32; 23];
    settings[0] = GET_COALESCING;
    // SAFETY: this is `struct ethtool_coalesce`.
    unsafe { call(device, &mut settings) }.ok()?;
    Some((settings[1], settings[10] != 0))
}

/// The driver's counters, as `ethtool -S` shows them.
pub fn statistics(device: &str) -> Option<Vec<(String, u64)>> {
    // The kernel ignores the buffers' size, and the driver may have more counters by now.
    let room = driver_info(device)?.1 + (1 << 16);
    let mut names = vec![0u32; 3 + 8 * room];
    let mut values = vec![0u64; 1 + room];
    names[..2].copy_from_slice(&[GET_STRINGS, STATISTICS_SET]);
    values.as_mut_bytes()[..4].copy_from_slice(&GET_STATISTICS.to_ne_bytes());
    // SAFETY: these are `ethtool_gstrings` and `ethtool_stats`, with room for any real driver.
    unsafe {
        call(device, &mut names[..]).ok()?;
        call(device, &mut values[..]).ok()?;
    }
    let labels = names[3..].as_bytes().chunks(32).take(names[2] as usize).map(c_string);
    Some(labels.zip(values[1..].iter().copied()).collect())
}

/// # Safety
/// `command` must be the structure that its first word names.
unsafe fn call<T: ?Sized>(device: &str, command: &mut T) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = super::interface_request(device);
    request.ifr_ifru.ifru_data = (&raw mut *command).cast();
    // SAFETY: the request is ours, and the caller answers for the command.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })
        .map(drop)
}
