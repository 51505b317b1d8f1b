//! AF_XDP sockets (`linux/if_xdp.h`).

use super::memory::{Mapping, Region};
use super::ring::{Consumer, Offsets, Producer, Ring};
use super::{check, socket};
use libc::SOL_XDP;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};
use zerocopy::FromBytes;

/// `XDP_PKT_CONTD` in [`Descriptor::options`]: the frame continues in the next descriptor.
pub const CONTINUES: u32 = 1;

/// `XDP_TX_METADATA` in [`Descriptor::options`]: a request for the NIC is in front of the frame.
pub const HAS_METADATA: u32 = 1 << 1;
/// The length of that request: `struct xsk_tx_metadata`, without the launch time.
pub const TX_METADATA_LEN: usize = 16;

const UMEM_TX_METADATA_LEN: u32 = 1 << 2;
const MAX_TX_SKB_BUDGET: i32 = 9;
const SO_INCOMING_NAPI_ID: i32 = 56;
const USE_SG: u16 = 1 << 4;
const SO_PREFER_BUSY_POLL: i32 = 69;
const SO_BUSY_POLL_BUDGET: i32 = 70;

/// `struct xdp_desc`.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub options: u32,
}

#[derive(Debug)]
pub struct Rings {
    pub fill: Producer<u64>,
    pub receive: Consumer<Descriptor>,
    pub transmit: Producer<Descriptor>,
    pub completion: Consumer<u64>,
}

/// The flags that a UMEM takes from its first socket, and imposes on all sockets that share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BindFlags {
    pub zero_copy: bool,
    pub multi_buffer: bool,
    /// Whether the driver may stop polling until we wake it.
    pub need_wakeup: bool,
    /// Whether every frame to be sent has [`TX_METADATA_LEN`] bytes in front of it. This needs
    /// Linux 6.11.
    pub tx_metadata: bool,
}

/// The metadata that asks for a checksum over the bytes from `start` on, to be put at `offset` from
/// there.
pub fn checksum_request(start: u16, offset: u16) -> [u8; TX_METADATA_LEN] {
    const XDP_TXMD_FLAGS_CHECKSUM: u64 = 1 << 1;
    let mut request = [0; TX_METADATA_LEN];
    request[..8].copy_from_slice(&XDP_TXMD_FLAGS_CHECKSUM.to_ne_bytes());
    request[8..10].copy_from_slice(&start.to_ne_bytes());
    request[10..12].copy_from_slice(&offset.to_ne_bytes());
    request
}

#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    pub fn open() -> io::Result<Self> {
        socket::open(libc::AF_XDP).map(Socket)
    }

    /// Makes these `bytes` of `region` this socket's UMEM. The kernel pins the pages, and touches
    /// only the chunks that it is given through the rings.
    pub fn register(
        &self,
        region: &Region,
        bytes: Range<usize>,
        chunk: usize,
        bind_flags: BindFlags,
    ) -> io::Result<()> {
        /// `struct xdp_umem_reg`. An older kernel ignores the fields that it lacks.
        #[repr(C)]
        struct Registration {
            address: u64,
            len: u64,
            chunk: u32,
            headroom: u32,
            flags: u32,
            tx_metadata_len: u32,
        }
        let mut umem = Registration {
            address: region.start().as_ptr() as u64 + bytes.start as u64,
            len: bytes.len() as u64,
            chunk: chunk as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        if bind_flags.tx_metadata {
            umem.flags = UMEM_TX_METADATA_LEN;
            umem.tx_metadata_len = TX_METADATA_LEN as u32;
        }
        socket::set_option(self, SOL_XDP, libc::XDP_UMEM_REG, &umem)
    }

    /// Creates and maps the four rings.
    pub fn rings(&self, pool: u32, receive: u32, transmit: u32) -> io::Result<Rings> {
        socket::set_option(self, SOL_XDP, libc::XDP_UMEM_FILL_RING, &pool)?;
        socket::set_option(self, SOL_XDP, libc::XDP_RX_RING, &receive)?;
        socket::set_option(self, SOL_XDP, libc::XDP_TX_RING, &transmit)?;
        socket::set_option(self, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, &transmit)?;
        let [rx, tx, fill, completion]: [Offsets; 4] =
            socket::option(self, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        Ok(Rings {
            receive: Consumer::new(self.map(0, rx, receive)?),
            transmit: Producer::new(self.map(0x8000_0000, tx, transmit)?),
            fill: Producer::new(self.map(0x1_0000_0000, fill, pool)?),
            completion: Consumer::new(self.map(0x1_8000_0000, completion, transmit)?),
        })
    }

    fn map<T: FromBytes + Copy>(&self, page: u64, at: Offsets, size: u32) -> io::Result<Ring<T>> {
        let len = at.entries as usize + size as usize * size_of::<T>();
        Ok(Ring::new(Mapping::of(self, page, len)?, at, size))
    }

    /// Binds to a queue, with this socket's own UMEM or else that of `owner`.
    pub fn bind(
        &self,
        device: u32,
        queue: u32,
        bind_flags: BindFlags,
        owner: Option<&Socket>,
    ) -> io::Result<()> {
        let mode = if bind_flags.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        let scatter_gather = if bind_flags.multi_buffer { USE_SG } else { 0 };
        let wakeup = if bind_flags.need_wakeup { libc::XDP_USE_NEED_WAKEUP } else { 0 };
        let own = mode | wakeup | scatter_gather;
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: if owner.is_some() { libc::XDP_SHARED_UMEM } else { own },
            sxdp_ifindex: device,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: owner.map_or(0, |owner| owner.0.as_raw_fd() as u32),
        };
        socket::bind(self, &address)
    }

    /// Turns on preferred busy polling, so that this socket's system calls run the driver's NAPI
    /// poll.
    pub fn prefer_busy_poll(&self, budget: u32) -> io::Result<()> {
        socket::set_option(self, libc::SOL_SOCKET, SO_PREFER_BUSY_POLL, &1i32)?;
        socket::set_option(self, libc::SOL_SOCKET, libc::SO_BUSY_POLL, &20i32)?;
        socket::set_option(self, libc::SOL_SOCKET, SO_BUSY_POLL_BUDGET, &budget)
    }

    /// Whether the socket knows the NAPI instance of its queue. From Linux 6.14 on it does so once
    /// it is bound, or never.
    pub fn has_napi_id(&self) -> bool {
        socket::option::<u32>(self, libc::SOL_SOCKET, SO_INCOMING_NAPI_ID).is_ok_and(|id| id != 0)
    }

    /// Lets one system call send this many frames in copy mode, in place of 32. It needs Linux 6.17.
    pub fn set_transmit_budget(&self, frames: u32) -> io::Result<()> {
        socket::set_option(self, SOL_XDP, MAX_TX_SKB_BUDGET, &frames)
    }

    /// Makes the kernel process the TX ring.
    pub fn kick_transmit(&self) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        // SAFETY: no memory is passed.
        check(unsafe { libc::sendto(fd, null(), 0, libc::MSG_DONTWAIT, null(), 0) }).map(drop)
    }

    /// Makes the kernel process the fill ring.
    pub fn kick_receive(&self) {
        // SAFETY: no memory is passed.
        unsafe { libc::recv(self.0.as_raw_fd(), null_mut(), 0, libc::MSG_DONTWAIT) };
    }

    /// Packets that the kernel had for this socket and could not deliver.
    pub fn missed(&self) -> u64 {
        // This is `struct xdp_statistics`. Its counter for an empty fill ring counts events, not
        // packets.
        let statistics = socket::option::<[u64; 6]>(self, SOL_XDP, libc::XDP_STATISTICS);
        statistics.map_or(0, |[dropped, invalid, _, ring_full, _, _]| dropped + invalid + ring_full)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
