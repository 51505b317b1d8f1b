//! Letting the kernel forward or drop the flows whose fate is settled.
//!
//! A stage asks for this with [`Needs::flow_offload`](crate::Needs::flow_offload), and then gives a
//! [`Flow`] an [`Action`] with [`Context::offload`](crate::Context::offload). It gets a [`Report`] in
//! [`Stage::offloaded`](crate::Stage::offloaded) for each second with traffic, and one at the end.
//!
//! ```
//! use netslice::flow_offload::{Action, Flow};
//! use netslice::{Batch, Context, Harness, Needs, Stage, wire::Builder};
//!
//! struct DropAll;
//!
//! impl Stage for DropAll {
//!     fn needs(&self) -> Needs {
//!         Needs::new().flow_offload()
//!     }
//!
//!     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
//!         for flow in batch.iter().filter_map(Flow::of) {
//!             cx.offload(flow, Action::Drop("unwanted"));
//!         }
//!         cx.discard_all(batch, "unwanted");
//!     }
//! }
//!
//! let packet = Builder::udp("198.18.0.1:1".parse()?, "198.19.0.1:2".parse()?).build();
//! let mut harness = Harness::new(DropAll, 1);
//! (0..10).for_each(|_| harness.push(0, &packet));
//! assert_eq!(harness.dropped("unwanted"), 10);
//! assert_eq!(harness.account().offloaded.dropped, 9);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/offload.md` says which packets still come to the stage, and how a flow stays in order.

mod action;
mod census;
mod flow;
pub(crate) mod layout;
mod model;
mod ring_progress;
mod sweep;
mod table;
mod tally;
mod windows;

pub use action::{Action, Forward};
pub use flow::Flow;
pub(crate) use model::Modelled;
pub(crate) use ring_progress::RingProgress;
pub(crate) use sweep::OwnFlows;
pub use sweep::{End, IDLE_TIMEOUT, Report};
pub use table::{MAX_FLOWS, OffloadedFlows};
pub(crate) use table::{PortSupport, Programs, Table};
#[doc(hidden)]
pub use windows::{SharedWindows, Window};
