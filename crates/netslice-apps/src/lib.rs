//! The stages of netslice's tools and appliances. They use the public API alone, and their
//! logic has no I/O and no clock.
//!
//! ```
//! use netslice::{Harness, wire::Builder};
//! use netslice_apps::switch::{Settings, Switch};
//!
//! let mut harness = Harness::new(Switch::new(Settings::default())?, 3);
//! let frame = Builder::udp("198.18.0.1:1".parse()?, "198.18.0.2:2".parse()?).build();
//! harness.push(0, &frame);
//! // Nobody has heard of its destination, so it is flooded.
//! assert_eq!([0, 1, 2].map(|port| harness.take(port).len()), [0, 1, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod basic;
pub mod bridge;
pub mod capture;
pub mod conntrack;
mod delay_line;
mod encapsulation;
pub mod esp;
mod exchange;
pub mod gateway;
pub mod generator;
pub mod ids;
mod listing;
mod mix;
pub mod nat;
mod prefix;
mod registry;
pub mod relay;
pub mod replay;
pub mod rewrite;
pub mod router;
mod schedule;
mod shares;
pub mod sink;
mod stamp;
pub mod switch;
#[doc(hidden)]
pub mod verdict;
pub mod wan;

pub use registry::registry;

/// The frame check sequence, which sizes and bit rates count but frames do not hold.
const FCS: usize = 4;

/// The most entries that a command lists, since traffic waits meanwhile.
const MAX_LISTED: usize = 10_000;

fn no_such_command(words: &[&str]) -> netslice::Error {
    netslice::Error::new(format!("`{}`", words.join(" ")), "there is no such command")
        .fix("see `netslice ctl commands`")
}
