//! The stage types that a graph's file can name. `docs/graphs.md` lists their settings.

use crate::basic::{Count, FlowHash, RateLimit, Select, Tee};
use crate::bridge::Bridge;
use crate::generator::{DEFAULT_PORT, Generator, Traffic, UdpPorts};
use crate::sink::Sink;
use netslice::graph::{Registry, Settings};
use netslice::{Result, Stage, units};
use std::time::Duration;

/// Each replica starts as a copy of `stage`.
fn copies<S: Stage + Clone>(stage: S) -> Result<impl FnMut(usize) -> S + Send + use<S>> {
    Ok(move |_| stage.clone())
}

/// All the built-in types. Add your own with [`Registry::stage`].
pub fn registry() -> Registry {
    Registry::new()
        .stage("filter", |settings| copies(Select(settings.require("match")?)))
        .stage("count", |_| copies(Count))
        .stage("tee", |_| copies(Tee))
        .stage("flow_hash", |_| copies(FlowHash))
        .stage("rate_limit", |settings| {
            let burst = settings.get_with("burst", units::duration)?;
            copies(RateLimit::new(
                settings.require("rate")?,
                burst.unwrap_or(Duration::from_millis(10)),
            ))
        })
        .stage("bridge", |settings| {
            copies(Bridge::new().swap_macs(settings.get("swap_macs")?.unwrap_or(false)))
        })
        .stage("gen", |settings| copies(Generator::new(traffic(settings)?)?))
        .stage("sink", |settings| {
            let ports = settings.get("dst_port")?.unwrap_or(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT));
            let flows = settings.get_with("max_flows", units::count)?.unwrap_or(100_000);
            Ok(move |_| Sink::new(ports.clone(), flows as usize))
        })
}

fn traffic(settings: &mut Settings) -> Result<Traffic> {
    Ok(Traffic {
        size: settings.get("size")?,
        rate: settings.get("rate")?,
        flows: settings.get_with("flows", units::count)?,
        count: settings.get_with("count", units::count)?,
        ipv6: settings.get("ipv6")?.unwrap_or(false),
        source: settings.get("src")?,
        destination: settings.get("dst")?,
        source_ports: settings.get("src_port")?,
        destination_ports: settings.get("dst_port")?,
        source_mac: settings.get("src_mac")?,
        destination_mac: settings.get("dst_mac")?,
        tags: settings.list("vlan")?,
        ..Traffic::default()
    })
}
