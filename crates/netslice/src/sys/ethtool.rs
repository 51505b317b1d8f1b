//! A device's queues, settings and counters, through the ethtool ioctl. Unlike sysfs, the ioctl
//! always refers to the calling thread's network namespace.

use super::check;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use std::io;
use std::os::fd::AsRawFd;
use zerocopy::IntoBytes;

const GET_SETTINGS: u32 = 0x01;
const GET_DRIVER_INFO: u32 = 0x03;
const GET_COALESCING: u32 = 0x0e;
const GET_RING: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const FEATURES_SET: u32 = 4;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
const SET_CHANNELS: u32 = 0x3d;
const GET_RSS: u32 = 0x46;
const SET_RSS: u32 = 0x47;

/// Room for the features of any kernel, in words of 32 bits. Linux 7.3 has 64 features.
const FEATURE_WORDS: usize = 8;
/// `ETH_GSTRING_LEN`.
const NAME_LEN: usize = 32;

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

/// A set of features, by the kernel's numbers for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features([u32; FEATURE_WORDS]);

impl Features {
    pub fn is_empty(self) -> bool {
        self == Features::default()
    }
}

/// The state of each feature as `struct ethtool_get_features_block` has it, word by word.
fn feature_blocks(device: &str) -> io::Result<Vec<[u32; 4]>> {
    let mut reply = [0u32; 2 + 4 * FEATURE_WORDS];
    reply[..2].copy_from_slice(&[GET_FEATURES, FEATURE_WORDS as u32]);
    // SAFETY: this is `struct ethtool_gfeatures`, with as many blocks as it says.
    unsafe { call(device, &mut reply) }?;
    let (blocks, _) = reply[2..].as_chunks();
    // The kernel says how many blocks it has, even if that is more than it has written.
    Ok(blocks.get(..reply[1] as usize).ok_or(io::ErrorKind::Unsupported)?.to_vec())
}

/// Those of the features with these names, such as `rx-lro`, that are on.
pub fn active_features(device: &str, names: &[&str]) -> io::Result<Features> {
    let blocks = feature_blocks(device)?;
    // SAFETY: the blocks have a bit for each name.
    let all_names = unsafe { strings(device, FEATURES_SET, 32 * blocks.len()) }?;
    let mut features = Features::default();
    for (number, name) in all_names.iter().enumerate() {
        let [_, _, active, _] = blocks[number / 32];
        if names.contains(&name.as_str()) {
            features.0[number / 32] |= active & 1 << (number % 32);
        }
    }
    Ok(features)
}

/// Turns features on or off. It fails if the driver leaves one of them as it was.
pub fn set_features(device: &str, features: Features, on: bool) -> io::Result<()> {
    let words = &features.0[..feature_blocks(device)?.len()];
    let wanted = |word: u32| if on { word } else { 0 };
    let mut request = vec![SET_FEATURES, words.len() as u32];
    request.extend(words.iter().flat_map(|&word| [word, wanted(word)]));
    // SAFETY: this is `struct ethtool_sfeatures`, with as many blocks as it says.
    unsafe { call(device, &mut request[..]) }?;
    let has_changed = |(&word, [_, _, active, _]): (&u32, [u32; 4])| active & word == wanted(word);
    match words.iter().zip(feature_blocks(device)?).all(has_changed) {
        true => Ok(()),
        false => Err(io::Error::other("the driver does not allow it")),
    }
}

/// How a NIC hashes flows to its queues (RSS).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RssHash {
    pub key: Vec<u8>,
    pub is_toeplitz: bool,
    /// The `RXH_XFRM_` transformation that makes the hash's input symmetric, or zero.
    pub symmetric_input: u8,
}

/// The words of `struct ethtool_rxfh` before the indirection table and the key.
const RSS_HEADER: usize = 6;

pub fn rss_hash(device: &str) -> io::Result<RssHash> {
    const TOEPLITZ: u8 = 1;
    let mut header = [GET_RSS, 0, 0, 0, 0, 0];
    // SAFETY: this is `struct ethtool_rxfh`. With both sizes zero, it only asks for them.
    unsafe { call(device, &mut header) }?;
    let key_len = header[3] as usize;
    let mut reply = vec![0u32; RSS_HEADER + key_len.div_ceil(4)];
    reply[0] = GET_RSS;
    reply[3] = header[3];
    // SAFETY: the same, with room for a key of the size that it says, and no table.
    unsafe { call(device, &mut reply[..]) }?;
    let [function, symmetric_input, ..] = reply[4].to_ne_bytes();
    let key = reply[RSS_HEADER..].as_bytes()[..key_len].to_vec();
    Ok(RssHash { key, is_toeplitz: function & TOEPLITZ != 0, symmetric_input })
}

/// Sets the key, unless it is empty, and the input's transformation. The function and the
/// indirection table stay as they are.
pub fn set_rss_hash(device: &str, key: &[u8], symmetric_input: u8) -> io::Result<()> {
    const SAME_TABLE: u32 = u32::MAX;
    let function_and_input = u32::from_ne_bytes([0, symmetric_input, 0, 0]);
    let mut request = vec![SET_RSS, 0, SAME_TABLE, key.len() as u32, function_and_input, 0];
    request.resize(RSS_HEADER + key.len().div_ceil(4), 0);
    request[RSS_HEADER..].as_mut_bytes()[..key.len()].copy_from_slice(key);
    // SAFETY: this is `struct ethtool_rxfh`, with a key of the size that it says.
    unsafe { call(device, &mut request[..]) }
}

/// Whether the NIC is set to put a timestamp on every frame that it receives.
pub fn stamps_all_frames(device: &str) -> bool {
    // This is `struct hwtstamp_config`.
    let mut settings = [0u32; 3];
    // SAFETY: it is the request's structure.
    let asked = unsafe { device_ioctl(device, libc::SIOCGHWTSTAMP as _, &mut settings) };
    asked.is_ok() && settings[2] == libc::HWTSTAMP_FILTER_ALL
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

/// The speed of the link in Mbit/s, if the driver knows it.
pub fn speed(device: &str) -> Option<u32> {
    let mut settings = [0u32; 11];
    settings[0] = GET_SETTINGS;
    // SAFETY: this is `struct ethtool_cmd`.
    unsafe { call(device, &mut settings) }.ok()?;
    let half = |word: usize| {
        let [first, second, ..] = settings[word].to_ne_bytes();
        u32::from(u16::from_ne_bytes([first, second]))
    };
    Some(half(7) << 16 | half(3)).filter(|speed| ![0, u32::MAX].contains(speed))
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
    let mut values = vec![0u64; 1 + room];
    values.as_mut_bytes()[..4].copy_from_slice(&GET_STATISTICS.to_ne_bytes());
    // SAFETY: this is `ethtool_stats`. Both calls have room for any real driver.
    let names = unsafe {
        call(device, &mut values[..]).ok()?;
        strings(device, STATISTICS_SET, room).ok()?
    };
    Some(names.into_iter().zip(values[1..].iter().copied()).collect())
}

/// The names in one of the kernel's string sets.
///
/// # Safety
/// The set must have at most `room` names.
unsafe fn strings(device: &str, set: u32, room: usize) -> io::Result<Vec<String>> {
    let mut reply = vec![0u32; 3 + NAME_LEN / 4 * room];
    reply[..2].copy_from_slice(&[GET_STRINGS, set]);
    // SAFETY: this is `struct ethtool_gstrings`, and the caller answers for the room.
    unsafe { call(device, &mut reply[..]) }?;
    Ok(reply[3..].as_bytes().chunks(NAME_LEN).take(reply[2] as usize).map(c_string).collect())
}

/// # Safety
/// `command` must be the structure that its first word names.
unsafe fn call<T: ?Sized>(device: &str, command: &mut T) -> io::Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { device_ioctl(device, libc::SIOCETHTOOL as _, command) }
}

/// # Safety
/// `data` must be the structure that the ioctl takes.
unsafe fn device_ioctl<T: ?Sized>(device: &str, ioctl: u32, data: &mut T) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = super::interface_request(device);
    request.ifr_ifru.ifru_data = (&raw mut *data).cast();
    // SAFETY: the request is ours, and the caller answers for the data.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), ioctl as _, &mut request) }).map(drop)
}
