//! `netslice plan`

use netslice::slice::Plan;
use netslice::{Needs, Options, PortSpec, Result};

#[derive(clap::Args)]
#[command(mut_arg("count", |arg| arg.hide(true)), mut_arg("duration", |arg| arg.hide(true)))]
#[command(mut_arg("mapping", |arg| arg.hide(true)))]
pub struct Args {
    /// The ports that a tool would be given
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortSpec>,

    /// Print the plan as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    options: Options,
}

pub fn run(Args { ports, json, options }: &Args) -> Result<()> {
    let plan = Plan::for_ports(ports, options, &Needs::new())?;
    if *json {
        show!("{}", serde_json::json!(plan));
        return Ok(());
    }
    show!("placement: {}", plan.placement);
    show!("{:<7}{:<6}{:<10}{:<10}queues", "slice", "node", "k-peer", "u-peer");
    for slice in &plan.slices {
        let mut queues = Vec::new();
        for (port, count) in ports.iter().zip(&plan.queues) {
            if let (Some(device), Some(count)) = (port.device(), *count) {
                queues
                    .push(format!("{device} {}", queues_of(slice.index, plan.slices.len(), count)));
            }
        }
        let node = slice.node.map_or("-".into(), |node| node.to_string());
        show!(
            "{:<7}{node:<6}{:<10}{:<10}{}",
            slice.index,
            slice.k_peer,
            slice.u_peer,
            queues.join("; ")
        );
    }
    for note in &plan.notes {
        show!("{note}");
    }
    Ok(())
}

/// Which of a device's `queues` a slice serves, as in `0,4`. They are dealt out round robin.
fn queues_of(slice: usize, slices: usize, queues: usize) -> String {
    let own: Vec<_> = (slice..queues).step_by(slices).map(|queue| queue.to_string()).collect();
    if own.is_empty() { "-".into() } else { own.join(",") }
}
