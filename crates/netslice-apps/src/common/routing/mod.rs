//! IP forwarding for every appliance that routes: the FIB, neighbours, and the host's policy.

mod admit;
mod commands;
mod file;
mod follow;
mod forward;
mod gate;
mod mirror;
mod prefixes;
mod ranked;
mod routes;
mod source;
mod target;
mod trie;
mod waiting;

pub(crate) use admit::count_hop;
pub(crate) use file::find_port;
pub use forward::Forwarder;
pub use prefixes::{PrefixReader, PrefixTable};
pub use routes::{Fib, Routes};
pub use source::Routing;
pub use target::{Interface, Target, Way};
