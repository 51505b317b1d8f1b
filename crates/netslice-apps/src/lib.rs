//! The tools and appliances of netslice, built on its public API alone.
//!
//! Each has a folder with its settings, its stages and, if it needs files or threads, its service.
//! Stage logic has no I/O and no clock, so it runs in a [`Harness`](netslice::Harness). An appliance
//! imports what it shares with others from `common/`, and never from a sibling.
//!
//! [`TOOLS`] lists those that are a subcommand and a graph type by one declaration, and [`registry`]
//! has every type that a graph's file can name. [`Reassembler`], [`conntrack`] and [`streams`] are pieces
//! for stages of your own.
//!
//! ```
//! use netslice::{Harness, wire::Builder};
//! use netslice_apps::switch::{Settings, Switch};
//!
//! let mut harness = Harness::new(Switch::new(Settings::default())?, 3);
//! let frame = Builder::udp("198.18.0.1:1".parse()?, "198.18.0.2:2".parse()?).build();
//! harness.push(0, &frame);
//! // The destination is unknown, so the frame is flooded.
//! assert_eq!([0, 1, 2].map(|port| harness.take(port).len()), [0, 1, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod basic;
pub mod bridge;
pub mod capture;
mod common;
pub mod firewall;
pub mod flow_export;
pub mod gateway;
pub mod generator;
pub mod ids;
pub mod nat;
pub mod relay;
pub mod replay;
mod reports;
pub mod router;
pub mod sink;
pub mod switch;
#[doc(hidden)]
pub mod verdict;
pub mod vxlan;
pub mod wan;

#[doc(hidden)]
pub use common::esp;
pub use common::reassembly::Reassembler;
pub use common::{conntrack, rewrite, streams, tool};
pub use reports::Reports;

// The unit tests share a fixture with the integration tests, which know the crate by this name.
#[cfg(test)]
extern crate self as netslice_apps;

use netslice::graph::Registry;
use tool::ToolEntry;

/// Each of these is a subcommand of `netslice`, and a type for graph files. See [`tool::Tool`].
pub static TOOLS: &[ToolEntry] = &[
    ToolEntry::of::<bridge::Bridge>(),
    ToolEntry::of::<switch::Switch>(),
    ToolEntry::of::<router::Router>(),
    ToolEntry::of::<nat::Nat>(),
    ToolEntry::of::<firewall::Firewall>(),
    ToolEntry::of::<relay::Relay>(),
    ToolEntry::of::<vxlan::Vxlan>(),
    ToolEntry::of::<flow_export::FlowExport>(),
    ToolEntry::of::<wan::Wan>(),
];

/// All the built-in types for graph files. Add your own with [`Registry::stage`].
pub fn registry() -> Registry {
    let mut registry = Registry::new();
    for tool in TOOLS {
        registry = tool.register(registry);
    }
    // These have no subcommand, or one with more to it than their settings.
    registry = basic::register(registry);
    registry = generator::register(registry);
    registry = sink::register(registry);
    registry = gateway::register(registry);
    ids::register(registry)
}
