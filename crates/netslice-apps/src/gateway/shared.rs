//! What the control side and the slices tell each other.

use super::accelerate::Link;
use super::handshake::{Gate, Message};
use super::policy::Policy;
use super::{Path, Tunnel, TunnelStatus};
use crate::common::esp::{Inbound, Outbound};
use hashbrown::HashMap;
use netslice::wire::header::Ethernet;
use netslice::{Context, Result, Status, Table, TableReader};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed,
};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const MAX_TUNNELS: usize = 1024;
/// How many events of one [class](Event::class) a tunnel may have waiting. The queue has room for
/// those of every tunnel, so no peer can crowd out another.
const EVENT_QUOTA: u8 = 2;
const EVENT_CLASSES: usize = 2;
const EVENTS: usize = MAX_TUNNELS * EVENT_CLASSES * EVENT_QUOTA as usize;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One SA. A slice locks it for a run of packets, so it is with whichever slice gets those, and is
/// never in two places. The control side reads only the counts.
#[repr(align(128))]
pub struct Lane<Sa> {
    pub sa: Mutex<Sa>,
    /// The highest sequence number, and for sending the highest that may be used.
    pub number: AtomicU64,
    pub limit: AtomicU64,
    pub packets: AtomicU64,
    /// Those that want a sign of life in return.
    pub asking: AtomicU64,
    pub bytes: AtomicU64,
}

impl<Sa> Lane<Sa> {
    pub fn new(sa: Sa, number: u64, limit: u64) -> Self {
        let [number, limit, packets, asking, bytes] = [number, limit, 0, 0, 0].map(AtomicU64::new);
        Lane { sa: sa.into(), number, limit, packets, asking, bytes }
    }

    /// Call it with the lock held.
    #[inline]
    pub fn count(&self, number: u64, Counts { packets, asking, bytes }: Counts) {
        self.number.store(number, Relaxed);
        for (total, more) in
            [(&self.packets, packets), (&self.asking, asking), (&self.bytes, bytes)]
        {
            total.store(total.load(Relaxed) + more, Relaxed);
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub packets: u64,
    pub asking: u64,
    pub bytes: u64,
}

impl Counts {
    pub fn of<Sa>(lanes: &[Lane<Sa>]) -> Self {
        let sum = |field: fn(&Lane<Sa>) -> &AtomicU64| {
            lanes.iter().map(|lane| field(lane).load(Relaxed)).sum()
        };
        Counts {
            packets: sum(|lane| &lane.packets),
            asking: sum(|lane| &lane.asking),
            bytes: sum(|lane| &lane.bytes),
        }
    }
}

/// The SAs of one handshake: one for each slice of their sender.
pub struct Session {
    /// The SPI of the first inbound SA. The others follow it.
    pub spi: u32,
    /// The same for the outbound SAs.
    pub peer_spi: u32,
    /// After this many bytes an SA is to be replaced (RFC 4301 §4.4.2.1).
    pub soft_byte_limit: u64,
    pub outbound: Vec<Lane<Outbound>>,
    pub inbound: Vec<Lane<Inbound>>,
    pub in_udp: bool,
    /// Whether each SA has its own source port.
    pub spreads: bool,
    /// Whether the peer is known to have these keys.
    pub confirmed: AtomicBool,
}

impl Session {
    /// No SA sends more bytes than this.
    #[inline]
    pub fn hard_byte_limit(&self) -> u64 {
        self.soft_byte_limit.saturating_mul(2)
    }

    /// Whether one of these SAs has lately sent a packet with this SPI and sequence number.
    pub fn has_sent(&self, spi: u32, number: u32) -> bool {
        const LATELY: u32 = 1 << 24;
        let Some(lane) = self.outbound.get(spi.wrapping_sub(self.peer_spi) as usize) else {
            return false;
        };
        let age = (lane.number.load(Relaxed) as u32).wrapping_sub(number);
        u64::from(age) < lane.packets.load(Relaxed).min(LATELY.into())
    }
}

/// What slices have noticed since the control side last looked, or zero.
#[derive(Default)]
pub struct Noticed {
    pub outbound_mtu: AtomicUsize,
    pub inbound_mtu: AtomicUsize,
    /// The flags of the peer's [`Sign`]s.
    pub signs: AtomicU8,
    /// A packet was not of this tunnel's features.
    pub mismatch: AtomicBool,
    /// A handshake from the peer's address was not for us.
    pub stranger: AtomicBool,
    /// An authentic packet of a manual tunnel had a number that was used before.
    pub stale_number: AtomicBool,
    /// A packet has failed its integrity check.
    pub bad_icv: AtomicBool,
    /// Whether a slice may search for the extended number of one such packet.
    pub may_search_number: AtomicBool,
    /// The highest number that the peer of a manual tunnel says that it has had from us.
    pub peer_received: AtomicU64,
    /// The SPI of a session that has refused a packet for its hard limit.
    pub expired: AtomicU32,
    /// Whether the control side is ready for an [`Event::StaleStamp`].
    pub takes_stale_stamp: AtomicBool,
    /// The events in the queue, by class.
    waiting_events: [AtomicU8; EVENT_CLASSES],
}

impl Noticed {
    #[cold]
    pub fn note_mismatch(&self) {
        self.mismatch.store(true, Relaxed);
    }

    /// Makes room for another event like this one, which has left the queue.
    pub fn release(&self, event: &Event) {
        self.waiting_events[event.class()].fetch_sub(1, Relaxed);
    }
}

pub struct TunnelView {
    pub tunnel: Arc<Tunnel>,
    pub gate: Option<Arc<Gate>>,
    pub path: Option<Path>,
    /// Whether authentic packets from elsewhere change the path.
    pub roams: bool,
    pub path_mtu: usize,
    pub sending: Option<Arc<Session>>,
    pub link: Option<Arc<Link>>,
    pub noticed: Arc<Noticed>,
    pub status: Arc<Mutex<TunnelStatus>>,
}

impl TunnelView {
    /// The length of the frame that carries `len` bytes in ESP, as rates count it.
    #[inline]
    pub fn wire_len(&self, len: usize) -> usize {
        let in_udp = self.sending.as_ref().is_none_or(|session| session.in_udp);
        let outer = super::outer::len(self.path.is_some_and(|path| path.local.is_ipv6()), in_udp);
        let cipher = self.tunnel.cipher();
        Ethernet::LEN + outer + cipher.front() + len + cipher.back(len) + crate::common::FCS
    }

    /// Over a path that is as wide as the port.
    #[inline]
    pub fn widest_mtu(&self, wan_mtu: usize) -> usize {
        self.tunnel.inner_mtu(wan_mtu, self.path.is_none_or(|path| path.local.is_ipv6()))
    }

    #[inline]
    pub fn inner_mtu(&self, wan_mtu: usize) -> usize {
        self.widest_mtu(wan_mtu.min(self.path_mtu))
    }
}

/// All that the slices go by. It is replaced whole.
#[derive(Default)]
pub struct View {
    /// By their marks, which are never used again.
    pub tunnels: HashMap<u32, TunnelView>,
    pub policy: Policy,
    /// By SPI: the tunnel, and the SA's place in its session.
    pub inbound: HashMap<u32, (u32, Arc<Session>, usize)>,
    /// The tunnel of each handshake's hint.
    pub hints: HashMap<u64, u32>,
    /// One tunnel for each peer's address.
    pub peers: HashMap<std::net::IpAddr, u32>,
}

/// For a stage's timer, so that an idle replica lets go of old keys and caches.
pub fn refresh(view: &mut TableReader<View>, cx: &mut Context) {
    view.current();
    cx.wake_at(cx.now() + std::time::Duration::from_secs(1));
}

#[expect(clippy::large_enum_variant, reason = "slices do not allocate")]
pub enum Event {
    /// It has passed the tunnel's gate.
    Handshake(u32, Path, Message),
    /// An authentic packet came in this session, for the first time or by a new path.
    Heard { tunnel: u32, spi: u32, path: Option<Path> },
    /// An authentic initiation came by this path with this stamp, which is too low.
    StaleStamp(u32, Path, u64),
    /// An SA has passed its soft limit of bytes.
    SoftLimit(u32),
}

impl Event {
    /// The mark of its tunnel.
    pub fn tunnel(&self) -> u32 {
        match *self {
            Event::Handshake(tunnel, ..)
            | Event::Heard { tunnel, .. }
            | Event::StaleStamp(tunnel, ..)
            | Event::SoftLimit(tunnel) => tunnel,
        }
    }

    /// Handshakes have a quota of their own, which data cannot use up.
    fn class(&self) -> usize {
        usize::from(matches!(self, Event::Handshake(..)))
    }
}

pub enum Outgoing {
    Datagram(Path, Vec<u8>),
    Sign(u32, Sign),
}

/// What a dummy packet says.
#[derive(Clone, Copy, Default)]
pub struct Sign {
    pub flags: u8,
    /// The longest fragment of the receiver's that has come, or zero.
    pub mtu: u16,
    /// With [`STALE`](Self::STALE): the highest number of the receiver's that has come.
    pub received: u64,
}

impl Sign {
    /// It wants a sign of life in return.
    pub const ASKS: u8 = 1;
    /// It is as long as a packet may be.
    pub const PROBE: u8 = 2;
    /// A probe has come.
    pub const PROBED: u8 = 4;
    /// The receiver sends numbers that it has used before.
    pub const STALE: u8 = 8;

    /// Ends a sign with that flag, since other implementations fill dummy packets with anything.
    pub const STALE_MAGIC: &[u8; 8] = b"netslice";
    const LONGEST: usize = 19;

    pub fn len(self) -> usize {
        if self.flags & Self::STALE == 0 { 3 } else { Self::LONGEST }
    }

    /// `out` has at least [`len`](Self::len) bytes.
    pub fn write(self, out: &mut [u8]) {
        out[0] = self.flags;
        out[1..3].copy_from_slice(&self.mtu.to_be_bytes());
        if self.flags & Self::STALE != 0 {
            out[3..11].copy_from_slice(&self.received.to_be_bytes());
            out[11..Self::LONGEST].copy_from_slice(Self::STALE_MAGIC);
        }
    }

    pub fn read(dummy: &[u8]) -> Option<Self> {
        let (&[flags, high, low], rest) = dummy.split_first_chunk()?;
        let received = rest.first_chunk().copied().map_or(0, u64::from_be_bytes);
        Some(Sign { flags, mtu: u16::from_be_bytes([high, low]), received })
    }
}

pub type OnStart = Box<dyn FnOnce(&Context) -> Result<()> + Send>;

/// Which of the optional stages a graph has.
#[derive(Clone, Copy)]
pub struct OptionalStages {
    pub accelerates: bool,
    pub splits: bool,
}

pub struct Shared {
    pub port: u16,
    pub view: Table<View>,
    events: SyncSender<Event>,
    pub outbox: Mutex<VecDeque<Outgoing>>,
    /// Zero until the stage has started.
    pub slices: AtomicUsize,
    pub on_start: Mutex<Option<OnStart>>,
    pub stages: Mutex<Option<OptionalStages>>,
    pub connections: AtomicUsize,
    /// How many tunnels split TCP.
    pub split_tunnels: AtomicUsize,
    /// What the threads around the stages have reported, by subject.
    pub reports: Mutex<BTreeMap<&'static str, Status>>,
}

impl Shared {
    pub fn new(port: u16) -> (Arc<Self>, Receiver<Event>) {
        let (events, receiver) = mpsc::sync_channel(EVENTS);
        let view = Table::new(View::default());
        let shared = Shared {
            port,
            view,
            events,
            outbox: Mutex::default(),
            slices: 0.into(),
            on_start: None.into(),
            stages: None.into(),
            connections: 0.into(),
            split_tunnels: 0.into(),
            reports: Mutex::default(),
        };
        (Arc::new(shared), receiver)
    }

    /// Queues an event for the control side. Returns false if its tunnel has too many waiting.
    #[cold]
    pub fn tell_control(&self, tunnel: &TunnelView, event: Event) -> bool {
        let waiting = &tunnel.noticed.waiting_events[event.class()];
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
