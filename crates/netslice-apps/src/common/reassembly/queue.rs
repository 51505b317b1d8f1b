//! Putting outer packets together again (RFC 791, RFC 8200 §4.5). Their ICV finds any mix-up.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{checksum, ether_type, protocol};
use netslice::{Context, Frame, Time};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// The length of IPv6's Fragment header.
pub const FRAGMENT_HEADER: usize = 8;

pub const MAX_FRAGMENTS: usize = 256;
pub const MAX_LARGE: usize = 8;
const LONGEST_SMALL: usize = 1792;
const PATIENCE: Duration = Duration::from_secs(1);

/// What a fragment's headers say.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The source, the ID and the protocol.
    pub datagram: (IpAddr, u32, u8),
    offset: usize,
    is_last: bool,
    /// Where its data starts in the frame.
    start: usize,
}

impl Piece {
    /// `None` for a frame that is whole.
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(Ethernet::LEN..)?;
        if Ethernet::view(frame)?.ether_type() == ether_type::IPV4 {
            let ip = Ipv4::view(packet)
                .filter(|ip| ip.fragment() & 0x3fff != 0 && ip.header_len() <= packet.len())?;
            let offset = ip.fragment_offset();
            let is_last = ip.fragment() & Ipv4::MORE_FRAGMENTS == 0;
            let datagram = (ip.source().into(), ip.id().into(), ip.protocol());
            return Some(Piece {
                datagram,
                offset,
                is_last,
                start: Ethernet::LEN + ip.header_len(),
            });
        }
        let ip = Ipv6::view(packet).filter(|ip| ip.next_header() == protocol::IPV6_FRAGMENT)?;
        let &[next, _, high, low, id @ ..] =
            packet[Ipv6::LEN..].first_chunk::<FRAGMENT_HEADER>()?;
        let datagram = (ip.source().into(), u32::from_be_bytes(id), next);
        let offset = u16::from_be_bytes([high, low & !7]).into();
        Some(Piece {
            datagram,
            offset,
            is_last: low & 1 == 0,
            start: Ethernet::LEN + Ipv6::LEN + FRAGMENT_HEADER,
        })
    }
}

/// Oldest first.
pub struct Reassembly(VecDeque<(Piece, Time, Frame)>);

impl Reassembly {
    pub fn new() -> Self {
        Reassembly(VecDeque::with_capacity(MAX_FRAGMENTS))
    }

    /// Returns the whole packet once it is there, and the length of its longest fragment.
    pub fn add(&mut self, piece: Piece, frame: Frame, cx: &mut Context) -> Option<(Frame, usize)> {
        let is_large = |frame: &Frame| frame.len() > LONGEST_SMALL;
        let is_full = |all: &Self| {
            all.0.len() == MAX_FRAGMENTS
                || is_large(&frame)
                    && all.0.iter().filter(|held| is_large(&held.2)).count() == MAX_LARGE
        };
        while let Some((.., oldest)) = is_full(self).then(|| self.0.pop_front()).flatten() {
            cx.discard(oldest, "incomplete");
        }
        self.0.push_back((piece, cx.now(), frame));
        cx.wake_at(cx.now() + PATIENCE);

        let own = self.0.iter().filter(|(other, ..)| other.datagram == piece.datagram);
        let (last, _, frame) = own.clone().find(|(piece, ..)| piece.is_last)?;
        let len = last.offset + frame.len() - last.start;
        let have: usize = own.clone().map(|(piece, _, frame)| frame.len() - piece.start).sum();
        if have < len {
            return None;
        }
        let longest = own.clone().map(|(.., frame)| frame.len() - Ethernet::LEN).max()?;
        let whole = (have == len).then(|| Self::join(own, len, cx)).flatten();
        for _ in 0..self.0.len() {
            match self.0.pop_front()? {
                other if other.0.datagram != piece.datagram => self.0.push_back(other),
                (.., frame) if whole.is_some() => cx.consume(frame),
                (.., frame) => cx.discard(frame, "bad_fragment"),
            }
        }
        whole.map(|whole| (whole, longest))
    }

    fn join<'held>(
        pieces: impl Iterator<Item = &'held (Piece, Time, Frame)> + Clone,
        len: usize,
        cx: &mut Context,
    ) -> Option<Frame> {
        let (piece, _, first) = pieces.clone().find(|(piece, ..)| piece.offset == 0)?;
        let ipv6 = piece.datagram.0.is_ipv6();
        let headers = Ethernet::LEN + if ipv6 { Ipv6::LEN } else { Ipv4::LEN };
        let field = u16::try_from(len + if ipv6 { 0 } else { Ipv4::LEN }).ok()?;
        if pieces.clone().any(|(piece, _, frame)| piece.offset + frame.len() - piece.start > len) {
            return None;
        }
        let mut whole = cx.alloc_like(first, headers + len)?;
        // Overlaps leave a gap, which must not show what the buffer held.
        whole.fill(0);
        whole[..headers].copy_from_slice(&first[..headers]);
        for (piece, _, frame) in pieces {
            whole[headers + piece.offset..][..frame.len() - piece.start]
                .copy_from_slice(&frame[piece.start..]);
        }
        let header = &mut whole[Ethernet::LEN..headers];
        if let Some(ip) = Ipv6::view_mut(header) {
            ip.set_payload_len(field).set_next_header(piece.datagram.2);
        } else if let Some(ip) = Ipv4::view_mut(header) {
            ip.set_version_and_len(0x45).set_total_len(field).set_fragment(0).set_checksum(0);
            ip.set_checksum(!checksum::sum(ip.bytes()));
        }
        Some(whole)
    }

    /// Gives up what is too old at `now`.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        while let Some((_, since, _)) = self.0.front() {
            if now.since(*since) < PATIENCE {
                return cx.wake_at(*since + PATIENCE);
            }
            self.0.pop_front().into_iter().for_each(|(.., frame)| cx.discard(frame, "incomplete"));
        }
    }
}
