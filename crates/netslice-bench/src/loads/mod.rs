//! The appliances between in-memory ports.
//!
//! The hidden subcommand `bench-load` runs one load, so that each has a process to itself. The
//! process prints `ready` once it has warmed up, measures from the next SIGINT on, and prints its
//! results as JSON.

mod accelerator;
mod appliances;
mod dedup_stream;
mod gateway;

pub use accelerator::repeating_stream;
pub use appliances::{gateway_address, routing_table};

use netslice::wire::Mac;
use netslice::{Account, Error, Graph, Options, Result, Running, Summary};
use netslice_apps::esp::Cipher;
use std::time::Duration;

/// The MAC address of every port.
const PORT_MAC: Mac = Mac([2, 0, 0, 0, 1, 0]);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Load {
    Router,
    Firewall,
    Switch,
    Nat,
    Relay,
    FlowExport,
    Gateway,
    IkeGateway,
    Repair,
    Dedup,
    DedupStream,
}

#[derive(clap::Args)]
pub struct Args {
    load: Load,

    /// The tunnel's cipher
    #[arg(long, default_value = "aes128-gcm")]
    cipher: Cipher,

    /// The length of the inner IP packets
    #[arg(long, default_value_t = 1400)]
    len: usize,

    /// The loss on the link between two gateways
    #[arg(long, default_value = "0")]
    loss: String,

    #[command(flatten)]
    policy: appliances::Policy,

    #[command(flatten)]
    options: Options,
}

/// A graph's counters at the start and at the end of a measurement.
struct Window {
    first: Summary,
    last: Summary,
}

impl Window {
    /// Runs `graph` until every thread `is_warm`, waits for SIGINT, and measures for `--duration`.
    fn measure(
        graph: Graph,
        is_warm: impl Fn(&Account) -> bool,
        options: &Options,
    ) -> Result<Self> {
        let all_are_warm = |run: &Summary| run.threads.iter().all(|it| is_warm(&it.account));
        Self::measure_once_warm(graph, all_are_warm, options)
    }

    /// Like [`measure`](Self::measure), with a condition on the whole run.
    fn measure_once_warm(
        graph: Graph,
        is_warm: impl Fn(&Summary) -> bool,
        options: &Options,
    ) -> Result<Self> {
        let length = options.duration.unwrap_or(Duration::from_secs(2));
        let mut options = options.clone();
        options.duration = Some(length + Duration::from_secs(20));
        let running = graph.start(&options)?;
        let mut first = wait_for(&running, POLL_INTERVAL, is_warm)?;
        // The other process of a pair may take longer to get here, so the parent gives the start.
        status!("ready");
        while !netslice::cli::interrupted() {
            std::thread::sleep(POLL_INTERVAL);
            first = sample(&running)?;
        }
        std::thread::sleep(length);
        Ok(Window { first, last: sample(&running)? })
    }

    fn seconds(&self) -> f64 {
        self.last.seconds - self.first.seconds
    }

    fn received(&self) -> f64 {
        (self.last.account.received - self.first.account.received) as f64
    }

    fn sent(&self) -> f64 {
        (self.last.account.sent - self.first.account.sent) as f64
    }

    /// How much the counter `name` grew.
    fn count(&self, name: &str) -> f64 {
        (counter(&self.last, name) - counter(&self.first, name)) as f64
    }
}

fn counter(summary: &Summary, name: &str) -> u64 {
    summary.account.counters.get(name).copied().unwrap_or(0)
}

fn sample(running: &Running) -> Result<Summary> {
    running.sample().ok_or_else(|| Error::new("bench", "the run ended early"))
}

/// Samples a run until `condition` holds, and returns that sample.
fn wait_for(
    running: &Running,
    interval: Duration,
    condition: impl Fn(&Summary) -> bool,
) -> Result<Summary> {
    loop {
        let summary = sample(running)?;
        if condition(&summary) {
            return Ok(summary);
        }
        std::thread::sleep(interval);
    }
}

/// The resident memory of this process.
fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = crate::peers::word_after(&status, "VmRSS:").and_then(|it| it.parse().ok());
    1024.0 * kibibytes.unwrap_or(f64::NAN)
}

pub fn run(Args { load, cipher, len, loss, policy, options }: &Args) -> Result<()> {
    netslice::cli::catch_signals()?;
    let results = match load {
        Load::Router => appliances::router(options),
        Load::Firewall => appliances::firewall(policy, options),
        Load::Switch => appliances::switch(options),
        Load::Nat => appliances::nat(options),
        Load::Relay => appliances::relay(options),
        Load::FlowExport => appliances::flow_export(options),
        Load::Gateway => {
            gateway::esp(gateway::gateway_pair(*cipher, Default::default())?, *len, options)
        }
        Load::IkeGateway => gateway::esp(gateway::ike_pair()?, *len, options),
        Load::Repair => accelerator::repair(loss, *len, options),
        Load::Dedup => accelerator::dedup(loss, options),
        Load::DedupStream => dedup_stream::run(options),
    };
    show!("{}", results?);
    Ok(())
}
