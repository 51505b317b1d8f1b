//! The stage types that a graph's file can name. `docs/graphs.md` lists their settings.

use crate::basic::{Count, FlowHash, RateLimit, Select, Tee};
use crate::bridge::Bridge;
use crate::generator::{DEFAULT_PORT, Generator, Traffic, UdpPorts};
use crate::nat::{self, Nat};
use crate::relay::Relay;
use crate::router::{Router, Routing};
use crate::sink::Sink;
use crate::switch::{self, Switch};
use crate::wan::{self, Wan};
use netslice::graph::{Registry, Settings};
use netslice::{Result, Stage, units};
use std::time::Duration;

/// Each replica starts as a copy of `stage`.
fn copies<S: Stage + Clone>(stage: S) -> Result<impl FnMut(usize) -> S + Send + use<S>> {
    Ok(move |_| stage.clone())
}

/// All the built-in types. Add your own with [`Registry::stage`].
pub fn registry() -> Registry {
    crate::ids::register(crate::gateway::register(Registry::new()))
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
        .stage("switch", |settings| copies(switch(settings)?))
        .stage("router", |settings| {
            Routing::read(settings).map(|routing| move |_| Router::new(&routing))
        })
        .stage("nat", |settings| copies(nat(settings)?))
        .stage("relay", |settings| {
            let listen = settings.require("listen")?;
            let source = settings.get("source")?;
            let to = settings.list("to")?;
            copies(Relay::new(listen, source, &to, &Routing::read(settings)?)?)
        })
        .stage("wan", |settings| copies(wan(settings)?))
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

fn limit(settings: &mut Settings, key: &str, default: usize) -> Result<usize> {
    Ok(settings.get_with(key, units::count)?.map_or(default, |count| count as usize))
}

fn switch(settings: &mut Settings) -> Result<Switch> {
    let default = switch::Settings::default();
    Switch::new(switch::Settings {
        stations: limit(settings, "stations", default.stations)?,
        ageing: settings.get_with("ageing", units::seconds)?.unwrap_or(default.ageing),
        vlans: settings.list("vlan")?,
    })
}

fn nat(settings: &mut Settings) -> Result<Nat> {
    let default = nat::Settings::default();
    let own = nat::Settings {
        addresses: settings.list("address")?,
        ports: settings.get::<UdpPorts>("ports")?.map(|ports| ports.0),
        forwards: settings.list("forward")?,
        max_sessions: limit(settings, "max_sessions", default.max_sessions)?,
        filtering: settings.get("filtering")?.unwrap_or(default.filtering),
        allow_inbound: settings.list("allow_inbound")?,
        max_connections: limit(settings, "max_connections", default.max_connections)?,
        max_per_host: limit(settings, "max_per_host", default.max_per_host)?,
        udp_timeout: settings
            .get_with("udp_timeout", units::seconds)?
            .unwrap_or(default.udp_timeout),
        tcp_timeout: settings
            .get_with("tcp_timeout", units::seconds)?
            .unwrap_or(default.tcp_timeout),
    };
    Nat::new(&own, &Routing::read(settings)?)
}

fn wan(settings: &mut Settings) -> Result<Wan> {
    let mut link = wan::Settings::default();
    link.seed = settings.get("seed")?.unwrap_or(link.seed);
    link.limit = limit(settings, "limit", link.limit)?;
    for key in wan::Settings::KEYS {
        let check = |text: &str| wan::Settings::default().set(key, text).map(|()| text.to_owned());
        settings.get_with(key, check)?.map_or(Ok(()), |text| link.set(key, &text))?;
    }
    Wan::new(link)
}
