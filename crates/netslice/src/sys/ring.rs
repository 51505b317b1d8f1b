//! The single-producer, single-consumer rings that AF_XDP shares with the kernel.
//!
//! Each end owns one free-running 32-bit index and only reads the other's. An entry belongs to
//! the consumer from the producer's release store until the consumer's.

use super::memory::Mapping;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use zerocopy::FromBytes;

const NEED_WAKEUP: u32 = 1;

/// Where the parts of a ring lie in its mapping: `struct xdp_ring_offset`.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Offsets {
    pub producer: u64,
    pub consumer: u64,
    pub entries: u64,
    pub flags: u64,
}

#[derive(Clone, Debug)]
pub struct Ring<T> {
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    entries: NonNull<T>,
    size: u32,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead into a mapping that the ring keeps alive, on any thread.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: FromBytes + Copy> Ring<T> {
    pub fn new(mapping: Mapping, offsets: Offsets, size: u32) -> Self {
        assert!(size.is_power_of_two());
        Ring {
            producer: mapping.at(offsets.producer as usize, 1),
            consumer: mapping.at(offsets.consumer as usize, 1),
            flags: mapping.at(offsets.flags as usize, 1),
            entries: mapping.at(offsets.entries as usize, size as usize),
            size,
            _mapping: Arc::new(mapping),
        }
    }

    #[inline]
    fn word(&self, word: NonNull<AtomicU32>) -> &AtomicU32 {
        // SAFETY: `new` checked that the word is in the mapping; both ends access it atomically.
        unsafe { word.as_ref() }
    }

    #[inline]
    fn entry(&self, index: u32) -> NonNull<T> {
        // SAFETY: `new` checked that `size` entries are in the mapping.
        unsafe { self.entries.add((index & (self.size - 1)) as usize) }
    }

    #[inline]
    fn read(&self, index: u32) -> T {
        // SAFETY: callers name only entries that the other end is not writing; any bytes are a `T`.
        unsafe { self.entry(index).read() }
    }
}

/// The end that writes entries.
#[derive(Debug)]
pub struct Producer<T> {
    ring: Ring<T>,
    next: u32,
    /// `next` may advance this far without reloading the consumer's index.
    limit: u32,
}

impl<T: FromBytes + Copy> Producer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.producer).load(Relaxed);
        Producer { ring, next, limit: next }
    }

    /// Entries that the consumer has not taken yet.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.next.wrapping_sub(self.ring.word(self.ring.consumer).load(Acquire)).min(self.ring.size)
    }

    /// The entries that are [`waiting`](Self::waiting).
    pub fn waiting_entries(&self) -> impl Iterator<Item = T> {
        (1..=self.waiting()).map(|back| self.ring.read(self.next.wrapping_sub(back)))
    }

    /// How many entries may be pushed.
    #[inline]
    pub fn room(&mut self) -> u32 {
        let room = self.ring.size - self.waiting();
        self.limit = self.next.wrapping_add(room);
        room
    }

    /// Writes an entry, which the consumer sees after [`publish`](Self::publish). Panics if there
    /// is no [`room`](Self::room).
    #[inline]
    pub fn push(&mut self, entry: T) {
        assert!(self.next != self.limit);
        // SAFETY: entries before `limit` have been released by the consumer.
        unsafe { self.ring.entry(self.next).write(entry) };
        self.next = self.next.wrapping_add(1);
    }

    #[inline]
    pub fn publish(&mut self) {
        self.ring.word(self.ring.producer).store(self.next, Release);
    }

    /// Whether the kernel has stopped polling this ring, and needs a system call to resume
    /// (`XDP_RING_NEED_WAKEUP`).
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.ring.word(self.ring.flags).load(Relaxed) & NEED_WAKEUP != 0
    }
}

/// The end that reads entries.
#[derive(Debug)]
pub struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
    limit: u32,
}

impl<T: FromBytes + Copy> Consumer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.consumer).load(Relaxed);
        Consumer { ring, next, limit: next }
    }

    /// Looks for new entries, and returns how many can be read.
    #[inline]
    pub fn available(&mut self) -> u32 {
        let produced = self.ring.word(self.ring.producer).load(Acquire);
        let available = produced.wrapping_sub(self.next).min(self.ring.size);
        self.limit = self.next.wrapping_add(available);
        available
    }

    /// The entry `ahead` of the next one, among those [`available`](Self::available).
    #[inline]
    pub fn peek(&self, ahead: u32) -> Option<T> {
        (ahead < self.limit.wrapping_sub(self.next))
            .then(|| self.ring.read(self.next.wrapping_add(ahead)))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let entry = self.peek(0)?;
        self.next = self.next.wrapping_add(1);
        Some(entry)
    }

    /// Gives the popped entries back to the producer.
    #[inline]
    pub fn release(&mut self) {
        self.ring.word(self.ring.consumer).store(self.next, Release);
    }
}

/// Both ends of a ring in private memory, with the indices at `start` and need-wakeup set.
#[cfg(test)]
pub fn in_memory<T: FromBytes + Copy>(size: u32, start: u32) -> (Producer<T>, Consumer<T>) {
    let offsets = Offsets { producer: 0, consumer: 64, flags: 128, entries: 192 };
    let mapping = Mapping::anonymous(192 + size as usize * size_of::<T>()).unwrap();
    let ring = Ring::new(mapping, offsets, size);
    ring.word(ring.producer).store(start, Relaxed);
    ring.word(ring.consumer).store(start, Relaxed);
    ring.word(ring.flags).store(NEED_WAKEUP, Relaxed);
    (Producer::new(ring.clone()), Consumer::new(ring))
}
