//! The suites. Each is a list of rows, and each row compares some contenders.

mod accelerator;
mod appliances;
mod c_programs;
mod detector;
mod files;
mod forwarding;
mod graphs;
mod growth;
mod idle;
mod long_links;
mod memory;
mod pipes;
mod tcp;
mod tunnels;

use crate::Row;
use netslice_cli::bench::Suite;

pub fn rows(suite: Suite) -> Vec<Row> {
    match suite {
        Suite::Forward => forwarding::forward(),
        Suite::Gen => forwarding::generate(),
        Suite::Tcp => tcp::throughput(),
        Suite::Null => memory::null(),
        Suite::Scaling => memory::scaling(),
        Suite::Idle => idle::idle(),
        Suite::Latency => idle::latency(),
        Suite::Batch => vec![memory::batch(), forwarding::batch()].into_iter().flatten().collect(),
        Suite::Size => forwarding::size(),
        Suite::Placement => forwarding::placement(),
        Suite::Capture => files::capture(),
        Suite::Replay => files::replay(),
        Suite::Filter => files::filter(),
        Suite::Pipe => pipes::pipes(),
        Suite::Edge => graphs::edge(),
        Suite::Fused => graphs::fused(),
        Suite::Mapping => graphs::mappings(),
        Suite::Budget => graphs::budgets(),
        Suite::Pinning => graphs::pinning(),
        Suite::Appliances => appliances::rates(),
        Suite::ApplianceScaling => appliances::scaling(),
        Suite::ApplianceTables => appliances::tables(),
        Suite::ApplianceTcp => appliances::tcp(),
        Suite::Esp => tunnels::ciphers(),
        Suite::EspScaling => tunnels::scaling(),
        Suite::EspTcp => tunnels::tcp(),
        Suite::Wan => long_links::emulator(),
        Suite::Loss => long_links::loss(),
        Suite::RepairCosts => long_links::costs(),
        Suite::Repair => accelerator::repair(),
        Suite::Split => long_links::split(),
        Suite::Dedup => accelerator::dedup(),
        Suite::Ids => detector::rules(),
        Suite::IdsScaling => detector::scaling(),
        Suite::Libpcap => c_programs::libpcap(),
        Suite::C => c_programs::library(),
        Suite::Growth => growth::rows(),
    }
}
