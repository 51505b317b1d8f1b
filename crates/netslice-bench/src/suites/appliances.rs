//! The switch, the router, the NAT and the relay.

use super::{load_on_one_core as load, load_scaling};
use crate::peers::dpdk::{self, TEST_FIB, TESTPMD};
use crate::peers::iperf::{self, IPERF};
use crate::peers::{IP, NFT};
use crate::programs::{on_pinned_thread, start};
use crate::{Need, Rig, Row, bgp_table, loads, scratch};
use netslice_apps::router::Target;
use netslice_lab::{Line, Process};
use std::hint::black_box;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

pub fn rates() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, one core", "Mpps")
            .with("router, 606,138 prefixes", &[Need::Corpus], load("router", "mpps"))
            .with("switch, 10,000 stations", &[], load("switch", "mpps"))
            .with("NAT, a million sessions", &[], load("nat", "mpps"))
            .with("relay to six, frames out", &[], load("relay", "mpps"))
            .with("testpmd mac, null devices", &[TESTPMD], dpdk::in_memory_rate)
            .each_at_least(&[0.6, 0.9, 0.3, 0.6]),
    ]
}

pub fn scaling() -> Vec<Row> {
    vec![
        load_scaling("the router on two cores", "Mpps", &[Need::Corpus], "router", "mpps")
            .ratio_at_least(0.95),
        load_scaling("the NAT on two cores", "Mpps", &[], "nat", "mpps").ratio_at_least(0.95),
    ]
}

/// Millions of FIB lookups a second. Like the peer, this goes once through the addresses, in batches
/// of 64, after the table has been built.
fn lookups(rig: &Rig) -> io::Result<f64> {
    let routes = bgp_table::routes()?;
    let destinations = bgp_table::destinations(&routes);
    let addresses: Vec<_> = destinations.iter().map(|it| it.address).collect();
    let mut fib = loads::routing_table(&routes).map_err(io::Error::other)?.fib();
    let mut results = vec![u32::MAX; addresses.len()];
    let time = on_pinned_thread(rig.cpu, || {
        let started = Instant::now();
        for (addresses, results) in addresses.chunks(64).zip(results.chunks_mut(64)) {
            fib.lookup_ipv4(black_box(addresses), results);
        }
        Ok(started.elapsed())
    })?;
    for (&result, destination) in results.iter().zip(&destinations) {
        let expected = Some(loads::gateway_address(destination.gateway));
        if !matches!(fib.target(result), Some(Target::Via(hops)) if hops[0].gateway == expected) {
            return Err(io::Error::other("a lookup was wrong"));
        }
    }
    Ok(addresses.len() as f64 / time.as_secs_f64() / 1e6)
}

fn dpdk_lookups(rig: &Rig) -> io::Result<f64> {
    let routes = bgp_table::routes()?;
    let route_lines = routes.iter().map(|it| format!("{} {}", it.prefix, it.gateway + 1));
    let address_lines =
        bgp_table::destinations(&routes).into_iter().map(|it| it.address.to_string());
    let mut command = Command::new("dpdk-test-fib");
    dpdk::prepare(rig, &mut command);
    command.args([dpdk::LOG_CLOCK, "-m", "2048", "-l", &rig.cpu.to_string(), "--"]);
    command.arg("-f").arg(scratch::write_lines(rig, "fib", route_lines)?);
    command.arg("-t").arg(scratch::write_lines(rig, "addresses", address_lines)?);
    command.args("-b dir -e 4 -g 65536".split(' '));
    let ended = Process::spawn(&mut command)?.wait()?.success()?;
    let log = ended.stderr + &ended.stdout;
    Ok(1e3 / dpdk::nanoseconds(&ended.stdout, "AVG FIB lookup", &log)?)
}

/// The BGP table in the form of `ip -batch`, which the router reads too.
fn routes_file(rig: &Rig) -> io::Result<PathBuf> {
    let routes = bgp_table::routes()?;
    let lines = routes
        .iter()
        .map(|it| format!("route replace {} via 198.19.0.{}", it.prefix, it.gateway + 2));
    scratch::write_lines(rig, "routes", lines)
}

/// What it takes the router to become ready with the BGP table.
struct RouterStart {
    seconds: f64,
    peak_mebibytes: f64,
}

fn start_router(rig: &Rig) -> io::Result<RouterStart> {
    let line = Line::new()?.address_subnets()?;
    let file = routes_file(rig)?;
    let arguments = format!("router left right --routes {} {}", file.display(), rig.on_cpu());
    let started = Instant::now();
    let peak_kibibytes = start(Some(&line.middle), &arguments)?.status("VmHWM")?;
    Ok(RouterStart {
        seconds: started.elapsed().as_secs_f64(),
        peak_mebibytes: peak_kibibytes as f64 / 1024.0,
    })
}

/// The seconds that the kernel takes to load the same file.
fn load_into_kernel(rig: &Rig) -> io::Result<f64> {
    let line = Line::new()?.address_subnets()?;
    let file = routes_file(rig)?;
    let started = Instant::now();
    line.middle.output(&format!("ip -batch {}", file.display()))?;
    Ok(started.elapsed().as_secs_f64())
}

pub fn tables() -> Vec<Row> {
    let needs = [Need::Corpus, IP];
    vec![
        Row::in_memory("lookups in 606,138 prefixes", "millions a second")
            .with("netslice", &[Need::Corpus], lookups)
            .with("dpdk-test-fib, DIR-24-8", &[Need::Corpus, TEST_FIB], dpdk_lookups)
            .ratio_at_least(1.0),
        Row::on_veth("loading them from a file", "s")
            .with("netslice router, until ready", &needs, |rig| Ok(start_router(rig)?.seconds))
            .with("ip -batch", &needs, load_into_kernel)
            .ratio_at_most(1.0),
        Row::on_veth("peak resident memory with them", "MiB")
            .with("netslice router, the whole process", &needs, |rig| {
                Ok(start_router(rig)?.peak_mebibytes)
            })
            .at_most(128.0),
        Row::in_memory(
            "resident memory of the NAT's table, for each of a million sessions",
            "bytes",
        )
        .with("netslice nat, 20 addresses", &[], load("nat", "bytes"))
        .at_most(160.0),
    ]
}

/// What can stand in the middle of a line, as a netslice tool or in the kernel.
#[derive(Clone, Copy)]
pub enum Appliance {
    Router,
    Nat,
}

impl Appliance {
    /// `prefix` goes before the name of each device.
    pub fn start(self, rig: &Rig, line: &Line, prefix: &str, flags: &str) -> io::Result<Process> {
        let tool = match self {
            Appliance::Router => format!("router {prefix}left {prefix}right"),
            Appliance::Nat => format!("nat --inside {prefix}left --outside {prefix}right"),
        };
        start(Some(&line.middle), &format!("{tool} {flags} {}", rig.on_cpu()))
    }

    pub fn set_up_kernel(self, line: &Line) -> io::Result<()> {
        if let Appliance::Nat = self {
            for rule in [
                "table ip nat",
                "chain ip nat out { type nat hook postrouting priority 100 ; }",
                "rule ip nat out oifname right masquerade",
            ] {
                line.middle.output(&format!("nft add {rule}"))?;
            }
        }
        line.middle.sysctl("ipv4/ip_forward", "1")
    }
}

fn tcp_row(title: &str, appliance: Appliance) -> Row {
    let needs = [IPERF, IP, NFT];
    Row::on_veth(title, "Gbit/s")
        .with("netslice, --offload off", &needs, move |rig| {
            let line = Line::new()?.address_subnets()?;
            let _tool = appliance.start(rig, &line, "", "--offload off")?;
            iperf::gbits(rig, &line, Line::FAR[0], [rig.hosts_cpu; 2])
        })
        .with("the kernel", &needs, move |rig| {
            let line = Line::new()?.address_subnets()?;
            appliance.set_up_kernel(&line)?;
            iperf::gbits(rig, &line, Line::FAR[0], [rig.hosts_cpu; 2])
        })
        .ratio_at_least(0.7)
}

pub fn tcp() -> Vec<Row> {
    vec![
        tcp_row("iperf3 through a router", Appliance::Router),
        tcp_row("iperf3 through a NAT", Appliance::Nat),
    ]
}
