//! The WAN's side of a gateway: ESP, and the messages of the control side.

mod receive;
mod send;
mod too_big;

use super::shared::{Event, Shared, TunnelView, View, lock};
use super::status::{TunnelRow, Tunnels};
use super::{Gateway, LAN, SOURCE_PORTS, WAN};
use crate::common::esp;
use crate::common::reassembly::{self, Reassembly};
use crate::common::routing::Forwarder;
use netslice::port::{Claim, Intake};
use netslice::{Batch, Context, Error, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often the first replica looks for messages to send. One that has passed a handshake on looks
/// much more often for that long.
const LOOK: Duration = Duration::from_millis(50);
const EAGER_LOOK: Duration = Duration::from_micros(500);

/// Seals the marked frames from side 0 and routes them out of side 1, and opens what comes back.
pub struct Protect {
    view: TableReader<View>,
    gateway: Gateway,
    work: Option<Work>,
}

/// What a replica has once it has started.
struct Work {
    shared: Arc<Shared>,
    forwarder: Forwarder,
    reassembly: Reassembly,
    /// The frames of one tunnel, with each one's length and protocol.
    run: Batch,
    inner: Vec<(u16, u8)>,
    sealed: Batch,
    /// Those of `run` that its SA cannot take.
    unsealed: Batch,
    /// The next IP ID and the step to the one after, so that no two replicas use the same.
    ids: (u32, u32),
    /// Whether the WAN port has a queue for each replica.
    has_queues: bool,
    eager_until: Time,
}

impl Work {
    /// Queues an event that the control side answers with a datagram, and watches for that.
    #[cold]
    fn ask_control(&mut self, tunnel: &TunnelView, event: Event, cx: &mut Context) -> bool {
        self.eager_until = cx.now() + LOOK;
        cx.wake_at(cx.now());
        self.shared.tell_control(tunnel, event)
    }
}

impl Protect {
    /// One replica.
    pub fn new(gateway: &Gateway) -> Self {
        Protect { view: gateway.shared.view.reader(), gateway: gateway.clone(), work: None }
    }

    fn begin(&self, cx: &Context) -> Result<Work> {
        if let Some(port) = cx.port(WAN).filter(|port| port.device.is_some() && !port.exclusive) {
            return Err(Error::new(
                &port.port,
                "the host would get the tunnels' packets too, and forged ones in the clear",
            )
            .fix("name the port xdp:DEVICE, or on Linux 6.6 or later give netslice CAP_BPF"));
        }
        lock(&self.gateway.shared.on_start).take().map_or(Ok(()), |prepare| prepare(cx))?;
        let forwarder = Forwarder::start(&self.gateway.routing, cx)?;
        self.gateway.shared.slices.store(cx.replicas(), Relaxed);
        Ok(Work {
            shared: Arc::clone(&self.gateway.shared),
            forwarder,
            reassembly: Reassembly::new(),
            run: Batch::with_capacity(8192),
            inner: Vec::with_capacity(8192),
            sealed: Batch::with_capacity(8192),
            unsealed: Batch::with_capacity(8192),
            ids: (cx.replica() as u32, cx.replicas().next_power_of_two() as u32),
            has_queues: cx.port(WAN).is_none_or(|port| port.queues >= cx.replicas()),
            eager_until: Time::default(),
        })
    }

    /// In the order in which they were added.
    fn tunnels(&mut self, cx: &Context) -> Tunnels {
        let mut views: Vec<_> = self.view.current().tunnels.iter().collect();
        views.sort_by_key(|(mark, _)| **mark);
        let row = |view: &TunnelView| TunnelRow {
            status: lock(&view.status).clone(),
            mtu: view.inner_mtu(cx.mtu(WAN)),
        };
        Tunnels { tunnels: views.into_iter().map(|(_, view)| row(view)).collect() }
    }

    fn take(&mut self, batch: &mut Batch, handed: bool, cx: &mut Context) {
        let (Some(work), view) = (&mut self.work, self.view.current()) else { return };
        if cx.input() == LAN {
            return work.send(batch, view, cx);
        } else if !handed {
            work.forwarder.admit(batch, cx);
        }
        work.receive(batch, handed, view, cx);
    }
}

impl Stage for Protect {
    fn needs(&self) -> Needs {
        let port = self.gateway.shared.port;
        let guards = self.gateway.clear_text_claims.iter().cloned();
        let tunnels = [
            Claim::udp(port..=port.saturating_add(SOURCE_PORTS - 1)),
            Claim::protocol(esp::PROTOCOL),
        ];
        // The guards first, or the host would get the later fragments of UDP that they are for.
        let intake = guards.chain(tunnels).fold(Intake::transit().without_chatter(), Intake::claim);
        let needs = Forwarder::needs()
            .holds(512 + reassembly::MAX_FRAGMENTS)
            .holds_large(8 + reassembly::MAX_LARGE);
        let needs = needs.offloads(Offloads::None).hands_off().inputs(2..=2).outputs(2..=2);
        needs.intake_on(WAN, intake).shared_command("tunnels", "show the state of each tunnel")
    }

    fn start(&mut self, cx: &mut Context) {
        self.work = self.begin(cx).map_err(|error| cx.fail(error)).ok();
        cx.wake_at(cx.now());
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.take(batch, false, cx);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.take(batch, true, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let Some(work) = &mut self.work else { return };
        work.forwarder.timer(cx);
        work.reassembly.expire(cx.now(), cx);
        // Each is older than the view, so it finds the SAs that it is for.
        while let Some(message) =
            self.gateway.shared.outbox.try_lock().ok().and_then(|mut all| all.pop_front())
        {
            work.send_own(&message, self.view.current(), cx);
        }
        // Also so that an idle replica lets go of old keys.
        self.view.current();
        let pause = if cx.replica() == 0 { LOOK } else { 20 * LOOK };
        cx.wake_at(cx.now() + if cx.now() < work.eager_until { EAGER_LOOK } else { pause });
    }

    fn command(&mut self, _: &[&str], cx: &mut Context) -> Result<String> {
        let tunnels = self.tunnels(cx);
        cx.answer(&tunnels)
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        // Every replica would say the same.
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

    fn finish(&mut self, cx: &mut Context) {
        if let Some(work) = &mut self.work {
            work.reassembly.expire(cx.now() + Duration::from_secs(3600), cx);
            work.forwarder.finish(cx);
        }
    }
}
