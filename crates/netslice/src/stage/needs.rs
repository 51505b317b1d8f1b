//! What a stage asks of the runtime.

use crate::frame::{FlowKeyFn, Frame, Offloads, PoolSize};
use crate::port::{Intake, Requirements};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// Whether several instances of a stage may share the traffic.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Replication {
    /// Any instance can take any frame.
    #[default]
    Any,
    /// Frames with the same key, such as [`Frame::flow_hash`], go to the same instance, whichever
    /// queue received them. The key's [`Bucket`](crate::Bucket) decides which.
    ByFlow(fn(&mut Frame) -> u32),
    /// One instance sees everything.
    Never,
}

/// A command for `netslice ctl` that a stage has registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub usage: &'static str,
    pub help: &'static str,
    pub for_each_replica: bool,
}

impl Command {
    /// If `words` starts with the leading lower-case words of the usage, how many those are.
    pub fn matches(&self, words: &[&str]) -> Option<usize> {
        let fixed = self.usage.split(' ').take_while(|word| word.starts_with(char::is_lowercase));
        let count = fixed.clone().count();
        fixed.eq(words.iter().copied().take(count)).then_some(count)
    }
}

/// What a stage, or a loop of your own, asks of the runtime.
///
/// ```
/// use netslice::{Frame, Needs, Replication};
///
/// // It keeps up to 1,000 frames, has state for each flow, and answers `netslice ctl flush`.
/// let needs = Needs::new()
///     .holds(1000)
///     .replication(Replication::ByFlow(Frame::flow_hash))
///     .command("flush", "Forget all flows");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Needs {
    pub(crate) offloads: Offloads,
    pub(crate) segments_super_frames: bool,
    pub(crate) held: PoolSize,
    pub(crate) replication: Replication,
    /// A flow key with data of its own, in place of the one in `replication`.
    pub(crate) custom_key: Option<FlowKeyFn>,
    pub(crate) handoff: bool,
    pub(crate) follows_remaps: bool,
    pub(crate) small_packets: bool,
    pub(crate) timestamps: bool,
    pub(crate) unhurried: bool,
    pub(crate) never_waits: bool,
    pub(crate) stays_in_slices: bool,
    pub(crate) flow_offload: bool,
    pub(crate) may_be_bypassed: bool,
    pub(crate) is_bump: bool,
    pub(crate) joins_sides: bool,
    pub(crate) first_parted_output: Option<usize>,
    pub(crate) inputs: Option<RangeInclusive<usize>>,
    pub(crate) outputs: Option<RangeInclusive<usize>>,
    pub(crate) commands: Vec<Command>,
    intake: Intake,
    port_intakes: Vec<(usize, Intake)>,
}

impl Needs {
    /// Wire-ready frames, all traffic but the host's, and no frames kept.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says which offload state the stage can take, and may send. [`Frame::packet_mut`] handles them
    /// all, and TCP is several times faster when it may stay in super-frames.
    pub fn offloads(self, offloads: Offloads) -> Self {
        Needs { offloads, ..self }
    }

    /// Says that the stage takes super-frames but may [segment](crate::Context::finish_offloads) a
    /// whole batch of them, so that the pools need buffers for that.
    #[doc(hidden)]
    pub fn segments_super_frames(self) -> Self {
        Needs { offloads: Offloads::SuperFrames, segments_super_frames: true, ..self }
    }

    /// Grows each pool by `frames` of up to 1,792 bytes, so that keeping them starves nothing.
    pub fn holds(mut self, frames: usize) -> Self {
        self.held.small = frames;
        self
    }

    /// Like [`holds`](Self::holds), for jumbo frames and super-frames, which take 66 KiB each.
    pub fn holds_large(mut self, frames: usize) -> Self {
        self.held.large = frames;
        self
    }

    /// Says whether and how the stage may be replicated.
    pub fn replication(self, replication: Replication) -> Self {
        Needs { replication, custom_key: None, ..self }
    }

    /// Like [`Replication::ByFlow`], for a key that needs data of its own.
    pub fn by_flow_with(self, key: impl Fn(&mut Frame) -> u32 + Send + Sync + 'static) -> Self {
        let by_flow = self.replication(Replication::ByFlow(Frame::flow_hash));
        Needs { custom_key: Some(FlowKeyFn(Arc::new(key))), ..by_flow }
    }

    /// Asks for rings between the replicas, for [`Context::hand_to`](crate::Context::hand_to). Their
    /// number then stays as it was at the start.
    pub fn handoff(self) -> Self {
        Needs { handoff: true, ..self }
    }

    /// Lets the number of replicas change in spite of [`handoff`](Self::handoff), for a stage that
    /// learns of that in [`Stage::remapped`](crate::Stage::remapped).
    pub fn follows_remaps(self) -> Self {
        Needs { follows_remaps: true, ..self }
    }

    /// Refuses any mapping but the default, for a stage that divides its work by
    /// [`Context::replica`](crate::Context::replica), or that [pauses](crate::Context::set_paused) ports.
    pub fn stays_in_slices(self) -> Self {
        Needs { stays_in_slices: true, ..self }
    }

    /// Says that packet rate matters more than bulk TCP, so that a bare device name gets AF_XDP
    /// even where AF_PACKET could carry super-frames.
    pub fn small_packets(self) -> Self {
        Needs { small_packets: true, ..self }
    }

    /// Asks the kernel to stamp each frame, where the port would otherwise read the clock once for
    /// a batch. [`PortInfo::time_source`](crate::port::PortInfo::time_source) says what came of it.
    pub fn timestamps(self) -> Self {
        Needs { timestamps: true, ..self }
    }

    /// Trades latency for CPU time and depth, as a recorder wants: the slice never spins, frames
    /// may come 100 ms late, and they wait in the input's ring while an output is full.
    pub fn unhurried(self) -> Self {
        Needs { unhurried: true, ..self }
    }

    /// Says that one slow output must not hold up the others, as in a switch: frames from pipes are
    /// then dropped where they would have waited.
    pub fn never_waits(self) -> Self {
        Needs { never_waits: true, ..self }
    }

    /// Asks the ports to be ready for [`Context::offload`](crate::Context::offload).
    pub fn flow_offload(self) -> Self {
        Needs { flow_offload: true, ..self }
    }

    /// Says that the stage changes no packet, and need not see the flows that a stage behind it has offloaded.
    pub fn may_be_bypassed(self) -> Self {
        Needs { may_be_bypassed: true, ..self }
    }

    /// Says that sides 0 and 1 are opposite each other although there are more, so that
    /// [`Context::port`](crate::Context::port) of other stages sees through this one.
    pub fn bump_in_the_wire(self) -> Self {
        Needs { is_bump: true, ..self }
    }

    /// Says that the frames of all inputs go on by output 0, and that each remembers its input for a
    /// later stage that [parts](Self::parts_sides) them again.
    #[doc(hidden)]
    pub fn joins_sides(self) -> Self {
        Needs { joins_sides: true, ..self }
    }

    /// Says that a frame which was [joined](Self::joins_sides) from input *n* leaves by output
    /// `first_output` + *n*. The stages from there to here are then one bump in the wire.
    #[doc(hidden)]
    pub fn parts_sides(self, first_output: usize) -> Self {
        Needs { first_parted_output: Some(first_output), ..self }
    }

    /// Says how many inputs the stage works with, so that a graph with another number is refused.
    pub fn inputs(self, inputs: RangeInclusive<usize>) -> Self {
        Needs { inputs: Some(inputs), ..self }
    }

    /// Like [`inputs`](Self::inputs), for outputs.
    pub fn outputs(self, outputs: RangeInclusive<usize>) -> Self {
        Needs { outputs: Some(outputs), ..self }
    }

    /// Registers a command for `netslice ctl`, such as `"flush"` or `"show HOST"`. Its leading
    /// lower-case words select it, and [`Stage::command`](crate::Stage::command) of every replica
    /// gets all the words.
    pub fn command(mut self, usage: &'static str, help: &'static str) -> Self {
        self.commands.push(Command { usage, help, for_each_replica: true });
        self
    }

    /// Like [`command`](Self::command), but only one replica gets it. This is for settings that all
    /// share through a [`Table`](crate::Table), which replicas that are added later have too.
    pub fn shared_command(mut self, usage: &'static str, help: &'static str) -> Self {
        self.commands.push(Command { usage, help, for_each_replica: false });
        self
    }

    /// Whether `words` select one of the registered commands.
    #[doc(hidden)]
    pub fn has_command(&self, words: &[&str]) -> bool {
        self.commands.iter().any(|command| command.matches(words).is_some())
    }

    /// The traffic that is taken from every port.
    #[doc(hidden)]
    pub fn common_intake(&self) -> &Intake {
        &self.intake
    }

    /// Says which traffic to take from every port.
    pub fn intake(self, intake: Intake) -> Self {
        Needs { intake, ..self }
    }

    /// Says which traffic to take from the port on one input, whatever [`intake`](Self::intake) says.
    pub fn intake_on(mut self, input: usize, intake: Intake) -> Self {
        self.port_intakes.push((input, intake));
        self
    }

    pub(crate) fn intake_of(&self, port: usize) -> &Intake {
        let own = self.port_intakes.iter().rfind(|(index, _)| *index == port);
        own.map_or(&self.intake, |(_, intake)| intake)
    }

    /// What is asked of the port on input `port`.
    pub(crate) fn requirements(&self, port: usize) -> Requirements {
        Requirements {
            intake: self.intake_of(port).clone(),
            small_packets: self.small_packets,
            timestamps: self.timestamps,
            unhurried: self.unhurried,
            holds_frames: self.held.frames() > 0,
        }
    }

    /// The flow key, if the stage is replicated by flow.
    pub(crate) fn flow_key(&self) -> Option<FlowKeyFn> {
        let Replication::ByFlow(key) = self.replication else { return None };
        Some(self.custom_key.clone().unwrap_or_else(|| FlowKeyFn(Arc::new(key))))
    }

    /// Whether frames can go from one slice to another, even if the stage is fused.
    pub(crate) fn crosses_slices(&self) -> bool {
        self.handoff || matches!(self.replication, Replication::ByFlow(_))
    }
}
