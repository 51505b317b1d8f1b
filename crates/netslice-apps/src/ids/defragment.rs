//! Putting IP datagrams together (RFC 791, RFC 8200 §4.5). Where fragments overlap, the first wins.

use super::eviction::Worth;
use super::memory::Held;
use super::network;
use super::table::Entry;
use netslice::wire::header::{Ipv4, Ipv6};
use netslice::wire::{FlowKey, checksum, ether_type, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

pub const MAX_HELD: usize = 4096;
pub const MAX_PIECES: usize = 1024;
/// Hop-by-hop options, routing and destination options.
const BEFORE_FRAGMENT: [u8; 3] = [0, 43, 60];

/// What a fragment's headers say.
pub struct Piece {
    network: usize,
    is_ipv6: bool,
    protocol: u8,
    offset: usize,
    is_last: bool,
    /// In the frame.
    data: Range<usize>,
}

fn key(protocol: u8, [from, to]: [IpAddr; 2], id: u32) -> FlowKey {
    FlowKey::new(protocol, (from, (id >> 16) as u16).into(), (to, id as u16).into())
}

impl Piece {
    /// With the key of its datagram. `None` unless it is a fragment, and all of that is there.
    pub fn of(frame: &[u8]) -> Option<(FlowKey, Self)> {
        let (kind, network) = network::header(frame)?;
        let (key, piece) = if kind == ether_type::IPV4 {
            let ip = Ipv4::view(frame.get(network..)?).filter(|ip| ip.header_len() >= Ipv4::LEN)?;
            let protocol = ip.protocol();
            let offset = ip.fragment_offset();
            let is_last = ip.fragment() & Ipv4::MORE_FRAGMENTS == 0;
            let data = network + ip.header_len()..network + usize::from(ip.total_len());
            (
                key(protocol, [ip.source(), ip.destination()].map(IpAddr::V4), ip.id().into()),
                Piece { network, is_ipv6: false, protocol, offset, is_last, data },
            )
        } else {
            let ip = Ipv6::view(frame.get(network..)?).filter(|_| kind == ether_type::IPV6)?;
            let mut next = ip.next_header();
            let mut at = network + Ipv6::LEN;
            loop {
                let &[after, words, high, low, id @ ..] = frame.get(at..)?.first_chunk::<8>()?;
                let offset = u16::from_be_bytes([high, low & !7]).into();
                let is_last = low & 1 == 0;
                match next {
                    protocol::IPV6_FRAGMENT if offset == 0 && is_last => {
                        next = after;
                        at += 8;
                    }
                    protocol::IPV6_FRAGMENT => {
                        let data = at + 8..network + Ipv6::LEN + usize::from(ip.payload_len());
                        let key = key(
                            0,
                            [ip.source(), ip.destination()].map(IpAddr::V6),
                            u32::from_be_bytes(id),
                        );
                        break (
                            key,
                            Piece {
                                network,
                                is_ipv6: true,
                                protocol: after,
                                offset,
                                is_last,
                                data,
                            },
                        );
                    }
                    _ if BEFORE_FRAGMENT.contains(&next) => {
                        next = after;
                        at += 8 * (usize::from(words) + 1);
                    }
                    _ => return None,
                }
            }
        };
        let is_fragment = piece.offset > 0 || !piece.is_last;
        (is_fragment && frame.get(piece.data.clone()).is_some()).then_some((key, piece))
    }

    fn place(&self) -> Range<usize> {
        self.offset..self.offset + self.data.len()
    }
}

#[derive(Default)]
pub struct Datagram {
    /// In the order of their coming.
    pub pieces: Vec<(Piece, Frame)>,
    /// The bytes from the start that have come without a gap.
    covered: usize,
    weight: usize,
}

impl Entry for Datagram {
    /// All are worth the same, so the sample only has to show a host with more than its share.
    const DRAWS: usize = 16;

    fn worth(&self, _: Duration) -> Worth {
        Worth::Confirmed
    }

    fn owner(&self, key: &FlowKey) -> IpAddr {
        key.source().ip()
    }

    fn weight(&self) -> usize {
        self.weight
    }
}

impl Datagram {
    fn len(&self) -> Option<usize> {
        self.pieces.iter().find(|(piece, _)| piece.is_last).map(|(piece, _)| piece.place().end)
    }

    /// Returns whether it is complete.
    pub fn add(&mut self, piece: Piece, frame: Frame) -> bool {
        self.weight += Held::weight(&frame);
        self.pieces.push((piece, frame));
        let places = || self.pieces.iter().map(|(piece, _)| piece.place());
        while let Some(next) = places().find(|place| place.contains(&self.covered)) {
            self.covered = next.end;
        }
        self.len().is_some_and(|len| self.covered >= len)
    }

    /// The whole packet, and whether all fragments agree with it.
    pub fn join(&self, cx: &mut Context) -> Option<(Frame, bool)> {
        let len = self.len()?;
        let (first, frame) = self.pieces.iter().find(|(piece, _)| piece.offset == 0)?;
        let ipv6 = first.is_ipv6;
        let start = first.network + if ipv6 { Ipv6::LEN } else { Ipv4::LEN };
        let field = u16::try_from(len + if ipv6 { 0 } else { Ipv4::LEN }).ok()?;
        let mut whole = cx.alloc_like(&self.pieces.last()?.1, start + len)?;
        let (headers, body) = whole.split_at_mut(start);
        headers.copy_from_slice(&frame[..start]);
        for (piece, frame) in self.pieces.iter().rev() {
            let place = body.get_mut(piece.offset..).unwrap_or_default();
            place.iter_mut().zip(&frame[piece.data.clone()]).for_each(|(to, from)| *to = *from);
        }
        let agrees = |(piece, frame): &(Piece, Frame)| {
            body.get(piece.place()) == Some(&frame[piece.data.clone()])
                && (!piece.is_last || piece.place().end == len)
        };
        let agrees = self.pieces.iter().all(agrees);
        if let Some(ip) = Ipv6::view_mut(&mut headers[first.network..]) {
            ip.set_payload_len(field).set_next_header(first.protocol);
        } else if let Some(ip) = Ipv4::view_mut(&mut headers[first.network..]) {
            ip.set_version_and_len(0x45).set_total_len(field).set_fragment(0).set_checksum(0);
            ip.set_checksum(!checksum::sum(ip.bytes()));
        }
        Some((whole, agrees))
    }
}
