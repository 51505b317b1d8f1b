//! Keeps a pseudo packet together with the frames that take its verdict.
//!
//! Two replicas of the decoding stage can send to one bucket, if a flow comes through two tunnels. Their
//! frames may then arrive interleaved, and a frame would take the verdict on another's pseudo packet.

use crate::ids::health::Limit;
use crate::ids::mark;
use netslice::{Context, Frame};

/// The runs that have not ended, by their sender.
#[derive(Default)]
pub struct Runs(Vec<Vec<Frame>>);

/// Drops a run of which a full ring has lost a part.
#[cold]
fn drop_run(run: &mut Vec<Frame>, cx: &mut Context) {
    for frame in run.drain(..) {
        if frame.mark() & mark::PSEUDO == 0 {
            cx.discard(frame, Limit::Uninspected.name());
        } else {
            cx.consume(frame);
        }
    }
}

impl Runs {
    /// Takes a frame that has a [`mark::RUN_SENDER`]. If it ends its run, moves that to `whole`.
    pub fn add(&mut self, mut frame: Frame, whole: &mut Vec<Frame>, cx: &mut Context) {
        let marks = frame.mark();
        let sender = ((marks & mark::RUN_SENDER) >> mark::RUN_SENDER.trailing_zeros()) as usize;
        if self.0.len() <= sender {
            self.0.resize_with(sender + 1, Vec::new);
        }
        let run = &mut self.0[sender];
        let is_first = marks & mark::FIRST_PSEUDO != 0;
        let follows_nothing = !is_first && run.is_empty();
        if is_first {
            drop_run(run, cx);
        }
        frame.set_mark(marks & !(mark::RUN_SENDER | mark::ENDS_RUN));
        run.push(frame);
        if follows_nothing {
            drop_run(run, cx);
        } else if marks & mark::ENDS_RUN != 0 {
            whole.append(run);
        }
    }

    pub fn finish(&mut self, cx: &mut Context) {
        self.0.iter_mut().for_each(|run| drop_run(run, cx));
    }
}
