//! The RX half of a link: borrowing the peer's frames, and returning their buffers.

use super::{PORTIONS, State, ZeroCopyLink};
use crate::Time;
use crate::base::account::reason;
use crate::frame::{CountedPool, Frame};
use crate::port::peer::ProtocolError;
use crate::port::peer::pipe::format::Entry;
use crate::port::peer::pipe::loans::Import;
use std::sync::atomic::Ordering::Relaxed;

impl ZeroCopyLink {
    /// Handles an entry that is not a frame.
    #[cold]
    fn handle_control_entry(&mut self, entry: Option<Entry>) -> Result<(), ProtocolError> {
        match entry.ok_or(ProtocolError)? {
            Entry::Offload(offload) => self.next_offload = offload,
            Entry::Retire(pool) => {
                let Some(Some(import)) = self.imports.get_mut(pool) else {
                    return Err(ProtocolError);
                };
                import.close(Time::default());
            }
            Entry::Open(pool) => {
                if self.announced.is_empty() {
                    self.read_socket()?;
                }
                let (announcement, descriptors) =
                    self.announced.pop_front().ok_or(ProtocolError)?;
                self.imports.resize_with(self.imports.len().max(pool + 1), || None);
                if let Some(old) = &self.imports[pool]
                    && (old.is_open() || old.pool.out() > 0)
                {
                    return Err(ProtocolError);
                }
                self.imports[pool] =
                    Some(Import::new(&announcement, descriptors, self.shared.window)?);
            }
            Entry::Frame { .. } => return Err(ProtocolError),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn try_receive(
        &mut self,
        limit: usize,
        out: &mut Vec<Frame>,
    ) -> Result<(), ProtocolError> {
        let end = out.len() + limit;
        let mut available = self.rx.available(self.shared.side(!self.side).frames, limit.max(1))?;
        if available == 0 && self.state == State::Draining {
            self.hang_up(State::Down);
        }
        self.rx.prefetch(self.shared.side(!self.side).frames, 2 * limit);
        while available > 0 && out.len() < end {
            let most = available.min(end - out.len()).min(self.shared.window - self.borrowed.all);
            let words = self.rx.peek(self.shared.side(!self.side).frames, most.max(1));
            let entry = Entry::decode(words[0].load(Relaxed));
            let first = out.len();
            let Some(Entry::Frame { pool, .. }) = entry else {
                self.rx.advance(1);
                available -= 1;
                self.handle_control_entry(entry)?;
                continue;
            };
            let Some(Some(import)) = self.imports.get_mut(pool) else { return Err(ProtocolError) };
            if !import.is_open() || most == 0 {
                return Err(ProtocolError);
            }
            let (bytes, large) = import.claim_run(pool, words, out);
            let count = out.len() - first;
            self.borrowed.all += count;
            self.borrowed.large += large;
            self.counts.received += count as u64;
            self.counts.received_bytes += bytes;
            // A run ends before a descriptor that is refused, so that one starts an empty run.
            out.get_mut(first)
                .ok_or(ProtocolError)?
                .set_offload(std::mem::take(&mut self.next_offload));
            self.rx.advance(count);
            available -= count;
        }
        self.rx.release(self.shared.side(!self.side).frames);
        Ok(())
    }

    /// Returns the buffers of the borrowed frames that have been freed.
    #[inline]
    pub(super) fn return_buffers(&mut self, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        let ring = self.shared.side(self.side).returns;
        let up = self.state == State::Up;
        // The window leaves room for all, unless the peer has lent more than it may.
        let most = 2 * self.borrowed.all;
        if up && self.our_returns.room(ring, most)? < most {
            return Err(ProtocolError);
        }
        self.borrowed.all = 0;
        let mut large_back = 0;
        for (number, import) in self.imports.iter_mut().enumerate() {
            let Some(import) = import else { continue };
            let collected = import.collect(|entry| {
                if up {
                    self.our_returns.push(ring, entry.encode(number));
                }
            });
            if collected.abandoned > 0 {
                pool.counters.dropped.add(reason::UNHANDLED, collected.abandoned);
            }
            self.unpublished_returns += collected.buffers;
            large_back += collected.large;
            self.borrowed.all += import.pool.out();
        }
        self.borrowed.large -= large_back;
        if self.unpublished_returns >= self.shared.window / PORTIONS / 2 || large_back > 0 {
            self.publish_returns();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn publish_returns(&mut self) {
        self.unpublished_returns = 0;
        self.our_returns.publish(self.shared.side(self.side).returns);
    }
}
