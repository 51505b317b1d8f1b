//! Software GRO: merges consecutive decrypted TCP segments into one super-frame, which GSO would
//! split into exactly those segments again.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::{Offload, Packet, checksum, protocol};
use netslice::{Batch, Context, Frame};
use std::ops::Deref;

const MAX_SUPER_FRAME: usize = 65_000;

/// The bytes of a packet from its Ethernet header on, in a frame of their own or not.
pub trait Segment: Deref<Target = [u8]> {
    /// Whether the packet is as it would be on a wire.
    fn is_finished(&self) -> bool;
}

impl Segment for Frame {
    fn is_finished(&self) -> bool {
        self.offload().is_none()
    }
}

impl Segment for &[u8] {
    fn is_finished(&self) -> bool {
        true
    }
}

/// Leading segments that can be merged.
#[derive(Clone, Copy)]
pub struct Run {
    pub count: usize,
    offsets: Offsets,
}

/// The offsets of the TCP header and of the payload in a frame.
#[derive(Clone, Copy, PartialEq)]
struct Offsets {
    transport: usize,
    payload: usize,
}

/// A cheap first test, by the length and the IP protocol field.
#[inline]
fn may_be_bulk_tcp(frame: &[u8]) -> bool {
    frame.len() > 256 && frame[if frame[12] == 0x08 { 23 } else { 20 }] == protocol::TCP
}

/// The offsets of a data segment that can be merged: it has no IP options, cannot be fragmented,
/// and has only the ACK and PSH flags.
#[inline]
fn mergeable(frame: &impl Segment) -> Option<Offsets> {
    let packet = Packet::parse(&**frame).ok()?;
    if !frame.is_finished() || packet.payload().is_empty() {
        return None;
    }
    let transport = packet.transport_offset();
    let payload = packet.payload_offset();
    let is_plain = match packet.ipv4() {
        Some(ip) => ip.fragment() == Ipv4::DONT_FRAGMENT && transport == Ethernet::LEN + Ipv4::LEN,
        None => transport == Ethernet::LEN + Ipv6::LEN,
    };
    let is_data = packet.tcp()?.flags() & !Tcp::PSH == Tcp::ACK
        && payload + packet.payload().len() == frame.len();
    // The checksums are recomputed after merging, which must not repair a wrong one.
    (is_plain && is_data && packet.checksums_are_valid()).then_some(Offsets { transport, payload })
}

/// Whether `next` continues `last`, with the same values in every field that GSO copies.
#[inline]
fn follows(last: &[u8], next: &[u8], Offsets { transport, payload }: Offsets) -> bool {
    let Some(before) = last.get(transport..payload).and_then(Tcp::view) else { return false };
    let Some(after) = next.get(transport..payload).and_then(Tcp::view) else { return false };
    // These are the bytes from the EtherType to the TCP ports, without lengths, ID and checksum.
    let ip = if transport == Ethernet::LEN + Ipv4::LEN {
        [12..16, 20..24, 26..38]
    } else {
        [12..18, 20..22, 22..58]
    };
    // These are the acknowledgement number, data offset, window, urgent pointer and options.
    let tcp =
        [transport + 8..transport + 13, transport + 14..transport + 16, transport + 18..payload];
    before.flags() == Tcp::ACK
        && after.sequence() == before.sequence().wrapping_add((last.len() - payload) as u32)
        && ip.into_iter().chain(tcp).all(|range| last[range.clone()] == next[range])
}

/// The leading frames that can be merged, if there are at least two.
pub fn leading_run<S: Segment>(frames: &[S]) -> Option<Run> {
    // The lengths are compared first, since that rules out most frames cheaply.
    let [first, second, ..] = frames else { return None };
    if second.len() > first.len() || !may_be_bulk_tcp(first) {
        return None;
    }
    let offsets = mergeable(first)?;
    let continues = |pair: &&[S]| {
        pair[0].len() == first.len()
            && pair[1].len() <= first.len()
            && follows(&pair[0], &pair[1], offsets)
            && mergeable(&pair[1]) == Some(offsets)
    };
    let more = frames
        .windows(2)
        .take((MAX_SUPER_FRAME / first.len()).saturating_sub(1))
        .take_while(continues)
        .count();
    (more > 0).then_some(Run { count: 1 + more, offsets })
}

impl Run {
    /// Copies the run from `frames` into one super-frame with a partial checksum, which gets the port
    /// and the mark of `original`.
    pub fn merge(
        self,
        frames: &[impl Segment],
        original: &Frame,
        cx: &mut Context,
    ) -> Option<Frame> {
        let Offsets { transport, payload } = self.offsets;
        let segments = frames.get(..self.count)?;
        let first = segments.first()?;
        let last = segments.last()?;
        let size = first.len() - payload;
        let len = payload + segments.iter().map(|frame| frame.len() - payload).sum::<usize>();
        let mut whole = cx.alloc_like(original, len)?;
        whole[..payload].copy_from_slice(&first[..payload]);
        for (to, from) in whole[payload..].chunks_mut(size).zip(segments) {
            to.copy_from_slice(&from[payload..]);
        }
        let (header, body) = whole[Ethernet::LEN..].split_at_mut(transport - Ethernet::LEN);
        let (source, destination) = if let Some(ip) = Ipv6::view_mut(header) {
            ip.set_payload_len(body.len() as u16);
            header[8..].split_at(16)
        } else {
            let ip =
                Ipv4::view_mut(header)?.set_total_len((len - Ethernet::LEN) as u16).set_checksum(0);
            ip.set_checksum(!checksum::sum(ip.bytes()));
            header[12..].split_at(4)
        };
        let pseudo = checksum::pseudo_header(source, destination, protocol::TCP, body.len());
        Tcp::view_mut(body)?.set_flags(last[transport + 13]).set_checksum(pseudo);
        whole.set_offload(
            Offload::unfinished(transport as u16, Tcp::CHECKSUM_AT as u16)
                .with_segment_size(size as u16),
        );
        Some(whole)
    }
}

/// Merges the runs in `batch`. `spare` is scratch space, which must be empty and is left empty.
pub fn coalesce(batch: &mut Batch, spare: &mut Batch, cx: &mut Context) {
    if !batch.iter().any(|frame| may_be_bulk_tcp(frame)) {
        return;
    }
    let mut frames = batch.drain();
    while let rest @ [first, ..] = frames.as_slice() {
        let run = leading_run(rest);
        let count = run.map_or(1, |run| run.count);
        match run.and_then(|run| run.merge(rest, first, cx)) {
            Some(whole) => {
                frames.by_ref().take(count).for_each(|segment| cx.consume(segment));
                spare.push(whole);
            }
            None => frames.by_ref().take(count).for_each(|frame| spare.push(frame)),
        }
    }
    drop(frames);
    batch.append(spare);
}
