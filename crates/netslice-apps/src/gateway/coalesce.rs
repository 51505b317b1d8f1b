//! Joining a run of TCP segments into the super-frame that would be cut into just those.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::{Offload, checksum, protocol};
use netslice::{Batch, Context, Frame};

const LONGEST: usize = 65_000;

#[inline]
fn may_be_bulk_tcp(frame: &[u8]) -> bool {
    frame.len() > 256 && frame[if frame[12] == 0x08 { 23 } else { 20 }] == protocol::TCP
}

/// Where TCP and its payload start, in a frame of data that nothing will fragment.
#[inline]
fn plain(frame: &Frame) -> Option<(usize, usize)> {
    let packet = frame
        .packet()
        .ok()
        .filter(|packet| frame.offload().is_none() && !packet.payload().is_empty())?;
    let transport = packet.transport_offset();
    let payload = packet.payload_offset();
    let is_plain = match packet.ipv4() {
        Some(ip) => ip.fragment() == Ipv4::DONT_FRAGMENT && transport == Ethernet::LEN + Ipv4::LEN,
        None => transport == Ethernet::LEN + Ipv6::LEN,
    };
    let is_data = packet.tcp()?.flags() & !Tcp::PSH == Tcp::ACK
        && payload + packet.payload().len() == frame.len();
    // The super-frame's checksums are made anew, which must not repair a wrong one.
    (is_plain && is_data && packet.checksums_are_valid()).then_some((transport, payload))
}

/// Whether `next` comes right after `last`, and is the same in all that segments share.
#[inline]
fn follows(last: &Frame, next: &Frame, (transport, payload): (usize, usize)) -> bool {
    let [Some(before), Some(after)] =
        [last, next].map(|frame| Tcp::view(frame.get(transport..payload)?))
    else {
        return false;
    };
    let ip = if transport == Ethernet::LEN + Ipv4::LEN {
        [12..16, 20..24, 26..38]
    } else {
        [12..18, 20..22, 22..58]
    };
    let tcp =
        [transport + 8..transport + 13, transport + 14..transport + 16, transport + 18..payload];
    before.flags() == Tcp::ACK
        && after.sequence() == before.sequence().wrapping_add((last.len() - payload) as u32)
        && ip.into_iter().chain(tcp).all(|range| last[range.clone()] == next[range])
}

/// How many frames at the front make one super-frame, and their layout.
fn run(frames: &[Frame]) -> Option<(usize, (usize, usize))> {
    // The cheap test first, since most frames that are not in a run differ in length.
    let [first, second, ..] = frames else { return None };
    let layout =
        (second.len() <= first.len() && may_be_bulk_tcp(first)).then(|| plain(first))??;
    let continues = |pair: &&[Frame]| {
        pair[0].len() == first.len()
            && pair[1].len() <= first.len()
            && follows(&pair[0], &pair[1], layout)
            && plain(&pair[1]) == Some(layout)
    };
    let more = frames
        .windows(2)
        .take((LONGEST / first.len()).saturating_sub(1))
        .take_while(continues)
        .count();
    (more > 0).then_some((1 + more, layout))
}

fn join(
    segments: &[Frame],
    (transport, payload): (usize, usize),
    cx: &mut Context,
) -> Option<Frame> {
    let first = segments.first()?;
    let last = segments.last()?;
    let size = first.len() - payload;
    let len = payload + segments.iter().map(|frame| frame.len() - payload).sum::<usize>();
    let mut whole = cx.alloc_like(first, len)?;
    whole[..payload].copy_from_slice(&first[..payload]);
    whole[payload..]
        .chunks_mut(size)
        .zip(segments)
        .for_each(|(to, from)| to.copy_from_slice(&from[payload..]));
    let (header, body) = whole[Ethernet::LEN..].split_at_mut(transport - Ethernet::LEN);
    let addresses = if let Some(ip) = Ipv6::view_mut(header) {
        ip.set_payload_len(body.len() as u16);
        header[8..].split_at(16)
    } else {
        let ip =
            Ipv4::view_mut(header)?.set_total_len((len - Ethernet::LEN) as u16).set_checksum(0);
        ip.set_checksum(!checksum::sum(ip.bytes()));
        header[12..].split_at(4)
    };
    let pseudo = checksum::pseudo_header(addresses.0, addresses.1, protocol::TCP, body.len());
    Tcp::view_mut(body)?.set_flags(last[transport + 13]).set_checksum(pseudo);
    whole.set_offload(
        Offload::unfinished(transport as u16, Tcp::CHECKSUM_AT as u16)
            .with_segment_size(size as u16),
    );
    Some(whole)
}

/// `spare` is empty, and is left so.
pub fn coalesce(batch: &mut Batch, spare: &mut Batch, cx: &mut Context) {
    if !batch.iter().any(|frame| may_be_bulk_tcp(frame)) {
        return;
    }
    let mut frames = batch.drain();
    while !frames.as_slice().is_empty() {
        let found = run(frames.as_slice());
        let count = found.map_or(1, |(count, _)| count);
        match found.and_then(|(count, layout)| join(&frames.as_slice()[..count], layout, cx)) {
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
