//! What a stage asks of the runtime.

use crate::Frame;
use crate::frame::PoolSize;
use crate::port::Intake;

/// The offload state that a stage or a port can take. The runtime does the rest before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Offloads {
    /// Only frames as they would be on a wire.
    #[default]
    None,
    /// Also frames with unfinished checksums.
    Checksums,
    /// Also super-frames of up to 64 KiB.
    SuperFrames,
}

/// Whether several instances of a stage may share the traffic.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Replication {
    /// Each instance takes what its slice's queues receive.
    #[default]
    Any,
    /// Frames with the same key, such as [`Frame::flow_hash`], go to the same instance, whichever
    /// queue received them.
    ByFlow(fn(&mut Frame) -> u32),
    /// One instance sees everything.
    Never,
}

/// What a stage, or a loop of your own, asks of the runtime.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Needs {
    pub(crate) offloads: Offloads,
    pub(crate) held: PoolSize,
    pub(crate) replication: Replication,
    pub(crate) hands_off: bool,
    pub(crate) small_packets: bool,
    pub(crate) timestamps: bool,
    pub(crate) unhurried: bool,
    intake: Intake,
    port_intakes: Vec<(usize, Intake)>,
}

impl Needs {
    /// Wire-ready frames, all traffic but the host's, and no frames kept.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says which offload state the stage can take. [`Frame::packet_mut`] handles them all, and
    /// TCP is several times faster when it may stay in super-frames.
    pub fn offloads(self, offloads: Offloads) -> Self {
        Needs { offloads, ..self }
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
        Needs { replication, ..self }
    }

    /// Asks for rings between the slices, for [`Context::hand_to`](crate::Context::hand_to).
    pub fn hands_off(self) -> Self {
        Needs { hands_off: true, ..self }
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

    /// Says which traffic to take from every port.
    pub fn intake(self, intake: Intake) -> Self {
        Needs { intake, ..self }
    }

    /// Says which traffic to take from one port, whatever [`intake`](Self::intake) says.
    pub fn intake_on(mut self, port: usize, intake: Intake) -> Self {
        self.port_intakes.push((port, intake));
        self
    }

    pub(crate) fn intake_of(&self, port: usize) -> &Intake {
        let own = self.port_intakes.iter().rfind(|(index, _)| *index == port);
        own.map_or(&self.intake, |(_, intake)| intake)
    }

    pub(crate) fn crosses_slices(&self) -> bool {
        self.hands_off || matches!(self.replication, Replication::ByFlow(_))
    }
}
