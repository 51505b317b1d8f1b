//! The life of one tunnel: when to shake hands, which SAs to use, and where the peer is.

mod recovery;
mod report;

use super::accelerate::Link;
use super::handshake::{self, Gate, Initiation, Message, Offer};
use super::path_mtu::PathMtu;
use super::shared::{Counts, Lane, Noticed, Outgoing, Session, Sign, TunnelView, lock};
use super::{Keying, Negotiated, Path, SequenceState, Tunnel, TunnelStatus, noise};
use crate::common::esp::{Inbound, Outbound};
use netslice::{Result, Time};
use recovery::Recovery;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A peer that wants a sign of life gets one after this long, unless it gets data.
const ANSWER: Duration = Duration::from_secs(1);
/// Without one for this long it may have restarted.
const SILENCE: Duration = Duration::from_secs(3);
/// Between initiations. The last is repeated.
const RETRIES: [u64; 5] = [1, 1, 2, 3, 5];
/// Keys outlast their time for rekeying by a tenth and this much.
const GRACE: Duration = Duration::from_secs(60);
/// Sessions that are kept besides the one in use: as many earlier ones, and as many unconfirmed.
const KEPT: usize = 2;
/// A response that takes longer may have been held back.
const PATIENCE: Duration = Duration::from_secs(10);
/// Half of the numbers of an SA that has no extended ones.
const REKEY_PACKETS: u64 = 1 << 31;

const MISMATCH: &str = "the peer's packets are of another version, fec or dedup";

struct Known {
    session: Arc<Session>,
    born: Time,
    /// Where its handshake came from.
    path: Option<Path>,
    /// What had been sent and received at the last look.
    seen: [Counts; 2],
}

/// What a peer needs from the control side, and leaves for it.
pub struct Turn<'control> {
    pub now: Time,
    pub port: u16,
    pub slices: usize,
    pub new_spi: &'control mut dyn FnMut() -> u32,
    pub outgoing: Vec<Outgoing>,
    pub changed: bool,
}

pub struct Peer {
    pub mark: u32,
    pub tunnel: Arc<Tunnel>,
    gate: Option<Arc<Gate>>,
    link: Option<Arc<Link>>,
    pub configured: Option<Path>,
    pub path: Option<Path>,
    /// Oldest first.
    sessions: Vec<Known>,
    /// The SPI that names the session in use.
    sending: Option<u32>,
    initiation: Option<Initiation>,
    initiated_at: Time,
    last_stamp: u64,
    tries: usize,
    next_try: Time,
    next_keepalive: Time,
    /// Since when we owe a sign of life, and since when we wait for one.
    owing: Option<Time>,
    awaiting: Option<Time>,
    last_heard: Option<Time>,
    last_sent: Time,
    path_mtu: PathMtu,
    pub noticed: Arc<Noticed>,
    bytes: [u64; 2],
    handshakes: u64,
    /// What was wrong with the peer's last handshake or packets.
    trouble: Option<&'static str>,
    mismatch_at: Time,
    recovery: Recovery,
    pub status: Arc<Mutex<TunnelStatus>>,
}

impl Peer {
    pub fn new(mark: u32, tunnel: Tunnel) -> Result<Self> {
        let peer = Peer {
            mark,
            gate: tunnel.negotiated().map(Gate::new).transpose()?.map(Arc::new),
            link: tunnel
                .features
                .accelerates()
                .then(|| Link::new(tunnel.features))
                .transpose()?
                .map(Arc::new),
            tunnel: Arc::new(tunnel),
            configured: None,
            path: None,
            sessions: Vec::new(),
            sending: None,
            initiation: None,
            initiated_at: Time::default(),
            last_stamp: 0,
            tries: 0,
            next_try: Time::default(),
            next_keepalive: Time::default(),
            owing: None,
            awaiting: None,
            last_heard: None,
            last_sent: Time::default(),
            path_mtu: PathMtu::default(),
            noticed: Arc::default(),
            bytes: [0; 2],
            handshakes: 0,
            trouble: None,
            mismatch_at: Time::default(),
            recovery: Recovery::default(),
            status: Arc::default(),
        };
        peer.update_status(Time::default());
        Ok(peer)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Arc<Session>> {
        self.sessions.iter().map(|known| &known.session)
    }

    /// The SPIs that are taken.
    pub fn spis(&self) -> impl Iterator<Item = u32> {
        let manual = if let Keying::Manual { inbound, .. } = &self.tunnel.keying {
            Some(inbound.spi)
        } else {
            None
        };
        self.sessions()
            .map(|session| session.spi)
            .chain(self.initiation.as_ref().map(|begun| begun.offer.spi))
            .chain(manual)
    }

    fn in_use(&self) -> Option<&Known> {
        self.sessions.iter().find(|known| Some(known.session.spi) == self.sending)
    }

    pub fn view(&self) -> TunnelView {
        TunnelView {
            tunnel: Arc::clone(&self.tunnel),
            gate: self.gate.clone(),
            link: self.link.clone(),
            path: self.path,
            // With manual keys, a packet from before a restart can pass for a fresh one.
            roams: (self.gate.is_some() || self.configured.is_none()) && self.tunnel.is_encrypted(),
            path_mtu: self.path_mtu.get().min(self.tunnel.mtu.unwrap_or(usize::MAX)),
            sending: self.in_use().map(|known| Arc::clone(&known.session)),
            noticed: Arc::clone(&self.noticed),
            status: Arc::clone(&self.status),
        }
    }

    /// Makes the SAs of a manual tunnel, unless it has them. They may send nothing yet.
    pub fn resume(&mut self, SequenceState { sent, received }: SequenceState) -> Result<()> {
        let (Keying::Manual { outbound, inbound }, None) = (&self.tunnel.keying, self.sending)
        else {
            return Ok(());
        };
        let session = Session {
            spi: inbound.spi,
            peer_spi: outbound.spi,
            soft_byte_limit: u64::MAX,
            outbound: vec![Lane::new(Outbound::new(outbound, sent)?, sent, sent)],
            inbound: vec![Lane::new(Inbound::new(inbound, received)?, received, 0)],
            in_udp: self.tunnel.in_udp,
            spreads: false,
            confirmed: true.into(),
        };
        self.sending = Some(session.spi);
        self.keep(session, None, Time::default());
        Ok(())
    }

    /// Stops a manual tunnel from receiving. Returns its SA's fingerprint, and its highest number.
    pub fn close_manual_sa(&self) -> Option<(u64, u64)> {
        let Keying::Manual { inbound, .. } = &self.tunnel.keying else { return None };
        let lane = self.sessions().next()?.inbound.first()?;
        Some((inbound.fingerprint(), lock(&lane.sa).close()))
    }

    fn keep(&mut self, session: Session, path: Option<Path>, born: Time) {
        self.sessions.push(Known {
            session: Arc::new(session),
            born,
            path,
            seen: Default::default(),
        });
        self.forget_spares();
    }

    fn forget_spares(&mut self) {
        let mut kept = [0; 2];
        self.sessions.reverse();
        self.sessions.retain(|Known { session, .. }| {
            let count = &mut kept[usize::from(session.confirmed.load(Relaxed))];
            Some(session.spi) == self.sending || (*count += 1, *count <= KEPT).1
        });
        self.sessions.reverse();
    }

    fn offer(&self, turn: &mut Turn<'_>) -> Offer {
        // A peer whose address we were not given may be behind a firewall that lets in only replies.
        let spreads = self.configured.is_some()
            && self.tunnel.negotiated().is_some_and(|keys| keys.spread_ports);
        Offer {
            spi: (turn.new_spi)(),
            lanes: turn.slices.min(handshake::MAX_LANES),
            in_udp: self.tunnel.in_udp,
            spreads,
        }
    }

    fn move_to(&mut self, path: Option<Path>, turn: &mut Turn<'_>) {
        if path.is_some() && path != self.path {
            self.path = path;
            self.path_mtu = PathMtu::default();
            turn.changed = true;
        }
    }

    fn switch_to(&mut self, spi: u32, path: Option<Path>, turn: &mut Turn<'_>) {
        self.move_to(path, turn);
        self.sending = Some(spi);
        self.handshakes += 1;
        self.tries = 0;
        self.next_try = turn.now;
        self.awaiting = None;
        self.trouble = None;
        turn.changed = true;
    }

    pub fn handshake(&mut self, path: Path, message: &Message, turn: &mut Turn<'_>) {
        let Some(gate) = self.gate.clone() else { return };
        if message.is_initiation() {
            let ends = [path.remote, SocketAddr::new(path.local, turn.port)];
            match handshake::respond(&self.tunnel, &gate, self.offer(turn), message, ends) {
                // It may be a replay from before a restart, so nothing moves until the keys are used.
                Ok((session, response)) => {
                    self.keep(session, Some(path), turn.now);
                    turn.outgoing.push(Outgoing::Datagram(path, response));
                    turn.changed = true;
                }
                Err((trouble, refusal)) => {
                    self.trouble = Some(trouble);
                    turn.outgoing.extend(refusal.map(|refusal| Outgoing::Datagram(path, refusal)));
                }
            }
        } else if let Some(begun) = self.initiation.take_if(|begun| begun.stamp == message.stamp())
        {
            if let Some(stamp) = message.stamp_to_exceed() {
                return self.skip_stamps(stamp, turn);
            }
            match begun.finish(&self.tunnel, message) {
                Ok(session) => {
                    self.switch_to(session.spi, Some(path), turn);
                    self.keep(session, Some(path), turn.now);
                    self.send_keepalive(true, turn);
                }
                Err(trouble) => self.trouble = Some(trouble),
            }
        }
    }

    pub fn heard(&mut self, spi: u32, path: Option<Path>, turn: &mut Turn<'_>) {
        let place = |spi| self.sessions.iter().position(|known| Some(known.session.spi) == spi);
        let (Some(index), in_use) = (place(Some(spi)), place(self.sending)) else { return };
        let Known { session, path: first, .. } = &self.sessions[index];
        if !session.confirmed.swap(true, Relaxed) && in_use < Some(index) {
            self.switch_to(spi, path.or(*first), turn);
            self.forget_spares();
        } else if in_use <= Some(index) {
            // The last packet of an earlier session is its newest, however long it was held back.
            self.move_to(path, turn);
        }
    }

    fn send_sign(&mut self, flags: u8, mtu: usize, turn: &mut Turn<'_>) {
        let sign = Sign { flags, mtu: mtu.min(0xffff) as u16, received: 0 };
        turn.outgoing.push(Outgoing::Sign(self.mark, sign));
    }

    fn send_keepalive(&mut self, asks: bool, turn: &mut Turn<'_>) {
        match self.path.filter(|_| self.sending.is_some()) {
            Some(_) if self.gate.is_some() => {
                self.send_sign(if asks { Sign::ASKS } else { 0 }, 0, turn)
            }
            // RFC 3948 §2.3.
            Some(path) if self.tunnel.in_udp => {
                turn.outgoing.push(Outgoing::Datagram(path, vec![0xff]))
            }
            _ => {}
        }
        self.owing = None;
        if asks {
            self.next_keepalive = turn.now + self.tunnel.keepalive.unwrap_or_default();
        }
    }

    fn look_at_counts(&mut self, now: Time) {
        let mut news = [Counts::default(); 2];
        for Known { session, seen, .. } in &mut self.sessions {
            let counts = [Counts::of(&session.outbound), Counts::of(&session.inbound)];
            for (way, before) in std::mem::replace(seen, counts).into_iter().enumerate() {
                news[way].packets += counts[way].packets - before.packets;
                news[way].asking += counts[way].asking - before.asking;
                self.bytes[way] += counts[way].bytes - before.bytes;
            }
        }
        let [sent, received] = news;
        // With manual keys nothing has to answer the last packet before a pause.
        if self.gate.is_none() && now.since(self.last_sent) > report::UNANSWERED {
            self.awaiting = None;
        }
        if sent.asking > 0 {
            self.last_sent = now;
        }
        self.owing =
            self.owing.filter(|_| sent.packets == 0).or((received.asking > 0).then_some(now));
        self.awaiting =
            self.awaiting.or((sent.asking > 0).then_some(now)).filter(|_| received.packets == 0);
        self.last_heard = (received.packets > 0).then_some(now).or(self.last_heard);
    }

    fn follow_mtu(&mut self, turn: &mut Turn<'_>) {
        let before = self.path_mtu.get();
        let signs = self.noticed.signs.swap(0, Relaxed);
        self.path_mtu.follow(&self.noticed, turn.now);
        if self.gate.is_some() && self.in_use().is_some() {
            let their_mtu = self.noticed.inbound_mtu.swap(0, Relaxed);
            if their_mtu > 0 || signs & Sign::PROBE != 0 {
                self.send_sign(
                    if signs & Sign::PROBE != 0 { Sign::PROBED } else { 0 },
                    their_mtu,
                    turn,
                );
            }
            if !self.is_silent(turn.now) && self.path_mtu.probe(signs, self.last_heard, turn.now) {
                [Sign::PROBE, Sign::ASKS]
                    .into_iter()
                    .for_each(|flag| self.send_sign(flag, 0, turn));
            }
        }
        turn.changed |= self.path_mtu.get() != before;
    }

    fn look_for_trouble(&mut self, now: Time) {
        const STRANGER: &str =
            "the peer has other keys, or with encryption = \"none\" other networks";
        if self.noticed.mismatch.swap(false, Relaxed) {
            self.trouble = Some(MISMATCH);
            self.mismatch_at = now;
        } else if self.last_heard > Some(self.mismatch_at + SILENCE) {
            self.trouble.take_if(|trouble| *trouble == MISMATCH);
        }
        // It is not authentic, so it counts only when something is wrong anyway.
        if self.noticed.stranger.swap(false, Relaxed) && self.state(now) != "up" {
            self.trouble = Some(STRANGER);
        }
    }

    pub fn tick(&mut self, turn: &mut Turn<'_>) {
        let now = turn.now;
        let tunnel = Arc::clone(&self.tunnel);
        self.look_at_counts(now);
        self.follow_mtu(turn);
        self.look_for_trouble(now);
        self.recover(turn);
        if now.since(self.initiated_at) > PATIENCE {
            self.initiation = None;
        }
        if tunnel.keepalive.is_some() && now >= self.next_keepalive {
            self.send_keepalive(true, turn);
        }
        if let Some(keys) = tunnel.negotiated() {
            if self.owing.is_some_and(|since| now.since(since) >= ANSWER) {
                self.send_keepalive(false, turn);
            }
            let count = self.sessions.len();
            let lasts = keys.rekey_time.saturating_add(keys.rekey_time / 10 + GRACE);
            self.sessions.retain(|known| {
                now.since(known.born)
                    < if known.session.confirmed.load(Relaxed) { lasts } else { GRACE }
            });
            turn.changed |= self.sessions.len() < count;
            if now >= self.next_try && (self.is_silent(now) || self.needs_keys(keys, now)) {
                noise::with_wiped_stack(|| self.initiate(turn));
            }
        }
        self.update_status(now);
    }

    fn needs_keys(&self, keys: &Negotiated, now: Time) -> bool {
        let Some(known) = self.in_use() else { return true };
        let [sent, _] = known.seen;
        if sent.bytes >= keys.soft_byte_limit()
            || sent.packets >= REKEY_PACKETS
            || self.is_expired()
        {
            return true;
        }
        let Some(overdue) = now.since(known.born).checked_sub(keys.rekey_time) else {
            return false;
        };
        // One end waits, or both would begin at once, each time.
        overdue >= keys.rekey_time / 10 || keys.private_key.public().0 < keys.peer_key.0
    }

    /// Whether an SA in use has reached its hard limit of bytes.
    fn is_expired(&self) -> bool {
        self.sending == Some(self.noticed.expired.load(Relaxed))
    }

    fn is_silent(&self, now: Time) -> bool {
        self.gate.is_some() && self.awaiting.is_some_and(|since| now.since(since) >= SILENCE)
    }

    fn initiate(&mut self, turn: &mut Turn<'_>) {
        // Where it was last, and where it should be, in turn.
        let path = if self.tries.is_multiple_of(2) {
            self.path.or(self.configured)
        } else {
            self.configured.or(self.path)
        };
        let (Some(path), Some(gate)) = (path, &self.gate) else { return };
        self.last_stamp = turn.now.as_nanos().max(self.last_stamp.saturating_add(1));
        self.initiated_at = turn.now;
        let ends = [SocketAddr::new(path.local, turn.port), path.remote];
        let (begun, datagram) =
            Initiation::new(&self.tunnel, gate, self.offer(turn), self.last_stamp, ends).unzip();
        turn.outgoing.extend(datagram.map(|datagram| Outgoing::Datagram(path, datagram)));
        self.next_try = turn.now + Duration::from_secs(RETRIES[self.tries.min(RETRIES.len() - 1)]);
        self.initiation = begun;
        self.tries += 1;
    }
}
