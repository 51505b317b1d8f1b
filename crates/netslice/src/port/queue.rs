//! What a slice needs from a back end: queues that receive and transmit batches of frames.

use super::Peers;
use super::pcap::CaptureQueue;
use crate::flow_offload::RingProgress;
use crate::frame::{CountedPool, Frame, Offloads};
use crate::{PortCounts, Time};
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// One RX and TX queue of a port. Only one slice uses it.
pub trait Queue: Send {
    /// Asked once, when the queue has been opened.
    fn capabilities(&self) -> Capabilities;

    /// Appends up to `limit` frames to `out`.
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    );

    /// Takes as many frames from the front of `frames` as it has room for.
    ///
    /// Returns how many entries are still in flight on its TX ring. Until that is zero, the slice
    /// calls again, with or without frames.
    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize;

    fn rx_state(&self) -> RxState<'_>;

    fn stats(&mut self) -> QueueStats;

    /// How far its RX ring has been read, if offloaded flows have to know that.
    fn progress(&mut self) -> Option<&mut RingProgress> {
        None
    }

    /// Asks the sender to wake the slice, which is about to sleep. A queue that the kernel fills
    /// needs no such request. New frames are to wake the slice only if it `wants_frames`.
    ///
    /// Returns when to poll again even without a wake-up.
    fn arm_wakeup(&mut self, _wants_frames: bool) -> Option<Duration> {
        None
    }

    /// Gives back all buffers, and returns the final counts. Frames that never left are dropped
    /// for `reason`.
    fn close(mut self: Box<Self>, _reason: &'static str, _pool: &mut CountedPool) -> PortCounts {
        self.stats().counts
    }
}

/// A queue in memory that is shared with other processes. It also has to return their buffers, and
/// to notice when they come and go.
pub trait SharedMemoryQueue: Queue {
    /// The work of each turn, whether or not the queue is received from. Some of it is batched over
    /// several turns.
    fn poll(&mut self, now: Time, pool: &mut CountedPool);

    /// Does at once what [`poll`](Self::poll) would leave to later turns.
    fn flush(&mut self, pool: &mut CountedPool);

    /// Undoes [`arm_wakeup`](Queue::arm_wakeup) once the slice is awake.
    fn disarm_wakeup(&mut self, pool: &mut CountedPool);

    fn peers(&self) -> Peers;

    /// Disconnects, in place of [`close`](Queue::close). The queue stays, because it has to count
    /// the peer's frames that stages still hold.
    fn hang_up(&mut self, pool: &mut CountedPool);
}

/// The queues that one slice has of one port. It transmits on the first, and receives on all.
pub enum Queues {
    Plain(Vec<Box<dyn Queue>>),
    SharedMemory(Box<dyn SharedMemoryQueue>),
    /// A file that is being written. It takes frames of any size, and also records losses.
    Capture(Box<CaptureQueue>),
}

impl Queues {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Queues::Plain(queues) => queues.len(),
            Queues::SharedMemory(_) | Queues::Capture(_) => 1,
        }
    }

    /// The queue at `index`, which must be below [`len`](Self::len).
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut dyn Queue {
        match self {
            Queues::Plain(queues) => &mut *queues[index],
            Queues::SharedMemory(queue) => &mut **queue,
            Queues::Capture(queue) => &mut **queue,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Queue> {
        (0..self.len()).map(move |index| -> &dyn Queue {
            match self {
                Queues::Plain(queues) => &*queues[index],
                Queues::SharedMemory(queue) => &**queue,
                Queues::Capture(queue) => &**queue,
            }
        })
    }
}

/// What never changes about an open queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// The offload state that it can transmit as it is.
    pub tx_offloads: Offloads,
    /// Whether it can also transmit a super-frame that is inside a UDP tunnel.
    pub sends_tunnels: bool,
    /// Whether no received frame ever has an offload state.
    pub rx_is_plain: bool,
    /// How long after its arrival a frame is sure to be visible in the RX ring.
    pub rx_delay: Duration,
}

impl Capabilities {
    pub fn new(tx_offloads: Offloads) -> Self {
        Capabilities { tx_offloads, ..Capabilities::default() }
    }
}

/// What a queue stamps on the frames that it receives.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub port: u16,
    pub time: Time,
    pub mtu: usize,
}

/// How a slice finds out that a queue has frames.
pub struct RxState<'queue> {
    pub source: RxSource<'queue>,
    /// Whether the queue has to be polled on a timer, since its descriptor is of no use for now.
    /// That is mostly for want of buffers.
    pub starved: bool,
}

impl<'queue> From<RxSource<'queue>> for RxState<'queue> {
    fn from(source: RxSource<'queue>) -> Self {
        RxState { source, starved: false }
    }
}

/// Where a queue's frames come from.
pub enum RxSource<'queue> {
    /// The queue receives nothing.
    TxOnly,
    /// Frames come whether we are ready or not. The RX ring holds `capacity` of them.
    Wire { readable: BorrowedFd<'queue>, capacity: usize },
    /// Another process sends frames through shared memory. A `lossless` one waits for room.
    Peer { readable: BorrowedFd<'queue>, capacity: usize, lossless: bool },
    /// A file or the like, which gives frames when asked. Unless it is `ready` now, it wakes the
    /// slice when it is.
    OnDemand { ready: bool },
    /// A file that has been read to its end.
    Ended,
}

#[derive(Clone, Copy, Default)]
pub struct QueueStats {
    pub counts: PortCounts,
    /// The buffers that the queue has and that hold no unsent packet, less those borrowed from a
    /// peer. The account needs this to tell how many frames are held.
    pub idle_buffers: isize,
}

impl From<PortCounts> for QueueStats {
    fn from(counts: PortCounts) -> Self {
        QueueStats { counts, idle_buffers: 0 }
    }
}
