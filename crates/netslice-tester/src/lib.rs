//! `netslice gen`'s flags, and its test of a device: both ends in one process, and a verdict on what lies
//! between. The command line and the Python module share it. It is not a stable interface.

mod cause;
mod endpoint;
mod next_hop;
pub mod plot;
mod results;
mod search;
mod settings;
mod templates;
mod trial;

pub use endpoint::Endpoint;
pub use next_hop::Via;
pub use results::{Failure, Outcome, Results};
pub use settings::TestSettings;

use netslice::cli::Flags;
use netslice::slice::Plan;
use netslice::{Error, Finished, PortSpec, Result, Stage};
use netslice_apps::generator::{Generator, Traffic};
use std::path::PathBuf;
use trial::{Tester, Trial};

/// Makes each replica of an end.
pub type MakeEndpoint = Box<dyn FnMut(usize) -> Endpoint + Send>;

/// How a test deals with its user.
pub trait Frontend {
    /// Runs the sending end of a trial until that ends, or the user stops it.
    fn run(&self, port: &PortSpec, flags: &Flags, make: MakeEndpoint)
    -> Result<Finished<Endpoint>>;

    /// Whether the user has asked to stop.
    fn is_interrupted(&self) -> bool;

    /// Shows how the test is getting on.
    fn progress(&self, line: &str);
}

/// The command line of `netslice gen`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Args {
    /// Where to send
    pub port: PortSpec,

    /// What to send.
    #[command(flatten)]
    pub traffic: Traffic,

    /// Imitate the UDP and TCP packets of this capture: their flows, sizes, tags and markings
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["flows", "ipv6", "source", "destination", "source_ports", "destination_ports"])]
    template: Option<PathBuf>,

    #[command(flatten)]
    via: Via,

    /// What to test, if anything.
    #[command(flatten)]
    pub test: TestSettings,

    /// How to run.
    #[command(flatten)]
    pub flags: Flags,
}

impl Args {
    /// Completes the traffic with what has to be looked up: templates, the line's speed and the next hop.
    pub fn prepare(&mut self, frontend: &dyn Frontend) -> Result<()> {
        let Args { port, traffic, flags, .. } = self;
        let template = self.template.as_ref().map(PortSpec::pcap);
        let files: Vec<_> = [Some(&*port), self.test.sink.as_ref(), template.as_ref()]
            .into_iter()
            .flatten()
            .collect();
        plot::check_beside(self.test.plot.as_deref(), &files)?;
        if let Some(file) = &template {
            traffic.templates = templates::read(file, frontend)?;
            if self.test.sink.as_ref().is_some_and(|sink| sink.device().is_some()) {
                templates::check_not_for_host(file, &traffic.templates, self.test.both_ways)?;
            }
        }
        let megabits = port.device().and_then(netslice::inspect::speed);
        traffic.line_rate = traffic.line_rate.or(megabits.map(|speed| 1e6 * f64::from(speed)));
        // Here --count is of packets sent, so the generator enforces it and not the engine.
        traffic.count = flags.options.count.take();
        traffic.run = std::process::id() as u8;
        for &size in &self.test.sizes {
            let mut sized = traffic.clone();
            sized.size = Some(size);
            Generator::new(sized)?;
        }

        // A flow belongs to one slice, so more slices than flows would have nothing to do.
        let draft = Generator::new(traffic.clone())?;
        let ports = std::slice::from_ref(port);
        let planned = Plan::for_ports(ports, &flags.options, &draft.needs())?.slices.len();
        match flags.options.slices {
            None => flags.options.slices = Some(planned.min(draft.flows())),
            Some(slices) if draft.flows() == 1 && traffic.flows.is_none() => {
                traffic.flows = Some(slices as u64);
            }
            Some(_) => {}
        }
        let vlan = traffic.tags.first().map(|tag| tag.id());
        traffic.destination_mac = self.via.resolve(port, vlan)?.or(traffic.destination_mac);
        if let (Some(sink), Some(router)) = (&self.test.sink, self.test.sink_via) {
            self.test.sink_dst_mac = Some(next_hop::ask("--sink-via", sink, router, vlan)?);
        }
        Ok(())
    }

    /// Runs a trial or a search for each size. The run that is returned is that of [`Outcome::shown`].
    pub fn test_device(&self, frontend: &dyn Frontend) -> Result<(Finished<Endpoint>, Outcome)> {
        let tester = Tester::new(self, frontend)?;
        let mut traffic = self.traffic.clone();
        let mut sizes: Vec<_> = self.test.sizes.iter().copied().map(Some).collect();
        if sizes.is_empty() {
            sizes.push(traffic.size);
        }
        let mut shown: Option<Trial> = None;
        let mut all = Vec::new();
        for size in sizes {
            traffic.size = size;
            let trial = if self.test.search {
                search::run(&tester, &mut traffic)?
            } else {
                tester.trial(&mut traffic)?
            };
            let has_to_end = frontend.is_interrupted() || trial.finished.failure.is_some();
            if !self.test.sizes.is_empty() {
                frontend.progress(&format!(
                    "size {}: {}",
                    trial.results.size,
                    trial.results.headline()
                ));
                all.push(trial.results.clone());
            }
            if trial.finished.failure.is_some()
                || shown.as_ref().is_none_or(|it| it.results.failed.is_none())
            {
                shown = Some(trial);
            }
            if has_to_end {
                break;
            }
        }
        let Trial { finished, mut results } =
            shown.ok_or_else(|| Error::new("--sizes", "no trial was run"))?;
        if all.len() < self.test.sizes.len() {
            let reason = "the test was stopped before its last size";
            results.failed.get_or_insert(Failure { exit_code: settings::INVALID, reason });
        }
        Ok((finished, Outcome { shown: results, sizes: all }))
    }

    /// Writes the file of `--plot`, if there is one.
    pub fn plot(&self, outcome: &Outcome) -> Result<()> {
        self.test.plot.as_ref().map_or(Ok(()), |path| plot::write_outcome(path, outcome))
    }
}
