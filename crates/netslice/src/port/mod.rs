//! Ports: anything that receives and sends batches of frames on one or more queues.
//!
//! A [`PortSpec`] names one, an [`Intake`] says which traffic to take from it, and its
//! [`PortInfo`] tells which path it got.

mod choose;
mod classifier;
mod device;
mod intake;
mod monitor;
mod null;
mod packet;
mod spec;
mod xdp;

pub(crate) use choose::{Candidate, Port};
pub(crate) use classifier::Host;
pub(crate) use device::{Device, LinkState};
pub use intake::{Claim, Intake};
pub(crate) use monitor::Monitor;
pub use spec::PortSpec;

use crate::account::PortCounts;
use crate::frame::{Frame, PoolSize};
use crate::slice::SlicePlan;
use crate::stage::{Offloads, Stock};
use crate::{Result, Time};
use netslice_wire::Mac;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

/// Large frames that a queue hands over at once. More would push each other out of the L2 cache.
pub(crate) const LARGE_BURST: usize = 8;

/// The path that a port got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// The port as it was named.
    pub port: String,
    /// `xdp`, `packet` or `null`.
    pub backend: String,
    /// For `xdp`: `zero-copy`, `copy` or `generic`. For `packet`: `ring` or `socket`.
    /// For `null`: `memory`.
    pub mode: String,
    /// How many queues are open, over all slices.
    pub queues: usize,
    /// Why a faster path was passed over, and what else is worth knowing.
    pub notes: Vec<String>,
    /// What is taken although it is addressed to the host.
    pub claims: Vec<String>,
    /// The device's Ethernet address when it was opened.
    #[serde(skip)]
    pub mac: Option<Mac>,
    /// The device's own addresses when it was opened.
    #[serde(skip)]
    pub addresses: Vec<IpAddr>,
}

/// A slice as a port sees it while opening its queues.
pub(crate) struct Seat<'plan> {
    pub plan: &'plan SlicePlan,
    pub stock: Stock,
    umems: xdp::Umems,
}

impl<'plan> Seat<'plan> {
    pub fn new(plan: &'plan SlicePlan, stock: Stock) -> Self {
        Seat { plan, stock, umems: xdp::Umems::new() }
    }
}

/// A kind of port, before its queues are open.
trait Backend {
    /// The buffers that the queues of one slice may keep.
    fn buffers(&self, _slice: usize, _slices: usize) -> PoolSize {
        PoolSize::default()
    }

    fn open(self: Box<Self>, seats: &mut [Seat<'_>], host: &Host) -> Result<Opened>;
}

struct Opened {
    backend: &'static str,
    mode: &'static str,
    notes: Vec<String>,
    queue_count: usize,
    /// For each slice at least one. The slice sends on the first, and receives on all.
    queues: Vec<Vec<Box<dyn Queue>>>,
    classifier: Option<classifier::Classifier>,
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
    /// It has frames whenever they are asked for, so it waits for the outputs and loses none.
    OnDemand,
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

    fn source(&self) -> Source<'_>;

    /// Whether it must be looked at on a timer and not polled, mostly for want of buffers.
    fn starved(&self) -> bool {
        false
    }

    fn counts(&mut self) -> PortCounts;

    /// Buffers that it has, other than packets that it has yet to send.
    fn empty_buffers(&self) -> usize {
        0
    }

    /// Gives back all buffers; frames that never left are dropped for `reason`.
    fn close(mut self: Box<Self>, _reason: &'static str, _stock: &mut Stock) -> PortCounts {
        self.counts()
    }
}
