//! Looking at frames inside a run, for `ctl trace` and `ctl capture`.
//!
//! Each thread gets a [`Probe`], which writes events into rings that the [`Watch`] reads. A probe
//! never waits: what does not fit is lost, and counted.

pub mod trace;

use crate::{Filter, Frame, Time};
use netslice_wire::capture::Record;
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

const EVENTS: usize = 1 << 14;
const BYTES: usize = 4 << 20;
/// Enough of a traced frame to describe it.
const HEADERS: usize = 256;
pub const MAX_TRACED: u16 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// This many frames, wherever they go.
    Trace(u16),
    Edge(usize),
    Drops,
}

pub struct Job {
    subject: Subject,
    filter: Option<Filter>,
    /// A traced frame's number is above this by at most their count. Others are from earlier traces.
    base: u16,
    traced: AtomicU16,
    /// Frames that came before this are not traced, since their first steps were not seen.
    since: AtomicU64,
    lost: AtomicU64,
}

impl Job {
    pub fn new(subject: Subject, filter: Option<Filter>) -> Self {
        static JOBS: AtomicU16 = AtomicU16::new(0);
        let base = JOBS.fetch_add(1, Relaxed) % (u16::MAX / MAX_TRACED) * MAX_TRACED;
        Job {
            subject,
            filter,
            base,
            traced: AtomicU16::new(0),
            since: AtomicU64::new(u64::MAX),
            lost: AtomicU64::new(0),
        }
    }

    fn matches(&self, frame: &Frame) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches(frame, frame.len()))
    }

    /// The number of a frame in this trace, from 1.
    fn number(&self, frame: &Frame) -> Option<u16> {
        frame.trace().checked_sub(self.base).filter(|number| (1..=MAX_TRACED).contains(number))
    }

    fn next_number(&self, frame: &Frame, most: u16, from_port: bool) -> Option<u16> {
        let since = self.since.load(Relaxed);
        let is_new = since != u64::MAX && (from_port || frame.timestamp().as_nanos() >= since);
        let next = |traced| (traced < most && is_new && self.matches(frame)).then_some(traced + 1);
        self.traced.fetch_update(Relaxed, Relaxed, next).ok().map(|before| before + 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Edge(usize),
    /// By a stage, or by the runtime.
    Dropped(Option<usize>, &'static str),
    Consumed(Option<usize>),
    Sent(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub step: Step,
    pub time: Time,
    /// For a trace.
    pub number: u16,
    pub record: Record,
    /// How many of the frame's bytes come with it.
    len: usize,
}

pub struct Probe {
    job: Arc<Job>,
    events: Producer<Event>,
    bytes: Producer<u8>,
    /// The stage that is at work.
    pub stage: Option<usize>,
    /// For each frame that a port is being offered, its number if it is traced.
    offered: Vec<Option<u16>>,
}

impl Probe {
    fn note(&mut self, step: Step, number: u16, mut record: Record, frame: &[u8]) {
        let bytes = &frame[..frame.len().min(if number == 0 { usize::MAX } else { HEADERS })];
        record.missing = record.missing.saturating_add((frame.len() - bytes.len()) as u32);
        let event = Event { step, time: Time::now(), number, record, len: bytes.len() };
        if self.events.is_full() || self.bytes.push_entire_slice(bytes).is_err() {
            self.job.lost.fetch_add(1, Relaxed);
        } else {
            let _ = self.events.push(event);
        }
    }

    #[cold]
    pub fn crossing(&mut self, edge: usize, from_port: bool, frames: &mut [Frame]) {
        for frame in frames {
            let number = match self.job.subject {
                Subject::Edge(wanted) if wanted == edge => self.job.matches(frame).then_some(0),
                Subject::Trace(most) => self.job.number(frame).or_else(|| {
                    self.job
                        .next_number(frame, most, from_port)
                        .inspect(|number| frame.set_trace(self.job.base + number))
                }),
                _ => return,
            };
            number
                .into_iter()
                .for_each(|number| self.note(Step::Edge(edge), number, frame.record(), frame));
        }
    }

    #[cold]
    pub fn dropped(&mut self, frame: &Frame, reason: &'static str) {
        let number = match self.job.subject {
            Subject::Drops => self.job.matches(frame).then_some(0),
            Subject::Trace(most) => {
                self.job.number(frame).or_else(|| self.job.next_number(frame, most, false))
            }
            Subject::Edge(_) => None,
        };
        if let Some(number) = number {
            self.offered.iter_mut().find(|offered| **offered == Some(number)).map(Option::take);
            self.note(Step::Dropped(self.stage, reason), number, frame.record(), frame);
        }
    }

    #[cold]
    pub fn consumed(&mut self, frame: &Frame) {
        if let Some(number) = self.job.number(frame) {
            self.note(Step::Consumed(self.stage), number, frame.record(), &[]);
        }
    }

    #[cold]
    pub fn offering(&mut self, frames: &[Frame]) {
        self.offered.extend(frames.iter().map(|frame| self.job.number(frame)));
    }

    /// Says that `port` has taken the first `count` of the frames that it was offered.
    #[cold]
    pub fn taken(&mut self, port: usize, count: usize) {
        for index in 0..count.min(self.offered.len()) {
            if let Some(number) = self.offered[index] {
                self.note(Step::Sent(port), number, Record::default(), &[]);
            }
        }
        self.offered.clear();
    }
}

/// The reading end of all probes.
pub struct Watch {
    job: Arc<Job>,
    rings: Vec<(String, Consumer<Event>, Consumer<u8>)>,
    threads: usize,
    frame: Vec<u8>,
    /// Whether the run is over, so that nothing more will come.
    pub ended: bool,
}

impl Watch {
    pub fn new(job: Job) -> Self {
        Watch { job: Arc::new(job), rings: Vec::new(), threads: 0, frame: Vec::new(), ended: false }
    }

    pub fn probe(&mut self, name: String, thread: usize) -> Box<Probe> {
        let events = RingBuffer::new(EVENTS);
        let bytes = RingBuffer::new(BYTES);
        self.rings.push((name, events.1, bytes.1));
        self.threads = self.threads.max(thread + 1);
        let job = Arc::clone(&self.job);
        let offered = Vec::with_capacity(4096);
        Box::new(Probe { job, events: events.0, bytes: bytes.0, stage: None, offered })
    }

    /// Says that all probes are in place.
    pub fn begin(&self) {
        self.job.since.fetch_min(Time::now().as_nanos(), Relaxed);
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn lost(&self) -> u64 {
        self.job.lost.load(Relaxed)
    }

    /// Calls `show` with each event that is waiting, its thread and its bytes. Returns how many.
    pub fn read(&mut self, mut show: impl FnMut(Event, &str, &[u8])) -> usize {
        let mut count = 0;
        for (thread, events, bytes) in &mut self.rings {
            for event in events.read_chunk(events.slots()).into_iter().flatten() {
                self.frame.resize(event.len, 0);
                let _ = bytes.pop_entire_slice(&mut self.frame);
                show(event, thread, &self.frame);
                count += 1;
            }
        }
        count
    }
}
