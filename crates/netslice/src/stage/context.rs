//! A stage's whole view of the world.

use super::ip_ids::IpIds;
use crate::base::account::reason;
use crate::flow_offload::{OffloadedFlows, OwnFlows};
use crate::frame::{CountedPool, SMALL_FRAME};
use crate::port::{HandBack, PortInfo};
use crate::{Batch, Error, Frame, Result, Time};
use netslice_wire::Mac;
use serde::Serialize;
use std::fmt::Display;
use std::sync::Arc;

/// The state of a port, as the stages on one thread see it.
#[derive(Clone, Copy, Default)]
#[repr(align(128))]
pub(crate) struct PortView {
    /// How many frames the port takes in this turn without loss.
    pub room: usize,
    pub mtu: usize,
    pub mac: Option<Mac>,
    pub is_down: bool,
    /// Whether a stage has asked that nothing be received from this port for now.
    pub paused: bool,
    /// Nothing is received from this port before then.
    pub held_until: Time,
}

#[repr(align(128))]
pub(crate) struct Output {
    /// What the stage has sent, until the dispatcher takes it.
    pub frames: Batch,
    /// The port that the frames will reach, unless a later stage diverts them. Without such a
    /// port, this is the index of one more view after the ports', which stands for all of them.
    pub port: usize,
    /// Whether no other stage is between it and that port.
    pub is_direct: bool,
}

/// The inputs, outputs and timer of one replica of a stage. It moves with the replica in a remap.
#[repr(align(128))]
pub(crate) struct StageIo {
    pub outputs: Vec<Output>,
    /// For each input, the ports that feed it directly.
    pub input_ports: Vec<Vec<usize>>,
    /// For each replica, the frames handed off to it. Empty unless the stage needs handoffs.
    pub handoffs: Vec<Batch>,
    /// The input of the batch that is being processed.
    pub input: usize,
    /// When the stage's timer is due.
    pub timer: Time,
    /// The output for whose room the stage wants its timer called.
    pub awaited_output: Option<usize>,
    /// A cap on the room of every output, which is how `--count` stops a generator.
    pub max_room: usize,
    pub done: bool,
    pub replica: usize,
    pub replicas: usize,
    pub is_fused: bool,
    /// The ports whose flows the stage may offload.
    pub offload_ports: Vec<usize>,
    pub flows: OwnFlows,
}

impl StageIo {
    /// Output *n* leads to `ports[n]`. Each has the `capacity` of a whole pool, so it never grows.
    pub fn new(ports: impl IntoIterator<Item = usize>, capacity: usize) -> Self {
        let output =
            |port| Output { frames: Batch::with_capacity(capacity), port, is_direct: false };
        let outputs: Vec<_> = ports.into_iter().map(output).collect();
        StageIo {
            input_ports: outputs.iter().map(|output| vec![output.port]).collect(),
            outputs,
            handoffs: Vec::new(),
            input: 0,
            timer: Time::NEVER,
            awaited_output: None,
            max_room: usize::MAX,
            done: false,
            replica: 0,
            replicas: 1,
            is_fused: true,
            offload_ports: Vec::new(),
            flows: OwnFlows::new(false),
        }
    }

    /// False for a replica that is left over from an earlier mapping, and gets no frames.
    pub fn is_active(&self) -> bool {
        self.replica < self.replicas
    }

    #[inline]
    fn room(&self, output: usize, ports: &[PortView]) -> usize {
        let Some(output) = self.outputs.get(output) else { return 0 };
        let Some(port) = ports.get(output.port) else { return 0 };
        port.room.min(self.max_room).saturating_sub(output.frames.len())
    }

    /// When the stage's timer is to be called, which is `now` if the awaited output has room.
    #[inline]
    pub fn next_timer(&self, now: Time, ports: &[PortView]) -> Time {
        match self.awaited_output {
            Some(output) if self.room(output, ports) > 0 => now,
            _ => self.timer,
        }
    }
}

/// A stage's time, buffers, outputs and counters.
///
/// For a stage that runs alone, input *n* and output *n* are port *n*. In a
/// [`Graph`](crate::Graph) they are what its links say.
///
/// ```
/// use netslice::{Batch, Context};
///
/// fn forward_and_mirror(batch: &mut Batch, cx: &mut Context) {
///     for frame in batch.drain() {
///         match cx.duplicate(&frame) {
///             Some(copy) => cx.send(2, copy),
///             None => cx.count("not_mirrored", 1),
///         }
///         cx.send(cx.opposite(), frame);
///     }
/// }
/// ```
pub struct Context {
    /// That of the running stage, or between stages the thread's own, whose outputs are the ports.
    /// It is boxed, so that entering a stage only swaps a pointer.
    pub(crate) io: Box<StageIo>,
    pub(crate) pool: CountedPool,
    pub(crate) now: Time,
    /// One view for each port, and a last one for the outputs that lead to no single port.
    pub(crate) ports: Vec<PortView>,
    pub(crate) keeps_handoffs_until: Time,
    /// Whether frames that are kept wait for a ring to another replica.
    pub(crate) has_handoff_backlog: bool,
    pub(crate) infos: Vec<PortInfo>,
    /// For each port, its way back to the kernel.
    pub(crate) hand_backs: Vec<Option<Arc<HandBack>>>,
    pub(crate) flows: Option<OffloadedFlows>,
    /// The version of those at the start of this turn.
    pub(crate) flows_version: u64,
    pub(crate) failure: Option<Error>,
    /// The JSON form of the answer to the current command.
    pub(crate) answer: Option<serde_json::Value>,
    pub(super) ip_ids: IpIds,
}

impl Context {
    pub(crate) fn new(pool: CountedPool, io: StageIo, infos: Vec<PortInfo>) -> Self {
        let view = |info: &PortInfo| PortView { mac: info.mac, ..PortView::default() };
        Context {
            io: Box::new(io),
            pool,
            now: Time::default(),
            ports: infos.iter().map(view).chain([PortView::default()]).collect(),
            keeps_handoffs_until: Time::default(),
            has_handoff_backlog: false,
            infos,
            hand_backs: Vec::new(),
            flows: None,
            flows_version: 0,
            failure: None,
            answer: None,
            ip_ids: IpIds::new(),
        }
    }

    #[inline]
    fn view(&self, output: usize) -> Option<&PortView> {
        self.ports.get(self.io.outputs.get(output)?.port)
    }

    /// The time, read once for each turn of the loop.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    /// The index of this instance among the stage's replicas. Unless it was mapped otherwise, there
    /// is one in each slice.
    #[inline]
    pub fn replica(&self) -> usize {
        self.io.replica
    }

    /// How many replicas there are at present.
    #[inline]
    pub fn replicas(&self) -> usize {
        self.io.replicas
    }

    /// Whether each slice has the replica of its own number, as it does unless a mapping says otherwise.
    pub fn is_fused(&self) -> bool {
        self.io.is_fused
    }

    /// The input that the current batch arrived on.
    #[inline]
    pub fn input(&self) -> usize {
        self.io.input
    }

    /// How many outputs there are.
    #[inline]
    pub fn outputs(&self) -> usize {
        self.io.outputs.len()
    }

    /// The other side of a bump in the wire: inputs and outputs pair up as 0 and 1, 2 and 3, and so on. One
    /// without a partner is its own opposite.
    #[inline]
    pub fn opposite(&self) -> usize {
        (self.io.input ^ 1).min(self.io.outputs.len().saturating_sub(1))
    }

    /// The port that an output leads to, straight or through stages that are bumps in the wire.
    pub fn port(&self, output: usize) -> Option<&PortInfo> {
        self.infos.get(self.io.outputs.get(output)?.port)
    }

    /// The number of that port, as [`Frame::port`] counts them.
    pub fn port_number(&self, output: usize) -> Option<usize> {
        Some(self.io.outputs.get(output)?.port).filter(|&port| port < self.infos.len())
    }

    /// The first port that feeds an input directly.
    pub fn source(&self, input: usize) -> Option<&PortInfo> {
        self.infos.get(*self.io.input_ports.get(input)?.first()?)
    }

    /// The MTU of the port that an output leads to.
    pub fn mtu(&self, output: usize) -> usize {
        self.view(output).map_or(0, |port| port.mtu)
    }

    /// Whether the link of the port that an output leads to is up. It is kept current for
    /// [`Stage::status`](crate::Stage::status); on the data path, ask for [`room`](Self::room).
    pub fn has_carrier(&self, output: usize) -> bool {
        self.view(output).is_some_and(|port| !port.is_down)
    }

    /// The Ethernet address that an output's device had when it was opened.
    pub fn mac(&self, output: usize) -> Option<Mac> {
        self.view(output)?.mac
    }

    /// Queues a frame on an output. Before a full port it waits in a backlog, which is tail-dropped
    /// only if a wire feeds it.
    #[inline]
    pub fn send(&mut self, output: usize, frame: Frame) {
        match self.io.outputs.get_mut(output) {
            Some(output) => output.frames.push(frame),
            None => self.discard(frame, reason::NO_SUCH_OUTPUT),
        }
    }

    /// Sends a whole batch, at almost no cost for each frame.
    #[inline]
    pub fn send_all(&mut self, output: usize, batch: &mut Batch) {
        match self.io.outputs.get_mut(output) {
            Some(output) => output.frames.append(batch),
            None => self.discard_all(batch, reason::NO_SUCH_OUTPUT),
        }
    }

    /// How many more frames `output` takes in this turn without loss; none while its link is down.
    /// For stages that can wait, such as a generator.
    #[inline]
    pub fn room(&self, output: usize) -> usize {
        self.io.room(output, &self.ports)
    }

    /// Gives a frame to the instance of this stage that is `replica`. See [`Needs::handoff`](crate::Needs::handoff).
    #[inline]
    pub fn hand_to(&mut self, replica: usize, frame: Frame) {
        match self.io.handoffs.get_mut(replica) {
            Some(frames) => frames.push(frame),
            None => self.discard(frame, reason::NO_SUCH_OUTPUT),
        }
    }

    /// Whether [`hand_back`](Self::hand_back) works for the port that `output` leads to. That takes
    /// [`Intake::with_hand_back`](crate::port::Intake::with_hand_back), a device and TCX.
    pub fn can_hand_back(&self, output: usize) -> bool {
        self.way_back(output).is_some()
    }

    fn way_back(&self, output: usize) -> Option<&HandBack> {
        self.hand_backs.get(self.io.outputs.get(output)?.port)?.as_deref()
    }

    /// Gives a frame to the kernel, as if it had arrived on the port that `output` leads to and we had
    /// never taken it. It counts as consumed, and as `handed_back`.
    pub fn hand_back(&mut self, output: usize, frame: Frame) {
        if self.way_back(output).is_none_or(|kernel| kernel.write(&frame).is_err()) {
            return self.discard(frame, reason::TX_REFUSED);
        }
        self.count("handed_back", 1);
        self.consume(frame);
    }

    /// Drops a frame, and counts it under `reason`, such as `"no_route"`.
    #[inline]
    pub fn discard(&mut self, frame: Frame, reason: &'static str) {
        self.pool.discard(frame, reason);
    }

    /// Drops a whole batch, and counts it under `reason`.
    #[inline]
    pub fn discard_all(&mut self, batch: &mut Batch, reason: &'static str) {
        self.pool.discard_all(batch.drain(), reason);
    }

    /// Ends a frame that has served its purpose.
    #[inline]
    pub fn consume(&mut self, frame: Frame) {
        self.pool.consume(frame);
    }

    /// Ends a whole batch that has served its purpose.
    #[inline]
    pub fn consume_all(&mut self, batch: &mut Batch) {
        self.pool.consume_all(&mut batch.0);
    }

    /// Appends up to `count` new frames of `len` bytes to `batch`, as [`alloc`](Self::alloc) would
    /// make them, for less than it takes one by one.
    #[inline]
    pub fn alloc_many(&mut self, len: usize, count: usize, batch: &mut Batch) {
        if len > SMALL_FRAME {
            return batch.0.extend((0..count).map_while(|_| self.alloc(len)));
        }
        let first = batch.len();
        self.pool.buffers.take_many(count, &mut batch.0);
        let now = self.now;
        batch[first..].iter_mut().for_each(|frame| frame.renew_from(len, 0, now));
        self.pool.counters.created += (batch.len() - first) as u64;
    }

    /// A new frame of `len` bytes, or `None` if the pool has no buffer for it.
    ///
    /// The bytes are left over from earlier packets, so write them all.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Option<Frame> {
        let mut frame = self.pool.create(len)?;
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

    /// Like [`alloc`](Self::alloc), for what is made of `original`: it gets that frame's port,
    /// timestamp and mark, and `ctl trace` follows it.
    #[inline]
    pub fn alloc_like(&mut self, original: &Frame, len: usize) -> Option<Frame> {
        let mut frame = self.pool.create(len)?;
        frame.inherit(original);
        frame.set_offload(netslice_wire::Offload::NONE);
        Some(frame)
    }

    /// Appends a frame to `batch` as it would be on a wire: with its checksum finished, and in
    /// segments if it is a super-frame.
    pub fn finish_offloads(&mut self, frame: Frame, batch: &mut Batch) {
        self.pool.adapt(frame, crate::Offloads::None, &mut batch.0);
    }

    /// A copy of a frame, with its port, timestamp, mark and offload state.
    #[inline]
    pub fn duplicate(&mut self, frame: &Frame) -> Option<Frame> {
        let mut copy = self.pool.create(frame.len())?;
        copy.become_copy_of(frame);
        Some(copy)
    }

    /// Adds to a counter of the stage's own, which the summary shows.
    #[inline]
    pub fn count(&mut self, name: &'static str, count: u64) {
        self.pool.counters.custom.add(name, count);
    }

    /// Makes the result of [`Stage::command`](crate::Stage::command) from a value that has both
    /// forms: its text is for people, and its fields are what `netslice ctl --json` prints.
    pub fn answer(&mut self, value: &(impl Serialize + Display)) -> Result<String> {
        let fields =
            serde_json::to_value(value).map_err(|error| Error::new("the answer", error))?;
        self.answer = Some(fields);
        Ok(value.to_string())
    }

    /// Asks for one call of [`Stage::timer`](crate::Stage::timer) at `time`. Of several requests
    /// the earliest holds, and the call clears them all.
    #[inline]
    pub fn wake_at(&mut self, time: Time) {
        self.io.timer = self.io.timer.min(time);
    }

    /// Asks for one call of [`Stage::timer`](crate::Stage::timer) once `output` has
    /// [`room`](Self::room).
    #[inline]
    pub fn wake_on_room(&mut self, output: usize) {
        self.io.awaited_output = Some(output);
    }

    /// Stops or resumes receiving from the ports that feed `input`, in this slice. A file then waits,
    /// and the run does not end with it until it is resumed; a wire fills its ring.
    #[inline]
    pub fn set_paused(&mut self, input: usize, paused: bool) {
        for &port in self.io.input_ports.get(input).into_iter().flatten() {
            self.ports[port].paused = paused;
        }
    }

    /// Stops all of this slice's ports from receiving until `time`, for a stage that waits for another replica.
    /// The latest call holds. The stage needs a timer to go on by.
    #[doc(hidden)]
    pub fn hold_ports_until(&mut self, time: Time) {
        self.ports.iter_mut().for_each(|port| port.held_until = time);
    }

    /// Until `time`, a full ring to another replica stops this slice's ports, where it would drop what is handed over.
    #[doc(hidden)]
    pub fn keep_handoffs_until(&mut self, time: Time) {
        self.keeps_handoffs_until = time;
    }

    /// Says that this instance has nothing more to do. The run ends when all of the stage's have
    /// said so, and those of every stage without an input.
    pub fn done(&mut self) {
        self.io.done = true;
    }

    /// Ends the whole run with an error, for what the stage cannot go on without.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.io.done = true;
    }
}
