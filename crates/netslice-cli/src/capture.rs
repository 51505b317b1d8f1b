//! `netslice capture`

use netslice::cli::{Flags, Nothing};
use netslice::wire::capture::Direction;
use netslice::{Error, PortSpec, Result};
use netslice_apps::capture::Capture;
use std::path::PathBuf;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Directions {
    In,
    Out,
    #[value(alias = "inout")]
    Both,
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to capture, such as eth0 or pcap:FILE
    port: PortSpec,

    /// Which packets, in the language of tcpdump
    filter: Vec<String>,

    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    write: PathBuf,

    /// pcap or pcapng [default: pcap for a name that ends in .pcap, else pcapng]
    #[arg(long)]
    format: Option<String>,

    /// Keep only this many bytes of each packet; 0 keeps all
    #[arg(long, short, alias = "snaplen", value_name = "BYTES")]
    snap: Option<usize>,

    /// Capture what arrives, what the host sends, or both
    #[arg(long, short = 'Q', value_enum, default_value = "both")]
    direction: Directions,

    /// Start a new file before this size is passed, such as 100MB
    #[arg(long, value_name = "SIZE")]
    rotate_size: Option<String>,

    /// Start a new file this often, such as 1h
    #[arg(long, value_name = "TIME")]
    rotate_time: Option<String>,

    /// Start a new file after this many packets
    #[arg(long, value_name = "N")]
    rotate_count: Option<String>,

    /// Delete all but this many of the newest files
    #[arg(long, value_name = "N")]
    keep: Option<String>,

    #[command(flatten)]
    flags: Flags,
}

/// Gives `port` the filter that the remaining words of a command line make.
pub fn filtered(port: PortSpec, words: &[String]) -> Result<PortSpec> {
    if words.is_empty() {
        return Ok(port);
    }
    if port.filter().is_some() {
        return Err(Error::new(port, "it is given two filters").fix("join them with `and`"));
    }
    port.with("filter", words.join(" "))
}

pub fn run(args: Args) -> Result<()> {
    let options = [
        ("write", Some("on".into())),
        ("format", args.format),
        ("snap", args.snap.map(|snap| snap.to_string())),
        ("rotate-size", args.rotate_size),
        ("rotate-time", args.rotate_time),
        ("rotate-count", args.rotate_count),
        ("keep", args.keep),
    ];
    let mut file = PortSpec::pcap(args.write);
    for (key, value) in options {
        if let Some(value) = value {
            file = file.with(key, value)?;
        }
    }
    let direction = match args.direction {
        Directions::In => Some(Direction::In),
        Directions::Out => Some(Direction::Out),
        Directions::Both => None,
    };
    let capture = Capture::new().direction(direction).snap_len(args.snap.filter(|&snap| snap > 0));
    let mut flags = args.flags;
    // One slice keeps the file in order. Several would each be in order, but not with each other.
    flags.options.slices.get_or_insert(1);
    let finished = flags.run(&[filtered(args.port, &args.filter)?, file], move |_| capture)?;
    flags.report(&finished, &Nothing {})
}
