//! A link that lends frames: the peer gets a descriptor, and works on the bytes where they are.

use super::super::{Link, Peers, ProtocolError, Watcher};
use super::format::{ANNOUNCEMENT, Entry, POOLS, Shared};
use super::loans::{Export, GRACE, Import};
use super::ring::{Reader, Writer};
use crate::Time;
use crate::base::account::{PortCounts, reason};
use crate::frame::{CountedPool, Offloads};
use crate::frame::{Frame, PoolId, PoolMemory};
use crate::sys::local::{Received, Socket};
use crate::sys::run_signals::RunSignals;
use crate::sys::wakeup::{self, Notifier};
use netslice_wire::Offload;
use rustix::event::epoll::EventFlags;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The most large frames that a side lends.
pub const LARGE_WINDOW: usize = 32;
/// Each look at the returns moves cache lines between cores, so they go in portions of the window,
/// or after this long.
const RETURN_PERIOD: Duration = Duration::from_micros(20);
const PORTIONS: usize = 4;
const DEADLOCK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Up,
    /// The peer is gone, but its last frames are still in the ring.
    Draining,
    Down,
}

pub struct Lender {
    shared: Shared,
    side: bool,
    state: State,
    socket: Option<Arc<Socket>>,
    watcher: Option<Watcher>,
    signals: Arc<RunSignals>,
    frames: (Writer, Reader),
    returns: (Writer, Reader),
    notifier: Notifier,
    /// The time of the last turn, and when returns are next due in any case.
    turn: Time,
    next_returns: Time,
    /// By their number on the link. Number 0 is kept for the slice's own pool.
    exports: Vec<Option<Export>>,
    /// The export that was used last.
    recent: Option<(PoolId, usize)>,
    imports: Vec<Option<Import>>,
    announced: VecDeque<([u8; ANNOUNCEMENT], Vec<OwnedFd>)>,
    next_offload: Offload,
    /// All of them, and the large ones.
    lent: (usize, usize),
    borrowed: (usize, usize),
    /// Whether stages keep frames, so that some have to be copied before the window is used up.
    holds: bool,
    /// Since when the window has been full, with frames waiting.
    stuck_since: Option<Time>,
    /// Whether it was once stuck for so long that borrowed frames may be waiting for themselves.
    circular: bool,
    counts: PortCounts,
    broken: bool,
    /// It has gone down since the leases were last looked at.
    must_recover: bool,
}

impl Lender {
    pub fn new(
        shared: Shared,
        side: bool,
        socket: Arc<Socket>,
        holds: bool,
        signals: &Arc<RunSignals>,
    ) -> Self {
        Lender {
            shared,
            side,
            state: State::Up,
            socket: Some(socket),
            watcher: None,
            signals: Arc::clone(signals),
            frames: Default::default(),
            returns: Default::default(),
            notifier: Notifier::default(),
            turn: Time::default(),
            next_returns: Time::default(),
            exports: Vec::new(),
            recent: None,
            imports: Vec::new(),
            announced: VecDeque::new(),
            next_offload: Offload::NONE,
            lent: (0, 0),
            borrowed: (0, 0),
            holds,
            stuck_since: None,
            circular: false,
            counts: PortCounts::default(),
            broken: false,
            must_recover: false,
        }
    }

    fn hang_up(&mut self, state: State) {
        if let Some(socket) = self.socket.take() {
            self.watcher.iter().for_each(|watcher| watcher.remove(&socket));
            socket.hang_up();
        }
        self.state = state;
        self.must_recover = true;
        if state == State::Down {
            self.announced.clear();
        }
    }

    #[inline]
    fn cut_if_nonsense(&mut self, outcome: Result<(), ProtocolError>) {
        if outcome.is_err() {
            self.broken = true;
            self.hang_up(State::Down);
        }
    }

    fn read_socket(&mut self) -> Result<(), ProtocolError> {
        let mut message = [0; ANNOUNCEMENT];
        for _ in 0..4 * POOLS {
            match self.socket.as_ref().map(|socket| socket.receive(&mut message)) {
                Some(Received::Message(1, _)) => {}
                Some(Received::Message(ANNOUNCEMENT, descriptors))
                    if self.announced.len() < POOLS =>
                {
                    self.announced.push_back((message, descriptors));
                }
                Some(Received::Message(..) | Received::Damaged) => return Err(ProtocolError),
                Some(Received::Closed) => self.hang_up(State::Draining),
                Some(Received::Nothing) | None => break,
            }
        }
        Ok(())
    }

    #[cold]
    fn obey(&mut self, entry: Option<Entry>) -> Result<(), ProtocolError> {
        match entry.ok_or(ProtocolError)? {
            Entry::Offload(offload) => self.next_offload = offload,
            Entry::Retire(pool) => self
                .imports
                .get_mut(pool)
                .and_then(Option::as_mut)
                .ok_or(ProtocolError)?
                .close(Time::default()),
            Entry::Open(pool) => {
                if self.announced.is_empty() {
                    self.read_socket()?;
                }
                let (announcement, descriptors) =
                    self.announced.pop_front().ok_or(ProtocolError)?;
                self.imports.resize_with(self.imports.len().max(pool + 1), || None);
                if self.imports[pool]
                    .as_ref()
                    .is_some_and(|old| old.is_open() || old.pool.out() > 0)
                {
                    return Err(ProtocolError);
                }
                self.imports[pool] = Some(Import::new(&announcement, descriptors)?);
            }
            Entry::Frame { .. } => return Err(ProtocolError),
        }
        Ok(())
    }

    #[inline]
    fn try_receive(&mut self, limit: usize, out: &mut Vec<Frame>) -> Result<(), ProtocolError> {
        let end = out.len() + limit;
        let mut available =
            self.frames.1.available(self.shared.side(!self.side).frames, limit.max(1))?;
        if available == 0 && self.state == State::Draining {
            self.hang_up(State::Down);
        }
        self.frames.1.prepare(self.shared.side(!self.side).frames, 2 * limit);
        while available > 0 && out.len() < end {
            let most = available.min(end - out.len()).min(self.shared.window - self.borrowed.0);
            let words = self.frames.1.peek(self.shared.side(!self.side).frames, most.max(1));
            let entry = Entry::decode(words[0].load(Relaxed));
            let first = out.len();
            let Some(Entry::Frame { pool, .. }) = entry else {
                self.frames.1.advance(1);
                available -= 1;
                self.obey(entry)?;
                continue;
            };
            let import = self.imports.get_mut(pool).and_then(Option::as_mut);
            let import =
                import.filter(|import| import.is_open() && most > 0).ok_or(ProtocolError)?;
            let (bytes, large) = import.claim_run(pool, words, out);
            let count = out.len() - first;
            self.borrowed = (self.borrowed.0 + count, self.borrowed.1 + large);
            self.counts.received += count as u64;
            self.counts.received_bytes += bytes;
            // A run ends before a descriptor that is refused, so that one starts an empty run.
            out.get_mut(first)
                .ok_or(ProtocolError)?
                .set_offload(std::mem::take(&mut self.next_offload));
            self.frames.1.advance(count);
            available -= count;
        }
        self.frames.1.release(self.shared.side(!self.side).frames);
        Ok(())
    }

    /// Frees what the peer has given back.
    #[inline]
    fn reap(&mut self, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        let ring = self.shared.side(!self.side).returns;
        let reader = &mut self.returns.1;
        let mut left = reader.available(ring, 1)?;
        reader.prepare(ring, left);
        while left > 0 {
            let words = reader.peek(ring, left);
            let Some(Entry::Frame { pool: number, .. }) = Entry::decode(words[0].load(Relaxed))
            else {
                return Err(ProtocolError);
            };
            let export =
                self.exports.get_mut(number).and_then(Option::as_mut).ok_or(ProtocolError)?;
            let (count @ 1.., large) = export.redeem_run(number, words, &mut pool.buffers) else {
                return Err(ProtocolError);
            };
            reader.advance(count);
            left -= count;
            self.lent = (self.lent.0 - count, self.lent.1 - large);
        }
        reader.release(ring);
        Ok(())
    }

    /// Gives back the buffers of the frames that have been freed.
    #[inline]
    fn give_back(&mut self, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        let ring = self.shared.side(self.side).returns;
        let up = self.state == State::Up;
        // The window leaves room for all, unless the peer has lent more than it may.
        let fits = !up || self.returns.0.room(ring, self.borrowed.0)? >= self.borrowed.0;
        if !fits {
            return Err(ProtocolError);
        }
        self.borrowed.0 = 0;
        let mut writer = self.returns.0;
        let mut large_back = 0;
        for (number, import) in self.imports.iter_mut().enumerate() {
            let Some(import) = import else { continue };
            let abandoned = import.pool.collect(|index, large| {
                large_back += usize::from(large);
                if up {
                    writer.push(
                        ring,
                        Entry::Frame { pool: number, index, start: 0, len: 0 }.encode(),
                    );
                }
            });
            if abandoned > 0 {
                pool.counters.dropped.add(reason::UNHANDLED, abandoned);
            }
            self.borrowed.0 += import.pool.out();
        }
        self.borrowed.1 -= large_back;
        let fresh = writer.unpublished() - self.returns.0.unpublished();
        writer.prepare(ring, fresh);
        if writer.unpublished() >= self.shared.window / PORTIONS / 2 || large_back > 0 {
            writer.publish(ring);
        }
        self.returns.0 = writer;
        Ok(())
    }

    /// The number of the export for a frame's pool, which is announced if need be.
    #[cold]
    fn export(&mut self, frame: &Frame, own: PoolId) -> Option<usize> {
        let id = frame.address().0;
        let is_it = |export: &Option<Export>| {
            export.as_ref().is_some_and(|export| export.memory.id() == id)
        };
        if let Some(number) = self.exports.iter().position(is_it) {
            self.recent = self.exports[number]
                .as_ref()
                .filter(|export| !export.retired)
                .map(|_| (id, number));
            return self.recent.map(|_| number);
        }
        let is_free = |number: &usize| self.exports.get(*number).is_none_or(Option::is_none);
        let number = if id == own { 0 } else { (1..POOLS).find(is_free)? };
        let memory = Some(PoolMemory::of(frame)).filter(|memory| !memory.is_retired())?;
        let export = Export::announce(memory, self.socket.as_ref()?, self.watcher.as_ref()?)?;
        self.exports.resize_with(self.exports.len().max(number + 1), || None);
        self.exports[number] = Some(export);
        self.frames.0.push(self.shared.side(self.side).frames, Entry::Open(number).encode());
        Some(number)
    }

    /// Finds a frame that can be lent in place of this one: itself, or else a copy.
    #[cold]
    fn lendable(&mut self, frame: Frame, pool: &mut CountedPool) -> Option<(usize, Frame)> {
        let own = pool.buffers.id();
        if let Some(number) =
            self.export(&frame, own).filter(|_| frame.address().2 <= Entry::MAX_START)
        {
            return Some((number, frame));
        }
        let copy = copy_of(&frame, pool);
        match (copy.as_ref().and_then(|copy| self.export(copy, own)), copy) {
            (Some(number), Some(copy)) => {
                pool.counters.copied += 1;
                pool.buffers.free(frame);
                Some((number, copy))
            }
            (_, copy) => {
                pool.discard(
                    frame,
                    if copy.is_some() { reason::TX_REFUSED } else { reason::NO_BUFFER },
                );
                copy.into_iter().for_each(|copy| pool.buffers.free(copy));
                None
            }
        }
    }

    #[inline]
    fn try_send(
        &mut self,
        frames: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) -> Result<(), ProtocolError> {
        // A peer may have come and gone unnoticed. The frames then wait for the next.
        if self.exports.is_empty() && self.socket.as_ref().is_some_and(|it| it.is_hung_up()) {
            return self.read_socket();
        }
        if self.lent.0 + frames.len() > self.shared.window || self.lent.1 >= LARGE_WINDOW {
            self.reap(pool)?;
        }
        let wanted = frames.len().min(self.shared.window - self.lent.0);
        let room = self.frames.0.room(self.shared.side(self.side).frames, 2 * wanted + POOLS)?;
        let mut count = wanted.min(room.saturating_sub(POOLS) / 2);
        let is_plain = |frame: &Frame, id| {
            frame.address().0 == id && frame.offload().is_none() && !frame.is_large()
        };
        match self.recent.filter(|&(id, _)| frames[..count].iter().all(|it| is_plain(it, id))) {
            Some((_, number)) => self.lend(number, frames.drain(..count)),
            None => count = self.lend_one_by_one(frames, count, pool),
        }
        self.stuck_since = (count == 0).then(|| self.stuck_since.unwrap_or(self.turn));
        if count == 0 {
            self.break_circle(frames, pool);
        }
        self.publish();
        self.frames.0.prepare(self.shared.side(self.side).frames, count);
        Ok(())
    }

    #[inline]
    fn lend(&mut self, number: usize, frames: impl ExactSizeIterator<Item = Frame>) {
        let Some(export) = &mut self.exports[number] else { return };
        self.lent.0 += frames.len();
        self.counts.sent += frames.len() as u64;
        self.counts.sent_bytes +=
            export.lend(number, frames, &mut self.frames.0, self.shared.side(self.side).frames);
    }

    /// For frames of any kind. Takes up to `most`, and returns how many.
    #[inline(never)]
    fn lend_one_by_one(
        &mut self,
        frames: &mut Vec<Frame>,
        most: usize,
        pool: &mut CountedPool,
    ) -> usize {
        let mut large = self.lent.1;
        let fits = |frame: &&Frame| {
            large += usize::from(frame.is_large());
            large <= LARGE_WINDOW || !frame.is_large()
        };
        let count = frames.iter().take(most).take_while(fits).count();
        for frame in frames.drain(..count) {
            let (id, _, start) = frame.address();
            let lendable = match self.recent {
                Some((recent, number)) if recent == id && start <= Entry::MAX_START => {
                    Some((number, frame))
                }
                _ => self.lendable(frame, pool),
            };
            let Some((number, frame)) = lendable else { continue };
            if !frame.offload().is_none() {
                let entry = Entry::Offload(frame.offload());
                self.frames.0.push(self.shared.side(self.side).frames, entry.encode());
            }
            self.lent.1 += usize::from(frame.is_large());
            self.lend(number, std::iter::once(frame));
        }
        count
    }

    /// A frame that crosses this link for the second time still takes up the window from its first.
    /// Copying it gives that place back.
    #[cold]
    fn break_circle(&mut self, frames: &mut [Frame], pool: &mut CountedPool) {
        self.circular |= self.stuck_since.is_some_and(|since| self.turn.since(since) > DEADLOCK);
        let own = pool.buffers.id();
        for frame in
            frames.iter_mut().take_while(|_| self.circular).filter(|frame| frame.address().0 != own)
        {
            let Some(copy) = copy_of(frame, pool) else { break };
            pool.counters.copied += 1;
            pool.buffers.free(std::mem::replace(frame, copy));
        }
    }

    #[inline]
    fn publish(&mut self) {
        if self.frames.0.publish(self.shared.side(self.side).frames)
            && self.notifier.published(self.shared.side(!self.side).asleep)
        {
            self.ring();
        }
    }

    fn ring(&self) {
        // A socket that is full will wake the peer too.
        let _ = self.socket.as_ref().map(|socket| socket.send(&[0], &[]));
    }

    /// Tells the peer of pools that may not be lent on any more, and forgets those that are all back.
    #[inline]
    fn retire_exports(&mut self) -> Result<(), ProtocolError> {
        for number in 1..self.exports.len() {
            let Some(export) =
                self.exports[number].as_mut().filter(|export| export.memory.is_retired())
            else {
                continue;
            };
            let ring = self.shared.side(self.side).frames;
            if !export.retired && self.frames.0.room(ring, 1)? > 0 {
                self.frames.0.push(ring, Entry::Retire(number).encode());
                export.retired = true;
                self.recent = None;
            }
            self.exports[number].take_if(|export| export.retired && export.count == 0);
            self.publish();
        }
        Ok(())
    }

    #[inline]
    fn try_tend(&mut self, now: Time, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        if self.borrowed.0 > 0 {
            self.give_back(pool)?;
        }
        if std::mem::replace(&mut self.turn, now) == now {
            return Ok(());
        }
        if self.notifier.turn_ended(self.shared.side(!self.side).asleep) {
            self.ring();
        }
        for place in &mut self.imports {
            let Some(import) =
                place.as_mut().filter(|import| !import.is_open() || self.state == State::Down)
            else {
                continue;
            };
            import.close(now + GRACE);
            if import.say_what_is_held(now) {
                self.signals.wake_all();
            }
            place.take_if(|import| import.pool.out() == 0);
        }
        if self.state == State::Up {
            if now >= self.next_returns {
                self.next_returns = now + RETURN_PERIOD;
                self.reap(pool)?;
                if self.borrowed.0 > 0 {
                    self.give_back(pool)?;
                }
                self.returns.0.publish(self.shared.side(self.side).returns);
            }
            self.retire_exports()?;
        }
        Ok(())
    }
}

fn copy_of(frame: &Frame, pool: &mut CountedPool) -> Option<Frame> {
    let mut copy = pool.buffers.alloc(frame.len())?;
    copy.copy_from_slice(frame);
    copy.inherit(frame);
    Some(copy)
}

impl Link for Lender {
    fn watch_with(&mut self, watcher: Watcher) {
        if self.socket.as_ref().is_some_and(|socket| watcher.add(socket, EventFlags::IN).is_err()) {
            self.hang_up(State::Down);
        }
        self.watcher = Some(watcher);
    }

    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool) {
        if self.state == State::Down {
            return;
        }
        let first = out.len();
        let outcome = self.try_receive(limit, out);
        self.cut_if_nonsense(outcome);
        if self.holds
            && (4 * self.borrowed.0 > 3 * self.shared.window
                || 4 * self.borrowed.1 > 3 * LARGE_WINDOW)
        {
            for frame in &mut out[first..] {
                let Some(copy) = copy_of(frame, pool) else { break };
                pool.counters.copied += 1;
                pool.buffers.free(std::mem::replace(frame, copy));
            }
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        let outcome = self.try_send(frames, pool);
        self.cut_if_nonsense(outcome);
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn poll(&mut self, now: Time, pool: &mut CountedPool) {
        let outcome = self.try_tend(now, pool);
        self.cut_if_nonsense(outcome);
        if std::mem::take(&mut self.must_recover) {
            self.attend(pool);
        }
    }

    fn flush(&mut self, pool: &mut CountedPool) {
        for _ in 0..2 {
            (self.turn, self.next_returns) = Default::default();
            self.poll(Time::now(), pool);
        }
    }

    fn attend(&mut self, pool: &mut CountedPool) {
        let outcome = self.read_socket();
        self.cut_if_nonsense(outcome);
        let Some(watcher) = &self.watcher else { return };
        for place in &mut self.exports {
            place.iter_mut().for_each(|export| export.read_leases(watcher));
            if self.state != State::Up {
                place.iter_mut().for_each(|export| export.recover(&mut pool.buffers));
                place.take_if(|export| export.count == 0);
            }
        }
    }

    fn arm_wakeup(&mut self, listening: bool) -> Option<Duration> {
        if listening && self.state != State::Down {
            wakeup::arm(self.shared.side(self.side).asleep);
            if self.state == State::Draining
                || self.frames.1.available(self.shared.side(!self.side).frames, 1) != Ok(0)
            {
                return Some(Duration::ZERO);
            }
        }
        let must_retire = |export: &Export| self.state == State::Up && export.memory.is_retired();
        let closing = |import: &Import| !import.is_open() || self.state == State::Down;
        let unsettled = self.exports.iter().flatten().any(must_retire)
            || self.imports.iter().flatten().any(closing);
        (self.borrowed.0 > 0 || unsettled).then_some(GRACE / 4)
    }

    fn disarm_wakeup(&mut self) {
        wakeup::disarm(self.shared.side(self.side).asleep);
    }

    fn starved(&self) -> bool {
        self.state == State::Up
            && (2 * self.borrowed.0 >= self.shared.window || 2 * self.borrowed.1 >= LARGE_WINDOW)
    }

    fn is_up(&self) -> bool {
        self.state == State::Up
    }

    fn is_finished(&self) -> bool {
        self.state == State::Down
            && self.imports.iter().all(Option::is_none)
            && self.exports.iter().flatten().all(|export| export.count == 0)
    }

    fn counts(&self) -> (PortCounts, Peers) {
        let lent = self.exports.iter().flatten().map(|export| export.count as u64).sum();
        let links = self.is_up().into();
        let broken = self.broken.into();
        (self.counts, Peers { links, lent, borrowed: self.borrowed.0 as u64, broken })
    }

    fn shut(&mut self) {
        self.hang_up(State::Down);
        self.exports.clear();
    }
}
