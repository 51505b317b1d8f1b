//! Whether time and memory grow faster than the job. The detector's flows are in `ids-scaling`.

use crate::programs::{self, Cost, summary};
use crate::random::Random;
use crate::scratch::{udp_capture, write_lines};
use crate::{Rig, Row};
use std::io;
use std::net::Ipv4Addr;
use std::process::Command;

/// A port on which nothing arrives.
const SILENT_PORT: &str = "null:,flows=0,mac=02:00:00:00:01:00";

#[derive(Clone, Copy)]
struct Job {
    /// What the job's size counts.
    items: &'static str,
    usual_size: u32,
    /// Writes the input files for a size, and returns the arguments of `netslice`.
    prepare: fn(&Rig, u32) -> io::Result<String>,
}

const JOBS: [Job; 4] = [
    Job { items: "routes", usual_size: 600_000, prepare: load_routes },
    Job { items: "sessions", usual_size: 1_000_000, prepare: open_sessions },
    Job { items: "rules", usual_size: 30_000, prepare: load_rules },
    Job { items: "packets of a file", usual_size: 400_000, prepare: replay_file },
];

fn load_routes(rig: &Rig, count: u32) -> io::Result<String> {
    // Multiplying by an odd number gives each /24 at most once, in no order.
    let network = |n: u32| Ipv4Addr::from(n.wrapping_mul(0x9e37_79b1) << 8);
    let lines = (0..count).map(|n| format!("{}/24 via 198.18.0.{} dev 0", network(n), 2 + n % 16));
    let file = write_lines(rig, "routes", lines)?;
    Ok(format!("router {SILENT_PORT} --duration 1ms --routes {}", file.display()))
}

fn open_sessions(rig: &Rig, count: u32) -> io::Result<String> {
    let routes =
        ["default via 198.19.1.1 dev 1", "neigh 198.19.1.1 dev 1 lladdr 02:00:00:00:00:0b"];
    write_lines(rig, "routes", routes.map(String::from))?;
    let graph = format!(
        "links = ['gen -> nat.0', 'nat.0 -> inside', 'nat.1 <-> outside']
         ports = {{ inside = '{SILENT_PORT}', outside = '{SILENT_PORT}' }}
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
    Ok(format!("run {}", write_lines(rig, "nat.toml", [graph])?.display()))
}

fn load_rules(rig: &Rig, count: u32) -> io::Result<String> {
    let mut random = Random(3);
    let rule = |sid| {
        let content: String =
            (0..8 + sid % 16).map(|_| char::from(b'a' + random.below(26) as u8)).collect();
        format!("alert tcp any any -> any {} (content:\"{content}\"; sid:{sid};)", 1 + sid % 1000)
    };
    let file = write_lines(rig, "rules", (1..=count).map(rule))?;
    Ok(format!("ids {SILENT_PORT} --duration 1ms --rules {}", file.display()))
}

fn replay_file(rig: &Rig, packets: u32) -> io::Result<String> {
    let file = udp_capture(rig, &format!("{packets}.pcap"), packets.into(), &[484])?;
    Ok(format!("replay {} null: --speed max", file.display()))
}

impl Job {
    fn measure(self, rig: &Rig, size: u32, figure: fn(&Cost) -> f64) -> io::Result<f64> {
        let mut command = Command::new(programs::netslice()?);
        command.args((self.prepare)(rig, size)?.split(' '));
        command.args(["--quiet", "--json", "--cpus", &rig.cpu.to_string()]);
        let cost = programs::cost(&mut command)?;
        let value = figure(&cost);
        match summary(cost.ended)?.account.total_dropped() {
            0 => Ok(value),
            dropped => Err(io::Error::other(format!("it dropped {dropped} frames"))),
        }
    }

    fn row(self, quantity: &str, unit: &'static str, figure: fn(&Cost) -> f64) -> Row {
        let Job { items, usual_size, .. } = self;
        let mut row = Row::in_memory(format!("{quantity} for ten times the {items}"), unit);
        for size in [10 * usual_size, usual_size] {
            row = row
                .with(format!("{size} {items}"), &[], move |rig| self.measure(rig, size, figure));
        }
        row.ratio_at_most(10.0)
    }
}

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for job in JOBS {
        rows.push(job.row("time", "s", |cost| cost.seconds));
        rows.push(job.row("peak resident memory", "MiB", |cost| cost.peak_mebibytes));
    }
    rows
}
