//! Two gateways in one graph between in-memory ports, so that one opens what the other seals.
//!
//! A clock is read between them. Each direction is charged all the time but the other's, so both
//! pay for the ports.

use super::{PORT_MAC, Window};
use crate::programs::key_pair;
use netslice::{Batch, Context, Error, Graph, Options, PortSpec, Result, Stage, Summary, Time};
use netslice_apps::esp::{Cipher, Secret};
use netslice_apps::gateway::*;
use netslice_apps::router::{Interface, Routes, Routing, Target, Way};
use serde_json::{Value, json};
use std::cell::Cell;
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

/// Each side's LAN.
const NETS: [&str; 2] = ["198.18.0.0/24", "198.19.0.0/24"];
/// Each side's address on the WAN.
const ENDPOINTS: [[u8; 4]; 2] = [[198, 18, 1, 1], [198, 18, 2, 2]];
const NEXT_HOP: [u8; 4] = [198, 18, 255, 1];
/// Each thread sends this many frames before it is measured.
pub const WARM_UP_FRAMES: u64 = 100_000;

thread_local!(static LAST_READING: Cell<Instant> = Cell::new(Instant::now()));

/// Adds the nanoseconds since the thread's last stopwatch to the named counter. It times only frames
/// on their way from the first LAN.
pub struct Stopwatch(pub &'static str);

impl Stage for Stopwatch {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == LAN {
            let now = Instant::now();
            cx.count(self.0, (now - LAST_READING.replace(now)).as_nanos() as u64);
        }
        cx.send_all(cx.opposite(), batch);
    }
}

/// Two gateways with a tunnel between them, each with a thread for its control plane.
pub fn gateway_pair(cipher: Cipher, features: Features) -> Result<[Gateway; 2]> {
    let keys = key_pair()?;
    let end = |side: usize| {
        let mut keys = Negotiated::new(keys[side].clone(), keys[1 - side].public());
        keys.cipher = cipher;
        gateway(side, Keying::Negotiated(keys), features)
    };
    Ok([end(0)?, end(1)?])
}

/// The same with IKE and its default proposals, which give AES-128-GCM.
pub fn ike_pair() -> Result<[Gateway; 2]> {
    let keying = Keying::Ike(Ike::new(Secret::random(32)?)?);
    let end = |side| gateway(side, keying.clone(), Features::default());
    Ok([end(0)?, end(1)?])
}

fn gateway(side: usize, keying: Keying, features: Features) -> Result<Gateway> {
    let peer = 1 - side;
    let net = |side: usize| NETS[side].parse().map_err(|error| Error::new("bench", error));
    let mut routes = Routes::new(vec![Interface::new("port", None, 9000); 2])?;
    let reachable = [net(side)?, IpAddr::from(ENDPOINTS[peer]).into()];
    for (port, prefix) in reachable.into_iter().enumerate() {
        routes.add_neighbour(port, NEXT_HOP.into(), PORT_MAC);
        routes.add(prefix, 0, Target::Via(vec![Way::new(port, Some(NEXT_HOP.into()))]))?;
    }
    let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &Routing::with_routes(routes));

    let mut tunnel = Tunnel::new("it", vec![net(side)?], vec![net(peer)?], keying);
    tunnel.features = features;
    let path =
        Path { local: ENDPOINTS[side].into(), remote: (ENDPOINTS[peer], DEFAULT_PORT).into() };
    for id in control.configure(&[tunnel])? {
        control.set_path(id, Some(path));
    }

    // The control plane expects the wall clock, but one that never steps back.
    let start_time = Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let started = Instant::now();
    std::thread::spawn(move || {
        loop {
            control.poll(start_time + started.elapsed());
            control.wait();
        }
    });
    Ok(gateway)
}

/// A port that receives IP packets of `len` bytes in 256 flows.
pub fn source_port(len: usize) -> Result<PortSpec> {
    // A size counts the Ethernet header and the FCS.
    format!("null:,flows=256,size={}", len + 18).parse()
}

/// Measures Gbit/s of inner packets for sealing, for opening, and for both together.
pub fn esp([near, far]: [Gateway; 2], len: usize, options: &Options) -> Result<Value> {
    let near_esp = near.clone();
    let far_esp = far.clone();
    let graph = Graph::new()
        .port("lan0", source_port(len)?)
        .port("lan1", PortSpec::null([]))
        .stage("in", |_| Stopwatch("ports"))
        .stage("selectors0", move |_| Selectors::new(&near))
        .stage("esp0", move |_| Protect::new(&near_esp))
        .stage("sealing", |_| Stopwatch("sealing"))
        .stage("esp1", move |_| Protect::new(&far_esp))
        .stage("selectors1", move |_| Selectors::new(&far))
        .stage("opening", |_| Stopwatch("opening"))
        .link("lan0 <-> in <-> selectors0 <-> esp0 <-> sealing.0")
        .link("sealing.1 <-> esp1.1")
        .link("esp1.0 <-> selectors1.1")
        .link("selectors1.0 <-> opening.0")
        .link("opening.1 <-> lan1");
    // One thread delivers all that an SA of IKE carries, so the others send nothing.
    let is_warm = |run: &Summary| run.account.sent > WARM_UP_FRAMES * run.threads.len() as u64;
    let window = Window::measure_once_warm(graph, is_warm, options)?;
    if window.last.account.total_dropped() > window.first.account.total_dropped() {
        return Err(Error::new("bench", format!("frames were lost: {}", window.last.account)));
    }
    let gigabits = window.sent() * 8.0 * len as f64 / 1e9;
    let seconds = window.seconds();
    Ok(json!({
        "sealing": gigabits / (seconds - window.count("opening") / 1e9),
        "opening": gigabits / (seconds - window.count("sealing") / 1e9),
        "both": gigabits / seconds,
    }))
}
