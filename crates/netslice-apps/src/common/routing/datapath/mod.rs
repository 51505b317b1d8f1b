//! The data path of a router. Nothing here does I/O, takes a lock or allocates for a packet.
//!
//! A batch is checked in `admit` and looked up in `forward`. A packet to a resolved gateway leaves
//! from there, and any other goes through `slow_path`.
//!
//! Where the host has a firewall or policy rules, `enforce` takes the place of that lookup. It has
//! `settled` or `traversal` take each packet through them, and carries out the verdict.

mod admit;
mod commands;
mod enforce;
mod forward;
mod neighbour_queue;
mod offload;
mod route_queries;
mod settled;
mod slow_path;
mod traversal;

pub use admit::{IpFields, count_hop};
pub use enforce::{Crossing, Enforcer};
pub use forward::Forwarder;
pub use offload::Note;
