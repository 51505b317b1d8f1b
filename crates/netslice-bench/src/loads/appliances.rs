//! The router, the switch, the NAT, the relay and the flow meter between two in-memory ports.
//!
//! Each port receives its shuffled list of frames over and over. A stage before each port checks
//! every frame that leaves until the lists have been through once. From then on, while the clock
//! runs, it checks one batch in 64.

use super::{PORT_MAC, Window, counter, resident_bytes};
use crate::acl;
use crate::bgp_table::{self, GATEWAYS, Route};
use crate::random::Random;
use netslice::wire::{Builder, Mac, Packet, Prefix};
use netslice::{Batch, Context, Error, Graph, Needs, Offloads, Options, PortSpec, Result, Stage};
use netslice_apps::flow_export::FlowExport;
use netslice_apps::nat::{self, Nat};
use netslice_apps::relay::Relay;
use netslice_apps::router::{Interface, Router, Routes, Routing, Target, Way};
use netslice_apps::switch::Switch;
use serde_json::{Value, json};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::Duration;

const SESSIONS: u32 = 1_000_000;
const STATIONS: u16 = 10_000;
const RECEIVERS: u8 = 6;

// Offsets in a frame of UDP over IPv4.
const TTL: usize = 22;
const SOURCE_IP: usize = 26;
const DESTINATION_IP: usize = 30;
const DESTINATION_PORT: usize = 36;
const PAYLOAD: usize = 42;

type Frames = Vec<Vec<u8>>;
/// Whether a frame is right for the port that it leaves by.
type Predicate = Arc<dyn Fn(usize, &[u8]) -> bool + Send + Sync>;

/// Counts the frames that fail a predicate or have a bad checksum.
struct OutputCheck {
    port: usize,
    is_expected: Predicate,
    /// How many more frames are checked before sampling begins.
    unsampled: usize,
    batches: u64,
}

impl Stage for OutputCheck {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.batches += 1;
        if self.unsampled > 0 || self.batches.is_multiple_of(64) {
            self.unsampled = self.unsampled.saturating_sub(batch.len());
            let is_right = |frame: &netslice::Frame| {
                (self.is_expected)(self.port, frame)
                    && frame.packet().is_ok_and(|packet| packet.checksums_are_valid())
            };
            cx.count("wrong", batch.iter().filter(|frame| !is_right(frame)).count() as u64);
        }
        cx.send_all(0, batch);
    }
}

/// An appliance between two ports, each of which receives one of `lists`.
fn graph<S: Stage>(
    lists: [Frames; 2],
    is_expected: Predicate,
    appliance: impl FnMut(usize) -> S + Send + 'static,
) -> Result<Graph> {
    let mut graph = Graph::new().stage("it", appliance);
    let unsampled = lists.iter().map(Vec::len).max().unwrap_or(0);
    for (port, list) in lists.into_iter().enumerate() {
        let name = format!("check{port}");
        let is_expected = Arc::clone(&is_expected);
        let check = move |_| OutputCheck {
            port,
            is_expected: Arc::clone(&is_expected),
            unsampled,
            batches: 0,
        };
        graph = graph
            .port(&format!("port{port}"), PortSpec::null(list).with("mac", PORT_MAC)?)
            .stage(&name, check)
            .link(&format!("port{port} -> it.{port}"))
            .link(&format!("it.{port} -> {name} -> port{port}"));
    }
    Ok(graph)
}

/// Measures the Mpps that leave, once each thread has received twice `warm_up` frames.
fn measure(graph: Graph, warm_up: usize, options: &Options) -> Result<Value> {
    let window = Window::measure(graph, |account| account.received >= 2 * warm_up as u64, options)?;
    let account = &window.last.account;
    // A switch floods until it has learned, so only flooding inside the window is a fault.
    let has_flooded = window.count("flooded") > 0.0;
    // No flow ends so soon, so a record would be that of a packet which had no place in the table.
    let has_overflowed =
        counter(&window.last, "records_exported") + counter(&window.last, "unmetered_packets") > 0;
    if counter(&window.last, "wrong") > 0
        || has_overflowed
        || has_flooded
        || account.total_dropped() > 0
    {
        let cause = format!("frames came out wrong: {account}; {:?}", account.counters);
        return Err(Error::new("bench", cause));
    }
    Ok(json!({ "mpps": window.sent() / window.seconds() / 1e6, "bytes": 0.0 }))
}

fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, payload: &[u8]) -> Builder {
    Builder::udp(from.into(), to.into()).payload(payload).macs(gateway_mac(0), PORT_MAC).min_len(60)
}

fn gateway_mac(gateway: u8) -> Mac {
    Mac([2, 0, 0, 0, 2, gateway])
}

pub fn gateway_address(gateway: u8) -> IpAddr {
    [198, 18, 255, gateway].into()
}

fn gateway_port(gateway: u8) -> usize {
    usize::from(gateway % 2)
}

/// A table with these routes, in which every gateway's MAC address is known.
pub fn routing_table(routes: &[Route]) -> Result<Routes> {
    let mut table = Routes::new(vec![Interface::new("port", Some(PORT_MAC), 1500); 2])?;
    for gateway in 0..GATEWAYS {
        table.add_neighbour(gateway_port(gateway), gateway_address(gateway), gateway_mac(gateway));
    }
    for &Route { prefix, gateway } in routes {
        let next_hop = Way::new(gateway_port(gateway), Some(gateway_address(gateway)));
        table.add(prefix, 0, Target::Via(vec![next_hop]))?;
    }
    table.commit()?;
    Ok(table)
}

/// 198.18.0.0/16 is behind port 0, and 198.19.0.0/16 behind port 1.
fn two_networks() -> Result<Routing> {
    let route = |gateway: u8| {
        Some(Route { prefix: Prefix::new([198, 18 + gateway, 0, 0].into(), 16)?, gateway })
    };
    let routes: Vec<_> = (0..2).filter_map(route).collect();
    Ok(Routing::with_routes(routing_table(&routes)?))
}

/// Whether a frame has made one hop, and is on its way to `gateway`.
fn is_routed(frame: &[u8], port: usize, gateway: u8) -> bool {
    port == gateway_port(gateway)
        && frame[..12] == [gateway_mac(gateway).0, PORT_MAC.0].concat()
        && frame[TTL] == 63
}

/// There is a frame for each prefix of the BGP table, and its payload names the right gateway.
pub fn router(options: &Options) -> Result<Value> {
    let routes = bgp_table::routes().map_err(|error| Error::io("the corpus", "read it", &error))?;
    let mut frames: Frames = bgp_table::destinations(&routes)
        .iter()
        .map(|to| udp(([198, 18, 0, 1], 1), (to.address, 2), &[to.gateway]).build())
        .collect();
    let count = frames.len();
    let routing = Routing::with_routes(routing_table(&routes)?);
    let lists = [frames.split_off(count / 2), frames];
    let is_expected: Predicate = Arc::new(|port, frame| is_routed(frame, port, frame[PAYLOAD]));
    measure(graph(lists, is_expected, move |_| Router::new(&routing))?, count, options)
}

/// What the router of [`firewall`] has to obey.
#[derive(clap::Args)]
pub struct Policy {
    /// How many rules the firewall has
    #[arg(long, default_value_t = 0)]
    rules: usize,

    /// How many addresses its set has
    #[arg(long, default_value_t = 0)]
    blocked: usize,

    /// Send a million flows and their replies, in place of a thousand without any
    #[arg(long)]
    established: bool,
}

/// The router between two networks, with an [access list](acl). `bytes` is the memory for each connection.
pub fn firewall(policy: &Policy, options: &Options) -> Result<Value> {
    let routing = two_networks()?;
    let mut connection_bytes = 0.0;
    if policy.rules > 0 {
        let mirror = acl::mirror(&acl::ruleset(policy.rules, policy.blocked));
        let mirror = mirror.map_err(|error| Error::new("nftables", error))?;
        let resident_before = resident_bytes();
        routing.obey(mirror.ruleset(), SESSIONS as usize)?;
        connection_bytes = (resident_bytes() - resident_before) / f64::from(SESSIONS);
    }
    let flows: Vec<_> = match policy.established {
        true => (0..SESSIONS).map(acl::flow).collect(),
        false => acl::flows().collect(),
    };
    let mut requests: Frames = flows.iter().map(|&[from, to]| udp(from, to, &[]).build()).collect();
    Random(1).shuffle(&mut requests);
    let is_expected: Predicate =
        Arc::new(|port, frame| is_routed(frame, port, frame[DESTINATION_IP + 1] - 18));
    let router = Router::new(&routing);
    let mut replies = Frames::new();
    if policy.established {
        // The policy drops a reply that has no connection, and any drop fails the measurement.
        let mut once = Options::default();
        once.count = Some(SESSIONS.into());
        once.duration = Some(Duration::from_secs(20));
        let replica = router.clone();
        let lists = [requests.clone(), Frames::new()];
        graph(lists, Arc::clone(&is_expected), move |_| replica.clone())?.start(&once)?.wait()?;
        replies.extend(flows.iter().map(|&[from, to]| udp(to, from, &[]).build()));
        Random(2).shuffle(&mut replies);
    }
    let warm_up = requests.len() + replies.len();
    let mut results = measure(
        graph([requests, replies], is_expected, move |_| router.clone())?,
        warm_up,
        options,
    )?;
    results["bytes"] = connection_bytes.into();
    Ok(results)
}

fn station_mac(station: u16) -> Mac {
    let [high, low] = station.to_be_bytes();
    Mac([2, 0, 0, 3, high, low])
}

/// Station *n* is behind port *n* mod 2. Each one behind `port` sends to one behind the other port.
fn frames_from_stations(port: u16) -> Frames {
    let mut senders: Vec<_> = (port..STATIONS).step_by(2).collect();
    let mut receivers: Vec<_> = (1 - port..STATIONS).step_by(2).collect();
    Random(port.into()).shuffle(&mut senders);
    Random(u64::from(port) + 2).shuffle(&mut receivers);
    let mut frames = Frames::new();
    for (from, to) in senders.into_iter().zip(receivers) {
        let packet = udp(([198, 18, 0, 1], 1), ([198, 18, 0, 2], 2), &[]);
        frames.push(packet.macs(station_mac(from), station_mac(to)).build());
    }
    frames
}

pub fn switch(options: &Options) -> Result<Value> {
    let lists = [0, 1].map(frames_from_stations);
    let switch = Switch::new(Default::default())?;
    let is_expected: Predicate = Arc::new(|port, frame| usize::from(frame[5] % 2) == port);
    measure(graph(lists, is_expected, move |_| switch.clone())?, STATIONS.into(), options)
}

/// The payload repeats the inside host's last two address bytes and its port. The reply echoes the
/// payload, so that its translation can be checked.
fn nat_request(session: u32) -> Vec<u8> {
    let [_, high, low, port] = session.to_be_bytes();
    let inside = ([198, 18, high, low], u16::from_be_bytes([0x10, port]));
    udp(inside, ([198, 19, 0, port], 53), &[high, low, 0x10, port]).build()
}

/// Sends each request through the NAT once, and returns the replies to what came out.
fn open_sessions(nat: &Nat, requests: Frames) -> Result<Frames> {
    let (sender, replies) = mpsc::channel();
    let answer: Predicate = Arc::new(move |_, frame| {
        if let Ok(packet) = Packet::parse(frame) {
            let flow = packet.flow();
            let _ = sender.send(udp(flow.destination(), flow.source(), packet.payload()).build());
        }
        true
    });
    let mut options = Options::default();
    options.count = Some(SESSIONS.into());
    options.duration = Some(Duration::from_secs(20));
    let replica = nat.clone();
    graph([requests, Vec::new()], answer, move |_| replica.clone())?.start(&options)?.wait()?;

    let replies: Frames = replies.try_iter().collect();
    if nat.sessions() != SESSIONS as usize || replies.len() != SESSIONS as usize {
        return Err(Error::new("bench", format!("only {} sessions began", nat.sessions())));
    }
    Ok(replies)
}

fn is_translated(port: usize, frame: &[u8]) -> bool {
    if !is_routed(frame, port, port as u8) {
        return false;
    }
    if port == 1 {
        return frame[SOURCE_IP..][..3] == [198, 19, 255];
    }
    frame[DESTINATION_IP + 2..][..2] == frame[PAYLOAD..][..2]
        && frame[DESTINATION_PORT..][..2] == frame[PAYLOAD + 2..][..2]
}

/// Half of the frames go out, and half are their replies. `bytes` is the memory for each session.
pub fn nat(options: &Options) -> Result<Value> {
    let mut settings = nat::Settings::default();
    let routing = two_networks()?;
    settings.addresses = vec!["198.19.255.1-20".parse()?];
    let resident_before = resident_bytes();
    let nat = Nat::new(&settings, &routing)?;
    let session_bytes = (resident_bytes() - resident_before) / f64::from(SESSIONS);

    let mut requests: Frames = (0..SESSIONS).map(nat_request).collect();
    Random(1).shuffle(&mut requests);
    let mut replies = open_sessions(&nat, requests.clone())?;
    Random(2).shuffle(&mut replies);
    let graph = graph([requests, replies], Arc::new(is_translated), move |_| nat.clone())?;
    let mut results = measure(graph, 2 * SESSIONS as usize, options)?;
    results["bytes"] = session_bytes.into();
    Ok(results)
}

/// Receiver *n* has port *n* at 198.19.0.*n*.
pub fn relay(options: &Options) -> Result<Value> {
    let listen = SocketAddr::from(([198, 18, 0, 1], 5000));
    let receivers: Vec<_> =
        (1..=RECEIVERS).map(|n| SocketAddr::new(IpAddr::from([198, 19, 0, n]), n.into())).collect();
    let relay = Relay::new(listen, None, &receivers, &two_networks()?)?;
    let list: Frames = (0..=255).map(|n| udp(([198, 18, 1, n], 1), listen, &[n]).build()).collect();
    let is_expected: Predicate = Arc::new(|port, frame| {
        is_routed(frame, port, 1)
            && frame[DESTINATION_IP + 3] == frame[DESTINATION_PORT + 1]
            && frame[SOURCE_IP..][..4] == [198, 18, 0, 1]
    });
    measure(graph([list, Vec::new()], is_expected, move |_| relay.clone())?, 256, options)
}

/// Each port receives half of a million flows. Records go to a third port.
pub fn flow_export(options: &Options) -> Result<Value> {
    let meter = FlowExport::new(netslice::cli::parse_flags(["--collector=198.18.0.9"])?)?.inline();
    let mut frames: Frames = (0..SESSIONS).map(nat_request).collect();
    Random(1).shuffle(&mut frames);
    let lists = [frames.split_off(SESSIONS as usize / 2), frames];
    let is_unchanged: Predicate =
        Arc::new(|_, frame| frame[SOURCE_IP + 2..][..2] == frame[PAYLOAD..][..2]);
    let graph = graph(lists, is_unchanged, move |_| meter.clone())?;
    let graph = graph.port("records", "null:,flows=0".parse()?).link("it.2 -> records");
    measure(graph, SESSIONS as usize, options)
}
