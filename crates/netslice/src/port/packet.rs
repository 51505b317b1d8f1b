//! `packet:`, an AF_PACKET socket for each slice.
//!
//! Small frames are read from a mapped ring without a system call. A frame too long for a slot
//! keeps its place in the ring and is read whole from the socket, so order holds and the ring
//! stays small. Virtio-net headers carry the offload state both ways.

use super::classifier::{Classifier, FROM_US, PortFlows, REJECT_ALL, Recheck, Site, Take};
use super::intake::Scope;
use super::tagged::{TaggedOrder, is_plain_veth};
use super::tunnel_tap::TunnelTap;
use super::{
    Arrival, Backend, Capabilities, Device, Driver, Host, Intake, LARGE_BURST, MissedCounter,
    Opened, PortSpec, Queue, QueueStats, RxSource, RxState, SliceResources, virtio,
};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::flow_offload::RingProgress;
use crate::frame::{CountedPool, Offloads};
use crate::sys::bpf::Hook;
use crate::sys::packet::{Outgoing, Reader, Slot, Socket};
use crate::sys::{errno, is_fully_preemptible, kernel_version};
use crate::{Error, ErrorKind, Frame, Result, Time};
use netslice_wire::Offload;
use netslice_wire::capture::{Direction, MAX_RECORD};
use netslice_wire::header::Ethernet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_RING: usize = 2048;
/// This gives 32 MiB of blocks, to ride out a slow disk.
pub const DEFAULT_BLOCK_RING: usize = 16_384;
/// Room for the super-frames of several TCP windows. The kernel takes only what is in use.
const SOCKET_BUFFER: i32 = 16 << 20;
/// This fills before a qdisc of 1,000 packets does, so that a sender waits and loses nothing.
const SENDER_BUFFER: i32 = 256 << 10;
/// The length of the two Ethernet addresses, after which a VLAN tag goes.
const MACS: usize = 12;

/// The driver of `packet:`.
#[derive(Clone)]
pub struct Packet {
    pub spec: PortSpec,
    pub device: Device,
    pub intake: Intake,
    /// Whether to use a ring of blocks (TPACKET_V3), which is deeper but delivers later.
    pub unhurried: bool,
    pub may_block_ring: bool,
    pub flows: Option<PortFlows>,
}

/// Whether a frame could block the device's RX ring for good. Before Linux 7.3, a super-frame that
/// a virtio-net header cannot describe does so: SCTP GSO, a guest's UFO, and before 6.2 any UDP
/// GSO.
pub fn may_block_ring(device: &Device) -> bool {
    let has_sctp = std::path::Path::new("/proc/thread-self/net/sctp").exists();
    blocks_ring(kernel_version(), device.link.kind.as_deref(), has_sctp) && device.is_virtual()
}

fn blocks_ring(kernel: (u32, u32), kind: Option<&str>, has_sctp: bool) -> bool {
    let has_guests = matches!(kind, Some("tun" | "macvtap" | "bridge"));
    kernel < (6, 2) || (kernel < (7, 3) && (has_sctp || has_guests))
}

impl Packet {
    fn mode(&self) -> &'static str {
        match self.spec.ring {
            Some(0) => "socket",
            _ if self.unhurried => "blocks",
            None if self.may_block_ring => "socket",
            _ => "ring",
        }
    }

    /// A queue that only sends.
    pub fn sender(&self) -> Result<PacketQueue> {
        self.bind(self.socket()?, None)
    }

    /// A queue that also receives, once it [listens](PacketQueue::listen).
    pub fn receiver(&self) -> Result<PacketQueue> {
        let spec = &self.spec;
        let socket = self.socket()?;
        socket.set_filter(&REJECT_ALL).or_explain(spec, "attach a socket filter")?;
        if !self.intake.outgoing {
            socket.ignore_outgoing().or_explain(spec, "ignore outgoing frames")?;
        }
        let reader = match self.mode() {
            "blocks" => Reader::blocks(&socket, spec.ring.unwrap_or(DEFAULT_BLOCK_RING)),
            "ring" => Reader::slots(&socket, spec.ring.unwrap_or(DEFAULT_RING)),
            _ => Reader::calls(&socket, self.longest_frame()),
        };
        let queue = self.bind(socket, Some(reader.or_explain(spec, "set up receiving")?))?;
        self.hold_promiscuous(&queue)?;
        Ok(queue)
    }

    /// Keeps the device promiscuous for as long as `queue` is open, unless `promisc=off` is given.
    pub fn hold_promiscuous(&self, queue: &PacketQueue) -> Result<()> {
        if !self.spec.promiscuous {
            return Ok(());
        }
        queue
            .socket
            .hold_promiscuous(self.device.link.index)
            .or_explain(&self.spec, "go promiscuous")
    }

    fn socket(&self) -> Result<Socket> {
        let socket = Socket::open().map_err(|error| open_error(&self.spec, &error))?;
        socket.set_buffers(if self.intake.receives() { SOCKET_BUFFER } else { SENDER_BUFFER });
        if self.intake.scope == Scope::Everything {
            socket.set_mark(FROM_US).or_explain(&self.spec, "mark our frames")?;
        }
        Ok(socket)
    }

    fn bind(&self, socket: Socket, reader: Option<Reader>) -> Result<PacketQueue> {
        socket
            .bind(self.device.link.index, reader.is_some())
            .or_explain(&self.spec, "bind to the device")?;
        let socket = Arc::new(socket);
        let counts = PortCounts::default();
        let snap = self.intake.snap();
        let forwards = self.intake.takes_frames();
        let tagged = TaggedOrder::without_program(&self.device);
        Ok(PacketQueue {
            socket,
            reader,
            recheck: None,
            progress: None,
            snap,
            forwards,
            tagged,
            tunnels: None,
            counts,
            starved: false,
        })
    }
}

impl Driver for Packet {
    fn longest_frame(&self) -> usize {
        if self.intake.scope == Scope::Copies { MAX_RECORD } else { Frame::MAX_LEN }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], host: &Host) -> Result<Opened> {
        let Packet { spec, device, intake, .. } = &*self;
        if intake.scope == Scope::Everything && intake.filter.is_some() {
            return Err(Error::new(
                spec,
                "beside host:, a filter here would let VLAN traffic go around the stage",
            )
            .fix(format!("use xdp:{}, or filter in the stage", device.link.name)));
        }
        let mut classifier =
            Classifier::new(intake, &device.link, host).with_flows(self.flows.clone());
        if is_fully_preemptible() {
            classifier
                .give_up_flows("a real-time kernel may pause between a socket filter and TCX");
        }
        let mut queues = Vec::new();
        let mut group = None;
        for slice in &*resources {
            let _near = slice.cpus.visit();
            let queue = if intake.receives() { self.receiver()? } else { self.sender()? };
            if intake.receives() && resources.len() > 1 {
                let joined = queue.socket.join_fanout(group, !intake.outgoing);
                match joined.or_explain(spec, "share the device between slices") {
                    Ok(id) => group = Some(id),
                    Err(error) if device.link.up => return Err(error),
                    Err(error) => {
                        let name = &device.link.name;
                        let fix =
                            format!("before Linux 6.13 it must be up: `ip link set {name} up`");
                        return Err(error.fix(fix));
                    }
                }
            }
            queues.push(queue);
        }
        // A tool that only watches a device attaches nothing to it.
        if intake.scope != Scope::Copies {
            let tagged = TaggedOrder::best(spec, device);
            queues.iter_mut().for_each(|queue| queue.tagged = tagged.clone());
        }
        let time_source = if self.mode() == "socket" { "batch" } else { "kernel" };
        let mut opened = Opened::new(Backend::Packet, self.mode(), time_source);
        // On any other device the two ways out could take different queues, and a full one would go unseen.
        if intake.sends_tunnels && intake.scope == Scope::Transit && is_plain_veth(device) {
            match TunnelTap::open(spec, device, host).map(Arc::new) {
                Ok(tap) => {
                    queues.iter_mut().for_each(|queue| queue.tunnels = Some(Arc::clone(&tap)))
                }
                Err(error) => opened
                    .notes
                    .push(format!("tunnels are segmented here: {}", error.explanation())),
            }
        }
        // The filters open only now that the fan-out group is complete. Otherwise a frame could be
        // seen twice, or by a slice that does not own its flow.
        if intake.receives() {
            for queue in &mut queues {
                let site = queue.follow_ring(&mut classifier);
                opened.missed_counters.push(queue.listen(spec, &mut classifier, site)?);
            }
        }
        if intake.takes_frames() {
            match classifier.attach_tcx(spec, Hook::TcxIngress, Take::Drop) {
                Err(error) if intake.scope == Scope::Everything => return Err(error),
                Err(error) => {
                    let cause = error.explanation();
                    opened
                        .notes
                        .push(format!("the host also sees the frames that we take: {cause}"));
                    classifier.give_up_flows(cause);
                }
                Ok(()) => {}
            }
        }
        // Before Linux 6.2, a virtio-net header cannot describe a UDP super-frame.
        if let Some(port) = intake.gro_port.filter(|_| kernel_version() >= (6, 2)) {
            match super::udp::ask_for_gro(device, port) {
                Ok(socket) => opened.gro_socket = Some(socket),
                Err(error) => opened.notes.push(format!(
                    "the kernel does not join the datagrams for UDP port {port}: {}",
                    crate::base::error::describe(&error)
                )),
            }
        }
        opened.classifiers.push(classifier);
        Ok(opened.with_one_queue_each(queues))
    }
}

/// One AF_PACKET socket. It has a `reader` only if it receives.
#[repr(align(128))]
pub struct PacketQueue {
    socket: Arc<Socket>,
    reader: Option<Reader>,
    recheck: Option<Recheck>,
    progress: Option<RingProgress>,
    snap: usize,
    /// Whether a frame may be sent on, and is not just a copy to look at.
    forwards: bool,
    tagged: TaggedOrder,
    tunnels: Option<Arc<TunnelTap>>,
    counts: PortCounts,
    starved: bool,
}

impl PacketQueue {
    /// Keeps the ring's progress for offloaded flows, if `classifier` has any. Returns the site of its filter.
    fn follow_ring(&mut self, classifier: &mut Classifier) -> Option<Site> {
        let table = Arc::clone(&classifier.flows()?.ok()?.table);
        let added = table.add_rings(1).map_err(|error| classifier.give_up_flows(error.to_string()));
        let ring = added.ok()?;
        self.progress = Some(RingProgress::new(&table, ring, self.reader.as_ref()?.capacity()));
        Some(Site::Socket { ring })
    }

    /// Starts to receive what `classifier` picks.
    pub fn listen(
        &mut self,
        spec: &PortSpec,
        classifier: &mut Classifier,
        site: Option<Site>,
    ) -> Result<MissedCounter> {
        self.recheck = classifier.filter(Arc::clone(&self.socket), site).map_err(|error| {
            Error::io(spec, "attach the socket filter", &error)
                .fix("if a filter is given, try a shorter one")
        })?;
        let socket = Arc::downgrade(&self.socket);
        Ok(Box::new(move || socket.upgrade().map_or(0, |socket| socket.missed())))
    }
}

pub fn open_error(spec: &PortSpec, error: &std::io::Error) -> Error {
    match errno(error) {
        libc::EPERM => needs_net_raw(spec),
        _ => Error::io(spec, "open an AF_PACKET socket", error),
    }
}

pub fn needs_net_raw(spec: &PortSpec) -> Error {
    Error::new(spec, "a raw socket needs CAP_NET_RAW").with_kind(ErrorKind::PermissionDenied).fix(
        "run as root, or grant it with `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep`",
    )
}

/// Fills `frame` from a slot, or from the socket if the slot has only its start, and puts the VLAN
/// tag back. Returns false if the socket did not have the frame.
#[inline]
fn fill(frame: &mut Frame, slot: &Slot<'_>, socket: &Socket) -> bool {
    let at = if slot.tag.is_some() { 4 } else { 0 };
    let len = frame.len() - at;
    if !slot.queued {
        frame[at..].copy_from_slice(&slot.bytes[..len]);
    } else if socket.receive(&mut frame[at..]).ok() != Some(len) {
        return false;
    }
    frame.set_offload(virtio::offload(slot.virtio).shifted(at as isize));
    if let Some(tag) = slot.tag
        && len >= MACS
    {
        frame.copy_within(at..at + MACS, 0);
        frame[MACS..MACS + at].copy_from_slice(&tag);
    }
    let direction = if slot.outgoing { Direction::Out } else { Direction::In };
    frame.set_captured(slot.len - len, Some(direction));
    true
}

/// Marks TCP that a NIC has joined without saying so (LRO), as hv_netvsc does, to be cut to the MTU.
#[inline]
fn recognise_lro(frame: &mut Frame, mtu: usize) {
    if frame.offload().is_none() {
        frame.set_offload(Offload::to_fit(frame, mtu));
    }
}

impl Queue for PacketQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let Some(reader) = &mut self.reader else { return };
        let mut large = 0;
        let end = out.len() + limit;
        // The frames that do not count as missed.
        let mut taken = 0;
        let mut is_empty = false;
        self.starved = false;
        // Skipped frames do not count towards `limit`, or a full ring could seem empty.
        for _ in 0..reader.capacity() {
            let Some(slot) = reader.peek(&self.socket) else {
                is_empty = true;
                break;
            };
            if large >= LARGE_BURST || out.len() >= end {
                break;
            }
            let wanted = slot.len.min(self.snap);
            let len = wanted + slot.tag.map_or(0, |tag| tag.len());
            if len > pool.buffers.longest() {
                if slot.queued {
                    let _ = self.socket.receive(&mut []);
                }
                self.counts.count_received(len);
                pool.counters.dropped.add(reason::TOO_LONG, 1);
                taken += 1;
            } else if slot.bytes.len() < wanted && !slot.queued {
                // The socket's buffer had no room for the rest.
                self.socket.count_missed(1);
            } else {
                let Some(mut frame) = pool.buffers.alloc(len) else {
                    self.starved = true;
                    break;
                };
                large += usize::from(frame.is_large());
                if !fill(&mut frame, &slot, &self.socket) {
                    self.socket.count_missed(1);
                    pool.buffers.free(frame);
                } else if let Some(recheck) = &mut self.recheck
                    && !recheck.wants(&frame, slot.tag.is_some())
                {
                    pool.buffers.free(frame);
                    taken += 1;
                } else {
                    frame.set_origin(
                        arrival.port,
                        slot.unix_nanos.map_or(arrival.time, Time::from_nanos),
                    );
                    if self.forwards && len > Ethernet::LEN + arrival.mtu {
                        recognise_lro(&mut frame, arrival.mtu);
                    }
                    self.counts.count_received(len);
                    out.push(frame);
                    taken += 1;
                }
            }
            reader.release();
        }
        if let Some(progress) = &mut self.progress {
            progress.advance(taken, is_empty, arrival.time, || self.socket.missed());
        }
    }

    fn progress(&mut self) -> Option<&mut RingProgress> {
        self.progress.as_mut()
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        virtio::send(frames, pool, &mut self.counts, |frames| {
            let tunnelled =
                |frame: &Frame| Some((self.tunnels.as_ref()?, TunnelTap::header(frame)?));
            if let Some((tap, header)) = tunnelled(&frames[0]) {
                return tap.write(&header, &frames[0]).map(|()| 1);
            }
            let disguise = |frame: &Frame| self.tagged.disguise(frame);
            let can_leave = |frame: &&Frame| {
                frame.offload().is_none()
                    || (disguise(frame).is_none() && tunnelled(frame).is_none())
            };
            if !can_leave(&&frames[0]) {
                return Err(std::io::Error::from_raw_os_error(virtio::OFFLOAD_REFUSED));
            }
            self.socket.send(frames.iter().take_while(can_leave).map(|frame| Outgoing {
                virtio: virtio::header(frame),
                bytes: frame,
                disguise_on: disguise(frame),
            }))
        });
        0
    }

    fn capabilities(&self) -> Capabilities {
        let rx_delay = self.reader.as_ref().map_or(Duration::ZERO, Reader::delay);
        let sends_tunnels = self.tunnels.is_some();
        Capabilities { rx_delay, sends_tunnels, ..Capabilities::new(Offloads::SuperFrames) }
    }

    fn rx_state(&self) -> RxState<'_> {
        let source = match &self.reader {
            Some(reader) => {
                RxSource::Wire { readable: self.socket.as_fd(), capacity: reader.capacity() }
            }
            None => RxSource::TxOnly,
        };
        RxState { source, starved: self.starved }
    }

    fn stats(&mut self) -> QueueStats {
        PortCounts { missed: self.socket.missed(), ..self.counts }.into()
    }
}

#[cfg(test)]
mod tests {
    use super::blocks_ring;

    #[test]
    fn a_ring_is_avoided_only_where_a_super_frame_could_block_it() {
        assert!(blocks_ring((6, 1), Some("veth"), false));
        assert!(!blocks_ring((6, 12), Some("veth"), false));
        assert!(
            blocks_ring((6, 12), Some("veth"), true) && blocks_ring((6, 12), Some("tun"), false)
        );
        assert!(!blocks_ring((7, 3), Some("tun"), true));
    }
}
