//! A source with a thread of its own: code that may block, and that feeds frames into slice 0.

use super::pcap::FileStatus;
use super::{
    Arrival, Backend, Capabilities, Driver, Host, LARGE_BURST, Opened, PortSpec, Queue, QueueStats,
    RxSource, RxState, SliceResources,
};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Frame, Offloads};
use crate::sys::run_signals::RunSignals;
use crate::sys::wakeup;
use crate::{Error, ErrorKind, Result};
use rtrb::{Consumer, Producer, RingBuffer};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const FRAMES: usize = 4096;
const BYTES: usize = 1 << 20;
/// The bounds of the exponential backoff while the rings are full.
const MIN_BACKOFF: Duration = Duration::from_micros(20);
const MAX_BACKOFF: Duration = Duration::from_millis(5);

/// The function of a source, which waits here until its port is opened.
pub type SourceFn = Arc<Mutex<Option<Box<dyn FnOnce(&mut Feed) -> Result<()> + Send>>>>;

/// Where a [source](PortSpec::source) puts its frames.
pub struct Feed {
    name: String,
    lengths: Producer<usize>,
    bytes: Producer<u8>,
    asleep: Arc<AtomicU64>,
    signals: Arc<RunSignals>,
}

impl Feed {
    /// Sends a copy of `frame`, and waits if the graph is behind. Fails once the run has ended,
    /// which is the sign to return, or if the frame is longer than [`Frame::MAX_LEN`].
    pub fn send(&mut self, frame: &[u8]) -> Result<()> {
        if frame.len() > Frame::MAX_LEN {
            return Err(Error::new(&self.name, format!("a frame has {} bytes", frame.len()))
                .fix(format!("keep each within {}", Frame::MAX_LEN)));
        }
        let mut pause = MIN_BACKOFF;
        while !self.has_ended() {
            if !self.lengths.is_full() && self.bytes.push_entire_slice(frame).is_ok() {
                let _ = self.lengths.push(frame.len());
                if wakeup::needs_wakeup(&*self.asleep) {
                    self.signals.wakers[0].wake();
                }
                return Ok(());
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(MAX_BACKOFF);
        }
        Err(Error::new(&self.name, "the run has ended").with_kind(ErrorKind::Stopped))
    }

    /// Whether the run has ended. A source that waits for something else should check now and then.
    pub fn has_ended(&self) -> bool {
        self.lengths.is_abandoned()
    }
}

/// The driver of a [source](PortSpec::source).
pub struct ThreadedSource {
    pub spec: PortSpec,
    pub function: SourceFn,
}

impl Driver for ThreadedSource {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let ThreadedSource { spec, function } = *self;
        let function = function.lock().unwrap_or_else(PoisonError::into_inner).take();
        let function = function.ok_or_else(|| Error::new(&spec, "a source runs only once"))?;
        let (lengths, rx_lengths) = RingBuffer::new(FRAMES);
        let (bytes, rx_bytes) = RingBuffer::new(BYTES);
        let asleep = Arc::default();
        let name = spec.to_string();
        let signals = Arc::clone(&resources[0].signals);
        let mut feed = Feed { name, lengths, bytes, asleep: Arc::clone(&asleep), signals };
        let run = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| function(&mut feed)));
            let outcome = outcome.unwrap_or_else(|_| {
                Err(Error::new(&feed.name, "it panicked").with_kind(ErrorKind::Panicked))
            });
            let signals = Arc::clone(&feed.signals);
            if let Err(error) = outcome
                && !feed.has_ended()
            {
                signals.fail(error);
            }
            drop(feed);
            signals.wakers[0].wake();
        };
        // The thread is not joined, because it may be blocked in a call that we cannot end.
        std::thread::Builder::new()
            .name(spec.to_string().replace('\0', ""))
            .spawn(run)
            .or_explain(&spec, "start a thread")?;
        let mut rings = Some(FeedRings { lengths: rx_lengths, bytes: rx_bytes, asleep });
        let queues = resources
            .iter()
            .map(|_| FeedQueue { rings: rings.take(), counts: PortCounts::default() });
        let opened =
            Opened::new(Backend::Source, "thread", "batch").with_one_queue_each(queues.collect());
        Ok(Opened { file: Some(Arc::<FileStatus>::default()), queue_count: 1, ..opened })
    }
}

/// Slice 0's end of a [`Feed`].
struct FeedRings {
    lengths: Consumer<usize>,
    bytes: Consumer<u8>,
    asleep: Arc<AtomicU64>,
}

struct FeedQueue {
    /// Only slice 0 has these.
    rings: Option<FeedRings>,
    counts: PortCounts,
}

impl Queue for FeedQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let Some(FeedRings { lengths, bytes, .. }) = &mut self.rings else { return };
        let mut large = 0;
        for _ in 0..limit {
            if large >= LARGE_BURST {
                break;
            }
            let Ok(&len) = lengths.peek() else { break };
            let Some(mut frame) = pool.buffers.alloc(len) else { break };
            let _ = lengths.pop();
            let _ = bytes.pop_entire_slice(&mut frame);
            frame.set_origin(arrival.port, arrival.time);
            large += usize::from(frame.is_large());
            self.counts.count_received(frame.len());
            out.push(frame);
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        pool.discard_all(frames.drain(..), reason::READ_ONLY);
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn rx_state(&self) -> RxState<'_> {
        let Some(FeedRings { lengths, .. }) = &self.rings else { return RxSource::TxOnly.into() };
        let ended = lengths.is_abandoned();
        fence(Ordering::Acquire);
        if ended && lengths.is_empty() {
            RxSource::Ended.into()
        } else {
            RxSource::OnDemand { ready: !lengths.is_empty() }.into()
        }
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        if wants_frames && let Some(rings) = &self.rings {
            wakeup::arm(&*rings.asleep);
        }
        None
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }
}
