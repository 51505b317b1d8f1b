//! The state that the control plane and the slices share.
//!
//! The control plane publishes a [`GatewayView`] through a table, RCU style. The slices answer with
//! [`Event`]s on a bounded queue, and with flags in [`Observations`].

use super::accelerate::Accelerator;
use super::handshake::Authenticator;
use super::ike_inbox::IkeInbox;
use super::messages::{Event, Outgoing};
use super::policy::PolicyTable;
use super::protect::{SENDERS, Tickets};
use super::sa::Session;
use super::{Path, Tunnel, TunnelStatus};
use crate::common::esp::Cipher;
use crate::common::reassembly::FragmentOwners;
use hashbrown::{HashMap, HashSet};
use netslice::wire::header::Ethernet;
use netslice::{Context, Result, Status, Table, TableReader};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const MAX_TUNNELS: usize = 1024;
/// How many events of one [class](Event::class) a tunnel may have waiting. The queue has room for
/// those of every tunnel, so no peer can crowd out another.
const EVENT_QUOTA: u8 = 2;
const EVENT_CLASSES: usize = 2;
const EVENTS: usize = MAX_TUNNELS * EVENT_CLASSES * EVENT_QUOTA as usize + 1;

/// Locks `mutex` even if a thread has panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the slices have seen of one tunnel. The control plane resets a field when it reads it.
#[derive(Default)]
pub struct Observations {
    /// A lower PMTU towards the peer, from a route, from ICMPv6 or from the peer.
    pub outbound_mtu: AtomicUsize,
    /// The longest fragment of an outer packet that arrived in pieces.
    pub inbound_mtu: AtomicUsize,
    /// The flags of the peer's notifications.
    pub notification_flags: AtomicU8,
    /// A packet did not match the tunnel's `fec` and `dedup` settings.
    pub mismatch: AtomicBool,
    /// A packet had an older version of the header for `fec` and `dedup`.
    pub old_header: AtomicBool,
    /// A handshake came from the peer's address with a hint that no tunnel has.
    pub unknown_hint: AtomicBool,
    /// An IKE message came from the peer's address, and the tunnel is not of IKE.
    pub unexpected_ike: AtomicBool,
    /// An authentic packet of a manual tunnel had a number that was used before.
    pub stale_number: AtomicBool,
    /// A packet has failed its integrity check.
    pub bad_icv: AtomicBool,
    /// Set by the control plane, to let a slice search for the extended sequence number of one such
    /// packet.
    pub may_search_number: AtomicBool,
    /// The highest sequence number that a manually keyed peer reports having received.
    pub peer_received: AtomicU64,
    /// The SPI of a session that has refused a packet at its hard byte limit.
    pub expired: AtomicU32,
    /// Set by the control plane when it is ready for an [`Event::StaleStamp`].
    pub takes_stale_stamp: AtomicBool,
    /// How many of the tunnel's events are in the queue, by class.
    waiting_events: [AtomicU8; EVENT_CLASSES],
}

impl Observations {
    #[cold]
    pub fn note_mismatch(&self) {
        self.mismatch.store(true, Relaxed);
    }

    /// Returns the quota of `event`, which has left the queue.
    pub fn release(&self, event: &Event) {
        self.waiting_events[event.class()].fetch_sub(1, Relaxed);
    }
}

/// What the slices need to know about one tunnel.
pub struct TunnelView {
    pub tunnel: Arc<Tunnel>,
    /// Only a tunnel with our own handshake has one.
    pub authenticator: Option<Arc<Authenticator>>,
    pub path: Option<Path>,
    /// Whether an authentic packet from another address moves the path.
    pub roams: bool,
    pub path_mtu: usize,
    /// The session to send with, if the tunnel has one.
    pub sending: Option<Arc<Session>>,
    /// If that is a child SA with narrowed selectors, all the children to choose from.
    pub children: Vec<Arc<Session>>,
    /// Of the ciphers in use, the one that adds the most to a packet.
    pub cipher: Cipher,
    /// `None` for a tunnel without `fec`, `dedup` and `rate`.
    pub accelerator: Option<Arc<Accelerator>>,
    pub observed: Arc<Observations>,
    pub status: Arc<Mutex<TunnelStatus>>,
}

impl TunnelView {
    /// The length on the wire, with the FCS, of the frame that carries `len` bytes in ESP.
    #[inline]
    pub fn wire_len(&self, len: usize) -> usize {
        let in_udp = self.sending.as_ref().is_none_or(|session| session.in_udp);
        let outer = super::outer::len(self.path.is_some_and(|path| path.local.is_ipv6()), in_udp);
        let cipher = self.cipher;
        Ethernet::LEN
            + outer
            + cipher.header_len()
            + len
            + cipher.trailer_len(len)
            + crate::common::FCS
    }

    /// The tunnel's MTU if the path were as wide as the WAN port.
    #[inline]
    pub fn widest_mtu(&self, wan_mtu: usize) -> usize {
        self.tunnel.inner_mtu_with(
            self.cipher,
            wan_mtu,
            self.path.is_none_or(|path| path.local.is_ipv6()),
        )
    }

    /// The tunnel's MTU over the path as it is known.
    #[inline]
    pub fn inner_mtu(&self, wan_mtu: usize) -> usize {
        self.widest_mtu(wan_mtu.min(self.path_mtu))
    }
}

/// The data plane's configuration, which the control plane replaces as a whole.
#[derive(Default)]
pub struct GatewayView {
    /// The tunnels by mark. A mark is never reused.
    pub tunnels: HashMap<u32, TunnelView>,
    pub policy: PolicyTable,
    /// The inbound SAs by SPI.
    pub inbound: HashMap<u32, InboundSa>,
    /// The tunnel's mark for each handshake hint.
    pub hints: HashMap<u64, u32>,
    /// The mark of one tunnel for each configured peer address.
    pub peers: HashMap<std::net::IpAddr, u32>,
    /// The mark of each route-based tunnel, by the MAC address of its next hop.
    pub next_hops: HashMap<[u8; 6], u32>,
    pub has_ike: bool,
    pub highest_mark: u32,
    /// The initiator's SPI of each IKE SA that is not half-open.
    pub ike_spis: HashSet<u64>,
    /// Whether an IKE tunnel waits for a call from any address.
    pub takes_any_caller: bool,
}

/// Where to find the inbound SA of an SPI.
pub struct InboundSa {
    /// The tunnel's mark.
    pub mark: u32,
    pub session: Arc<Session>,
    /// The SA's index in `session.inbound`.
    pub index: usize,
}

/// Called from a stage's timer, so that even an idle replica releases old keys and caches.
pub fn refresh(view: &mut TableReader<GatewayView>, cx: &mut Context) {
    view.current();
    cx.wake_at(cx.now() + std::time::Duration::from_secs(1));
}

/// Setup that has to wait until the ports are open.
pub type OnStart = Box<dyn FnOnce(&Context) -> Result<()> + Send>;

/// Which of the optional stages a graph has.
#[derive(Clone, Copy)]
pub struct OptionalStages {
    pub accelerates: bool,
    pub splits: bool,
}

/// The state that all stages of a gateway and its control plane share.
pub struct GatewayState {
    /// The UDP port that the gateway listens on.
    pub port: u16,
    pub view: Table<GatewayView>,
    events: SyncSender<Event>,
    /// Messages that wait for a slice to send them.
    pub outbox: Mutex<VecDeque<Outgoing>>,
    pub ike_inbox: Mutex<IkeInbox>,
    /// Whether the control plane will soon poll without being woken.
    pub is_control_awake: AtomicBool,
    /// Set when the run is to end, and when the control plane has then queued its last messages.
    pub is_stopping: AtomicBool,
    pub has_stopped: AtomicBool,
    /// For each replica that sends for shared SAs, the order of the blocks that it gets.
    pub send_tickets: [Tickets; SENDERS],
    /// The number of replicas of the ESP stage, or zero until it has started.
    pub slices: AtomicUsize,
    pub fragment_owners: FragmentOwners,
    pub on_start: Mutex<Option<OnStart>>,
    pub stages: Mutex<Option<OptionalStages>>,
    /// How many connections the TCP proxy has.
    pub connections: AtomicUsize,
    /// How many tunnels split TCP.
    pub split_tunnels: AtomicUsize,
    /// The health that the service's threads have reported, by subject.
    pub reports: Mutex<BTreeMap<&'static str, Status>>,
}

impl GatewayState {
    pub fn new(port: u16) -> (Arc<Self>, Receiver<Event>) {
        let (events, receiver) = mpsc::sync_channel(EVENTS);
        let view = Table::new(GatewayView::default());
        let shared = GatewayState {
            port,
            view,
            events,
            outbox: Mutex::default(),
            ike_inbox: Mutex::default(),
            is_control_awake: false.into(),
            is_stopping: false.into(),
            has_stopped: false.into(),
            send_tickets: std::array::from_fn(|_| Tickets::default()),
            slices: 0.into(),
            fragment_owners: FragmentOwners::default(),
            on_start: None.into(),
            stages: None.into(),
            connections: 0.into(),
            split_tunnels: 0.into(),
            reports: Mutex::default(),
        };
        (Arc::new(shared), receiver)
    }

    /// IKE can run only beside the standard port for ESP in UDP.
    #[inline]
    pub fn has_ike_port(&self) -> bool {
        self.port == super::DEFAULT_PORT
    }

    pub fn wake_control(&self) {
        if !self.is_control_awake.swap(true, SeqCst) {
            let _ = self.events.try_send(Event::Wake);
        }
    }

    /// Queues an event for the control plane. Returns false if its tunnel has too many waiting.
    #[cold]
    pub fn send_event(&self, tunnel: &TunnelView, event: Event) -> bool {
        let waiting = &tunnel.observed.waiting_events[event.class()];
        let one_more = |count| (count < EVENT_QUOTA).then(|| count + 1);
        if waiting.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return false;
        }
        let is_queued = self.events.try_send(event).is_ok();
        if !is_queued {
            waiting.fetch_sub(1, Relaxed);
        }
        is_queued
    }
}
