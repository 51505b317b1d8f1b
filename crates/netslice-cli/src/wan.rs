//! `netslice wan`

use netslice::cli::{Flags, Nothing};
use netslice::{Error, PortSpec, Result, units};
use netslice_apps::wan::{Settings, Wan};

#[derive(clap::Args)]
#[command(
    after_help = "Each value is for both directions. Two with a comma, such as --loss 1%,0, \
    are for the frames\nfrom the first port and for those from the second."
)]
pub struct Args {
    /// One side
    #[arg(value_name = "PORT")]
    left: PortSpec,

    /// The other side
    #[arg(value_name = "PORT")]
    right: PortSpec,

    /// The one-way delay
    #[arg(long, value_name = "TIME")]
    delay: Option<String>,

    /// Vary the delay evenly by up to this much, either way
    #[arg(long, value_name = "TIME")]
    jitter: Option<String>,

    /// Let jitter change the order of frames
    #[arg(long)]
    unordered: bool,

    /// The bottleneck, such as 100Mbit
    #[arg(long)]
    rate: Option<String>,

    /// How long a frame may wait for the bottleneck [default: 50ms]
    #[arg(long, value_name = "TIME")]
    queue: Option<String>,

    /// The frames to lose, such as 1%
    #[arg(long, value_name = "SHARE")]
    loss: Option<String>,

    /// Lose them this many in a row [default: 1]
    #[arg(long, value_name = "FRAMES")]
    burst: Option<String>,

    /// The frames to hold back, so that others overtake them
    #[arg(long, value_name = "SHARE")]
    reorder: Option<String>,

    /// For how long [default: 3ms]
    #[arg(long, value_name = "TIME")]
    reorder_by: Option<String>,

    /// The frames to deliver twice
    #[arg(long, value_name = "SHARE")]
    duplicate: Option<String>,

    /// The frames to flip a bit in
    #[arg(long, value_name = "SHARE")]
    corrupt: Option<String>,

    /// Chooses the frames that things happen to
    #[arg(long, value_name = "N", default_value_t = Settings::default().seed)]
    seed: u64,

    /// The most frames on their way in each direction; each takes 2.5 KiB [default: 25k]
    #[arg(long, value_name = "FRAMES", value_parser = units::count)]
    limit: Option<u64>,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> Result<()> {
    let mut settings = Settings::default();
    settings.seed = args.seed;
    settings.limit = args.limit.map_or(settings.limit, |limit| limit as usize);
    for (flag, value) in [
        ("delay", args.delay),
        ("jitter", args.jitter),
        ("unordered", Some(args.unordered.to_string())),
        ("rate", args.rate),
        ("queue", args.queue),
        ("loss", args.loss),
        ("burst", args.burst),
        ("reorder", args.reorder),
        ("reorder-by", args.reorder_by),
        ("duplicate", args.duplicate),
        ("corrupt", args.corrupt),
    ] {
        let outcome = value.map_or(Ok(()), |value| settings.set(flag, &value));
        outcome.map_err(|error| Error::new(format!("--{flag}"), error))?;
    }
    let wan = Wan::new(settings)?;
    let finished = args.flags.run(&[args.left, args.right], move |_| wan.clone())?;
    args.flags.report(&finished, &Nothing {})
}
