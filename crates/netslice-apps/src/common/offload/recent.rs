//! The flows that a stage has seen lately, and when each is worth trying to offload.
//!
//! All replicas share the table, since an answer may come to another. It takes no lock and may forget
//! a flow or a count, which only delays that flow.

use hashbrown::DefaultHashBuilder;
use netslice::wire::FlowKey;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// Each flow may be in either cell of one pair.
const PAIRS: usize = 1 << 17;
/// A flow is first tried at its fourth packet, which spares the kernel's map single exchanges such as DNS.
const FIRST_WAIT: u32 = 3;
/// After each attempt the wait doubles, up to this power of two.
const MAX_BACKOFF: u32 = 10;
/// A flow that is offloaded may be taken back, and is then tried again after at least this power of two.
const BACKOFF_AFTER_SUCCESS: u32 = 4;

/// What has come of trying to offload a flow.
#[derive(Clone, Copy)]
pub enum Attempt {
    Failed,
    Succeeded,
    /// The flow was offloaded already.
    Needless,
}

/// What a cell holds.
#[derive(Clone, Copy)]
struct Cell {
    /// 16 bits of the flow's hash. It is zero only in an empty cell.
    tag: u32,
    /// Four bits.
    backoff: u32,
    /// How many more packets are to pass before the next try.
    wait: u32,
}

impl Cell {
    fn read(cell: &AtomicU32) -> Self {
        let bits = cell.load(Relaxed);
        Cell { tag: bits >> 16, backoff: bits >> 12 & 0xf, wait: bits & 0xfff }
    }

    fn write(self, cell: &AtomicU32) {
        cell.store(self.tag << 16 | self.backoff << 12 | self.wait, Relaxed);
    }

    fn with_backoff(self, backoff: u32) -> Self {
        Cell { backoff, wait: (1 << backoff) - 1, ..self }
    }
}

#[derive(Clone, Default)]
pub struct RecentFlows {
    pairs: Arc<OnceLock<Box<[[AtomicU32; 2]]>>>,
    hasher: DefaultHashBuilder,
}

impl RecentFlows {
    pub fn allocate(&self) {
        self.pairs.get_or_init(|| (0..PAIRS).map(|_| Default::default()).collect());
    }

    /// The flow's pair of cells, and its tag.
    #[inline]
    fn locate(&self, flow: &FlowKey) -> Option<(&[AtomicU32; 2], u32)> {
        let hash = self.hasher.hash_one(flow);
        let pair = self.pairs.get()?.get((hash >> 16) as usize % PAIRS)?;
        Some((pair, u32::from(hash as u16).max(1)))
    }

    fn find(&self, flow: &FlowKey) -> Option<&AtomicU32> {
        let (pair, tag) = self.locate(flow)?;
        pair.iter().find(|cell| Cell::read(cell).tag == tag)
    }

    pub fn has(&self, flow: &FlowKey) -> bool {
        self.find(flow).is_some()
    }

    /// Returns whether the flow is to be tried with this packet. One that `opens` a connection starts afresh.
    #[inline]
    pub fn count_packet(&self, flow: &FlowKey, opens: bool) -> bool {
        let Some((pair @ [newer, older], tag)) = self.locate(flow) else { return false };
        let new = Cell { tag, backoff: 0, wait: FIRST_WAIT - 1 };
        let Some(cell) = pair.iter().find(|cell| Cell::read(cell).tag == tag) else {
            Cell::read(newer).write(older);
            new.write(newer);
            return false;
        };
        match Cell::read(cell) {
            _ if opens => new.write(cell),
            Cell { wait: 0, .. } => return true,
            known => Cell { wait: known.wait - 1, ..known }.write(cell),
        }
        false
    }

    pub fn note_attempt(&self, flow: &FlowKey, attempt: Attempt) {
        let Some(cell) = self.find(flow) else { return };
        let known = Cell::read(cell);
        let doubled = (known.backoff + 1).min(MAX_BACKOFF);
        let backoff = match attempt {
            Attempt::Failed => doubled,
            // A flow that has to be offloaded again and again would use up the table's slots.
            Attempt::Succeeded => doubled.max(BACKOFF_AFTER_SUCCESS),
            Attempt::Needless => known.backoff,
        };
        known.with_backoff(backoff).write(cell);
    }

    /// Leaves a flow alone for as long as a failure ever does.
    pub fn postpone(&self, flow: &FlowKey) {
        if let Some(cell) = self.find(flow) {
            Cell::read(cell).with_backoff(MAX_BACKOFF).write(cell);
        }
    }
}
