//! A recorder: copies of what one port carries go to another.

use netslice::port::Intake;
use netslice::wire::capture::Direction;
use netslice::{Batch, Context, Needs, Offloads, Stage};

/// Sends copies of the frames of port 0, exactly as they were, to output 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capture {
    direction: Option<Direction>,
    snap_len: Option<usize>,
}

impl Capture {
    /// Captures whole frames in both directions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Captures one direction only. A file's packets without a direction count as both.
    #[must_use]
    pub fn direction(self, direction: Option<Direction>) -> Self {
        Capture { direction, ..self }
    }

    /// Says that the output keeps only so many bytes, so that the kernel need copy no more.
    #[must_use]
    pub fn snap_len(self, snap_len: Option<usize>) -> Self {
        Capture { snap_len, ..self }
    }
}

impl Stage for Capture {
    fn needs(&self) -> Needs {
        let mut copies = Intake::copies().direction(self.direction).of_any_link_type();
        if let Some(snap_len) = self.snap_len {
            copies = copies.snap_len(snap_len);
        }
        let needs = Needs::new().intake(Intake::nothing()).intake_on(0, copies);
        needs.offloads(Offloads::SuperFrames).timestamps().unhurried()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if let Some(wanted) = self.direction {
            for frame in
                batch.extract(|frame| frame.record().direction.is_some_and(|it| it != wanted))
            {
                cx.discard(frame, "filtered");
            }
        }
        cx.send_all(1, batch);
    }
}
