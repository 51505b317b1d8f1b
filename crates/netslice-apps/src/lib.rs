//! The stages of netslice's tools and appliances. They use the public API alone, and their
//! logic has no I/O and no clock.
//!
//! ```
//! use netslice::{Harness, wire::Builder};
//! use netslice_apps::switch::{Settings, Switch};
//!
//! let mut harness = Harness::new(Switch::new(Settings::default())?, 3);
//! let frame = Builder::udp("198.18.0.1:1".parse()?, "198.18.0.2:2".parse()?).build();
//! harness.push(0, &frame);
//! // Nobody has heard of its destination, so it is flooded.
//! assert_eq!([0, 1, 2].map(|port| harness.take(port).len()), [0, 1, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod basic;
pub mod bridge;
pub mod capture;
mod common;
pub mod gateway;
pub mod generator;
pub mod ids;
pub mod nat;
mod registry;
pub mod relay;
pub mod replay;
pub mod router;
pub mod sink;
pub mod switch;
#[doc(hidden)]
pub mod verdict;
pub mod wan;

#[doc(hidden)]
pub use common::esp;
#[doc(hidden)]
pub use common::services;
pub use common::{conntrack, rewrite};
pub use registry::registry;
