//! Bringing the flows of a batch into the cache.
//!
//! To find a flow takes several reads from memory, each waiting for the last. In short loops the CPU does
//! those of many packets at once.

use super::table::{Entry, FairTable};
use super::{mark, network};
use netslice::{Bucket, Frame, cache};

const AT_ONCE: usize = 32;

/// Starts to load each frame's flow, and then lets `further` do the same for what that points to.
#[inline(never)]
pub fn warm<Flow>(
    frames: &mut [Frame],
    flows: &FairTable<Box<Flow>>,
    further: impl Fn(&Flow, &Frame),
) where
    Box<Flow>: Entry,
{
    for few in frames.chunks_mut(AT_ONCE) {
        let mut keys = [None; AT_ONCE];
        let mut found = [None; AT_ONCE];
        for (key, frame) in keys.iter_mut().zip(&mut *few) {
            let bucket = Bucket::of(mark::hosts(frame));
            let flow = network::packet(frame).map(|it| it.flow());
            *key = flow.ok().map(|flow| (bucket, flow.min(flow.reversed())));
        }
        for (flow, key) in found.iter_mut().zip(&keys[..few.len()]) {
            *flow =
                key.as_ref().and_then(|(bucket, key)| flows.peek(*bucket, key)).map(Box::as_ref);
        }
        found.into_iter().flatten().for_each(cache::prefetch);
        for (flow, frame) in found.into_iter().zip(&*few) {
            flow.inspect(|flow| further(flow, frame));
        }
    }
}
