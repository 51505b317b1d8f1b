//! A site-to-site IPsec gateway. `docs/gateway.md` describes its site file.
//!
//! [`SiteService::into_graph`] gives the graph that `netslice gateway` runs, and [`register`] makes
//! the same stages available to graph files.
//!
//! ```text
//!  LAN ◄──► Selectors ◄──► Split ◄──► Accelerate ◄──► Protect ◄──► WAN
//!                            ▲                         ▲   │ handshakes, moved endpoints
//!                            ▼           SAs, messages │   ▼
//!                        TCP stack                    Control
//! ```
//!
//! | Part | Does |
//! |---|---|
//! | `Selectors` | Matches packets against the traffic selectors, and fits them to the MTU |
//! | `Split` | Diverts TCP to a proxy, for tunnels with `split_tcp` |
//! | `Accelerate` | Deduplicates, paces and adds FEC, for tunnels with `dedup`, `rate` or `fec` |
//! | `Protect` | Encrypts and decrypts ESP |
//! | `Control` | Runs handshakes, IKE, rekeying and keepalives, off the data path |
//!
//! Between the stages, a frame's [mark](netslice::Frame::mark) names its tunnel. Neither the stages
//! nor the control plane do I/O. `settings/` reads the site file, and `service/` does all other
//! I/O.

mod accelerate;
mod control;
mod features;
mod gro;
mod handshake;
mod ike;
mod ike_inbox;
mod ike_service;
mod inner;
mod messages;
mod noise;
mod outer;
mod path_mtu;
mod peer;
mod policy;
mod protect;
mod sa;
mod selectors;
mod service;
mod settings;
mod shared;
mod split;
mod status;
#[cfg(test)]
mod tests;
mod tunnel;

pub use service::{SiteService, register};
pub use status::Report;

// These are for the command line, the benchmarks and the tests.
#[doc(hidden)]
pub use {
    accelerate::Accelerate,
    control::{Control, SequenceState, TunnelId},
    features::{Features, Fec},
    ike::{Identity, Ike, Proposals},
    noise::{PrivateKey, PublicKey},
    protect::Protect,
    selectors::Selectors,
    service::{Removed, take_down},
    settings::{Site, key_file},
    status::TunnelStatus,
    tunnel::{Keying, Negotiated, Path, Tunnel},
};

use crate::common::routing::{Role, Routing};
use netslice::port::Claim;
use netslice::{Batch, Context, PortSpec, Result, Status};
use shared::{GatewayState, OptionalStages, lock};
use split::Split;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The UDP port for ESP in UDP (RFC 3948).
#[doc(hidden)]
pub const DEFAULT_PORT: u16 = 4500;
/// How many consecutive UDP source ports a gateway uses, starting with the listening port.
const SOURCE_PORTS: u16 = 16;

/// The number of each stage's input and output towards the LAN.
#[doc(hidden)]
pub const LAN: usize = 0;
/// The number of each stage's input and output towards the WAN.
#[doc(hidden)]
pub const WAN: usize = 1;

/// The handle from which a gateway's stages are made. Clones refer to the same gateway.
#[derive(Clone)]
#[doc(hidden)]
pub struct Gateway {
    shared: Arc<GatewayState>,
    routing: Routing,
    /// Clear-text packets to take from the WAN and drop although they are addressed to the host,
    /// which would believe that they came through a tunnel.
    clear_text_claims: Vec<Claim>,
    /// The port that leads to the TCP stack, if any tunnel splits TCP.
    stack_port: Option<PortSpec>,
}

impl Gateway {
    /// A gateway without tunnels, and its control plane. `port` is the UDP port to listen on.
    pub fn new(port: u16, routing: &Routing) -> (Self, Control) {
        let (shared, events) = GatewayState::new(port);
        let control = Control::new(Arc::clone(&shared), events);
        let gateway = Gateway {
            shared,
            routing: routing.clone().in_role(Role::Tunnel { wan: WAN }),
            clear_text_claims: Vec::new(),
            stack_port: None,
        };
        (gateway, control)
    }

    /// Publishes the TCP proxy's number of connections, for `ctl` and the metrics.
    fn set_connections(&self, count: usize) {
        self.shared.connections.store(count, Relaxed);
    }

    /// How many tunnels share the TCP proxy.
    fn split_tunnels(&self) -> usize {
        self.shared.split_tunnels.load(Relaxed)
    }

    /// Replaces what `ctl health` and the metrics show about `subject`, and logs each new reason.
    fn report_status(&self, subject: &'static str, status: Status) {
        let previous = lock(&self.shared.reports).insert(subject, status.clone());
        let previous = previous.unwrap_or_default();
        for reason in status.failures.difference(&previous.failures) {
            log::error!("{reason}");
        }
        for reason in status.degradations.difference(&previous.degradations) {
            log::warn!("{reason}");
        }
    }

    /// Has the first [`Protect`] replica that starts call `prepare`. The ports are open by then.
    fn on_start(&self, prepare: impl FnOnce(&Context) -> Result<()> + Send + 'static) {
        *lock(&self.shared.on_start) = Some(Box::new(prepare));
    }

    /// Records which optional stages the graph has. From then on, the control plane refuses tunnels
    /// that need a missing one.
    fn set_optional_stages(&self, accelerates: bool) {
        let splits = self.stack_port.is_some();
        *lock(&self.shared.stages) = Some(OptionalStages { accelerates, splits });
    }
}

/// Makes the frames of `batch` as they would be on a wire. `spare` must be empty, and is left so.
#[inline]
fn finish_offloads(batch: &mut Batch, spare: &mut Batch, cx: &mut Context) {
    if batch.iter().any(|frame| !frame.offload().is_none()) {
        batch.drain().for_each(|frame| cx.finish_offloads(frame, spare));
        batch.append(spare);
    }
}
