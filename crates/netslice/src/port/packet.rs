//! `packet:`, an AF_PACKET socket for each slice.
//!
//! Small frames are read from a mapped ring without a system call. A frame too long for a slot
//! keeps its place in the ring and is read whole from the socket, so order holds and the ring
//! stays small. Virtio-net headers carry the offload state both ways.

use super::classifier::{Classifier, Listener};
use super::intake::Scope;
use super::{Arrival, Backend, Device, Host, Intake, LARGE_BURST, Opened, PortSpec};
use super::{Queue, Seat, Source};
use crate::account::{PortCounts, reason};
use crate::error::{OrExplain, describe};
use crate::stage::{Offloads, Stock};
use crate::sys::packet::{Inbox, ReceiveRing, Slot, Socket, VirtioHeader};
use crate::sys::{errno, kernel_version};
use crate::{Error, Frame, Result, Time};
use netslice_wire::Offload;
use netslice_wire::header::Tcp;
use std::os::fd::AsFd;
use std::sync::Arc;

const DEFAULT_RING: usize = 2048;
/// Room for the super-frames of several TCP windows. The kernel takes only what is in use.
const SOCKET_BUFFER: i32 = 16 << 20;
const MACS: usize = 12;

// Virtio 1.2 §5.1.6.
const NEEDS_CHECKSUM: u8 = 1;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_UDP_L4: u8 = 5;
const GSO_ECN: u8 = 0x80;

pub struct Packet {
    spec: PortSpec,
    device: Device,
    intake: Intake,
}

impl Packet {
    pub fn new(spec: &PortSpec, device: &Device, intake: &Intake) -> Self {
        Packet { spec: spec.clone(), device: device.clone(), intake: intake.clone() }
    }
}

impl Backend for Packet {
    fn open(self: Box<Self>, seats: &mut [Seat<'_>], host: &Host) -> Result<Opened> {
        let Packet { spec, device, intake } = &*self;
        let mut classifier = Classifier::new(intake, &device.link, host);
        let (mut queues, mut sockets, mut group) = (Vec::new(), Vec::new(), None);
        for seat in &*seats {
            let _near = seat.plan.visit();
            let queue = match intake.receives() {
                true => PacketQueue::receiver(
                    spec,
                    device,
                    spec.ring.filter(|&slots| slots > 0).unwrap_or(DEFAULT_RING),
                )?,
                false => PacketQueue::sender(spec, device)?,
            };
            if intake.receives() && seats.len() > 1 {
                let joined = queue.socket.join_fanout(group, true);
                let joined = joined.or_explain(spec, "share the device between slices");
                let advice = format!(
                    "before Linux 6.13 it must be up: `ip link set {} up`",
                    device.link.name
                );
                group = Some(
                    joined
                        .map_err(|error| if device.link.up { error } else { error.fix(advice) })?,
                );
            }
            sockets.push(queue.socket());
            queues.push(vec![Box::new(queue) as Box<dyn Queue>]);
        }
        // Only now, so that no frame is seen twice or by a slice that does not keep its flow.
        for socket in sockets.into_iter().filter(|_| intake.receives()) {
            classifier.filter(socket, Listener::All).or_explain(spec, "attach a socket filter")?;
        }
        let mut notes = Vec::new();
        if intake.scope == Scope::Transit
            && let Err(error) = classifier.attach_tcx()
        {
            let cause = match errno(&error) {
                libc::EPERM | libc::EACCES => "it needs CAP_BPF and CAP_NET_ADMIN".into(),
                libc::EINVAL => "it needs Linux 6.6".into(),
                _ => describe(&error),
            };
            notes.push(format!("the host also sees the frames that we take (no TCX: {cause})"));
        }
        let (queue_count, classifier) = (queues.len(), Some(classifier));
        let mode = if uses_ring(spec, device) { "ring" } else { "socket" };
        Ok(Opened { backend: "packet", mode, notes, queue_count, queues, classifier })
    }
}

enum Reader {
    Ring(ReceiveRing),
    Inbox(Inbox),
}

/// Before Linux 6.2 a virtio-net header cannot describe a UDP super-frame, and the first one that
/// a local sender passes to a ring blocks it for good.
fn uses_ring(spec: &PortSpec, device: &Device) -> bool {
    spec.ring.map_or(!device.is_virtual() || kernel_version() >= (6, 2), |slots| slots > 0)
}

pub struct PacketQueue {
    socket: Arc<Socket>,
    reader: Option<(Reader, usize)>,
    counts: PortCounts,
    starved: bool,
}

impl PacketQueue {
    /// A queue that only sends.
    pub fn sender(spec: &PortSpec, device: &Device) -> Result<Self> {
        let queue = Self::unbound(spec)?;
        queue.socket.bind(device.link.index, false).or_explain(spec, "bind to the device")?;
        Ok(queue)
    }

    /// A queue that also receives, once its socket has been given a filter.
    pub fn receiver(spec: &PortSpec, device: &Device, slots: usize) -> Result<Self> {
        let mut queue = Self::unbound(spec)?;
        let socket = &queue.socket;
        socket.set_filter(&Listener::DEAF).or_explain(spec, "attach a socket filter")?;
        socket.ignore_outgoing().or_explain(spec, "ignore outgoing frames")?;
        let reader = match uses_ring(spec, device) {
            true => socket.ring(slots).map(Reader::Ring),
            false => Inbox::new(socket, Frame::MAX_LEN).map(Reader::Inbox),
        };
        queue.reader = Some((reader.or_explain(spec, "set up receiving")?, slots));
        socket.bind(device.link.index, true).or_explain(spec, "bind to the device")?;
        if spec.promiscuous {
            queue.hold_promiscuous(spec, device)?;
        }
        Ok(queue)
    }

    pub fn hold_promiscuous(&self, spec: &PortSpec, device: &Device) -> Result<()> {
        self.socket.hold_promiscuous(device.link.index).or_explain(spec, "go promiscuous")
    }

    fn unbound(spec: &PortSpec) -> Result<Self> {
        let socket = Socket::open().map_err(|error| match errno(&error) {
            libc::EPERM => needs_net_raw(spec),
            _ => Error::io(spec, "open an AF_PACKET socket", &error),
        })?;
        socket.set_buffers(SOCKET_BUFFER);
        let socket = Arc::new(socket);
        Ok(PacketQueue { socket, reader: None, counts: PortCounts::default(), starved: false })
    }

    pub fn socket(&self) -> Arc<Socket> {
        Arc::clone(&self.socket)
    }
}

pub fn needs_net_raw(spec: &PortSpec) -> Error {
    Error::new(spec, "a raw socket needs CAP_NET_RAW").fix(
        "run as root, or grant it with `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep`",
    )
}

/// Fills `frame` from a slot, or from the socket if the slot has only its start.
fn fill(frame: &mut Frame, slot: &Slot<'_>, socket: &Socket) -> bool {
    let at = if slot.tag.is_some() { 4 } else { 0 };
    if slot.queued {
        if socket.receive(&mut frame[at..]).ok() != Some(slot.len) {
            return false;
        }
    } else {
        frame[at..].copy_from_slice(slot.bytes);
    }
    let virtio = slot.virtio;
    let mut offload = match virtio.flags & NEEDS_CHECKSUM {
        0 => Offload::NONE,
        _ => Offload::unfinished(virtio.checksum_start, virtio.checksum_offset),
    };
    if let Some(tag) = slot.tag.filter(|_| slot.len >= MACS) {
        frame.copy_within(at..at + MACS, 0);
        frame[MACS..MACS + at].copy_from_slice(&tag);
        offload = offload.shifted(at as isize);
    }
    frame.set_offload(offload.with_segment_size(virtio.gso_size));
    true
}

fn virtio_header(frame: &Frame) -> VirtioHeader {
    let (offload, mut header) = (frame.offload(), VirtioHeader::default());
    if let Some((start, offset)) = offload.checksum() {
        header.flags = NEEDS_CHECKSUM;
        (header.checksum_start, header.checksum_offset) = (start as u16, offset as u16);
    }
    if let Some(size) = offload.segment_size()
        && let Ok(packet) = frame.packet()
    {
        (header.gso_size, header.header_len) = (size as u16, packet.payload_offset() as u16);
        let version = if packet.ipv6().is_some() { GSO_TCPV6 } else { GSO_TCPV4 };
        header.gso_type = match packet.tcp() {
            Some(tcp) if tcp.flags() & Tcp::CWR != 0 => version | GSO_ECN,
            Some(_) => version,
            None => GSO_UDP_L4,
        };
    }
    header
}

impl Queue for PacketQueue {
    fn receive(&mut self, limit: usize, arrival: Arrival, out: &mut Vec<Frame>, stock: &mut Stock) {
        let Some((reader, _)) = &mut self.reader else { return };
        let mut large = 0;
        self.starved = false;
        for _ in 0..limit {
            let slot = match reader {
                _ if large == LARGE_BURST => break,
                Reader::Ring(ring) => ring.peek(),
                Reader::Inbox(inbox) => {
                    let lost =
                        inbox.fetch(&self.socket).is_err_and(|error| errno(&error) == libc::EINVAL);
                    self.counts.missed += u64::from(lost);
                    inbox.peek(arrival.time.as_nanos())
                }
            };
            let Some(slot) = slot else { break };
            let len = slot.len + slot.tag.map_or(0, |tag| tag.len());
            if slot.bytes.len() < slot.len && !slot.queued {
                // The socket's buffer had no room for the rest.
                self.counts.missed += 1;
            } else if len > Frame::MAX_LEN {
                let _ = slot.queued.then(|| self.socket.receive(&mut []));
                self.counts.count_received(len);
                stock.dropped.add(reason::TOO_LONG, 1);
            } else {
                let Some(mut frame) = stock.pool.alloc(len) else {
                    self.starved = true;
                    break;
                };
                large += usize::from(frame.is_large());
                if fill(&mut frame, &slot, &self.socket) {
                    frame.set_origin(arrival.port, Time::from_nanos(slot.unix_nanos));
                    self.counts.count_received(len);
                    out.push(frame);
                } else {
                    self.counts.missed += 1;
                    stock.pool.free(frame);
                }
            }
            match reader {
                Reader::Ring(ring) => ring.release(),
                Reader::Inbox(inbox) => inbox.release(),
            }
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        while !frames.is_empty() {
            let messages = frames.iter().map(|frame| (virtio_header(frame), &frame[..]));
            let reason = match self.socket.send(messages).map_err(|error| errno(&error)) {
                Ok(0) | Err(libc::EAGAIN | libc::EINTR | libc::ENETDOWN | libc::ENXIO) => return,
                Ok(sent) => {
                    for frame in frames.drain(..sent) {
                        self.counts.count_sent(frame.len());
                        stock.pool.free(frame);
                    }
                    continue;
                }
                Err(libc::EMSGSIZE) => reason::TOO_LONG,
                // Before Linux 6.2, a packet socket cannot send a UDP super-frame.
                Err(libc::EINVAL) if frames[0].offload().segment_size().is_some() => {
                    let (whole, before) = (frames.remove(0), frames.len());
                    stock.adapt(whole, Offloads::Checksums, frames);
                    let segments = frames.len() - before;
                    frames.rotate_right(segments);
                    continue;
                }
                Err(_) => reason::TX_REFUSED,
            };
            stock.discard(frames.remove(0), reason);
        }
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn source(&self) -> Source<'_> {
        let wire = |&(_, capacity): &_| Source::Wire { readable: self.socket.as_fd(), capacity };
        self.reader.as_ref().map_or(Source::Silent, wire)
    }

    fn starved(&self) -> bool {
        self.starved
    }

    fn counts(&mut self) -> PortCounts {
        self.counts.missed += self.socket.take_drops();
        self.counts
    }
}
