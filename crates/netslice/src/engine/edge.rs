//! An edge between two threads: a single-producer, single-consumer ring, and a bell.

use crate::bell::{self, Ringer};
use crate::sys::waker::Waker;
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// How a thread is woken. It is alone on its cache line.
#[repr(align(128))]
pub struct Doorbell {
    asleep: AtomicU64,
    pub waker: Arc<Waker>,
}

impl Doorbell {
    pub fn new(waker: Arc<Waker>) -> Arc<Self> {
        Arc::new(Doorbell { asleep: AtomicU64::new(0), waker })
    }

    pub fn doze(&self) {
        bell::doze(&self.asleep);
    }

    pub fn woke(&self) {
        bell::woke(&self.asleep);
    }
}

pub fn edge<T>(size: usize, reader: &Arc<Doorbell>) -> (Outbox<T>, Inbox<T>) {
    let (ring, reading) = RingBuffer::new(size);
    let backlog = Vec::with_capacity(2 * size);
    let reader = Arc::clone(reader);
    let outbox = Outbox { ring, backlog, reader, ringer: Ringer::default(), sent: 0 };
    (outbox, Inbox { ring: reading, received: 0 })
}

pub struct Outbox<T> {
    ring: Producer<T>,
    /// What is still to go into the ring.
    pub backlog: Vec<T>,
    reader: Arc<Doorbell>,
    ringer: Ringer,
    pub sent: u64,
}

impl<T> Outbox<T> {
    /// Moves as much of the backlog into the ring as fits, and returns whether any did.
    #[inline]
    pub fn push(&mut self) -> bool {
        // Only when it looks too full is the reader's position fetched from its core.
        let room = match self.ring.cached_slots() {
            cached if cached >= self.backlog.len() => cached,
            _ => self.ring.slots(),
        };
        let count = self.backlog.len().min(room);
        let Some(chunk) = self.ring.write_chunk_uninit(count).ok().filter(|_| count > 0) else {
            return false;
        };
        self.sent += chunk.fill_from_iter(self.backlog.drain(..count)) as u64;
        if self.ringer.published(&self.reader.asleep) {
            self.reader.waker.wake();
        }
        true
    }

    /// Like [`push`](Self::push). Until this has returned false, the thread must not sleep.
    #[inline]
    pub fn end_turn(&mut self) -> bool {
        self.push();
        let wrote = self.ringer.wrote();
        if self.ringer.turn_ended(&self.reader.asleep) {
            self.reader.waker.wake();
        }
        wrote
    }
}

pub struct Inbox<T> {
    ring: Consumer<T>,
    pub received: u64,
}

impl<T> Inbox<T> {
    /// Appends up to `limit` entries, and returns whether there were any.
    #[inline]
    pub fn pull(&mut self, limit: usize, into: &mut Vec<T>) -> bool {
        let waiting = match self.ring.cached_slots() {
            cached if cached >= limit => cached,
            _ => self.ring.slots(),
        };
        let Some(chunk) = self.ring.read_chunk(waiting.min(limit)).ok().filter(|_| waiting > 0)
        else {
            return false;
        };
        self.received += chunk.len() as u64;
        // `Vec` trusts the length of a range, and so checks its room once and not for each entry.
        let count = chunk.len();
        let mut entries = chunk.into_iter();
        into.extend((0..count).map(|_| entries.next().expect("a chunk is as long as it says")));
        true
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }

    /// How many entries are waiting, and how many can.
    pub fn fill(&self) -> (usize, usize) {
        (self.ring.slots(), self.ring.buffer().capacity())
    }
}
