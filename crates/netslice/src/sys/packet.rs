//! AF_PACKET sockets (`packet(7)`), with virtio-net headers and a TPACKET_V2 receive ring.

use super::memory::Mapping;
use super::{check, socket};
use libc::{SOL_PACKET, SOL_SOCKET};
use rustix::io::readv;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most messages that one [`Socket::send`] takes.
pub const BURST: usize = 64;

const SLOT: usize = 2048;
const BLOCK: usize = 64 << 10;
const PACKET_COPY_THRESH: i32 = 7;
const PACKET_VNET_HDR: i32 = 15;
const PACKET_IGNORE_OUTGOING: i32 = 23;
const FANOUT_UNIQUE_ID: u32 = 0x2000;
const FANOUT_IGNORE_OUTGOING: u32 = 0x4000;

/// `struct virtio_net_hdr`, in the CPU's byte order.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct VirtioHeader {
    pub flags: u8,
    pub gso_type: u8,
    pub header_len: u16,
    pub gso_size: u16,
    pub checksum_start: u16,
    pub checksum_offset: u16,
}

/// `struct sock_filter`: one classic BPF instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    pub if_true: u8,
    pub if_false: u8,
    pub k: u32,
}

#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// A socket whose messages start with a [`VirtioHeader`].
    pub fn open() -> io::Result<Self> {
        let this = Socket(socket::open(libc::AF_PACKET)?);
        // The kernel refuses this once there is a ring.
        socket::set_option(&this, SOL_PACKET, PACKET_VNET_HDR, &1i32)?;
        Ok(this)
    }

    /// Sizes both socket buffers, past the system's limit if we may.
    pub fn set_buffers(&self, bytes: i32) {
        let names =
            [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)];
        for (forced, capped) in names {
            let _ = socket::set_option(self, SOL_SOCKET, forced, &bytes)
                .or_else(|_| socket::set_option(self, SOL_SOCKET, capped, &bytes));
        }
    }

    /// Maps a receive ring. A frame too long for a slot also waits, whole, for [`Self::receive`].
    pub fn ring(&self, slots: usize) -> io::Result<ReceiveRing> {
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        socket::set_option(self, SOL_PACKET, libc::PACKET_VERSION, &version)?;
        socket::set_option(self, SOL_PACKET, PACKET_COPY_THRESH, &1i32)?;
        let len = (slots * SLOT).next_multiple_of(BLOCK);
        let request = [BLOCK, len / BLOCK, SLOT, len / SLOT].map(|field| field as u32);
        socket::set_option(self, SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        Ok(ReceiveRing { mapping: Mapping::of(self, 0, len)?, len, next: 0 })
    }

    /// Binds to a device, to send and, if `receiving`, to see its frames of every protocol.
    pub fn bind(&self, device: u32, receiving: bool) -> io::Result<()> {
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: if receiving { (libc::ETH_P_ALL as u16).to_be() } else { 0 },
            sll_ifindex: device as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        socket::bind(self, &address)
    }

    /// Spares the kernel a clone of each frame that the device sends.
    pub fn ignore_outgoing(&self) -> io::Result<()> {
        socket::set_option(self, SOL_PACKET, PACKET_IGNORE_OUTGOING, &1i32)
    }

    /// Joins `group`, or founds one, whose members share frames by flow hash. Returns the group.
    pub fn join_fanout(&self, group: Option<u32>, ignore_outgoing: bool) -> io::Result<u32> {
        let join = |word: u32| socket::set_option(self, SOL_PACKET, libc::PACKET_FANOUT, &word);
        if let Some(group) = group {
            return join(group).map(|()| group);
        }
        let mut flags = if ignore_outgoing { FANOUT_IGNORE_OUTGOING } else { 0 };
        if join((flags | FANOUT_UNIQUE_ID) << 16).is_err() {
            flags = 0;
            join(FANOUT_UNIQUE_ID << 16)?;
        }
        let id = socket::option::<u32>(self, SOL_PACKET, libc::PACKET_FANOUT)? & 0xffff;
        Ok(flags << 16 | id)
    }

    /// Keeps the device promiscuous for as long as this socket is open.
    pub fn hold_promiscuous(&self, device: u32) -> io::Result<()> {
        let membership = libc::packet_mreq {
            mr_ifindex: device as i32,
            mr_type: libc::PACKET_MR_PROMISC as u16,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        socket::set_option(self, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &membership)
    }

    /// Replaces the socket's filter, atomically.
    pub fn set_filter(&self, program: &[Instruction]) -> io::Result<()> {
        let len = program.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
        socket::set_option(self, SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    /// Frames lost to a full ring since the last call.
    pub fn take_drops(&self) -> u64 {
        let statistics = socket::option::<[u32; 2]>(self, SOL_PACKET, libc::PACKET_STATISTICS);
        statistics.map_or(0, |[_packets, drops]| drops.into())
    }

    /// Reads the next frame that was too long for its slot, and returns its length.
    pub fn receive(&self, frame: &mut [u8]) -> io::Result<usize> {
        let mut header = VirtioHeader::new_zeroed();
        let mut parts = [io::IoSliceMut::new(header.as_mut_bytes()), io::IoSliceMut::new(frame)];
        // A link that went down leaves one error on the socket, ahead of the frame.
        let len = readv(self, &mut parts).or_else(|_| readv(self, &mut parts))?;
        Ok(len.saturating_sub(size_of::<VirtioHeader>()))
    }

    /// Sends up to [`BURST`] frames, and returns how many left. An error is the first frame's.
    pub fn send<'frame>(
        &self,
        frames: impl Iterator<Item = (VirtioHeader, &'frame [u8])>,
    ) -> io::Result<usize> {
        let part = |bytes: &[u8]| libc::iovec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        let mut headers = [MaybeUninit::<VirtioHeader>::uninit(); BURST];
        let mut vectors = [MaybeUninit::<[libc::iovec; 2]>::uninit(); BURST];
        let mut messages = [MaybeUninit::<libc::mmsghdr>::uninit(); BURST];
        let places = headers.iter_mut().zip(&mut vectors).zip(&mut messages);
        let mut count = 0;
        for (((header, vector), message), (virtio, frame)) in places.zip(frames) {
            let vector = vector.write([part(header.write(virtio).as_bytes()), part(frame)]);
            // SAFETY: all zeros is a message without name, data or control.
            let message = message.write(unsafe { std::mem::zeroed() });
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (vector.as_mut_ptr(), 2);
            count += 1;
        }
        let (fd, messages) = (self.0.as_raw_fd(), messages.as_mut_ptr().cast());
        // SAFETY: `count` messages were written, and all that they point to outlives the call.
        check(unsafe { libc::sendmmsg(fd, messages, count, 0) }).map(|sent| sent as usize)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `struct tpacket2_hdr` after its status word.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct SlotHeader {
    len: u32,
    captured: u32,
    mac: u16,
    _network: u16,
    seconds: u32,
    nanos: u32,
    vlan_control: u16,
    vlan_protocol: u16,
}

/// One received frame, still in the ring.
pub struct Slot<'ring> {
    /// As much of the frame as fitted.
    pub bytes: &'ring [u8],
    pub len: usize,
    /// Whether the whole frame waits for [`Socket::receive`].
    pub queued: bool,
    pub virtio: VirtioHeader,
    /// The outer VLAN tag, which the kernel took out of the frame.
    pub tag: Option<[u8; 4]>,
    pub unix_nanos: u64,
}

#[derive(Debug)]
pub struct ReceiveRing {
    mapping: Mapping,
    len: usize,
    /// The offset of the next slot to read.
    next: usize,
}

impl ReceiveRing {
    #[inline]
    fn status(&self) -> &AtomicU32 {
        // SAFETY: a slot starts with its status word, which the kernel also accesses atomically.
        unsafe { self.mapping.at(self.next, 1).as_ref() }
    }

    /// The oldest frame that has not been [released](Self::release).
    #[inline]
    pub fn peek(&self) -> Option<Slot<'_>> {
        let status = self.status().load(Ordering::Acquire);
        if status & libc::TP_STATUS_USER == 0 {
            return None;
        }
        // SAFETY: the kernel leaves this slot alone until `release`, which ends the borrow.
        let slot: &[u8; SLOT - 4] = unsafe { self.mapping.at(self.next + 4, 1).as_ref() };
        let (header, _) = SlotHeader::read_from_prefix(slot).ok()?;
        let (before, frame) = slot.split_at_checked(usize::from(header.mac).checked_sub(4)?)?;
        Some(Slot {
            bytes: frame.get(..header.captured as usize)?,
            len: header.len as usize,
            queued: status & libc::TP_STATUS_COPY != 0,
            virtio: VirtioHeader::read_from_suffix(before).ok()?.1,
            tag: tag(status, header.vlan_protocol, header.vlan_control),
            unix_nanos: u64::from(header.seconds) * 1_000_000_000 + u64::from(header.nanos),
        })
    }

    /// Hands the slot that [`peek`](Self::peek) showed back to the kernel.
    #[inline]
    pub fn release(&mut self) {
        self.status().store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.next = if self.next + SLOT == self.len { 0 } else { self.next + SLOT };
    }
}

/// Stands in for a ring: one frame at a time, read with a system call.
#[derive(Debug)]
pub struct Inbox {
    bytes: Vec<u8>,
    waiting: Option<(usize, VirtioHeader, Option<[u8; 4]>)>,
}

impl Inbox {
    pub fn new(socket: &Socket, longest: usize) -> io::Result<Self> {
        socket::set_option(socket, SOL_PACKET, libc::PACKET_AUXDATA, &1i32)?;
        Ok(Inbox { bytes: vec![0; longest], waiting: None })
    }

    /// Reads a frame unless one is waiting. `EINVAL` means that the kernel dropped one, because a
    /// virtio-net header cannot describe it.
    pub fn fetch(&mut self, socket: &Socket) -> io::Result<()> {
        #[repr(C)]
        struct Control(libc::cmsghdr, libc::tpacket_auxdata);
        if self.waiting.is_some() {
            return Ok(());
        }
        let mut virtio = VirtioHeader::new_zeroed();
        let mut parts = [virtio.as_mut_bytes(), &mut self.bytes].map(io::IoSliceMut::new);
        // SAFETY: all zeros is valid for both.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr().cast(), 2);
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>() as _;
        // SAFETY: an `IoSliceMut` is an `iovec`, and all buffers are as long as the message says.
        let len = unsafe { libc::recvmsg(socket.0.as_raw_fd(), &mut message, libc::MSG_TRUNC) };
        let len = (check(len)? as usize).saturating_sub(size_of::<VirtioHeader>());
        let about = control.1;
        self.waiting =
            Some((len, virtio, tag(about.tp_status, about.tp_vlan_tpid, about.tp_vlan_tci)));
        Ok(())
    }

    pub fn peek(&self, unix_nanos: u64) -> Option<Slot<'_>> {
        let (len, virtio, tag) = self.waiting?;
        let bytes = &self.bytes[..len.min(self.bytes.len())];
        Some(Slot { bytes, len, queued: false, virtio, tag, unix_nanos })
    }

    pub fn release(&mut self) {
        self.waiting = None;
    }
}

#[inline]
fn tag(status: u32, protocol: u16, control: u16) -> Option<[u8; 4]> {
    let tag = u32::from(protocol) << 16 | u32::from(control);
    (status & libc::TP_STATUS_VLAN_VALID != 0).then(|| tag.to_be_bytes())
}
