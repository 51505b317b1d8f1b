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
pub struct Refusal {
    pub reason: &'static str,
    problem: Option<Problem>,
}

impl Refusal {
    const NO_NEIGHBOUR: Refusal = Refusal::with_error("no_neighbour", Problem::NoNeighbour);
    pub const BLACKHOLE: Refusal = Refusal::silent("blackhole");
    pub const PROHIBITED: Refusal = Refusal::with_error("prohibited", Problem::Prohibited);

    /// The refusal by a route that has no next hop.
    pub fn of_target(target: Option<&Target>) -> Self {
        match target {
            Some(Target::Via(_) | Target::Throw) | None => {
                Refusal::with_error("no_route", Problem::NoRoute)
            }
            Some(Target::Unreachable) => Refusal::with_error("unreachable", Problem::Unreachable),
            Some(Target::Prohibit) => Refusal::PROHIBITED,
            Some(Target::Blackhole) => Refusal::BLACKHOLE,
            Some(Target::Host) => Refusal::silent("for_host"),
            Some(Target::Elsewhere) => Refusal::silent("other_device"),
        }
    }

    const fn silent(reason: &'static str) -> Self {
        Refusal { reason, problem: None }
    }

    const fn with_error(reason: &'static str, problem: Problem) -> Self {
        Refusal { reason, problem: Some(problem) }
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
    /// For IPv4 and IPv6, whether the kernel forwards what is handed back from the current input.
    pub may_hand_back: [bool; 2],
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
) -> Result<&[Way], Refusal> {
    let hops = match snapshot.target(number) {
        Some(Target::Via(hops)) if !hops.is_empty() => hops,
        other => return Err(Refusal::of_target(other)),
    };
    if forwarded && ip.ttl <= 1 {
        return Err(Refusal::with_error("ttl_expired", Problem::Expired));
    }
    if forwarded && is_link_local(ip.source) {
        return Err(Refusal::with_error("martian", Problem::BeyondScope));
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
            may_hand_back: [false; 2],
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
                None => self.refuse(frame, Refusal::NO_NEIGHBOUR, egress.input, snapshot, cx),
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
        if forwarded
            && self.may_hand_back[usize::from(ip.source.is_ipv6())]
            && matches!(snapshot.target(number), Some(Target::Elsewhere))
        {
            return cx.hand_back(cx.input(), frame);
        }
        match usable_hops(snapshot, number, ip, forwarded) {
            Ok(hops) => {
                let hop = self.choose_among(hops, &frame, ip, snapshot, cx.now());
                self.output(frame, ip, hop, forwarded, snapshot, cx);
            }
            Err(refusal) => {
                self.refuse(frame, refusal, forwarded.then(|| cx.input()), snapshot, cx)
            }
        }
    }

    /// The next hop for a forwarded datagram whose lookup gave the target `number`. `longest` is the
    /// longest of the frames that it will leave in.
    #[inline(never)]
    pub fn choose(
        &mut self,
        frame: &Frame,
        longest: &Frame,
        number: u32,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<Way, Refusal> {
        let ip = IpFields::of(frame).ok_or(Refusal::silent("not_ip"))?;
        let hop =
            self.choose_among(usable_hops(snapshot, number, ip, true)?, frame, ip, snapshot, now);
        if let Some((interface, ip)) = snapshot.interfaces.get(hop.port).zip(IpFields::of(longest))
        {
            mtu_for(longest, ip, hop, interface)?;
        }
        Ok(hop)
    }

    #[inline]
    fn choose_among(
        &mut self,
        hops: &[Way],
        frame: &Frame,
        ip: IpFields,
        snapshot: &Snapshot,
        now: Time,
    ) -> Way {
        if let [only] = hops {
            return *only;
        }
        let chosen = self.choose_by_flow(hops, frame, ip);
        self.avoid_unresolved(hops, chosen, ip, snapshot, now)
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
        let input = forwarded.then(|| cx.input());
        let mtu = match mtu_for(&frame, ip, hop, interface) {
            Ok(mtu) => mtu,
            Err(too_big) => return self.refuse(frame, too_big, input, snapshot, cx),
        };
        let address = hop.gateway.unwrap_or(ip.destination);
        let egress = Egress { neighbour: (hop.port, address), mtu, input };
        if let Some(found) = snapshot.neighbours.get(&egress.neighbour) {
            if found.stale && self.is_confirmation_due(egress.neighbour, cx.now()) {
                self.probe(interface, address);
            }
            return self.transmit(interface.header_to(found.mac), frame, egress, cx);
        }
        // Only the kernel resolves neighbours, and it does not know a port without a device.
        if interface.device.is_none() {
            return self.refuse(frame, Refusal::NO_NEIGHBOUR, input, snapshot, cx);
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

    /// For a neighbour whose packets the kernel's program sends.
    pub fn confirm_if_stale(&mut self, neighbour: NeighbourKey, snapshot: &Snapshot, now: Time) {
        if snapshot.neighbours.get(&neighbour).is_some_and(|found| found.stale)
            && self.is_confirmation_due(neighbour, now)
            && let Some(interface) = snapshot.interfaces.get(neighbour.0)
        {
            self.probe(interface, neighbour.1);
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
        let Egress { neighbour: (port, _), mtu, input } = egress;
        frame[..12].copy_from_slice(&header);
        if input.is_some() {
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

    /// Drops a frame. Only one that came by an `input` gets an ICMP error.
    #[cold]
    pub fn refuse(
        &mut self,
        mut frame: Frame,
        refusal: Refusal,
        input: Option<usize>,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        if let Some(input) = input.filter(|_| refusal.problem.is_some()) {
            // The error must quote the packet as it would be on a wire, with its checksum.
            if frame.offload().segment_size().is_none()
                && frame.offload().finish(&mut frame).is_ok()
            {
                frame.set_offload(Offload::NONE);
            }
            self.complain(&frame, refusal, input, snapshot, cx);
        }
        cx.discard(frame, refusal.reason);
    }

    /// Limits the rate of ICMP errors, and counts one if it returns true.
    pub fn may_send_error(&mut self, is_too_big: bool, cx: &mut Context) -> bool {
        let due = &mut self.next_error[usize::from(is_too_big)];
        if due.since(cx.now()) >= ERROR_INTERVAL * ERROR_BURST {
            cx.count("errors_withheld", 1);
            return false;
        }
        *due = (*due).max(cx.now()) + ERROR_INTERVAL;
        true
    }

    /// The target for an answer to `sender`, whose packet came by `input`. It stays in that port's VRF.
    fn route_back(&self, sender: IpAddr, input: usize, snapshot: &Snapshot) -> u32 {
        match snapshot.interfaces.get(input).and_then(|interface| interface.vrf_table) {
            Some(table) => snapshot.lookup_in(table, sender).map_or(0, |(number, _)| number),
            None => self.fib.lookup(sender),
        }
    }

    /// Our source address for an ICMP error to `sender`, whose packet came by `input`.
    pub fn error_source(
        &self,
        sender: IpAddr,
        input: usize,
        snapshot: &Snapshot,
    ) -> Option<IpAddr> {
        let hops = snapshot.next_hops(self.route_back(sender, input, snapshot));
        // A link-local sender is on the link that its packet came from, whatever the routes say.
        let hop = hops.first().filter(|_| !is_link_local(sender));
        let source = hop.and_then(|hop| snapshot.source_address(hop, sender));
        // Without a route back, a stage such as the NAT may still find one after translating.
        source.or_else(|| snapshot.source_address(&Way::new(input, None), sender))
    }

    /// Sends an answer to a packet that came by `input`.
    pub fn send_back(
        &mut self,
        answer: Frame,
        input: usize,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(ip) = IpFields::of(&answer) else { return cx.discard(answer, "not_ip") };
        if is_link_local(ip.destination) {
            return self.output(answer, ip, Way::new(input, None), false, snapshot, cx);
        }
        self.route(answer, self.route_back(ip.destination, input, snapshot), false, snapshot, cx);
    }

    /// Makes the ICMP error about `frame`, if one is allowed and there is a source address for it.
    pub fn complain(
        &mut self,
        frame: &Frame,
        refusal: Refusal,
        input: usize,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(problem) = refusal.problem else { return };
        if !self.may_send_error(matches!(problem, Problem::TooBig(_)), cx) {
            return;
        }
        let Some(complaint) = Complaint::about(frame, problem) else { return };
        let sender = complaint.destination();
        let Some(source) = self.error_source(sender, input, snapshot) else { return };
        let Some(mut error) = cx.alloc_like(frame, complaint.frame_len()) else { return };
        self.error_id = self.error_id.wrapping_add(1);
        complaint.write(source, self.error_id, &mut error);
        // The stage sends the gathered errors by the main table.
        let is_in_vrf = snapshot.interfaces.get(input).is_some_and(|it| it.vrf_table.is_some());
        if is_link_local(sender) || is_in_vrf {
            self.send_back(error, input, snapshot, cx);
        } else {
            self.errors.push(error);
        }
    }
}

/// The MTU towards `hop`, unless the frame exceeds it and may not be fragmented.
#[inline]
fn mtu_for(frame: &Frame, ip: IpFields, hop: Way, interface: &Interface) -> Result<usize, Refusal> {
    let mtu = interface.mtu.min(hop.mtu.unwrap_or(usize::MAX));
    if !ip.may_fragment && is_too_long(frame, mtu) {
        return Err(Refusal::with_error("too_big", Problem::TooBig(mtu as u32)));
    }
    Ok(mtu)
}

/// Whether the frame, or for a GSO super-frame its longest segment, exceeds the MTU.
#[inline]
fn is_too_long(frame: &Frame, mtu: usize) -> bool {
    frame.len() > Ethernet::LEN + mtu && frame.offload().longest_packet(frame) > mtu
}
