//! Stages: the logic of a packet processor, with no socket and no clock.

mod context;
mod harness;
mod needs;
mod stock;
mod table;

pub use context::Context;
pub use harness::Harness;
pub use needs::{Needs, Offloads, Replication};
pub(crate) use stock::Stock;
pub use table::{Table, TableReader};

use crate::account::reason;
use crate::{Batch, Error, Result, Time};

/// The logic of a packet processor. Each slice runs an instance of its own.
///
/// A stage gets its time, buffers and counters from the [`Context`], so the same code runs on a
/// NIC and in the [`Harness`].
pub trait Stage: Send + 'static {
    /// Takes frames that arrived on [`cx.input()`](Context::input). Send, consume, discard or keep
    /// each; those left in the batch are dropped as `unhandled`.
    fn process(&mut self, batch: &mut Batch, cx: &mut Context);

    /// What the stage needs from the runtime. Asked once, before the ports are opened.
    fn needs(&self) -> Needs {
        Needs::new()
    }

    /// Called once on the slice's own CPU, before any frame. Large tables that are allocated here
    /// land on the right NUMA node.
    fn start(&mut self, _cx: &mut Context) {}

    /// Called when the time given to [`Context::wake_at`] has come, or the room awaited with
    /// [`Context::wake_on_room`].
    fn timer(&mut self, _cx: &mut Context) {}

    /// Takes frames from [`Context::hand_to`], in runs that arrived on the same port.
    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.process(batch, cx);
    }

    /// Answers a control command, between two batches.
    fn command(&mut self, words: &[&str], _cx: &mut Context) -> Result<String> {
        Err(Error::new(format!("`{}`", words.join(" ")), "this stage has no such command"))
    }

    /// Called once after the last frame. What is sent here still leaves; what is kept is `held`.
    fn finish(&mut self, _cx: &mut Context) {}
}

/// Calls `method` with frames from `input`, and drops what it leaves behind.
#[inline]
pub(crate) fn deliver<S: Stage>(
    method: impl FnOnce(&mut S, &mut Batch, &mut Context),
    stage: &mut S,
    input: usize,
    batch: &mut Batch,
    cx: &mut Context,
) {
    cx.input = input;
    method(stage, batch, cx);
    if !batch.is_empty() {
        cx.discard_all(batch, reason::UNHANDLED);
    }
}

/// Delivers frames from other slices. `run` is scratch space.
pub(crate) fn deliver_handed<S: Stage>(
    stage: &mut S,
    frames: &mut Batch,
    run: &mut Batch,
    cx: &mut Context,
) {
    let mut frames = frames.drain().peekable();
    while let Some(port) = frames.peek().map(crate::Frame::port) {
        run.0.extend(std::iter::from_fn(|| frames.next_if(|frame| frame.port() == port)));
        deliver(S::handed, stage, port, run, cx);
    }
}

/// Calls the stage's timer if it is due.
#[inline]
pub(crate) fn fire_timer(stage: &mut impl Stage, cx: &mut Context) {
    if cx.next_wake() <= cx.now {
        (cx.wake, cx.awaited_output) = (Time::NEVER, None);
        stage.timer(cx);
    }
}
