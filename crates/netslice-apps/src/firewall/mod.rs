//! The host's nftables rules as a bump in the wire, for graphs that do not route.

mod classifier;

#[doc(hidden)]
pub use classifier::Classifier;

use crate::common::routing::{Crossing, Forwarder, Role, Routing};
use crate::common::tool::{Tool, TwoPorts};
use netslice::port::Intake;
use netslice::wire::header::{Ethernet, Ipv6};
use netslice::wire::{ether_type, protocol};
use netslice::{Batch, Context, Needs, PortSpec, Result, Stage, Status};

/// A firewall has no settings of its own, since `nft` configures it.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Settings {}

/// Passes between its two sides what the host's rules would let the kernel forward between the devices
/// of those sides, and what hosts need to find their neighbours. It changes neither MAC addresses nor TTLs.
pub struct Firewall {
    routing: Routing,
    forwarder: Option<Forwarder>,
}

impl Firewall {
    /// One replica. Clone it for the others, which then share its connections.
    pub fn new() -> Self {
        Firewall { routing: Routing::new().in_role(Role::Wire), forwarder: None }
    }
}

impl Default for Firewall {
    fn default() -> Self {
        Self::new()
    }
}

/// A further replica, which has not started.
impl Clone for Firewall {
    fn clone(&self) -> Self {
        Firewall { routing: self.routing.clone(), forwarder: None }
    }
}

/// Whether a frame is ARP, or neighbour discovery from this link (RFC 4861).
fn finds_neighbours(frame: &[u8]) -> bool {
    let is_discovery = || {
        let ip = Ipv6::view(&frame[Ethernet::LEN..])?;
        let kind = frame.get(Ethernet::LEN + Ipv6::LEN)?;
        Some(
            ip.next_header() == protocol::ICMPV6
                && ip.hop_limit() == 255
                && (133..=137).contains(kind),
        )
    };
    match Ethernet::view(frame).map(Ethernet::ether_type) {
        Some(ether_type::ARP) => true,
        Some(ether_type::IPV6) => is_discovery() == Some(true),
        _ => false,
    }
}

impl Stage for Firewall {
    fn needs(&self) -> Needs {
        let needs = Forwarder::needs().intake(Intake::transit().untagged());
        Forwarder::with_firewall_commands(needs.inputs(2..=2).outputs(2..=2))
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.routing.check_outputs(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        self.forwarder = Forwarder::start(&self.routing, cx).map_err(|error| cx.fail(error)).ok();
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        let (input, output) = (cx.input(), cx.opposite());
        batch.extract(|frame| finds_neighbours(frame)).for_each(|frame| cx.send(output, frame));
        forwarder.admit_from_anyone(batch, cx);
        forwarder.filter(batch, Crossing::between(input, output), cx);
        cx.send_all(output, batch);
        cx.send_all(input, forwarder.answers());
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.timer(cx);
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        self.forwarder.as_mut().map_or(Ok(String::new()), |forwarder| forwarder.command(words, cx))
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

impl Tool for Firewall {
    const NAME: &str = "firewall";
    const ABOUT: &str = "Filter between two ports by the host's nftables rules, without routing";
    type Ports = TwoPorts;
    type Settings = Settings;

    fn from_settings(_: Settings) -> Result<Self> {
        Ok(Firewall::new())
    }
}
