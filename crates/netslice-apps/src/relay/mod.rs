//! An overlay multicast router: one UDP stream in, and a unicast copy out to each receiver.

mod settings;

use crate::common::listing::Listing;
use crate::common::routing::{Forwarder, Routing};
use crate::common::tool::Tool;
use netslice::port::{Claim, Intake};
use netslice::{
    Batch, Context, Error, Frame, Needs, Offloads, PortSpec, Result, Stage, Status, Table,
    TableReader,
};
use std::net::SocketAddr;

/// The pool keeps enough buffers for this many copies of one datagram.
const MAX_RECEIVERS: usize = 1024;
/// Copies are routed in batches of about this many, while they are in the cache.
const COPY_BATCH: usize = 64;

/// Relays what comes to one address and port. Clone it for each replica; they share the receivers.
pub struct Relay {
    listen: SocketAddr,
    source: SocketAddr,
    receivers: TableReader<Vec<SocketAddr>>,
    receivers_writer: Table<Vec<SocketAddr>>,
    routing: Routing,
    forwarder: Option<Forwarder>,
    copies: Batch,
}

/// The answer to a change of the receivers.
#[derive(serde::Serialize)]
struct Changed {
    receivers: usize,
}

impl std::fmt::Display for Changed {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} receivers", self.receivers)
    }
}

impl Clone for Relay {
    fn clone(&self) -> Self {
        Relay {
            receivers: self.receivers.clone(),
            receivers_writer: self.receivers_writer.clone(),
            routing: self.routing.clone(),
            forwarder: None,
            copies: Batch::default(),
            ..*self
        }
    }
}

impl Relay {
    /// `listen` may be a multicast group. The copies come from `source`, which by default is `listen`.
    pub fn new(
        listen: SocketAddr,
        source: Option<SocketAddr>,
        receivers: &[SocketAddr],
        routing: &Routing,
    ) -> Result<Self> {
        let source = source.unwrap_or(listen);
        if listen.ip().is_unspecified() || listen.port() == 0 {
            return Err(
                Error::new(listen, "a relay listens on one address and port").fix("name them")
            );
        }
        if !is_unicast_like(source, listen) {
            return Err(Error::new(source, "copies cannot come from there")
                .fix("give a unicast source of the same family"));
        }
        let table = Table::new(Vec::new());
        let mut relay = Relay {
            listen,
            source,
            receivers: table.reader(),
            receivers_writer: table,
            // The copies are the relay's own packets, and not transit.
            routing: routing.clone().ignore_host_policy(true),
            forwarder: None,
            copies: Batch::default(),
        };
        relay.add_receivers(receivers)?;
        Ok(relay)
    }

    /// Adds all of these receivers, or none after an error.
    fn add_receivers(&mut self, added: &[SocketAddr]) -> Result<Changed> {
        let mut all = self.receivers.current().clone();
        for &receiver in added {
            if receiver == self.listen || !is_unicast_like(receiver, self.listen) {
                return Err(Error::new(receiver, "it cannot be a receiver")
                    .fix("name another host, of the stream's family"));
            }
            if all.contains(&receiver) {
                continue;
            }
            if all.len() == MAX_RECEIVERS {
                let cause = format!("there are {MAX_RECEIVERS} receivers already");
                return Err(Error::new(receiver, cause).fix("relay to another relay"));
            }
            all.push(receiver);
        }
        Ok(self.publish(all))
    }

    /// Removes all of these receivers, or none after an error.
    fn remove_receivers(&mut self, removed: &[SocketAddr]) -> Result<Changed> {
        let mut all = self.receivers.current().clone();
        for &receiver in removed {
            let Some(index) = all.iter().position(|&known| known == receiver) else {
                return Err(Error::new(receiver, "it is not a receiver"));
            };
            all.remove(index);
        }
        Ok(self.publish(all))
    }

    fn publish(&mut self, receivers: Vec<SocketAddr>) -> Changed {
        let changed = Changed { receivers: receivers.len() };
        self.receivers_writer.publish(receivers);
        changed
    }

    /// Checks that a frame belongs to the stream, and strips its padding. It also decrements the TTL,
    /// so that a loop of relays does not keep the frame for ever. The error is the drop reason.
    #[inline]
    fn admit(listen: SocketAddr, frame: &mut Frame) -> Result<(), &'static str> {
        let mut packet = frame.packet_mut().map_err(|_| "not_the_stream")?;
        if packet.destination() != listen.ip() {
            return Err("not_the_stream");
        }
        if packet.is_fragment() {
            return Err("fragment");
        }
        if packet.network_offset() != netslice::wire::header::Ethernet::LEN
            || packet.udp().is_none_or(|udp| udp.destination_port() != listen.port())
        {
            return Err("not_the_stream");
        }
        if packet.ttl() <= 1 {
            return Err("ttl_expired");
        }
        packet.set_ttl(packet.ttl() - 1);
        let end = packet.payload_offset() + packet.payload().len();
        frame.truncate(end);
        Ok(())
    }
}

/// Whether `address` names one host, and is of the same family as `stream`.
fn is_unicast_like(address: SocketAddr, stream: SocketAddr) -> bool {
    let ip = address.ip();
    !ip.is_multicast() && !ip.is_unspecified() && address.is_ipv4() == stream.is_ipv4()
}

fn parse_receivers(words: &[&str]) -> Result<Vec<SocketAddr>> {
    let parse = |word: &&str| {
        word.parse().map_err(|_| {
            Error::new(format!("`{word}`"), "that is no address and port")
                .fix("write it like 198.18.0.2:5000")
        })
    };
    words.iter().map(parse).collect()
}

impl Stage for Relay {
    fn needs(&self) -> Needs {
        let intake = Intake::only_claims().claim(
            Claim::udp(self.listen.port()..=self.listen.port()).to(&[self.listen.ip().into()]),
        );
        let needs = Forwarder::needs()
            .holds(Forwarder::MAX_WAITING + 2 * MAX_RECEIVERS)
            .holds_large(64)
            .offloads(Offloads::Checksums);
        Forwarder::with_commands(needs.intake(intake).outputs(1..=usize::MAX))
            .shared_command("receivers", "list the receivers")
            .shared_command("receivers add ADDRESS:PORT...", "send the stream to these too")
            .shared_command("receivers remove ADDRESS:PORT...", "stop sending it to these")
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.routing.check_outputs(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        self.copies = Batch::with_capacity(COPY_BATCH + MAX_RECEIVERS);
        match Forwarder::start(&self.routing, cx) {
            Ok(forwarder) => self.forwarder = Some(forwarder),
            Err(error) => cx.fail(error),
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        let receivers = self.receivers.current();
        // The TTL is written in a pass of its own, since copying bytes that have only just been
        // written causes a store-forwarding stall.
        for mut frame in batch.extract(|frame| Self::admit(self.listen, frame).is_err()) {
            let reason = Self::admit(self.listen, &mut frame).err().unwrap_or_default();
            cx.discard(frame, reason);
        }
        for frame in batch.drain() {
            cx.fan_out(frame, self.source, receivers, &mut self.copies);
            if self.copies.len() >= COPY_BATCH {
                forwarder.send(&mut self.copies, cx);
            }
        }
        forwarder.send(&mut self.copies, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.timer(cx);
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match (words, &mut self.forwarder) {
            (["receivers"], _) => cx.answer(&Listing::new("receivers", self.receivers.current())),
            (["receivers", "add", added @ ..], _) if !added.is_empty() => {
                cx.answer(&self.add_receivers(&parse_receivers(added)?)?)
            }
            (["receivers", "remove", removed @ ..], _) if !removed.is_empty() => {
                cx.answer(&self.remove_receivers(&parse_receivers(removed)?)?)
            }
            (_, Some(forwarder)) => forwarder.command(words, cx),
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.status(status);
        }
        let receivers = self.receivers.current().len();
        status.gauge("receivers", "Receivers of the stream.", &[], receivers as f64);
    }

    fn finish(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.finish(cx);
        }
    }
}

impl Tool for Relay {
    const NAME: &str = "relay";
    const ABOUT: &str = "Send a copy of a UDP stream to each of a list of receivers";
    type Ports = settings::RelayPorts;
    type Settings = settings::Settings;

    fn from_settings(settings: Self::Settings) -> Result<Self> {
        Relay::new(settings.listen, settings.source, &settings.to, &settings.table.routing())
    }
}
