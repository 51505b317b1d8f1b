//! One run of a generator and a sink, on the two sides of the device under test.

use crate::cause::{self, Route};
use crate::endpoint::{CARRIER_TIMEOUT, Endpoint, Progress};
use crate::results::{Direction, Results};
use crate::{Args, Frontend};
use netslice::cli::Flags;
use netslice::slice::CpuSet;
use netslice::units::Rate;
use netslice::{Error, Finished, Options, PortSpec, Result};
use netslice_apps::generator::{Generator, Pace, Traffic};
use netslice_apps::sink::{Report, Sink};
use netslice_apps::verdict::{TestEnd, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
/// The packet rate to assume without a count or a rate. Untouched pages of the record cost no memory.
const FASTEST: f64 = 200e6;

pub struct Tester<'a> {
    pub args: &'a Args,
    pub frontend: &'a dyn Frontend,
    far_port: &'a PortSpec,
    near_flags: Flags,
    far_options: Options,
}

pub struct Trial {
    /// The near end's run, with the far end's account and ports added.
    pub finished: Finished<Endpoint>,
    pub results: Results,
}

impl<'a> Tester<'a> {
    pub fn new(args: &'a Args, frontend: &'a dyn Frontend) -> Result<Self> {
        let far_port =
            args.test.sink.as_ref().ok_or_else(|| Error::new("a test", "it needs --sink"))?;
        // Each end gets half of the CPUs.
        let cpus: Vec<_> =
            args.flags.options.cpus.clone().map_or_else(CpuSet::allowed, Ok)?.iter().collect();
        let mut near_flags = args.flags.clone();
        near_flags.options.cpus = Some(cpus[..cpus.len().div_ceil(2)].iter().copied().collect());
        near_flags.quiet |= args.test.search || !args.test.sizes.is_empty();
        if args.traffic.count.is_none() {
            near_flags.options.duration.get_or_insert(DEFAULT_DURATION);
        }
        let mut far_options = args.flags.options.clone();
        far_options.cpus = Some(cpus[cpus.len() / 2..].iter().copied().collect());
        far_options.slices = None;
        far_options.duration = None;
        Ok(Tester { args, frontend, far_port, near_flags, far_options })
    }

    /// The most packets that a trial can send, which sizes the sink's record of arrivals.
    fn most_packets(&self, traffic: &Traffic) -> Result<u64> {
        const SMALLEST_FRAME_BITS: f64 = 512.0;
        let seconds = self.near_flags.options.duration.map_or(0.0, |time| time.as_secs_f64() + 1.0);
        let packets_per_second = match traffic.resolved_rate()? {
            Some(Rate::Packets(rate)) => rate,
            Some(Rate::Bits(rate)) => rate / SMALLEST_FRAME_BITS,
            None => FASTEST,
        };
        Ok(traffic.count.unwrap_or((packets_per_second * seconds) as u64))
    }

    /// The traffic that goes back, if any does.
    fn reverse_of(&self, traffic: &Traffic) -> Option<Traffic> {
        let mut reverse = traffic.clone();
        reverse.is_reverse = true;
        // A device that reflects the forward traffic must not pass for one that carries this.
        reverse.run = traffic.run.wrapping_add(128);
        reverse.destination_mac = self.args.test.sink_dst_mac.or(reverse.source_mac.take());
        self.args.test.both_ways.then_some(reverse)
    }

    /// Runs the near and the far end.
    fn run(&self, traffic: &Traffic, reverse: Option<Traffic>) -> Result<[Finished<Endpoint>; 2]> {
        let most = self.most_packets(traffic)?;
        let drain = self.args.test.drain;
        let progress = Arc::<Progress>::default();
        let forward = Generator::new(traffic.clone())?;
        let reverse = reverse.map(Generator::new).transpose()?;
        let forward_plan = forward.plan();
        let reverse_plan = reverse.as_ref().map(Generator::plan);

        let shared = Arc::clone(&progress);
        let make_far =
            move |_| Endpoint::far(reverse.clone(), Sink::expecting(&forward_plan, most), &shared);
        let far =
            netslice::start(std::slice::from_ref(self.far_port), &self.far_options, make_far)?;
        self.near_flags.describe(&far);
        wait_for(CARRIER_TIMEOUT, || {
            self.frontend.is_interrupted()
                || far.sample().is_none_or(|so_far| so_far.ports[0].carrier)
        });

        let shared = Arc::clone(&progress);
        let make_near = move |_| {
            let sink = reverse_plan.as_ref().map(|plan| Sink::expecting(plan, most));
            Endpoint::near(forward.clone(), sink, &shared, drain)
        };
        let near = self.frontend.run(&self.args.port, &self.near_flags, Box::new(make_near))?;
        wait_for(drain, || {
            progress.arrived() >= near.summary.account.sent || far.has_ended(Duration::ZERO)
        });
        Ok([near, far.stop()?])
    }

    /// Runs one trial, and gives `traffic` a new number for it.
    pub fn trial(&self, traffic: &mut Traffic) -> Result<Trial> {
        // Late packets of an earlier test in this process must not count.
        static TRIALS: AtomicU8 = AtomicU8::new(0);
        traffic.run = (std::process::id() as u8).wrapping_add(TRIALS.fetch_add(1, Relaxed));
        let reverse = self.reverse_of(traffic);
        let [mut near, mut far] = self.run(traffic, reverse.clone())?;
        let forward = Route { traffic, from: &near, to: &far, to_port: self.far_port };
        let reverse = reverse.as_ref().map(|traffic| Route {
            traffic,
            from: &far,
            to: &near,
            to_port: &self.args.port,
        });
        let mut results = Results {
            size: traffic
                .size
                .map_or(format!("{:.0}", traffic.mean_size()?), |size| size.to_string()),
            forward: measure(&forward)?,
            reverse: reverse.as_ref().map(measure).transpose()?,
            search: None,
            failed: None,
        };
        results.failed = self.args.test.judge(&results);
        near.summary.account += &far.summary.account;
        near.summary.ports.append(&mut far.summary.ports);
        near.failure = near.failure.or(far.failure);
        Ok(Trial { finished: near, results })
    }
}

/// Compares what one end has sent with what the other has received.
fn measure(route: &Route) -> Result<Direction> {
    let Route { traffic, from, to, .. } = route;
    let generators = from.stages.iter().filter_map(|end| end.generator.as_ref());
    let sinks = || to.stages.iter().filter_map(|end| end.sink.as_ref());
    let verdict = Verdict::of(
        &TestEnd {
            replicas: generators.map(Generator::sent).collect(),
            account: &from.summary.account,
        },
        &TestEnd { replicas: sinks().map(Sink::received).collect(), account: &to.summary.account },
    );
    let mut report = Report::of(sinks());
    report.faults.lost = verdict.lost;
    // A flow's own count takes a very late duplicate for a reordered packet.
    let late = report.faults.reordered + report.faults.duplicates;
    report.faults.duplicates = verdict.duplicates;
    report.faults.reordered = late.saturating_sub(verdict.duplicates);

    let time = from.stages.iter().map(Endpoint::sending_time).max().unwrap_or_default();
    // A run with a count ends at its last packet, so its time has one gap fewer than it has packets.
    let gaps = verdict.offered.saturating_sub(traffic.count.is_some().into());
    let offered_pps = if time.is_zero() { 0.0 } else { gaps as f64 / time.as_secs_f64() };
    let size = traffic.mean_size()?;
    Ok(Direction {
        offered_pps,
        offered_bps: 8.0 * size * offered_pps,
        offered_share_of_line: traffic
            .line_rate
            .map(|line| offered_pps / Pace::frames_of_line(line, size)),
        likely_cause: (verdict.delivered == 0).then(|| cause::of_total_loss(route, &report)),
        report,
        verdict,
    })
}

fn wait_for(most: Duration, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while started.elapsed() < most && !condition() {
        std::thread::sleep(POLL);
    }
}
