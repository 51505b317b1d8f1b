//! A stage's whole view of the world.

use super::Stock;
use crate::account::reason;
use crate::{Batch, Error, Frame, Time};
use netslice_wire::Mac;

/// Frames on their way to a port, and what the stage may know about it.
pub(crate) struct Output {
    pub frames: Batch,
    pub room: usize,
    pub mtu: usize,
    pub mac: Option<Mac>,
    /// The stage wants nothing from this port for now.
    pub paused: bool,
}

/// A stage's time, buffers, outputs and counters. Output *n* is port *n*.
pub struct Context {
    pub(crate) outputs: Vec<Output>,
    /// Frames for each slice; empty unless the stage asked to hand frames off.
    pub(crate) handed: Vec<Batch>,
    pub(crate) stock: Stock,
    pub(crate) now: Time,
    pub(crate) input: usize,
    pub(crate) wake: Time,
    pub(crate) awaited_output: Option<usize>,
    pub(crate) done: bool,
    pub(crate) failure: Option<Error>,
    slice: usize,
    slices: usize,
}

impl Context {
    pub(crate) fn new(stock: Stock, ports: usize, slice: usize, slices: usize) -> Self {
        // With room for the whole pool, an output never has to grow.
        let frames = || Batch::with_capacity(stock.pool.size().frames());
        let output = |_| Output { frames: frames(), room: 0, mtu: 1500, mac: None, paused: false };
        Context {
            outputs: (0..ports).map(output).collect(),
            handed: Vec::new(),
            stock,
            now: Time::default(),
            input: 0,
            wake: Time::NEVER,
            awaited_output: None,
            done: false,
            failure: None,
            slice,
            slices,
        }
    }

    /// The time, read once for each turn of the loop.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    /// The index of this slice.
    #[inline]
    pub fn slice(&self) -> usize {
        self.slice
    }

    /// How many slices there are.
    #[inline]
    pub fn slices(&self) -> usize {
        self.slices
    }

    /// The port that the current batch arrived on.
    #[inline]
    pub fn input(&self) -> usize {
        self.input
    }

    /// How many outputs there are.
    #[inline]
    pub fn outputs(&self) -> usize {
        self.outputs.len()
    }

    /// The other side of a bump in the wire: ports pair up as 0 and 1, 2 and 3, and so on. A port
    /// without a partner is its own opposite.
    #[inline]
    pub fn opposite(&self) -> usize {
        (self.input ^ 1).min(self.outputs.len().saturating_sub(1))
    }

    /// The MTU of an output.
    pub fn mtu(&self, output: usize) -> usize {
        self.outputs.get(output).map_or(0, |output| output.mtu)
    }

    /// The Ethernet address that an output's device had when it was opened.
    pub fn mac(&self, output: usize) -> Option<Mac> {
        self.outputs.get(output)?.mac
    }

    /// Sends a frame. If the port cannot take it, it is dropped and counted.
    #[inline]
    pub fn send(&mut self, output: usize, frame: Frame) {
        match self.outputs.get_mut(output) {
            Some(output) => output.frames.push(frame),
            None => self.discard(frame, reason::NO_SUCH_OUTPUT),
        }
    }

    /// Sends a whole batch, at almost no cost for each frame.
    #[inline]
    pub fn send_all(&mut self, output: usize, batch: &mut Batch) {
        match self.outputs.get_mut(output) {
            Some(output) => output.frames.0.append(&mut batch.0),
            None => self.discard_all(batch, reason::NO_SUCH_OUTPUT),
        }
    }

    /// How many more frames `output` takes in this turn without loss; none while its link is down.
    /// For stages that can wait, such as a generator.
    #[inline]
    pub fn room(&self, output: usize) -> usize {
        self.outputs.get(output).map_or(0, |out| out.room.saturating_sub(out.frames.len()))
    }

    /// Gives a frame to the instance of this stage on `slice`. See [`Needs::hands_off`](crate::Needs::hands_off).
    #[inline]
    pub fn hand_to(&mut self, slice: usize, frame: Frame) {
        match self.handed.get_mut(slice) {
            Some(frames) => frames.push(frame),
            None => self.discard(frame, reason::NO_SUCH_OUTPUT),
        }
    }

    /// Drops a frame, and counts it under `reason`, such as `"no_route"`.
    #[inline]
    pub fn discard(&mut self, frame: Frame, reason: &'static str) {
        self.stock.discard(frame, reason);
    }

    /// Drops a whole batch, and counts it under `reason`.
    #[inline]
    pub fn discard_all(&mut self, batch: &mut Batch, reason: &'static str) {
        self.stock.discard_all(batch.drain(), reason);
    }

    /// Ends a frame that has served its purpose.
    #[inline]
    pub fn consume(&mut self, frame: Frame) {
        self.stock.consume(frame);
    }

    /// A new frame of `len` bytes, or `None` if the pool has no buffer for it.
    ///
    /// The bytes are left over from earlier packets, so write them all.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Option<Frame> {
        let mut frame = self.stock.create(len)?;
        frame.set_timestamp(self.now);
        Some(frame)
    }

    /// A new frame with the given bytes.
    #[inline]
    pub fn create(&mut self, bytes: &[u8]) -> Option<Frame> {
        let mut frame = self.alloc(bytes.len())?;
        frame.copy_from_slice(bytes);
        Some(frame)
    }

    /// A copy of a frame, with its port, timestamp, mark and offload state.
    #[inline]
    pub fn duplicate(&mut self, frame: &Frame) -> Option<Frame> {
        let mut copy = self.create(frame)?;
        copy.inherit(frame);
        Some(copy)
    }

    /// Adds to a counter of the stage's own, which the summary shows.
    #[inline]
    pub fn count(&mut self, name: &'static str, count: u64) {
        self.stock.counters.add(name, count);
    }

    /// Asks for one call of [`Stage::timer`](crate::Stage::timer) at `time`. Of several requests
    /// the earliest holds, and the call clears them all.
    #[inline]
    pub fn wake_at(&mut self, time: Time) {
        self.wake = self.wake.min(time);
    }

    /// Asks for one call of [`Stage::timer`](crate::Stage::timer) once `output` has
    /// [`room`](Self::room).
    #[inline]
    pub fn wake_on_room(&mut self, output: usize) {
        self.awaited_output = Some(output);
    }

    /// Stops or resumes receiving from `port`. A file then waits, and the run does not end with it
    /// until it is resumed; a wire fills its ring.
    #[inline]
    pub fn set_paused(&mut self, port: usize, paused: bool) {
        self.outputs.get_mut(port).into_iter().for_each(|port| port.paused = paused);
    }

    /// Says that this instance has nothing more to do. The run ends when all have said so.
    pub fn done(&mut self) {
        self.done = true;
    }

    /// Ends the whole run with an error, for what the stage cannot go on without.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.done = true;
    }

    #[inline]
    pub(crate) fn next_wake(&self) -> Time {
        match self.awaited_output {
            Some(output) if self.room(output) > 0 => self.now,
            _ => self.wake,
        }
    }
}
