//! AF_PACKET sockets (`packet(7)`), with virtio-net headers.

mod reader;

pub use reader::{Reader, Slot};

use super::{check, socket};
use libc::{SOL_PACKET, SOL_SOCKET};
use rustix::io::readv;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most messages that one [`Socket::send`] takes.
pub const BURST: usize = 64;

/// `ETH_P_802_EX1`, the EtherType that IEEE 802 keeps for local experiments.
const EXPERIMENTAL_PROTOCOL: u16 = 0x88b5;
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

/// A frame to send.
pub struct Outgoing<'frame> {
    pub virtio: VirtioHeader,
    pub bytes: &'frame [u8],
    /// The index of the socket's device, if the kernel is to take the frame for one of a protocol
    /// that it does not know. The bytes stay as they are.
    pub disguise_on: Option<u32>,
}

fn link_address(device: u32, protocol: u16) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: device as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

/// An AF_PACKET socket.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    /// The running total of [`missed`](Self::missed).
    missed: AtomicU64,
}

impl Socket {
    /// Opens a socket whose messages start with a [`VirtioHeader`].
    pub fn open() -> io::Result<Self> {
        let this = Socket { fd: socket::open(libc::AF_PACKET)?, missed: AtomicU64::new(0) };
        // The kernel refuses this option once the socket has a ring.
        socket::set_option(&this, SOL_PACKET, PACKET_VNET_HDR, &1i32)?;
        Ok(this)
    }

    /// Opens a socket that receives packets without their link headers, and without a [`VirtioHeader`].
    pub fn open_cooked() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let fd = socket_with(AddressFamily::PACKET, SocketType::DGRAM, flags, None)?;
        Ok(Socket { fd, missed: AtomicU64::new(0) })
    }

    /// Sizes both socket buffers.
    pub fn set_buffers(&self, bytes: i32) {
        socket::set_buffers(self, bytes);
    }

    /// Sets the firewall mark of the frames that the socket sends.
    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        socket::set_option(self, SOL_SOCKET, libc::SO_MARK, &mark)
    }

    /// Binds to a device for sending. If `receiving`, the socket also gets the device's frames of
    /// every protocol.
    pub fn bind(&self, device: u32, receiving: bool) -> io::Result<()> {
        let protocol = if receiving { libc::ETH_P_ALL as u16 } else { 0 };
        socket::bind(self, &link_address(device, protocol))
    }

    /// Spares the kernel a clone of each frame that the device sends.
    pub fn ignore_outgoing(&self) -> io::Result<()> {
        socket::set_option(self, SOL_PACKET, PACKET_IGNORE_OUTGOING, &1i32)
    }

    /// Joins the fanout group `group`, or creates one, and returns the group. Its members share the
    /// frames by flow hash.
    pub fn join_fanout(&self, group: Option<u32>, ignore_outgoing: bool) -> io::Result<u32> {
        let join = |word: u32| socket::set_option(self, SOL_PACKET, libc::PACKET_FANOUT, &word);
        if let Some(group) = group {
            join(group)?;
            return Ok(group);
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
        socket::set_filter(self, program)
    }

    /// Replaces the socket's filter with an eBPF program, atomically.
    pub fn set_program(&self, program: &OwnedFd) -> io::Result<()> {
        socket::set_option(self, SOL_SOCKET, libc::SO_ATTACH_BPF, &program.as_raw_fd())
    }

    /// The frames that the kernel dropped instead of delivering them to this socket.
    pub fn missed(&self) -> u64 {
        // Reading the kernel's count resets it.
        let statistics = socket::option::<[u32; 2]>(self, SOL_PACKET, libc::PACKET_STATISTICS);
        self.count_missed(statistics.map_or(0, |[_packets, drops]| drops.into()))
    }

    /// Adds to [`missed`](Self::missed), and returns the total.
    pub fn count_missed(&self, more: u64) -> u64 {
        self.missed.fetch_add(more, Ordering::Relaxed) + more
    }

    /// Reads the next frame that was too long for its slot, and returns its length.
    pub fn receive(&self, frame: &mut [u8]) -> io::Result<usize> {
        let mut header = VirtioHeader::new_zeroed();
        let mut parts = [io::IoSliceMut::new(header.as_mut_bytes()), io::IoSliceMut::new(frame)];
        // A link that went down leaves one error on the socket, ahead of the frame.
        let len = readv(self, &mut parts).or_else(|_| readv(self, &mut parts))?;
        Ok(len.saturating_sub(size_of::<VirtioHeader>()))
    }

    /// Sends up to [`BURST`] frames, and returns how many were sent. An error refers to the first
    /// frame.
    pub fn send<'frame>(
        &self,
        frames: impl Iterator<Item = Outgoing<'frame>>,
    ) -> io::Result<usize> {
        let part = |bytes: &[u8]| libc::iovec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        let mut headers = [MaybeUninit::<VirtioHeader>::uninit(); BURST];
        let mut vectors = [MaybeUninit::<[libc::iovec; 2]>::uninit(); BURST];
        let mut messages = [MaybeUninit::<libc::mmsghdr>::uninit(); BURST];
        let mut names = [MaybeUninit::<libc::sockaddr_ll>::uninit(); BURST];
        let places = headers.iter_mut().zip(&mut vectors).zip(&mut messages).zip(&mut names);
        let mut count = 0;
        for ((((header, vector), message), name), frame) in places.zip(frames) {
            let vector =
                vector.write([part(header.write(frame.virtio).as_bytes()), part(frame.bytes)]);
            // SAFETY: all zeros is a message without name, data or control.
            let message = message.write(unsafe { std::mem::zeroed() });
            message.msg_hdr.msg_iov = vector.as_mut_ptr();
            message.msg_hdr.msg_iovlen = 2;
            if let Some(device) = frame.disguise_on {
                let name = name.write(link_address(device, EXPERIMENTAL_PROTOCOL));
                message.msg_hdr.msg_name = std::ptr::from_mut(name).cast();
                message.msg_hdr.msg_namelen = size_of::<libc::sockaddr_ll>() as u32;
            }
            count += 1;
        }
        let fd = self.fd.as_raw_fd();
        let messages = messages.as_mut_ptr().cast();
        // SAFETY: `count` messages were written, and all that they point to outlives the call.
        check(unsafe { libc::sendmmsg(fd, messages, count, 0) }).map(|sent| sent as usize)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
