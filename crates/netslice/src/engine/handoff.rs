//! Moving frames between slices: a single-producer, single-consumer ring for each pair.

use crate::account::reason;
use crate::slice::Signals;
use crate::{Batch, Context, Frame};
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

fn ring_size(slices: usize) -> usize {
    (4096 / slices).max(256)
}

/// The buffers of one slice that can be on their way to others.
pub fn buffers(slices: usize) -> usize {
    slices * ring_size(slices)
}

/// Alone on its cache line.
#[derive(Default)]
#[repr(align(128))]
struct Asleep(AtomicBool);

/// One slice's ends of the rings.
pub struct Exchange {
    index: usize,
    outbound: Vec<Producer<Frame>>,
    inbound: Vec<Consumer<Frame>>,
    asleep: Arc<[Asleep]>,
    signals: Arc<Signals>,
}

impl Exchange {
    pub fn mesh(signals: &Arc<Signals>) -> Vec<Exchange> {
        let slices = signals.wakers.len();
        let asleep: Arc<[Asleep]> = (0..slices).map(|_| Asleep::default()).collect();
        let end = |index| Exchange {
            index,
            outbound: Vec::new(),
            inbound: Vec::new(),
            asleep: Arc::clone(&asleep),
            signals: Arc::clone(signals),
        };
        let mut mesh: Vec<_> = (0..slices).map(end).collect();
        for (from, to) in (0..slices).flat_map(|from| (0..slices).map(move |to| (from, to))) {
            let (producer, consumer) = RingBuffer::new(ring_size(slices));
            mesh[from].outbound.push(producer);
            mesh[to].inbound.push(consumer);
        }
        mesh
    }

    /// Passes on the frames that the stage handed off.
    pub fn send(&mut self, cx: &mut Context) {
        for (to, frames) in
            cx.handed.iter_mut().enumerate().filter(|(_, frames)| !frames.is_empty())
        {
            let Some(ring) = self.outbound.get_mut(to).filter(|ring| !ring.is_abandoned()) else {
                cx.stock.discard_all(frames.drain(), reason::STOPPING);
                continue;
            };
            let (count, mut frames) = (frames.len().min(ring.slots()), frames.drain());
            if let Ok(chunk) = ring.write_chunk_uninit(count) {
                chunk.fill_from_iter(&mut frames);
            }
            cx.stock.discard_all(frames, reason::HANDOFF_FULL);
            // Pairs with the fence in `may_sleep`: either we see the flag, or it sees the frames.
            fence(Ordering::SeqCst);
            if self.asleep[to].0.load(Ordering::Relaxed) {
                self.signals.wakers[to].wake();
            }
        }
    }

    /// Appends up to `limit` frames from each slice.
    pub fn receive(&mut self, limit: usize, into: &mut Batch) {
        for ring in &mut self.inbound {
            if let Ok(chunk) = ring.read_chunk(ring.slots().min(limit))
                && !chunk.is_empty()
            {
                into.0.extend(chunk);
            }
        }
    }

    /// Asks to be woken from now on, and returns whether nothing came before that.
    pub fn may_sleep(&self) -> bool {
        self.asleep[self.index].0.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.inbound.iter().all(Consumer::is_empty)
    }

    pub fn woke(&self) {
        self.asleep[self.index].0.store(false, Ordering::Relaxed);
    }

    /// Tells the others that nothing more will come from here.
    pub fn hang_up(&mut self) {
        self.outbound.clear();
    }

    /// Whether everyone has hung up, and all that they sent was received.
    pub fn is_finished(&self) -> bool {
        let abandoned = self.inbound.iter().all(Consumer::is_abandoned);
        fence(Ordering::Acquire);
        abandoned && self.inbound.iter().all(Consumer::is_empty)
    }
}
