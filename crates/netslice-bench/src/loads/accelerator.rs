//! Loss repair (FEC) and deduplication in memory: two gateways in one graph, with a lossy link
//! between them.
//!
//! Clocks are read between the stages. Each direction is charged all the time but that of ESP, the
//! link and the other direction, so both pay for the ports, the source and the check.

use super::gateway::{Stopwatch, WARM_UP_FRAMES, gateway_pair, source_port};
use super::{Window, counter, resident_bytes, wait_for};
use netslice::wire::Builder;
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::{Batch, Context, Error, Graph, Options, PortSpec, Result, Running, Stage, Summary};
use netslice_apps::gateway::*;
use netslice_apps::wan::{self, Wan};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

const CACHE_BYTES: u64 = 1 << 30;
/// The length of the stream's first half.
const HALF: usize = 512 << 20;
/// The second half repeats the first from this byte on, so none of its packets equals an earlier one.
const SHIFT: usize = 12_345;
pub const PAYLOAD: usize = 1400;
/// The Ethernet, IPv4 and UDP headers.
pub const HEADERS: usize = 42;
const IP_AND_UDP_HEADERS: usize = HEADERS - Ethernet::LEN;
/// A datagram's number stands in place of its two UDP ports.
pub const NUMBER_OFFSET: usize = Ethernet::LEN + Ipv4::LEN;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Random bytes from xorshift64.
pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend(state.to_le_bytes());
    }
    bytes
}

/// Random bytes, and then the same bytes again.
pub fn repeating_stream() -> Vec<u8> {
    let mut bytes = random_bytes(HALF);
    bytes.extend_from_within(SHIFT..);
    bytes
}

/// The headers of a datagram with [`PAYLOAD`] bytes from one LAN to the other.
pub fn datagram_headers() -> Vec<u8> {
    let ends = [[198, 18, 0, 2], [198, 19, 0, 2]].map(|host| (host, 1).into());
    let mut headers = Builder::udp(ends[0], ends[1]).payload(&[0; PAYLOAD]).build();
    headers.truncate(HEADERS);
    // A UDP checksum of zero means none, so one header serves for every payload.
    headers[HEADERS - 2..].fill(0);
    headers
}

/// Counts the bytes that ESP carries, in both directions.
struct ByteCounter;

impl Stage for ByteCounter {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.count("carried", batch.iter().map(|frame| (frame.len() - Ethernet::LEN) as u64).sum());
        cx.send_all(cx.opposite(), batch);
    }
}

/// Both gateways and the link, from the stage `in` to the stage `out`. The caller links `in.0` and
/// `out.1`.
fn tunnel(features: Features, loss: &str) -> Result<Graph> {
    let gateways = gateway_pair(Default::default(), features)?;
    let mut link = wan::Settings::default();
    link.limit = 1024;
    link.set("loss", loss)?;
    let link = Wan::new(link)?;
    let mut graph = Graph::new()
        .stage("meter", |_| ByteCounter)
        .stage("link", move |_| link.clone())
        .stage("in", |_| Stopwatch("ports"))
        .stage("encoded", |_| Stopwatch("sending"))
        .stage("opened", |_| Stopwatch("between"))
        .stage("out", |_| Stopwatch("receiving"));
    for (side, gateway) in gateways.into_iter().enumerate() {
        let for_selectors = gateway.clone();
        let for_accelerator = gateway.clone();
        graph = graph
            .stage(&format!("selectors{side}"), move |_| Selectors::new(&for_selectors))
            .stage(&format!("accelerate{side}"), move |_| Accelerate::new(&for_accelerator))
            .stage(&format!("esp{side}"), move |_| Protect::new(&gateway));
    }
    Ok(graph
        .link("in.1 <-> selectors0.0")
        .link("selectors0.1 <-> accelerate0 <-> encoded <-> esp0 <-> link.0")
        .link("link.1 <-> esp1.1")
        .link("esp1.0 <-> meter.0")
        .link("meter.1 <-> opened.0")
        .link("opened.1 <-> accelerate1.1")
        .link("accelerate1.0 <-> selectors1.1")
        .link("selectors1.0 <-> out.0"))
}

/// Gbit/s of `sending` and of `receiving`, if `bytes` were delivered in the window.
fn rates(bytes: f64, window: &Window) -> Value {
    let gigabits = 8.0 * bytes / 1e9;
    let seconds = window.seconds() - window.count("between") / 1e9;
    json!({
        "sending": gigabits / (seconds - window.count("receiving") / 1e9),
        "receiving": gigabits / (seconds - window.count("sending") / 1e9),
    })
}

pub fn repair(loss: &str, len: usize, options: &Options) -> Result<Value> {
    let mut features = Features::default();
    features.fec = Some("8,3".parse()?);
    let graph = tunnel(features, loss)?
        .port("lan0", source_port(len)?)
        .port("lan1", PortSpec::null([]))
        .link("lan0 <-> in.0")
        .link("out.1 <-> lan1");
    let window = Window::measure(graph, |account| account.sent > WARM_UP_FRAMES, options)?;
    if window.sent() < 0.999 * window.received() {
        let cause = format!("losses were not repaired: {}", window.last.account);
        return Err(Error::new("bench", cause));
    }
    Ok(rates(window.sent() * len as f64, &window))
}

/// Cuts the stream into numbered datagrams.
#[derive(Clone)]
struct StreamSource {
    stream: Arc<[u8]>,
    headers: Vec<u8>,
    /// The number of the next datagram.
    next: usize,
    /// Whether each half of the stream may be sent.
    released: Arc<[AtomicBool; 2]>,
}

impl Stage for StreamSource {
    fn start(&mut self, cx: &mut Context) {
        cx.wake_at(cx.now());
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.consume_all(batch);
    }

    fn timer(&mut self, cx: &mut Context) {
        for _ in 0..64 {
            let offset = self.next * PAYLOAD;
            let is_released = self.released[usize::from(offset >= HALF)].load(Relaxed);
            if !is_released || offset + PAYLOAD > self.stream.len() {
                return cx.wake_at(cx.now() + Duration::from_micros(200));
            }
            let Some(mut frame) = cx.alloc(HEADERS + PAYLOAD) else { break };
            frame[..HEADERS].copy_from_slice(&self.headers);
            frame[NUMBER_OFFSET..][..4].copy_from_slice(&(self.next as u32).to_be_bytes());
            frame[HEADERS..].copy_from_slice(&self.stream[offset..][..PAYLOAD]);
            cx.send(0, frame);
            self.next += 1;
        }
        cx.wake_at(cx.now());
    }
}

/// Compares every payload with the stream.
struct StreamCheck(Arc<[u8]>);

impl StreamCheck {
    fn expected_payload(&self, frame: &[u8]) -> Option<&[u8]> {
        let number = u32::from_be_bytes(*frame.get(NUMBER_OFFSET..)?.first_chunk()?);
        self.0.get(number as usize * PAYLOAD..)?.get(..PAYLOAD)
    }
}

impl Stage for StreamCheck {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let right = batch
            .iter()
            .filter(|frame| self.expected_payload(frame) == frame.get(HEADERS..))
            .count();
        cx.count("right", right as u64);
        cx.count("wrong", (batch.len() - right) as u64);
        cx.consume_all(batch);
    }
}

fn tunnel_is_up(running: &Running, stage: &str) -> bool {
    running.command_stage(stage, &["tunnels"]).is_ok_and(|lines| lines.concat().contains(" up "))
}

/// Waits until the first gateway has taken this many datagrams in all.
fn wait_for_datagrams(running: &Running, count: usize) -> Result<Summary> {
    let bytes = (count * (IP_AND_UDP_HEADERS + PAYLOAD)) as u64;
    wait_for(running, POLL_INTERVAL, |summary| counter(summary, "data_bytes") >= bytes)
}

/// The bytes that came out of ESP at the receiver, for each datagram that it rebuilt from them.
fn carried_per_datagram(window: &Window) -> f64 {
    window.count("carried") / window.count("right")
}

/// Sends the stream once. Besides the rates, the results have the `growth` of the first half and
/// what is `removed` from the second, both in percent, and the `memory` for each byte of cache.
pub fn dedup(loss: &str, options: &Options) -> Result<Value> {
    let stream: Arc<[u8]> = repeating_stream().into();
    let datagrams = stream.len() / PAYLOAD;
    let released: Arc<[AtomicBool; 2]> = Arc::default();
    let resident_before = resident_bytes();

    let source = StreamSource {
        stream: Arc::clone(&stream),
        headers: datagram_headers(),
        next: 0,
        released: Arc::clone(&released),
    };
    let mut features = Features::default();
    features.dedup = Some(CACHE_BYTES);
    let graph = tunnel(features, loss)?
        .port("unused", PortSpec::null([]))
        .stage("source", move |_| source.clone())
        .stage("check", move |_| StreamCheck(Arc::clone(&stream)))
        .link("source <-> in.0")
        .link("out.1 -> check")
        .link("unused -> out.1");
    let mut options = options.clone();
    options.duration = Some(Duration::from_secs(25));
    let running = graph.start(&options)?;

    let start = wait_for(&running, POLL_INTERVAL, |_| {
        tunnel_is_up(&running, "esp0") && tunnel_is_up(&running, "esp1")
    })?;
    status!("ready");
    released[0].store(true, Relaxed);
    let middle = wait_for_datagrams(&running, HALF.div_ceil(PAYLOAD))?;
    released[1].store(true, Relaxed);
    let end = wait_for_datagrams(&running, datagrams)?;
    if counter(&end, "wrong") > 0 || end.account.dropped.keys().any(|reason| reason != "lost") {
        return Err(Error::new("bench", format!("frames came out wrong: {}", end.account)));
    }

    let first_half = carried_per_datagram(&Window { first: start.clone(), last: middle.clone() });
    let second_half = carried_per_datagram(&Window { first: middle, last: end.clone() });
    let growth = first_half / (IP_AND_UDP_HEADERS + PAYLOAD) as f64 - 1.0;
    let removed = 1.0 - (second_half - IP_AND_UDP_HEADERS as f64) / PAYLOAD as f64;
    // Each of the two gateways has a cache for each direction.
    let memory = (resident_bytes() - resident_before) / (4 * CACHE_BYTES) as f64;

    let whole = Window { first: start, last: end };
    let mut results = rates(whole.count("right") * PAYLOAD as f64, &whole);
    results["growth"] = (100.0 * growth).into();
    results["removed"] = (100.0 * removed).into();
    results["memory"] = memory.into();
    Ok(results)
}
