//! `netslice replay`

use crate::capture::filtered;
use netslice::cli::{Flags, Nothing};
use netslice::units::{self, Rate};
use netslice::wire::Mac;
use netslice::{PortSpec, Result};
use netslice_apps::replay::{Pace, Replay};
use netslice_apps::rewrite::{PrefixMap, Rewrite, VlanMap};
use netslice_tester::Via;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// A pcap or pcapng file, plain or gzipped, or - for standard input
    file: PathBuf,

    /// Where to send
    port: PortSpec,

    /// Which packets, in the language of tcpdump
    filter: Vec<String>,

    /// Play the file this many times; 0 is without end
    #[arg(long = "loop", value_name = "N", default_value = "1", value_parser = units::count)]
    loops: u64,

    /// So many times the recorded speed, or max
    #[arg(long, value_name = "X|max", default_value = "1")]
    speed: Pace,

    /// Send evenly at this rate, such as 1Mpps or 500Mbit
    #[arg(long, conflicts_with = "speed")]
    rate: Option<Rate>,

    /// Move addresses to another prefix, such as 10.0.0.0/8=198.18.0.0/16; may be repeated
    #[arg(long, value_name = "FROM=TO")]
    map: Vec<PrefixMap>,

    /// Change the outer VLAN tag, such as 100=200, none=200 or any=none; may be repeated
    #[arg(long, value_name = "[FROM=]TO")]
    vlan: Vec<VlanMap>,

    /// Shift the addresses by one in each loop, so that its flows are new
    #[arg(long)]
    vary: bool,

    /// Compute IP, TCP, UDP and ICMP checksums afresh
    #[arg(long)]
    fix_checksums: bool,

    /// The source MAC [default: as recorded]
    #[arg(long, value_name = "MAC")]
    src_mac: Option<Mac>,

    /// The destination MAC
    #[arg(long = "dst-mac", value_name = "MAC")]
    destination_mac: Option<Mac>,

    #[command(flatten)]
    via: Via,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> Result<()> {
    let file = filtered(PortSpec::pcap(args.file).with("loop", args.loops)?, &args.filter)?;
    let mut rewrite = Rewrite::default();
    let vlan = args.vlan.first().and_then(|map| map.target());
    rewrite.destination_mac = args.via.resolve(&args.port, vlan)?.or(args.destination_mac);
    rewrite.prefixes = args.map;
    rewrite.vlans = args.vlan;
    rewrite.source_mac = args.src_mac;
    rewrite.vary = args.vary;
    rewrite.fix_checksums = args.fix_checksums;
    let pace = args.rate.map_or(args.speed, Pace::Rate);
    let finished =
        args.flags.run(&[file, args.port], move |_| Replay::new(pace, rewrite.clone()))?;
    args.flags.report(&finished, &Nothing {})
}
