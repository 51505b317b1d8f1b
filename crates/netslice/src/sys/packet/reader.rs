//! Receiving from an AF_PACKET socket: through a TPACKET_V2 ring, a TPACKET_V3 ring, or `recvmsg`.

use super::super::memory::{Mapping, prefetch};
use super::super::{check, errno, socket};
use super::{Socket, VirtioHeader};
use libc::SOL_PACKET;
use libc::tpacket_versions::{TPACKET_V2, TPACKET_V3};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The bytes of ring memory for each slot.
const SLOT: usize = 2048;
/// The block size of a TPACKET_V2 ring.
const SLOT_BLOCK: usize = 64 << 10;
/// The block size of a TPACKET_V3 ring. A block holds the longest frame that a capture file may
/// have.
const BLOCK: usize = 512 << 10;
/// How long the kernel keeps a block that is not full.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(50);
const PACKET_COPY_THRESH: i32 = 7;
/// The offsets of fields in `struct tpacket_block_desc`.
const BLOCK_STATUS: usize = 8;
const BLOCK_PACKETS: usize = 12;
const BLOCK_FIRST_PACKET: usize = 16;
/// The offset of `tp_status` in `struct tpacket3_hdr`.
const ENTRY_STATUS: usize = 20;

const ADDRESS_LEN: usize = size_of::<libc::sockaddr_ll>();

/// One received frame, borrowed from its reader.
pub struct Slot<'reader> {
    /// The captured bytes, which the slot's size or the filter's snap length may have truncated.
    pub bytes: &'reader [u8],
    pub len: usize,
    /// Whether the whole frame is queued on the socket, for [`Socket::receive`].
    pub queued: bool,
    pub outgoing: bool,
    pub virtio: VirtioHeader,
    /// The outer VLAN tag, which the kernel has stripped from the frame.
    pub tag: Option<[u8; 4]>,
    pub unix_nanos: Option<u64>,
    /// The frame's `sockaddr_ll`, which only a ring gives.
    pub address: &'reader [u8; ADDRESS_LEN],
}

#[derive(Debug)]
pub enum Reader {
    /// TPACKET_V2: each frame is visible at once. A frame that is too long for its slot is also
    /// queued on the socket.
    Slots { mapping: Mapping, len: usize, next: usize },
    /// TPACKET_V3: frames are packed into blocks, which become visible when full or on a timeout.
    /// This costs less CPU, but adds latency.
    Blocks { mapping: Mapping, len: usize, block: usize, next: usize, left: u32 },
    /// No ring: a system call for each frame.
    Calls { bytes: Vec<u8>, waiting: Option<Received> },
}

/// The metadata that `recvmsg` gave for a frame: the captured length, and the fields of its
/// [`Slot`].
#[derive(Clone, Copy, Debug)]
pub struct Received {
    captured: usize,
    len: usize,
    outgoing: bool,
    virtio: VirtioHeader,
    tag: Option<[u8; 4]>,
}

impl Reader {
    pub fn slots(socket: &Socket, slots: usize) -> io::Result<Self> {
        socket::set_option(socket, SOL_PACKET, libc::PACKET_VERSION, &(TPACKET_V2 as i32))?;
        socket::set_option(socket, SOL_PACKET, PACKET_COPY_THRESH, &1i32)?;
        let len = (slots * SLOT).next_multiple_of(SLOT_BLOCK);
        let request = [SLOT_BLOCK, len / SLOT_BLOCK, SLOT, len / SLOT].map(|field| field as u32);
        socket::set_option(socket, SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        Ok(Reader::Slots { mapping: Mapping::of(socket, 0, len)?, len, next: 0 })
    }

    pub fn blocks(socket: &Socket, slots: usize) -> io::Result<Self> {
        socket::set_option(socket, SOL_PACKET, libc::PACKET_VERSION, &(TPACKET_V3 as i32))?;
        let len = (slots * SLOT).max(2 * BLOCK);
        let timeout = BLOCK_TIMEOUT.as_millis() as usize;
        let request =
            [BLOCK, len / BLOCK, SLOT, len / SLOT, timeout, 0, 0].map(|field| field as u32);
        socket::set_option(socket, SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        Ok(Reader::Blocks {
            mapping: Mapping::of(socket, 0, len)?,
            len,
            block: 0,
            next: 0,
            left: 0,
        })
    }

    pub fn calls(socket: &Socket, longest: usize) -> io::Result<Self> {
        socket::set_option(socket, SOL_PACKET, libc::PACKET_AUXDATA, &1i32)?;
        Ok(Reader::Calls { bytes: vec![0; longest], waiting: None })
    }

    /// The most frames that can be waiting.
    pub fn capacity(&self) -> usize {
        match self {
            Reader::Slots { len, .. } => len / SLOT,
            Reader::Blocks { len, .. } => len / 96,
            Reader::Calls { .. } => 1 << 16,
        }
    }

    /// The longest time from a frame's arrival until it is visible.
    pub fn delay(&self) -> Duration {
        if matches!(self, Reader::Blocks { .. }) { 3 * BLOCK_TIMEOUT } else { Duration::ZERO }
    }

    /// The oldest frame that has not been [released](Self::release).
    #[inline]
    pub fn peek(&mut self, socket: &Socket) -> Option<Slot<'_>> {
        while self.is_at_hole() {
            self.release();
        }
        match self {
            Reader::Slots { mapping, next, .. } => {
                let status = word(mapping, *next).load(Ordering::Acquire);
                if status & libc::TP_STATUS_USER == 0 {
                    return None;
                }
                // SAFETY: the kernel leaves this slot alone until `release`, which ends the borrow.
                let slot = unsafe { bytes(mapping, *next + 4, SLOT - 4) };
                let ([len, captured, offsets, seconds, nanos, vlan], _) =
                    <[u32; 6]>::read_from_prefix(slot).ok()?;
                let fields = [status, len, captured, offsets, seconds, nanos, vlan, vlan >> 16];
                parse_entry(slot, 4, 32, fields)
            }
            Reader::Blocks { left: 0, .. } => None,
            Reader::Blocks { mapping, block, next, .. } => {
                // SAFETY: the kernel leaves this block alone until its last frame is released.
                let rest = unsafe { bytes(mapping, *block + *next, BLOCK.checked_sub(*next)?) };
                // Prefetch ahead in the block. The entry of a short frame spans three cache lines.
                for ahead in [1024, 1088, 1152] {
                    prefetch(rest.as_ptr().wrapping_add(ahead));
                }
                let ([_, seconds, nanos, captured, len, status, offsets, _, control, protocol], _) =
                    <[u32; 10]>::read_from_prefix(rest).ok()?;
                parse_entry(
                    rest,
                    0,
                    48,
                    [status, len, captured, offsets, seconds, nanos, control, protocol],
                )
            }
            Reader::Calls { bytes, waiting } => {
                if waiting.is_none() {
                    *waiting = receive(socket, bytes);
                }
                let Received { captured, len, outgoing, virtio, tag } = (*waiting)?;
                let bytes = &bytes[..captured.min(bytes.len())];
                let address = &[0; ADDRESS_LEN];
                Some(Slot {
                    bytes,
                    len,
                    queued: false,
                    outgoing,
                    virtio,
                    tag,
                    unix_nanos: None,
                    address,
                })
            }
        }
    }

    /// Enters the next block if necessary, and returns whether the kernel left the next entry
    /// unwritten. The kernel does that, and counts a drop, for a frame that a virtio-net header
    /// cannot describe.
    #[inline]
    fn is_at_hole(&mut self) -> bool {
        let Reader::Blocks { mapping, len, block, next, left } = self else { return false };
        while *left == 0 {
            if word(mapping, *block + BLOCK_STATUS).load(Ordering::Acquire) & libc::TP_STATUS_USER
                == 0
            {
                return false;
            }
            *left = word(mapping, *block + BLOCK_PACKETS).load(Ordering::Relaxed);
            *next = word(mapping, *block + BLOCK_FIRST_PACKET).load(Ordering::Relaxed) as usize;
            if *left == 0 {
                release_block(mapping, block, *len);
            }
        }
        word(mapping, *block + *next + ENTRY_STATUS).load(Ordering::Relaxed) & libc::TP_STATUS_USER
            == 0
    }

    /// Returns the frame that [`peek`](Self::peek) showed to the kernel.
    #[inline]
    pub fn release(&mut self) {
        match self {
            Reader::Slots { mapping, len, next } => {
                word(mapping, *next).store(libc::TP_STATUS_KERNEL, Ordering::Release);
                *next = if *next + SLOT == *len { 0 } else { *next + SLOT };
            }
            Reader::Blocks { left: 0, .. } => {}
            Reader::Blocks { mapping, len, block, next, left } => {
                *next += word(mapping, *block + *next).load(Ordering::Relaxed) as usize;
                *left -= 1;
                if *left == 0 {
                    release_block(mapping, block, *len);
                }
            }
            Reader::Calls { waiting, .. } => *waiting = None,
        }
    }
}

#[inline]
fn word(mapping: &Mapping, at: usize) -> &AtomicU32 {
    // SAFETY: the word is inside the mapping, and the kernel writes such words whole.
    unsafe { mapping.at(at, 1).as_ref() }
}

/// # Safety
/// The kernel must not write the range while it is borrowed.
#[inline]
unsafe fn bytes(mapping: &Mapping, at: usize, len: usize) -> &[u8] {
    // SAFETY: the range is inside the mapping; the rest is passed on to the caller.
    unsafe { std::slice::from_raw_parts(mapping.at(at, len).as_ptr(), len) }
}

fn release_block(mapping: &Mapping, block: &mut usize, len: usize) {
    word(mapping, *block + BLOCK_STATUS).store(libc::TP_STATUS_KERNEL, Ordering::Release);
    *block = (*block + BLOCK) % len;
}

/// Builds the [`Slot`] of a ring entry. `entry` starts `skipped` bytes into the entry, whose
/// `sockaddr_ll` is at the offset `address`. Pairs of 16-bit fields come as one word, as on a
/// little-endian machine.
#[inline]
fn parse_entry(entry: &[u8], skipped: usize, address: usize, fields: [u32; 8]) -> Option<Slot<'_>> {
    let [status, len, captured, offsets, seconds, nanos, control, protocol] = fields;
    let (before, frame) =
        entry.split_at_checked(usize::from(offsets as u16).checked_sub(skipped)?)?;
    let address: &[u8; ADDRESS_LEN] = before.get(address - skipped..)?.first_chunk()?;
    Some(Slot {
        address,
        bytes: frame.get(..captured as usize)?,
        len: len as usize,
        queued: status & libc::TP_STATUS_COPY != 0,
        outgoing: address[10] == libc::PACKET_OUTGOING,
        virtio: VirtioHeader::read_from_suffix(before).ok()?.1,
        tag: tag(status, protocol as u16, control as u16),
        unix_nanos: Some(u64::from(seconds) * 1_000_000_000 + u64::from(nanos)),
    })
}

#[inline]
fn tag(status: u32, protocol: u16, control: u16) -> Option<[u8; 4]> {
    let tag = u32::from(protocol) << 16 | u32::from(control);
    (status & libc::TP_STATUS_VLAN_VALID != 0).then(|| tag.to_be_bytes())
}

fn receive(socket: &Socket, frame: &mut [u8]) -> Option<Received> {
    #[repr(C)]
    struct Control(libc::cmsghdr, libc::tpacket_auxdata);
    let mut virtio = VirtioHeader::new_zeroed();
    let mut parts = [virtio.as_mut_bytes(), frame].map(io::IoSliceMut::new);
    // SAFETY: all zeros is valid for each.
    let (mut message, mut control, mut from): (libc::msghdr, Control, libc::sockaddr_ll) =
        unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr().cast();
    message.msg_iovlen = 2;
    message.msg_name = (&raw mut from).cast();
    message.msg_namelen = size_of_val(&from) as _;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Control>() as _;
    // SAFETY: an `IoSliceMut` is an `iovec`, and all buffers are as long as the message says.
    let len = check(unsafe { libc::recvmsg(socket.fd.as_raw_fd(), &mut message, libc::MSG_TRUNC) });
    // The kernel drops a frame that a virtio-net header cannot describe.
    if len.as_ref().is_err_and(|error| errno(error) == libc::EINVAL) {
        socket.count_missed(1);
    }
    let auxiliary = control.1;
    Some(Received {
        captured: (len.ok()? as usize).saturating_sub(size_of::<VirtioHeader>()),
        len: auxiliary.tp_len as usize,
        outgoing: from.sll_pkttype == libc::PACKET_OUTGOING,
        virtio,
        tag: tag(auxiliary.tp_status, auxiliary.tp_vlan_tpid, auxiliary.tp_vlan_tci),
    })
}
