//! Sending. What callbacks inject is gathered, and leaves when their batch is done.

use crate::handle::Handle;
use crate::wire::Wire;
use netslice::{Batch, Slice, guest};
use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// This much always fits the room that a pool has for frames that wait.
pub const MAX_FRAMES: usize = 256;
const MAX_BYTES: usize = 24 << 10;
/// Frames of up to this length all take the same kind of buffer.
const SMALL: usize = 1518;
const ETHERNET_HEADER: usize = 14;

/// A signal ends a wait only if that goes on for this long, since its handler may want a restart.
const AFTER_SIGNAL: Duration = Duration::from_millis(100);

const NO_TARGET: (usize, usize) = (0, 0);

/// An `errno`.
type Refusal = c_int;

struct Gathered {
    /// The handle whose callbacks this thread is in.
    reading: Option<&'static Handle>,
    wire: Option<&'static Wire>,
    /// The address of the `pcap_t` that those are for, and the longest frame that it takes.
    target: (usize, usize),
    bytes: Vec<u8>,
    used: usize,
    lengths: Vec<u32>,
    batch: Option<Batch>,
}

thread_local! {
    static GATHERED: RefCell<Gathered> =
        const { RefCell::new(Gathered { reading: None, wire: None, target: NO_TARGET, batch: None, bytes: Vec::new(), used: 0, lengths: Vec::new() }) };
}

#[inline(always)]
fn gathered<T>(work: impl FnOnce(&mut Gathered) -> T) -> Option<T> {
    GATHERED.try_with(|it| it.try_borrow_mut().ok().map(|mut it| work(&mut it))).ok().flatten()
}

/// While it lives, this thread's injections are gathered.
pub struct Gathering(Option<&'static Handle>);

impl Gathering {
    pub fn begin(reading: &'static Handle) -> Self {
        Gathering(gathered(|it| it.reading.replace(reading)).flatten())
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        flush();
        gathered(|it| it.reading = self.0);
    }
}

#[inline]
pub fn flush() {
    gathered(Gathered::flush);
}

impl Gathered {
    #[inline(always)]
    fn add(&mut self, frame: &[u8]) -> bool {
        let has_room = self.lengths.len() < self.lengths.capacity();
        let place = self.bytes.get_mut(self.used..self.used + frame.len()).filter(|_| has_room);
        let Some(place) = place else { return false };
        self.lengths.push(frame.len() as u32);
        self.used += frame.len();
        copy(place, frame);
        true
    }

    fn flush(&mut self) {
        let Some(wire) = self.wire.take() else { return };
        self.target = NO_TARGET;
        let mut rest = &self.bytes[..];
        let batch = self.batch.get_or_insert_default();
        let mut frames = self.lengths.iter().map_while(|&len| rest.split_off(..len as usize));
        let longest = self.lengths.iter().copied().max().unwrap_or(0) as usize;
        wire.with(|slice| {
            slice.push();
            if longest <= SMALL {
                slice.context().alloc_many(longest, self.lengths.len(), batch);
                for (frame, bytes) in batch.iter_mut().zip(&mut frames) {
                    frame.truncate(bytes.len());
                    copy(frame, bytes);
                }
                slice.context().send_all(0, batch);
            }
            hand_over(wire, slice, frames)
        });
        let breaks = || self.reading.is_none_or(|reading| reading.breaks.load(Relaxed));
        let _ = await_room(wire, breaks);
        self.used = 0;
        self.lengths.clear();
    }
}

/// For a callback that calls `exit`.
impl Drop for Gathered {
    fn drop(&mut self) {
        self.reading = None;
        self.flush();
    }
}

/// For the shortest frames, a call of `memcpy` costs more than the copy.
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
fn hand_over<'a>(
    wire: &Wire,
    slice: &mut Slice,
    frames: impl Iterator<Item = &'a [u8]>,
) -> Result<(), Refusal> {
    wire.note_mtu(slice);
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
fn await_room(wire: &Wire, gives_up: impl Fn() -> bool) -> Result<(), Refusal> {
    let mut signalled: Option<Instant> = None;
    while let Some(pause) = wire.with(Slice::push).flatten() {
        if gives_up() {
            return Err(libc::EAGAIN);
        } else if signalled.is_some_and(|time| time.elapsed() > AFTER_SIGNAL) {
            return Err(libc::EINTR);
        } else if !guest::pause(pause) {
            signalled.get_or_insert_with(Instant::now);
        }
    }
    Ok(())
}

/// The short way for a frame that follows others to the same `pcap_t`. Returns whether it was taken.
#[inline(always)]
pub fn join(pcap: usize, frame: &[u8]) -> bool {
    gathered(|it| {
        it.target.0 == pcap
            && (ETHERNET_HEADER..=it.target.1).contains(&frame.len())
            && it.add(frame)
    }) == Some(true)
}

#[inline(never)]
pub fn inject(
    wire: &'static Wire,
    pcap: usize,
    frame: &[u8],
    never_blocks: bool,
) -> Result<(), Refusal> {
    if frame.len() < ETHERNET_HEADER {
        return Err(libc::EINVAL);
    }
    let gather = |it: &mut Gathered| {
        let waits =
            it.reading.is_some() && !never_blocks && frame.len() <= wire.longest().min(MAX_BYTES);
        if waits && it.wire.is_some_and(|known| std::ptr::eq(known, wire)) && it.add(frame) {
            return true;
        }
        it.flush();
        if waits {
            it.bytes.resize(MAX_BYTES, 0);
            it.lengths.reserve_exact(MAX_FRAMES);
            it.wire = Some(wire);
            it.target = (pcap, wire.longest());
        }
        waits && it.add(frame)
    };
    if gathered(gather) == Some(true) { Ok(()) } else { send_now(wire, frame, never_blocks) }
}

#[inline(never)]
fn send_now(wire: &Wire, frame: &[u8], never_blocks: bool) -> Result<(), Refusal> {
    await_room(wire, || never_blocks)?;
    let send = |slice: &mut Slice| {
        slice.check().map_err(|_| libc::ENXIO)?;
        wire.note_mtu(slice);
        if frame.len() > wire.longest() {
            Err(libc::EMSGSIZE)
        } else {
            hand_over(wire, slice, [frame].into_iter())
        }
    };
    wire.with(send).unwrap_or(Err(libc::EBADF))?;
    // It has been taken, and whatever ends this wait, it leaves at a later call.
    let _ = await_room(wire, || never_blocks);
    Ok(())
}
