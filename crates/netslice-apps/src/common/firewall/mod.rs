//! The host's nftables rules, compiled for the data path, and a connection tracker that gives the
//! states that Linux's would. Nothing here does I/O.
//!
//! | Module | Does |
//! |---|---|
//! | `packet` | reads the fields that most rules test, once for each packet |
//! | `compile`, `condition`, `sets` | turn a rule set into a [`Program`] for each IP version |
//! | `index`, `intervals` | find the few rules of a chain that a packet could match |
//! | `program` | evaluates those |
//! | `counters`, `limit`, `log`, `reject` | carry out the statements of these names |
//! | `audit` | finds out whether they treat all packets of a flow alike |
//! | `listing` | numbers the rules, and lists them for `ctl rules` |
//! | `defragment`, `tracker` | reassemble datagrams, and follow connections |

mod audit;
mod compile;
mod condition;
mod counters;
mod defragment;
mod index;
mod intervals;
mod limit;
mod listing;
mod log;
mod packet;
mod program;
mod reject;
mod sets;
pub mod tracker;

pub use audit::{Audit, CountedRules};
pub use compile::{Compiler, Firewall};
pub use condition::{DeviceInfo, Unreadable};
pub use counters::{Counters, ReplicaCounters};
pub use defragment::{Defragmenter, Notes};
pub use log::LogSender;
pub use packet::{NO_DEVICE, Packet, Slot, tcp_options};
pub use program::{Environment, Outcome, Phase, Program, Routes};
pub use reject::answer;
