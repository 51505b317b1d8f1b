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
//! | Test a stage or a graph without privilege, in virtual time | [`Harness`] |
//! | Join several stages, and spread them over cores | [`Graph`] |
//! | Keep state for each flow | [`FlowTable`] |
//! | Answer packets, or end a tunnel | [`Frame::reply`], [`Context::push_udp`] and [`Neighbour`] |
//! | Let the kernel forward or drop a flow | [`flow_offload`] |
//! | Add flags or results of your own | [`cli`] |
//! | Run stages inside another program | [`start`] |
//! | Write your own loop | [`Ports`] and [`Slice`] |
//! | Read, edit and build packets | [`wire`] |

// The layers, lowest first. Each imports only those above it in this list, which
// `tests/layers.rs` checks. The blank lines keep rustfmt from sorting them.
mod base;

mod sys;

pub mod files;

mod options;

mod frame;

pub mod flow_offload;

pub mod kernel;

pub mod port;

mod stage;

pub mod slice;

pub mod graph;

mod engine;

#[doc(hidden)]
pub mod control;

pub mod cli;

#[doc(hidden)]
pub mod inspect;

pub use base::account::{Account, Offloaded, PortCounts};
pub use base::error::{Error, ErrorKind, Result};
pub use base::table::{Table, TableReader};
pub use base::text::printable;
pub use base::time::Time;
pub use base::units;
pub use cli::main;
pub use engine::{AutoSummary, PortSummary, ReplicaSummary, StageSummary, Summary, ThreadSummary};
pub use engine::{Finished, Remapped, Running, Stopper, start};
pub use engine::{Harness, TestPort};
pub use frame::{Batch, Bucket, EditError, Frame, NoRoom, Offloads};
pub use graph::Graph;
pub use netslice_wire as wire;
pub use options::Options;
pub use port::{Filter, PortSpec};
pub use slice::{Ports, Slice};
pub use stage::{Buckets, Context, FlowLimit, FlowTable, Needs, Neighbour, Replication, Stage};
pub use stage::{Gauge, Health, Status};
pub use sys::cache;
#[doc(hidden)]
pub use sys::{guest, ipsec_mb};
