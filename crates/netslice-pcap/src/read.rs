//! Delivers received packets to the program.

use crate::handle::{Handle, Settings};
use crate::inject;
use crate::port::{OpenPort, is_readable, lock};
use crate::system::{ERROR, ERROR_BREAK, Filter, Header, interpose, system};
use netslice::wire::capture::Direction;
use netslice::{Batch, Error, Frame};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

const PCAP_D_INOUT: u32 = 0;
const PCAP_D_IN: u32 = 1;
const PCAP_D_OUT: u32 = 2;

unsafe extern "C-unwind" {
    fn pthread_testcancel();
}

// A reader sleeps in a system call that cancellation does not end. Programs such as iftop stop their reader in this way.
interpose! {
    fn pthread_cancel(thread: libc::pthread_t) -> c_int, if let () = Some(()) => {
        let code = system!(pthread_cancel(thread => libc::pthread_t) -> c_int);
        crate::port::wake_all();
        code
    };
}

#[inline]
fn direction_of(frame: &Frame) -> u32 {
    if frame.record().direction == Some(Direction::Out) { PCAP_D_OUT } else { PCAP_D_IN }
}

/// The receive state of one handle.
pub struct Reader {
    settings: Settings,
    batch: Batch,
    /// The first frame that has not been looked at.
    next: usize,
    filter: Filter,
    /// The header of the last packet. The program may write to it.
    header: Header,
    time: Timestamp,
}

/// The last packet's time, converted for the header. The packets of a batch often share it.
#[derive(Default)]
struct Timestamp {
    unix_nanos: u64,
    seconds: u64,
    fraction: u32,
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
        Reader { settings, batch, next: 0, filter: Filter::ALL, header, time: Timestamp::default() }
    }

    /// The next packet of the batch that passes the direction and the filter. It stays valid until
    /// the next refill.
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
            let is_wanted = direction == PCAP_D_INOUT || direction == direction_of(frame);
            if !is_wanted || !self.filter.accepts(frame, len) {
                continue;
            }
            let now = frame.timestamp().as_nanos();
            if self.time.unix_nanos != now {
                let nanos = (now % 1_000_000_000) as u32;
                let fraction = if self.settings.precision == 0 { nanos / 1000 } else { nanos };
                self.time = Timestamp { unix_nanos: now, seconds: now / 1_000_000_000, fraction };
            }
            let header = &mut self.header;
            header.seconds = self.time.seconds as _;
            header.fraction = self.time.fraction.into();
            header.captured = (frame.len() as u32).min(self.settings.snap as u32);
            header.len = len;
            handle.delivered.store(handle.delivered.load(Relaxed).wrapping_add(1), Relaxed);
            return Some((header, frame.as_mut_ptr()));
        }
    }

    #[cold]
    fn take_filter(&mut self, handle: &Handle) {
        handle.has_next_filter.store(false, SeqCst);
        if let Some(filter) = lock(&handle.next_filter).take() {
            self.filter = filter;
        }
    }

    /// Waits for the next packet. The handle's timeout applies unless `ignores_timeout` is set.
    #[inline(never)]
    fn wait_for_packet(
        &mut self,
        handle: &Handle,
        port: &OpenPort,
        ignores_timeout: bool,
    ) -> Result<(*const Header, *const u8), Stop> {
        let mut since = None;
        let mut has_looked = false;
        let mut was_readable = false;
        loop {
            if handle.break_requested.load(Relaxed) && handle.break_requested.swap(false, SeqCst) {
                return Err(Stop::Break);
            }
            if let Some(packet) = self.next(handle) {
                return Ok(packet);
            }
            // The timeout is checked after every batch, so that a flood of filtered packets cannot defer it.
            if std::mem::replace(&mut has_looked, true) {
                let left = if ignores_timeout {
                    None
                } else if was_readable || handle.is_nonblocking.load(Relaxed) {
                    Some(Duration::ZERO)
                } else if self.settings.timeout_ms <= 0 {
                    None
                } else {
                    let timeout = Duration::from_millis(self.settings.timeout_ms as u64);
                    Some(timeout.saturating_sub(since.get_or_insert_with(Instant::now).elapsed()))
                };
                if left == Some(Duration::ZERO) {
                    return Err(Stop::Timeout);
                }
                if self.batch.is_empty() {
                    port.wait(left, || handle.break_requested.load(SeqCst))?;
                }
            } else if handle.is_polled.load(Relaxed) && !handle.is_nonblocking.load(Relaxed) {
                // The descriptor also becomes readable for filtered packets and for timers. A read
                // that it prompted must not block.
                was_readable =
                    port.descriptor().is_some_and(|fd| is_readable(fd, Some(Duration::ZERO)));
            }
            inject::flush();
            // SAFETY: no lock is held here but the reader's, which unwinding releases.
            unsafe { pthread_testcancel() };
            self.next = 0;
            if port.refill(&mut self.batch)? {
                return Err(Stop::End);
            }
        }
    }

    /// Frees the frames of the current batch.
    pub fn finish(&mut self, port: &OpenPort) {
        if port.is_contested() {
            // Freeing them would take the port from the other process.
            std::mem::forget(std::mem::take(&mut self.batch));
        } else if !self.batch.is_empty() {
            port.with(|slice| slice.context().consume_all(&mut self.batch));
        }
        self.next = 0;
    }

    /// Makes the selectable descriptor readable exactly if there is more to read.
    fn announce(&self, handle: &Handle, port: &OpenPort) {
        if !handle.is_polled.load(Relaxed) {
            return;
        }
        if self.next < self.batch.len() {
            port.wake();
        } else {
            port.with(|slice| slice.wait(Some(Duration::ZERO)));
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Stop::Failed(error.into())
    }
}

impl Handle {
    /// Runs `work` as the port's only reader. `at_end` is the code to return at the end of a file.
    #[inline]
    fn read(
        &self,
        work: impl FnOnce(&mut Reader, &OpenPort) -> Result<c_int, Stop>,
        at_end: c_int,
    ) -> c_int {
        self.active(|port| {
            let mut reader = self.reader.try_lock();
            let Ok(Some(reader)) = reader.as_deref_mut() else {
                return self.fail(ERROR, "another call is reading that handle");
            };
            if port.only_sends.load(Relaxed) {
                return self
                    .fail(ERROR, "a socket opened that pipe to send; open the handle first");
            }
            let own = (&raw const *self).addr();
            let known = port.reader.load(Relaxed);
            if known != own && port.reader.compare_exchange(0, own, SeqCst, SeqCst).is_err() {
                return self
                    .fail(ERROR, "another handle reads that port; share it through channels");
            }
            let outcome = work(reader, port);
            reader.announce(self, port);
            outcome.unwrap_or_else(|stop| match stop {
                Stop::Timeout => 0,
                Stop::Break => ERROR_BREAK,
                Stop::End => at_end,
                Stop::Failed(error) => self.fail(ERROR, error),
            })
        })
    }

    /// Implements `pcap_loop` if `ignores_timeout` is set, and otherwise `pcap_dispatch`.
    #[inline]
    pub fn deliver(
        &'static self,
        count: c_int,
        ignores_timeout: bool,
        callback: impl Fn(*const Header, *const u8),
    ) -> c_int {
        let limit = u64::try_from(count).ok().filter(|&count| count > 0).unwrap_or(u64::MAX);
        let work = |reader: &mut Reader, port: &OpenPort| {
            let _batching = inject::BatchGuard::begin(self);
            let mut done = 0;
            loop {
                let mut packet = Some(reader.wait_for_packet(self, port, ignores_timeout)?);
                while let Some((header, bytes)) = packet {
                    callback(header, bytes);
                    done += 1;
                    let goes_on = done < limit && !self.break_requested.load(Relaxed);
                    packet = if goes_on { reader.next(self) } else { None };
                }
                if !ignores_timeout {
                    return Ok(done as c_int);
                } else if done == limit {
                    return if self.break_requested.swap(false, SeqCst) {
                        Err(Stop::Break)
                    } else {
                        Ok(0)
                    };
                }
            }
        };
        self.read(work, 0)
    }

    /// `pcap_next_ex`.
    #[inline]
    pub fn next(&self, store: impl FnOnce(*const Header, *const u8)) -> c_int {
        let work = |reader: &mut Reader, port: &OpenPort| {
            let (header, bytes) = reader.wait_for_packet(self, port, false)?;
            store(header, bytes);
            Ok(1)
        };
        self.read(work, ERROR_BREAK)
    }
}
