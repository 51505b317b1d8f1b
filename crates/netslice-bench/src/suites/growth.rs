//! Whether time and memory grow faster than the job. The detector's flows are in `ids-scaling`.

use super::appliances::written;
use super::files::{recording, seconds_and_peak};
use crate::bgp_table::Random;
use crate::{Rig, Row};
use std::io;
use std::net::Ipv4Addr;
use std::process::Command;

/// Makes the files for a job of this size, and returns the arguments that do it.
type Job = fn(&Rig, u32) -> io::Result<String>;

const SILENT: &str = "null:,flows=0,mac=02:00:00:00:01:00";

fn routes(rig: &Rig, count: u32) -> io::Result<String> {
    // An odd factor takes each /24 at most once, in no order.
    let network = |n: u32| Ipv4Addr::from(n.wrapping_mul(0x9e37_79b1) << 8);
    let lines = (0..count).map(|n| format!("{}/24 via 198.18.0.{} dev 0", network(n), 2 + n % 16));
    Ok(format!(
        "router {SILENT} --duration 1ms --routes {}",
        written(rig, "routes", lines)?.display()
    ))
}

fn sessions(rig: &Rig, count: u32) -> io::Result<String> {
    let routes =
        ["default via 198.19.1.1 dev 1", "neigh 198.19.1.1 dev 1 lladdr 02:00:00:00:00:0b"];
    written(rig, "routes", routes.into_iter().map(String::from))?;
    let graph = format!(
        "links = ['gen -> nat.0', 'nat.0 -> inside', 'nat.1 <-> outside']
         ports = {{ inside = '{SILENT}', outside = '{SILENT}' }}
         stages.nat = {{ type = 'nat', routes = 'routes', address = '198.19.0.1-{}', max_sessions = {} }}
         [stages.gen]
         type = 'gen'
         src = '198.18.0.0/16'
         src_port = '1024-2047'
         dst = '198.19.9.9'
         dst_mac = '02:00:00:00:01:00'
         flows = {count}
         count = {count}",
        count / 40_000,
        2 * count,
    );
    Ok(format!("run {}", written(rig, "nat.toml", [graph].into_iter())?.display()))
}

fn rules(rig: &Rig, count: u32) -> io::Result<String> {
    let mut random = Random(3);
    let rule = |sid| {
        let content: String =
            (0..8 + sid % 16).map(|_| char::from(b'a' + random.below(26) as u8)).collect();
        format!("alert tcp any any -> any {} (content:\"{content}\"; sid:{sid};)", 1 + sid % 1000)
    };
    Ok(format!(
        "ids {SILENT} --duration 1ms --rules {}",
        written(rig, "rules", (1..=count).map(rule))?.display()
    ))
}

fn file(rig: &Rig, packets: u32) -> io::Result<String> {
    let file = recording(rig, &format!("{packets}.pcap"), packets.into(), &[484])?;
    Ok(format!("replay {} null: --speed max", file.display()))
}

fn cost(rig: &Rig, job: Job, size: u32) -> io::Result<[f64; 2]> {
    let mut command = Command::new(crate::programs::netslice()?);
    command.args(job(rig, size)?.split(' ')).args([
        "--quiet",
        "--json",
        "--cpus",
        &rig.cpu.to_string(),
    ]);
    let (seconds, peak, ended) = seconds_and_peak(&mut command)?;
    match crate::programs::summary(ended)?.account.total_dropped() {
        0 => Ok([seconds, peak]),
        dropped => Err(io::Error::other(format!("it dropped {dropped} frames"))),
    }
}

pub fn rows() -> Vec<Row> {
    let jobs: [(_, Job, u32); 4] = [
        ("routes", routes, 600_000),
        ("sessions", sessions, 1_000_000),
        ("rules", rules, 30_000),
        ("packets of a file", file, 400_000),
    ];
    let both = |(things, job, usual): (&'static str, Job, u32)| {
        [(0, "time", "s"), (1, "peak resident memory", "MiB")].map(|(index, what, unit)| {
            let with = |row: Row, size: u32| {
                row.with(format!("{size} {things}"), &[], move |rig| {
                    Ok(cost(rig, job, size)?[index])
                })
            };
            [10 * usual, usual]
                .into_iter()
                .fold(Row::in_memory(format!("{what} for ten times the {things}"), unit), with)
                .ratio_at_most(10.0)
        })
    };
    jobs.into_iter().flat_map(both).collect()
}
