//! Ports: anything that receives and sends batches of frames on one or more queues.
//!
//! A [`PortSpec`] names one, an [`Intake`] says which traffic to take from it, and its
//! [`PortInfo`] tells which path it got.

mod choose;
mod classifier;
mod cooked;
mod device;
mod drivers;
mod features;
mod hand_back;
mod intake;
mod monitor;
mod networks;
mod null;
mod packet;
mod pcap;
mod peer;
mod port_numbers;
mod queue;
mod reservation;
mod router_flag;
mod simulated;
mod software_filter;
mod source;
mod spec;
mod tagged;
mod tap;
mod tunnel_tap;
mod udp;
mod virtio;
mod xdp;

pub(crate) use choose::{Candidate, Port, RunPorts};
pub use classifier::Filter;
pub(crate) use classifier::Host;
pub(crate) use device::{Device, LinkState};
pub(crate) use drivers::{needs_spare_queues, resets_link_for_xdp};
pub(crate) use features::TurnedOff;
pub(crate) use hand_back::HandBack;
pub use intake::{Claim, Intake};
pub(crate) use monitor::{GAUGE_PREFIX, Monitor};
pub use networks::Networks;
pub(crate) use pcap::Losses;
pub(crate) use peer::PASSED_ON;
pub use peer::Peers;
pub use port_numbers::PortNumbers;
pub(crate) use queue::{Arrival, Capabilities, Queue, QueueStats, Queues, SharedMemoryQueue};
pub(crate) use queue::{RxSource, RxState};
pub use simulated::TestPort;
pub(crate) use simulated::{Cable, TestFrame};
pub(crate) use software_filter::SoftwareFilter;
pub use source::Feed;
pub use spec::PortSpec;
pub(crate) use xdp::support;

use crate::Result;
use crate::frame::{CountedPool, Frame, Offloads, PoolSize, SmallBuffers};
use crate::sys::cpuset::CpuSet;
use crate::sys::run_signals::RunSignals;
use netslice_wire::Mac;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

/// Large frames that a queue hands over at once. More would push each other out of the L2 cache.
pub(crate) const LARGE_BURST: usize = 8;

/// The kind of a port. `docs/ports.md` describes each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// AF_XDP.
    Xdp,
    /// AF_PACKET.
    Packet,
    /// A TAP device.
    Tap,
    /// The host's side of a device.
    Host,
    /// A UDP socket.
    Udp,
    /// A capture file.
    Pcap,
    /// Frames from memory, and a sink for what is sent.
    #[default]
    Null,
    /// Shared memory with another netslice process.
    Pipe,
    /// Shared memory with DPDK or VPP.
    Memif,
    /// A program's share of a port that another process holds.
    Channel,
    /// The holder's end of such channels.
    Share,
    /// A [source](PortSpec::source) with a thread of its own.
    Source,
    /// A port of a [`Harness`](crate::Harness).
    Simulated,
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Backend::Xdp => "xdp",
            Backend::Packet => "packet",
            Backend::Tap => "tap",
            Backend::Host => "host",
            Backend::Udp => "udp",
            Backend::Pcap => "pcap",
            Backend::Null => "null",
            Backend::Pipe => "pipe",
            Backend::Memif => "memif",
            Backend::Channel => "channel",
            Backend::Share => "share",
            Backend::Source => "source",
            Backend::Simulated => "simulated",
        })
    }
}

/// The path that a port got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// The port as it was named.
    pub port: String,
    /// The kind of port.
    pub backend: Backend,
    /// Such as `zero-copy`, `copy` or `generic` for `xdp`. `docs/ports.md` lists them all.
    pub mode: String,
    /// How many queues are open, over all slices.
    pub queues: usize,
    /// Where received frames get their time: `nic` or `kernel` stamps each one, `batch` is one
    /// reading of the clock for a batch, and `file` is the recorded time.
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
    /// Whether the kernel can take over flows that arrive on it.
    #[serde(default)]
    pub flow_offload: bool,
    /// The device's own addresses when it was opened.
    #[serde(skip)]
    pub addresses: Vec<IpAddr>,
}

/// What a run asks of one port.
#[derive(Clone, Debug, Default)]
pub(crate) struct Requirements {
    /// Which traffic to take.
    pub intake: Intake,
    /// Whether packet rate matters more than bulk TCP.
    pub small_packets: bool,
    /// Whether each frame should have a timestamp from the kernel.
    pub timestamps: bool,
    /// Whether frames may come late, in exchange for a deeper ring and fewer wake-ups.
    pub unhurried: bool,
    /// Whether frames may be kept for long, which a peer that lends its buffers has to know.
    pub holds_frames: bool,
}

/// What a driver needs of a slice in order to open that slice's queues.
pub(crate) struct SliceResources {
    index: usize,
    cpus: CpuSet,
    pub pool: CountedPool,
    signals: Arc<RunSignals>,
    umems: xdp::Umems,
}

impl SliceResources {
    pub fn new(index: usize, cpus: CpuSet, pool: CountedPool, signals: Arc<RunSignals>) -> Self {
        SliceResources { index, cpus, pool, signals, umems: xdp::Umems::new() }
    }
}

/// The back end of a port, before its queues are open.
trait Driver {
    /// How many buffers the queues of one slice may keep.
    fn buffers(&self, _slice: usize, _slices: usize) -> PoolSize {
        PoolSize::default()
    }

    /// The least size of the pools' small buffers.
    fn small_buffers(&self) -> SmallBuffers {
        SmallBuffers::Ordinary
    }

    fn longest_frame(&self) -> usize {
        Frame::MAX_LEN
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], host: &Host) -> Result<Opened>;
}

/// Tells any thread how many frames one RX ring has missed.
type MissedCounter = Box<dyn Fn() -> u64 + Send + Sync>;

/// What a driver has opened.
#[derive(Default)]
struct Opened {
    backend: Backend,
    mode: &'static str,
    notes: Vec<String>,
    queue_count: usize,
    /// The queues of each slice.
    queues: Vec<Queues>,
    time_source: &'static str,
    /// The first one counts the frames that are passed to the host.
    classifiers: Vec<classifier::Classifier>,
    missed_counters: Vec<MissedCounter>,
    turned_off: Vec<TurnedOff>,
    /// See [`udp::ask_for_gro`].
    gro_socket: Option<crate::sys::udp::Socket>,
    tap: Option<Device>,
    /// Counts what a TAP in another namespace has dropped.
    missed_elsewhere: Option<MissedCounter>,
    file: Option<Arc<pcap::FileStatus>>,
    /// For a port in shared memory, the thread that connects to its peer.
    service: Option<peer::Service>,
    /// The link state, if the driver keeps it and no device has one.
    state: Option<Arc<LinkState>>,
}

impl Opened {
    fn new(backend: Backend, mode: &'static str, time_source: &'static str) -> Self {
        Opened { backend, mode, time_source, ..Opened::default() }
    }

    /// Gives each slice one of `queues`.
    fn with_one_queue_each(self, queues: Vec<impl Queue + 'static>) -> Self {
        self.with_queues(queues.into_iter().map(|queue| Queues::Plain(vec![Box::new(queue)])))
    }

    fn with_queues(self, queues: impl Iterator<Item = Queues>) -> Self {
        let queues: Vec<_> = queues.collect();
        Opened { queue_count: queues.len(), queues, ..self }
    }
}
