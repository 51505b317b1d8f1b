//! `netslice gen`

use crate::next_hop::Via;
use netslice::cli::{Flags, Nothing};
use netslice::slice::Plan;
use netslice::{PortSpec, Result, Stage};
use netslice_apps::generator::{Generator, Traffic};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// Where to send
    port: PortSpec,

    #[command(flatten)]
    traffic: Traffic,

    #[command(flatten)]
    via: Via,

    #[command(flatten)]
    trial: crate::trial::Args,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { port, mut traffic, via, trial, mut flags }: Args) -> Result<ExitCode> {
    let ports = [port];
    // Here --count is of packets sent, so the generator enforces it and not the engine.
    traffic.count = flags.options.count.take();
    traffic.run = std::process::id() as u8;

    // A flow belongs to one slice, so more slices than flows would have nothing to do.
    let draft = Generator::new(traffic.clone())?;
    let planned = Plan::for_ports(&ports, &flags.options, &draft.needs())?.slices.len();
    match flags.options.slices {
        None => flags.options.slices = Some(planned.min(draft.flows())),
        Some(slices) if draft.flows() == 1 && traffic.flows.is_none() => {
            traffic.flows = Some(slices as u64);
        }
        Some(_) => {}
    }
    let vlan = traffic.tags.first().map(|tag| tag.id());
    traffic.destination_mac = via.resolve(&ports[0], vlan)?.or(traffic.destination_mac);

    if let Some(sink) = &trial.sink {
        return crate::trial::run(&ports[0], sink, traffic, flags, &trial);
    }
    let generator = Generator::new(traffic)?;
    let finished = flags.run(&ports, move |_| generator.clone())?;
    flags.report(&finished, &Nothing {})?;
    Ok(ExitCode::SUCCESS)
}
