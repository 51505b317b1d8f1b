//! UDP sockets with segmentation and receive offload (`UDP_SEGMENT` and `UDP_GRO` in `udp(7)`).
//!
//! One socket serves both families. Only a kernel without IPv6 gets an IPv4 socket.

use super::{check, socket};
use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use zerocopy::{FromBytes, IntoBytes};

/// The most messages that one call sends or receives.
pub const BURST: usize = 32;

const UDP_SEGMENT: i32 = 103;
const UDP_GRO: i32 = 104;
const IP_RECVFRAGSIZE: i32 = 25;
const IPV6_RECVFRAGSIZE: i32 = 77;
/// Never sets DF, and ignores the path MTU that ICMP reports.
const IP_PMTUDISC_OMIT: i32 = 5;
/// The length of `struct cmsghdr`, and the alignment of control messages, on a 64-bit machine.
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();
const CONTROL_ALIGNMENT: usize = size_of::<usize>();

/// All that goes with a datagram's payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub local: IpAddr,
    pub remote: SocketAddr,
    pub traffic_class: u8,
    /// The payload is several datagrams of this length, of which the last may be shorter. It is
    /// zero for one datagram.
    pub segment_size: u16,
}

/// What [`Socket::receive`] says of a message.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub envelope: Envelope,
    pub len: usize,
    /// The length of the longest IP fragment, or zero if the datagram came whole.
    pub fragment_len: u32,
}

/// The control messages of one message (`cmsg(3)`).
#[repr(C, align(8))]
struct Control {
    bytes: [u8; 160],
    len: usize,
}

impl Control {
    const EMPTY: Control = Control { bytes: [0; _], len: 0 };

    fn push(&mut self, level: i32, kind: i32, data: &[u8]) {
        let len = CONTROL_HEADER + data.len();
        let mut at = self.len;
        for part in [len.as_bytes(), level.as_bytes(), kind.as_bytes(), data] {
            self.bytes[at..][..part.len()].copy_from_slice(part);
            at += part.len();
        }
        self.len += len.next_multiple_of(CONTROL_ALIGNMENT);
    }

    /// The level, the type and the data of each control message in `bytes`.
    fn parse(mut bytes: &[u8]) -> impl Iterator<Item = (i32, i32, &[u8])> {
        std::iter::from_fn(move || {
            let (len, rest) = usize::read_from_prefix(bytes).ok()?;
            let ([level, kind], _) = <[i32; 2]>::read_from_prefix(rest).ok()?;
            let data = bytes.get(CONTROL_HEADER..len)?;
            bytes = bytes.get(len.next_multiple_of(CONTROL_ALIGNMENT)..).unwrap_or_default();
            Some((level, kind, data))
        })
    }
}

/// A `struct sockaddr_in` or `struct sockaddr_in6`.
#[repr(C, align(4))]
struct Name([u8; size_of::<libc::sockaddr_in6>()]);

impl Name {
    const EMPTY: Name = Name([0; _]);

    /// An IPv6 socket takes an IPv4 name too.
    fn of(address: SocketAddr) -> Self {
        let mut name = Name::EMPTY;
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        name.0[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        name.0[2..4].copy_from_slice(&address.port().to_be_bytes());
        match address.ip() {
            IpAddr::V4(ip) => name.0[4..8].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => name.0[8..24].copy_from_slice(&ip.octets()),
        }
        name
    }

    fn address(&self) -> Option<SocketAddr> {
        let &[low, high, port @ ..] = self.0.first_chunk::<4>()?;
        let ip = match i32::from(u16::from_ne_bytes([low, high])) {
            libc::AF_INET => IpAddr::from(*self.0[4..].first_chunk::<4>()?),
            _ => IpAddr::from(*self.0[8..].first_chunk::<16>()?).to_canonical(),
        };
        Some((ip, u16::from_be_bytes(port)).into())
    }
}

/// The memory that the header of one message points to.
struct Parts {
    name: Name,
    control: Control,
    vector: libc::iovec,
}

/// The arguments of `sendmmsg` and `recvmmsg`, which are kept so that no call has to clear them.
pub struct Messages {
    parts: Box<[Parts]>,
    headers: Box<[libc::mmsghdr]>,
}

// SAFETY: the pointers are set anew for each system call, and are never followed outside one.
unsafe impl Send for Messages {}

impl Messages {
    pub fn new() -> Self {
        let vector = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        let parts = |_| Parts { name: Name::EMPTY, control: Control::EMPTY, vector };
        // SAFETY: all zeros is a message without name, data or control.
        let header = unsafe { std::mem::zeroed() };
        Messages { parts: (0..BURST).map(parts).collect(), headers: vec![header; BURST].into() }
    }

    /// Points the first `count` headers to their parts, and returns the first.
    fn link(&mut self, count: usize) -> *mut libc::mmsghdr {
        for (header, parts) in self.headers.iter_mut().zip(&mut self.parts).take(count) {
            let header = &mut header.msg_hdr;
            header.msg_name = parts.name.0.as_mut_ptr().cast();
            header.msg_namelen = size_of::<Name>() as _;
            header.msg_iov = &mut parts.vector;
            header.msg_iovlen = 1;
            header.msg_control = parts.control.bytes.as_mut_ptr().cast();
            header.msg_controllen = parts.control.len as _;
        }
        self.headers.as_mut_ptr()
    }

    /// What the last [`Socket::receive`] has put in buffer `index`.
    pub fn received(&self, index: usize) -> Option<Received> {
        let header = self.headers.get(index)?;
        let Parts { name, control, .. } = self.parts.get(index)?;
        let remote = name.address()?;
        let mut local = None;
        let mut traffic_class = 0;
        let mut segment_size = 0;
        let mut fragment_len = 0;
        let control_len: usize = header.msg_hdr.msg_controllen as _;
        for (level, kind, data) in Control::parse(control.bytes.get(..control_len)?) {
            let number = || u32::read_from_bytes(data).ok();
            match (level, kind) {
                (IPPROTO_IP, libc::IP_PKTINFO) => {
                    local = Some(IpAddr::from(*data.last_chunk::<4>()?));
                }
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    local = Some(IpAddr::from(*data.first_chunk::<16>()?).to_canonical());
                }
                (IPPROTO_IP, libc::IP_TOS) => traffic_class = *data.first()?,
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => traffic_class = number()? as u8,
                (IPPROTO_IP, IP_RECVFRAGSIZE) | (IPPROTO_IPV6, IPV6_RECVFRAGSIZE) => {
                    fragment_len = number()?;
                }
                (SOL_UDP, UDP_GRO) => segment_size = number()? as u16,
                _ => {}
            }
        }
        let envelope = Envelope { local: local?, remote, traffic_class, segment_size };
        Some(Received { envelope, len: header.msg_len as usize, fragment_len })
    }
}

/// A non-blocking UDP socket on one device.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    has_ipv6: bool,
}

impl Socket {
    /// Opens a socket that is not bound to a port yet.
    pub fn open(device: u32) -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let open = |family| net::socket_with(family, SocketType::DGRAM, flags, None);
        let this = match open(AddressFamily::INET6) {
            Ok(fd) => Socket { fd, has_ipv6: true },
            Err(_) => Socket { fd: open(AddressFamily::INET)?, has_ipv6: false },
        };
        this.set(SOL_SOCKET, libc::SO_BINDTOIFINDEX, device as i32)?;
        this.set(IPPROTO_IP, libc::IP_MTU_DISCOVER, IP_PMTUDISC_OMIT)?;
        this.set(IPPROTO_IP, libc::IP_RECVTOS, 1)?;
        this.set(IPPROTO_IP, IP_RECVFRAGSIZE, 1)?;
        this.set(SOL_UDP, UDP_GRO, 1)?;
        if this.has_ipv6 {
            sockopt::set_ipv6_v6only(&this, false)?;
            for name in [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVTCLASS, IPV6_RECVFRAGSIZE] {
                this.set(IPPROTO_IPV6, name, 1)?;
            }
        } else {
            this.set(IPPROTO_IP, libc::IP_PKTINFO, 1)?;
        }
        Ok(this)
    }

    fn set(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        socket::set_option(self, level, name, &value)
    }

    /// Binds to `port` on every address.
    pub fn bind(&self, port: u16) -> io::Result<()> {
        let any: IpAddr = match self.has_ipv6 {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        Ok(net::bind(self, &SocketAddr::new(any, port))?)
    }

    /// Sizes both socket buffers.
    pub fn set_buffers(&self, bytes: i32) {
        socket::set_buffers(self, bytes);
    }

    /// Makes the kernel drop all that comes for this socket.
    pub fn refuse_input(&self) -> io::Result<()> {
        const RETURN: u16 = 0x06;
        let reject = super::packet::Instruction { code: RETURN, if_true: 0, if_false: 0, k: 0 };
        socket::set_filter(self, &[reject])
    }

    /// Sets the firewall mark of what the socket sends.
    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        socket::set_option(self, SOL_SOCKET, libc::SO_MARK, &mark)
    }

    /// Has the kernel fragment IPv6 to `mtu`, or with zero to the path MTU that it knows.
    pub fn set_ipv6_mtu(&self, mtu: u32) -> io::Result<()> {
        socket::set_option(self, IPPROTO_IPV6, libc::IPV6_MTU, &mtu)
    }

    /// How many messages the kernel has dropped for want of room, modulo 2³².
    pub fn missed(&self) -> u64 {
        let info = socket::option::<[u32; 9]>(self, SOL_SOCKET, libc::SO_MEMINFO);
        info.map_or(0, |[.., drops]| drops.into())
    }

    /// Receives a message into each of the first [`BURST`] `buffers`, for as long as there are any.
    /// Returns how many came. [`Messages::received`] then describes them.
    pub fn receive<'buffer>(
        &self,
        buffers: impl Iterator<Item = &'buffer mut [u8]>,
        messages: &mut Messages,
    ) -> io::Result<usize> {
        let mut count = 0;
        for (parts, buffer) in messages.parts.iter_mut().zip(buffers) {
            parts.vector.iov_base = buffer.as_mut_ptr().cast();
            parts.vector.iov_len = buffer.len();
            parts.control.len = parts.control.bytes.len();
            count += 1;
        }
        let headers = messages.link(count);
        let fd = self.fd.as_raw_fd();
        // SAFETY: `count` headers point to their parts and buffers, with the right lengths, and all
        // of those are borrowed for the whole call.
        let received = unsafe { libc::recvmmsg(fd, headers, count as _, 0, std::ptr::null_mut()) };
        check(received).map(|received| received as usize)
    }

    /// Sends up to [`BURST`] payloads, and returns how many. An error refers to the first.
    pub fn send<'payload>(
        &self,
        payloads: impl Iterator<Item = (Envelope, &'payload [u8])>,
        messages: &mut Messages,
    ) -> io::Result<usize> {
        let mut count = 0;
        for (parts, (envelope, payload)) in messages.parts.iter_mut().zip(payloads) {
            parts.name = Name::of(envelope.remote);
            parts.vector.iov_base = payload.as_ptr().cast_mut().cast();
            parts.vector.iov_len = payload.len();
            envelope.write(&mut parts.control);
            count += 1;
        }
        let headers = messages.link(count);
        // SAFETY: as in `receive`. The kernel only reads the payloads.
        let sent = unsafe { libc::sendmmsg(self.fd.as_raw_fd(), headers, count as _, 0) };
        check(sent).map(|sent| sent as usize)
    }
}

impl Envelope {
    fn write(&self, control: &mut Control) {
        let class = i32::from(self.traffic_class);
        control.len = 0;
        match self.local {
            IpAddr::V4(local) => {
                // `struct in_pktinfo` has a device, the source, and a field that is not used.
                let info = [[0; 4], local.octets(), [0; 4]];
                control.push(IPPROTO_IP, libc::IP_PKTINFO, info.as_flattened());
                control.push(IPPROTO_IP, libc::IP_TOS, class.as_bytes());
            }
            IpAddr::V6(local) => {
                // `struct in6_pktinfo` has the source and a device.
                let mut info = [0; size_of::<libc::in6_pktinfo>()];
                info[..16].copy_from_slice(&local.octets());
                control.push(IPPROTO_IPV6, libc::IPV6_PKTINFO, &info);
                control.push(IPPROTO_IPV6, libc::IPV6_TCLASS, class.as_bytes());
            }
        }
        if self.segment_size != 0 {
            control.push(SOL_UDP, UDP_SEGMENT, self.segment_size.as_bytes());
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
