//! The stages of netslice's tools. They use the public API alone: no I/O and no clock.

pub mod bridge;
pub mod generator;
pub mod sink;
mod stamp;

/// The frame check sequence, which sizes and bit rates count but frames do not hold.
const FCS: usize = 4;
