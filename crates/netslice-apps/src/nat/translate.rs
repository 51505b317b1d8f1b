//! Translating one packet. An error is the reason to drop it.

use super::lifetime::Sighting;
use super::packet::{End, Ends, set_address, set_id};
use super::sessions::{Inside, Sessions};
use super::settings::{Forward, Protocol};
use crate::common::conntrack::{Class, Headers, Kind, Tracker};
use netslice::Time;
use netslice::wire::checksum::sum;
use netslice::wire::header::{Icmp, Ipv4, Tcp};
use netslice::wire::{FlowKey, protocol};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

type Outcome<T = ()> = Result<T, &'static str>;

#[derive(Clone)]
pub struct Translator {
    pub sessions: Arc<Sessions>,
    /// In order. Empty while a shared address is awaited.
    pub addresses: Vec<Ipv4Addr>,
    pub forwards: Vec<Forward>,
    /// Has the peers of a session besides its first. Without it, any peer may send.
    pub peers: Option<Tracker>,
    /// In seconds.
    pub now: u32,
    /// The next IP ID and the step to the one after, so that no two replicas use the same.
    pub ids: (u16, u16),
}

/// A session's traffic with one peer as a connection. Only TCP goes by the peer's port too, since
/// the flags of two connections must not mix.
fn connection(inside: SocketAddrV4, packet: Sighting) -> Headers {
    let (protocol, kind, port) = match packet.protocol {
        Protocol::Tcp => (protocol::TCP, Kind::Tcp(packet.flags), packet.peer_end.port()),
        Protocol::Udp => (protocol::UDP, Kind::Datagram, 0),
        Protocol::Icmp => (protocol::ICMP, Kind::Datagram, 0),
    };
    let flow = FlowKey::new(protocol, inside.into(), (*packet.peer_end.ip(), port).into());
    Headers { flow: if packet.outbound { flow } else { flow.reversed() }, kind }
}

impl Translator {
    fn time(&self) -> Time {
        Time::from_nanos(u64::from(self.now) * 1_000_000_000)
    }

    /// Lets the peer of an outbound packet answer.
    #[inline(always)]
    fn permit_peer(&self, slot: usize, inside: Inside, packet: Sighting) -> Outcome {
        if self.sessions.first_peer(slot) == *packet.peer_end.ip() {
            Ok(())
        } else {
            self.permit_further_peer(inside, packet)
        }
    }

    #[inline(never)]
    fn permit_further_peer(&self, inside: Inside, packet: Sighting) -> Outcome {
        let Some(peers) = &self.peers else { return Ok(()) };
        let headers = connection(inside.end(), packet);
        peers.record(&headers, peers.classify(&headers, self.time()), self.time())
    }

    /// Refuses an inbound packet from a stranger. One that `counts` keeps its connection alive.
    #[inline(always)]
    fn check_peer(
        &self,
        slot: usize,
        inside: SocketAddrV4,
        packet: Sighting,
        counts: bool,
    ) -> Outcome {
        if self.sessions.first_peer(slot) == *packet.peer_end.ip() {
            Ok(())
        } else {
            self.check_further_peer(inside, packet, counts)
        }
    }

    #[inline(never)]
    fn check_further_peer(&self, inside: SocketAddrV4, packet: Sighting, counts: bool) -> Outcome {
        let Some(peers) = &self.peers else { return Ok(()) };
        let headers = connection(inside, packet);
        let lookup = peers.classify(&headers, self.time());
        match lookup.class {
            Class::Established(_) if counts => peers.record(&headers, lookup, self.time()),
            Class::Established(_) => Ok(()),
            _ => Err("unsolicited"),
        }
    }

    #[inline(always)]
    pub fn index_of(&self, address: Ipv4Addr) -> Option<usize> {
        let [first, last] =
            [self.addresses.first()?, self.addresses.last()?].map(|end| end.to_bits());
        let offset = address.to_bits().wrapping_sub(first) as usize;
        match (last - first) as usize {
            span if offset > span => None,
            span if span + 1 == self.addresses.len() => Some(offset),
            _ => self.addresses.binary_search(&address).ok(),
        }
    }

    /// The slot that a packet's `end` at an outside address would be in.
    #[inline(always)]
    pub fn slot_at(&self, ends: &Ends, end: End) -> Option<usize> {
        self.sessions
            .slot_of(ends.protocol, (self.index_of(*ends.get(end).ip())?, ends.get(end).port()))
    }

    #[inline(always)]
    fn outside_of(&self, slot: usize) -> Outcome<SocketAddrV4> {
        let (address, port) = self.sessions.outside_of(slot);
        Ok(SocketAddrV4::new(*self.addresses.get(address).ok_or("no_address")?, port))
    }

    #[inline(always)]
    fn forwarded_from(
        &self,
        protocol: Protocol,
        inside: SocketAddrV4,
    ) -> Option<Outcome<SocketAddrV4>> {
        let forward = self
            .forwards
            .iter()
            .find(|forward| (forward.protocol, forward.to) == (protocol, inside))?;
        Some(
            self.addresses
                .first()
                .map(|&address| SocketAddrV4::new(address, forward.port))
                .ok_or("no_address"),
        )
    }

    /// The inside end for an outside one, and its slot unless it is a forward.
    #[inline(always)]
    fn inside_of(
        &self,
        ends: &Ends,
        end: End,
        slot: Option<usize>,
    ) -> Outcome<(SocketAddrV4, Option<usize>)> {
        match slot.and_then(|slot| self.sessions.inside_of(slot)) {
            Some(inside) => Ok((inside.end(), slot)),
            None => self.forwarded_to(ends.protocol, ends.get(end)).map(|inside| (inside, None)),
        }
    }

    #[inline(never)]
    fn forwarded_to(&self, protocol: Protocol, outside: SocketAddrV4) -> Outcome<SocketAddrV4> {
        let is_it =
            |forward: &&Forward| (forward.protocol, forward.port) == (protocol, outside.port());
        let forward = self.forwards.iter().find(is_it);
        let forward = forward.filter(|_| self.addresses.first() == Some(outside.ip()));
        forward.map(|forward| forward.to).ok_or("no_session")
    }

    /// `guess` is what [`Sessions::guess`] gave for the source.
    #[inline(always)]
    pub fn outbound(
        &mut self,
        ends: &mut Ends,
        guess: Option<usize>,
        ip: &mut [u8],
        unfinished: Option<usize>,
    ) -> Outcome {
        let inside = Inside::new(ends.protocol, ends.get(End::Source));
        let sighting = ends.sighting(End::Source);
        if !ends.has_port_at(End::Source) || !ends.is_whole(ip) {
            return Err("not_translatable");
        }
        let outside = match guess.filter(|&slot| self.sessions.inside_of(slot) == Some(inside)) {
            Some(slot) => {
                self.permit_peer(slot, inside, sighting)?;
                self.sessions.note(slot, sighting, self.now);
                self.outside_of(slot)?
            }
            None => self.find_or_begin(sighting, inside)?,
        };
        ends.set(End::Source, outside, ip, unfinished);
        // Two hosts may use one ID at once, and their fragments would then mix at the far end.
        let flags = u16::from(ip[6]) << 8 & (Ipv4::DONT_FRAGMENT | Ipv4::MORE_FRAGMENTS);
        if flags != Ipv4::DONT_FRAGMENT {
            set_id(self.ids.0, ip);
            let segments = 1 + (ip.len() / 512) as u16 * u16::from(unfinished.is_some());
            self.ids.0 = self.ids.0.wrapping_add(self.ids.1.wrapping_mul(segments));
        }
        Ok(())
    }

    #[inline(never)]
    fn find_or_begin(&self, sighting: Sighting, inside: Inside) -> Outcome<SocketAddrV4> {
        if let Some(outside) = self.forwarded_from(sighting.protocol, inside.end()) {
            return outside;
        }
        let hash = self.sessions.hash(inside);
        let slot = match self.sessions.find(inside, hash) {
            Some(slot) => slot,
            None if self.addresses.is_empty() => return Err("no_address"),
            None if sighting.protocol == Protocol::Tcp
                && sighting.flags & (Tcp::SYN | Tcp::RST) != Tcp::SYN =>
            {
                self.sessions.find_surely(inside, hash).ok_or("no_session")?
            }
            None => {
                let slot = self.sessions.begin(inside, hash, sighting, self.now)?;
                self.permit_peer(slot, inside, sighting)?;
                return self.outside_of(slot);
            }
        };
        self.permit_peer(slot, inside, sighting)?;
        self.sessions.note(slot, sighting, self.now);
        self.outside_of(slot)
    }

    /// `slot` is what [`slot_at`](Self::slot_at) gave for the destination. A packet that is
    /// not `from_outside` is a hairpinned one, which is not filtered.
    #[inline(always)]
    pub fn inbound(
        &self,
        ends: &mut Ends,
        slot: Option<usize>,
        from_outside: bool,
        ip: &mut [u8],
        unfinished: Option<usize>,
    ) -> Outcome {
        if !ends.has_port_at(End::Destination) || !ends.is_whole(ip) {
            return Err("not_translatable");
        }
        let (inside, slot) = self.inside_of(ends, End::Destination, slot)?;
        if let Some(slot) = slot {
            let sighting = ends.sighting(End::Destination);
            if from_outside {
                self.check_peer(slot, inside, sighting, true)?;
            }
            self.sessions.note(slot, sighting, self.now);
        }
        ends.set(End::Destination, inside, ip, unfinished);
        Ok(())
    }

    /// Translates an ICMP error, and the packet that it quotes (RFC 5508 §4). It changes no session.
    #[cold]
    pub fn error(&self, outbound: bool, from_outside: bool, ip: &mut [u8]) -> Outcome {
        let start = Ipv4::view(ip)
            .filter(|ip| ip.protocol() == protocol::ICMP)
            .ok_or("not_translatable")?
            .header_len();
        let (header, message) = ip.split_at_mut_checked(start).ok_or("not_translatable")?;
        if !Icmp::view(message).is_some_and(|icmp| matches!(icmp.kind(), 3 | 11 | 12)) {
            return Err("not_translatable");
        }
        let is_sound = sum(message) == 0xffff;
        let quoted = &mut message[Icmp::LEN..];
        let mut ends = Ends::read(quoted).ok_or("not_translatable")?;
        if !is_sound
            || Ipv4::view(quoted).is_none_or(|ip| sum(&quoted[..ip.header_len()]) != 0xffff)
        {
            return Err("bad_checksum");
        }
        // The quoted packet went the other way.
        let end = if outbound { End::Destination } else { End::Source };
        let new = if outbound {
            self.forwarded_from(ends.protocol, ends.get(end)).unwrap_or_else(|| {
                let inside = Inside::new(ends.protocol, ends.get(end));
                self.outside_of(
                    self.sessions
                        .find_surely(inside, self.sessions.hash(inside))
                        .ok_or("no_session")?,
                )
            })?
        } else {
            let (inside, slot) = self.inside_of(&ends, end, self.slot_at(&ends, end))?;
            if from_outside && let Some(slot) = slot {
                // It must be about a packet to one of the session's peers.
                let as_reply = Sighting { outbound: false, flags: 0, ..ends.sighting(end) };
                self.check_peer(slot, inside, as_reply, false)?;
            }
            inside
        };
        ends.has_port_at(end).then_some(()).ok_or("not_translatable")?;
        ends.set(end, new, quoted, None);
        set_address(end.other(), *new.ip(), header);
        message[2..4].fill(0);
        let checksum = !sum(message);
        message[2..4].copy_from_slice(&checksum.to_be_bytes());
        Ok(())
    }
}
