//! Every packet that does not go straight to a resolved gateway: on-link destinations, multipath
//! routes, unresolved neighbours, fragmentation and ICMP errors.

use super::admit::{IpFields, count_hop};
use super::neighbour_queue::{Egress, MAX_FRAMES, MIN_POLL_INTERVAL, NeighbourQueue};
use crate::common::routing::control::ProbeSender;
use crate::common::routing::table::{
    Fib, Interface, NeighbourKey, Snapshot, Target, Way, is_link_local,
};
use hashbrown::DefaultHashBuilder;
use netslice::wire::Offload;
use netslice::wire::header::Ethernet;
use netslice::wire::icmp::{Complaint, Problem};
use netslice::{Batch, Context, Frame, Time};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::Duration;

/// ICMP errors are limited as Linux does by default: 1,000 a second, in bursts of 50.
const ERROR_INTERVAL: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;
/// The kernel is asked to confirm a stale neighbour at most this often.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(100);
const CONFIRM_SLOTS: usize = 64;
/// A port number that no port has.
pub const NO_PORT: usize = usize::MAX;

/// Why a packet is dropped, and the ICMP error for its sender.
#[derive(Clone, Copy)]
struct Rejection {
    reason: &'static str,
    problem: Option<Problem>,
}

impl Rejection {
    const NO_NEIGHBOUR: Rejection = Rejection::with_error("no_neighbour", Problem::NoNeighbour);

    const fn silent(reason: &'static str) -> Self {
        Rejection { reason, problem: None }
    }

    const fn with_error(reason: &'static str, problem: Problem) -> Self {
        Rejection { reason, problem: Some(problem) }
    }
}

pub struct SlowPath {
    /// For the routes of ICMP errors.
    fib: Fib,
    waiting: NeighbourQueue,
    /// The version of the snapshot that the waiting frames were last tried with.
    tried_version: u64,
    probes: Option<ProbeSender>,
    /// When a stale neighbour with this hash was last probed.
    last_confirmed: [Time; CONFIRM_SLOTS],
    pub errors: Batch,
    /// When the next ICMP error is due at the steady rate. "Too big" has its own limit, at index 1,
    /// so that other errors cannot starve path MTU discovery.
    next_error: [Time; 2],
    /// The IP ID of the last ICMP error.
    error_id: u16,
    /// A port that IPv4 must not leave by, or [`NO_PORT`].
    pub no_ipv4_port: usize,
    /// The output for packets that are addressed to the host, and their MAC addresses.
    pub to_host: Option<(usize, [u8; 12])>,
    /// Randomly keyed, so that two routers in a row do not split flows alike (hash polarisation).
    hasher: DefaultHashBuilder,
    // These three are scratch space, and empty between calls.
    released: Vec<(Egress, Frame)>,
    segments: Batch,
    fragments: Batch,
}

/// The next hops that a packet may take.
#[inline]
fn usable_hops(
    snapshot: &Snapshot,
    number: u32,
    ip: IpFields,
    forwarded: bool,
) -> Result<&[Way], Rejection> {
    let hops = match snapshot.target(number) {
        Some(Target::Via(hops)) if !hops.is_empty() => hops,
        Some(Target::Via(_)) | None => {
            return Err(Rejection::with_error("no_route", Problem::NoRoute));
        }
        Some(Target::Unreachable) => {
            return Err(Rejection::with_error("unreachable", Problem::Unreachable));
        }
        Some(Target::Prohibit) => {
            return Err(Rejection::with_error("prohibited", Problem::Prohibited));
        }
        Some(Target::Blackhole) => return Err(Rejection::silent("blackhole")),
        Some(Target::Host) => return Err(Rejection::silent("for_host")),
        Some(Target::Elsewhere) => return Err(Rejection::silent("other_device")),
    };
    if forwarded && ip.ttl <= 1 {
        return Err(Rejection::with_error("ttl_expired", Problem::Expired));
    }
    if forwarded && is_link_local(ip.source) {
        return Err(Rejection::with_error("martian", Problem::BeyondScope));
    }
    Ok(hops)
}

impl SlowPath {
    pub fn new(fib: Fib, probes: Option<ProbeSender>, hasher: DefaultHashBuilder) -> Self {
        SlowPath {
            fib,
            waiting: NeighbourQueue::new(),
            tried_version: 0,
            probes,
            last_confirmed: [Time::default(); CONFIRM_SLOTS],
            errors: Batch::with_capacity(1024),
            next_error: [Time::default(); 2],
            error_id: 0,
            no_ipv4_port: NO_PORT,
            to_host: None,
            hasher,
            released: Vec::with_capacity(MAX_FRAMES),
            segments: Batch::with_capacity(1024),
            fragments: Batch::with_capacity(4096),
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Retries the waiting frames if the snapshot is new, so that later frames do not overtake them.
    #[inline]
    pub fn catch_up(&mut self, snapshot: &Snapshot, cx: &mut Context) {
        if !self.waiting.is_empty() && self.tried_version != snapshot.version {
            self.release(cx.now(), snapshot, cx);
        }
    }

    /// Sends the waiting frames whose neighbour is resolved, and drops those that have timed out.
    pub fn release(&mut self, now: Time, snapshot: &Snapshot, cx: &mut Context) {
        let mut released = std::mem::take(&mut self.released);
        self.tried_version = snapshot.version;
        let is_resolved = |neighbour: &NeighbourKey| snapshot.neighbours.contains_key(neighbour);
        if let Some(next_poll) = self.waiting.release(now, is_resolved, &mut released) {
            cx.wake_at(next_poll);
        }
        for (egress, frame) in released.drain(..) {
            let (port, _) = egress.neighbour;
            match snapshot.neighbours.get(&egress.neighbour) {
                Some(found) => {
                    self.transmit(snapshot.interfaces[port].header_to(found.mac), frame, egress, cx)
                }
                None => self.reject(frame, Rejection::NO_NEIGHBOUR, egress.forwarded, snapshot, cx),
            }
        }
        self.released = released;
    }

    /// Routes a frame whose lookup gave the target `number`.
    #[inline(never)]
    pub fn route(
        &mut self,
        mut frame: Frame,
        number: u32,
        forwarded: bool,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(ip) = IpFields::of(&frame) else { return cx.discard(frame, "not_ip") };
        if let Some((output, header)) = self.to_host
            && matches!(snapshot.target(number), Some(Target::Host))
        {
            frame[..12].copy_from_slice(&header);
            return cx.send(output, frame);
        }
        let hop = match usable_hops(snapshot, number, ip, forwarded) {
            Ok(&[only]) => only,
            Ok(hops) => {
                let chosen = self.choose_by_flow(hops, &frame, ip);
                self.avoid_unresolved(hops, chosen, ip, snapshot, cx.now())
            }
            Err(rejection) => return self.reject(frame, rejection, forwarded, snapshot, cx),
        };
        self.output(frame, ip, hop, forwarded, snapshot, cx);
    }

    /// Weighted ECMP by hash-threshold, so that losing a next hop moves few other flows (RFC 2992).
    /// Returns an index into `hops`.
    #[inline]
    fn choose_by_flow(&self, hops: &[Way], frame: &Frame, ip: IpFields) -> usize {
        let flow = frame.packet().ok().map(|packet| packet.flow());
        let hash = self.hasher.hash_one((ip.source, ip.destination, flow)) >> 32;
        let total_weight: u64 = hops.iter().map(|hop| u64::from(hop.weight)).sum();
        let mut point = (hash * total_weight) >> 32;
        for (index, hop) in hops.iter().enumerate() {
            if point < u64::from(hop.weight) {
                return index;
            }
            point -= u64::from(hop.weight);
        }
        0
    }

    /// The `chosen` next hop, or else the next one that is not known to be unresolved. One that is
    /// passed over is probed, so that it gets its flows back once it answers.
    #[inline]
    fn avoid_unresolved(
        &mut self,
        hops: &[Way],
        chosen: usize,
        ip: IpFields,
        snapshot: &Snapshot,
        now: Time,
    ) -> Way {
        if snapshot.unresolved.is_empty() || !ip.destination.is_ipv4() {
            return hops[chosen];
        }
        for hop in hops[chosen..].iter().chain(&hops[..chosen]) {
            let neighbour = hop.gateway.map(|gateway| (hop.port, gateway));
            let Some(neighbour) = neighbour.filter(|it| snapshot.unresolved.contains(it)) else {
                return *hop;
            };
            if self.is_confirmation_due(neighbour, now)
                && let Some(interface) = snapshot.interfaces.get(hop.port)
            {
                self.probe(interface, neighbour.1);
            }
        }
        hops[chosen]
    }

    /// Checks the MTU, and sends a frame to `hop` or holds it until the neighbour is resolved.
    #[inline]
    pub fn output(
        &mut self,
        frame: Frame,
        ip: IpFields,
        hop: Way,
        forwarded: bool,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(interface) = snapshot.interfaces.get(hop.port) else {
            return cx.discard(frame, "no_such_output");
        };
        if hop.port == self.no_ipv4_port && ip.source.is_ipv4() {
            return cx.discard(frame, "wrong_side");
        }
        let mtu = interface.mtu.min(hop.mtu.unwrap_or(usize::MAX));
        if !ip.may_fragment && is_too_long(&frame, mtu) {
            let too_big = Rejection::with_error("too_big", Problem::TooBig(mtu as u32));
            return self.reject(frame, too_big, forwarded, snapshot, cx);
        }
        let address = hop.gateway.unwrap_or(ip.destination);
        let egress = Egress { neighbour: (hop.port, address), mtu, forwarded };
        if let Some(found) = snapshot.neighbours.get(&egress.neighbour) {
            if found.stale && self.is_confirmation_due(egress.neighbour, cx.now()) {
                self.probe(interface, address);
            }
            return self.transmit(interface.header_to(found.mac), frame, egress, cx);
        }
        // Only the kernel resolves neighbours, and it does not know a port without a device.
        if interface.device.is_none() {
            return self.reject(frame, Rejection::NO_NEIGHBOUR, forwarded, snapshot, cx);
        }
        match self.waiting.hold(frame, egress, hop.gateway.is_some(), cx.now()) {
            Ok(true) => {
                self.probe(interface, address);
                cx.wake_at(cx.now() + MIN_POLL_INTERVAL);
            }
            Ok(false) => {}
            Err(frame) => cx.discard(frame, "neighbour_queue_full"),
        }
    }

    /// Limits the probes of a stale or unresolved neighbour, and counts one if it returns true.
    fn is_confirmation_due(&mut self, neighbour: NeighbourKey, now: Time) -> bool {
        let slot = self.hasher.hash_one(neighbour) as usize % CONFIRM_SLOTS;
        let is_due = now.since(self.last_confirmed[slot]) > CONFIRM_INTERVAL;
        if is_due {
            self.last_confirmed[slot] = now;
        }
        is_due
    }

    /// Asks the control side to have the kernel resolve a neighbour. A full queue drops the request.
    fn probe(&self, interface: &Interface, address: IpAddr) {
        if let (Some(probes), Some(device)) = (&self.probes, interface.device) {
            let _ = probes.try_send((device, address));
        }
    }

    /// Writes the MAC addresses and sends the frame, in fragments if it exceeds the MTU.
    #[inline]
    fn transmit(&mut self, header: [u8; 12], mut frame: Frame, egress: Egress, cx: &mut Context) {
        let Egress { neighbour: (port, _), mtu, forwarded } = egress;
        frame[..12].copy_from_slice(&header);
        if forwarded {
            count_hop(&mut frame);
        }
        if !is_too_long(&frame, mtu) {
            return cx.send(port, frame);
        }
        cx.finish_offloads(frame, &mut self.segments);
        for segment in self.segments.drain() {
            cx.fragment(segment, mtu, &mut self.fragments);
        }
        cx.send_all(port, &mut self.fragments);
    }

    /// Drops a frame. Only a forwarded one gets an ICMP error.
    #[cold]
    fn reject(
        &mut self,
        mut frame: Frame,
        rejection: Rejection,
        forwarded: bool,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        if forwarded && let Some(problem) = rejection.problem {
            let due = &mut self.next_error[usize::from(matches!(problem, Problem::TooBig(_)))];
            if due.since(cx.now()) >= ERROR_INTERVAL * ERROR_BURST {
                cx.count("errors_withheld", 1);
            } else {
                *due = (*due).max(cx.now()) + ERROR_INTERVAL;
                // The error must quote the packet as it would be on a wire, with its checksum.
                if frame.offload().segment_size().is_none()
                    && frame.offload().finish(&mut frame).is_ok()
                {
                    frame.set_offload(Offload::NONE);
                }
                self.make_error(&frame, problem, snapshot, cx);
            }
        }
        cx.discard(frame, rejection.reason);
    }

    /// Makes the ICMP error about `frame`, if one is allowed and there is a source address for it.
    fn make_error(
        &mut self,
        frame: &Frame,
        problem: Problem,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(complaint) = Complaint::about(frame, problem) else { return };
        let sender = complaint.destination();
        let ingress = Way::new(cx.input(), None);
        // A link-local sender is on the link that its packet came from, whatever the routes say.
        let hop = if is_link_local(sender) {
            Some(&ingress)
        } else {
            snapshot.next_hops(self.fib.lookup(sender)).first()
        };
        let source = hop.and_then(|hop| snapshot.source_address(hop, sender));
        // Without a route back, a stage such as the NAT may still find one after translating.
        let Some(source) = source.or_else(|| snapshot.source_address(&ingress, sender)) else {
            return;
        };
        let Some(mut error) = cx.alloc_like(frame, complaint.frame_len()) else { return };
        self.error_id = self.error_id.wrapping_add(1);
        complaint.write(source, self.error_id, &mut error);
        if is_link_local(sender)
            && let Some(ip) = IpFields::of(&error)
        {
            self.output(error, ip, ingress, false, snapshot, cx);
        } else {
            self.errors.push(error);
        }
    }
}

/// Whether the frame, or for a GSO super-frame its longest segment, exceeds the MTU.
#[inline]
fn is_too_long(frame: &Frame, mtu: usize) -> bool {
    frame.len() > Ethernet::LEN + mtu && frame.offload().longest_packet(frame) > mtu
}
