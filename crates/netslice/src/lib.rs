//! Packet processing in user space on stock Linux, on every queue and core.
//!
//! Write a [`Stage`], and [`main`] makes it a program with the standard flags, signals and summary:
//!
//! ```no_run
//! use netslice::{Batch, Context, Stage, wire::protocol::UDP};
//!
//! struct DropUdp;
//!
//! impl Stage for DropUdp {
//!     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
//!         for frame in batch.drain() {
//!             match frame.packet() {
//!                 Ok(packet) if packet.protocol() == UDP => cx.discard(frame, "udp"),
//!                 _ => cx.send(cx.opposite(), frame),
//!             }
//!         }
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     netslice::main(|_slice| DropUdp)
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Test a stage without privilege, in virtual time | [`Harness`] |
//! | Join several stages, and spread them over cores | [`Graph`] |
//! | Keep state for each flow | [`FlowTable`] |
//! | Add flags or results of your own | [`cli`] |
//! | Run stages inside another program | [`start`] |
//! | Write your own loop | [`Ports`] and [`Slice`] |
//! | Read, edit and build packets | [`wire`] |

mod account;
mod bell;
pub mod cache;
pub mod cli;
#[doc(hidden)]
pub mod control;
mod engine;
mod error;
pub mod files;
mod folder;
mod frame;
pub mod graph;
#[doc(hidden)]
pub mod inspect;
pub mod kernel;
mod options;
pub mod port;
pub mod slice;
mod stage;
mod sys;
mod text;
mod time;
pub mod units;
mod watch;

pub use account::{Account, PortCounts};
pub use cli::main;
pub use engine::{Finished, Remapped, Running, Stopper, start};
pub use engine::{PortSummary, ReplicaSummary, StageSummary, Summary, ThreadSummary};
pub use error::{Error, Result};
pub use frame::{Batch, Frame, NoRoom};
pub use graph::Graph;
pub use netslice_wire as wire;
pub use options::Options;
pub use port::{Filter, PortSpec};
pub use slice::{Ports, Slice};
pub use stage::{Bucket, Buckets, FlowTable, Gauge, Health, Status};
pub use stage::{Context, Harness, Needs, Offloads, Replication, Stage, Table, TableReader};
#[doc(hidden)]
pub use sys::guest;
pub use text::printable;
pub use time::Time;
