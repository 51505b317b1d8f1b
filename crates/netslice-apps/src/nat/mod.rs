//! A router with NAPT44, as RFC 4787, 5382 and 5508 ask: mapping and filtering do not depend on the
//! peer, and there are port forwards, hairpin, fragments and translated ICMP errors.

mod fragments;
mod lifetime;
mod packet;
mod sessions;
mod settings;
mod translate;

pub use settings::{Forward, Settings};

use crate::router::{Forwarder, Routing};
use fragments::{Datagram, Fragments};
use netslice::port::{Claim, Intake};
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::{Batch, Context, Error, Frame, Needs, Result, Stage, Time};
use packet::{End, Ends};
use sessions::{Inside, Sessions};
use settings::Protocol;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use translate::Translator;

/// Port 0 is an inside one, and so is any after this.
const OUTSIDE: usize = 1;
/// The replicas look through all slots in this time, this many at once.
const SWEEP: (Duration, usize) = (Duration::from_secs(4), 2048);

/// Translates between port 1, which is outside, and all its others. Clone it for each replica; the
/// clones share the sessions.
pub struct Nat {
    translator: Translator,
    /// Whether the outside address is the host's too.
    shared: bool,
    ports: RangeInclusive<u16>,
    routing: Routing,
    forwarder: Option<Forwarder>,
    fragments: Fragments,
    /// For each frame of a batch: its ends, and its hash or the slot that is being loaded.
    looked_up: Vec<(Option<Ends>, Option<usize>)>,
    translated: Batch,
    next_sweep: Time,
}

impl Clone for Nat {
    fn clone(&self) -> Self {
        Self::with(self.translator.clone(), self.shared, self.ports.clone(), &self.routing)
    }
}

#[inline]
fn ipv4(frame: &[u8]) -> Option<&Ipv4> {
    Ethernet::view(frame)
        .filter(|link| link.ether_type() == ether_type::IPV4)
        .and_then(|_| Ipv4::view(&frame[Ethernet::LEN..]))
}

#[inline]
fn is_fragment(ip: &Ipv4) -> bool {
    ip.fragment() & 0x3fff != 0
}

impl Nat {
    /// Checks the settings, and makes the table.
    pub fn new(settings: &Settings, routing: &Routing) -> Result<Self> {
        let (addresses, ports) = settings.check()?;
        let (shared, sessions) = (
            addresses.is_empty(),
            Arc::new(Sessions::new(settings, addresses.len().max(1), &ports)),
        );
        if let Some(port) = netslice::kernel::first_ephemeral_port(ports.clone()).filter(|_| shared)
        {
            return Err(Error::new(
                format!("port {port}"),
                "the host may use it for its own connections",
            )
            .fix("choose other ports, or add them to net.ipv4.ip_local_reserved_ports"));
        }
        let translator = Translator {
            sessions,
            addresses,
            forwards: settings.forwards.clone(),
            now: 0,
            ids: (0, 1),
        };
        Ok(Self::with(translator, shared, ports, routing))
    }

    fn with(
        translator: Translator,
        shared: bool,
        ports: RangeInclusive<u16>,
        routing: &Routing,
    ) -> Self {
        let (looked_up, translated) = (Vec::with_capacity(8192), Batch::with_capacity(8192));
        let (routing, fragments) = (routing.clone(), Fragments::new());
        Nat {
            translator,
            shared,
            ports,
            routing,
            forwarder: None,
            fragments,
            looked_up,
            translated,
            next_sweep: Time::default(),
        }
    }

    /// How many sessions there are.
    pub fn sessions(&self) -> usize {
        self.translator.sessions.len()
    }

    fn check_ports(&self, cx: &Context) -> Result<()> {
        match cx.port(OUTSIDE).filter(|_| self.shared) {
            Some(port) if port.device.is_some() && !port.exclusive => Err(Error::new(
                &port.port,
                "the host would see the NAT's traffic too, and reset its connections",
            )
            .fix("name the port xdp:DEVICE, or give the NAT an address of its own")),
            _ => Ok(()),
        }
    }

    /// Takes the time, and a shared address as it is now.
    #[inline]
    fn catch_up(
        translator: &mut Translator,
        shared: bool,
        forwarder: &mut Forwarder,
        cx: &Context,
    ) {
        translator.now = (cx.now().as_nanos() / 1_000_000_000) as u32;
        if shared {
            let own = forwarder
                .interfaces()
                .get(OUTSIDE)
                .into_iter()
                .flat_map(|outside| &outside.addresses);
            translator.addresses.clear();
            translator.addresses.extend(
                own.filter_map(|(address, _)| {
                    if let IpAddr::V4(address) = address { Some(*address) } else { None }
                })
                .take(1),
            );
        }
    }

    /// Translates admitted frames, and forwards them.
    fn translate(&mut self, batch: &mut Batch, handed: bool, cx: &mut Context) {
        let Nat {
            translator, forwarder: Some(forwarder), looked_up, translated, fragments, ..
        } = self
        else {
            return;
        };
        let from_outside = cx.input() == OUTSIDE;
        Self::catch_up(translator, self.shared, forwarder, cx);
        // Each pass starts to load what the next one reads.
        looked_up.clear();
        looked_up.extend(batch.iter().map(|frame| {
            let Some(ends) = ipv4(frame).and_then(|_| Ends::read(&frame[Ethernet::LEN..])) else {
                return (None, None);
            };
            if from_outside {
                let slot = translator.slot_at(&ends, End::Destination);
                return (Some(ends), slot.inspect(|&slot| translator.sessions.prefetch_slot(slot)));
            }
            forwarder.prefetch(*ends.get(End::Destination).ip());
            (
                Some(ends),
                Some(translator.sessions.hash(Inside::new(ends.protocol, ends.get(End::Source)))
                    as usize),
            )
        }));
        for (_, found) in looked_up.iter_mut().filter(|_| !from_outside) {
            *found = found
                .and_then(|hash| translator.sessions.guess(hash as u32))
                .inspect(|&slot| translator.sessions.prefetch_slot(slot));
        }
        for (mut frame, &(ends, slot)) in batch.drain().zip(&*looked_up) {
            let Some(&ip) = ipv4(&frame) else {
                translated.push(frame);
                continue;
            };
            let way = Way::of(ip.destination(), from_outside, translator, forwarder);
            if is_fragment(&ip) && way.is_ok_and(Way::translates) {
                // One replica has to see all fragments of a datagram.
                let owner = ((ip.source().to_bits() ^ ip.destination().to_bits())
                    .wrapping_mul(0x9e37_79b1)
                    >> 16) as usize
                    % cx.replicas();
                if owner != cx.replica() && !handed {
                    cx.hand_to(owner, frame);
                    continue;
                } else if ends.is_none() && ip.fragment_offset() > 0 {
                    fragments.later(Datagram::of(&ip, from_outside), frame, translated, cx);
                    fragments.expire(cx.now(), cx);
                    continue;
                }
            }
            match way.and_then(|way| way.follow(ends, slot, &mut frame, translator).map(|()| way)) {
                Ok(way) if is_fragment(&ip) && way.translates() => {
                    fragments.first(Datagram::of(&ip, from_outside), frame, cx.now(), translated);
                    fragments.expire(cx.now(), cx);
                }
                Ok(_) => translated.push(frame),
                Err(reason) => cx.discard(frame, reason),
            }
        }
        forwarder.forward(translated, cx);
        self.conclude(cx);
    }

    /// Sends the router's errors, which are about translated packets, and keeps the sweep going.
    #[inline]
    fn conclude(&mut self, cx: &mut Context) {
        let Nat { translator, forwarder: Some(forwarder), translated, .. } = self else { return };
        translated.append(forwarder.errors());
        for mut error in translated.drain() {
            let way =
                ipv4(&error).map(|ip| Way::of(ip.destination(), false, translator, forwarder));
            match way.map_or(Ok(()), |way| way?.follow(None, None, &mut error, translator)) {
                Ok(()) => forwarder.errors().push(error),
                Err(reason) => cx.discard(error, reason),
            }
        }
        forwarder.send_errors(cx);
        if translator.sessions.len() > 0 {
            cx.wake_at(self.next_sweep);
        }
    }

    fn list(&self, host: Option<Ipv4Addr>, cx: &Context) -> String {
        let (Translator { sessions, addresses, .. }, now) =
            (&self.translator, (cx.now().as_nanos() / 1_000_000_000) as u32);
        let chosen =
            sessions.list().filter(|(_, inside, ..)| host.is_none_or(|host| *inside.ip() == host));
        let lines =
            chosen.take(crate::MAX_LISTED).map(|(protocol, inside, (address, port), state)| {
                let (address, left) = (
                    addresses.get(address).unwrap_or(&Ipv4Addr::UNSPECIFIED),
                    state.ends().saturating_sub(now),
                );
                let state = if protocol == Protocol::Tcp { state.name() } else { "open" };
                format!("{protocol} {inside} {address}:{port} {state} {left}s\n")
            });
        lines.chain([format!("{} sessions", sessions.len())]).collect()
    }
}

/// Which ends of a packet are translated. Both are, for hairpin.
#[derive(Clone, Copy)]
struct Way {
    source: bool,
    destination: bool,
}

impl Way {
    #[inline]
    fn of(
        to: Ipv4Addr,
        from_outside: bool,
        translator: &Translator,
        forwarder: &mut Forwarder,
    ) -> Result<Self, &'static str> {
        match (from_outside, translator.index_of(to).is_some()) {
            (true, false) => Err("not_for_the_nat"),
            (_, true) => Ok(Way { source: !from_outside, destination: true }),
            (false, false) => {
                Ok(Way { source: forwarder.may_leave_by(to.into(), OUTSIDE), destination: false })
            }
        }
    }

    #[inline]
    fn translates(self) -> bool {
        self.source || self.destination
    }

    #[inline]
    fn follow(
        self,
        ends: Option<Ends>,
        slot: Option<usize>,
        frame: &mut Frame,
        translator: &mut Translator,
    ) -> Result<(), &'static str> {
        let unfinished =
            frame.offload().checksum().and_then(|(start, _)| start.checked_sub(Ethernet::LEN));
        let ip = &mut frame[Ethernet::LEN..];
        match (ends, self.source, self.destination) {
            (_, false, false) => Ok(()),
            (Some(mut ends), true, false) => translator.outbound(&mut ends, slot, ip, unfinished),
            (Some(mut ends), false, true) => translator.inbound(&mut ends, slot, ip, unfinished),
            (Some(mut ends), true, true) => {
                translator.outbound(&mut ends, slot, ip, unfinished)?;
                let slot = translator.slot_at(&ends, End::Destination);
                translator.inbound(&mut ends, slot, ip, unfinished)
            }
            (None, true, false) => translator.error(true, ip),
            // From inside it is about a hairpinned packet, or is the router's about an outbound one.
            (None, source, true) => {
                let _ = source.then(|| translator.error(true, ip));
                translator.error(false, ip)
            }
        }
    }
}

impl Stage for Nat {
    fn needs(&self) -> Needs {
        let mut intake = Intake::transit();
        if self.shared {
            let forwards =
                self.translator.forwards.iter().map(|one| (one.protocol, one.port..=one.port));
            for (protocol, ports) in Protocol::ALL
                .map(|protocol| (protocol, self.ports.clone()))
                .into_iter()
                .chain(forwards)
            {
                intake = intake
                    .claim([Claim::tcp, Claim::udp, Claim::echo_replies][protocol as usize](ports));
            }
        }
        let own = self.translator.addresses.iter().filter(|_| !self.shared);
        let outside =
            own.fold(intake.clone(), |intake, &address| intake.answer_for(address.into()));
        let needs = Forwarder::needs()
            .holds(512 + fragments::MAX_WAITING)
            .holds_large(8 + fragments::MAX_LARGE)
            .hands_off();
        // Inside, the claims are for hairpin.
        Forwarder::with_commands(
            needs
                .intake(intake.sparing_its_addresses())
                .intake_on(OUTSIDE, outside)
                .outputs(2..=usize::MAX),
        )
        .shared_command("sessions [HOST]", "list the sessions, or those of one inside host")
    }

    fn start(&mut self, cx: &mut Context) {
        self.translator.ids = (cx.replica() as u16, cx.replicas().next_power_of_two() as u16);
        self.forwarder = self
            .check_ports(cx)
            .and_then(|()| Forwarder::start(&self.routing, cx))
            .map_err(|error| cx.fail(error))
            .ok();
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.admit(batch, cx));
        self.translate(batch, false, cx);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.translate(batch, true, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::catch_up(&mut self.translator, self.shared, forwarder, cx);
        forwarder.timer(cx);
        self.fragments.expire(cx.now(), cx);
        if cx.now() >= self.next_sweep {
            let sessions = &self.translator.sessions;
            sessions.sweep(SWEEP.1, self.translator.now);
            self.next_sweep = cx.now()
                + SWEEP.0 * cx.replicas() as u32 / sessions.slots().div_ceil(SWEEP.1) as u32;
        }
        self.conclude(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        let Some(forwarder) = &mut self.forwarder else { return Ok(String::new()) };
        Self::catch_up(&mut self.translator, self.shared, forwarder, cx);
        match words {
            ["sessions"] => Ok(self.list(None, cx)),
            ["sessions", host] => {
                let host = host
                    .parse()
                    .map_err(|_| Error::new(format!("`{host}`"), "that is not an IPv4 address"))?;
                Ok(self.list(Some(host), cx))
            }
            _ => forwarder.command(words),
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        self.fragments.expire(cx.now() + Duration::from_secs(3600), cx);
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}
