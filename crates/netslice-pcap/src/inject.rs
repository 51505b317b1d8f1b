//! Sends packets. Those that a callback injects are batched, and leave when the received batch is
//! done.

use crate::handle::Handle;
use crate::port::OpenPort;
use netslice::{Batch, Slice, guest};
use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The most frames and bytes in one batch. That much always fits the TX backlog.
pub const MAX_FRAMES: usize = 256;
const MAX_BYTES: usize = 24 << 10;
/// Frames of up to this length all take the same kind of buffer.
const SMALL: usize = 1518;
const ETHERNET_HEADER: usize = 14;

/// A wait goes on for this long after a signal before it fails, since the handler may have
/// `SA_RESTART`.
const AFTER_SIGNAL: Duration = Duration::from_millis(100);

/// The handle that pending frames are for.
struct Target {
    /// The address of its `pcap_t`.
    pcap: usize,
    /// The longest frame that its port takes.
    max_len: usize,
}

const NO_TARGET: Target = Target { pcap: 0, max_len: 0 };

/// An `errno`.
type Errno = c_int;

/// The frames that this thread has injected and not yet sent.
struct PendingFrames {
    /// The handle whose callbacks this thread is in.
    reading: Option<&'static Handle>,
    port: Option<&'static OpenPort>,
    target: Target,
    /// The frames, back to back. The first `used` bytes are valid.
    bytes: Vec<u8>,
    used: usize,
    lengths: Vec<u32>,
    batch: Option<Batch>,
}

thread_local! {
    static PENDING: RefCell<PendingFrames> = const {
        RefCell::new(PendingFrames {
            reading: None,
            port: None,
            target: NO_TARGET,
            bytes: Vec::new(),
            used: 0,
            lengths: Vec::new(),
            batch: None,
        })
    };
}

#[inline(always)]
fn with_pending<T>(work: impl FnOnce(&mut PendingFrames) -> T) -> Option<T> {
    PENDING.try_with(|it| it.try_borrow_mut().ok().map(|mut it| work(&mut it))).ok().flatten()
}

/// A guard during whose life this thread's injections are batched.
pub struct BatchGuard(Option<&'static Handle>);

impl BatchGuard {
    pub fn begin(reading: &'static Handle) -> Self {
        BatchGuard(with_pending(|it| it.reading.replace(reading)).flatten())
    }
}

impl Drop for BatchGuard {
    fn drop(&mut self) {
        flush();
        with_pending(|it| it.reading = self.0);
    }
}

#[inline]
pub fn flush() {
    with_pending(PendingFrames::flush);
}

impl PendingFrames {
    #[inline(always)]
    fn add(&mut self, frame: &[u8]) -> bool {
        if self.lengths.len() == self.lengths.capacity() {
            return false;
        }
        let Some(place) = self.bytes.get_mut(self.used..self.used + frame.len()) else {
            return false;
        };
        self.lengths.push(frame.len() as u32);
        self.used += frame.len();
        copy(place, frame);
        true
    }

    fn flush(&mut self) {
        let Some(port) = self.port.take() else { return };
        self.target = NO_TARGET;
        let mut rest = &self.bytes[..];
        let batch = self.batch.get_or_insert_default();
        let mut frames = self.lengths.iter().map_while(|&len| rest.split_off(..len as usize));
        let max_frame_len = self.lengths.iter().copied().max().unwrap_or(0) as usize;
        port.with(|slice| {
            slice.push();
            if max_frame_len <= SMALL {
                slice.context().alloc_many(max_frame_len, self.lengths.len(), batch);
                for (frame, bytes) in batch.iter_mut().zip(&mut frames) {
                    frame.truncate(bytes.len());
                    copy(frame, bytes);
                }
                slice.context().send_all(0, batch);
            }
            send_frames(port, slice, frames)
        });
        let break_requested =
            || self.reading.is_none_or(|reading| reading.break_requested.load(Relaxed));
        let _ = flush_and_wait(port, break_requested);
        self.used = 0;
        self.lengths.clear();
    }
}

/// Sends the pending frames even if a callback calls `exit`.
impl Drop for PendingFrames {
    fn drop(&mut self) {
        self.reading = None;
        self.flush();
    }
}

/// Copies a frame. The shortest frames avoid `memcpy`, whose call costs more than their copy.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8]) {
    const HALF: usize = 32;
    match from.len() {
        len @ HALF..=64 => {
            to[..HALF].copy_from_slice(&from[..HALF]);
            to[len - HALF..len].copy_from_slice(&from[len - HALF..]);
        }
        _ => to.copy_from_slice(from),
    }
}

#[inline]
fn send_frames<'a>(
    port: &OpenPort,
    slice: &mut Slice,
    frames: impl Iterator<Item = &'a [u8]>,
) -> Result<(), Errno> {
    port.note_mtu(slice);
    let cx = slice.context();
    let mut outcome = Ok(());
    for bytes in frames {
        match cx.create(bytes) {
            Some(frame) => cx.send(0, frame),
            None => {
                cx.count("injected_without_buffer", 1);
                outcome = Err(libc::ENOBUFS);
            }
        }
    }
    outcome
}

/// Sends, and waits until the port has taken everything.
#[inline]
fn flush_and_wait(port: &OpenPort, gives_up: impl Fn() -> bool) -> Result<(), Errno> {
    let mut signalled: Option<Instant> = None;
    while let Some(pause) = port.with(Slice::push).flatten() {
        if gives_up() {
            return Err(libc::EAGAIN);
        }
        if signalled.is_some_and(|time| time.elapsed() > AFTER_SIGNAL) {
            return Err(libc::EINTR);
        }
        if !guest::pause(pause) {
            signalled.get_or_insert_with(Instant::now);
        }
    }
    Ok(())
}

/// The fast path for a frame that follows others to the same `pcap_t`. Returns whether the frame
/// was taken.
#[inline(always)]
pub fn append_to_batch(pcap: usize, frame: &[u8]) -> bool {
    with_pending(|it| {
        it.target.pcap == pcap
            && (ETHERNET_HEADER..=it.target.max_len).contains(&frame.len())
            && it.add(frame)
    }) == Some(true)
}

/// Batches the frame if this is a callback of a blocking handle, and otherwise sends it at once.
#[inline(never)]
pub fn inject(
    port: &'static OpenPort,
    pcap: usize,
    frame: &[u8],
    is_nonblocking: bool,
) -> Result<(), Errno> {
    if frame.len() < ETHERNET_HEADER {
        return Err(libc::EINVAL);
    }
    let try_batch = |it: &mut PendingFrames| {
        let may_batch = it.reading.is_some()
            && !is_nonblocking
            && frame.len() <= port.max_frame_len().min(MAX_BYTES);
        if may_batch && it.port.is_some_and(|known| std::ptr::eq(known, port)) && it.add(frame) {
            return true;
        }
        it.flush();
        if may_batch {
            it.bytes.resize(MAX_BYTES, 0);
            it.lengths.reserve_exact(MAX_FRAMES);
            it.port = Some(port);
            it.target = Target { pcap, max_len: port.max_frame_len() };
        }
        may_batch && it.add(frame)
    };
    if with_pending(try_batch) == Some(true) {
        Ok(())
    } else {
        send_now(port, frame, is_nonblocking)
    }
}

#[inline(never)]
fn send_now(port: &OpenPort, frame: &[u8], is_nonblocking: bool) -> Result<(), Errno> {
    flush_and_wait(port, || is_nonblocking)?;
    let send = |slice: &mut Slice| {
        slice.check().map_err(|_| libc::ENXIO)?;
        port.note_mtu(slice);
        if frame.len() > port.max_frame_len() {
            Err(libc::EMSGSIZE)
        } else {
            send_frames(port, slice, [frame].into_iter())
        }
    };
    port.with(send).unwrap_or(Err(libc::EBADF))?;
    // The frame has been accepted. If this wait is cut short, it leaves during a later call.
    let _ = flush_and_wait(port, || is_nonblocking);
    Ok(())
}
