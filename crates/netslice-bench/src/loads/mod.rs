//! The appliances between in-memory ports. The hidden subcommand `bench-load` runs one, so that
//! each has a process to itself. It says `ready` when it is warm, and measures from a SIGINT on.
//!
//! Each port receives its shuffled list over and over. A stage before each port checks every frame
//! that leaves until the lists have been through once, and from then on, while the clock runs, one
//! batch in 64.

pub mod accelerator;
mod gateway;

use crate::bgp_table::{self, GATEWAYS, Random};
use netslice::wire::{Builder, Mac, Packet, Prefix};
use netslice::{Account, Summary};
use netslice::{Batch, Context, Error, Graph, Needs, Offloads, Options, PortSpec, Result, Stage};
use netslice_apps::nat::{self, Nat};
use netslice_apps::relay::Relay;
use netslice_apps::router::{Interface, Router, Routes, Routing, Target, Way};
use netslice_apps::switch::Switch;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub const OWN: Mac = Mac([2, 0, 0, 0, 1, 0]);
const SESSIONS: u32 = 1_000_000;
const STATIONS: u16 = 10_000;
const RECEIVERS: u8 = 6;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Load {
    Router,
    Switch,
    Nat,
    Relay,
    Gateway,
    Repair,
    Dedup,
}

#[derive(clap::Args)]
pub struct Args {
    load: Load,

    #[command(flatten)]
    tunnel: gateway::Args,

    #[command(flatten)]
    accelerator: accelerator::Args,

    #[command(flatten)]
    options: Options,
}

type Frames = Vec<Vec<u8>>;
/// Whether a frame is right for this port.
type Rule = Arc<dyn Fn(usize, &[u8]) -> bool + Send + Sync>;

struct Check {
    port: usize,
    rule: Rule,
    in_full: usize,
    batches: u64,
}

impl Stage for Check {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.batches += 1;
        if self.in_full > 0 || self.batches.is_multiple_of(64) {
            self.in_full = self.in_full.saturating_sub(batch.len());
            let is_right = |frame: &netslice::Frame| {
                (self.rule)(self.port, frame)
                    && frame.packet().is_ok_and(|packet| packet.checksums_are_valid())
            };
            cx.count("wrong", batch.iter().filter(|frame| !is_right(frame)).count() as u64);
        }
        cx.send_all(0, batch);
    }
}

fn graph<S: Stage>(
    lists: [Frames; 2],
    rule: Rule,
    make: impl FnMut(usize) -> S + Send + 'static,
) -> Result<Graph> {
    let mut graph = Graph::new().stage("it", make);
    let in_full = lists.iter().map(Vec::len).max().unwrap_or(0);
    for (port, list) in lists.into_iter().enumerate() {
        let name = format!("check{port}");
        let rule = Arc::clone(&rule);
        graph = graph
            .port(&format!("port{port}"), PortSpec::null(list).with("mac", OWN)?)
            .stage(&name, move |_| Check { port, rule: Arc::clone(&rule), in_full, batches: 0 })
            .link(&format!("port{port} -> it.{port}"))
            .link(&format!("it.{port} -> {name} -> port{port}"));
    }
    Ok(graph)
}

/// The counts at the start and at the end of the window, which comes once all threads are warm.
pub fn sample(
    graph: Graph,
    is_warm: impl Fn(&Account) -> bool,
    options: &Options,
) -> Result<[Summary; 2]> {
    let window = options.duration.unwrap_or(Duration::from_secs(2));
    let mut options = options.clone();
    options.duration = Some(window + Duration::from_secs(20));
    let running = graph.start(&options)?;
    let sample = |pause| {
        std::thread::sleep(pause);
        running.sample().ok_or_else(|| Error::new("bench", "the run ended early"))
    };
    let mut first = sample(Duration::ZERO)?;
    while !first.threads.iter().all(|thread| is_warm(&thread.account)) {
        first = sample(Duration::from_millis(20))?;
    }
    // The other process of a pair may have taken longer to get here.
    status!("ready");
    while !netslice::cli::interrupted() {
        first = sample(Duration::from_millis(20))?;
    }
    Ok([first, sample(window)?])
}

/// Millions of frames a second that the ports took, once `warm_up` frames have come in.
fn measure(graph: Graph, warm_up: usize, options: &Options) -> Result<f64> {
    let [first, last] = sample(graph, |account| account.received >= 2 * warm_up as u64, options)?;
    let count = |all: &Summary, name| all.account.counters.get(name).copied().unwrap_or(0);
    // A switch floods until it has learned.
    if count(&last, "wrong") > 0
        || count(&last, "flooded") > count(&first, "flooded")
        || last.account.total_dropped() > 0
    {
        return Err(Error::new(
            "bench",
            format!("frames came out wrong: {}; {:?}", last.account, last.account.counters),
        ));
    }
    Ok((last.account.sent - first.account.sent) as f64 / (last.seconds - first.seconds) / 1e6)
}

fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, payload: &[u8]) -> Builder {
    Builder::udp(from.into(), to.into()).payload(payload).macs(gateway_mac(0), OWN).min_len(60)
}

fn gateway_mac(gateway: u8) -> Mac {
    Mac([2, 0, 0, 0, 2, gateway])
}

/// Gateway *n* is on port *n* mod 2.
pub fn routes(prefixes: &[(Prefix, u8)]) -> Result<Routes> {
    let mut routes = Routes::new(vec![Interface::new("port", Some(OWN), 1500); 2])?;
    let way =
        |gateway: u8| Way::new(usize::from(gateway % 2), Some([198, 18, 255, gateway].into()));
    (0..GATEWAYS)
        .for_each(|n| routes.add_neighbour(way(n).port, [198, 18, 255, n].into(), gateway_mac(n)));
    prefixes.iter().try_for_each(|&(prefix, gateway)| {
        routes.add(prefix, 0, Target::Via(vec![way(gateway)]))
    })?;
    routes.commit().map(|()| routes)
}

/// 198.18.0.0/16 is behind port 0, and 198.19.0.0/16 behind port 1.
fn two_networks() -> Result<Routing> {
    let network = |n: u8| Prefix::new([198, 18 + n, 0, 0].into(), 16).map(|prefix| (prefix, n));
    routes(&[0, 1].into_iter().filter_map(network).collect::<Vec<_>>()).map(Routing::with_routes)
}

fn is_routed(frame: &[u8], port: usize, gateway: u8) -> bool {
    port == usize::from(gateway % 2)
        && frame[..12] == [gateway_mac(gateway).0, OWN.0].concat()
        && frame[22] == 63
}

fn router(options: &Options) -> Result<f64> {
    let prefixes =
        bgp_table::prefixes().map_err(|error| Error::io("the corpus", "read it", &error))?;
    let frame = |&(to, gateway): &(_, u8)| udp(([198, 18, 0, 1], 1), (to, 2), &[gateway]).build();
    let mut list: Frames = bgp_table::destinations(&prefixes).iter().map(frame).collect();
    let count = list.len();
    let routing = Routing::with_routes(routes(&prefixes)?);
    let lists = [list.split_off(count / 2), list];
    measure(
        graph(lists, Arc::new(|port, frame| is_routed(frame, port, frame[42])), move |_| {
            Router::new(&routing)
        })?,
        count,
        options,
    )
}

/// Station *n* is behind port *n* mod 2. Each sends to one on the other port, and is sent to.
fn switch(options: &Options) -> Result<f64> {
    let mac = |station: u16| Mac([2, 0, 0, 3, (station >> 8) as u8, station as u8]);
    let lists = [0, 1].map(|port| {
        let [mut from, mut to] =
            [port, 1 - port].map(|port| (port..STATIONS).step_by(2).collect::<Vec<_>>());
        Random(port.into()).shuffle(&mut from);
        Random(u64::from(port) + 2).shuffle(&mut to);
        from.into_iter()
            .zip(to)
            .map(|(from, to)| {
                udp(([198, 18, 0, 1], 1), ([198, 18, 0, 2], 2), &[])
                    .macs(mac(from), mac(to))
                    .build()
            })
            .collect()
    });
    let switch = Switch::new(Default::default())?;
    measure(
        graph(lists, Arc::new(|port, frame| usize::from(frame[5] % 2) == port), move |_| {
            switch.clone()
        })?,
        STATIONS.into(),
        options,
    )
}

pub fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status
        .split_once("VmRSS:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
    1024.0 * kibibytes.unwrap_or(f64::NAN)
}

/// Half of the frames go out, and half are their replies. Returns the rate and the bytes of a session.
fn nat(options: &Options) -> Result<(f64, f64)> {
    let mut settings = nat::Settings::default();
    let routing = two_networks()?;
    settings.addresses = vec!["198.19.255.1-20".parse()?];
    let before = resident_bytes();
    let nat = Nat::new(&settings, &routing)?;
    let bytes = (resident_bytes() - before) / f64::from(SESSIONS);

    // The payload says which inside end a packet belongs to.
    let request = |session: u32| {
        let [_, high, low, port] = session.to_be_bytes();
        udp(
            ([198, 18, high, low], 4096 + u16::from(port)),
            ([198, 19, 0, port], 53),
            &[high, low, 0x10, port],
        )
        .build()
    };
    let mut requests: Frames = (0..SESSIONS).map(request).collect();
    Random(1).shuffle(&mut requests);
    let replies = Arc::new(Mutex::new(Frames::new()));
    let gathered = Arc::clone(&replies);
    let answer: Rule = Arc::new(move |_, frame| {
        let reply = |packet: Packet<&[u8]>| {
            udp(packet.flow().destination(), packet.flow().source(), packet.payload()).build()
        };
        gathered
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(Packet::parse(frame).map(reply));
        true
    });
    let mut once = Options::default();
    let first = nat.clone();
    once.count = Some(SESSIONS.into());
    once.duration = Some(Duration::from_secs(20));
    graph([requests.clone(), Vec::new()], answer, move |_| first.clone())?.start(&once)?.wait()?;
    let mut replies = std::mem::take(&mut *replies.lock().unwrap_or_else(PoisonError::into_inner));
    Random(2).shuffle(&mut replies);
    if [nat.sessions(), replies.len()] != [SESSIONS as usize; 2] {
        return Err(Error::new("bench", format!("only {} sessions began", nat.sessions())));
    }
    let rule: Rule = Arc::new(|port, frame| {
        is_routed(frame, port, port as u8)
            && if port == 0 {
                frame[32..34] == frame[42..44] && frame[36..38] == frame[44..46]
            } else {
                frame[26..29] == [198, 19, 255]
            }
    });
    Ok((
        measure(
            graph([requests, replies], rule, move |_| nat.clone())?,
            2 * SESSIONS as usize,
            options,
        )?,
        bytes,
    ))
}

fn relay(options: &Options) -> Result<f64> {
    let listen = SocketAddr::from(([198, 18, 0, 1], 5000));
    let receivers: Vec<_> =
        (1..=RECEIVERS).map(|n| SocketAddr::new(IpAddr::from([198, 19, 0, n]), n.into())).collect();
    let relay = Relay::new(listen, None, &receivers, &two_networks()?)?;
    let list: Frames = (0..=255).map(|n| udp(([198, 18, 1, n], 1), listen, &[n]).build()).collect();
    let rule: Rule = Arc::new(|port, frame| {
        is_routed(frame, port, 1) && frame[33] == frame[37] && frame[26..30] == [198, 18, 0, 1]
    });
    measure(graph([list, Vec::new()], rule, move |_| relay.clone())?, 256, options)
}

pub fn run(Args { load, tunnel, accelerator, options }: &Args) -> Result<()> {
    netslice::cli::catch_signals()?;
    let (rate, bytes) = match load {
        Load::Router => (router(options)?, 0.0),
        Load::Switch => (switch(options)?, 0.0),
        Load::Nat => nat(options)?,
        Load::Relay => (relay(options)?, 0.0),
        Load::Gateway => return gateway::run(tunnel, options),
        Load::Repair => return accelerator::repair(accelerator, tunnel.len, options),
        Load::Dedup => return accelerator::dedup(accelerator, options),
    };
    show!("{}", serde_json::json!({ "mpps": rate, "bytes": bytes }));
    Ok(())
}
