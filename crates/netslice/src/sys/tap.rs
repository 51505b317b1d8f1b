//! Queues of TAP devices, with virtio-net headers.

use super::check;
use super::packet::VirtioHeader;
use rustix::fs::{Mode, OFlags};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use zerocopy::{Immutable, IntoBytes};

const TCP_OFFLOADS: u32 =
    libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
/// `TUN_F_USO4` and `TUN_F_USO6`, which exist since Linux 6.2.
const UDP_OFFLOADS: u32 = 0x20 | 0x40;

/// `TUN_F_UDP_TUNNEL_GSO` and `TUN_F_UDP_TUNNEL_GSO_CSUM`, which exist since Linux 6.17.
const TUNNEL_OFFLOADS: u32 = 0x80 | 0x100;

/// `struct virtio_net_hdr_v1_hash_tunnel`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct TunnelHeader {
    pub virtio: VirtioHeader,
    /// The number of buffers and the hash, which only a receiver gets.
    pub unused: [u16; 5],
    pub outer_transport: u16,
    pub inner_network: u16,
}

/// One queue of a TAP device. A device that [`open`](Self::open) created is removed with its last
/// queue.
#[derive(Debug)]
pub struct Tap(OwnedFd);

impl Tap {
    /// Opens a queue, creating the device if need be. Returns the name, with any `%d` filled in.
    pub fn open(name: &str, multi_queue: bool) -> io::Result<(Self, String)> {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let tap = Tap(rustix::fs::open("/dev/net/tun", flags, Mode::empty())?);
        let queues = if multi_queue { libc::IFF_MULTI_QUEUE } else { 0 };
        let mut request = super::interface_request(name);
        request.ifr_ifru.ifru_flags =
            (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | queues) as _;
        let fd = tap.0.as_raw_fd();
        let header_len = size_of::<VirtioHeader>() as i32;
        // SAFETY: each request gets the structure, pointer or number that it is defined with.
        unsafe {
            check(libc::ioctl(fd, libc::TUNSETIFF, &mut request))?;
            check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &header_len))?;
            let offload = |flags: u32| {
                check(libc::ioctl(fd, libc::TUNSETOFFLOAD, libc::c_ulong::from(flags)))
            };
            offload(TCP_OFFLOADS | UDP_OFFLOADS).or_else(|_| offload(TCP_OFFLOADS))?;
        }
        let name = request.ifr_name.iter().take_while(|&&c| c != 0).map(|c| c.to_ne_bytes()[0]);
        Ok((tap, String::from_utf8_lossy(&name.collect::<Vec<_>>()).into_owned()))
    }

    /// From now on, frames are written with [`write_tunnelled`](Self::write_tunnelled).
    pub fn use_tunnel_headers(&self) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        let header_len = size_of::<TunnelHeader>() as i32;
        let offloads = libc::c_ulong::from(TCP_OFFLOADS | UDP_OFFLOADS | TUNNEL_OFFLOADS);
        // SAFETY: each request gets the pointer or number that it is defined with.
        unsafe {
            check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &header_len))?;
            check(libc::ioctl(fd, libc::TUNSETOFFLOAD, offloads)).map(drop)
        }
    }

    pub fn write_tunnelled(&self, header: &TunnelHeader, frame: &[u8]) -> io::Result<()> {
        Ok(rustix::io::writev(self, &[header.as_bytes(), frame].map(IoSlice::new)).map(drop)?)
    }

    /// Stops the kernel from sending to this queue. It can still be written to.
    pub fn detach(&self) -> io::Result<()> {
        let mut request = super::interface_request("");
        request.ifr_ifru.ifru_flags = libc::IFF_DETACH_QUEUE as _;
        // SAFETY: the request is defined with this structure.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETQUEUE, &mut request) }).map(drop)
    }

    /// Reads a frame into `head`, and any overflow into `rest`. Returns its header and its length.
    pub fn read(&self, head: &mut [u8], rest: &mut [u8]) -> io::Result<(VirtioHeader, usize)> {
        let mut header = VirtioHeader::default();
        let len =
            rustix::io::readv(self, &mut [header.as_mut_bytes(), head, rest].map(IoSliceMut::new))?;
        Ok((header, len.saturating_sub(size_of::<VirtioHeader>())))
    }

    pub fn write(&self, header: VirtioHeader, frame: &[u8]) -> io::Result<()> {
        Ok(rustix::io::writev(self, &[header.as_bytes(), frame].map(IoSlice::new)).map(drop)?)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
