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
/// This many flows let RSS load all of a NIC's queues evenly.
const FLOWS: u64 = 4096;
/// The bytes of the preamble and the inter-frame gap.
const FRAMING_OVERHEAD: usize = 20;
const WARM_UP: Duration = Duration::from_millis(300);
const TIME_LIMIT: Duration = Duration::from_secs(90);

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

/// One measurement's parameters.
#[derive(Clone, Copy)]
struct Case {
    size: usize,
    slices: usize,
    /// Whether the far end forwards the frames back, and the near end counts them.
    round_trip: bool,
}

/// The graphs that run at the two ends of the cable.
struct Ends {
    near: Running,
    far: Running,
}

fn with_sink(graph: Graph) -> Graph {
    let sink = |_| Sink::new(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT), FLOWS as usize);
    graph.stage("sink", sink).link("port -> sink")
}

/// The powers of two below `most`, and `most` itself.
fn slice_counts(most: usize) -> Vec<usize> {
    let mut counts: Vec<_> = (0..).map(|power| 1 << power).take_while(|&it| it < most).collect();
    counts.push(most);
    counts
}

impl Args {
    /// End 0, the near one, has the first half of the CPUs, and end 1 has the second.
    fn options(&self, end: usize, slices: usize) -> Result<Options> {
        let cpus: Vec<_> = CpuSet::allowed()?.iter().collect();
        let half = cpus.chunks(cpus.len() / 2).nth(end).unwrap_or_default();
        let mut options = Options::default();
        options.cpus = Some(half.iter().copied().collect());
        options.slices = Some(slices);
        options.tune = self.tune;
        options.duration = Some(TIME_LIMIT);
        Ok(options)
    }

    fn start(&self, case: Case) -> Result<Ends> {
        let mut traffic = Traffic::default();
        traffic.size = Some(case.size.to_string().parse()?);
        traffic.flows = Some(FLOWS);
        let generator = Generator::new(traffic)?;
        let mut near = Graph::new()
            .port("port", self.near.clone())
            .stage("gen", move |_| generator.clone())
            .link("gen -> port");
        let mut far = Graph::new().port("port", self.far.clone());
        if case.round_trip {
            near = with_sink(near);
            far = far.stage("turn", |_| Bridge::new().swap_macs(true)).link("port -> turn -> port");
        } else {
            far = with_sink(far);
        }
        let far = far.start(&self.options(1, case.slices)?)?;
        let near = near.start(&self.options(0, case.slices)?)?;
        Ok(Ends { near, far })
    }

    /// The Mpps that reach the sink.
    fn measure(&self, rig: &Rig, case: Case) -> io::Result<f64> {
        let ends = self.start(case).map_err(io::Error::other)?;
        let receiver = if case.round_trip { &ends.near } else { &ends.far };
        let arrived = || match receiver.sample() {
            Some(summary) => Ok(summary.account.consumed),
            None => Err(io::Error::other("the run ended early")),
        };
        // Attaching an XDP program can take the link down for some seconds.
        netslice_lab::wait_until("packets to cross the cable", || {
            arrived().is_ok_and(|count| count > 100)
        })?;
        std::thread::sleep(WARM_UP);
        let before = arrived()?;
        let started = Instant::now();
        std::thread::sleep(rig.window);
        Ok((arrived()? - before) as f64 / started.elapsed().as_secs_f64() / 1e6)
    }

    /// The link's speed in Mbit/s, if it is a physical one and its driver tells.
    fn speed(&self) -> Option<f64> {
        let nic = netslice::inspect::Nic::read(self.near.device()?).ok()?;
        if nic.is_virtual {
            return None;
        }
        let text = std::fs::read_to_string(nic.sysfs?.join("speed")).ok()?;
        text.trim().parse().ok().filter(|&speed| speed > 0.0)
    }

    /// Opens the ports once, and prints the back end and the mode that each gets.
    fn show_ports(&self) -> Result<()> {
        let ends = self.start(Case { size: SIZES[0], slices: 1, round_trip: true })?;
        for port in [&ends.near, &ends.far].into_iter().flat_map(Running::ports) {
            show!("{}: {}, {}", port.port, port.backend, port.mode);
            for note in &port.notes {
                show!("  {note}");
            }
        }
        Ok(())
    }

    fn row(&self, size: usize, round_trip: bool, most_slices: usize) -> Row {
        let direction = if round_trip { "there and back" } else { "one way" };
        let mut title = format!("{size} B {direction}");
        if let Some(speed) = self.speed() {
            let line_rate = speed / (8 * (size + FRAMING_OVERHEAD)) as f64;
            title += &format!(", where line rate is {line_rate:.2}");
        }
        let mut row = Row::in_memory(title, "Mpps");
        for slices in slice_counts(most_slices) {
            let args = self.clone();
            let case = Case { size, slices, round_trip };
            row = row.with(format!("--slices {slices}"), &[], move |rig| args.measure(rig, case));
        }
        row
    }

    pub fn rows(&self) -> Result<Vec<Row>> {
        if self.near.device().is_some() && self.near.device() == self.far.device() {
            return Err(
                Error::new(&self.far, "the device is named twice").fix("name both ends of a cable")
            );
        }
        self.show_ports()?;
        let most_slices = CpuSet::allowed()?.len() / 2;
        let mut rows = Vec::new();
        for round_trip in [false, true] {
            for size in SIZES {
                rows.push(self.row(size, round_trip, most_slices));
            }
        }
        Ok(rows)
    }
}
