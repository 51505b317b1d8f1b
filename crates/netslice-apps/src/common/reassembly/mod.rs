//! IP reassembly (RFC 791, RFC 8200 §4.5).
//!
//! [`Fragment`] parses a fragment and [`join`] builds the datagram. The policy belongs to the
//! caller: how long fragments wait, how many, and what an overlap means. [`Reassembly`] is the
//! policy for authenticated traffic, and [`StrictQueue`] that for any other. The intrusion detector
//! has one of its own.

mod fragment;
mod owners;
mod queue;
mod reassembler;
mod strict;

pub use fragment::{FRAGMENT_HEADER, Fragment, HeldFragment, join, join_with_options};
pub use owners::FragmentOwners;
pub use queue::{MAX_FRAGMENTS, MAX_LARGE, Reassembly};
pub use reassembler::Reassembler;
pub use strict::StrictQueue;
