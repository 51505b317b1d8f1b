//! The switch, the router, the NAT and the relay.

use super::memory::testpmd;
use super::tcp::{IPERF, iperf_to};
use crate::bgp_table;
use crate::peers::{self, TESTPMD};
use crate::programs::start;
use crate::{Need, Rig, Row};
use netslice_lab::{Line, Process, Signal};
use std::fmt::Write;
use std::hint::black_box;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

/// Runs `load` at once in a process for each set of CPUs, with a slice on each CPU. Returns the sum
/// of their `field`.
pub fn loaded(rig: &Rig, load: &str, processes: &[&[usize]], field: &str) -> io::Result<f64> {
    let spawn = |cpus: &&[usize]| {
        let list = cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let arguments = format!(
            "bench-load {load} --slices {} --cpus {list} --duration {:?}",
            cpus.len(),
            rig.window
        );
        Process::spawn(Command::new(std::env::current_exe()?).args(arguments.split(' ')))
    };
    let spawned = processes.iter().map(spawn).collect::<io::Result<Vec<_>>>()?;
    let mut ready = spawned.into_iter().map(Process::ready).collect::<io::Result<Vec<_>>>()?;
    ready.iter_mut().try_for_each(|process| process.signal(Signal::INT))?;
    ready
        .into_iter()
        .map(|process| Ok(process.wait()?.json()?[field].as_f64().unwrap_or(f64::NAN)))
        .sum()
}

fn needs(load: &str) -> &'static [Need] {
    if load == "router" { &[Need::Corpus] } else { &[] }
}

pub fn rates() -> Vec<Row> {
    let with = |row: Row, (name, load): (&str, &'static str)| {
        row.with(name, needs(load), move |rig| loaded(rig, load, &[&[rig.cpu]], "mpps"))
    };
    let all = [
        ("router, 606,138 prefixes", "router"),
        ("switch, 10,000 stations", "switch"),
        ("NAT, a million sessions", "nat"),
        ("relay to six, frames out", "relay"),
    ];
    let row = all.into_iter().fold(Row::in_memory("64 B in memory, one core", "Mpps"), with);
    vec![
        row.with("testpmd mac, null devices", &[TESTPMD], testpmd)
            .each_at_least(&[0.6, 0.9, 0.3, 0.6]),
    ]
}

pub fn scaling() -> Vec<Row> {
    let row = |(title, load): (&'static str, &'static str)| {
        Row::in_memory(title, "Mpps")
            .with("one process, two slices", needs(load), move |rig| {
                loaded(rig, load, &[&[rig.hosts_cpu, rig.cpu]], "mpps")
            })
            .with("two processes, one slice each", needs(load), move |rig| {
                loaded(rig, load, &[&[rig.hosts_cpu], &[rig.cpu]], "mpps")
            })
            .ratio_at_least(0.95)
    };
    [("the router on two cores", "router"), ("the NAT on two cores", "nat")].map(row).into()
}

pub fn written(rig: &Rig, name: &str, lines: impl Iterator<Item = String>) -> io::Result<PathBuf> {
    let path = rig.folder().join(name);
    let text = lines.fold(String::new(), |mut text, line| (writeln!(text, "{line}"), text).1);
    std::fs::write(&path, text).map(|()| path)
}

/// Like the peer: once through the addresses, in batches of 64, after the table is built.
fn lookups(rig: &Rig) -> io::Result<f64> {
    let prefixes = bgp_table::prefixes()?;
    let (addresses, gateways): (Vec<_>, Vec<_>) =
        bgp_table::destinations(&prefixes).into_iter().unzip();
    let mut fib = crate::loads::routes(&prefixes).map_err(io::Error::other)?.fib();
    let mut found = vec![u32::MAX; addresses.len()];
    let time = || {
        netslice::slice::CpuSet::from_iter([rig.cpu]).pin().map_err(io::Error::other)?;
        let started = Instant::now();
        addresses
            .chunks(64)
            .zip(found.chunks_mut(64))
            .for_each(|(some, found)| fib.lookup_ipv4(black_box(some), found));
        Ok::<_, io::Error>(started.elapsed())
    };
    let time = std::thread::scope(|scope| scope.spawn(time).join())
        .map_err(|_| io::Error::other("a thread panicked"))??;
    let mut is_right = |(&number, gateway): (&u32, u8)| matches!(fib.target(number), Some(netslice_apps::router::Target::Via(ways)) if ways[0].gateway == Some([198, 18, 255, gateway].into()));
    if found.iter().zip(gateways).all(&mut is_right) {
        Ok(addresses.len() as f64 / time.as_secs_f64() / 1e6)
    } else {
        Err(io::Error::other("a lookup was wrong"))
    }
}

fn dpdk_lookups(rig: &Rig) -> io::Result<f64> {
    let prefixes = bgp_table::prefixes()?;
    let routes = written(
        rig,
        "fib",
        prefixes.iter().map(|(prefix, gateway)| format!("{prefix} {}", gateway + 1)),
    )?;
    let addresses = written(
        rig,
        "addresses",
        bgp_table::destinations(&prefixes).iter().map(|(address, _)| address.to_string()),
    )?;
    let mut command = Command::new("dpdk-test-fib");
    command.env("RUNTIME_DIRECTORY", rig.folder()).args(peers::DPDK_ALONE.split(' ')).args([
        "-m",
        "2048",
        "-l",
        &rig.cpu.to_string(),
        "--",
        "-f",
    ]);
    command.arg(routes).arg("-t").arg(addresses).args("-b dir -e 4 -g 65536".split(' '));
    let ended = Process::spawn(&mut command)?.wait()?.success()?;
    Ok(1e3 / peers::nanoseconds(&ended.stdout, "AVG FIB lookup", &(ended.stderr + &ended.stdout))?)
}

/// Returns the seconds that `load` takes with the table as a file, and what it returns.
fn loading<T>(rig: &Rig, load: impl FnOnce(&Line, &str) -> io::Result<T>) -> io::Result<(f64, T)> {
    let line = Line::new()?.address_subnets()?;
    let lines = bgp_table::prefixes()?
        .into_iter()
        .map(|(prefix, gateway)| format!("route replace {prefix} via 198.19.0.{}", gateway + 2));
    let file = written(rig, "routes", lines)?;
    let started = Instant::now();
    load(&line, &file.display().to_string()).map(|loaded| (started.elapsed().as_secs_f64(), loaded))
}

fn load_ours(rig: &Rig) -> io::Result<(f64, u64)> {
    loading(rig, |line, file| {
        start(Some(&line.middle), &format!("router left right --routes {file} {}", rig.on_cpu()))?
            .status("VmHWM")
    })
}

pub fn tables() -> Vec<Row> {
    const IP: Need = Need::Program("ip");
    vec![
        Row::in_memory("lookups in 606,138 prefixes", "millions a second")
            .with("netslice", &[Need::Corpus], lookups)
            .with(
                "dpdk-test-fib, DIR-24-8",
                &[Need::Corpus, Need::Program("dpdk-test-fib")],
                dpdk_lookups,
            )
            .ratio_at_least(1.0),
        Row::on_veth("loading them from a file", "s")
            .with("netslice router, until ready", &[Need::Corpus, IP], |rig| Ok(load_ours(rig)?.0))
            .with("ip -batch", &[Need::Corpus, IP], |rig| {
                Ok(loading(rig, |line, file| line.middle.output(&format!("ip -batch {file}")))?.0)
            })
            .ratio_at_most(1.0),
        Row::on_veth("peak resident memory with them", "MiB")
            .with("netslice router, the whole process", &[Need::Corpus, IP], |rig| {
                Ok(load_ours(rig)?.1 as f64 / 1024.0)
            })
            .at_most(128.0),
        Row::in_memory(
            "resident memory of the NAT's table, for each of a million sessions",
            "bytes",
        )
        .with("netslice nat, 20 addresses", &[], |rig| loaded(rig, "nat", &[&[rig.cpu]], "bytes"))
        .at_most(160.0),
    ]
}

pub fn tcp() -> Vec<Row> {
    let needs = [IPERF, Need::Program("ip"), Need::Program("nft")];
    let row = |(title, tool, rules): (&'static str, &'static str, &'static [&'static str])| {
        let through = |rig: &Rig, forwarder: &dyn Fn(&Line) -> io::Result<Option<Process>>| {
            let line = Line::new()?.address_subnets()?;
            let _forwarder = forwarder(&line)?;
            iperf_to(rig, &line, Line::FAR[0])
        };
        Row::on_veth(title, "Gbit/s")
            .with("netslice", &needs, move |rig| {
                through(rig, &|line| {
                    start(Some(&line.middle), &format!("{tool} {}", rig.on_cpu())).map(Some)
                })
            })
            .with("the kernel", &needs, move |rig| {
                through(rig, &|line| {
                    rules.iter().try_for_each(|rule| {
                        line.middle.output(&format!("nft add {rule}")).map(drop)
                    })?;
                    line.middle.sysctl("ipv4/ip_forward", "1").map(|()| None)
                })
            })
            .ratio_at_least(0.7)
    };
    let masquerade = &[
        "table ip nat",
        "chain ip nat out { type nat hook postrouting priority 100 ; }",
        "rule ip nat out oifname right masquerade",
    ];
    [
        ("iperf3 through a router", "router left right", &[][..]),
        ("iperf3 through a NAT", "nat --inside left --outside right", masquerade),
    ]
    .map(row)
    .into()
}
