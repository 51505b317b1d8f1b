//! Two gateways in one graph between in-memory ports, so that what one seals the other opens.
//!
//! A clock is read between them. Each direction is charged all the time but the other's, so both
//! pay for the ports.

use crate::loads;
use netslice::{Batch, Context, Error, Graph, Options, PortSpec, Result, Stage, Summary, Time};
use netslice_apps::esp::Cipher;
use netslice_apps::gateway::*;
use netslice_apps::router::{Interface, Routes, Routing, Target, Way};
use std::cell::Cell;
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

const NETS: [&str; 2] = ["198.18.0.0/24", "198.19.0.0/24"];
const ENDS: [[u8; 4]; 2] = [[198, 18, 1, 1], [198, 18, 2, 2]];
const ROUTER: [u8; 4] = [198, 18, 255, 1];

#[derive(clap::Args)]
#[group(id = "tunnel")]
pub struct Args {
    #[arg(long, default_value = "aes128-gcm")]
    cipher: Cipher,

    /// The length of the inner IP packets
    #[arg(long, default_value_t = 1400)]
    pub len: usize,
}

thread_local!(static LAST_LAP: Cell<Instant> = Cell::new(Instant::now()));

/// Counts the nanoseconds since the last lap of frames on their way from the first LAN.
pub struct Lap(pub &'static str);

impl Stage for Lap {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == LAN {
            let now = Instant::now();
            cx.count(self.0, (now - LAST_LAP.replace(now)).as_nanos() as u64);
        }
        cx.send_all(cx.opposite(), batch);
    }
}

pub fn gateway(
    side: usize,
    keys: &[PrivateKey; 2],
    cipher: Cipher,
    features: Features,
) -> Result<Gateway> {
    let net = |side: usize| NETS[side].parse().map_err(|error| Error::new("bench", error));
    let mut routes = Routes::new(vec![Interface::new("port", None, 9000); 2])?;
    for (port, net) in [net(side)?, IpAddr::from(ENDS[1 - side]).into()].into_iter().enumerate() {
        routes.add_neighbour(port, ROUTER.into(), loads::OWN);
        routes.add(net, 0, Target::Via(vec![Way::new(port, Some(ROUTER.into()))]))?;
    }
    let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &Routing::with_routes(routes));
    let mut keys = Negotiated::new(keys[side].clone(), keys[1 - side].public());
    keys.cipher = cipher;
    let mut tunnel =
        Tunnel::new("it", vec![net(side)?], vec![net(1 - side)?], Keying::Negotiated(keys));
    tunnel.features = features;
    let path = Path { local: ENDS[side].into(), remote: (ENDS[1 - side], DEFAULT_PORT).into() };
    control.configure(&[tunnel])?.into_iter().for_each(|id| control.set_path(id, Some(path)));
    // The control plane expects the wall clock, but one that never steps back.
    let start_time = Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let started = Instant::now();
    std::thread::spawn(move || {
        loop {
            control.turn(start_time + started.elapsed());
            control.wait();
        }
    });
    Ok(gateway)
}

pub fn run(&Args { cipher, len }: &Args, options: &Options) -> Result<()> {
    let keys = [PrivateKey::generate()?, PrivateKey::generate()?];
    let mut graph = Graph::new()
        .port("lan0", format!("null:,flows=256,size={}", len + 18).parse()?)
        .port("lan1", PortSpec::null([]))
        .stage("in", |_| Lap("ports"));
    for (side, lap) in ["sealing", "opening"].into_iter().enumerate() {
        let (first, second) =
            gateway(side, &keys, cipher, Features::default()).map(|it| (it.clone(), it))?;
        let selectors = |graph: Graph| {
            graph.stage(&format!("selectors{side}"), move |_| Selectors::new(&first))
        };
        let esp = |graph: Graph| graph.stage(&format!("esp{side}"), move |_| Protect::new(&second));
        graph = if side == 0 { esp(selectors(graph)) } else { selectors(esp(graph)) }
            .stage(lap, move |_| Lap(lap));
    }
    let links = [
        "lan0 <-> in <-> selectors0 <-> esp0 <-> sealing.0",
        "sealing.1 <-> esp1.1",
        "esp1.0 <-> selectors1.1",
        "selectors1.0 <-> opening.0",
        "opening.1 <-> lan1",
    ];
    let graph = links.into_iter().fold(graph, Graph::link);
    let [first, last] = loads::sample(graph, |account| account.sent > 100_000, options)?;
    if last.account.total_dropped() > first.account.total_dropped() {
        return Err(Error::new("bench", format!("frames were lost: {}", last.account)));
    }
    let spent = |name| {
        let until = |all: &Summary| all.account.counters.get(name).copied().unwrap_or(0);
        (until(&last) - until(&first)) as f64 / 1e9
    };
    let frames = (last.account.sent - first.account.sent) as f64;
    let seconds = last.seconds - first.seconds;
    let rate = |seconds: f64| frames * 8.0 * len as f64 / seconds / 1e9;
    let [sealing, opening] = ["opening", "sealing"].map(|other| rate(seconds - spent(other)));
    show!(
        "{}",
        serde_json::json!({ "sealing": sealing, "opening": opening, "both": rate(seconds) })
    );
    Ok(())
}
