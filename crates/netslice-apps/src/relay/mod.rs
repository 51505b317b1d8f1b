//! An overlay multicast router: one UDP stream in, and a unicast copy out to each receiver.

use crate::common::listing::Listing;
use crate::common::routing::{Forwarder, Routing};
use netslice::port::{Claim, Intake};
use netslice::{
    Batch, Context, Error, Frame, Needs, Offloads, PortSpec, Result, Stage, Status, Table,
    TableReader,
};
use std::net::SocketAddr;

/// The copies of one datagram fit the buffers that a pool keeps for them.
const MAX_RECEIVERS: usize = 1024;
/// Copies are routed in batches of about this many, while they are in the cache.
const GATHERED: usize = 64;

/// Relays what comes to one address and port. Clone it for each replica; they share the receivers.
pub struct Relay {
    listen: SocketAddr,
    source: SocketAddr,
    receivers: (Table<Vec<SocketAddr>>, TableReader<Vec<SocketAddr>>),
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
        let receivers = self.receivers.clone();
        let routing = self.routing.clone();
        Relay { receivers, routing, forwarder: None, copies: Batch::default(), ..*self }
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
        } else if source.ip().is_multicast()
            || source.ip().is_unspecified()
            || source.is_ipv4() != listen.is_ipv4()
        {
            return Err(Error::new(source, "copies cannot come from there")
                .fix("give a unicast source of the same family"));
        }
        let table = Table::new(Vec::new());
        let receivers_now = (table.clone(), table.reader());
        let mut relay = Relay {
            listen,
            source,
            receivers: receivers_now,
            // Its copies are its own packets, and not transit.
            routing: routing.clone().ignore_host_policy(true),
            forwarder: None,
            copies: Batch::default(),
        };
        relay.change(receivers, true).map(|_| relay)
    }

    /// Adds or removes receivers, all or none. Returns how many there are.
    fn change(&mut self, some: &[SocketAddr], add: bool) -> Result<usize> {
        let mut all = self.receivers.1.current().clone();
        for &one in some {
            let known = all.iter().position(|&known| known == one);
            match (add, known) {
                (true, _)
                    if one == self.listen
                        || one.is_ipv4() != self.listen.is_ipv4()
                        || one.ip().is_multicast()
                        || one.ip().is_unspecified() =>
                {
                    return Err(Error::new(one, "it cannot be a receiver")
                        .fix("name another host, of the stream's family"));
                }
                (true, None) if all.len() == MAX_RECEIVERS => {
                    return Err(Error::new(
                        one,
                        format!("there are {MAX_RECEIVERS} receivers already"),
                    )
                    .fix("relay to another relay"));
                }
                (true, None) => all.push(one),
                (true, Some(_)) => {}
                (false, Some(index)) => _ = all.remove(index),
                (false, None) => return Err(Error::new(one, "it is not a receiver")),
            }
        }
        let count = all.len();
        self.receivers.0.publish(all);
        Ok(count)
    }

    /// Takes a hop off a datagram of the stream, so that relays in a ring do not keep it for ever.
    #[inline]
    fn take(listen: SocketAddr, frame: &mut Frame) -> Result<(), &'static str> {
        let mut packet = frame.packet_mut().map_err(|_| "not_the_stream")?;
        if packet.destination() == listen.ip() && packet.is_fragment() {
            return Err("fragment");
        } else if packet.destination() != listen.ip()
            || packet.network_offset() != netslice::wire::header::Ethernet::LEN
            || packet.udp().is_none_or(|udp| udp.destination_port() != listen.port())
        {
            return Err("not_the_stream");
        } else if packet.ttl() <= 1 {
            return Err("ttl_expired");
        }
        packet.set_ttl(packet.ttl() - 1);
        let end = packet.payload_offset() + packet.payload().len();
        frame.truncate(end);
        Ok(())
    }
}

impl Stage for Relay {
    fn needs(&self) -> Needs {
        let intake = Intake::only_claims().claim(
            Claim::udp(self.listen.port()..=self.listen.port()).to(&[self.listen.ip().into()]),
        );
        let needs = Forwarder::needs()
            .holds(512 + 2 * MAX_RECEIVERS)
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
        self.copies = Batch::with_capacity(GATHERED + MAX_RECEIVERS);
        self.forwarder = Forwarder::start(&self.routing, cx).map_err(|error| cx.fail(error)).ok();
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let (Some(forwarder), receivers) = (&mut self.forwarder, self.receivers.1.current()) else {
            return;
        };
        // In a pass of its own: to copy bytes that have only just been written stalls the CPU.
        for mut frame in batch.extract(|frame| Self::take(self.listen, frame).is_err()) {
            let reason = Self::take(self.listen, &mut frame).err().unwrap_or_default();
            cx.discard(frame, reason);
        }
        for frame in batch.drain() {
            cx.fan_out(frame, self.source, receivers, &mut self.copies);
            if self.copies.len() >= GATHERED {
                forwarder.send(&mut self.copies, cx);
            }
        }
        forwarder.send(&mut self.copies, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.timer(cx));
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match (words, &mut self.forwarder) {
            (["receivers"], _) => cx.answer(&Listing::new("receivers", self.receivers.1.current())),
            (["receivers", verb @ ("add" | "remove"), some @ ..], _) if !some.is_empty() => {
                let read = |one: &&str| {
                    one.parse().map_err(|_| {
                        Error::new(format!("`{one}`"), "that is no address and port")
                            .fix("write it like 198.18.0.2:5000")
                    })
                };
                let some = some.iter().map(read).collect::<Result<Vec<_>>>()?;
                cx.answer(&Changed { receivers: self.change(&some, *verb == "add")? })
            }
            (_, Some(forwarder)) => forwarder.command(words, cx),
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.status(status));
        let receivers = self.receivers.1.current().len();
        status.gauge("receivers", "Receivers of the stream.", &[], receivers as f64);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}
