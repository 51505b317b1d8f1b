//! Loss repair and deduplication in memory: two gateways in one graph, with a lossy link between them.
//!
//! Clocks are read between the stages. Each direction is charged all the time but that of ESP, the
//! link and the other direction, so both pay for the ports, the source and the check.

use super::gateway::{Lap, gateway};
use crate::loads;
use netslice::wire::Builder;
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::{Batch, Context, Error, Graph, Options, PortSpec, Result, Stage, Summary};
use netslice_apps::gateway::*;
use netslice_apps::wan::{self, Wan};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub const CACHE: u64 = 1 << 30;
const HALF: usize = 512 << 20;
/// The second half is the first from this byte on, so no packet of it is the same as an earlier one.
const SHIFT: usize = 12_345;
const PAYLOAD: usize = 1400;
const HEADERS: usize = 42;

#[derive(clap::Args)]
#[group(id = "accelerator")]
pub struct Args {
    #[arg(long, default_value = "0")]
    loss: String,
}

/// Random bytes, and then the same again.
pub fn stream() -> Vec<u8> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let word = |_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    };
    let mut bytes = Vec::with_capacity(2 * HALF);
    bytes.extend((0..HALF / 8).flat_map(word));
    bytes.extend_from_within(SHIFT..);
    bytes
}

/// Counts what ESP carries, either way.
struct Meter;

impl Stage for Meter {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.count("carried", batch.iter().map(|frame| (frame.len() - Ethernet::LEN) as u64).sum());
        cx.send_all(cx.opposite(), batch);
    }
}

/// From the stage `in` to the stage `out`, whose other sides are left to the caller.
fn chain(features: Features, loss: &str) -> Result<Graph> {
    let keys = [PrivateKey::generate()?, PrivateKey::generate()?];
    let [near, far] = [0, 1].map(|side| gateway(side, &keys, Default::default(), features));
    let near = near?;
    let far = far?;
    let mut link = wan::Settings::default();
    link.limit = 1024;
    link.set("loss", loss)?;
    let link = Wan::new(link)?;
    let mut graph = Graph::new().stage("meter", |_| Meter).stage("link", move |_| link.clone());
    for (name, lap) in
        [("in", "ports"), ("encoded", "sending"), ("opened", "between"), ("out", "receiving")]
    {
        graph = graph.stage(name, move |_| Lap(lap));
    }
    for (side, gateway) in [near, far].into_iter().enumerate() {
        let [first, second, third] = [(); 3].map(|()| gateway.clone());
        graph = graph
            .stage(&format!("selectors{side}"), move |_| Selectors::new(&first))
            .stage(&format!("accelerate{side}"), move |_| Accelerate::new(&second))
            .stage(&format!("esp{side}"), move |_| Protect::new(&third));
    }
    let links = [
        "in.1 <-> selectors0.0",
        "selectors0.1 <-> accelerate0 <-> encoded <-> esp0 <-> link.0",
        "link.1 <-> esp1.1",
        "esp1.0 <-> meter.0",
        "meter.1 <-> opened.0",
        "opened.1 <-> accelerate1.1",
        "accelerate1.0 <-> selectors1.1",
        "selectors1.0 <-> out.0",
    ];
    Ok(links.into_iter().fold(graph, Graph::link))
}

fn counter(summary: &Summary, name: &str) -> f64 {
    summary.account.counters.get(name).copied().unwrap_or(0) as f64
}

/// Gbit/s of sending and of receiving.
fn rates(bytes: f64, [first, last]: [&Summary; 2]) -> [f64; 2] {
    let spent = |name| (counter(last, name) - counter(first, name)) / 1e9;
    let seconds = last.seconds - first.seconds - spent("between");
    ["receiving", "sending"].map(|other| 8.0 * bytes / (seconds - spent(other)) / 1e9)
}

pub fn repair(Args { loss }: &Args, len: usize, options: &Options) -> Result<()> {
    let mut features = Features::default();
    features.fec = Some("8,3".parse()?);
    let graph = chain(features, loss)?
        .port("lan0", format!("null:,flows=256,size={}", len + 18).parse()?)
        .port("lan1", PortSpec::null([]))
        .link("lan0 <-> in.0")
        .link("out.1 <-> lan1");
    let [first, last] = loads::sample(graph, |account| account.sent > 100_000, options)?;
    let grown = |count: fn(&Summary) -> u64| (count(&last) - count(&first)) as f64;
    let taken = grown(|it| it.account.received);
    let sent = grown(|it| it.account.sent);
    if sent < 0.999 * taken {
        return Err(Error::new("bench", format!("losses were not repaired: {}", last.account)));
    }
    let [sending, receiving] = rates(sent * len as f64, [&first, &last]);
    show!("{}", serde_json::json!({ "sending": sending, "receiving": receiving }));
    Ok(())
}

/// Cuts the stream into datagrams, whose ports hold their number.
struct Source {
    stream: Arc<[u8]>,
    headers: Vec<u8>,
    next: usize,
    /// Whether each half may be sent.
    gates: Arc<[AtomicBool; 2]>,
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
            let is_open = self.gates[usize::from(self.next * PAYLOAD >= HALF)].load(Relaxed);
            let payload =
                self.stream.get(self.next * PAYLOAD..).and_then(<[u8]>::first_chunk::<PAYLOAD>);
            let Some(payload) = payload.filter(|_| is_open) else {
                return cx.wake_at(cx.now() + Duration::from_micros(200));
            };
            let Some(mut frame) = cx.alloc(HEADERS + PAYLOAD) else { break };
            frame[..HEADERS].copy_from_slice(&self.headers[..HEADERS]);
            frame[Ethernet::LEN + Ipv4::LEN..][..4]
                .copy_from_slice(&(self.next as u32).to_be_bytes());
            frame[HEADERS..].copy_from_slice(payload);
            cx.send(0, frame);
            self.next += 1;
        }
        cx.wake_at(cx.now());
    }
}

/// Compares every payload with the stream.
struct Check(Arc<[u8]>);

impl Stage for Check {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let is_right = |frame: &&netslice::Frame| {
            let number = frame
                .get(Ethernet::LEN + Ipv4::LEN..)
                .and_then(<[u8]>::first_chunk)
                .map(|it| u32::from_be_bytes(*it));
            number.and_then(|number| self.0.get(number as usize * PAYLOAD..)?.get(..PAYLOAD))
                == frame.get(HEADERS..)
        };
        let right = batch.iter().filter(is_right).count();
        cx.count("right", right as u64);
        cx.count("wrong", (batch.len() - right) as u64);
        cx.consume_all(batch);
    }
}

pub fn dedup(Args { loss }: &Args, options: &Options) -> Result<()> {
    let stream: Arc<[u8]> = stream().into();
    let gates: Arc<[AtomicBool; 2]> = Arc::default();
    let before = loads::resident_bytes();
    let mut features = Features::default();
    features.dedup = Some(CACHE);
    let ends = [[198, 18, 0, 2], [198, 19, 0, 2]].map(|host| (host, 1).into());
    let mut headers = Builder::udp(ends[0], ends[1]).payload(&[0; PAYLOAD]).build();
    headers[HEADERS - 2..].fill(0);
    let read = Arc::clone(&stream);
    let opened = Arc::clone(&gates);
    let total = stream.len() / PAYLOAD;
    let graph = chain(features, loss)?
        .port("unused", PortSpec::null([]))
        .stage("source", move |_| Source {
            stream: Arc::clone(&read),
            headers: headers.clone(),
            next: 0,
            gates: Arc::clone(&opened),
        })
        .stage("check", move |_| Check(Arc::clone(&stream)))
        .link("source <-> in.0")
        .link("out.1 -> check")
        .link("unused -> out.1");
    let mut options = options.clone();
    options.duration = Some(Duration::from_secs(25));
    let running = graph.start(&options)?;
    let until = |is_there: &dyn Fn(&Summary) -> bool| loop {
        match running.sample() {
            None => return Err(Error::new("bench", "the run ended early")),
            Some(summary) if is_there(&summary) => return Ok(summary),
            Some(_) => std::thread::sleep(Duration::from_millis(2)),
        }
    };
    let is_up = |name: &str| {
        running.command_stage(name, &["tunnels"]).is_ok_and(|it| it.concat().contains(" up "))
    };
    let start = until(&|_| is_up("esp0") && is_up("esp1"))?;
    status!("ready");
    let send = |half: usize, packets: usize| {
        gates[half].store(true, Relaxed);
        until(&|it| {
            counter(it, "data_bytes") >= (packets * (PAYLOAD + HEADERS - Ethernet::LEN)) as f64
        })
    };
    let middle = send(0, HALF.div_ceil(PAYLOAD))?;
    let end = send(1, total)?;
    if counter(&end, "wrong") > 0.0 || end.account.dropped.keys().any(|reason| reason != "lost") {
        return Err(Error::new("bench", format!("frames came out wrong: {}", end.account)));
    }
    // As the receiver counts them: what came out of ESP, and the packets that were made of it.
    let bytes = |name, [from, to]: [&Summary; 2]| counter(to, name) - counter(from, name);
    let halves = [[&start, &middle], [&middle, &end]]
        .map(|half| (bytes("carried", half), bytes("right", half)));
    let [(first, first_packets), (second, second_packets)] = halves;
    let [sending, receiving] = rates(counter(&end, "right") * PAYLOAD as f64, [&start, &end]);
    let own_headers = (HEADERS - Ethernet::LEN) as f64;
    let results = serde_json::json!({
        "sending": sending,
        "receiving": receiving,
        "growth": 100.0 * (first / first_packets / (PAYLOAD as f64 + own_headers) - 1.0),
        "removed": 100.0 * (1.0 - (second / second_packets - own_headers) / PAYLOAD as f64),
        // Each of the two gateways has a cache for each direction.
        "memory": (loads::resident_bytes() - before) / (4 * CACHE) as f64,
    });
    show!("{results}");
    Ok(())
}
