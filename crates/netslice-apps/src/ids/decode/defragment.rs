//! The detector's policy for IP reassembly: where fragments overlap, the first to arrive wins, and
//! the original fragments are kept so that they can be forwarded unchanged.

use crate::common::reassembly::{self, Fragment, HeldFragment};
use crate::ids::table::Entry;
use crate::ids::table::eviction::Worth;
use crate::ids::{IdsShared, network};
use netslice::wire::header::{Ipv4, Ipv6};
use netslice::wire::{FlowKey, ether_type, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;
use std::time::Duration;

/// The most fragments that all replicas together hold.
pub const MAX_FRAGMENTS: usize = 4096;
pub const MAX_PER_DATAGRAM: usize = 1024;
/// The IPv6 extension headers that may precede a Fragment header: hop-by-hop options, routing and
/// destination options.
const BEFORE_FRAGMENT: [u8; 3] = [0, 43, 60];

/// Returns `None` unless `frame` is a fragment, and has all the data that its headers announce.
pub fn parse(frame: &[u8]) -> Option<Fragment> {
    let (kind, network) = network::header(frame)?;
    let fragment = if kind == ether_type::IPV4 {
        parse_ipv4(frame, network)?
    } else {
        parse_ipv6(frame, network)?
    };
    let is_complete = frame.get(fragment.data.clone()).is_some();
    is_complete.then_some(fragment)
}

fn parse_ipv4(frame: &[u8], network: usize) -> Option<Fragment> {
    let fragment = Fragment::of_ipv4(frame, network)?;
    let has_whole_header = fragment.data.start >= network + Ipv4::LEN;
    has_whole_header.then_some(fragment)
}

/// Walks the extension headers to the first Fragment header that is not atomic.
fn parse_ipv6(frame: &[u8], network: usize) -> Option<Fragment> {
    let mut next_header = Ipv6::view(frame.get(network..)?)?.next_header();
    let mut at = network + Ipv6::LEN;
    loop {
        if next_header == protocol::IPV6_FRAGMENT {
            let fragment = Fragment::of_ipv6(frame, network, at)?;
            if !fragment.is_atomic() {
                return Some(fragment);
            }
            next_header = fragment.protocol;
            at = fragment.data.start;
        } else if BEFORE_FRAGMENT.contains(&next_header) {
            let &[following, words] = frame.get(at..)?.first_chunk()?;
            next_header = following;
            at += 8 * (usize::from(words) + 1);
        } else {
            return None;
        }
    }
}

/// The key of a fragment's datagram, with the ID in the place of the two ports. In IPv6 the
/// protocol is not part of it (RFC 8200 §4.5). The `depth` in tunnels changes it.
pub fn datagram_key(fragment: &Fragment, depth: u8) -> FlowKey {
    let protocol = if fragment.source.is_ipv4() { fragment.protocol } else { 0 };
    let protocol = protocol.wrapping_add(depth.wrapping_mul(29));
    let source = (fragment.source, (fragment.id >> 16) as u16);
    let destination = (fragment.destination, fragment.id as u16);
    FlowKey::new(protocol, source.into(), destination.into())
}

/// The fragments of one datagram that have arrived so far.
#[derive(Default)]
pub struct Datagram {
    /// The fragments, in order of arrival.
    pub fragments: Vec<HeldFragment>,
    /// The frames of the tunnels that they came in.
    carriers: Vec<Frame>,
    /// How many bytes from the start of the payload have arrived without a hole.
    covered: usize,
    weight: usize,
}

/// A datagram after reassembly.
pub struct Joined {
    pub frame: Frame,
    /// Whether any fragment contradicts the datagram's bytes or its length.
    pub has_conflict: bool,
}

impl Entry for Datagram {
    /// All datagrams are worth the same, so the sample only has to show a host with more than its
    /// share.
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
    /// The length of the payload, once the last fragment has arrived.
    fn len(&self) -> Option<usize> {
        let last = self.fragments.iter().find(|held| held.header.is_last)?;
        Some(last.header.span().end)
    }

    /// Gives up its frames, and their room. The fragments get `marks`.
    pub fn release(self, marks: u32, shared: &IdsShared) -> impl Iterator<Item = Frame> + use<> {
        shared.fragments.give_back_weight(self.weight);
        let fragments =
            self.fragments.into_iter().map(move |HeldFragment { mut frame, .. }| {
                frame.set_mark(frame.mark() | marks);
                frame
            });
        self.carriers.into_iter().chain(fragments)
    }

    /// Adds a fragment and its `carriers`, which together have `weight`. Returns whether the datagram is now complete.
    pub fn add(
        &mut self,
        header: Fragment,
        frame: Frame,
        carriers: &mut Vec<Frame>,
        weight: usize,
    ) -> bool {
        self.weight += weight;
        self.carriers.append(carriers);
        self.fragments.push(HeldFragment { header, frame });
        let spans = self.fragments.iter().map(|held| held.header.span());
        while let Some(next) = spans.clone().find(|span| span.contains(&self.covered)) {
            self.covered = next.end;
        }
        self.len().is_some_and(|len| self.covered >= len)
    }

    pub fn join(&self, cx: &mut Context) -> Option<Joined> {
        let len = self.len()?;
        let first = self.fragments.iter().find(|held| held.header.offset == 0)?;
        let newest = &self.fragments.last()?.frame;
        // The oldest fragment is copied last, so that it wins an overlap.
        let frame = reassembly::join(first, self.fragments.iter().rev(), len, newest, cx)?;
        let payload = &frame[frame.len() - len..];
        let has_conflict = self.fragments.iter().any(|held| {
            let span = held.header.span();
            let ends_elsewhere = held.header.is_last && span.end != len;
            ends_elsewhere || payload.get(span) != Some(held.data())
        });
        Some(Joined { frame, has_conflict })
    }
}
