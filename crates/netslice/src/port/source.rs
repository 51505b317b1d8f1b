//! A source that owns its thread: code that may block, and that feeds frames into slice 0.

use super::pcap::FileStatus;
use super::{
    Arrival, Driver, Host, LARGE_BURST, Opened, PortSpec, Queue, RxSource, RxState, SliceResources,
};
use super::{Backend, Capabilities, QueueStats};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::Frame;
use crate::frame::{CountedPool, Offloads};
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
const RETRY: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(5));

/// The code of a source, until its port is opened.
pub type Body = Arc<Mutex<Option<Box<dyn FnOnce(&mut Feed) -> Result<()> + Send>>>>;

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
        let mut pause = RETRY.0;
        while !self.has_ended() {
            if !self.lengths.is_full() && self.bytes.push_entire_slice(frame).is_ok() {
                let _ = self.lengths.push(frame.len());
                if wakeup::needs_wakeup(&*self.asleep) {
                    self.signals.wakers[0].wake();
                }
                return Ok(());
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(RETRY.1);
        }
        Err(Error::new(&self.name, "the run has ended").with_kind(ErrorKind::Stopped))
    }

    /// Whether the run has ended. A source that waits for something else should look now and then.
    pub fn has_ended(&self) -> bool {
        self.lengths.is_abandoned()
    }
}

pub struct Threaded(pub PortSpec, pub Body);

impl Driver for Threaded {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let Threaded(spec, body) = *self;
        let body = body.lock().unwrap_or_else(PoisonError::into_inner).take();
        let body = body.ok_or_else(|| Error::new(&spec, "a source runs only once"))?;
        let lengths = RingBuffer::new(FRAMES);
        let bytes = RingBuffer::new(BYTES);
        let asleep = Arc::default();
        let name = spec.to_string();
        let signals = Arc::clone(&resources[0].signals);
        let mut feed =
            Feed { name, lengths: lengths.0, bytes: bytes.0, asleep: Arc::clone(&asleep), signals };
        let run = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut feed)));
            let outcome = outcome.unwrap_or_else(|_| {
                Err(Error::new(&feed.name, "it panicked").with_kind(ErrorKind::Panicked))
            });
            let signals = Arc::clone(&feed.signals);
            outcome
                .err()
                .filter(|_| !feed.has_ended())
                .into_iter()
                .for_each(|error| signals.fail(error));
            drop(feed);
            signals.wakers[0].wake();
        };
        // It is not joined, because it may be blocked in a call that we cannot end.
        std::thread::Builder::new()
            .name(spec.to_string().replace('\0', ""))
            .spawn(run)
            .or_explain(&spec, "start a thread")?;
        let mut rings = Some((lengths.1, bytes.1, asleep));
        let queues = resources
            .iter()
            .map(|_| FeedQueue { rings: rings.take(), counts: PortCounts::default() });
        let opened =
            Opened::new(Backend::Source, "thread", "batch").with_one_queue_each(queues.collect());
        Ok(Opened { file: Some(Arc::<FileStatus>::default()), queue_count: 1, ..opened })
    }
}

struct FeedQueue {
    rings: Option<(Consumer<usize>, Consumer<u8>, Arc<AtomicU64>)>,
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
        let (Some((lengths, bytes, _)), mut large) = (&mut self.rings, 0) else { return };
        for _ in 0..limit {
            let next = lengths.peek().ok().filter(|_| large < LARGE_BURST);
            let Some(mut frame) = next.and_then(|&len| pool.buffers.alloc(len)) else { break };
            let _ = (lengths.pop(), bytes.pop_entire_slice(&mut frame));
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
        let Some((lengths, ..)) = &self.rings else { return RxSource::TxOnly.into() };
        let ended = lengths.is_abandoned();
        fence(Ordering::Acquire);
        if ended && lengths.is_empty() {
            RxSource::Ended.into()
        } else {
            RxSource::OnDemand { ready: !lengths.is_empty() }.into()
        }
    }

    fn arm_wakeup(&mut self, listening: bool) -> Option<Duration> {
        self.rings.iter().filter(|_| listening).for_each(|(.., asleep)| wakeup::arm(&**asleep));
        None
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }
}
