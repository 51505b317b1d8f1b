//! The graph keys of the basic stages that have any.

use netslice::Filter;
use netslice::units::{self, Rate};
use std::time::Duration;

#[derive(clap::Args)]
pub struct FilterSettings {
    /// Which frames go to output 0, in the language of tcpdump
    #[arg(long = "match")]
    pub filter: Filter,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct RateLimitSettings {
    /// After a pause, this much time's worth of traffic may pass at once
    #[arg(long, default_value = "10ms", value_parser = units::duration)]
    pub burst: Duration,

    /// The rate in each direction, such as 10kpps or 50Mbit
    #[arg(long)]
    pub rate: Rate,
}
