//! `udp:`, a UDP socket for each slice on a device of any kind, or on `any` device.
//!
//! The kernel does the routing, the neighbours and the fragments. Stages still see Ethernet frames:
//! a received datagram is given headers, and those of a sent one say where it goes. A UDP
//! super-frame crosses the socket whole, with `UDP_SEGMENT` and `UDP_GRO`.

use super::{
    Arrival, Backend, Capabilities, Device, Driver, Host, LARGE_BURST, Opened, PortSpec, Queue,
    QueueStats, RxSource, RxState, SliceResources, virtio,
};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads, SMALL_FRAME};
use crate::sys::errno;
use crate::sys::udp::{Envelope, Messages, Received, Socket};
use crate::{Error, ErrorKind, Frame, Result};
use netslice_wire::header::{Ethernet, Ipv4, Ipv6, Udp};
use netslice_wire::{Offload, checksum, ether_type, protocol};
use rustix::event::epoll;
use rustix::net::sockopt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

/// Room for the super-frames of several TCP windows. The kernel takes only what is in use.
const SOCKET_BUFFER: i32 = 16 << 20;
/// About how many short datagrams fit in that buffer.
const CAPACITY: usize = 1 << 15;
/// The room for headers in front of a received payload.
const LONGEST_HEADERS: usize = Ethernet::LEN + Ipv6::LEN + Udp::LEN;
/// The destination and the source of a received frame.
const MACS: [u8; 12] = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1];
const HOP_LIMIT: u8 = 64;

/// The options of a `udp:` port.
#[derive(Clone, Copy, Debug, Default)]
pub struct UdpSpec {
    /// The port number to receive on.
    pub port: Option<u16>,
    /// How many of the following port numbers frames may be sent from too.
    pub more_ports: u16,
    /// Another port number to receive on and to send from, for little traffic.
    pub second_port: Option<u16>,
    /// The firewall mark of what is sent.
    pub mark: Option<u32>,
}

/// The driver of `udp:`.
pub struct UdpPort {
    pub spec: PortSpec,
    /// The index of the device, or zero for all of them.
    pub device: u32,
    pub receives: bool,
}

impl UdpPort {
    /// `is_joining` says that another of our sockets has this port number already.
    fn socket(&self, port: u16, is_joining: bool) -> Result<Socket> {
        let spec = &self.spec;
        let socket = Socket::open(self.device).or_explain(spec, "open a UDP socket")?;
        socket.set_buffers(SOCKET_BUFFER);
        if let Some(mark) = spec.udp.mark {
            socket.set_mark(mark).or_explain(spec, "mark our datagrams")?;
        }
        let share = || sockopt::set_socket_reuseport(&socket, true).map_err(io::Error::from);
        if is_joining {
            share().or_explain(spec, "share the port between slices")?;
        }
        socket.bind(port).map_err(|error| match errno(&error) {
            libc::EADDRINUSE => Error::new(spec, format!("UDP port {port} is in use"))
                .with_kind(ErrorKind::Busy)
                .fix("stop the program that `ss -ulpn` shows there, or choose another port"),
            libc::EACCES => Error::new(spec, format!("UDP port {port} is privileged"))
                .fix("give netslice CAP_NET_BIND_SERVICE"),
            _ => Error::io(spec, format!("bind to UDP port {port}"), &error),
        })?;
        // The first socket shares its port only once it has it, so that it joins no other program.
        share().or_explain(spec, "share the port between slices")?;
        Ok(socket)
    }
}

impl Driver for UdpPort {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = &self.spec;
        if spec.udp.port.is_none() && self.device != 0 && self.receives {
            return Err(Error::new(spec, "it has no port number").fix("add `,port=NUMBER`"));
        }
        // Without a number the kernel picks one for each slice, and nothing is received.
        let port = spec.udp.port.unwrap_or(0);
        let receives = self.receives && port != 0;
        let mut senders = Vec::new();
        for other in (port..=port.saturating_add(spec.udp.more_ports)).skip(1) {
            let socket = self.socket(other, false)?;
            socket.refuse_input().or_explain(spec, "attach a socket filter")?;
            senders.push(socket);
        }
        let senders: Arc<[Socket]> = senders.into();

        let second = spec.udp.second_port.map(|port| self.socket(port, false).map(|it| (port, it)));
        let second = Arc::new(second.transpose()?);

        let fragmenting = Arc::default();
        let mut opened = Opened::new(Backend::Udp, "socket", "batch");
        let mut queues = Vec::new();
        for slice in 0..resources.len() {
            let socket = Arc::new(self.socket(port, slice > 0)?);
            if receives {
                let socket = Arc::downgrade(&socket);
                let missed = move || socket.upgrade().map_or(0, |socket| socket.missed());
                opened.missed_counters.push(Box::new(missed));
            } else {
                socket.refuse_input().or_explain(spec, "attach a socket filter")?;
            }
            let mut readiness = None;
            if slice == 0
                && let Some((_, second)) = &*second
            {
                readiness =
                    Some(any_readable([&socket, second]).or_explain(spec, "watch its sockets")?);
            }
            queues.push(UdpQueue {
                readiness,
                sockets: Sockets {
                    port,
                    own: socket,
                    senders: Arc::clone(&senders),
                    second: Arc::clone(&second),
                    fragmenting: Arc::clone(&fragmenting),
                },
                messages: Messages::new(),
                buffers: Vec::with_capacity(LARGE_BURST),
                receives,
                lacks_gso: false,
                counts: PortCounts::default(),
                starved: false,
            });
        }
        Ok(opened.with_one_queue_each(queues))
    }
}

/// A descriptor that is readable while any of `sockets` is.
fn any_readable(sockets: [&Socket; 2]) -> io::Result<OwnedFd> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for socket in sockets {
        epoll::add(&set, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(set)
}

/// A socket that receives nothing. The kernel joins the datagrams for a port (GRO) only if that
/// has a socket which asks for it, and an AF_PACKET socket then gets them joined too.
pub fn ask_for_gro(device: &Device, port: u16) -> io::Result<Socket> {
    let socket = Socket::open(device.link.index)?;
    socket.refuse_input()?;
    // Another program may then still bind the port, for the other devices.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    socket.bind(port)?;
    Ok(socket)
}

/// The sockets that one slice sends with.
struct Sockets {
    port: u16,
    /// The slice's own socket for `port`.
    own: Arc<Socket>,
    /// One socket for each of the following port numbers, shared by all slices.
    senders: Arc<[Socket]>,
    /// The second port number and its socket, which only the first slice reads.
    second: Arc<Option<(u16, Socket)>>,
    /// Held while a socket has a lowered MTU, for a datagram that has to be fragmented.
    fragmenting: Arc<Mutex<()>>,
}

impl Sockets {
    fn with_port(&self, port: u16) -> Option<&Socket> {
        if let Some((second_port, socket)) = &*self.second
            && port == *second_port
        {
            return Some(socket);
        }
        // A frame without a source port leaves that to the socket.
        if port == 0 {
            return Some(&self.own);
        }
        match port.checked_sub(self.port)? {
            0 => Some(&self.own),
            offset => self.senders.get(usize::from(offset) - 1),
        }
    }
}

/// A frame as a socket takes it.
struct Datagram<'frame> {
    source_port: u16,
    /// The MTU to fragment IPv6 to, or zero.
    mtu: u32,
    envelope: Envelope,
    payload: &'frame [u8],
}

impl<'frame> Datagram<'frame> {
    /// Returns `None` for anything but a whole UDP datagram.
    #[inline]
    fn of(frame: &'frame Frame) -> Option<Self> {
        let packet = frame.packet().ok().filter(|packet| !packet.is_fragment())?;
        let udp = packet.udp()?;
        let envelope = Envelope {
            local: packet.source(),
            remote: SocketAddr::new(packet.destination(), udp.destination_port()),
            traffic_class: packet.traffic_class(),
            segment_size: frame.offload().segment_size().unwrap_or(0) as u16,
        };
        let payload = frame.get(packet.payload_offset()..)?.get(..packet.payload().len())?;
        let mtu = if packet.ipv6().is_some() { frame.mark() } else { 0 };
        Some(Datagram { source_port: udp.source_port(), mtu, envelope, payload })
    }
}

/// Puts headers in front of a payload, for which `frame` has [`LONGEST_HEADERS`] bytes of room.
fn add_headers(frame: &mut Frame, port: u16, envelope: Envelope) -> Option<()> {
    let Envelope { local, remote, traffic_class, segment_size } = envelope;
    let payload_len = frame.len() - LONGEST_HEADERS;
    let udp_len = u16::try_from(Udp::LEN + payload_len).ok()?;
    let (kind, pseudo_header) = match (remote.ip(), local) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            frame.trim_front(Ipv6::LEN - Ipv4::LEN);
            let ip = Ipv4::view_mut(&mut frame[Ethernet::LEN..])?;
            *ip = Ipv4::default();
            ip.set_version_and_len(0x45).set_traffic_class(traffic_class);
            ip.set_total_len(udp_len.checked_add(Ipv4::LEN as u16)?);
            ip.set_ttl(HOP_LIMIT).set_protocol(protocol::UDP).set_source(from).set_destination(to);
            ip.set_checksum(!checksum::sum(ip.bytes()));
            let sum = checksum::pseudo_header(
                &from.octets(),
                &to.octets(),
                protocol::UDP,
                udp_len.into(),
            );
            (ether_type::IPV4, sum)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let ip = Ipv6::view_mut(&mut frame[Ethernet::LEN..])?;
            ip.set_version_class_label(6 << 28 | u32::from(traffic_class) << 20);
            ip.set_payload_len(udp_len).set_next_header(protocol::UDP).set_hop_limit(HOP_LIMIT);
            ip.set_source(from).set_destination(to);
            let sum = checksum::pseudo_header(
                &from.octets(),
                &to.octets(),
                protocol::UDP,
                udp_len.into(),
            );
            (ether_type::IPV6, sum)
        }
        _ => return None,
    };
    frame[..MACS.len()].copy_from_slice(&MACS);
    frame[MACS.len()..Ethernet::LEN].copy_from_slice(&kind.to_be_bytes());

    let transport = frame.len() - usize::from(udp_len);
    let udp = Udp::view_mut(&mut frame[transport..])?;
    udp.set_source_port(remote.port()).set_destination_port(port);
    udp.set_total_len(udp_len).set_checksum(pseudo_header);
    let offload = Offload::unfinished(transport as u16, Udp::CHECKSUM_AT as u16);
    let is_joined = usize::from(segment_size) < payload_len;
    frame.set_offload(offload.with_segment_size(if is_joined { segment_size } else { 0 }));
    Some(())
}

#[repr(align(128))]
struct UdpQueue {
    sockets: Sockets,
    /// If this queue reads the second port too, what to wait on for both.
    readiness: Option<OwnedFd>,
    messages: Messages,
    /// The large buffers of one system call. It is empty between calls.
    buffers: Vec<Frame>,
    receives: bool,
    /// Before Linux 6.11, `UDP_SEGMENT` fails on a device without checksum offload.
    lacks_gso: bool,
    counts: PortCounts,
    starved: bool,
}

impl UdpQueue {
    /// Makes a frame of a buffer that the socket has filled. A short datagram moves to a small one.
    fn deliver(
        &mut self,
        mut frame: Frame,
        port: u16,
        Received { envelope, len, fragment_len }: Received,
        arrival: Arrival,
        pool: &mut CountedPool,
    ) -> Option<Frame> {
        frame.truncate(LONGEST_HEADERS + len);
        if frame.len() <= SMALL_FRAME
            && let Some(mut small) = pool.buffers.alloc(frame.len())
        {
            small.copy_from_slice(&frame);
            pool.buffers.free(std::mem::replace(&mut frame, small));
        }
        let has_headers = add_headers(&mut frame, port, envelope).is_some();
        self.counts.count_received(frame.len());
        if !has_headers {
            pool.discard(frame, reason::TOO_LONG);
            return None;
        }
        frame.set_origin(arrival.port, arrival.time);
        frame.set_mark(fragment_len);
        Some(frame)
    }

    fn receive_on(
        &mut self,
        port: u16,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let mut buffers = std::mem::take(&mut self.buffers);
        let end = out.len() + limit;
        let mut large = 0;
        let mut may_have_more = self.receives;
        while may_have_more && large < LARGE_BURST && out.len() < end {
            let wanted = (LARGE_BURST - large).min(end - out.len());
            buffers.extend((0..wanted).map_while(|_| pool.buffers.alloc(Frame::MAX_LEN)));
            self.starved = buffers.is_empty();
            let payloads = buffers.iter_mut().map(|frame| &mut frame[LONGEST_HEADERS..]);
            let socket = self.sockets.with_port(port);
            let count =
                socket.and_then(|it| it.receive(payloads, &mut self.messages).ok()).unwrap_or(0);
            may_have_more = count == wanted;
            // The unused buffers are freed last first, so that the next call gets them in order.
            buffers.drain(count..).rev().for_each(|unused| pool.buffers.free(unused));
            for (index, frame) in buffers.drain(..).enumerate() {
                let Some(received) = self.messages.received(index) else {
                    pool.buffers.free(frame);
                    continue;
                };
                if let Some(frame) = self.deliver(frame, port, received, arrival, pool) {
                    large += usize::from(frame.is_large());
                    out.push(frame);
                }
            }
        }
        self.buffers = buffers;
    }
}

impl Queue for UdpQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let end = out.len() + limit;
        // The second port comes first and gets at most half, so that neither can starve the other.
        if self.readiness.is_some()
            && let Some((port, _)) = *self.sockets.second
        {
            self.receive_on(port, limit.div_ceil(2), arrival, out, pool);
        }
        self.receive_on(self.sockets.port, end - out.len(), arrival, out, pool);
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        let UdpQueue { sockets, messages, lacks_gso, counts, .. } = self;
        let failure = |code| Err(io::Error::from_raw_os_error(code));
        virtio::send(frames, pool, counts, |frames| {
            let Some(first) = Datagram::of(&frames[0]) else { return failure(libc::EPROTOTYPE) };
            let Some(socket) = sockets.with_port(first.source_port) else {
                return failure(libc::EADDRNOTAVAIL);
            };
            let is_super_frame = first.envelope.segment_size != 0;
            if is_super_frame && *lacks_gso {
                return failure(virtio::OFFLOAD_REFUSED);
            }
            let is_like_first =
                |it: &Datagram<'_>| it.source_port == first.source_port && it.mtu == first.mtu;
            let datagrams = frames.iter().map_while(Datagram::of).take_while(is_like_first);
            let _turn = (first.mtu != 0).then(|| sockets.fragmenting.lock());
            if first.mtu != 0 {
                let _ = socket.set_ipv6_mtu(first.mtu);
            }
            let sent = socket.send(datagrams.map(|it| (it.envelope, it.payload)), messages);
            if first.mtu != 0 {
                let _ = socket.set_ipv6_mtu(0);
            }
            match sent.as_ref().map_err(errno) {
                Err(code @ (libc::EIO | libc::EMSGSIZE)) if is_super_frame => {
                    *lacks_gso |= code == libc::EIO;
                    failure(virtio::OFFLOAD_REFUSED)
                }
                _ => sent,
            }
        });
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn rx_state(&self) -> RxState<'_> {
        let readable = self.readiness.as_ref().map_or(self.sockets.own.as_fd(), AsFd::as_fd);
        let source = match self.receives {
            true => RxSource::Wire { readable, capacity: CAPACITY },
            false => RxSource::TxOnly,
        };
        RxState { source, starved: self.starved }
    }

    fn stats(&mut self) -> QueueStats {
        let missed = if self.receives { self.sockets.own.missed() } else { 0 };
        PortCounts { missed, ..self.counts }.into()
    }
}
