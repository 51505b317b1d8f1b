//! The stages of netslice's tools. They use the public API alone: no I/O and no clock.

pub mod basic;
pub mod bridge;
pub mod capture;
pub mod generator;
mod prefix;
mod registry;
pub mod replay;
pub mod rewrite;
mod schedule;
pub mod sink;
mod stamp;
pub mod verdict;

pub use registry::registry;

/// The frame check sequence, which sizes and bit rates count but frames do not hold.
const FCS: usize = 4;
