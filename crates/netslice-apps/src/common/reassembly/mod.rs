//! IP reassembly (RFC 791, RFC 8200 §4.5).
//!
//! [`Fragment`] parses a fragment and [`join`] builds the datagram. The policy belongs to the
//! caller: how long fragments wait, how many, and what an overlap means. [`Reassembly`] is the
//! policy for authenticated traffic. The intrusion detector has a stricter one of its own.

mod fragment;
mod owners;
mod queue;

pub use fragment::{FRAGMENT_HEADER, Fragment, HeldFragment, join, join_with_options};
pub use owners::FragmentOwners;
pub use queue::{MAX_FRAGMENTS, MAX_LARGE, Reassembly};
