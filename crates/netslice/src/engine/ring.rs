//! A single-producer, single-consumer ring between two threads, and the doorbell of its consumer.

use crate::sys::waker::Waker;
use crate::sys::wakeup::{self, Notifier};
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// Wakes a thread if it sleeps. All the rings that lead to a thread share its doorbell.
#[repr(align(128))]
pub struct Doorbell {
    asleep: AtomicU64,
    pub waker: Arc<Waker>,
}

impl Doorbell {
    pub fn new(waker: Arc<Waker>) -> Arc<Self> {
        Arc::new(Doorbell { asleep: AtomicU64::new(0), waker })
    }

    /// Asks the producers to wake the thread. It may sleep if its rings are still empty after this.
    pub fn arm(&self) {
        wakeup::arm(&self.asleep);
    }

    pub fn disarm(&self) {
        wakeup::disarm(&self.asleep);
    }
}

pub fn ring<T>(size: usize, consumer: &Arc<Doorbell>) -> (RingProducer<T>, RingConsumer<T>) {
    let (writing, reading) = RingBuffer::new(size);
    let producer = RingProducer {
        ring: writing,
        backlog: Vec::with_capacity(2 * size),
        consumer: Arc::clone(consumer),
        notifier: Notifier::default(),
        enqueued: 0,
    };
    (producer, RingConsumer { ring: reading, dequeued: 0 })
}

pub struct RingProducer<T> {
    ring: Producer<T>,
    /// The entries that have yet to go into the ring.
    pub backlog: Vec<T>,
    consumer: Arc<Doorbell>,
    notifier: Notifier,
    pub enqueued: u64,
}

impl<T> RingProducer<T> {
    /// Moves as much of the backlog into the ring as fits.
    #[inline]
    pub fn enqueue(&mut self) {
        // The consumer's index is on another core, so it is read only if the cached one is too old.
        let mut room = self.ring.cached_slots();
        if room < self.backlog.len() {
            room = self.ring.slots();
        }
        let count = self.backlog.len().min(room);
        if count == 0 {
            return;
        }
        let Ok(chunk) = self.ring.write_chunk_uninit(count) else { return };
        self.enqueued += chunk.fill_from_iter(self.backlog.drain(..count)) as u64;
        if self.notifier.published(&self.consumer.asleep) {
            self.consumer.waker.wake();
        }
    }

    /// A last [`enqueue`](Self::enqueue) for this turn. Returns whether the turn has enqueued
    /// anything, in which case the thread must take another turn before it sleeps.
    #[inline]
    pub fn end_turn(&mut self) -> bool {
        self.enqueue();
        let wrote = self.notifier.wrote();
        if self.notifier.turn_ended(&self.consumer.asleep) {
            self.consumer.waker.wake();
        }
        wrote
    }
}

pub struct RingConsumer<T> {
    ring: Consumer<T>,
    pub dequeued: u64,
}

impl<T> RingConsumer<T> {
    /// Appends up to `limit` entries to `out`, and returns whether there were any.
    #[inline]
    pub fn dequeue(&mut self, limit: usize, out: &mut Vec<T>) -> bool {
        let mut waiting = self.ring.cached_slots();
        if waiting < limit {
            waiting = self.ring.slots();
        }
        if waiting == 0 {
            return false;
        }
        let Ok(chunk) = self.ring.read_chunk(waiting.min(limit)) else { return false };
        let count = chunk.len();
        self.dequeued += count as u64;
        // `Vec` trusts the length of a range, and so checks its capacity once and not for each entry.
        let mut entries = chunk.into_iter();
        out.extend((0..count).map(|_| entries.next().expect("a chunk is as long as it says")));
        true
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy { queued: self.ring.slots(), size: self.ring.buffer().capacity() }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Occupancy {
    pub queued: usize,
    pub size: usize,
}
