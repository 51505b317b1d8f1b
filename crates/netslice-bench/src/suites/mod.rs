//! The suites. Each is a list of rows, and each row compares some contenders.

mod accelerator;
mod appliances;
mod auto_mapping;
mod c_programs;
mod detector;
mod endpoints;
mod files;
mod firewall;
mod forwarding;
mod graphs;
mod growth;
mod idle;
mod ike;
mod long_links;
mod memory;
mod offload;
mod pipes;
mod python;
pub mod real_rules;
mod tcp;
mod tunnels;

use crate::programs::run_load;
use crate::{Need, Rig, Row};
use netslice_cli::bench::Suite;
use std::io;

pub fn rows(suite: Suite) -> Vec<Row> {
    match suite {
        Suite::Forward => forwarding::forward(),
        Suite::Gen => forwarding::generate(),
        Suite::Tcp => tcp::throughput(),
        Suite::Null => memory::null(),
        Suite::Scaling => memory::scaling(),
        Suite::Idle => idle::idle(),
        Suite::Latency => idle::latency(),
        Suite::Batch => vec![memory::batch(), forwarding::batch()],
        Suite::Size => forwarding::size(),
        Suite::Placement => forwarding::placement(),
        Suite::Capture => files::capture(),
        Suite::Replay => files::replay(),
        Suite::Filter => files::filter(),
        Suite::Pipe => pipes::pipes(),
        Suite::Edge => graphs::edge(),
        Suite::Fused => graphs::fused(),
        Suite::Mapping => graphs::mappings(),
        Suite::Auto => auto_mapping::rows(),
        Suite::Budget => graphs::budgets(),
        Suite::Pinning => graphs::pinning(),
        Suite::Appliances => appliances::rates(),
        Suite::ApplianceScaling => appliances::scaling(),
        Suite::ApplianceTables => appliances::tables(),
        Suite::ApplianceTcp => appliances::tcp(),
        Suite::Offload => offload::rows(),
        Suite::Firewall => firewall::rows(),
        Suite::Vxlan => endpoints::vxlan(),
        Suite::FlowExport => endpoints::flow_export(),
        Suite::Esp => tunnels::ciphers(),
        Suite::EspScaling => tunnels::scaling(),
        Suite::EspTcp => tunnels::tcp(),
        Suite::Ike => ike::rows(),
        Suite::Wan => long_links::emulator(),
        Suite::Loss => long_links::loss(),
        Suite::RepairCosts => long_links::costs(),
        Suite::Repair => accelerator::repair(),
        Suite::Split => long_links::split(),
        Suite::Dedup => accelerator::dedup(),
        Suite::Ids => real_rules::rows(),
        Suite::IdsScaling => detector::scaling(),
        Suite::Libpcap => c_programs::libpcap(),
        Suite::C => c_programs::library(),
        Suite::Python => python::rows(),
        Suite::Growth => growth::rows(),
    }
}

/// Which of two contenders a measurement is for, where both go through the same steps.
#[derive(Clone, Copy)]
enum Side {
    Netslice,
    Peer,
}

const BATCH_SIZES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

/// Runs `measure` for each of the two CPUs at the same time, and returns the sum.
fn sum_over_both_cpus(
    rig: &Rig,
    measure: impl Fn(usize) -> io::Result<f64> + Sync,
) -> io::Result<f64> {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| measure(rig.hosts_cpu));
        let own = measure(rig.cpu);
        let other = other.join().map_err(|_| io::Error::other("a thread panicked"))?;
        Ok(own? + other?)
    })
}

/// A row that compares one process on both CPUs with a process on each.
fn load_scaling(
    title: &str,
    unit: &'static str,
    needs: &[Need],
    load: &'static str,
    field: &'static str,
) -> Row {
    Row::in_memory(title, unit)
        .with("one process, two slices", needs, move |rig| {
            run_load(rig, load, &[&[rig.hosts_cpu, rig.cpu]], field)
        })
        .with("two processes, one slice each", needs, move |rig| {
            run_load(rig, load, &[&[rig.hosts_cpu], &[rig.cpu]], field)
        })
}

/// Measures `field` of a load on the CPU under test.
fn load_on_one_core(
    load: impl Into<String>,
    field: &'static str,
) -> impl Fn(&Rig) -> io::Result<f64> {
    let load = load.into();
    move |rig| run_load(rig, &load, &[&[rig.cpu]], field)
}
