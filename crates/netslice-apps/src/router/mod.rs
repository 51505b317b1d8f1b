//! An IPv4 and IPv6 router that the kernel's tools configure.
//!
//! [`Router`] is the whole stage. One of your own that has packets to route can send them to an
//! input of it beyond its ports, or have a [`Forwarder`].

pub use crate::common::routing::{Fib, Forwarder, PrefixReader, PrefixTable, Routes, Routing};
pub use crate::common::routing::{Interface, Target, Way};

use netslice::{Batch, Context, Needs, PortSpec, Result, Stage, Status};

/// Forwards IP between its ports. What comes on an input that has no output of the same number is
/// sent as the router's own, so its Ethernet addresses may be anything.
pub struct Router {
    routing: Routing,
    forwarder: Option<Forwarder>,
}

impl Router {
    /// One replica.
    pub fn new(routing: &Routing) -> Self {
        Router { routing: routing.clone(), forwarder: None }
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
        self.forwarder = Forwarder::start(&self.routing, cx).map_err(|error| cx.fail(error)).ok();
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
        self.forwarder.as_mut().map_or(Ok(String::new()), |forwarder| forwarder.command(words, cx))
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.status(status));
    }

    fn finish(&mut self, cx: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}
