//! Why nothing has arrived, as far as the tester can tell.

use crate::Endpoint;
use netslice::{Finished, PortSpec};
use netslice_apps::generator::Traffic;
use netslice_apps::sink::Report;

/// One direction of a trial that has ended.
pub struct Route<'a> {
    pub traffic: &'a Traffic,
    pub from: &'a Finished<Endpoint>,
    pub to: &'a Finished<Endpoint>,
    pub to_port: &'a PortSpec,
}

pub fn of_total_loss(Route { traffic, from, to, to_port }: &Route, report: &Report) -> String {
    let mut ports = from.summary.ports.iter().chain(&to.summary.ports);
    if let Some(port) = ports.find(|port| !port.carrier) {
        return format!("{} has no carrier", port.info.port);
    }
    if from.summary.account.sent == 0 {
        return "our own port has sent nothing".into();
    }
    if report.corrupted > 0 {
        return "the device damages the packets, or changes their payload".into();
    }
    let mut causes = Vec::new();
    let destination = traffic.first_destination();
    if to_port.device().is_some() {
        if traffic.destination_mac.is_none() {
            let flag = if traffic.is_reverse { "--sink-via" } else { "--via" };
            causes.push(format!(
                "a router ignores frames that are not to its MAC: name it with {flag} IP"
            ));
        }
        let is_the_host_s =
            to.summary.ports.iter().any(|it| it.info.addresses.contains(&destination));
        if !is_the_host_s && to_port.answers_for().is_empty() {
            causes.push(format!(
                "nobody answers a router that asks for {destination}: write that port as {to_port},addr={destination}"
            ));
        }
    }
    if causes.is_empty() {
        causes.push(format!("check that the device forwards {destination} to {to_port}, and that it allows the traffic"));
    }
    causes.join("; and ")
}
