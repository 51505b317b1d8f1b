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
use packet::{End, Ends, is_plain, set_address};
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
    /// For each frame of a batch: its hash and then the slot that is being loaded, if it is plain.
    looked_up: Vec<Option<u32>>,
    /// Frames that may leave by the outside port, and those of which IPv4 must not.
    translated: Batch,
    inward: Batch,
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

/// Where in the IP packet an unfinished checksum starts.
#[inline(always)]
fn unfinished(frame: &Frame) -> Option<usize> {
    frame.offload().checksum().and_then(|(start, _)| start.checked_sub(Ethernet::LEN))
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
        let routing = routing.clone().using_host_addresses();
        let fragments = Fragments::new();
        Nat {
            translator,
            shared,
            ports,
            routing,
            forwarder: None,
            fragments,
            looked_up,
            translated,
            inward: Batch::with_capacity(8192),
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
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::catch_up(&mut self.translator, self.shared, forwarder, cx);
        let done = match cx.input() {
            OUTSIDE => self.translate_known::<true>(batch),
            _ => self.translate_known::<false>(batch),
        };
        if done < batch.len() {
            for (index, frame) in batch.drain().enumerate() {
                match self.looked_up[index] {
                    Some(_) if cx.input() == OUTSIDE => self.inward.push(frame),
                    Some(_) => self.translated.push(frame),
                    None => self.translate_any(frame, handed, cx),
                }
            }
            batch.append(&mut self.translated);
        }
        let Some(forwarder) = &mut self.forwarder else { return };
        // The routes may have changed since they were asked, or may lead an inside address out.
        match cx.input() {
            OUTSIDE => forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.forward(batch, cx)),
            _ => forwarder.forward(batch, cx),
        }
        if !self.inward.is_empty() {
            forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.forward(&mut self.inward, cx));
        }
        self.conclude(cx);
    }

    /// Translates, in place, the plain frames that have a session, and returns how many those are.
    /// The others get `None` in `looked_up`.
    fn translate_known<const INBOUND: bool>(&mut self, batch: &mut Batch) -> usize {
        let Nat { translator, forwarder: Some(forwarder), looked_up, .. } = self else { return 0 };
        // Each pass starts to load what the next one reads.
        let sessions = &*translator.sessions;
        let prefetched = |slot: Option<usize>| {
            slot.inspect(|&slot| sessions.prefetch_slot(slot)).map(|slot| slot as u32)
        };
        looked_up.clear();
        looked_up.extend(batch.iter().map(|frame| {
            let ends = Ends::of_plain(frame).filter(|_| is_plain(frame))?;
            if INBOUND {
                return prefetched(translator.slot_at(&ends, End::Destination));
            }
            Some(sessions.hash(Inside::new(ends.protocol, ends.get(End::Source))))
        }));
        if !INBOUND {
            for (frame, found) in batch.iter().zip(&mut *looked_up) {
                let leaves = |ip: &Ipv4| {
                    translator.index_of(ip.destination()).is_none()
                        && forwarder.may_leave_by(ip.destination().into(), OUTSIDE)
                };
                let hash = found.filter(|_| ipv4(frame).is_some_and(leaves));
                *found = prefetched(hash.and_then(|hash| sessions.guess(hash)));
            }
        }
        let mut done = 0;
        for (frame, found) in batch.iter_mut().zip(looked_up) {
            let (slot, unfinished) = (found.map(|slot| slot as usize), unfinished(frame));
            let outcome = Ends::of_plain(frame).filter(|_| slot.is_some()).map(|mut ends| {
                let ip = &mut frame[Ethernet::LEN..];
                match INBOUND {
                    true => translator.inbound(&mut ends, slot, ip, unfinished),
                    false => translator.outbound(&mut ends, slot, ip, unfinished),
                }
            });
            match outcome {
                Some(Ok(())) => done += 1,
                _ => *found = None,
            }
        }
        done
    }

    /// Appends any frame to `translated` or `inward`, unless it has to wait or to be dropped.
    #[inline(never)]
    fn translate_any(&mut self, mut frame: Frame, handed: bool, cx: &mut Context) {
        let Nat { translator, forwarder: Some(forwarder), translated, inward, fragments, .. } =
            self
        else {
            return;
        };
        let Some(&ip) = ipv4(&frame) else { return translated.push(frame) };
        let (ends, from_outside) = (Ends::read(&frame[Ethernet::LEN..]), cx.input() == OUTSIDE);
        let way = Way::of(ip.destination(), from_outside, translator, forwarder);
        let translated = if way.is_ok_and(Way::is_outward) { translated } else { inward };
        let datagram = Some(Datagram::of(&ip, from_outside))
            .filter(|_| is_fragment(&ip) && way.is_ok_and(Way::translates));
        if let Some(datagram) = datagram {
            // One replica has to see all fragments of a datagram.
            let hosts = ip.source().to_bits() ^ ip.destination().to_bits();
            let owner = (hosts.wrapping_mul(0x9e37_79b1) >> 16) as usize % cx.replicas();
            if owner != cx.replica() && !handed {
                return cx.hand_to(owner, frame);
            } else if ip.fragment_offset() > 0 {
                fragments.later(datagram, frame, translated, cx);
                return fragments.expire(cx.now(), cx);
            }
        }
        match (way.and_then(|way| way.follow(ends, &mut frame, translator)), datagram) {
            (Ok(()), Some(datagram)) => {
                fragments.first(datagram, frame, cx.now(), translated);
                fragments.expire(cx.now(), cx);
            }
            (Ok(()), None) => translated.push(frame),
            (Err(reason), _) => cx.discard(frame, reason),
        }
    }

    /// Sends the router's errors, which are about translated packets, and keeps the sweep going.
    #[inline]
    fn conclude(&mut self, cx: &mut Context) {
        let Nat { translator, forwarder: Some(forwarder), translated, inward, .. } = self else {
            return;
        };
        translated.append(forwarder.errors());
        for mut error in translated.drain() {
            let way =
                ipv4(&error).map(|ip| Way::of(ip.destination(), false, translator, forwarder));
            match way.map_or(Ok(()), |way| way?.follow(None, &mut error, translator)) {
                Ok(()) => {
                    // Only now is it known which side the error leaves by (RFC 1812 §4.3.2.4).
                    let is_inward = way.is_some_and(|way| way.is_ok_and(|way| way.destination));
                    let to = ipv4(&error).filter(|_| is_inward).map(Ipv4::destination);
                    if let Some(IpAddr::V4(own)) = to.and_then(|to| forwarder.source_for(to.into()))
                    {
                        set_address(End::Source, own, &mut error[Ethernet::LEN..]);
                    }
                    match way {
                        Some(Ok(way)) if way.is_outward() => forwarder.errors().push(error),
                        _ => inward.push(error),
                    }
                }
                Err(reason) => cx.discard(error, reason),
            }
        }
        forwarder.send_errors(cx);
        if !inward.is_empty() {
            forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.send(inward, cx));
        }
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
    fn is_outward(self) -> bool {
        self.source && !self.destination
    }

    fn follow(
        self,
        ends: Option<Ends>,
        frame: &mut Frame,
        translator: &mut Translator,
    ) -> Result<(), &'static str> {
        let (unfinished, ip) = (unfinished(frame), &mut frame[Ethernet::LEN..]);
        match (ends, self.source, self.destination) {
            (_, false, false) => Ok(()),
            (Some(mut ends), source, destination) => {
                if source {
                    translator.outbound(&mut ends, None, ip, unfinished)?;
                }
                let slot = translator.slot_at(&ends, End::Destination);
                if destination {
                    translator.inbound(&mut ends, slot, ip, unfinished)
                } else {
                    Ok(())
                }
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
                let claim = [Claim::tcp, Claim::udp, Claim::echo_replies][protocol as usize](ports);
                intake = intake.claim(claim.to_address_of(OUTSIDE));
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
            needs.intake(intake).intake_on(OUTSIDE, outside).outputs(2..=usize::MAX),
        )
        .shared_command("sessions [HOST]", "list the sessions, or those of one inside host")
    }

    fn start(&mut self, cx: &mut Context) {
        self.translator.addresses.reserve(1);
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
            _ => forwarder.command(words, cx),
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        self.fragments.expire(cx.now() + Duration::from_secs(3600), cx);
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}
