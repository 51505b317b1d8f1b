//! Translating one packet.

use super::Forward;
use super::lifetime::PacketInfo;
use super::packet::{End, FiveTuple, set_address, set_id};
use super::sessions::{InsideKey, Outside, Sessions};
use super::settings::Protocol;
use crate::common::conntrack::{Class, Headers, Kind, Tracker};
use netslice::wire::checksum::sum;
use netslice::wire::header::{Ethernet, Icmp, Ipv4, Tcp};
use netslice::wire::{FlowKey, protocol};
use netslice::{TableReader, Time};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

/// The error is the drop reason.
pub type Outcome<T = ()> = Result<T, &'static str>;

/// One replica's handle on the shared sessions.
#[derive(Clone)]
pub struct Translator {
    pub sessions: Arc<Sessions>,
    /// The outside addresses, sorted. It is empty while a shared outside device has no address.
    pub addresses: Vec<Ipv4Addr>,
    /// The forwards as they were at the last [`follow_forwards`](Self::follow_forwards).
    pub forwards: Arc<[Forward]>,
    pub newest_forwards: TableReader<Arc<[Forward]>>,
    /// Tracks each session's peers after the first. `None` is endpoint-independent filtering.
    pub peers: Option<Tracker>,
    /// In seconds.
    pub now: u32,
    pub next_ip_id: u16,
    /// Each replica steps through its own IP IDs, so that no two use the same.
    pub ip_id_step: u16,
}

/// A session's traffic with one peer, as the tracker sees it. Only TCP includes the peer's port, since
/// the flags of two connections must not mix.
fn connection(inside: SocketAddrV4, packet: PacketInfo) -> Headers {
    let (protocol, kind, port) = match packet.protocol {
        Protocol::Tcp => (protocol::TCP, Kind::Tcp(packet.flags), packet.peer_address.port()),
        Protocol::Udp => (protocol::UDP, Kind::Datagram, 0),
        Protocol::Icmp => (protocol::ICMP, Kind::Datagram, 0),
    };
    let flow = FlowKey::new(protocol, inside.into(), (*packet.peer_address.ip(), port).into());
    Headers { flow: if packet.outbound { flow } else { flow.reversed() }, kind }
}

impl Translator {
    fn time(&self) -> Time {
        Time::from_nanos(u64::from(self.now) * 1_000_000_000)
    }

    #[inline]
    pub fn follow_forwards(&mut self) {
        let newest = self.newest_forwards.current();
        if !Arc::ptr_eq(newest, &self.forwards) {
            self.forwards = Arc::clone(newest);
        }
    }

    /// Whether a forward leads to `inside`.
    pub fn is_forwarded(&self, protocol: Protocol, inside: SocketAddrV4) -> bool {
        self.forwarded_from(protocol, inside).is_some()
    }

    /// Lets the peer of an outbound packet answer.
    #[inline(always)]
    fn permit_peer(&self, slot: usize, inside: InsideKey, packet: PacketInfo) -> Outcome {
        if self.sessions.first_peer(slot) == *packet.peer_address.ip() {
            Ok(())
        } else {
            self.permit_further_peer(inside, packet)
        }
    }

    #[inline(never)]
    fn permit_further_peer(&self, inside: InsideKey, packet: PacketInfo) -> Outcome {
        let Some(peers) = &self.peers else { return Ok(()) };
        let headers = connection(inside.end(), packet);
        peers.record(&headers, peers.classify(&headers, self.time()), self.time())
    }

    /// Refuses an inbound packet from a stranger. If it `refreshes`, it keeps its connection alive.
    #[inline(always)]
    fn check_peer(
        &self,
        slot: usize,
        inside: SocketAddrV4,
        packet: PacketInfo,
        refreshes: bool,
    ) -> Outcome {
        if self.sessions.first_peer(slot) == *packet.peer_address.ip() {
            Ok(())
        } else {
            self.check_further_peer(inside, packet, refreshes)
        }
    }

    #[inline(never)]
    fn check_further_peer(
        &self,
        inside: SocketAddrV4,
        packet: PacketInfo,
        refreshes: bool,
    ) -> Outcome {
        let Some(peers) = &self.peers else { return Ok(()) };
        let headers = connection(inside, packet);
        let lookup = peers.classify(&headers, self.time());
        match lookup.class {
            Class::Established(_) if refreshes => peers.record(&headers, lookup, self.time()),
            Class::Established(_) => Ok(()),
            _ => Err("unsolicited"),
        }
    }

    /// The index of one of the NAT's outside addresses. A contiguous range needs no search.
    #[inline(always)]
    pub fn index_of(&self, address: Ipv4Addr) -> Option<usize> {
        let [first, last] =
            [self.addresses.first()?, self.addresses.last()?].map(|end| end.to_bits());
        let offset = address.to_bits().wrapping_sub(first) as usize;
        let span = (last - first) as usize;
        if offset > span {
            None
        } else if span + 1 == self.addresses.len() {
            Some(offset)
        } else {
            self.addresses.binary_search(&address).ok()
        }
    }

    /// The slot that a packet's `end` at an outside address would be in.
    #[inline(always)]
    pub fn slot_at(&self, tuple: &FiveTuple, end: End) -> Option<usize> {
        let outside = tuple.get(end);
        let address = self.index_of(*outside.ip())?;
        self.sessions.slot_of(tuple.protocol, Outside { address, port: outside.port() })
    }

    #[inline(always)]
    fn outside_of(&self, slot: usize) -> Outcome<SocketAddrV4> {
        let Outside { address, port } = self.sessions.outside_of(slot);
        Ok(SocketAddrV4::new(*self.addresses.get(address).ok_or("no_address")?, port))
    }

    /// The outside end of the port forward that leads to `inside`, if there is one.
    #[inline(always)]
    fn forwarded_from(
        &self,
        protocol: Protocol,
        inside: SocketAddrV4,
    ) -> Option<Outcome<SocketAddrV4>> {
        let port = self.forwards.iter().find_map(|it| it.outside_of(protocol, inside))?;
        let address = self.addresses.first().ok_or("no_address");
        Some(address.map(|&address| SocketAddrV4::new(address, port)))
    }

    /// The inside end for an outside one, and its slot unless it is a forward.
    #[inline(always)]
    fn inside_of(
        &self,
        tuple: &FiveTuple,
        end: End,
        slot: Option<usize>,
    ) -> Outcome<(SocketAddrV4, Option<usize>)> {
        match slot.and_then(|slot| self.sessions.inside_of(slot)) {
            Some(inside) => Ok((inside.end(), slot)),
            None => self.forwarded_to(tuple.protocol, tuple.get(end)).map(|inside| (inside, None)),
        }
    }

    #[inline(never)]
    fn forwarded_to(&self, protocol: Protocol, outside: SocketAddrV4) -> Outcome<SocketAddrV4> {
        // Port forwards are on the lowest address only.
        if self.addresses.first() != Some(outside.ip()) {
            return Err("no_session");
        }
        let mut forwards = self.forwards.iter();
        forwards.find_map(|it| it.inside_of(protocol, outside.port())).ok_or("no_session")
    }

    /// Translates the source (SNAT). `guess` is what [`Sessions::guess`] gave for the source.
    #[inline(always)]
    pub fn outbound(
        &mut self,
        tuple: &mut FiveTuple,
        guess: Option<usize>,
        ip: &mut [u8],
        csum_start: Option<usize>,
    ) -> Outcome {
        let inside = InsideKey::new(tuple.protocol, tuple.get(End::Source));
        let info = tuple.info(End::Source);
        if !tuple.has_port_at(End::Source) || !tuple.is_whole(ip) {
            return Err("not_translatable");
        }
        let outside = match guess.filter(|&slot| self.sessions.inside_of(slot) == Some(inside)) {
            Some(slot) => {
                self.permit_peer(slot, inside, info)?;
                self.sessions.record(slot, info, self.now);
                self.outside_of(slot)?
            }
            None => self.find_or_begin(info, inside)?,
        };
        tuple.set(End::Source, outside, ip, csum_start);
        // Two hosts may use one ID at once, and their fragments would then mix at the far end.
        let flags = u16::from(ip[6]) << 8 & (Ipv4::DONT_FRAGMENT | Ipv4::MORE_FRAGMENTS);
        if flags != Ipv4::DONT_FRAGMENT {
            set_id(self.next_ip_id, ip);
            // Each segment of a GSO super-frame will take an ID, and has at least 512 bytes.
            let segments = 1 + (ip.len() / 512) as u16 * u16::from(csum_start.is_some());
            self.next_ip_id = self.next_ip_id.wrapping_add(self.ip_id_step.wrapping_mul(segments));
        }
        Ok(())
    }

    #[inline(never)]
    fn find_or_begin(&mut self, info: PacketInfo, inside: InsideKey) -> Outcome<SocketAddrV4> {
        if let Some(outside) = self.forwarded_from(info.protocol, inside.end()) {
            return outside;
        }
        let hash = self.sessions.hash(inside);
        let slot = match self.sessions.find(inside, hash) {
            Some(slot) => slot,
            None if self.addresses.is_empty() => return Err("no_address"),
            None if info.protocol == Protocol::Tcp
                && info.flags & (Tcp::SYN | Tcp::RST) != Tcp::SYN =>
            {
                self.sessions.find_locked(inside, hash).ok_or("no_session")?
            }
            None => {
                let slot = self.sessions.begin(inside, hash, info, self.now)?;
                // A forward that was added during this batch would be hidden by the session.
                self.follow_forwards();
                if let Some(outside) = self.forwarded_from(info.protocol, inside.end()) {
                    self.sessions.end(inside);
                    return outside;
                }
                self.permit_peer(slot, inside, info)?;
                return self.outside_of(slot);
            }
        };
        self.permit_peer(slot, inside, info)?;
        self.sessions.record(slot, info, self.now);
        self.outside_of(slot)
    }

    /// Translates the destination. `slot` is what [`slot_at`](Self::slot_at) gave for it. A packet
    /// that is not `from_outside` is a hairpinned one, which is not filtered.
    #[inline(always)]
    pub fn inbound(
        &self,
        tuple: &mut FiveTuple,
        slot: Option<usize>,
        from_outside: bool,
        ip: &mut [u8],
        csum_start: Option<usize>,
    ) -> Outcome {
        if !tuple.has_port_at(End::Destination) || !tuple.is_whole(ip) {
            return Err("not_translatable");
        }
        let (inside, slot) = self.inside_of(tuple, End::Destination, slot)?;
        if let Some(slot) = slot {
            let info = tuple.info(End::Destination);
            if from_outside {
                self.check_peer(slot, inside, info, true)?;
            }
            self.sessions.record(slot, info, self.now);
        }
        tuple.set(End::Destination, inside, ip, csum_start);
        Ok(())
    }

    /// The inside end that the destination of a frame will become, if that is one of the NAT's addresses.
    /// For an ICMP error it is that of the packet which the error is about. Nothing is changed.
    pub fn destination_of(
        &self,
        frame: &[u8],
        from_outside: bool,
    ) -> Outcome<Option<SocketAddrV4>> {
        let Some(ip) = super::batch::ipv4(frame) else { return Ok(None) };
        if self.index_of(ip.destination()).is_none() {
            return if from_outside { Err("not_for_the_nat") } else { Ok(None) };
        }
        let packet = &frame[Ethernet::LEN..];
        let quoted = || FiveTuple::read(packet.get(ip.header_len() + Icmp::LEN..)?);
        let (tuple, end) = match FiveTuple::read(packet) {
            Some(tuple) => (tuple, End::Destination),
            None if ip.protocol() == protocol::ICMP => {
                (quoted().ok_or("not_translatable")?, End::Source)
            }
            None => return Err("not_translatable"),
        };
        if !tuple.has_port_at(end) {
            return Err("not_translatable");
        }
        let (inside, slot) = self.inside_of(&tuple, end, self.slot_at(&tuple, end))?;
        // A stranger's packet must not begin a connection in the firewall either.
        if from_outside && let Some(slot) = slot {
            self.check_peer(
                slot,
                inside,
                PacketInfo { outbound: false, ..tuple.info(end) },
                false,
            )?;
        }
        Ok(Some(inside))
    }

    /// The outside end of the port forward or the session that `inside` already has.
    fn existing_outside(&self, protocol: Protocol, inside: SocketAddrV4) -> Outcome<SocketAddrV4> {
        if let Some(outside) = self.forwarded_from(protocol, inside) {
            return outside;
        }
        let inside = InsideKey::new(protocol, inside);
        let slot = self.sessions.find_locked(inside, self.sessions.hash(inside));
        self.outside_of(slot.ok_or("no_session")?)
    }

    /// Translates an ICMP error, and the packet that it quotes (RFC 5508 §4). It changes no session.
    #[cold]
    pub fn error(&self, outbound: bool, from_outside: bool, ip: &mut [u8]) -> Outcome {
        let start = Ipv4::view(ip)
            .filter(|ip| ip.protocol() == protocol::ICMP)
            .ok_or("not_translatable")?
            .header_len();
        let (header, message) = ip.split_at_mut_checked(start).ok_or("not_translatable")?;
        // Destination unreachable, time exceeded and parameter problem.
        if !Icmp::view(message).is_some_and(|icmp| matches!(icmp.kind(), 3 | 11 | 12)) {
            return Err("not_translatable");
        }
        let has_valid_checksum = sum(message) == 0xffff;
        let quoted = &mut message[Icmp::LEN..];
        let mut tuple = FiveTuple::read(quoted).ok_or("not_translatable")?;
        if !has_valid_checksum
            || Ipv4::view(quoted).is_none_or(|ip| sum(&quoted[..ip.header_len()]) != 0xffff)
        {
            return Err("bad_checksum");
        }
        // The quoted packet went the other way.
        let end = if outbound { End::Destination } else { End::Source };
        let new = if outbound {
            self.existing_outside(tuple.protocol, tuple.get(end))?
        } else {
            let (inside, slot) = self.inside_of(&tuple, end, self.slot_at(&tuple, end))?;
            if from_outside && let Some(slot) = slot {
                // The error must be about a packet to one of the session's peers.
                let as_reply = PacketInfo { outbound: false, flags: 0, ..tuple.info(end) };
                self.check_peer(slot, inside, as_reply, false)?;
            }
            inside
        };
        if !tuple.has_port_at(end) {
            return Err("not_translatable");
        }
        tuple.set(end, new, quoted, None);
        set_address(end.other(), *new.ip(), header);
        message[2..4].fill(0);
        let checksum = !sum(message);
        message[2..4].copy_from_slice(&checksum.to_be_bytes());
        Ok(())
    }
}
