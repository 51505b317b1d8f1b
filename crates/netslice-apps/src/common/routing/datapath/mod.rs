//! The data path of a router. Nothing here does I/O, takes a lock or allocates for a packet.
//!
//! A batch is checked in `admit` and looked up in `forward`. A packet to a resolved gateway leaves
//! from there, and any other goes through `slow_path`.

mod admit;
mod commands;
mod forward;
mod neighbour_queue;
mod slow_path;

pub use admit::{IpFields, count_hop};
pub use forward::Forwarder;
