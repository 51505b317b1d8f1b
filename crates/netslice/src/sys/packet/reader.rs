//! Three ways to read a packet socket, behind one interface.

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

/// The bytes that a ring has for each slot asked for.
const SLOT: usize = 2048;
const SLOT_BLOCK: usize = 64 << 10;
/// Holds the longest frame that a capture file may.
const BLOCK: usize = 512 << 10;
/// How long the kernel keeps a block that is not full.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(50);
const PACKET_COPY_THRESH: i32 = 7;

/// One received frame, still with its reader.
pub struct Slot<'reader> {
    /// As much of the frame as fitted, or as the filter asked for.
    pub bytes: &'reader [u8],
    pub len: usize,
    /// Whether the whole frame waits for [`Socket::receive`].
    pub queued: bool,
    pub outgoing: bool,
    pub virtio: VirtioHeader,
    /// The outer VLAN tag, which the kernel took out of the frame.
    pub tag: Option<[u8; 4]>,
    pub unix_nanos: Option<u64>,
}

#[derive(Debug)]
pub enum Reader {
    /// TPACKET_V2: each frame is there at once. One too long for its slot also waits in the socket.
    Slots { mapping: Mapping, len: usize, next: usize },
    /// TPACKET_V3: frames packed into blocks, which come when full or old. Cheaper, but late.
    Blocks { mapping: Mapping, len: usize, block: usize, next: usize, left: u32 },
    /// No ring: a system call for each frame.
    Calls { bytes: Vec<u8>, waiting: Option<Received> },
}

/// What a system call says of a frame: how many bytes it gave, and the fields of its [`Slot`].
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

    /// How long after it arrived a frame is sure to be there.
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
                in_ring(slot, 4, 32, fields)
            }
            Reader::Blocks { left: 0, .. } => None,
            Reader::Blocks { mapping, block, next, .. } => {
                // SAFETY: the kernel leaves this block alone until its last frame is released.
                let rest = unsafe { bytes(mapping, *block + *next, BLOCK.checked_sub(*next)?) };
                // The entry of a short frame has three lines.
                [1024, 1088, 1152].iter().for_each(|&at| prefetch(rest.as_ptr().wrapping_add(at)));
                let ([_, seconds, nanos, captured, len, status, offsets, _, control, protocol], _) =
                    <[u32; 10]>::read_from_prefix(rest).ok()?;
                in_ring(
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
                Some(Slot { bytes, len, queued: false, outgoing, virtio, tag, unix_nanos: None })
            }
        }
    }

    /// Enters the next block if need be, and says whether the kernel left the next entry unwritten.
    /// It does that with a frame which a virtio-net header cannot describe, and counts a drop.
    #[inline]
    fn is_at_hole(&mut self) -> bool {
        let Reader::Blocks { mapping, len, block, next, left } = self else { return false };
        while *left == 0 {
            if word(mapping, *block + 8).load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return false;
            }
            *left = word(mapping, *block + 12).load(Ordering::Relaxed);
            *next = word(mapping, *block + 16).load(Ordering::Relaxed) as usize;
            if *left == 0 {
                release_block(mapping, block, *len);
            }
        }
        word(mapping, *block + *next + 20).load(Ordering::Relaxed) & libc::TP_STATUS_USER == 0
    }

    /// Lets go of the frame that [`peek`](Self::peek) showed.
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
    word(mapping, *block + 8).store(libc::TP_STATUS_KERNEL, Ordering::Release);
    *block = (*block + BLOCK) % len;
}

/// `entry` starts `skipped` bytes into a ring entry, whose `sockaddr_ll` is at `address`. Pairs of
/// 16-bit fields come as one word, as on a little-endian machine.
#[inline]
fn in_ring(entry: &[u8], skipped: usize, address: usize, fields: [u32; 8]) -> Option<Slot<'_>> {
    let [status, len, captured, offsets, seconds, nanos, control, protocol] = fields;
    let (before, frame) =
        entry.split_at_checked(usize::from(offsets as u16).checked_sub(skipped)?)?;
    Some(Slot {
        bytes: frame.get(..captured as usize)?,
        len: len as usize,
        queued: status & libc::TP_STATUS_COPY != 0,
        outgoing: *before.get(address - skipped + 10)? == libc::PACKET_OUTGOING,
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
    let about = control.1;
    Some(Received {
        captured: (len.ok()? as usize).saturating_sub(size_of::<VirtioHeader>()),
        len: about.tp_len as usize,
        outgoing: from.sll_pkttype == libc::PACKET_OUTGOING,
        virtio,
        tag: tag(about.tp_status, about.tp_vlan_tpid, about.tp_vlan_tci),
    })
}
