//! The stages of netslice's tools. They use the public API alone: no I/O and no clock.

pub mod bridge;
pub mod capture;
pub mod generator;
mod prefix;
pub mod replay;
pub mod rewrite;
mod schedule;
pub mod sink;
mod stamp;
pub mod verdict;

/// The frame check sequence, which sizes and bit rates count but frames do not hold.
const FCS: usize = 4;
