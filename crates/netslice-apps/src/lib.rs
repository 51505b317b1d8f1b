//! The stages of netslice's tools and appliances. They use the public API alone, and their
//! logic has no I/O and no clock.

pub mod basic;
pub mod bridge;
pub mod capture;
mod delay_line;
pub mod esp;
pub mod gateway;
pub mod generator;
pub mod ids;
mod mix;
pub mod nat;
mod prefix;
mod registry;
pub mod relay;
pub mod replay;
pub mod rewrite;
pub mod router;
mod schedule;
pub mod sink;
mod stamp;
pub mod switch;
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
