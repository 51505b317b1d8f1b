//! Sends the log's lines to the next stage, as frames.

use crate::common::delay_line::SMALL_FRAME;
use netslice::{Context, Frame};

/// A short line gets a small buffer. Large ones are scarce, so long lines share one until the batch ends.
pub struct Lines {
    output: usize,
    waiting: Vec<u8>,
}

impl Lines {
    pub fn new(output: usize) -> Self {
        Lines { output, waiting: Vec::new() }
    }

    /// Adds the line that `write` appends.
    pub fn send(&mut self, cx: &mut Context, write: impl FnOnce(&mut Vec<u8>)) {
        let earlier = self.waiting.len();
        write(&mut self.waiting);
        self.waiting.push(b'\n');
        if self.waiting.len() <= SMALL_FRAME {
            self.flush(cx);
        } else if self.waiting.len() > Frame::MAX_LEN {
            self.send_first(earlier, cx);
        }
    }

    #[inline]
    pub fn flush(&mut self, cx: &mut Context) {
        self.send_first(self.waiting.len(), cx);
    }

    #[inline]
    fn send_first(&mut self, len: usize, cx: &mut Context) {
        if len == 0 {
            return;
        }
        match cx.alloc(len) {
            Some(mut frame) => {
                frame.copy_from_slice(&self.waiting[..len]);
                cx.send(self.output, frame);
            }
            None => {
                memchr::memchr_iter(b'\n', &self.waiting[..len]).for_each(|_| cx.count_lost_copy())
            }
        }
        self.waiting.drain(..len);
    }
}
