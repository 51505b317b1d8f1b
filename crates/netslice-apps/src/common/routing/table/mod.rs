//! The routing table. Nothing here does I/O.
//!
//! [`Routes`] is the writer. It keeps every route in a RIB, and installs the best route of each
//! prefix in the [`Fib`], which the data path reads without a lock. A FIB lookup gives the *number*
//! of a [`Target`], and a [`Snapshot`] maps that number to next hops and MAC addresses.

mod fib;
mod file;
mod kernel;
mod prefixes;
mod rib;
mod routes;
mod target;
mod touched;
mod trie;

pub use fib::Fib;
pub use prefixes::{PrefixReader, PrefixTable};
pub use rib::Origin;
pub use routes::Routes;
pub use target::{Adjacency, Interface, NeighbourKey, Snapshot, Target, Way, is_link_local};
