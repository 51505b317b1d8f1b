//! Prefetches the flows of a batch.
//!
//! A flow lookup is a chain of dependent cache misses. Splitting it into short loops lets the CPU
//! overlap the misses of many packets.

use super::{Entry, FairTable};
use crate::ids::{mark, network};
use netslice::{Bucket, Frame, cache};

const CHUNK_LEN: usize = 32;

/// Prefetches each frame's flow, and then lets `further` prefetch what the flow points to.
#[inline(never)]
pub fn prefetch_flows<Flow>(
    frames: &mut [Frame],
    flows: &FairTable<Box<Flow>>,
    further: impl Fn(&Flow, &Frame),
) where
    Box<Flow>: Entry,
{
    for chunk in frames.chunks_mut(CHUNK_LEN) {
        let mut keys = [None; CHUNK_LEN];
        let mut found = [None; CHUNK_LEN];
        for (key, frame) in keys.iter_mut().zip(&mut *chunk) {
            let bucket = Bucket::of(mark::steering_hash(frame));
            let flow = network::packet(frame).map(|it| it.flow());
            *key = flow.ok().map(|flow| (bucket, flow.min(flow.reversed())));
        }
        for (flow, key) in found.iter_mut().zip(&keys[..chunk.len()]) {
            *flow =
                key.as_ref().and_then(|(bucket, key)| flows.peek(*bucket, key)).map(Box::as_ref);
        }
        found.into_iter().flatten().for_each(cache::prefetch);
        for (flow, frame) in found.into_iter().zip(&*chunk) {
            if let Some(flow) = flow {
                further(flow, frame);
            }
        }
    }
}
