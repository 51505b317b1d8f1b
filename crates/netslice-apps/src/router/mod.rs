//! An IPv4 and IPv6 router that the kernel's tools configure.
//!
//! [`Router`] is the whole stage. A stage of your own that has packets to route can send them to a
//! further input of a router, or contain a [`Forwarder`].

mod settings;

pub use crate::common::routing::{Fib, Forwarder, PrefixReader, PrefixTable, Routes, Routing};
pub use crate::common::routing::{Interface, RoutingSettings, Target, Way};

use crate::common::tool::Tool;
use netslice::{Batch, Context, Needs, PortSpec, Result, Stage, Status};

/// Forwards IP between its ports. A packet on an input that has no output of the same number is
/// sent as the router's own: its TTL stays, and its Ethernet addresses may be anything.
pub struct Router {
    routing: Routing,
    forwarder: Option<Forwarder>,
}

impl Router {
    /// One replica. All replicas of a stage must be made from the same `routing`.
    pub fn new(routing: &Routing) -> Self {
        Router { routing: routing.clone(), forwarder: None }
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
        let needs = Forwarder::needs().intake(self.routing.intake());
        Forwarder::with_commands(needs).outputs(1..=usize::MAX)
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.routing.check_outputs(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        match Forwarder::start(&self.routing, cx) {
            Ok(forwarder) => self.forwarder = Some(forwarder),
            Err(error) => cx.fail(error),
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        if cx.input() < cx.outputs() {
            forwarder.admit(batch, cx);
            forwarder.forward(batch, cx);
        } else {
            forwarder.send(batch, cx);
        }
        forwarder.send_errors(cx);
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

impl Tool for Router {
    const NAME: &str = "router";
    const ABOUT: &str = "Route IPv4 and IPv6 by the kernel's table, or by a file";
    type Ports = settings::RouterPorts;
    type Settings = RoutingSettings;

    fn from_settings(settings: RoutingSettings) -> Result<Self> {
        Ok(Router::new(&settings.routing()))
    }

    fn join_graph(&mut self, section: &mut netslice::graph::Settings) -> Result<()> {
        crate::common::tool::require_routable_outputs(section)
    }
}
