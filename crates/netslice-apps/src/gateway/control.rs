//! The control side: all tunnels, and publishing them to the slices.

use super::peer::{Peer, Turn};
use super::policy::Policy;
use super::shared::{Event, MAX_TUNNELS, OptionalStages, Shared, View, lock};
use super::status::{Report, TunnelReport};
use super::{Keying, Path, Tunnel, TunnelStatus, noise};
use crate::common::esp::Keys;
use netslice::{Error, Result, Time};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

const MAX_OUTGOING: usize = 4 * MAX_TUNNELS;

/// Names a tunnel for as long as its settings stay the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunnelId(u32);

impl TunnelId {
    /// The [mark](netslice::Frame::mark) of its frames between the stages.
    pub fn mark(self) -> u32 {
        self.0
    }
}

/// The sequence numbers of a manual tunnel, which have to outlast the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceState {
    /// No higher one has been sent.
    pub sent: u64,
    /// This one has been received.
    pub received: u64,
}

/// Shakes hands, rekeys and keeps tunnels alive. Call [`turn`](Self::turn) every [`TICK`](Self::TICK),
/// and after each [`wait`](Self::wait), from a thread that is not a slice.
pub struct Control {
    shared: Arc<Shared>,
    events: Receiver<Event>,
    arrived: Option<Event>,
    peers: Vec<Peer>,
    /// The highest number that each closed manual SA has received, by its fingerprint.
    closed: HashMap<u64, u64>,
    marks: u32,
    next_tick: Time,
    /// SPIs need only be hard to guess from outside.
    spis: (std::hash::RandomState, u64),
}

impl Control {
    /// How often there is something to do.
    pub const TICK: Duration = Duration::from_millis(100);

    pub(super) fn new(shared: Arc<Shared>, events: Receiver<Event>) -> Self {
        Control {
            shared,
            events,
            arrived: None,
            peers: Vec::new(),
            closed: HashMap::new(),
            marks: 0,
            next_tick: Time::default(),
            spis: Default::default(),
        }
    }

    /// Finds the mistakes that any gateway would refuse.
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

    /// Finds those too that lie in the stages which this gateway was started with.
    pub fn check_with_stages(&self, tunnels: &[Tunnel]) -> Result<()> {
        Self::check(tunnels)?;
        let Some(OptionalStages { accelerates, splits }) = *lock(&self.shared.stages) else {
            return Ok(());
        };
        let lacks_stage = |it: &&Tunnel| {
            it.features.accelerates() && !accelerates || it.features.split_tcp && !splits
        };
        tunnels.iter().find(lacks_stage).map_or(Ok(()), |tunnel| {
            let cause = "it needs a stage for fec, dedup, rate or split_tcp, and the gateway started without";
            Err(Error::new(&tunnel.name, cause).fix("restart the gateway"))
        })
    }

    /// Makes these the tunnels, and returns their IDs. One that is there already goes on undisturbed.
    /// After an error nothing has changed.
    pub fn configure(&mut self, tunnels: &[Tunnel]) -> Result<Vec<TunnelId>> {
        self.check_with_stages(tunnels)?;
        let is_new = |tunnel: &&Tunnel| self.peers.iter().all(|peer| *peer.tunnel != **tunnel);
        let new = tunnels.iter().filter(is_new).zip(self.marks + 1..);
        let new = new
            .map(|(tunnel, mark)| Peer::new(mark, tunnel.clone()))
            .collect::<Result<Vec<_>>>()?;
        self.marks += new.len() as u32;
        // Slices use the old SAs until their next batch, so those are closed before they are read.
        for peer in self.peers.extract_if(.., |peer| !tunnels.contains(&peer.tunnel)) {
            self.closed.extend(peer.close_manual_sa());
        }
        self.peers.extend(new);
        self.peers
            .sort_by_cached_key(|peer| tunnels.iter().position(|tunnel| *tunnel == *peer.tunnel));
        self.publish();
        Ok(self.peers.iter().map(|peer| TunnelId(peer.mark)).collect())
    }

    fn peer(&mut self, mark: u32) -> Option<&mut Peer> {
        self.peers.iter_mut().find(|peer| peer.mark == mark)
    }

    /// The tunnels as they were last configured.
    pub fn tunnels(&self) -> impl Iterator<Item = (TunnelId, &Tunnel)> {
        self.peers.iter().map(|peer| (TunnelId(peer.mark), &*peer.tunnel))
    }

    /// Says where a tunnel's peer is expected. Without that, it waits to be called.
    pub fn set_path(&mut self, tunnel: TunnelId, path: Option<Path>) {
        let Some(peer) = self.peer(tunnel.0).filter(|peer| peer.configured != path) else { return };
        peer.configured = path;
        peer.path = path.or(peer.path);
        self.publish();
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

    /// All about each tunnel, as of the last [`turn`](Self::turn).
    pub fn statuses(&self) -> impl Iterator<Item = TunnelStatus> {
        self.peers.iter().map(|peer| lock(&peer.status).clone())
    }

    /// Starts a manual tunnel from its stored numbers, unless it has started. It also refuses what an
    /// earlier tunnel with its keys has received since they were stored.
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

    /// The last number that a manual SA received before [`configure`](Self::configure) took its
    /// tunnel away. It has to be stored.
    pub fn received_before_closing(&self, inbound: &Keys) -> Option<u64> {
        self.closed.get(&inbound.fingerprint()).copied()
    }

    /// Lets a manual tunnel send the numbers up to `last`, which must be in storage by now. Returns
    /// how far it has got. After a lower `last` than before, that is as far as it will get.
    pub fn reserve(&mut self, tunnel: TunnelId, last: u64) -> Option<SequenceState> {
        let peer = self.peer(tunnel.0).filter(|peer| peer.tunnel.negotiated().is_none())?;
        let session = peer.sessions().next()?;
        let lane = session.outbound.first()?;
        // A slice may be in the middle of a batch that the old limit allowed.
        let _awaited = (lane.limit.swap(last, Relaxed) > last).then(|| lock(&lane.sa));
        Some(SequenceState {
            sent: lane.number.load(Relaxed),
            received: session.inbound.first()?.number.load(Relaxed),
        })
    }

    /// Waits for news from the slices, for at most a [`TICK`](Self::TICK).
    pub fn wait(&mut self) {
        self.arrived = self.arrived.take().or_else(|| self.events.recv_timeout(Self::TICK).ok());
    }

    /// Does what is due. `now` should grow from one run of the program to the next, as a wall clock
    /// does. If it has gone back, the first handshake takes a round trip more.
    pub fn turn(&mut self, now: Time) {
        let slices @ 1.. = self.shared.slices.load(Relaxed) else { return };
        let mut taken: Vec<_> =
            self.peers.iter().flat_map(Peer::spis).map(|spi| spi & !0xff).collect();
        let (hasher, count) = &mut self.spis;
        let mut new_spi = || loop {
            *count += 1;
            let spi = hasher.hash_one(*count) as u32 & !0xff;
            if spi != 0 && !taken.contains(&spi) {
                taken.push(spi);
                return spi;
            }
        };
        let port = self.shared.port;
        let outgoing = Vec::new();
        let mut turn = Turn { now, port, slices, new_spi: &mut new_spi, outgoing, changed: false };
        for event in self.arrived.take().into_iter().chain(self.events.try_iter().take(256)) {
            let Some(peer) = self.peers.iter_mut().find(|peer| peer.mark == event.tunnel()) else {
                continue;
            };
            peer.noticed.release(&event);
            match event {
                Event::Handshake(_, path, message) => {
                    noise::with_wiped_stack(|| peer.handshake(path, &message, &mut turn))
                }
                Event::Heard { spi, path, .. } => peer.heard(spi, path, &mut turn),
                Event::StaleStamp(_, path, stamp) => peer.refuse_stamp(path, stamp, &mut turn),
                Event::SoftLimit(_) => peer.tick(&mut turn),
            }
        }
        if now >= self.next_tick || self.next_tick.since(now) > Self::TICK {
            self.next_tick = now + Self::TICK / 2;
            self.peers.iter_mut().for_each(|peer| peer.tick(&mut turn));
        }
        // The SAs first, since the peer may use them as soon as it has our message.
        let Turn { changed, outgoing, .. } = turn;
        if changed {
            self.publish();
        }
        let mut outbox = lock(&self.shared.outbox);
        let room = MAX_OUTGOING.saturating_sub(outbox.len());
        outbox.extend(outgoing.into_iter().take(room));
    }

    fn publish(&self) {
        let mut view = View::default();
        for peer in &self.peers {
            let tunnel = peer.view();
            view.hints.extend(tunnel.gate.iter().map(|gate| (gate.hints[0], peer.mark)));
            view.peers.extend(peer.configured.map(|path| (path.remote.ip(), peer.mark)));
            for session in peer.sessions() {
                let sa = |lane: usize| {
                    (session.spi + lane as u32, (peer.mark, Arc::clone(session), lane))
                };
                view.inbound.extend((0..session.inbound.len()).map(sa));
            }
            view.tunnels.insert(peer.mark, tunnel);
        }
        view.policy = Policy::new(self.peers.iter().map(|peer| (peer.mark, &peer.tunnel)));
        let splitting = self.peers.iter().filter(|peer| peer.tunnel.features.split_tcp);
        self.shared.split_tunnels.store(splitting.count(), Relaxed);
        self.shared.view.publish(view);
    }
}
