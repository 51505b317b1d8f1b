//! The data path of a router.

use super::admit::{Station, Summary, admit, count_hop, usual};
use super::follow::Shared;
use super::gate::Gate;
use super::routes::Fib;
use super::source::{Probes, Routing};
use super::target::{Interface, Snapshot, Target, Way};
use super::waiting::{Egress, MAX_FRAMES, MAX_LARGE, MIN_POLL_INTERVAL, NeighbourQueue};
use netslice::wire::header::Ethernet;
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Mac, Offload};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, Time, cache};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// As Linux by default: 1,000 errors a second, and 50 at once.
const ERROR_GAP: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;
/// The reason to drop transit traffic while the host's policy could apply to it.
const HOST_POLICY: &str = "host_policy";
const READY: u32 = 1 << 31;
const CONFIRM_GAP: Duration = Duration::from_millis(100);

/// A router's data path, for stages that route as a part of their work. Frames are Ethernet with IP.
///
/// ICMP errors gather in [`errors`](Self::errors), where the stage may look at them, until it calls
/// [`send_errors`](Self::send_errors).
pub struct Forwarder {
    pub(super) fib: Fib,
    /// For each frame of a batch: its target's number, or [`READY`] with its output.
    numbers: Vec<u32>,
    slow: SlowPath,
    pub(super) shared: Arc<Shared>,
    pub(super) gate: Arc<Gate>,
}

/// Everything that does not go straight to a known gateway.
struct SlowPath {
    tries: Fib,
    waiting: NeighbourQueue,
    /// The version of the snapshot that the waiting frames were last tried with.
    tried: u64,
    released: Vec<(Egress, Frame)>,
    probes: Probes,
    /// When a stale neighbour with this hash was last asked for.
    confirmed: [Time; 64],
    errors: Batch,
    /// When the next error is due at the steady rate: for "too big", and for all others.
    next_error: [Time; 2],
    error_id: u16,
    pieces: Batch,
    fragments: Batch,
    /// A port that IPv4 must not leave by, or else one that there is not.
    barred: usize,
    /// Keyed, so that two routers in a row do not split flows the same way.
    hasher: hashbrown::DefaultHashBuilder,
}

impl Forwarder {
    /// What a stage needs for it.
    pub fn needs() -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .holds(MAX_FRAMES)
            .holds_large(MAX_LARGE)
            .never_waits()
    }

    /// Call it in [`Stage::start`](netslice::Stage::start). The stage's outputs are the router's ports.
    pub fn start(routing: &Routing, cx: &Context) -> Result<Self> {
        let started = routing.attach(cx)?;
        let fib = started.fib.clone();
        let slow = SlowPath {
            tries: fib.clone(),
            waiting: NeighbourQueue::new(),
            tried: 0,
            released: Vec::with_capacity(MAX_FRAMES),
            probes: started.probes.clone(),
            confirmed: [Time::default(); 64],
            errors: Batch::with_capacity(1024),
            next_error: [Time::default(); 2],
            error_id: 0,
            pieces: Batch::with_capacity(1024),
            fragments: Batch::with_capacity(4096),
            barred: usize::MAX,
            hasher: routing.hasher(),
        };
        let shared = Arc::clone(&started.shared);
        let gate = Arc::clone(&started.gate);
        Ok(Forwarder { fib, numbers: Vec::with_capacity(8192), slow, shared, gate })
    }

    /// The ports as they are now.
    pub fn interfaces(&mut self) -> &[Interface] {
        &self.fib.snapshot.current().interfaces
    }

    /// Drops the frames from [`Context::input`] that are not valid unicast IP to this router's
    /// Ethernet address. The rest lose their padding, and their routes start to load into the cache.
    #[inline]
    pub fn admit(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mac = self.interfaces().get(cx.input()).and_then(|interface| interface.mac);
        self.admit_to(mac, batch, cx);
    }

    /// Like [`admit`](Self::admit), for frames whose Ethernet destination may be any station.
    #[inline]
    pub(crate) fn admit_from_anyone(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.admit_to(None, batch, cx);
    }

    #[inline]
    fn admit_to(&mut self, mac: Option<Mac>, batch: &mut Batch, cx: &mut Context) {
        if self.gate.is_closed() {
            return cx.discard_all(batch, HOST_POLICY);
        }
        let station = Station::new(mac);
        let trie = &*self.fib.tries[0];
        let passes = |frame: &mut Frame| match usual(frame, station) {
            Some(destination) => {
                cache::prefetch(trie.start(destination.to_bits()));
                true
            }
            None => admit(frame, mac).is_ok(),
        };
        if batch.iter_mut().all(passes) {
            return;
        }
        for mut frame in batch.extract(|frame| admit(frame, mac).is_err()) {
            let reason = admit(&mut frame, mac).err().unwrap_or_default();
            cx.discard(frame, reason);
        }
    }

    /// Forwards frames that were [admitted](Self::admit).
    #[inline]
    pub fn forward(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.gate.is_closed() {
            return cx.discard_all(batch, HOST_POLICY);
        }
        self.route::<true>(batch, cx);
    }

    /// Sends packets that start here: the TTL stays, and no error is made about them.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.route::<false>(batch, cx);
    }

    /// Like [`send`](Self::send), by a way that the caller has chosen.
    pub fn send_via(&mut self, frame: Frame, way: Way, cx: &mut Context) {
        let snapshot = self.fib.snapshot.current();
        self.slow.catch_up(snapshot, cx);
        match Summary::of(&frame) {
            Some(ip) => self.slow.leave(frame, ip, way, false, snapshot, cx),
            None => cx.discard(frame, "not_ip"),
        }
    }

    /// While `work` runs, IPv4 whose route leaves by `port` is dropped.
    #[inline]
    pub(crate) fn keep_ipv4_off(&mut self, port: usize, work: impl FnOnce(&mut Self)) {
        self.slow.barred = port;
        work(self);
        self.slow.barred = usize::MAX;
    }

    /// The router's own address on the way to `destination`.
    pub(crate) fn source_for(&mut self, destination: IpAddr) -> Option<IpAddr> {
        let number = self.fib.lookup(destination);
        let snapshot = self.fib.snapshot.current();
        let way = snapshot.ways(number).first()?;
        snapshot.source(way.port, way.gateway.unwrap_or(destination), destination)
    }

    /// The MTU that the route to `destination` has of its own.
    #[inline]
    pub(crate) fn route_mtu(&mut self, destination: IpAddr) -> Option<usize> {
        let number = self.fib.lookup(destination);
        self.fib.snapshot.current().ways(number).iter().filter_map(|way| way.mtu).min()
    }

    /// Whether the route to `destination` has a way out of `port`.
    #[inline(always)]
    pub(crate) fn may_leave_by(&mut self, destination: IpAddr, port: usize) -> bool {
        let number = self.fib.lookup(destination);
        let snapshot = self.fib.snapshot.current();
        match snapshot.shortcuts.get(number as usize) {
            Some(shortcut) if shortcut.mtu > 0 => usize::from(shortcut.port) == port,
            _ => snapshot.ways(number).iter().any(|way| way.port == port),
        }
    }

    #[inline]
    fn route<const FORWARDED: bool>(&mut self, batch: &mut Batch, cx: &mut Context) {
        let ipv4 = |frame: &Frame| {
            frame
                .first_chunk::<34>()
                .filter(|head| head[12..14] == [8, 0])
                .and_then(|head| head.last_chunk().copied())
        };
        let fib = &self.fib;
        let trie = &*self.fib.tries[0];
        self.numbers.clear();
        // A stage's own packets go to few places.
        let mut last = None;
        self.numbers.extend(batch.iter().map(|frame| match (ipv4(frame), last) {
            (Some(destination), Some((known, number))) if !FORWARDED && destination == known => {
                number
            }
            (Some(destination), _) => {
                let number = trie.lookup(u128::from(u32::from_be_bytes(destination)) << 96);
                last = Some((destination, number));
                number
            }
            (None, _) => fib.lookup_frame(frame),
        }));
        // After the lookups, so that it is at least as new as they are.
        let snapshot = self.fib.snapshot.current();
        self.slow.catch_up(snapshot, cx);
        let shortcuts = &snapshot.shortcuts[..];
        let barred = self.slow.barred;
        let mut all = u32::MAX;
        let mut any = 0;
        for (frame, number) in batch.iter_mut().zip(&mut self.numbers) {
            let len = frame.len();
            if let (Some(head), Some(shortcut)) =
                (frame.first_chunk_mut(), shortcuts.get(*number as usize))
                && len <= Ethernet::LEN + usize::from(shortcut.mtu)
                && usize::from(shortcut.port) != barred
                && (!FORWARDED || may_go_on(head))
            {
                *number = READY | u32::from(shortcut.port);
                head[..12].copy_from_slice(&shortcut.header);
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

    /// Sends them.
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
        !self.slow.waiting.is_empty()
    }

    /// Call it in [`Stage::timer`](netslice::Stage::timer), for the frames that wait for a neighbour.
    pub fn timer(&mut self, cx: &mut Context) {
        self.slow.release(cx.now(), self.fib.snapshot.current(), cx);
    }

    /// Call it in [`Stage::finish`](netslice::Stage::finish). Frames that still wait are dropped.
    pub fn finish(&mut self, cx: &mut Context) {
        self.slow.release(cx.now() + Duration::from_secs(3600), self.fib.snapshot.current(), cx);
        cx.discard_all(&mut self.slow.errors, "stopping");
    }
}

/// Whether the TTL lasts, and an IPv6 source is good beyond its link.
#[inline]
fn may_go_on(head: &[u8; 34]) -> bool {
    if head[12] == 0x08 { head[22] > 1 } else { head[21] > 1 && head[22] != 0xfe }
}

impl Fib {
    #[inline(never)]
    fn lookup_frame(&self, frame: &[u8]) -> u32 {
        Summary::of(frame).map_or(0, |ip| self.lookup(ip.destination))
    }
}

impl Snapshot {
    #[inline]
    fn ways(&self, number: u32) -> &[Way] {
        match self.targets.get(number as usize).map(|target| &**target) {
            Some(Target::Via(ways)) => ways,
            _ => &[],
        }
    }
}

impl SlowPath {
    /// Frames that have waited go before any that come later.
    #[inline]
    fn catch_up(&mut self, snapshot: &Snapshot, cx: &mut Context) {
        if !self.waiting.is_empty() && self.tried != snapshot.version {
            self.release(cx.now(), snapshot, cx);
        }
    }

    fn release(&mut self, now: Time, snapshot: &Snapshot, cx: &mut Context) {
        let mut released = std::mem::take(&mut self.released);
        self.tried = snapshot.version;
        let next = self.waiting.release(
            now,
            |neighbour| snapshot.neighbours.contains_key(neighbour),
            &mut released,
        );
        next.into_iter().for_each(|next| cx.wake_at(next));
        for (egress, frame) in released.drain(..) {
            match snapshot.neighbours.get(&egress.neighbour) {
                Some(found) => self.emit(
                    snapshot.interfaces[egress.neighbour.0].header_to(found.mac),
                    frame,
                    egress,
                    cx,
                ),
                None => self.refuse(
                    frame,
                    egress.forwarded.then_some(Problem::NoNeighbour),
                    "no_neighbour",
                    snapshot,
                    cx,
                ),
            }
        }
        self.released = released;
    }

    #[inline(never)]
    fn route(
        &mut self,
        frame: Frame,
        number: u32,
        forwarded: bool,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(ip) = Summary::of(&frame) else { return cx.discard(frame, "not_ip") };
        let beyond_scope =
            matches!(ip.source, IpAddr::V6(source) if source.is_unicast_link_local());
        let (problem, reason) = match (
            snapshot.targets.get(number as usize).map(|target| &**target),
            snapshot.ways(number),
        ) {
            (Some(Target::Blackhole), _) => (None, "blackhole"),
            (Some(Target::Unreachable), _) => (Some(Problem::Unreachable), "unreachable"),
            (Some(Target::Prohibit), _) => (Some(Problem::Prohibited), "prohibited"),
            (Some(Target::Host), _) => (None, "for_host"),
            (Some(Target::Elsewhere), _) => (None, "other_device"),
            (_, []) => (Some(Problem::NoRoute), "no_route"),
            _ if forwarded && ip.hops <= 1 => (Some(Problem::Expired), "ttl_expired"),
            _ if forwarded && beyond_scope => (Some(Problem::BeyondScope), "martian"),
            (_, &[way]) => return self.leave(frame, ip, way, forwarded, snapshot, cx),
            (_, ways) => {
                let flow = frame.packet().ok().map(|packet| packet.flow());
                let total: u64 = ways.iter().map(|way| u64::from(way.weight)).sum();
                // Ranges of the hash, so that a way which goes moves few flows of the others (RFC 2992).
                let mut point =
                    ((self.hasher.hash_one((ip.source, ip.destination, flow)) >> 32) * total) >> 32;
                let chosen = ways.iter().find(|way| {
                    point.checked_sub(way.weight.into()).map(|rest| point = rest).is_none()
                });
                return self.leave(frame, ip, *chosen.unwrap_or(&ways[0]), forwarded, snapshot, cx);
            }
        };
        self.refuse(frame, problem.filter(|_| forwarded), reason, snapshot, cx);
    }

    #[inline]
    fn leave(
        &mut self,
        frame: Frame,
        ip: Summary,
        way: Way,
        forwarded: bool,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        let Some(interface) = snapshot.interfaces.get(way.port) else {
            return cx.discard(frame, "no_such_output");
        };
        if way.port == self.barred && ip.source.is_ipv4() {
            return cx.discard(frame, "wrong_side");
        }
        let mtu = interface.mtu.min(way.mtu.unwrap_or(usize::MAX));
        if !ip.may_fragment && is_too_long(&frame, mtu) {
            return self.refuse(
                frame,
                forwarded.then_some(Problem::TooBig(mtu as u32)),
                "too_big",
                snapshot,
                cx,
            );
        }
        let neighbour = (way.port, way.gateway.unwrap_or(ip.destination));
        let egress = Egress { neighbour, mtu, forwarded };
        let probe = |probes: &Probes| {
            probes
                .iter()
                .zip(interface.device)
                .for_each(|(probes, device)| _ = probes.try_send((device, neighbour.1)))
        };
        match snapshot.neighbours.get(&neighbour) {
            Some(found) => {
                if found.stale {
                    let last = &mut self.confirmed[self.hasher.hash_one(neighbour) as usize % 64];
                    if cx.now().since(*last) > CONFIRM_GAP {
                        *last = cx.now();
                        probe(&self.probes);
                    }
                }
                self.emit(interface.header_to(found.mac), frame, egress, cx);
            }
            // Nobody would look for it.
            None if interface.device.is_none() => self.refuse(
                frame,
                forwarded.then_some(Problem::NoNeighbour),
                "no_neighbour",
                snapshot,
                cx,
            ),
            None => match self.waiting.hold(frame, egress, way.gateway.is_some(), cx.now()) {
                Ok(true) => {
                    probe(&self.probes);
                    cx.wake_at(cx.now() + MIN_POLL_INTERVAL);
                }
                Ok(false) => {}
                Err(frame) => cx.discard(frame, "neighbour_queue_full"),
            },
        }
    }

    #[inline]
    fn emit(
        &mut self,
        header: [u8; 12],
        mut frame: Frame,
        Egress { neighbour: (port, _), mtu, forwarded }: Egress,
        cx: &mut Context,
    ) {
        frame[..12].copy_from_slice(&header);
        if forwarded {
            count_hop(&mut frame);
        }
        if !is_too_long(&frame, mtu) {
            return cx.send(port, frame);
        }
        cx.finish_offloads(frame, &mut self.pieces);
        self.pieces.drain().for_each(|whole| cx.fragment(whole, mtu, &mut self.fragments));
        cx.send_all(port, &mut self.fragments);
    }

    #[cold]
    fn refuse(
        &mut self,
        mut frame: Frame,
        problem: Option<Problem>,
        reason: &'static str,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) {
        if let Some(problem) = problem {
            let due = &mut self.next_error[usize::from(matches!(problem, Problem::TooBig(_)))];
            if due.since(cx.now()) >= ERROR_GAP * ERROR_BURST {
                cx.count("errors_withheld", 1);
            } else {
                *due = (*due).max(cx.now()) + ERROR_GAP;
                // The quote is to show the packet as it would be on a wire.
                if frame.offload().segment_size().is_none()
                    && frame.offload().finish(&mut frame).is_ok()
                {
                    frame.set_offload(Offload::NONE);
                }
                self.complain(&frame, problem, snapshot, cx);
            }
        }
        cx.discard(frame, reason);
    }

    fn complain(
        &mut self,
        frame: &Frame,
        problem: Problem,
        snapshot: &Snapshot,
        cx: &mut Context,
    ) -> Option<()> {
        let complaint = Complaint::about(frame, problem)?;
        let to = complaint.destination();
        let on_link = Way::new(cx.input(), None);
        // Such a sender is on the link that its packet came from, whatever the routes say.
        let is_link_local = matches!(to, IpAddr::V6(to) if to.is_unicast_link_local());
        let way = if is_link_local {
            Some(&on_link)
        } else {
            snapshot.ways(self.tries.lookup(to)).first()
        };
        let source = way.and_then(|way| snapshot.source(way.port, way.gateway.unwrap_or(to), to));
        // Without a way back, a stage such as NAT may yet find one.
        let source = source.or_else(|| snapshot.source(cx.input(), to, to))?;
        let mut error = cx.alloc_like(frame, complaint.frame_len())?;
        self.error_id = self.error_id.wrapping_add(1);
        complaint.write(source, self.error_id, &mut error);
        match Summary::of(&error).filter(|_| is_link_local) {
            Some(ip) => self.leave(error, ip, on_link, false, snapshot, cx),
            None => self.errors.push(error),
        }
        Some(())
    }
}

#[inline]
fn is_too_long(frame: &Frame, mtu: usize) -> bool {
    frame.len() > Ethernet::LEN + mtu && frame.offload().longest_packet(frame) > mtu
}
