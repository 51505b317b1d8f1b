//! Recording what happens to frames inside a run, for `ctl trace` and `ctl capture`.
//!
//! Each thread gets a [`Probe`], which writes events into rings that a [`ProbeReader`] empties. A
//! probe never waits: an event that does not fit is lost, and counted.

use super::Frame;
use crate::Time;
use netslice_wire::capture::Record;
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

const EVENT_RING: usize = 1 << 14;
const BYTE_RING: usize = 4 << 20;
/// Enough of a traced frame to describe its headers.
const TRACE_SNAP_LEN: usize = 256;
pub const MAX_TRACED: u16 = 10_000;
/// The trace number of the events of a capture, which follows no frame.
const UNTRACED: u16 = 0;
const NOT_STARTED: u64 = u64::MAX;

/// What the probes record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// Every step of this many frames.
    Trace(u16),
    /// The frames that cross this edge.
    Edge(usize),
    /// The frames that are dropped.
    Drops,
}

pub type FrameFilter = Box<dyn Fn(&Frame) -> bool + Send + Sync>;

/// One trace or capture, as all its probes share it.
pub struct ProbeJob {
    subject: Subject,
    filter: FrameFilter,
    /// A traced frame carries its number plus this, which tells it from frames of earlier traces.
    base: u16,
    traced: AtomicU16,
    /// Frames from before this time are not traced, because their first steps were not seen.
    started: AtomicU64,
    lost: AtomicU64,
}

impl ProbeJob {
    pub fn new(subject: Subject, filter: FrameFilter) -> Self {
        static JOBS: AtomicU16 = AtomicU16::new(0);
        let base = JOBS.fetch_add(1, Relaxed) % (u16::MAX / MAX_TRACED) * MAX_TRACED;
        ProbeJob {
            subject,
            filter,
            base,
            traced: AtomicU16::new(0),
            started: AtomicU64::new(NOT_STARTED),
            lost: AtomicU64::new(0),
        }
    }

    /// The number of a frame in this trace, counted from 1.
    fn number(&self, frame: &Frame) -> Option<u16> {
        frame.trace().checked_sub(self.base).filter(|number| (1..=MAX_TRACED).contains(number))
    }

    /// Gives a frame the next number, if it is one of the first `limit` that match.
    fn assign_number(&self, frame: &Frame, limit: u16, from_port: bool) -> Option<u16> {
        let started = self.started.load(Relaxed);
        let is_new = from_port || frame.timestamp().as_nanos() >= started;
        if started == NOT_STARTED || !is_new {
            return None;
        }
        let next = |traced| (traced < limit && (self.filter)(frame)).then_some(traced + 1);
        let before = self.traced.fetch_update(Relaxed, Relaxed, next).ok()?;
        Some(before + 1)
    }
}

/// What happened to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Edge(usize),
    /// With the stage that did it, or `None` for the runtime.
    Dropped(Option<usize>, &'static str),
    Consumed(Option<usize>),
    /// With the port.
    Sent(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub step: Step,
    pub time: Time,
    /// The frame's number in a trace.
    pub number: u16,
    pub record: Record,
    /// How many of the frame's bytes are in the byte ring.
    len: usize,
}

/// One thread's end of a job.
pub struct Probe {
    job: Arc<ProbeJob>,
    events: Producer<Event>,
    bytes: Producer<u8>,
    /// The stage that is running, to which drops are attributed.
    pub stage: Option<usize>,
    /// For each frame that a queue is being offered, its number if it is traced.
    offered: Vec<Option<u16>>,
}

impl Probe {
    fn record(&mut self, step: Step, number: u16, mut record: Record, frame: &[u8]) {
        let snap_len = if number == UNTRACED { usize::MAX } else { TRACE_SNAP_LEN };
        let bytes = &frame[..frame.len().min(snap_len)];
        record.missing = record.missing.saturating_add((frame.len() - bytes.len()) as u32);
        let event = Event { step, time: Time::now(), number, record, len: bytes.len() };
        if self.events.is_full() || self.bytes.push_entire_slice(bytes).is_err() {
            self.job.lost.fetch_add(1, Relaxed);
        } else {
            let _ = self.events.push(event);
        }
    }

    #[cold]
    pub fn on_edge(&mut self, edge: usize, from_port: bool, frames: &mut [Frame]) {
        for frame in frames {
            let number = match self.job.subject {
                Subject::Edge(wanted) if wanted == edge => {
                    (self.job.filter)(frame).then_some(UNTRACED)
                }
                Subject::Trace(limit) => self.job.number(frame).or_else(|| {
                    let number = self.job.assign_number(frame, limit, from_port)?;
                    frame.set_trace(self.job.base + number);
                    Some(number)
                }),
                _ => return,
            };
            if let Some(number) = number {
                self.record(Step::Edge(edge), number, frame.record(), frame);
            }
        }
    }

    #[cold]
    pub fn on_drop(&mut self, frame: &Frame, reason: &'static str) {
        let number = match self.job.subject {
            Subject::Drops => (self.job.filter)(frame).then_some(UNTRACED),
            Subject::Trace(limit) => {
                self.job.number(frame).or_else(|| self.job.assign_number(frame, limit, false))
            }
            Subject::Edge(_) => None,
        };
        let Some(number) = number else { return };
        // A frame that the queue itself drops must not be reported as sent too.
        if let Some(offered) = self.offered.iter_mut().find(|offered| **offered == Some(number)) {
            *offered = None;
        }
        self.record(Step::Dropped(self.stage, reason), number, frame.record(), frame);
    }

    #[cold]
    pub fn on_consume(&mut self, frame: &Frame) {
        if let Some(number) = self.job.number(frame) {
            self.record(Step::Consumed(self.stage), number, frame.record(), &[]);
        }
    }

    /// Notes the frames that a queue is about to be offered, since those that it takes are gone.
    #[cold]
    pub fn before_transmit(&mut self, frames: &[Frame]) {
        self.offered.extend(frames.iter().map(|frame| self.job.number(frame)));
    }

    /// Records that `port` has taken the first `count` of the frames that it was offered.
    #[cold]
    pub fn after_transmit(&mut self, port: usize, count: usize) {
        for index in 0..count.min(self.offered.len()) {
            if let Some(number) = self.offered[index] {
                self.record(Step::Sent(port), number, Record::default(), &[]);
            }
        }
        self.offered.clear();
    }
}

struct ThreadRings {
    name: String,
    events: Consumer<Event>,
    bytes: Consumer<u8>,
}

/// The reading end of all the probes of a job.
pub struct ProbeReader {
    job: Arc<ProbeJob>,
    rings: Vec<ThreadRings>,
    threads: usize,
    frame: Vec<u8>,
    /// Whether the run is over, so that no more events will come.
    pub run_has_ended: bool,
}

impl ProbeReader {
    pub fn new(job: ProbeJob) -> Self {
        ProbeReader {
            job: Arc::new(job),
            rings: Vec::new(),
            threads: 0,
            frame: Vec::new(),
            run_has_ended: false,
        }
    }

    pub fn new_probe(&mut self, thread: usize, name: String) -> Box<Probe> {
        let (events, event_reader) = RingBuffer::new(EVENT_RING);
        let (bytes, byte_reader) = RingBuffer::new(BYTE_RING);
        self.rings.push(ThreadRings { name, events: event_reader, bytes: byte_reader });
        self.threads = self.threads.max(thread + 1);
        let job = Arc::clone(&self.job);
        Box::new(Probe { job, events, bytes, stage: None, offered: Vec::with_capacity(4096) })
    }

    /// Starts a trace. Call this once every thread has its probe.
    pub fn start(&self) {
        self.job.started.fetch_min(Time::now().as_nanos(), Relaxed);
    }

    /// How many threads have a probe.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn lost(&self) -> u64 {
        self.job.lost.load(Relaxed)
    }

    /// Calls `show` with each event that is waiting, its thread and its bytes. Returns how many.
    pub fn read(&mut self, mut show: impl FnMut(Event, &str, &[u8])) -> usize {
        let mut count = 0;
        for ThreadRings { name, events, bytes } in &mut self.rings {
            for event in events.read_chunk(events.slots()).into_iter().flatten() {
                self.frame.resize(event.len, 0);
                let _ = bytes.pop_entire_slice(&mut self.frame);
                show(event, name, &self.frame);
                count += 1;
            }
        }
        count
    }
}
