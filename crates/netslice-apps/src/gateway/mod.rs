//! A site-to-site IPsec gateway, as a chain of stages and a [`Control`] beside them:
//!
//! ```text
//!  LAN ◄──► Selectors ◄──► Split ◄──► Accelerate ◄──► Protect ◄──► WAN
//!                            ▲                         ▲   │ handshakes, moved endpoints
//!                            ▼           SAs, messages │   ▼
//!                        TCP stack                    Control
//! ```
//!
//! The middle two are there only for tunnels with [`Features`].
//! Between the stages a frame's [mark](netslice::Frame::mark) names its tunnel. The control side
//! has no I/O either: whoever runs it brings the time, the addresses and the stored numbers.

mod accelerate;
mod coalesce;
mod control;
mod features;
mod handshake;
mod noise;
mod outer;
mod path_mtu;
mod peer;
mod policy;
mod protect;
mod selectors;
mod shared;
mod split;
mod status;
mod tunnel;

pub use accelerate::Accelerate;
pub use control::{Control, Numbers, TunnelId};
pub use features::{Features, Fec};
pub use noise::{PrivateKey, PublicKey};
pub use protect::Protect;
pub use selectors::Selectors;
pub use split::Split;
pub use status::TunnelStatus;
pub use tunnel::{Keying, Negotiated, Path, Tunnel};

use crate::common::routing::Routing;
use netslice::port::Claim;
use netslice::{Context, Graph, PortSpec, Result, Status};
use std::sync::Arc;

/// The UDP port of RFC 3948.
pub const DEFAULT_PORT: u16 = 4500;
/// The outer source ports are the listening one and those after it, this many in all.
#[doc(hidden)]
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
    stack: Option<PortSpec>,
}

impl Gateway {
    /// One without tunnels, and its control side. `port` is the UDP port that it listens on.
    pub fn new(port: u16, routing: &Routing) -> (Self, Control) {
        let (shared, events) = shared::Shared::new(port);
        (
            Gateway {
                shared: Arc::clone(&shared),
                routing: routing.clone(),
                guards: Vec::new(),
                stack: None,
            },
            Control::new(shared, events),
        )
    }

    /// Takes these from the WAN and drops them, although they are addressed to the host. They are for
    /// packets in the clear that the host would believe to have come through a tunnel.
    #[must_use]
    #[doc(hidden)]
    pub fn guarding(self, guards: Vec<Claim>) -> Self {
        Gateway { guards, ..self }
    }

    /// Gives it the port that leads to the stack of a [`Split`].
    #[must_use]
    #[doc(hidden)]
    pub fn splitting(self, stack: Option<PortSpec>) -> Self {
        Gateway { stack, ..self }
    }

    /// Says how many connections that stack's proxy has, for `ctl`.
    #[doc(hidden)]
    pub fn set_connections(&self, count: usize) {
        self.shared.connections.store(count, std::sync::atomic::Ordering::Relaxed);
    }

    /// How many tunnels share that proxy.
    #[doc(hidden)]
    pub fn split_tunnels(&self) -> usize {
        self.shared.split_tunnels.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Adds `status` to what `ctl health` and the metrics show, in place of the last one on `subject`.
    /// Each reason that is new is logged.
    #[doc(hidden)]
    pub fn report(&self, subject: &'static str, status: Status) {
        let before = shared::lock(&self.shared.reports).insert(subject, status.clone());
        let before = before.unwrap_or_default();
        status.failures.difference(&before.failures).for_each(|reason| log::error!("{reason}"));
        let degradations = status.degradations.difference(&before.degradations);
        degradations.for_each(|reason| log::warn!("{reason}"));
    }

    /// Has `prepare` called once when the ports are open, with the context of a [`Protect`].
    #[doc(hidden)]
    pub fn on_start(&self, prepare: impl FnOnce(&Context) -> Result<()> + Send + 'static) {
        *shared::lock(&self.shared.on_start) = Some(Box::new(prepare));
    }

    /// Says whether a chain of your own has an [`Accelerate`]. From then on, the control side refuses
    /// tunnels that need a stage which is not there.
    #[doc(hidden)]
    pub fn fix_stages(&self, accelerates: bool) {
        *shared::lock(&self.shared.stages) =
            Some(shared::Stages { accelerates, splits: self.stack.is_some() });
    }

    /// The chain between two ports, with the stages that `tunnels` need. From then on, the control side
    /// refuses tunnels that need others.
    pub fn graph(&self, lan: PortSpec, wan: PortSpec, tunnels: &[Tunnel]) -> Graph {
        let accelerates = tunnels.iter().any(|tunnel| tunnel.features.accelerates());
        self.fix_stages(accelerates);
        let [first, second, third, last] = [(); 4].map(|()| self.clone());
        let mut graph = Graph::new()
            .port("lan", lan)
            .port("wan", wan)
            .stage("selectors", move |_| Selectors::new(&first));
        let mut chain = String::from("lan <-> selectors");
        if let Some(stack) = self.stack.clone() {
            graph = graph.port("stack", stack).stage("split", move |_| Split::new(&second));
            graph = graph.link(&format!("{chain} <-> split.0")).link("split.2 <-> stack");
            chain = "split.1".into();
        }
        if accelerates {
            graph = graph.stage("accelerate", move |_| Accelerate::new(&third));
            chain += " <-> accelerate";
        }
        graph.stage("esp", move |_| Protect::new(&last)).link(&format!("{chain} <-> esp <-> wan"))
    }
}
