//! Running a stage in a test: no privilege, no thread, and virtual time.

use super::{Context, FlowKeySlot, Offloads, Stage, Status, Stock, deliver, fire_timer};
use crate::account::{Account, PortCounts};
use crate::frame::{Pool, PoolSize};
use crate::{Batch, Error, Frame, Result, Time};
use netslice_wire::Offload;
use std::time::Duration;

const POOL: PoolSize = PoolSize { small: 2048, large: 16 };
const ROOM: usize = 64;
/// What a turn takes, so that a stage that always asks to be woken at once still sees time pass.
const TURN: Duration = Duration::from_micros(1);
/// 2001-09-09: far from zero, as real times are.
const START: Time = Time::from_nanos(1_000_000_000_000_000_000);

/// Drives one instance of a stage as the runtime would, and records what it sends.
///
/// Its ports are wires: what comes out is segmented and has finished checksums.
///
/// ```
/// use netslice::{Batch, Context, Harness, Stage, wire::Builder};
///
/// struct Wire;
/// impl Stage for Wire {
///     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
///         cx.send_all(cx.opposite(), batch);
///     }
/// }
///
/// let packet = Builder::udp("198.18.0.1:1".parse()?, "198.19.0.1:2".parse()?).build();
/// let mut harness = Harness::new(Wire, 2);
/// harness.push(0, &packet);
/// assert_eq!(harness.take(1), [packet]);
/// assert!(harness.account().balanced());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Harness<S> {
    stage: S,
    offloads: Offloads,
    flow_key: FlowKeySlot,
    cx: Context,
    counts: Vec<PortCounts>,
    sent: Vec<Vec<(Time, u32, Vec<u8>)>>,
}

impl<S: Stage> Harness<S> {
    /// Starts `stage` between `ports` ports. Panics if there is no memory for its pool.
    pub fn new(stage: S, ports: usize) -> Self {
        let needs = stage.needs();
        let pool = Pool::new(POOL + needs.held, 0, None).expect("memory for the harness's pool");
        let mut cx = Context::new(Stock::new(pool), ports);
        cx.now = START;
        cx.ports.iter_mut().for_each(|port| port.room = ROOM);
        cx.desk.handed.extend(needs.hands_off.then(Batch::default));
        let counts = vec![PortCounts::default(); ports];
        let sent = vec![Vec::new(); ports];
        let flow_key = FlowKeySlot::of(&needs);
        let mut harness = Harness { stage, offloads: needs.offloads, flow_key, cx, counts, sent };
        harness.call(S::start);
        harness.settle();
        harness
    }

    /// Lets one frame arrive on `port`.
    pub fn push(&mut self, port: usize, frame: &[u8]) {
        self.push_offloaded(port, frame, Offload::NONE);
    }

    /// Lets a super-frame, or a frame with an unfinished checksum, arrive on `port`.
    pub fn push_offloaded(&mut self, port: usize, frame: &[u8], offload: Offload) {
        self.arrive(port, [frame], |frame| frame.set_offload(offload));
    }

    /// Lets several frames arrive on `port` as one batch.
    pub fn push_batch(&mut self, port: usize, frames: &[impl AsRef<[u8]>]) {
        self.arrive(port, frames.iter().map(AsRef::as_ref), |_| {});
    }

    /// Lets one frame arrive on `port`, after `prepare` has set its timestamp, mark or the like.
    pub fn push_with(&mut self, port: usize, frame: &[u8], prepare: impl Fn(&mut Frame)) {
        self.arrive(port, [frame], prepare);
    }

    fn arrive<'a>(
        &mut self,
        port: usize,
        frames: impl IntoIterator<Item = &'a [u8]>,
        prepare: impl Fn(&mut Frame),
    ) {
        let mut batch = Batch::default();
        for bytes in frames {
            let Some(mut frame) = self.cx.stock.pool.alloc(bytes.len()) else {
                self.counts[port].missed += 1;
                continue;
            };
            frame.copy_from_slice(bytes);
            frame.set_origin(port as u16, self.cx.now);
            prepare(&mut frame);
            self.counts[port].count_received(bytes.len());
            self.cx.stock.adapt(frame, self.offloads, &mut batch.0);
        }
        if !batch.is_empty() {
            self.call(|stage, cx| deliver(stage, port, false, &mut batch, cx));
        }
        self.settle();
    }

    /// Lets time pass, jumping from one timer to the next.
    pub fn advance(&mut self, duration: Duration) {
        let end = self.cx.now + duration;
        let mut earliest = self.cx.now;
        while !self.cx.desk.done && self.cx.next_wake().max(earliest) <= end.min(Time::LATEST) {
            self.cx.now = self.cx.next_wake().max(earliest);
            self.call(|stage, cx| fire_timer(stage, cx));
            self.settle();
            earliest = self.cx.now + TURN;
        }
        self.cx.now = end;
    }

    /// Sends the stage a control command.
    pub fn command(&mut self, words: &[&str]) -> Result<String> {
        let answer = self.call(|stage, cx| stage.command(words, cx));
        self.settle();
        answer
    }

    /// Like [`command`](Self::command), with the answer as `netslice ctl --json` shows it.
    pub fn command_json(&mut self, words: &[&str]) -> Result<serde_json::Value> {
        self.cx.answer = None;
        let text = self.command(words)?;
        Ok(self.cx.answer.take().unwrap_or(text.into()))
    }

    /// What the stage reports in [`Stage::status`].
    pub fn status(&mut self) -> Status {
        let mut status = Status::default();
        self.call(|stage, cx| stage.status(&mut status, cx));
        self.settle();
        status
    }

    /// Ends the run with [`Stage::finish`].
    pub fn finish(&mut self) {
        self.call(S::finish);
        self.settle();
    }

    /// Sets the [`room`](Context::room) that `port` reports in each turn. Zero is a blocked port.
    pub fn set_room(&mut self, port: usize, room: usize) {
        self.cx.ports[port].room = room;
    }

    /// The frames sent on `port` since they were last taken.
    pub fn take(&mut self, port: usize) -> Vec<Vec<u8>> {
        self.take_timed(port).into_iter().map(|(_, frame)| frame).collect()
    }

    /// Like [`take`](Self::take), with the time at which each was sent.
    pub fn take_timed(&mut self, port: usize) -> Vec<(Time, Vec<u8>)> {
        self.sent[port].drain(..).map(|(time, _, frame)| (time, frame)).collect()
    }

    /// Like [`take`](Self::take), with each one's [mark](Frame::mark), for the next stage's harness.
    pub fn take_marked(&mut self, port: usize) -> Vec<(u32, Vec<u8>)> {
        self.sent[port].drain(..).map(|(_, mark, frame)| (mark, frame)).collect()
    }

    /// How many frames were dropped for `reason`.
    pub fn dropped(&mut self, reason: &str) -> u64 {
        self.account().dropped.get(reason).copied().unwrap_or(0)
    }

    /// The packet account so far.
    pub fn account(&mut self) -> Account {
        self.cx.stock.account(&self.counts, 0).0
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.cx.now
    }

    /// Whether the stage has called [`Context::done`].
    pub fn is_done(&self) -> bool {
        self.cx.desk.done
    }

    /// Whether the stage has [paused](Context::set_paused) `port`.
    pub fn is_paused(&self, port: usize) -> bool {
        self.cx.ports[port].paused
    }

    /// The error that the stage gave to [`Context::fail`].
    pub fn failure(&self) -> Option<&Error> {
        self.cx.failure.as_ref()
    }

    /// The stage, to look at its state.
    pub fn stage(&mut self) -> &mut S {
        &mut self.stage
    }

    fn call<T>(&mut self, work: impl FnOnce(&mut S, &mut Context) -> T) -> T {
        self.flow_key.swap_with_thread();
        let outcome = work(&mut self.stage, &mut self.cx);
        self.flow_key.swap_with_thread();
        outcome
    }

    fn settle(&mut self) {
        while let Some(handed) = self.cx.desk.handed.first_mut().filter(|frames| !frames.is_empty())
        {
            let mut frames = std::mem::take(handed);
            self.call(|stage, cx| deliver(stage, cx.desk.input, true, &mut frames, cx));
        }
        let Context { desk, stock, now, .. } = &mut self.cx;
        for (port, output) in desk.outputs.iter_mut().enumerate() {
            for frame in output.frames.drain() {
                let mut wire = Vec::new();
                stock.adapt(frame, Offloads::None, &mut wire);
                for frame in wire {
                    self.counts[port].count_sent(frame.len());
                    self.sent[port].push((*now, frame.mark(), frame.to_vec()));
                    stock.pool.free(frame);
                }
            }
        }
    }
}
