//! A site-to-site IPsec gateway, as a chain of two stages and a [`Control`] beside them:
//!
//! ```text
//!  LAN ◄──► Selectors ◄──► Protect ◄──► WAN
//!                           ▲   │ handshakes, moved endpoints
//!             SAs, messages │   ▼
//!                          Control
//! ```
//!
//! Between the stages a frame's [mark](netslice::Frame::mark) names its tunnel. The control side
//! has no I/O either: whoever runs it brings the time, the addresses and the stored numbers.

mod coalesce;
mod control;
mod handshake;
mod noise;
mod outer;
mod path_mtu;
mod peer;
mod policy;
mod protect;
mod reassembly;
mod selectors;
mod shared;
mod tunnel;

pub use control::{Control, Numbers, TunnelId};
pub use noise::{PrivateKey, PublicKey};
pub use protect::Protect;
pub use selectors::Selectors;
pub use tunnel::{Keying, Negotiated, Path, Tunnel};

use crate::router::Routing;
use netslice::port::Claim;
use netslice::{Context, Graph, PortSpec, Result};
use std::sync::Arc;

/// The UDP port of RFC 3948.
pub const DEFAULT_PORT: u16 = 4500;
/// The outer source ports are the listening one and those after it, this many in all.
pub const SOURCE_PORTS: u16 = 16;

/// The input and output of each stage that faces the LAN.
pub const LAN: usize = 0;
/// Those that face the WAN.
pub const WAN: usize = 1;

/// What the stages of one gateway share. Clones are the same gateway.
#[derive(Clone)]
pub struct Gateway {
    shared: Arc<shared::Shared>,
    routing: Routing,
    guards: Vec<Claim>,
}

impl Gateway {
    /// One without tunnels, and its control side. `port` is the UDP port that it listens on.
    pub fn new(port: u16, routing: &Routing) -> (Self, Control) {
        let (shared, events) = shared::Shared::new(port);
        (
            Gateway { shared: Arc::clone(&shared), routing: routing.clone(), guards: Vec::new() },
            Control::new(shared, events),
        )
    }

    /// Takes these from the WAN and drops them, although they are addressed to the host. They are for
    /// packets in the clear that the host would believe to have come through a tunnel.
    #[must_use]
    pub fn guarding(self, guards: Vec<Claim>) -> Self {
        Gateway { guards, ..self }
    }

    /// Has `prepare` called once when the ports are open, with the context of a [`Protect`].
    pub fn on_start(&self, prepare: impl FnOnce(&Context) -> Result<()> + Send + 'static) {
        *shared::lock(&self.shared.on_start) = Some(Box::new(prepare));
    }

    /// The whole chain between two ports.
    pub fn graph(&self, lan: PortSpec, wan: PortSpec) -> Graph {
        let (first, second) = (self.clone(), self.clone());
        Graph::new()
            .port("lan", lan)
            .port("wan", wan)
            .stage("selectors", move |_| Selectors::new(&first))
            .stage("esp", move |_| Protect::new(&second))
            .link("lan <-> selectors <-> esp <-> wan")
    }
}
