//! A router with NAPT44, as RFC 4787, 5382 and 5508 ask: a mapping does not depend on the peer, and
//! there are port forwards, hairpin, fragments and translated ICMP errors. IPv6 is only filtered.

mod commands;
mod ipv6;
mod lifetime;
mod packet;
mod sessions;
mod settings;
mod translate;

pub use ipv6::Inbound;
pub use settings::{Filtering, Forward, Settings};

use crate::common::conntrack::{self, Datagram, Headers, Kind, Tracker};
use crate::common::routing::{Forwarder, Routing};
use netslice::port::{Claim, Intake};
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::{Batch, Context, Error, Frame, Needs, PortSpec, Result, Stage, Status, Time};
use packet::{End, Ends, follow_first, is_plain, set_address};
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

/// With the header of a translated first fragment, for IPv4.
type Fragments = conntrack::Fragments<Option<Ipv4>>;

/// Translates between port 1, which is outside, and all its others. Clone it for each replica; the
/// clones share the sessions.
pub struct Nat {
    translator: Translator,
    filter: ipv6::Filter,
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
    next_tracker_sweep: Time,
}

impl Clone for Nat {
    fn clone(&self) -> Self {
        Self::with(
            self.translator.clone(),
            self.filter.clone(),
            self.shared,
            self.ports.clone(),
            &self.routing,
        )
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

impl Nat {
    /// Checks the settings, and makes the table.
    pub fn new(settings: &Settings, routing: &Routing) -> Result<Self> {
        let (addresses, ports) = settings.check()?;
        let shared = addresses.is_empty();
        let sessions = Arc::new(Sessions::new(settings, addresses.len().max(1), &ports)?);
        let tracker = Tracker::new(&settings.tracking())?;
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
            peers: (settings.filtering == Filtering::AddressDependent).then(|| tracker.clone()),
            now: 0,
            ids: (0, 1),
        };
        let filter = ipv6::Filter { tracker, allowed: settings.allow_inbound.clone() };
        let routing = routing.clone().using_host_addresses();
        Ok(Self::with(translator, filter, shared, ports, &routing))
    }

    fn with(
        translator: Translator,
        filter: ipv6::Filter,
        shared: bool,
        ports: RangeInclusive<u16>,
        routing: &Routing,
    ) -> Self {
        Nat {
            translator,
            filter,
            shared,
            ports,
            routing: routing.clone(),
            forwarder: None,
            fragments: Fragments::new(follow_first),
            looked_up: Vec::with_capacity(8192),
            translated: Batch::with_capacity(8192),
            inward: Batch::with_capacity(8192),
            next_sweep: Time::default(),
            next_tracker_sweep: Time::default(),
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
            let slot = found.map(|slot| slot as usize);
            let unfinished = unfinished(frame);
            let outcome = Ends::of_plain(frame).filter(|_| slot.is_some()).map(|mut ends| {
                let ip = &mut frame[Ethernet::LEN..];
                if INBOUND {
                    translator.inbound(&mut ends, slot, true, ip, unfinished)
                } else {
                    translator.outbound(&mut ends, slot, ip, unfinished)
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
        let Some(&ip) = ipv4(&frame) else { return self.filter_ipv6(frame, handed, cx) };
        let Nat { translator, forwarder: Some(forwarder), translated, inward, fragments, .. } =
            self
        else {
            return;
        };
        let from_outside = cx.input() == OUTSIDE;
        let way = match Way::of(ip.destination(), from_outside, translator, forwarder) {
            Ok(way) => way,
            Err(reason) => return cx.discard(frame, reason),
        };
        let out = if way.is_outward() { translated } else { inward };
        if !way.translates() {
            return out.push(frame);
        }
        let datagram = Datagram::of(&frame, from_outside.into());
        if let Some(datagram) = datagram {
            let owner = datagram.replica(cx.replicas());
            if owner != cx.replica() && !handed {
                return cx.hand_to(owner, frame);
            } else if ip.fragment_offset() > 0 {
                return fragments.later(datagram, frame, out, cx);
            }
        }
        let ends = Ends::read(&frame[Ethernet::LEN..]);
        match (way.follow(ends, &mut frame, translator), datagram) {
            (Ok(()), Some(datagram)) => {
                fragments.first(datagram, ipv4(&frame).copied(), frame, out, cx)
            }
            (Ok(()), None) => out.push(frame),
            (Err(reason), _) => cx.discard(frame, reason),
        }
    }

    /// Like [`translate_any`](Self::translate_any), for IPv6.
    fn filter_ipv6(&mut self, frame: Frame, handed: bool, cx: &mut Context) {
        let Nat { filter, forwarder: Some(forwarder), translated: out, fragments, .. } = self
        else {
            return;
        };
        let headers = Headers::read(&frame);
        if cx.input() != OUTSIDE {
            let leaves = |ip: &Ipv6| forwarder.may_leave_by(ip.destination().into(), OUTSIDE);
            let outcome = match headers {
                Some(headers) if Ipv6::view(&frame[Ethernet::LEN..]).is_some_and(leaves) => {
                    filter.outbound(&headers, cx.now())
                }
                _ => Ok(()),
            };
            return match outcome {
                Ok(()) => out.push(frame),
                Err(reason) => cx.discard(frame, reason),
            };
        }
        let Some(headers) = headers else { return cx.discard(frame, "unsolicited") };
        let datagram = Datagram::of(&frame, OUTSIDE);
        if let Some(datagram) = datagram {
            let owner = datagram.replica(cx.replicas());
            if owner != cx.replica() && !handed {
                return cx.hand_to(owner, frame);
            } else if headers.kind == Kind::LaterFragment {
                return fragments.later(datagram, frame, out, cx);
            }
        }
        match (filter.inbound(&headers, cx.now()), datagram) {
            (Ok(()), Some(datagram)) => fragments.first(datagram, None, frame, out, cx),
            (Ok(()), None) => out.push(frame),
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
        if !self.filter.tracker.is_empty() {
            cx.wake_at(self.next_tracker_sweep);
        }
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
        let unfinished = unfinished(frame);
        let ip = &mut frame[Ethernet::LEN..];
        match (ends, self.source, self.destination) {
            (_, false, false) => Ok(()),
            (Some(mut ends), source, destination) => {
                if source {
                    translator.outbound(&mut ends, None, ip, unfinished)?;
                }
                let slot = translator.slot_at(&ends, End::Destination);
                if destination {
                    translator.inbound(&mut ends, slot, !source, ip, unfinished)
                } else {
                    Ok(())
                }
            }
            (None, true, false) => translator.error(true, false, ip),
            // From inside it is about a hairpinned packet, or is the router's about an outbound one.
            (None, source, true) => {
                let _ = source.then(|| translator.error(true, false, ip));
                translator.error(false, !source, ip)
            }
        }
    }
}

impl Stage for Nat {
    fn needs(&self) -> Needs {
        let mut claims = Vec::new();
        if self.shared {
            let forwards =
                self.translator.forwards.iter().map(|one| (one.protocol, one.port..=one.port));
            for (protocol, ports) in Protocol::ALL
                .map(|protocol| (protocol, self.ports.clone()))
                .into_iter()
                .chain(forwards)
            {
                let claim = [Claim::tcp, Claim::udp, Claim::echo_replies][protocol as usize](ports);
                claims.push(claim.to_address_of(OUTSIDE));
            }
        }
        let with_claims = |intake| claims.iter().cloned().fold(intake, Intake::claim);
        let intake = with_claims(self.routing.intake());
        // Outside, nothing is ever left to the host, whose forwarding would let strangers in.
        let mut outside = with_claims(Intake::transit().as_router());
        if !self.shared {
            for &address in &self.translator.addresses {
                outside = outside.answer_for(address.into());
            }
        }
        let needs = Forwarder::needs()
            .holds(512 + Fragments::MAX_WAITING)
            .holds_large(8 + Fragments::MAX_LARGE)
            .hands_off();
        // Inside, the claims are for hairpin.
        Forwarder::with_commands(
            needs.intake(intake).intake_on(OUTSIDE, outside).outputs(2..=usize::MAX),
        )
        .shared_command("sessions [HOST]", "list the sessions, or those of one inside host")
        .shared_command("connections", "list the tracked connections, such as those of IPv6")
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.routing.check_outputs(outputs)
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
        if cx.now() >= self.next_tracker_sweep {
            self.next_tracker_sweep = self.filter.tracker.sweep(cx.now(), cx.replicas());
        }
        self.conclude(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        let Some(forwarder) = &mut self.forwarder else { return Ok(String::new()) };
        Self::catch_up(&mut self.translator, self.shared, forwarder, cx);
        match words {
            ["sessions", host @ ..] if host.len() <= 1 => {
                self.list_sessions(host.first().copied(), cx)
            }
            ["connections"] => self.list_connections(cx),
            _ => forwarder.command(words, cx),
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::catch_up(&mut self.translator, self.shared, forwarder, cx);
        forwarder.status(status);
        self.report(status, cx);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.fragments.expire(cx.now() + Duration::from_secs(3600), cx);
        self.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}
