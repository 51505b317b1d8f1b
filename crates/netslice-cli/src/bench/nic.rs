//! `netslice bench nic`: two ports of this machine that a cable joins.

use super::{Rig, Row};
use netslice::slice::CpuSet;
use netslice::{Error, Graph, Options, PortSpec, Result, Running};
use netslice_apps::bridge::Bridge;
use netslice_apps::generator::{DEFAULT_PORT, Generator, Traffic, UdpPorts};
use netslice_apps::sink::Sink;
use std::io;
use std::time::{Duration, Instant};

const SIZES: [usize; 3] = [64, 512, 1518];
/// Enough for a NIC's hash to load all its queues evenly.
const FLOWS: u64 = 4096;
/// The preamble and the gap.
const BETWEEN_FRAMES: usize = 20;
const WARM_UP: Duration = Duration::from_millis(300);
const BOUND: Duration = Duration::from_secs(90);

#[derive(Clone, clap::Args)]
pub struct Args {
    /// The port that sends; it is flooded, so it must lead only to the other
    near: PortSpec,

    /// The port at the cable's other end
    far: PortSpec,

    /// Give each turn one queue for each slice, and steer their interrupts
    #[arg(long)]
    tune: bool,
}

impl Args {
    /// Each end has half of the CPUs.
    fn options(&self, end: usize, slices: usize) -> Result<Options> {
        let cpus: Vec<_> = CpuSet::allowed()?.iter().collect();
        let mut options = Options::default();
        let half = cpus.chunks(cpus.len() / 2).nth(end).unwrap_or_default();
        options.cpus = Some(half.iter().copied().collect());
        options.slices = Some(slices);
        options.tune = self.tune;
        options.duration = Some(BOUND);
        Ok(options)
    }

    /// The near end and the far one.
    fn start(&self, size: usize, slices: usize, comes_back: bool) -> Result<[Running; 2]> {
        let mut traffic = Traffic::default();
        traffic.size = Some(size.to_string().parse()?);
        traffic.flows = Some(FLOWS);
        let generator = Generator::new(traffic)?;
        let with_sink = |graph: Graph| {
            let sink = |_| Sink::new(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT), FLOWS as usize);
            graph.stage("sink", sink).link("port -> sink")
        };
        let [near, far] =
            [&self.near, &self.far].map(|spec| Graph::new().port("port", spec.clone()));
        let near = near.stage("gen", move |_| generator.clone()).link("gen -> port");
        let (near, far) = if comes_back {
            (
                with_sink(near),
                far.stage("turn", |_| Bridge::new().swap_macs(true)).link("port -> turn -> port"),
            )
        } else {
            (near, with_sink(far))
        };
        let far = far.start(&self.options(1, slices)?)?;
        Ok([near.start(&self.options(0, slices)?)?, far])
    }

    fn measure(&self, rig: &Rig, size: usize, slices: usize, comes_back: bool) -> io::Result<f64> {
        let ends = self.start(size, slices, comes_back).map_err(io::Error::other)?;
        let arrived =
            || ends[usize::from(!comes_back)].sample().map(|so_far| so_far.account.consumed);
        // Attaching a program can take the link down for some seconds.
        netslice_lab::wait_until("packets to cross the cable", || arrived() > Some(100))?;
        std::thread::sleep(WARM_UP);
        let before = arrived();
        let started = Instant::now();
        std::thread::sleep(rig.window);
        let count = arrived().zip(before).map(|(after, before)| after - before);
        count
            .map(|count| count as f64 / started.elapsed().as_secs_f64() / 1e6)
            .ok_or_else(|| io::Error::other("the run ended early"))
    }

    /// In Mbit/s, if the driver tells it.
    fn speed(&self) -> Option<f64> {
        let nic =
            netslice::inspect::Nic::read(self.near.device()?).ok().filter(|nic| !nic.is_virtual)?;
        let text = std::fs::read_to_string(nic.sysfs?.join("speed")).ok()?;
        text.trim().parse().ok().filter(|&speed| speed > 0.0)
    }

    /// Opens the ports once, to say which paths they get.
    pub fn rows(&self) -> Result<Vec<Row>> {
        if self.near.device().is_some() && self.near.device() == self.far.device() {
            return Err(
                Error::new(&self.far, "the device is named twice").fix("name both ends of a cable")
            );
        }
        for port in self.start(SIZES[0], 1, true)?.iter().flat_map(Running::ports) {
            show!("{}: {}, {}", port.port, port.backend, port.mode);
            port.notes.iter().for_each(|note| show!("  {note}"));
        }
        let most = CpuSet::allowed()?.len() / 2;
        let speed = self.speed();
        let counts =
            || (0..).map(|power| 1 << power).take_while(move |&slices| slices < most).chain([most]);
        let row = |(comes_back, size): (bool, usize)| {
            let way = if comes_back { "there and back" } else { "one way" };
            let line_rate = speed.map(|speed| speed / (8 * (size + BETWEEN_FRAMES)) as f64);
            let limit =
                line_rate.map_or(String::new(), |rate| format!(", where line rate is {rate:.2}"));
            counts().fold(
                Row::in_memory(format!("{size} B {way}{limit}"), "Mpps"),
                |row, slices| {
                    let own = self.clone();
                    row.with(format!("--slices {slices}"), &[], move |rig| {
                        own.measure(rig, size, slices, comes_back)
                    })
                },
            )
        };
        Ok([false, true]
            .into_iter()
            .flat_map(|comes_back| SIZES.map(|size| (comes_back, size)))
            .map(row)
            .collect())
    }
}
