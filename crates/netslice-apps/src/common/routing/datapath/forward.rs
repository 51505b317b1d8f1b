//! The fast path: a FIB lookup and an Ethernet rewrite for each frame of a batch.

use super::admit::{IpFields, MacFilter, admit, count_hop, plain_ipv4_destination};
use super::enforce::{Crossing, Enforcer};
use super::neighbour_queue::{MAX_FRAMES, MAX_LARGE};
use super::offload::FlowCounters;
use super::slow_path::{NO_PORT, SlowPath};
use super::traversal::HOST_POLICY;
use crate::common::firewall::Defragmenter;
use crate::common::routing::control::{ForwardingState, SharedRoutes};
use crate::common::routing::policy::Role;
use crate::common::routing::table::Snapshot;
use crate::common::routing::{Fib, Interface, Routing, Target, Way};
use netslice::wire::Mac;
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, TableReader, cache};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// Marks a lookup result whose frame has been rewritten. The other bits are then its output.
const READY: u32 = 1 << 31;
/// The Ethernet header and an IPv4 header without options.
const HEAD: usize = Ethernet::LEN + Ipv4::LEN;

/// A router's data path, for stages that route as a part of their work. Frames are Ethernet with IP.
///
/// ICMP errors gather in [`errors`](Self::errors), where the stage may look at them, until it calls
/// [`send_errors`](Self::send_errors).
pub struct Forwarder {
    pub(super) fib: Fib,
    /// For each frame of a batch: its target's number, or [`READY`] with its output.
    numbers: Vec<u32>,
    pub(super) slow: SlowPath,
    pub(super) flow_counters: FlowCounters,
    pub(super) enforcer: Enforcer,
    /// While this is set, it stands in for the main table's target of each forwarded packet.
    diversion: Option<u32>,
    /// The enforcer reads one snapshot for a batch and one for a frame, while it looks routes up in `fib`.
    snapshots: [TableReader<Snapshot>; 2],
    /// Only commands and the status read this.
    pub(super) routes: Arc<SharedRoutes>,
    pub(super) forwarding: Arc<ForwardingState>,
}

impl Forwarder {
    /// The most frames that wait for a neighbour or for reassembly, and the most large frames among them.
    pub(crate) const MAX_WAITING: usize = MAX_FRAMES + Defragmenter::MAX_FRAGMENTS;
    pub(crate) const MAX_LARGE: usize = MAX_LARGE + Defragmenter::MAX_LARGE;

    /// What a stage with a forwarder has to ask for.
    pub fn needs() -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .holds(Self::MAX_WAITING)
            .holds_large(Self::MAX_LARGE)
            .never_waits()
    }

    /// Call it in [`Stage::start`](netslice::Stage::start). The stage's outputs are the router's ports.
    pub fn start(routing: &Routing, cx: &Context) -> Result<Self> {
        let control = routing.attach(cx)?;
        Ok(Forwarder {
            fib: control.fib.clone(),
            numbers: Vec::with_capacity(8192),
            slow: SlowPath::new(control.fib.clone(), control.probes.clone(), routing.ecmp_hasher()),
            flow_counters: FlowCounters::new(cx),
            enforcer: routing.enforcer(cx),
            diversion: None,
            snapshots: [control.fib.snapshot.clone(), control.fib.snapshot.clone()],
            routes: Arc::clone(&control.routes),
            forwarding: Arc::clone(&control.forwarding),
        })
    }

    /// The ports as they are now.
    pub fn interfaces(&mut self) -> &[Interface] {
        &self.fib.snapshot.current().interfaces
    }

    /// Drops the frames from [`Context::input`] that are not valid unicast IP to this router's
    /// Ethernet address. The rest lose their padding, and their FIB entries are prefetched.
    #[inline]
    pub fn admit(&mut self, batch: &mut Batch, cx: &mut Context) {
        match self.interfaces().get(cx.input()) {
            Some(interface) if !interface.aliases.is_empty() => self.admit_with_aliases(batch, cx),
            interface => {
                let mac = interface.and_then(|interface| interface.mac);
                self.admit_to(mac, batch, cx);
            }
        }
    }

    /// Like [`admit`](Self::admit), for a port with macvlans on it.
    fn admit_with_aliases(&mut self, batch: &mut Batch, cx: &mut Context) {
        let may_hand_back = self.enforcer.may_hand_back(cx.input(), cx);
        let Some(Interface { mac, aliases, .. }) = self.interfaces().get(cx.input()) else {
            return;
        };
        let is_for_another = |frame: &mut Frame| {
            let destination = Ethernet::view(frame).map(Ethernet::destination);
            destination
                .is_some_and(|it| !it.is_group() && Some(it) != *mac && !aliases.contains(&it))
        };
        for frame in batch.extract(is_for_another) {
            turn_away(frame, "other_station", may_hand_back, cx);
        }
        self.admit_to(None, batch, cx);
    }

    /// Like [`admit`](Self::admit), for frames to any unicast MAC address.
    #[inline]
    pub(crate) fn admit_from_anyone(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.admit_to(None, batch, cx);
    }

    #[inline]
    fn admit_to(&mut self, mac: Option<Mac>, batch: &mut Batch, cx: &mut Context) {
        if self.forwarding.is_blocked() {
            return self.leave_to_host(batch, cx);
        }
        let filter = MacFilter::new(mac);
        let trie = &*self.fib.tries[0];
        let passes = |frame: &mut Frame| match plain_ipv4_destination(frame, filter) {
            Some(destination) => {
                cache::prefetch(trie.root_entry(destination.to_bits()));
                true
            }
            None => admit(frame, mac).is_ok(),
        };
        if batch.iter_mut().all(passes) {
            return;
        }
        let may_hand_back = self.enforcer.may_hand_back(cx.input(), cx);
        for mut frame in batch.extract(|frame| admit(frame, mac).is_err()) {
            let reason = admit(&mut frame, mac).err().unwrap_or_default();
            turn_away(frame, reason, may_hand_back, cx);
        }
    }

    /// Ends the frames that were on their way to us when forwarding was blocked.
    #[cold]
    fn leave_to_host(&mut self, batch: &mut Batch, cx: &mut Context) {
        let kernel_forwards = self.enforcer.may_hand_back(cx.input(), cx).contains(&true);
        if self.enforcer.role != Role::Router || !kernel_forwards {
            return cx.discard_all(batch, HOST_POLICY);
        }
        for frame in batch.drain() {
            // The host has had a copy of each broadcast.
            match Ethernet::view(&frame).is_some_and(|link| link.destination().is_group()) {
                true => cx.discard(frame, "not_unicast"),
                false => cx.hand_back(cx.input(), frame),
            }
        }
    }

    /// Forwards frames that were [admitted](Self::admit), as the host's firewall and policy rules say.
    #[inline]
    pub fn forward(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.forwarding.is_blocked() {
            return self.leave_to_host(batch, cx);
        }
        // The other roles have filtered before they changed the packets.
        if self.enforcer.role == Role::Router {
            self.filter(batch, Crossing::routed(cx.input()), cx);
        }
        self.slow.may_hand_back = self.enforcer.may_hand_back(cx.input(), cx);
        self.route::<true>(batch, cx);
    }

    /// Applies the host's policy to admitted frames. Those that stay in `batch` have passed. Where the
    /// routes decide the way, those that need no more from the stage are forwarded at once.
    #[inline]
    pub(crate) fn filter(&mut self, batch: &mut Batch, crossing: Crossing<'_>, cx: &mut Context) {
        if self.needs_policy(batch, crossing.input) {
            self.enforcer.enforce(
                batch,
                crossing,
                &self.fib,
                &mut self.snapshots,
                &mut self.slow,
                cx,
            );
        }
    }

    /// Whether the frames of a batch have to go through the host's policy one by one. Most hosts have
    /// `rp_filter` and nothing else, so a batch that plainly passes that does not.
    #[inline]
    pub(crate) fn needs_policy(&mut self, batch: &Batch, input: usize) -> bool {
        let (snapshot, policy) = (self.snapshots[0].current(), self.enforcer.policy.current());
        if policy.has_rules(!snapshot.other_tables.is_empty()) {
            return true;
        }
        if !policy.filters_reverse_paths() {
            return false;
        }
        let trie = &*self.fib.tries[0];
        let leads_back = |frame: &Frame| {
            let Some(source) = ipv4_source(frame) else { return true };
            let number = trie.lookup(u128::from(u32::from_be_bytes(source)) << 96);
            snapshot.next_hops(number).iter().any(|hop| hop.port == input)
        };
        policy.has_macvlans() || !batch.iter().all(leads_back)
    }

    /// Moves to `batch` some frames that a NAT's [`filter`](Self::filter) has passed, and that policy
    /// routing sends one way. Until the next call, all forwarded packets go that way. Returns false
    /// once there are no more.
    #[inline]
    pub(crate) fn next_diverted(&mut self, batch: &mut Batch) -> bool {
        self.diversion = self.enforcer.executor.take_diverted(batch);
        self.diversion.is_some()
    }

    /// The answers to the packets that a [`filter`](Self::filter) between two given ports has rejected.
    pub(crate) fn answers(&mut self) -> &mut Batch {
        &mut self.enforcer.executor.answers
    }

    /// Sends packets that start here: the TTL stays, and no error is made about them.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.route::<false>(batch, cx);
    }

    /// Like [`send`](Self::send), to a next hop that the caller has chosen.
    pub fn send_via(&mut self, frame: Frame, hop: Way, cx: &mut Context) {
        let snapshot = self.fib.snapshot.current();
        self.slow.catch_up(snapshot, cx);
        match IpFields::of(&frame) {
            Some(ip) => self.slow.output(frame, ip, hop, false, snapshot, cx),
            None => cx.discard(frame, "not_ip"),
        }
    }

    /// While `work` runs, IPv4 whose route leaves by `port` is dropped.
    #[inline]
    pub(crate) fn keep_ipv4_off(&mut self, port: usize, work: impl FnOnce(&mut Self)) {
        self.slow.no_ipv4_port = port;
        work(self);
        self.slow.no_ipv4_port = NO_PORT;
    }

    /// Sends packets that are addressed to the host to `output`, with the MAC addresses in `header`.
    pub(crate) fn reach_host_by(&mut self, output: usize, header: [u8; 12]) {
        self.slow.to_host = Some((output, header));
    }

    /// Whether `address` is one of the host's.
    pub(crate) fn is_host(&mut self, address: IpAddr) -> bool {
        let number = self.fib.lookup(address);
        matches!(self.fib.snapshot.current().target(number), Some(Target::Host))
    }

    /// The router's source address for packets to `destination`.
    pub(crate) fn source_for(&mut self, destination: IpAddr) -> Option<IpAddr> {
        let number = self.fib.lookup(destination);
        let snapshot = self.fib.snapshot.current();
        snapshot.source_address(snapshot.next_hops(number).first()?, destination)
    }

    /// The MTU of the route to `destination`, if the route sets one.
    #[inline]
    pub(crate) fn route_mtu(&mut self, destination: IpAddr) -> Option<usize> {
        let number = self.diversion.unwrap_or_else(|| self.fib.lookup(destination));
        self.fib.snapshot.current().next_hops(number).iter().filter_map(|hop| hop.mtu).min()
    }

    /// Whether the route to `destination` has a next hop on `port`.
    #[inline(always)]
    pub(crate) fn may_leave_by(&mut self, destination: IpAddr, port: usize) -> bool {
        let number = self.diversion.unwrap_or_else(|| self.fib.lookup(destination));
        let snapshot = self.fib.snapshot.current();
        match snapshot.adjacencies.get(number as usize) {
            Some(adjacency) if adjacency.mtu > 0 => usize::from(adjacency.port) == port,
            _ => snapshot.next_hops(number).iter().any(|hop| hop.port == port),
        }
    }

    /// `FORWARDED` is false for packets that start here.
    #[inline]
    fn route<const FORWARDED: bool>(&mut self, batch: &mut Batch, cx: &mut Context) {
        let fib = &self.fib;
        let trie = &*self.fib.tries[0];
        self.numbers.clear();
        // A stage's own packets have few destinations, so the last lookup is worth remembering.
        let mut last = None;
        self.numbers.extend(batch.iter().map(|frame| match (ipv4_destination(frame), last) {
            (Some(destination), Some((known, number))) if !FORWARDED && destination == known => {
                number
            }
            (Some(destination), _) => {
                let number = trie.lookup(u128::from(u32::from_be_bytes(destination)) << 96);
                last = Some((destination, number));
                number
            }
            (None, _) => lookup_any_frame(fib, frame),
        }));
        if let Some(number) = self.diversion.filter(|_| FORWARDED) {
            self.numbers.fill(number);
        }
        // The snapshot is taken after the lookups, so that it has every target that they found.
        let snapshot = self.fib.snapshot.current();
        self.slow.catch_up(snapshot, cx);
        let adjacencies = &snapshot.adjacencies[..];
        let no_ipv4_port = self.slow.no_ipv4_port;
        // The AND and the OR of all results are equal if the whole batch has one output.
        let mut all = u32::MAX;
        let mut any = 0;
        for (frame, number) in batch.iter_mut().zip(&mut self.numbers) {
            let len = frame.len();
            if let (Some(head), Some(adjacency)) =
                (frame.first_chunk_mut(), adjacencies.get(*number as usize))
                && len <= Ethernet::LEN + usize::from(adjacency.mtu)
                && usize::from(adjacency.port) != no_ipv4_port
                && (!FORWARDED || may_be_forwarded(head))
            {
                *number = READY | u32::from(adjacency.port);
                head[..12].copy_from_slice(&adjacency.header);
                if FORWARDED {
                    count_hop(head);
                }
            }
            all &= *number;
            any |= *number;
        }
        if all == any && all & READY != 0 {
            return cx.send_all((all ^ READY) as usize, batch);
        }
        for (frame, &number) in batch.drain().zip(&self.numbers) {
            match number & READY {
                0 => self.slow.route(frame, number, FORWARDED, snapshot, cx),
                _ => cx.send((number ^ READY) as usize, frame),
            }
        }
    }

    /// The ICMP errors that have been made and not yet sent.
    pub fn errors(&mut self) -> &mut Batch {
        &mut self.slow.errors
    }

    /// Sends the gathered ICMP errors.
    #[inline]
    pub fn send_errors(&mut self, cx: &mut Context) {
        if !self.slow.errors.is_empty() {
            let mut errors = std::mem::take(&mut self.slow.errors);
            self.send(&mut errors, cx);
            errors.append(&mut self.slow.errors);
            self.slow.errors = errors;
        }
    }

    /// Whether frames are waiting for a neighbour.
    pub fn is_waiting(&self) -> bool {
        self.slow.is_waiting()
    }

    /// Call it in [`Stage::timer`](netslice::Stage::timer), for the frames that wait.
    pub fn timer(&mut self, cx: &mut Context) {
        self.slow.release(cx.now(), self.fib.snapshot.current(), cx);
        self.enforcer.expire(cx.now(), cx);
    }

    /// Call it in [`Stage::stopping`](netslice::Stage::stopping). The kernel learns of the tracked
    /// connections, and then gets the traffic.
    pub fn stopping(&mut self) -> bool {
        self.forwarding.hand_over()
    }

    /// Call it in [`Stage::finish`](netslice::Stage::finish). Frames that still wait are dropped.
    pub fn finish(&mut self, cx: &mut Context) {
        let after_all_timeouts = cx.now() + Duration::from_secs(3600);
        self.slow.release(after_all_timeouts, self.fib.snapshot.current(), cx);
        self.enforcer.expire(after_all_timeouts, cx);
        cx.discard_all(&mut self.slow.errors, "stopping");
    }
}

/// Ends a frame that is not for a router. Beside a kernel that forwards, it may be for a container's
/// macvlan or for PPPoE, so the kernel gets it.
fn turn_away(frame: Frame, reason: &'static str, may_hand_back: [bool; 2], cx: &mut Context) {
    if matches!(reason, "other_station" | "not_ip") && may_hand_back.contains(&true) {
        return cx.hand_back(cx.input(), frame);
    }
    cx.discard(frame, reason);
}

/// Whether the TTL is above one, and an IPv6 source cannot be link-local.
#[inline]
pub fn may_be_forwarded(head: &[u8; HEAD]) -> bool {
    let is_ipv4 = head[12] == 0x08;
    if is_ipv4 { head[22] > 1 } else { head[21] > 1 && head[22] != 0xfe }
}

/// The destination address of an IPv4 frame.
#[inline(always)]
fn ipv4_destination(frame: &[u8]) -> Option<[u8; 4]> {
    let head = frame.first_chunk::<HEAD>()?;
    if head[12..14] != [8, 0] {
        return None;
    }
    head.last_chunk().copied()
}

#[inline(always)]
fn ipv4_source(frame: &[u8]) -> Option<[u8; 4]> {
    ipv4_destination(frame)?;
    frame[HEAD - 8..].first_chunk().copied()
}

#[inline(never)]
fn lookup_any_frame(fib: &Fib, frame: &[u8]) -> u32 {
    IpFields::of(frame).map_or(0, |ip| fib.lookup(ip.destination))
}
