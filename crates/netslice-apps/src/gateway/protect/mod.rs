//! The ESP stage, on the WAN side of a gateway. It also sends and receives for the control plane.

mod gso;
mod inbound_sa;
mod ip_ids;
mod order;
mod parallel;
mod receive;
mod send;
mod super_frame;
mod too_big;

pub use order::Tickets;
pub use parallel::SENDERS;

use super::messages::Event;
use super::shared::{GatewayState, GatewayView, TunnelView, lock};
use super::status::{TunnelRow, Tunnels};
use super::{Gateway, LAN, SOURCE_PORTS, WAN, ike};
use crate::common::esp;
use crate::common::reassembly::{self, Reassembly};
use crate::common::routing::Forwarder;
use ip_ids::IpIds;
use netslice::port::{Backend, Claim, Intake};
use netslice::{Batch, Context, Error, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use parallel::Parallel;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// How often the first replica polls for the control plane's messages.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A replica that expects an answer from the control plane polls this often, for one
/// `POLL_INTERVAL`.
const FAST_POLL_INTERVAL: Duration = Duration::from_micros(500);
/// The other replicas wake only this often.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the end of a run waits for the messages that tell IKE peers of it.
const STOP_TIMEOUT: Duration = Duration::from_millis(300);

/// Encrypts the marked frames from side 0 and routes them out of side 1. Decrypts what arrives on
/// side 1, and marks it with its tunnel.
pub struct Protect {
    view: TableReader<GatewayView>,
    gateway: Gateway,
    replica: Option<EspReplica>,
}

/// The state of a replica that has started.
struct EspReplica {
    shared: Arc<GatewayState>,
    forwarder: Forwarder,
    reassembly: Reassembly,
    /// Consecutive frames of one tunnel, which are encrypted together.
    run: Batch,
    /// The payload length and the next header of each frame in `run`.
    inner: Vec<(u16, u8)>,
    /// Encrypted frames that are ready for the router.
    sealed: Batch,
    /// The frames of `run` that the SA has refused.
    unsealed: Batch,
    /// Decrypted frames that are ready for the LAN side.
    opened: Batch,
    /// Scratch space, which is empty between calls.
    spare: Batch,
    parallel: Parallel,
    /// When the run was first asked to end.
    stopping_since: Option<Time>,
    wan: WanKind,
    /// Whether the LAN's port takes super-frames, so that GRO is worthwhile.
    coalesces: bool,
    /// The source of outer IP IDs.
    ids: IpIds,
    /// Whether the WAN port has a queue for each replica.
    has_queues: bool,
    /// Until when an answer from the control plane is expected.
    poll_fast_until: Time,
}

/// What the WAN's port takes.
#[derive(Clone, Copy, PartialEq)]
enum WanKind {
    /// Single packets, as AF_XDP does.
    Frames,
    /// Also UDP super-frames, as AF_PACKET does.
    SuperFrames,
    /// UDP super-frames, which the kernel routes and fragments.
    Socket,
}

impl WanKind {
    fn of(cx: &Context) -> Self {
        // In shared memory a packet costs too little for a copy into a super-frame to pay.
        match cx.port(WAN).map(|port| (port.backend, port.offloads)) {
            Some((Backend::Udp, _)) => WanKind::Socket,
            Some((Backend::Packet | Backend::Tap | Backend::Simulated, Offloads::SuperFrames)) => {
                WanKind::SuperFrames
            }
            _ => WanKind::Frames,
        }
    }
}

impl EspReplica {
    /// Queues an event that the control plane answers with a datagram, and polls quickly for that.
    /// Returns false if the tunnel has too many events waiting.
    #[cold]
    fn request_from_control(
        &mut self,
        tunnel: &TunnelView,
        event: Event,
        cx: &mut Context,
    ) -> bool {
        self.poll_fast(cx);
        self.shared.send_event(tunnel, event)
    }

    fn poll_fast(&mut self, cx: &mut Context) {
        self.poll_fast_until = cx.now() + POLL_INTERVAL;
        cx.wake_at(cx.now());
    }
}

impl Protect {
    /// Makes one replica.
    pub fn new(gateway: &Gateway) -> Self {
        Protect { view: gateway.shared.view.reader(), gateway: gateway.clone(), replica: None }
    }

    fn new_replica(&self, cx: &Context) -> Result<EspReplica> {
        if let Some(port) = cx.port(WAN).filter(|port| port.device.is_some() && !port.exclusive) {
            return Err(Error::new(
                &port.port,
                "the host would get the tunnels' packets too, and forged ones in the clear",
            )
            .fix("name the port udp:DEVICE or xdp:DEVICE, or on Linux 6.6 give netslice CAP_BPF"));
        }
        // The lock stays held during the setup, so that the other replicas wait for it.
        if let Some(prepare) = lock(&self.gateway.shared.on_start).take() {
            prepare(cx)?;
        }
        let forwarder = Forwarder::start(&self.gateway.routing, cx)?;
        Ok(EspReplica {
            shared: Arc::clone(&self.gateway.shared),
            forwarder,
            reassembly: Reassembly::new(),
            run: Batch::with_capacity(8192),
            inner: Vec::with_capacity(8192),
            sealed: Batch::with_capacity(8192),
            unsealed: Batch::with_capacity(8192),
            opened: Batch::with_capacity(8192),
            spare: Batch::with_capacity(8192),
            parallel: Parallel::new(),
            stopping_since: None,
            wan: WanKind::of(cx),
            coalesces: cx.port(LAN).is_some_and(|port| port.offloads == Offloads::SuperFrames),
            ids: IpIds::default(),
            has_queues: false,
            poll_fast_until: Time::default(),
        })
    }

    /// The tunnels' status, in the order in which they were added.
    fn tunnels(&mut self, cx: &Context) -> Tunnels {
        let mut views: Vec<_> = self.view.current().tunnels.iter().collect();
        views.sort_by_key(|(mark, _)| **mark);
        let row = |view: &TunnelView| TunnelRow {
            status: lock(&view.status).clone(),
            mtu: view.inner_mtu(cx.mtu(WAN)),
            cipher_library: view.cipher.library(),
            wan_offload: match WanKind::of(cx) {
                WanKind::Frames => "none",
                _ if view.sending.as_ref().is_some_and(|session| !session.in_udp) => "none",
                _ => "udp-gso",
            },
        };
        Tunnels { tunnels: views.into_iter().map(|(_, view)| row(view)).collect() }
    }
}

impl Stage for Protect {
    fn needs(&self) -> Needs {
        let port = self.gateway.shared.port;
        let clear_text = self.gateway.clear_text_claims.iter().cloned();
        let tunnels = [
            Claim::udp(port..=port.saturating_add(SOURCE_PORTS - 1)),
            Claim::protocol(esp::PROTOCOL),
        ];
        let ike = self.gateway.shared.has_ike_port().then(|| Claim::udp(ike::PORT..=ike::PORT));
        // The clear-text claims come first. Otherwise the host would get the later fragments of a
        // UDP datagram that they cover.
        let transit = Intake::transit().untagged().without_link_control().with_udp_gro(port);
        let intake = clear_text.chain(tunnels).chain(ike).fold(transit, Intake::claim);
        let needs = Forwarder::needs()
            .holds(512 + reassembly::MAX_FRAGMENTS)
            .holds_large(32 + reassembly::MAX_LARGE);
        let needs =
            needs.segments_super_frames().handoff().follows_remaps().inputs(2..=2).outputs(2..=2);
        needs.intake_on(WAN, intake).shared_command("tunnels", "show the state of each tunnel")
    }

    fn start(&mut self, cx: &mut Context) {
        match self.new_replica(cx) {
            Ok(replica) => self.replica = Some(replica),
            Err(error) => cx.fail(error),
        }
        self.remapped(cx);
        cx.wake_at(cx.now());
    }

    /// The next handshake makes an SA for each replica. Until then they share those that there are.
    fn remapped(&mut self, cx: &mut Context) {
        let Some(replica) = &mut self.replica else { return };
        replica.shared.slices.store(cx.replicas(), Relaxed);
        replica.shared.fragment_owners.follow(cx);
        replica.ids.share(cx.replica(), cx.replicas());
        replica.has_queues =
            cx.is_fused() && cx.port(WAN).is_none_or(|port| port.queues >= cx.replicas());
        replica.forget_lost_blocks(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let Some(replica) = &mut self.replica else { return };
        if cx.input() == LAN {
            return replica.send(batch, view, cx);
        }
        replica.forwarder.admit(batch, cx);
        replica.receive_in_order(batch, view, cx);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let Some(replica) = &mut self.replica else { return };
        if cx.input() == WAN {
            return replica.receive_handed(batch, view, cx);
        }
        replica.take_sealed(batch, cx);
        if !batch.is_empty() {
            replica.send(batch, view, cx);
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        let Some(replica) = &mut self.replica else { return };
        replica.forwarder.timer(cx);
        replica.reassembly.expire(cx.now(), cx);
        replica.parallel_timer(cx);
        // The view is read after each message is taken, so that it has the SAs that the message
        // needs.
        while let Some(message) =
            self.gateway.shared.outbox.try_lock().ok().and_then(|mut all| all.pop_front())
        {
            replica.send_own(&message, self.view.current(), cx);
        }
        // Reading the view makes an idle replica release old keys.
        self.view.current();
        let pause = if cx.now() < replica.poll_fast_until {
            FAST_POLL_INTERVAL
        } else if cx.replica() == 0 {
            POLL_INTERVAL
        } else {
            IDLE_POLL_INTERVAL
        };
        cx.wake_at(cx.now() + pause);
    }

    fn command(&mut self, _: &[&str], cx: &mut Context) -> Result<String> {
        let tunnels = self.tunnels(cx);
        cx.answer(&tunnels)
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        // All replicas would report the same status.
        if cx.replica() != 0 {
            return;
        }
        self.tunnels(cx).report(status);
        for report in lock(&self.gateway.shared.reports).values() {
            status.failures.extend(report.failures.iter().cloned());
            status.degradations.extend(report.degradations.iter().cloned());
            status.gauges.extend(report.gauges.iter().cloned());
        }
    }

    /// An IKE peer is told that its SAs end, so that it can take another tunnel at once.
    fn stopping(&mut self, cx: &mut Context) -> bool {
        let Some(replica) = &mut self.replica else { return true };
        let since = *replica.stopping_since.get_or_insert(cx.now());
        if !self.view.current().has_ike || cx.now().since(since) >= STOP_TIMEOUT {
            return true;
        }
        replica.poll_fast(cx);
        replica.shared.is_stopping.store(true, SeqCst);
        replica.shared.wake_control();
        replica.shared.has_stopped.load(SeqCst) && lock(&replica.shared.outbox).is_empty()
    }

    fn finish(&mut self, cx: &mut Context) {
        if let Some(replica) = &mut self.replica {
            replica.parallel.finish(cx);
            replica.reassembly.expire(cx.now() + Duration::from_secs(3600), cx);
            replica.forwarder.finish(cx);
        }
    }
}
