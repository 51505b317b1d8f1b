//! Ports: anything that receives and sends batches of frames on one or more queues.
//!
//! A [`PortSpec`] names one, an [`Intake`] says which traffic to take from it, and its
//! [`PortInfo`] tells which path it got.

mod choose;
mod classifier;
mod device;
mod intake;
mod monitor;
mod networks;
mod null;
mod packet;
mod pcap;
mod peer;
mod reservation;
mod router_flag;
mod screen;
mod source;
mod spec;
mod tap;
mod virtio;
mod xdp;

pub(crate) use choose::{Candidate, Company, Port};
pub use classifier::Filter;
pub(crate) use classifier::Host;
pub(crate) use device::{Device, LinkState};
pub use intake::{Claim, Intake};
pub(crate) use monitor::{GAUGE_PREFIX, Monitor};
pub use networks::Networks;
pub(crate) use peer::PASSED_ON;
pub use peer::Peers;
pub(crate) use screen::Screen;
pub use source::Feed;
pub use spec::PortSpec;

use crate::account::PortCounts;
use crate::frame::{Frame, PoolSize};
use crate::slice::{Signals, SlicePlan};
use crate::stage::{Offloads, Stock};
use crate::{Result, Time};
use netslice_wire::Mac;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

/// Large frames that a queue hands over at once. More would push each other out of the L2 cache.
pub(crate) const LARGE_BURST: usize = 8;

/// The path that a port got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// The port as it was named.
    pub port: String,
    /// The kind of port, such as `xdp`, `packet` or `pipe`.
    pub backend: String,
    /// Such as `zero-copy`, `copy` or `generic` for `xdp`. `docs/ports.md` lists them all.
    pub mode: String,
    /// How many queues are open, over all slices.
    pub queues: usize,
    /// Where received frames get their time: `kernel` stamps each one, `batch` is one reading of
    /// the clock for a batch, and `file` is the recorded time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_source: Option<String>,
    /// Why a faster path was passed over, and what else is worth knowing.
    pub notes: Vec<String>,
    /// What is taken although it is addressed to the host.
    pub claims: Vec<String>,
    /// The device's Ethernet address when it was opened, or that of `mac=`.
    #[serde(skip)]
    pub mac: Option<Mac>,
    /// The index of its device.
    #[serde(skip)]
    pub device: Option<u32>,
    /// Whether the host's stack never sees what the port takes.
    #[serde(skip)]
    pub exclusive: bool,
    /// The offload state that it can send as it is.
    #[serde(skip)]
    pub offloads: Offloads,
    /// The device's own addresses when it was opened.
    #[serde(skip)]
    pub addresses: Vec<IpAddr>,
}

/// A slice as a port sees it while opening its queues.
pub(crate) struct Seat<'plan> {
    pub plan: &'plan SlicePlan,
    pub stock: Stock,
    signals: Arc<Signals>,
    umems: xdp::Umems,
}

impl<'plan> Seat<'plan> {
    pub fn new(plan: &'plan SlicePlan, stock: Stock, signals: Arc<Signals>) -> Self {
        Seat { plan, stock, signals, umems: xdp::Umems::new() }
    }
}

/// A kind of port, before its queues are open.
trait Backend {
    /// The buffers that the queues of one slice may keep.
    fn buffers(&self, _slice: usize, _slices: usize) -> PoolSize {
        PoolSize::default()
    }

    fn longest_frame(&self) -> usize {
        Frame::MAX_LEN
    }

    fn open(self: Box<Self>, seats: &mut [Seat<'_>], host: &Host) -> Result<Opened>;
}

/// Tells from any thread how many frames one ring has missed.
type Gauge = Box<dyn Fn() -> u64 + Send + Sync>;

#[derive(Default)]
struct Opened {
    backend: &'static str,
    mode: &'static str,
    notes: Vec<String>,
    queue_count: usize,
    /// For each slice at least one. The slice sends on the first, and receives on all.
    queues: Vec<Vec<Box<dyn Queue>>>,
    time_source: &'static str,
    /// The first one counts what is passed.
    classifiers: Vec<classifier::Classifier>,
    gauges: Vec<Gauge>,
    tap: Option<Device>,
    /// What a TAP in another namespace has dropped.
    missed_elsewhere: Option<Gauge>,
    file: Option<Arc<pcap::FileStatus>>,
    /// For a port in shared memory: the thread that finds its peer, and whether it has one.
    service: Option<peer::Service>,
    state: Option<Arc<LinkState>>,
}

impl Opened {
    fn new(backend: &'static str, mode: &'static str, time_source: &'static str) -> Self {
        Opened { backend, mode, time_source, ..Opened::default() }
    }

    fn with_one_queue_each(self, queues: Vec<impl Queue + 'static>) -> Self {
        let boxed = |queue| vec![Box::new(queue) as Box<dyn Queue>];
        Opened {
            queue_count: queues.len(),
            queues: queues.into_iter().map(boxed).collect(),
            ..self
        }
    }
}

/// What a slice has lost so far, for a capture file to record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    pub missed: u64,
    pub dropped: u64,
}

impl Losses {
    fn plus(self, more: Losses) -> Losses {
        Losses { missed: self.missed + more.missed, dropped: self.dropped + more.dropped }
    }
}

/// What a received frame is stamped with.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub port: u16,
    pub time: Time,
    pub mtu: usize,
}

/// What tells that a queue has frames.
pub(crate) enum Source<'queue> {
    /// It receives nothing.
    Silent,
    /// Frames come whether we are ready or not. The ring holds `capacity` of them.
    Wire { readable: BorrowedFd<'queue>, capacity: usize },
    /// Another process sends frames through shared memory. If it `waits` for us, none need be lost.
    Peer { readable: BorrowedFd<'queue>, capacity: usize, waits: bool },
    /// It gives frames when asked, so it waits for the outputs and loses none. Unless it is `ready`
    /// now, it wakes the slice when it is.
    OnDemand { ready: bool },
    /// A file that has been read to its end.
    Ended,
}

/// One queue of a port, used by one slice.
pub(crate) trait Queue: Send {
    /// Appends up to `limit` frames to `out`.
    fn receive(&mut self, limit: usize, arrival: Arrival, out: &mut Vec<Frame>, stock: &mut Stock);

    /// Takes as many frames from the front of `frames` as it can. [`push_on`](Self::push_on) follows.
    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock);

    /// Goes on sending frames that it has taken. Returns how many ring entries have yet to leave.
    fn push_on(&mut self, _stock: &mut Stock) -> usize {
        0
    }

    fn offloads(&self) -> Offloads;

    /// Whether every frame that it receives is as it would be on a wire.
    fn receives_only_plain(&self) -> bool {
        false
    }

    /// Whether it keeps a record of frames, and so takes any.
    fn records(&self) -> bool {
        false
    }

    /// For one that [`records`](Self::records): the slice is about to sleep or to end.
    fn rest(&mut self, _losses: Losses, _stock: &mut Stock) {}

    fn source(&self) -> Source<'_>;

    /// For a [`Source::Peer`]: the work of each turn, whether or not it is received from.
    fn tend(&mut self, _now: Time, _stock: &mut Stock) {}

    /// Does at once what [`tend`](Self::tend) would leave to later turns.
    fn settle(&mut self, _stock: &mut Stock) {}

    /// The slice is about to sleep, and wants to be woken for frames if it is `listening`. Returns
    /// when to look again without that.
    fn doze(&mut self, _listening: bool) -> Option<Duration> {
        None
    }

    fn woke(&mut self, _stock: &mut Stock) {}

    fn peers(&self) -> Option<Peers> {
        None
    }

    /// For a [`Source::Peer`], in place of [`close`](Self::close). It goes on counting the peer's
    /// frames that are still here.
    fn hang_up(&mut self, _stock: &mut Stock) {}

    /// How long after its arrival a frame is sure to be there.
    fn delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether it must be looked at on a timer and not polled, mostly for want of buffers.
    fn starved(&self) -> bool {
        false
    }

    fn counts(&mut self) -> PortCounts;

    /// Buffers that it has, other than packets that it has yet to send, less those that it has
    /// borrowed from a peer.
    fn empty_buffers(&self) -> isize {
        0
    }

    /// Gives back all buffers; frames that never left are dropped for `reason`.
    fn close(mut self: Box<Self>, _reason: &'static str, _stock: &mut Stock) -> PortCounts {
        self.counts()
    }
}
