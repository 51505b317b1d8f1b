//! The control plane: it owns all tunnels, and publishes their state to the slices.

use super::ike::Connection;
use super::ike_service::IkeService;
use super::messages::{Event, Outgoing, PollContext};
use super::peer::Peer;
use super::policy::PolicyTable;
use super::shared::{GatewayState, GatewayView, InboundSa, MAX_TUNNELS, OptionalStages, lock};
use super::status::{Report, TunnelReport};
use super::{Keying, Path, Tunnel, TunnelStatus, noise};
use crate::common::esp::Keys;
use netslice::{Error, Result, Time};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// The most messages that may wait for a slice to send them.
const MAX_OUTGOING: usize = 4 * MAX_TUNNELS;

/// Identifies a tunnel for as long as its settings stay the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunnelId(u32);

impl TunnelId {
    /// The [mark](netslice::Frame::mark) that the tunnel's frames have between the stages.
    pub fn mark(self) -> u32 {
        self.0
    }
}

/// The sequence numbers of a manually keyed tunnel, which must survive a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceState {
    /// No higher sequence number has been sent.
    pub sent: u64,
    /// The highest sequence number that has been accepted.
    pub received: u64,
}

/// Runs handshakes, rekeying and keepalives. A thread that is not a slice should call
/// [`poll`](Self::poll) and [`wait`](Self::wait) in turn.
pub struct Control {
    shared: Arc<GatewayState>,
    events: Receiver<Event>,
    /// The event that ended the last `wait`.
    pending_event: Option<Event>,
    peers: Vec<Peer>,
    /// The highest sequence number that each closed manual SA accepted, by its fingerprint.
    closed: HashMap<u64, u64>,
    /// The last mark that was given to a tunnel.
    last_mark: u32,
    next_tick: Time,
    spis: SpiGenerator,
    ike: IkeService,
}

/// Makes SPIs, which only need to be hard to guess from outside.
#[derive(Default)]
struct SpiGenerator {
    hasher: std::hash::RandomState,
    count: u64,
}

impl SpiGenerator {
    /// An SPI whose low byte is zero and that is not in `taken`, to which it is added.
    fn next(&mut self, taken: &mut Vec<u32>) -> u32 {
        loop {
            self.count += 1;
            let spi = self.hasher.hash_one(self.count) as u32 & !0xff;
            if spi != 0 && !taken.contains(&spi) {
                taken.push(spi);
                return spi;
            }
        }
    }
}

impl Control {
    /// The longest that may pass between two calls of [`poll`](Self::poll).
    pub const TICK: Duration = Duration::from_millis(100);

    pub(super) fn new(shared: Arc<GatewayState>, events: Receiver<Event>) -> Self {
        Control {
            shared,
            events,
            pending_event: None,
            peers: Vec::new(),
            closed: HashMap::new(),
            last_mark: 0,
            next_tick: Time::default(),
            spis: Default::default(),
            ike: IkeService::default(),
        }
    }

    /// Refuses a set of tunnels that no gateway could run.
    pub fn check(tunnels: &[Tunnel]) -> Result<()> {
        if tunnels.len() > MAX_TUNNELS {
            return Err(Error::new(
                "the gateway",
                format!("it has more than {MAX_TUNNELS} tunnels"),
            ));
        }
        for (index, tunnel) in tunnels.iter().enumerate() {
            tunnel.check()?;
            tunnel.check_distinct_from(&tunnels[..index])?;
        }
        Ok(())
    }

    /// Like [`check`](Self::check), and also refuses a tunnel that needs a stage which this gateway
    /// was started without.
    pub fn check_with_stages(&self, tunnels: &[Tunnel]) -> Result<()> {
        Self::check(tunnels)?;
        let Some(OptionalStages { accelerates, splits }) = *lock(&self.shared.stages) else {
            return Ok(());
        };
        for Tunnel { name, features, .. } in tunnels {
            if (features.accelerates() && !accelerates) || (features.split_tcp && !splits) {
                let cause = "it needs a stage for fec, dedup, rate or split_tcp, \
                    and the gateway started without";
                return Err(Error::new(name, cause).fix("restart the gateway"));
            }
        }
        Ok(())
    }

    /// Replaces the set of tunnels, and returns their IDs in the same order. An unchanged tunnel
    /// keeps its SAs. After an error nothing has changed.
    pub fn configure(&mut self, tunnels: &[Tunnel]) -> Result<Vec<TunnelId>> {
        self.check_with_stages(tunnels)?;
        let is_new = |tunnel: &&Tunnel| self.peers.iter().all(|peer| *peer.tunnel != **tunnel);
        let new = tunnels.iter().filter(is_new).zip(self.last_mark + 1..);
        let new = new
            .map(|(tunnel, mark)| Peer::new(mark, tunnel.clone()))
            .collect::<Result<Vec<_>>>()?;
        self.last_mark += new.len() as u32;
        // A slice may use an old SA until its next batch, so the SA is closed before its sequence
        // number is read.
        for peer in self.peers.extract_if(.., |peer| !tunnels.contains(&peer.tunnel)) {
            self.closed.extend(peer.close_manual_sa());
            self.ike.retire(peer.ike);
        }
        self.peers.extend(new);
        self.peers
            .sort_by_cached_key(|peer| tunnels.iter().position(|tunnel| *tunnel == *peer.tunnel));
        self.publish();
        Ok(self.peers.iter().map(|peer| TunnelId(peer.mark)).collect())
    }

    #[cfg(test)]
    pub(super) fn skip_marks(&mut self, count: u32) {
        self.last_mark += count;
    }

    fn peer(&mut self, mark: u32) -> Option<&mut Peer> {
        self.peers.iter_mut().find(|peer| peer.mark == mark)
    }

    /// The tunnels as they were last configured.
    pub fn tunnels(&self) -> impl Iterator<Item = (TunnelId, &Tunnel)> {
        self.peers.iter().map(|peer| (TunnelId(peer.mark), &*peer.tunnel))
    }

    /// Sets a tunnel's outer addresses. A tunnel without them waits for its peer to call.
    pub fn set_path(&mut self, tunnel: TunnelId, path: Option<Path>) {
        let Some(peer) = self.peer(tunnel.0).filter(|peer| peer.configured != path) else { return };
        peer.configure_path(path);
        self.publish();
    }

    /// The path that each tunnel sends by, if it has one.
    pub fn paths(&self) -> impl Iterator<Item = (TunnelId, Path)> {
        self.peers.iter().filter_map(|peer| Some((TunnelId(peer.mark), peer.path?)))
    }

    /// Gives tunnels a new outer address of ours, which their peers are then shown. `None` says
    /// that the host has lost a tunnel's address, and has no other for it yet.
    pub fn set_local_addresses(&mut self, addresses: &[(TunnelId, Option<IpAddr>)]) {
        for &(tunnel, address) in addresses {
            if let Some(peer) = self.peer(tunnel.0) {
                peer.set_local_address(address);
            }
        }
        if addresses.iter().any(|(_, address)| address.is_some()) {
            self.publish();
        }
    }

    /// Each tunnel's state at `now`, and what is wrong with it.
    pub(super) fn report(&self, now: Time) -> Report {
        let tunnels = self.peers.iter().map(|peer| TunnelReport {
            name: peer.tunnel.name.clone(),
            state: peer.state(now),
            trouble: peer.trouble(),
        });
        Report { tunnels: tunnels.collect() }
    }

    /// The status of each tunnel as of the last [`poll`](Self::poll).
    pub fn statuses(&self) -> impl Iterator<Item = TunnelStatus> {
        self.peers.iter().map(|peer| lock(&peer.status).clone())
    }

    /// Starts a manually keyed tunnel from its stored sequence numbers, unless it is running.
    /// Packets that an earlier tunnel with the same keys accepted since then count as replays too.
    pub fn resume(&mut self, tunnel: TunnelId, mut numbers: SequenceState) -> Result<()> {
        let Some(peer) = self.peers.iter_mut().find(|peer| peer.mark == tunnel.0) else {
            return Ok(());
        };
        if let Keying::Manual { inbound, .. } = &peer.tunnel.keying
            && let Some(&received) = self.closed.get(&inbound.fingerprint())
        {
            numbers.received = numbers.received.max(received);
        }
        peer.resume(numbers)?;
        self.publish();
        Ok(())
    }

    /// The highest sequence number that a manual SA accepted before [`configure`](Self::configure)
    /// removed its tunnel. The caller must store it.
    pub fn received_before_closing(&self, inbound: &Keys) -> Option<u64> {
        self.closed.get(&inbound.fingerprint()).copied()
    }

    /// Lets a manually keyed tunnel send with the sequence numbers up to `last`, which the caller
    /// must have stored. Returns the current numbers, which are final for sending if `last` was
    /// lowered below them.
    pub fn reserve(&mut self, tunnel: TunnelId, last: u64) -> Option<SequenceState> {
        let peer = self.peer(tunnel.0).filter(|peer| peer.tunnel.is_manual())?;
        let session = peer.sessions().next()?;
        let slot = session.outbound.first()?;
        // A slice may be in the middle of a batch that the old limit allowed.
        let is_lowered = slot.limit.swap(last, Relaxed) > last;
        let _after_batch = is_lowered.then(|| lock(&slot.sa));
        Some(SequenceState {
            sent: slot.number.load(Relaxed),
            received: session.inbound.first()?.number.load(Relaxed),
        })
    }

    /// Waits for an event from the slices, for at most one [`TICK`](Self::TICK).
    pub fn wait(&mut self) {
        let timeout = self.ike.flood_interval().unwrap_or(Self::TICK);
        self.pending_event =
            self.pending_event.take().or_else(|| self.events.recv_timeout(timeout).ok());
    }

    /// Handles the slices' events and the timers that are due.
    ///
    /// `now` should keep growing across restarts, as a wall clock does. If it has gone back, the
    /// first handshake takes one more round trip.
    pub fn poll(&mut self, now: Time) {
        let slices = self.shared.slices.load(Relaxed);
        if slices == 0 {
            return;
        }
        let is_stopping = self.shared.is_stopping.load(SeqCst);
        if !self.ike.has_retired() && self.peers.iter().all(|peer| peer.ike.is_none()) {
            self.step(now, slices);
        } else {
            // Any step of IKE may leave keys on the stack.
            noise::with_wiped_stack(|| self.step(now, slices));
        }
        self.shared.has_stopped.store(is_stopping, SeqCst);
    }

    fn step(&mut self, now: Time, slices: usize) {
        let mut taken: Vec<_> =
            self.peers.iter().flat_map(Peer::spis).map(|spi| spi & !0xff).collect();
        let mut context = PollContext {
            now,
            port: self.shared.port,
            slices,
            new_spi: &mut || self.spis.next(&mut taken),
            outgoing: Vec::new(),
            changed: false,
        };
        for event in self.pending_event.take().into_iter().chain(self.events.try_iter().take(256)) {
            let Some(peer) = self.peers.iter_mut().find(|peer| Some(peer.mark) == event.tunnel())
            else {
                continue;
            };
            peer.observed.release(&event);
            match event {
                Event::Handshake(_, path, message) => {
                    noise::with_wiped_stack(|| peer.on_handshake(path, &message, &mut context))
                }
                Event::AuthenticPacket { spi, path, .. } => {
                    peer.on_authentic_packet(spi, path, &mut context)
                }
                Event::StaleStamp(_, path, stamp) => peer.refuse_stamp(path, stamp, &mut context),
                Event::SoftLimit(_) => peer.tick(&mut context),
                Event::Wake => {}
            }
        }
        self.ike.poll(&self.shared, &mut self.peers, &mut context);
        if now >= self.next_tick || self.next_tick.since(now) > Self::TICK {
            self.next_tick = now + Self::TICK / 2;
            for peer in &mut self.peers {
                peer.tick(&mut context);
            }
        }
        // The SAs are published first, since the peer may use them as soon as it has our message.
        let PollContext { changed, mut outgoing, .. } = context;
        if changed {
            self.publish();
        }
        let mut outbox = lock(&self.shared.outbox);
        let room = MAX_OUTGOING.saturating_sub(outbox.len());
        // Anybody can cause these answers, so they get only half of the queue.
        let mut spare = room.saturating_sub(MAX_OUTGOING / 2);
        outgoing.retain(|message| {
            let is_for_caller =
                matches!(message, Outgoing::Ike(ends, datagram) if ends.is_first_answer(datagram));
            let is_kept = !is_for_caller || spare > 0;
            spare = spare.saturating_sub(is_for_caller.into());
            is_kept
        });
        outbox.extend(outgoing.into_iter().take(room));
    }

    /// Builds a new view from the peers, and hands it to the slices.
    fn publish(&self) {
        let mut view = GatewayView { has_ike: self.ike.has_retired(), ..GatewayView::default() };
        for peer in &self.peers {
            let tunnel = peer.view();
            if let Some(authenticator) = &tunnel.authenticator {
                view.hints.insert(authenticator.inbound_hint, peer.mark);
            }
            let is_ike = peer.ike.is_some();
            view.has_ike |= is_ike;
            view.highest_mark = view.highest_mark.max(peer.mark);
            view.ike_spis.extend(peer.ike.iter().flat_map(Connection::ike_spis));
            view.takes_any_caller |= is_ike && peer.configured.is_none();
            if let Some(address) = peer.configured.map(|path| path.remote.ip())
                && (is_ike || !view.peers.contains_key(&address))
            {
                view.peers.insert(address, peer.mark);
            }
            view.next_hops.extend(peer.tunnel.next_hop_mac().map(|mac| (mac.0, peer.mark)));
            for session in peer.sessions() {
                for index in 0..session.inbound_spis() {
                    let sa = InboundSa { mark: peer.mark, session: Arc::clone(session), index };
                    view.inbound.insert(session.spi + index as u32, sa);
                }
            }
            view.tunnels.insert(peer.mark, tunnel);
        }
        let by_selectors = self.peers.iter().filter(|peer| !peer.tunnel.is_route_based);
        view.policy = PolicyTable::new(by_selectors.map(|peer| (peer.mark, &peer.tunnel)));
        let splitting = self.peers.iter().filter(|peer| peer.tunnel.features.split_tcp);
        self.shared.split_tunnels.store(splitting.count(), Relaxed);
        self.shared.view.publish(view);
    }
}
