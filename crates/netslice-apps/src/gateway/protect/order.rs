//! Puts blocks of frames back in order after several replicas have worked on them.
//!
//! Each block takes a *ticket* before the work. Between two replicas, a frame has that ticket in its mark.

use crate::gateway::shared::lock;
use netslice::{Batch, Context, Frame, Time};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

/// With this many blocks under way, a slice stops receiving.
const PAUSE_BLOCKS: u16 = 12;
/// With this many, frames are dropped. That takes a source which cannot be paused.
const MAX_BLOCKS: u16 = 256;
/// A block that has not come by then is lost, as it is when buffers run out.
pub const BLOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// Twice `MAX_BLOCKS`, since several replicas may take the last ticket at once.
const SLOTS: u16 = 512;

/// The tickets of one sequence of blocks.
#[derive(Default)]
#[repr(align(128))]
pub struct Tickets {
    issued: Mutex<u16>,
    /// The ticket of the block whose turn it is.
    next: AtomicU16,
}

impl Tickets {
    /// Takes a ticket. No other is taken until `together` has run, so what that hands out is in the same order.
    pub fn issue(&self, together: impl FnOnce()) -> u16 {
        let mut issued = lock(&self.issued);
        together();
        let ticket = *issued;
        *issued = (ticket + 1) % Tag::TICKETS;
        ticket
    }

    fn distance(&self, ticket: u16) -> u16 {
        ticket.wrapping_sub(self.next.load(Relaxed)) % Tag::TICKETS
    }

    pub fn outstanding(&self) -> u16 {
        self.distance(*lock(&self.issued))
    }

    pub fn calls_for_pause(&self) -> bool {
        self.outstanding() >= PAUSE_BLOCKS
    }

    pub fn are_used_up(&self) -> bool {
        self.outstanding() >= MAX_BLOCKS
    }
}

/// The mark of a frame that is handed to another replica as part of a block.
#[derive(Clone, Copy)]
pub struct Tag {
    /// Whether the work on it is done.
    pub is_done: bool,
    pub is_last: bool,
    pub ticket: u16,
    /// For a frame that is done, the mark to give it. For another, the replica to hand it back to.
    pub value: u16,
}

impl Tag {
    const TAGGED: u32 = 1 << 31;
    const DONE: u32 = 1 << 30;
    const LAST: u32 = 1 << 29;
    const TICKETS: u16 = 1 << 13;
    /// A block with no frame left ends with a frame of this length, which is nothing else.
    const FILLER_LEN: usize = 1;

    #[inline]
    pub fn of(frame: &Frame) -> Option<Self> {
        let mark = frame.mark();
        (mark & Self::TAGGED != 0).then_some(Tag {
            is_done: mark & Self::DONE != 0,
            is_last: mark & Self::LAST != 0,
            ticket: (mark >> 16) as u16 % Self::TICKETS,
            value: mark as u16,
        })
    }

    /// Hands `frames` to `replica`. If `is_last` is set, only the last of them gets that.
    pub fn hand_over(self, frames: &mut Batch, replica: usize, cx: &mut Context) {
        if frames.is_empty()
            && self.is_last
            && let Some(filler) = cx.alloc(Self::FILLER_LEN)
        {
            frames.push(filler);
        }
        // Without its last frame, a block would hold up all that follow.
        cx.keep_handoffs_until(cx.now() + BLOCK_TIMEOUT);
        let last = frames.len().wrapping_sub(1);
        let common = Self::TAGGED | u32::from(self.ticket) << 16;
        for (index, mut frame) in frames.drain().enumerate() {
            let low =
                if self.is_done { Self::DONE | frame.mark() & 0xffff } else { self.value.into() };
            let end = if self.is_last && index == last { Self::LAST } else { 0 };
            frame.set_mark(common | low | end);
            cx.hand_to(replica, frame);
        }
    }
}

struct Block {
    frames: Batch,
    is_complete: bool,
}

/// The blocks that have come before their turn.
pub struct Resequencer {
    blocks: Vec<Block>,
    /// When a block was first found overdue, its ticket, and how many were under way then.
    stall: Option<(Time, u16, u16)>,
}

impl Resequencer {
    pub fn new() -> Self {
        let empty = |_| Block { frames: Batch::with_capacity(0), is_complete: false };
        Resequencer { blocks: (0..SLOTS).map(empty).collect(), stall: None }
    }

    /// Returns `None` for a block that has been given up.
    #[inline]
    fn block(&mut self, ticket: u16, tickets: &Tickets) -> Option<&mut Block> {
        (tickets.distance(ticket) < SLOTS).then(|| &mut self.blocks[usize::from(ticket % SLOTS)])
    }

    /// Takes a whole block that this replica has done itself.
    pub fn add_own(
        &mut self,
        ticket: u16,
        frames: &mut Batch,
        tickets: &Tickets,
        cx: &mut Context,
    ) {
        let Some(block) = self.block(ticket, tickets) else {
            return cx.discard_all(frames, "backlog");
        };
        block.frames.append(frames);
        block.is_complete = true;
    }

    /// Takes a frame that another replica has done.
    #[inline]
    pub fn add(&mut self, tag: Tag, mut frame: Frame, tickets: &Tickets, cx: &mut Context) {
        let Some(block) = self.block(tag.ticket, tickets) else {
            return cx.discard(frame, "backlog");
        };
        block.is_complete |= tag.is_last;
        if frame.len() == Tag::FILLER_LEN {
            return cx.consume(frame);
        }
        frame.set_mark(tag.value.into());
        block.frames.push(frame);
    }

    /// Moves the frames whose turn it is to `out`, without waiting for the rest of the first `skipped` blocks.
    fn advance(&mut self, mut skipped: u16, tickets: &Tickets, out: &mut Batch) {
        loop {
            let next = tickets.next.load(Relaxed);
            let block = &mut self.blocks[usize::from(next % SLOTS)];
            out.append(&mut block.frames);
            if !std::mem::take(&mut block.is_complete) && skipped == 0 {
                return;
            }
            skipped = skipped.saturating_sub(1);
            self.stall = None;
            tickets.next.store((next + 1) % Tag::TICKETS, Relaxed);
        }
    }

    pub fn release(&mut self, tickets: &Tickets, out: &mut Batch) {
        self.advance(0, tickets, out);
    }

    /// Gives up all blocks that are under way.
    pub fn give_up(&mut self, tickets: &Tickets, out: &mut Batch) {
        self.advance(tickets.outstanding(), tickets, out);
    }

    /// Gives up the blocks that are overdue.
    pub fn expire(&mut self, now: Time, tickets: &Tickets, out: &mut Batch) {
        let next = tickets.next.load(Relaxed);
        match self.stall {
            Some((since, ticket, count)) if ticket == next => {
                if now.since(since) >= BLOCK_TIMEOUT {
                    self.advance(count, tickets, out);
                }
            }
            _ => {
                let count = tickets.outstanding();
                self.stall = (count > 0).then_some((now, next, count));
            }
        }
    }

    pub fn discard_all(&mut self, cx: &mut Context) {
        self.blocks.iter_mut().for_each(|block| cx.discard_all(&mut block.frames, "backlog"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_given_up_after_its_own_timeout_and_is_then_refused() {
        let tickets = Tickets::default();
        let mut resequencer = Resequencer::new();
        let mut expire = |millis: u64| {
            let now = Time::default() + Duration::from_millis(millis);
            resequencer.expire(now, &tickets, &mut Batch::with_capacity(0));
            tickets.outstanding()
        };
        let first = tickets.issue(|| {});
        assert_eq!(expire(0), 1);
        let second = tickets.issue(|| {});
        assert_eq!([99, 100, 101].map(&mut expire), [2, 1, 1]);
        assert!(resequencer.block(first, &tickets).is_none());
        assert!(resequencer.block(second, &tickets).is_some());
    }
}
