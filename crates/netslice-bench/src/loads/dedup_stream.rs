//! Both ends of a tunnel with deduplication, on any number of slices, for as long as it is measured.
//!
//! Each slice sends blocks of random bytes, each twice, so that about half of the payload repeats.

use super::Window;
use super::accelerator::{HEADERS, NUMBER_OFFSET, PAYLOAD, datagram_headers, random_bytes};
use super::gateway::{WARM_UP_FRAMES, gateway_pair};
use netslice::{Batch, Context, Error, Graph, Options, PortSpec, Result, Stage};
use netslice_apps::gateway::*;
use serde_json::{Value, json};
use std::sync::Arc;

const CACHE_BYTES: u64 = 256 << 20;
/// How many datagrams a block has.
const BLOCK: usize = 16_384;
/// How many blocks each of two slices has. They are out of the cache before they come round again.
const BLOCKS: usize = 8;
/// A block's repeat starts this much later, so that none of its packets equals an earlier one.
const SHIFT: usize = 777;

/// Sends datagrams from its timer. Each has the offset of its payload in place of its ports.
#[derive(Clone)]
struct Source {
    bytes: Arc<[u8]>,
    headers: Vec<u8>,
    sent: usize,
}

impl Stage for Source {
    fn start(&mut self, cx: &mut Context) {
        cx.wake_at(cx.now());
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.consume_all(batch);
    }

    fn timer(&mut self, cx: &mut Context) {
        for _ in 0..64 {
            let Some(mut frame) = cx.alloc(HEADERS + PAYLOAD) else { break };
            let pass = self.sent / BLOCK;
            let block = cx.replica() % 2 * BLOCKS + pass / 2 % BLOCKS;
            let offset = (block * BLOCK + self.sent % BLOCK) * PAYLOAD + pass % 2 * SHIFT;
            frame[..HEADERS].copy_from_slice(&self.headers);
            frame[NUMBER_OFFSET..][..4].copy_from_slice(&(offset as u32).to_be_bytes());
            frame[HEADERS..].copy_from_slice(&self.bytes[offset..][..PAYLOAD]);
            cx.send(0, frame);
            self.sent += 1;
        }
        cx.wake_at(cx.now());
    }
}

/// Drops the datagrams whose payload is not the one that they name.
struct Check(Arc<[u8]>);

impl Check {
    fn expected_payload(&self, frame: &[u8]) -> Option<&[u8]> {
        let offset = u32::from_be_bytes(*frame.get(NUMBER_OFFSET..)?.first_chunk()?);
        self.0.get(offset as usize..)?.get(..PAYLOAD)
    }
}

impl Stage for Check {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for wrong in batch.extract(|frame| self.expected_payload(frame) != frame.get(HEADERS..)) {
            cx.discard(wrong, "wrong");
        }
        cx.send_all(cx.opposite(), batch);
    }
}

/// Measures Gbit/s of payload that comes out right, and the percentage that is `saved`.
pub fn run(options: &Options) -> Result<Value> {
    let bytes: Arc<[u8]> = random_bytes(2 * BLOCKS * BLOCK * PAYLOAD + SHIFT).into();
    let source = Source { bytes: Arc::clone(&bytes), headers: datagram_headers(), sent: 0 };
    let mut features = Features::default();
    features.dedup = Some(CACHE_BYTES);
    let mut graph = Graph::new()
        .port("lan1", PortSpec::null([]))
        .stage("source", move |_| source.clone())
        .stage("check", move |_| Check(Arc::clone(&bytes)));
    for (side, gateway) in gateway_pair(Default::default(), features)?.into_iter().enumerate() {
        let for_selectors = gateway.clone();
        let for_accelerator = gateway.clone();
        graph = graph
            .stage(&format!("selectors{side}"), move |_| Selectors::new(&for_selectors))
            .stage(&format!("accelerate{side}"), move |_| Accelerate::new(&for_accelerator))
            .stage(&format!("esp{side}"), move |_| Protect::new(&gateway));
    }
    let graph = graph
        .link("source <-> selectors0 <-> accelerate0 <-> esp0.0")
        .link("esp0.1 <-> esp1.1")
        .link("esp1.0 <-> accelerate1.1")
        .link("accelerate1.0 <-> selectors1.1")
        .link("selectors1.0 <-> check.0")
        .link("check.1 <-> lan1");
    // The caches' pages are all in use by then.
    let window = Window::measure(graph, |account| account.sent > 3 * WARM_UP_FRAMES, options)?;
    let saved = 100.0 * window.count("saved_bytes") / window.count("data_bytes");
    let Window { first, last } = &window;
    if last.account.total_dropped() > first.account.total_dropped() || saved < 40.0 {
        return Err(Error::new("bench", format!("{saved:.0}% was saved: {}", last.account)));
    }
    let gigabits = window.sent() * 8.0 * PAYLOAD as f64 / 1e9;
    Ok(json!({ "both": gigabits / window.seconds(), "saved": saved }))
}
