//! Giving packets to the program.

use crate::handle::{Handle, Settings};
use crate::inject;
use crate::system::{ERROR, ERROR_BREAK, Filter, Header};
use crate::wire::{Wire, is_readable, lock};
use netslice::wire::capture::Direction;
use netslice::{Batch, Error, Frame};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

pub struct Reader {
    settings: Settings,
    batch: Batch,
    /// The first frame that has not been looked at.
    next: usize,
    filter: Filter,
    /// Of the last packet. The program may write to it.
    header: Header,
    /// The time of that packet in nanoseconds, and as a header has it.
    time: (u64, u64, u32),
}

/// Why there is no packet.
pub enum Stop {
    Timeout,
    Break,
    End,
    Failed(Box<Error>),
}

impl Reader {
    pub fn new(settings: Settings) -> Self {
        let header = Header { seconds: 0, fraction: 0, captured: 0, len: 0 };
        let batch = Batch::with_capacity(256);
        Reader { settings, batch, next: 0, filter: Filter::ALL, header, time: (0, 0, 0) }
    }

    /// The next packet of the batch that the program wants. It lasts until the next refill.
    #[inline(always)]
    fn next(&mut self, handle: &Handle) -> Option<(*const Header, *const u8)> {
        if handle.has_next_filter.load(Relaxed) {
            self.take_filter(handle);
        }
        let direction = handle.direction.load(Relaxed);
        loop {
            let frame = self.batch.get_mut(self.next)?;
            self.next += 1;
            let len = frame.len() as u32 + frame.record().missing;
            let way = |frame: &Frame| {
                if frame.record().direction == Some(Direction::Out) { 2 } else { 1 }
            };
            if direction != 0 && direction != way(frame) || !self.filter.accepts(frame, len) {
                continue;
            }
            let now = frame.timestamp().as_nanos();
            if self.time.0 != now {
                let nanos = (now % 1_000_000_000) as u32;
                let fraction = if self.settings.precision == 0 { nanos / 1000 } else { nanos };
                self.time = (now, now / 1_000_000_000, fraction);
            }
            let header = &mut self.header;
            header.seconds = self.time.1 as _;
            header.fraction = self.time.2.into();
            header.captured = (frame.len() as u32).min(self.settings.snap as u32);
            header.len = len;
            handle.delivered.store(handle.delivered.load(Relaxed).wrapping_add(1), Relaxed);
            return Some((header, frame.as_mut_ptr()));
        }
    }

    #[cold]
    fn take_filter(&mut self, handle: &Handle) {
        handle.has_next_filter.store(false, SeqCst);
        lock(&handle.next_filter).take().into_iter().for_each(|filter| self.filter = filter);
    }

    /// Waits for the next packet, for the handle's timeout unless it is `patient`.
    #[inline(never)]
    fn first(
        &mut self,
        handle: &Handle,
        wire: &Wire,
        patient: bool,
    ) -> Result<(*const Header, *const u8), Stop> {
        let mut since = None;
        let mut has_looked = false;
        let mut was_called = false;
        loop {
            if handle.breaks.load(Relaxed) && handle.breaks.swap(false, SeqCst) {
                return Err(Stop::Break);
            } else if let Some(packet) = self.next(handle) {
                return Ok(packet);
            }
            // A flood that the filter refuses must not keep the timeout away.
            if std::mem::replace(&mut has_looked, true) {
                let left = match self.settings.timeout_ms {
                    _ if patient => None,
                    _ if was_called || handle.never_blocks.load(Relaxed) => Some(Duration::ZERO),
                    ..=0 => None,
                    all => {
                        let waited = since.get_or_insert_with(Instant::now).elapsed();
                        Some(Duration::from_millis(all as u64).saturating_sub(waited))
                    }
                };
                if left == Some(Duration::ZERO) {
                    return Err(Stop::Timeout);
                } else if self.batch.is_empty() {
                    wire.wait(left, || handle.breaks.load(SeqCst))?;
                }
            } else if handle.is_polled.load(Relaxed) && !handle.never_blocks.load(Relaxed) {
                // The descriptor also calls for packets that the filter refuses, and for timers.
                was_called =
                    wire.descriptor().is_some_and(|fd| is_readable(fd, Some(Duration::ZERO)));
            }
            inject::flush();
            self.next = 0;
            if wire.refill(&mut self.batch)? {
                return Err(Stop::End);
            }
        }
    }

    /// Ends the frames that it has.
    pub fn finish(&mut self, wire: &Wire) {
        wire.with(|slice| slice.context().consume_all(&mut self.batch));
        self.next = 0;
    }

    /// Makes the selectable descriptor readable just if there is more to read.
    fn announce(&self, handle: &Handle, wire: &Wire) {
        match (handle.is_polled.load(Relaxed), self.next < self.batch.len()) {
            (false, _) => {}
            (true, true) => wire.wake(),
            (true, false) => _ = wire.with(|slice| slice.wait(Some(Duration::ZERO))),
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Stop::Failed(error.into())
    }
}

impl Handle {
    #[inline]
    fn read(
        &self,
        work: impl FnOnce(&mut Reader, &Wire) -> Result<c_int, Stop>,
        at_end: c_int,
    ) -> c_int {
        self.active(|wire| {
            let mut reader = self.reader.try_lock();
            let Ok(Some(reader)) = reader.as_deref_mut() else {
                return self.fail(ERROR, "another call is reading that handle");
            };
            if wire.only_sends.load(Relaxed) {
                return self
                    .fail(ERROR, "a socket opened that pipe to send; open the handle first");
            }
            let own = (&raw const *self).addr();
            let known = wire.reader.load(Relaxed);
            if known != own && wire.reader.compare_exchange(0, own, SeqCst, SeqCst).is_err() {
                return self
                    .fail(ERROR, "another handle reads that port; share it through channels");
            }
            let outcome = work(reader, wire);
            reader.announce(self, wire);
            outcome.unwrap_or_else(|stop| match stop {
                Stop::Timeout => 0,
                Stop::Break => ERROR_BREAK,
                Stop::End => at_end,
                Stop::Failed(error) => self.fail(ERROR, error),
            })
        })
    }

    /// `pcap_loop` if it is `patient`, and otherwise `pcap_dispatch`.
    #[inline]
    pub fn deliver(
        &'static self,
        count: c_int,
        patient: bool,
        callback: impl Fn(*const Header, *const u8),
    ) -> c_int {
        let limit = u64::try_from(count).ok().filter(|&count| count > 0).unwrap_or(u64::MAX);
        let work = |reader: &mut Reader, wire: &Wire| {
            let _gathering = inject::Gathering::begin(self);
            let mut done = 0;
            loop {
                let mut packet = Some(reader.first(self, wire, patient)?);
                while let Some((header, bytes)) = packet {
                    callback(header, bytes);
                    done += 1;
                    let goes_on = done < limit && !self.breaks.load(Relaxed);
                    packet = if goes_on { reader.next(self) } else { None };
                }
                if !patient {
                    return Ok(done as c_int);
                } else if done == limit {
                    return if self.breaks.swap(false, SeqCst) { Err(Stop::Break) } else { Ok(0) };
                }
            }
        };
        self.read(work, 0)
    }

    /// `pcap_next_ex`.
    #[inline]
    pub fn next(&self, store: impl FnOnce(*const Header, *const u8)) -> c_int {
        let work = |reader: &mut Reader, wire: &Wire| {
            reader.first(self, wire, false).map(|(header, bytes)| store(header, bytes)).map(|()| 1)
        };
        self.read(work, ERROR_BREAK)
    }
}
