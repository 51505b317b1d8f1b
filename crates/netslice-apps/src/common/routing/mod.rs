//! IP forwarding for every appliance that routes.
//!
//! | Module | Runs | Does |
//! |---|---|---|
//! | `datapath` | in each replica, for each packet | checks, looks up and forwards, without I/O or locks |
//! | `table` | read by the data path, written by the control side | the RIB and the FIB, without I/O |
//! | `policy` | likewise | the host's firewall and policy rules, compiled |
//! | `control` | at the start, and then in threads of its own | all I/O: netlink, route files, the host's policy |

mod control;
mod datapath;
mod policy;
mod settings;
mod table;

pub use control::Routing;
pub use datapath::Forwarder;
pub(crate) use datapath::{Crossing, IpFields, Note, count_hop};
pub(crate) use policy::Role;
pub use settings::{Routed, RouterSettings, RoutingSettings, TableSettings};
pub use table::{Fib, Interface, PrefixReader, PrefixTable, Routes, Target, Way};
