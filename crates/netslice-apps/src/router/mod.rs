//! An IPv4 and IPv6 router that the kernel's tools configure.
//!
//! [`Router`] is the whole stage. A stage of your own that has packets to route can send them to a
//! further input of a router, or contain a [`Forwarder`].

mod settings;

pub use crate::common::offload::OffloadMode;
pub use crate::common::routing::{Fib, Forwarder, PrefixReader, PrefixTable, Routes, Routing};
pub use crate::common::routing::{Interface, RouterSettings, RoutingSettings, Target, Way};

use crate::common::offload::{self, Offloader, Offloading};
use crate::common::tool::Tool;
use netslice::flow_offload::{Flow, Forward, Report};
use netslice::{Batch, Context, Needs, PortSpec, Result, Stage, Status};

/// Forwards IP between its ports. A packet on an input that has no output of the same number is
/// sent as the router's own: its TTL stays, and its Ethernet addresses may be anything.
pub struct Router {
    routing: Routing,
    forwarder: Option<Forwarder>,
    offloader: Offloader,
}

impl Router {
    /// One replica. All replicas of a stage must be made from the same `routing`.
    pub fn new(routing: &Routing) -> Self {
        Router { routing: routing.clone(), forwarder: None, offloader: routing.offloader.clone() }
    }
}

/// A further replica, which has not started.
impl Clone for Router {
    fn clone(&self) -> Self {
        Router::new(&self.routing)
    }
}

impl Stage for Router {
    fn needs(&self) -> Needs {
        let needs = self.offloader.mode().add_to(Forwarder::needs()).intake(self.routing.intake());
        Forwarder::with_commands(needs).outputs(1..=usize::MAX)
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.routing.check_outputs(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        match Forwarder::start(&self.routing, cx) {
            Ok(forwarder) => self.forwarder = Some(forwarder),
            Err(error) => return cx.fail(error),
        }
        self.offloader.start(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        offload::process(self, batch, cx);
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.follow_report(report, cx);
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.timer(cx);
            forwarder.send_errors(cx);
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        let Some(forwarder) = &mut self.forwarder else { return Ok(String::new()) };
        forwarder.command(words, cx)
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.status(status);
        }
    }

    fn stopping(&mut self, _: &mut Context) -> bool {
        self.forwarder.as_mut().is_none_or(Forwarder::stopping)
    }

    fn finish(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.finish(cx);
        }
    }
}

impl Offloading for Router {
    fn offloader(&mut self) -> &mut Offloader {
        &mut self.offloader
    }

    #[inline]
    fn pass(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        if cx.input() < cx.outputs() {
            forwarder.admit(batch, cx);
            forwarder.forward(batch, cx);
        } else {
            forwarder.send(batch, cx);
        }
        forwarder.send_errors(cx);
    }

    fn forwarder(&mut self) -> Option<&mut Forwarder> {
        self.forwarder.as_mut()
    }

    fn offer(&mut self, flow: Flow, forward: Forward, cx: &mut Context) -> bool {
        // The router's own packets have been neither checked nor filtered.
        cx.input() < cx.outputs()
            && self.forwarder.as_mut().is_some_and(|it| it.offload(flow, forward, cx))
    }

    fn follows_tcp(&mut self) -> bool {
        self.forwarder.as_mut().is_some_and(Forwarder::tracks_connections)
    }
}

impl Tool for Router {
    const NAME: &str = "router";
    const ABOUT: &str = "Route IPv4 and IPv6 by the kernel's table, or by a file";
    type Ports = settings::RouterPorts;
    type Settings = RouterSettings;

    fn from_settings(settings: RouterSettings) -> Result<Self> {
        Ok(Router::new(&settings.routing()))
    }

    fn join_graph(&mut self, section: &mut netslice::graph::Settings) -> Result<()> {
        crate::common::tool::require_routable_outputs(section)
    }
}
