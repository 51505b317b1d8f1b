//! The TX half of a link: lending frames to the peer, and freeing the buffers that come back.

use super::{DEADLOCK_TIMEOUT, LARGE_WINDOW, ZeroCopyLink, copy_of};
use crate::base::account::reason;
use crate::frame::{CountedPool, Frame, PoolId, PoolMemory};
use crate::port::peer::ProtocolError;
use crate::port::peer::pipe::format::{Entry, POOLS, Return};
use crate::port::peer::pipe::loans::Export;
use std::sync::atomic::Ordering::Relaxed;

impl ZeroCopyLink {
    /// The number of the export for a frame's pool, which is announced if need be.
    #[cold]
    fn export(&mut self, frame: &Frame, own: PoolId) -> Option<usize> {
        let id = frame.address().0;
        let is_it = |export: &Option<Export>| {
            export.as_ref().is_some_and(|export| export.memory.id() == id)
        };
        if let Some(number) = self.exports.iter().position(is_it) {
            if self.exports[number].as_ref().is_some_and(|export| export.retired) {
                self.recent = None;
                return None;
            }
            self.recent = Some((id, number));
            return Some(number);
        }
        let is_free = |number: &usize| self.exports.get(*number).is_none_or(Option::is_none);
        let number = if id == own { 0 } else { (1..POOLS).find(is_free)? };
        let memory = PoolMemory::of(frame);
        if memory.is_retired() {
            return None;
        }
        let export = Export::announce(
            memory,
            self.shared.window,
            self.socket.as_ref()?,
            self.epoll.as_ref()?,
        )?;
        self.exports.resize_with(self.exports.len().max(number + 1), || None);
        self.exports[number] = Some(export);
        self.tx.push(self.shared.side(self.side).frames, Entry::Open(number).encode());
        Some(number)
    }

    /// Finds a frame that can be lent in place of this one: itself, or else a copy.
    #[cold]
    fn lendable(&mut self, frame: Frame, pool: &mut CountedPool) -> Option<(usize, Frame)> {
        let own = pool.buffers.id();
        if let Some(number) = self.export(&frame, own)
            && fits_an_entry(&frame)
        {
            return Some((number, frame));
        }
        let Some(copy) = copy_of(&frame, pool) else {
            pool.discard(frame, reason::NO_BUFFER);
            return None;
        };
        let Some(number) = self.export(&copy, own) else {
            pool.discard(frame, reason::TX_REFUSED);
            pool.buffers.free(copy);
            return None;
        };
        pool.counters.copied += 1;
        pool.buffers.free(frame);
        Some((number, copy))
    }

    #[inline]
    pub(super) fn try_send(
        &mut self,
        frames: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) -> Result<(), ProtocolError> {
        // A peer may have come and gone unnoticed. The frames then wait for the next.
        if self.exports.is_empty() && self.socket.as_ref().is_some_and(|it| it.is_hung_up()) {
            return self.read_socket();
        }
        if self.lent.all + frames.len() > self.shared.window || self.lent.large >= LARGE_WINDOW {
            self.reap(pool)?;
        }
        let wanted = frames.len().min(self.shared.window - self.lent.all);
        let room = self.tx.room(self.shared.side(self.side).frames, 2 * wanted + POOLS)?;
        let mut count = wanted.min(room.saturating_sub(POOLS) / 2);
        let plain = self.lend_plain(frames, count);
        if plain < count {
            count = plain + self.lend_one_by_one(frames, count - plain, pool);
        }
        self.stuck_since = (count == 0).then(|| self.stuck_since.unwrap_or(self.turn));
        if count == 0 {
            self.break_deadlock(frames, pool);
        }
        self.publish();
        self.tx.prefetch(self.shared.side(self.side).frames, count);
        Ok(())
    }

    /// The fast path, for ordinary buffers of the pool that was used last, without offload state.
    /// Takes up to `most`, and returns how many.
    #[inline(never)]
    fn lend_plain(&mut self, frames: &mut Vec<Frame>, most: usize) -> usize {
        let Some((id, number)) = self.recent else { return 0 };
        let Some(export) = &mut self.exports[number] else { return 0 };
        let ring = self.shared.side(self.side).frames;
        let mut count = 0;
        let mut bytes = 0;
        for (frame, word) in frames[..most].iter().zip(self.tx.next_words(ring, most)) {
            let (pool, index, start) = frame.address();
            if pool != id || !frame.offload().is_none() || !frame.has_ordinary_buffer() {
                break;
            }
            let len = frame.len();
            word.store(Entry::Frame { pool: number, index, start, len }.encode(), Relaxed);
            count += 1;
            bytes += len as u64;
        }
        self.tx.advance(count);
        export.lent.extend(frames.drain(..count));
        self.count_lent(count, bytes);
        count
    }

    /// Puts a frame of the export `number` on the TX ring.
    fn lend(&mut self, number: usize, frame: Frame) {
        let Some(export) = &mut self.exports[number] else { return };
        let ring = self.shared.side(self.side).frames;
        if !frame.offload().is_none() {
            self.tx.push(ring, Entry::Offload(frame.offload()).encode());
        }
        let (_, index, start) = frame.address();
        let len = frame.len();
        self.tx.push(ring, Entry::Frame { pool: number, index, start, len }.encode());
        self.lent.large += usize::from(frame.is_large());
        export.lent.extend(std::iter::once(frame));
        self.count_lent(1, len as u64);
    }

    #[inline]
    fn count_lent(&mut self, frames: usize, bytes: u64) {
        self.lent.all += frames;
        self.counts.sent += frames as u64;
        self.counts.sent_bytes += bytes;
    }

    /// The slow path, for frames of any pool, size and offload state. Takes up to `most`, and
    /// returns how many.
    #[inline(never)]
    fn lend_one_by_one(
        &mut self,
        frames: &mut Vec<Frame>,
        most: usize,
        pool: &mut CountedPool,
    ) -> usize {
        let mut large = self.lent.large;
        let fits = |frame: &&Frame| {
            let is_large = frame.is_large() || frame.exceeds_geometry();
            large += usize::from(is_large);
            large <= LARGE_WINDOW || !is_large
        };
        let count = frames.iter().take(most).take_while(fits).count();
        for frame in frames.drain(..count) {
            let (id, ..) = frame.address();
            let lendable = match self.recent {
                Some((recent, number)) if recent == id && fits_an_entry(&frame) => {
                    Some((number, frame))
                }
                _ => self.lendable(frame, pool),
            };
            if let Some((number, frame)) = lendable {
                self.lend(number, frame);
            }
        }
        count
    }

    /// Breaks a deadlock. A frame that crosses this link for the second time still takes up a slot
    /// of the window from its first crossing, and copying it frees that slot.
    #[cold]
    fn break_deadlock(&mut self, frames: &mut [Frame], pool: &mut CountedPool) {
        self.has_deadlocked |=
            self.stuck_since.is_some_and(|since| self.turn.since(since) > DEADLOCK_TIMEOUT);
        if !self.has_deadlocked {
            return;
        }
        let own = pool.buffers.id();
        for frame in frames.iter_mut().filter(|frame| frame.address().0 != own) {
            let Some(copy) = copy_of(frame, pool) else { break };
            pool.counters.copied += 1;
            pool.buffers.free(std::mem::replace(frame, copy));
        }
    }

    /// Publishes the TX ring, and wakes the peer if it sleeps.
    #[inline]
    fn publish(&mut self) {
        if self.tx.publish(self.shared.side(self.side).frames)
            && self.notifier.published(self.shared.side(!self.side).asleep)
        {
            self.wake_peer();
        }
    }

    /// Tells the peer of pools that may not be lent on any more, and forgets those that are all
    /// back.
    #[inline]
    pub(super) fn retire_exports(&mut self) -> Result<(), ProtocolError> {
        for number in 1..self.exports.len() {
            let Some(export) = &mut self.exports[number] else { continue };
            if !export.memory.is_retired() {
                continue;
            }
            let ring = self.shared.side(self.side).frames;
            if !export.retired && self.tx.room(ring, 1)? > 0 {
                self.tx.push(ring, Entry::Retire(number).encode());
                export.retired = true;
                self.recent = None;
            }
            self.exports[number].take_if(|export| export.retired && export.lent.count() == 0);
            self.publish();
        }
        Ok(())
    }

    /// Frees the buffers that the peer has returned.
    #[inline]
    pub(super) fn reap(&mut self, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        let ring = self.shared.side(!self.side).returns;
        let reader = &mut self.their_returns;
        let available = reader.available(ring, 1)?;
        reader.prefetch(ring, available);
        for _ in 0..available {
            let word = reader.peek(ring, 1)[0].load(Relaxed);
            let (number, entry) = Return::decode(word).ok_or(ProtocolError)?;
            let export =
                self.exports.get_mut(number).and_then(Option::as_mut).ok_or(ProtocolError)?;
            let (count, large) = export.lent.redeem(entry, &mut pool.buffers)?;
            reader.advance(1);
            self.lent.all -= count;
            self.lent.large -= large;
        }
        reader.release(ring);
        Ok(())
    }
}

/// Whether an entry of the ring can say where the frame is, in a way that the peer accepts.
#[inline]
fn fits_an_entry(frame: &Frame) -> bool {
    let (_, _, start) = frame.address();
    start <= Entry::MAX_START && !frame.exceeds_geometry()
}
