//! `netslice demo`

use crate::own::{start, summary};
use netslice::units::si;
use netslice::{Error, Result, Summary};
use netslice_lab::{Line, Sites, enter_user_namespace, transfer};
use serde_json::{Value, json};
use std::io;

const TRANSFER: usize = 256 << 20;
/// The child processes end by themselves even if the demo hangs or is stopped.
const BOUND: &str = "--duration 120s";

const PICTURE: &str = "\
Three private network namespaces, which vanish when the demo ends:

      host A                 middle                  host B
   [ gen, TCP ]──veth──[ netslice bridge ]──veth──[ sink, TCP ]
";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    /// Test traffic and TCP through a bridge
    Bridge,
    /// Two sites that are joined by IPsec
    Gateway,
    /// TCP over a long, lossy link, without and with gateways that repair it
    Wan,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to show
    #[arg(default_value = "bridge")]
    subject: Subject,

    /// Print the results as JSON, on the last line of standard output
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let line = Line::new().or_else(|_| enter_user_namespace().and_then(|()| Line::new()));
    let results = match (args.subject, line) {
        (Subject::Bridge, Ok(line)) => on_veth(line),
        (Subject::Bridge, Err(error)) => in_memory(&error),
        (Subject::Gateway, Ok(_)) => {
            Sites::cabled(1).and_then(|sites| crate::gateway::demo::run(&sites))
        }
        (Subject::Wan, Ok(_)) => crate::gateway::wan_demo::run(),
        (_, Err(error)) => {
            return Err(Error::io("demo", "make network namespaces", &error).fix("run it as root"));
        }
    };
    let results = results.map_err(|error| Error::io("demo", "finish", &error))?;
    if args.json {
        show!("{results}");
    }
    Ok(())
}

/// The back end and mode of a bridge's ports, such as `xdp (copy)`.
fn path(bridge: &Summary) -> String {
    bridge
        .ports
        .first()
        .map_or(String::new(), |port| format!("{} ({})", port.info.backend, port.info.mode))
}

fn has_xdp(line: &Line) -> bool {
    let probe = start(Some(&line.middle), "bridge xdp:left xdp:right --count 0");
    probe.and_then(|probe| probe.wait()?.success()).is_ok()
}

fn on_veth(line: Line) -> io::Result<Value> {
    show!("{PICTURE}");
    let has_xdp = has_xdp(&line);
    let kind = if has_xdp { "xdp" } else { "packet" };

    let flood = test_traffic(&line, kind, "--count 5M")?;
    let rate =
        si(flood.sink["test_packets"].as_f64().unwrap_or(0.0) / flood.generator.seconds, "pps");
    show!("1. 64-byte frames at full speed, through {}", path(&flood.bridge));
    show!(
        "   rate     {rate} delivered of {} sent",
        si(flood.generator.account.sent as f64 / flood.generator.seconds, "pps")
    );
    show!("   account  {}\n", flood.bridge.account);

    let paced = test_traffic(&line, kind, "--rate 20kpps")?;
    let [median, tail] = ["p50", "p99"]
        .map(|at| si(paced.sink["latency_ns"][at].as_f64().unwrap_or(0.0) / 1e9, "s"));
    show!("2. 20,000 packets a second, through {}", path(&paced.bridge));
    show!(
        "   latency  median {median}, 99% {tail}; lost {}, reordered {}",
        paced.sink["lost"],
        paced.sink["reordered"]
    );
    show!("   account  {}\n", paced.bridge.account);

    let line = line.address_hosts()?;
    let bridge = start(Some(&line.middle), &format!("bridge left right {BOUND}"))?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    let bits_per_second =
        8.0 * TRANSFER as f64 / transfer::tcp(&client, &server, TRANSFER)?.as_secs_f64();
    let bridge = summary(bridge.stop()?)?;
    show!("3. {} MiB of TCP with default offloads, through {}", TRANSFER >> 20, path(&bridge));
    show!("   rate     {}, every byte checked", si(bits_per_second, "bit/s"));
    show!("   account  {}", bridge.account);
    if !has_xdp {
        show!("\nAs root, steps 1 and 2 would use AF_XDP, which is faster for small packets.");
    }
    Ok(json!({
        "ports": "veth",
        "flood": flood,
        "paced": paced,
        "tcp": { "bytes": TRANSFER, "bits_per_second": bits_per_second, "bridge": bridge },
    }))
}

/// The summaries of one run of test traffic.
#[derive(serde::Serialize)]
struct Step {
    generator: Summary,
    bridge: Summary,
    sink: Value,
}

fn test_traffic(line: &Line, kind: &str, flags: &str) -> io::Result<Step> {
    let sink = start(Some(&line.b), &format!("sink {kind}:eth0 {BOUND}"))?;
    let bridge = start(Some(&line.middle), &format!("bridge {kind}:left {kind}:right {BOUND}"))?;
    let generator = start(Some(&line.a), &format!("gen {kind}:eth0 --duration 1s {flags}"))?;
    let generator = summary(generator.wait()?)?;
    let bridge = summary(bridge.stop()?)?;
    let sink = sink.stop()?.json()?;
    match sink["test_packets"].as_u64() {
        Some(1..) => Ok(Step { generator, bridge, sink }),
        _ => Err(io::Error::other(format!("no packet reached the sink: {}", bridge.account))),
    }
}

fn in_memory(why: &io::Error) -> io::Result<Value> {
    show!("{}.", Error::io("This system", "make network namespaces", why));
    show!("So the bridge runs between in-memory ports. As root, the demo would forward real");
    show!("packets and TCP between namespaces, over AF_XDP and AF_PACKET.\n");
    let bridge = summary(start(None, "bridge null: null: --swap-macs --duration 1s")?.wait()?)?;
    let sent = bridge.account.sent as f64;
    show!("64-byte frames on one core, through {}", path(&bridge));
    show!(
        "   rate     {}, {} a frame",
        si(sent / bridge.seconds, "pps"),
        si(bridge.seconds / sent, "s")
    );
    show!("   account  {}", bridge.account);
    Ok(json!({ "ports": "memory", "flood": { "bridge": bridge } }))
}
