//! Stages: the logic of a packet processor, with no socket and no clock.

mod aligned;
mod context;
mod fanout;
mod flows;
mod ip_ids;
mod needs;
mod neighbour;
mod offload;
mod status;
mod tunnel;

pub(crate) use aligned::CacheAligned;
pub use context::Context;
pub(crate) use context::StageIo;
pub use flows::{Buckets, FlowLimit, FlowTable};
pub use needs::{Needs, Replication};
pub use neighbour::Neighbour;
pub use status::{Gauge, Health, Status};

use crate::flow_offload::Report;
use crate::{Batch, Error, PortSpec, Result};
use std::any::Any;

/// The logic of a packet processor. Each replica is an instance of its own.
///
/// A stage gets its time, buffers and counters from the [`Context`], so the same code runs on a
/// NIC and in the [`Harness`](crate::Harness).
///
/// ```
/// use netslice::{Batch, Context, Harness, Stage};
/// use std::time::Duration;
///
/// /// Sends a frame each second, and takes whatever comes.
/// struct Heartbeat;
///
/// impl Stage for Heartbeat {
///     fn start(&mut self, cx: &mut Context) {
///         cx.wake_at(cx.now() + Duration::from_secs(1));
///     }
///
///     fn timer(&mut self, cx: &mut Context) {
///         if let Some(frame) = cx.create(&[0xff; 60]) {
///             cx.send(0, frame);
///         }
///         self.start(cx);
///     }
///
///     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
///         cx.consume_all(batch);
///     }
/// }
///
/// let mut harness = Harness::new(Heartbeat, 1);
/// harness.advance(Duration::from_secs(60));
/// assert_eq!(harness.take(0).len(), 60);
/// ```
pub trait Stage: Any + Send {
    /// Takes frames that arrived on [`cx.input()`](Context::input). Send, consume, discard or keep
    /// each; those left in the batch are dropped as `unhandled`.
    fn process(&mut self, batch: &mut Batch, cx: &mut Context);

    /// What the stage needs from the runtime. Asked once, before the ports are opened.
    fn needs(&self) -> Needs {
        Needs::new()
    }

    /// Refuses what [`start`](Self::start) would, for a graph that is only checked. `outputs` has the
    /// port that each output leads to, where there is one.
    fn check(&self, _outputs: &[Option<&PortSpec>]) -> Result<()> {
        Ok(())
    }

    /// Called once on the instance's own CPU, before any frame. Large tables that are allocated here
    /// land on the right NUMA node.
    fn start(&mut self, _cx: &mut Context) {}

    /// Called when the time given to [`Context::wake_at`] has come, or the room awaited with
    /// [`Context::wake_on_room`].
    fn timer(&mut self, _cx: &mut Context) {}

    /// Takes frames from [`Context::hand_to`]. The input is the one that their sender was serving.
    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.process(batch, cx);
    }

    /// Hears what the kernel has done with a flow that this instance has [offloaded](Context::offload).
    fn offloaded(&mut self, _report: &Report, _cx: &mut Context) {}

    /// The state that has to follow a flow when the replicas change, such as a [`FlowTable`].
    /// Without it, a stage that is replicated [by flow](Replication::ByFlow) keeps their number.
    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        None
    }

    /// Called on every replica after a remap of this stage, before its next frame.
    fn remapped(&mut self, _cx: &mut Context) {}

    /// Answers a control command, between two batches. See [`Needs::command`] and
    /// [`Context::answer`].
    fn command(&mut self, words: &[&str], _cx: &mut Context) -> Result<String> {
        Err(Error::new(format!("`{}`", words.join(" ")), "this stage has no such command"))
    }

    /// Reports trouble to `netslice ctl health`, and gauges to the metrics. It is called on every
    /// replica, between two batches.
    fn status(&mut self, _status: &mut Status, _cx: &mut Context) {}

    /// Called when the run is to end, and again between batches until it returns true. Frames keep
    /// coming meanwhile, so a stage can hand its work over to the kernel without a gap.
    fn stopping(&mut self, _cx: &mut Context) -> bool {
        true
    }

    /// Called once after the last frame. What is sent here still leaves; what is kept is `held`.
    fn finish(&mut self, _cx: &mut Context) {}
}
