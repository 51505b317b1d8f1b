//! The control plane's state machine for one tunnel.
//!
//! `rekey` decides when to run a handshake and which session to use. `liveness` does keepalives,
//! dead peer detection and PMTU probes. `recovery` resynchronises after a restart, `address`
//! follows a change of our own address, and `report` derives the tunnel's status. A tunnel of IKE has
//! its own state machine for most of that, which `with_ike` connects.

mod address;
mod liveness;
mod recovery;
mod rekey;
mod report;
mod with_ike;

use super::accelerate::Accelerator;
use super::handshake::{Authenticator, Initiation};
use super::ike::Connection;
use super::messages::{Outgoing, PollContext};
use super::path_mtu::PathMtu;
use super::sa::{SaCounters, SaSlot, Session};
use super::shared::{Observations, TunnelView, lock};
use super::{Keying, Path, SequenceState, Tunnel, TunnelStatus};
use crate::common::esp::{Inbound, Outbound};
use netslice::{Result, Time};
use recovery::Recovery;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A peer that has not replied for this long may have restarted.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// Besides the session in use, this many confirmed and this many unconfirmed sessions are kept.
const SPARE_SESSIONS: usize = 2;

/// How often a peer with another version of the header is sent one of ours.
const VERSION_NOTICE_INTERVAL: Duration = Duration::from_secs(1);

const MISMATCH: &str = "the peer's packets are of another version, fec or dedup";
const OTHER_VERSION: &str =
    "the peer's netslice has another version of fec and dedup, so upgrade the older end";

/// A session, with what only the control plane knows about it.
struct SessionEntry {
    session: Arc<Session>,
    created: Time,
    /// The path by which the session's handshake came.
    path: Option<Path>,
    /// The session's counters at the last tick.
    sent: SaCounters,
    received: SaCounters,
}

/// The control plane's state for one tunnel.
pub struct Peer {
    pub mark: u32,
    pub tunnel: Arc<Tunnel>,
    /// Only a tunnel with our own handshake has one.
    authenticator: Option<Arc<Authenticator>>,
    pub ike: Option<Connection>,
    accelerator: Option<Arc<Accelerator>>,
    /// The path that the site file and DNS give.
    pub configured: Option<Path>,
    /// The path in use, which follows a roaming peer.
    pub path: Option<Path>,
    /// The sessions whose inbound SAs are valid, oldest first.
    sessions: Vec<SessionEntry>,
    /// The inbound SPI of the session that we send with.
    sending: Option<u32>,
    initiation: Option<Initiation>,
    initiated_at: Time,
    /// The timestamp of our last initiation.
    last_stamp: u64,
    /// How many initiations have been sent since the last successful handshake.
    attempts: usize,
    next_attempt: Time,
    next_keepalive: Time,
    /// Since when the peer has been waiting for a reply from us.
    reply_owed_since: Option<Time>,
    /// Since when we have been waiting for a reply from the peer.
    reply_awaited_since: Option<Time>,
    last_heard: Option<Time>,
    /// When we last sent a packet that calls for a reply.
    last_sent: Time,
    path_mtu: PathMtu,
    pub observed: Arc<Observations>,
    sent_bytes: u64,
    received_bytes: u64,
    handshakes: u64,
    /// What was wrong with the peer's last handshake or packets.
    trouble: Option<&'static str>,
    mismatch_at: Time,
    next_version_notice: Time,
    /// Whether the host has lost our outer address, and has no other yet.
    lacks_address: bool,
    /// How many more keepalives are to show the peer our new address.
    announcements_left: u8,
    next_announcement: Time,
    recovery: Recovery,
    pub status: Arc<Mutex<TunnelStatus>>,
}

impl Peer {
    pub fn new(mark: u32, tunnel: Tunnel) -> Result<Self> {
        let authenticator = tunnel.negotiated().map(Authenticator::new).transpose()?.map(Arc::new);
        let accelerator = if tunnel.features.accelerates() {
            Some(Arc::new(Accelerator::new(tunnel.features)?))
        } else {
            None
        };
        let peer = Peer {
            mark,
            authenticator,
            ike: tunnel.ike().map(|settings| Connection::new(&tunnel, settings)),
            accelerator,
            tunnel: Arc::new(tunnel),
            configured: None,
            path: None,
            sessions: Vec::new(),
            sending: None,
            initiation: None,
            initiated_at: Time::default(),
            last_stamp: 0,
            attempts: 0,
            next_attempt: Time::default(),
            next_keepalive: Time::default(),
            reply_owed_since: None,
            reply_awaited_since: None,
            last_heard: None,
            last_sent: Time::default(),
            path_mtu: PathMtu::default(),
            observed: Arc::default(),
            sent_bytes: 0,
            received_bytes: 0,
            handshakes: 0,
            trouble: None,
            mismatch_at: Time::default(),
            next_version_notice: Time::default(),
            lacks_address: false,
            announcements_left: 0,
            next_announcement: Time::default(),
            recovery: Recovery::default(),
            status: Arc::default(),
        };
        peer.update_status(Time::default());
        Ok(peer)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Arc<Session>> {
        let children = self.ike.iter().flat_map(Connection::receiving);
        self.sessions.iter().map(|entry| &entry.session).chain(children)
    }

    /// The inbound SPIs that this tunnel uses or has offered.
    pub fn spis(&self) -> impl Iterator<Item = u32> {
        let manual = match &self.tunnel.keying {
            Keying::Manual { inbound, .. } => Some(inbound.spi),
            Keying::Negotiated(_) | Keying::Ike(_) => None,
        };
        let offered = self.initiation.as_ref().map(|initiation| initiation.offer.spi);
        let offered = self.ike.iter().flat_map(Connection::offered_spis).chain(offered);
        self.sessions().map(|session| session.spi).chain(offered).chain(manual)
    }

    fn is_manual(&self) -> bool {
        self.tunnel.is_manual()
    }

    fn in_use(&self) -> Option<&SessionEntry> {
        self.sessions.iter().find(|entry| Some(entry.session.spi) == self.sending)
    }

    /// What the slices need to know about this tunnel.
    pub fn view(&self) -> TunnelView {
        let mut view = TunnelView {
            children: Vec::new(),
            cipher: self.tunnel.cipher(),
            tunnel: Arc::clone(&self.tunnel),
            authenticator: self.authenticator.clone(),
            accelerator: self.accelerator.clone(),
            path: self.path,
            // With manual keys, a replay from before a restart can look fresh, so a configured path
            // never moves.
            roams: (!self.is_manual() || self.configured.is_none()) && self.tunnel.is_encrypted(),
            path_mtu: self.path_mtu.get().min(self.tunnel.mtu.unwrap_or(usize::MAX)),
            sending: self.in_use().map(|entry| Arc::clone(&entry.session)),
            observed: Arc::clone(&self.observed),
            status: Arc::clone(&self.status),
        };
        if let Some(connection) = &self.ike {
            with_ike::complete_view(&mut view, connection);
        }
        view
    }

    /// Makes the SAs of a manually keyed tunnel, unless it has them. They cannot send until
    /// sequence numbers are reserved.
    pub fn resume(&mut self, SequenceState { sent, received }: SequenceState) -> Result<()> {
        let Keying::Manual { outbound, inbound } = &self.tunnel.keying else { return Ok(()) };
        if self.sending.is_some() {
            return Ok(());
        }
        let session = Session {
            cipher: outbound.cipher,
            shared_number: None,
            selectors: None,
            spi: inbound.spi,
            peer_spi: outbound.spi,
            soft_byte_limit: u64::MAX,
            outbound: vec![SaSlot::new(Outbound::new(outbound, sent)?, sent, sent)],
            inbound: vec![SaSlot::new(Inbound::new(inbound, received)?, received, 0)],
            in_udp: self.tunnel.in_udp,
            spreads_ports: false,
            has_other_header: false,
            confirmed: true.into(),
            is_off_path: false.into(),
        };
        self.sending = Some(session.spi);
        self.add_session(session, None, Time::default());
        Ok(())
    }

    /// Stops a manually keyed tunnel from receiving. Returns the inbound SA's fingerprint and its
    /// highest sequence number.
    pub fn close_manual_sa(&self) -> Option<(u64, u64)> {
        let Keying::Manual { inbound, .. } = &self.tunnel.keying else { return None };
        let slot = self.sessions().next()?.inbound.first()?;
        Some((inbound.fingerprint(), lock(&slot.sa).close()))
    }

    fn add_session(&mut self, session: Session, path: Option<Path>, created: Time) {
        self.sessions.push(SessionEntry {
            session: Arc::new(session),
            created,
            path,
            sent: SaCounters::default(),
            received: SaCounters::default(),
        });
        self.prune_sessions();
    }

    /// Keeps the session in use and the newest spare ones. Unconfirmed sessions have a separate
    /// limit, so that replayed initiations cannot evict a confirmed session.
    fn prune_sessions(&mut self) {
        let mut confirmed = 0;
        let mut unconfirmed = 0;
        self.sessions.reverse();
        self.sessions.retain(|SessionEntry { session, .. }| {
            if Some(session.spi) == self.sending {
                return true;
            }
            let count =
                if session.confirmed.load(Relaxed) { &mut confirmed } else { &mut unconfirmed };
            *count += 1;
            *count <= SPARE_SESSIONS
        });
        self.sessions.reverse();
    }

    /// Follows the peer to `path`, if that is a new one.
    fn move_to(&mut self, path: Option<Path>, context: &mut PollContext<'_>) {
        if path.is_some() && path != self.path {
            self.path = path;
            self.lacks_address = false;
            self.path_mtu = PathMtu::default();
            context.changed = true;
        }
    }

    /// Turns the slices' observations into the tunnel's `trouble`.
    fn update_trouble(&mut self, context: &mut PollContext<'_>) {
        const UNKNOWN_KEY: &str =
            "the peer has other keys, or with encryption = \"none\" other networks";
        let now = context.now;
        let has_mismatch = self.observed.mismatch.swap(false, Relaxed);
        let has_other_version = self.observed.old_header.swap(false, Relaxed)
            || self.in_use().is_some_and(|entry| entry.session.has_other_header);
        if has_other_version || has_mismatch {
            self.trouble = Some(if has_other_version { OTHER_VERSION } else { MISMATCH });
            self.mismatch_at = now;
        } else if self.last_heard > Some(self.mismatch_at + DEAD_PEER_TIMEOUT) {
            self.trouble.take_if(|trouble| [MISMATCH, OTHER_VERSION].contains(trouble));
        }
        if has_other_version && now >= self.next_version_notice {
            self.next_version_notice = now + VERSION_NOTICE_INTERVAL;
            context.outgoing.push(Outgoing::HeaderVersion(self.mark));
        }
        // Anybody can forge such a handshake, so it counts only while the tunnel is down anyway.
        if self.observed.unknown_hint.swap(false, Relaxed) && self.state(now) != "up" {
            self.trouble = Some(UNKNOWN_KEY);
        }
        if self.observed.unexpected_ike.swap(false, Relaxed) && self.state(now) != "up" {
            self.trouble = Some("the peer speaks IKE, and this tunnel has no [tunnel.ike]");
        }
    }

    /// Runs all of the tunnel's timers.
    pub fn tick(&mut self, context: &mut PollContext<'_>) {
        if self.ike.is_some() {
            return self.tick_with_ike(context);
        }
        self.read_counters(context.now);
        self.update_path_mtu(context);
        self.update_trouble(context);
        self.recover(context);
        self.announce_address(context);
        self.send_due_keepalives(context);
        self.rekey_if_due(context);
        self.update_status(context.now);
    }
}
