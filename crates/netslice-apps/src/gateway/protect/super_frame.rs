//! Decrypts the ESP packets of a UDP super-frame (GRO) where they lie, and joins the TCP segments
//! in them into super-frames again.

use super::EspReplica;
use super::inbound_sa::CurrentSa;
use super::receive::OuterPacket;
use crate::gateway::gro;
use netslice::{Batch, Context, Frame};

/// How many packets are decrypted before they are copied out.
const GROUP: usize = 64;
/// The length of the SPI and the sequence number, and the alignment of an ESP packet's length.
const ESP_HEADER: usize = 8;
const ESP_ALIGNMENT: usize = 4;

/// Whether all datagrams of `size` bytes in `payload` are ESP with the same SPI.
#[inline]
pub fn is_of_one_sa(payload: &[u8], size: usize) -> bool {
    let Some(spi) = payload.first_chunk::<4>().filter(|&&spi| spi != [0; 4]) else { return false };
    payload.chunks(size).all(|datagram| datagram.starts_with(spi))
}

/// The length of the ESP packets in a super-frame that has lost its offload state, as it does in
/// generic XDP. The second packet has the first one's SPI, and the next sequence number.
#[cold]
pub fn find_segment_size(payload: &[u8]) -> Option<usize> {
    let first = u64::from_be_bytes(*payload.first_chunk::<ESP_HEADER>()?);
    let second = first & !u64::from(u32::MAX) | u64::from((first as u32).wrapping_add(1));
    let mut offsets = (ESP_HEADER..payload.len()).step_by(ESP_ALIGNMENT);
    let size = offsets.find(|&at| payload[at..].starts_with(&second.to_be_bytes()))?;
    is_of_one_sa(payload, size).then_some(size)
}

/// Copies some of a super-frame's bytes into a frame of their own.
#[inline]
fn copy_out(bytes: &[u8], original: &Frame, cx: &mut Context) -> Option<Frame> {
    let Some(mut frame) = cx.alloc_like(original, bytes.len()) else {
        cx.count_lost_copy();
        return None;
    };
    frame.copy_from_slice(bytes);
    Some(frame)
}

impl EspReplica {
    /// Receives a frame whose payload is ESP packets of `size` bytes, all of the `current` SA.
    pub(super) fn receive_super_frame(
        &mut self,
        mut frame: Frame,
        outer: &OuterPacket,
        size: usize,
        current: &mut CurrentSa<'_>,
        cx: &mut Context,
    ) {
        frame.set_mark(current.mark);
        // Packets with the accelerator's header are not TCP yet.
        let coalesces = self.coalesces && !current.tunnel.tunnel.features.has_header();
        let end = outer.payload.end;
        let mut packets = outer.payload.clone().step_by(size).map(|at| at..end.min(at + size));
        while packets.len() > 0 {
            let mut inner = [const { 0..0 }; GROUP];
            let mut count = 0;
            for packet in packets.by_ref().take(GROUP) {
                match self.decrypt_and_track(&mut frame, outer, packet.clone(), current) {
                    Ok(Some(range)) => {
                        inner[count] = range;
                        count += 1;
                    }
                    Ok(None) => {}
                    Err(reason) => {
                        if let Some(refused) = copy_out(&frame[packet], &frame, cx) {
                            cx.discard(refused, reason);
                        }
                    }
                }
            }
            let inner = inner.map(|range| &frame[range]);
            copy_all(&inner[..count], coalesces, &frame, &mut self.opened, cx);
        }
        cx.consume(frame);
    }
}

/// Adds frames with `packets` to `out`.
fn copy_all(
    mut packets: &[&[u8]],
    coalesces: bool,
    original: &Frame,
    out: &mut Batch,
    cx: &mut Context,
) {
    while let Some(first) = packets.first() {
        let run = if coalesces { gro::leading_run(packets) } else { None };
        let count = run.map_or(1, |run| run.count);
        match run.and_then(|run| run.merge(packets, original, cx)) {
            Some(whole) => out.push(whole),
            None if count == 1 => {
                if let Some(frame) = copy_out(first, original, cx) {
                    out.push(frame);
                }
            }
            // The pool has no large buffer.
            None => copy_all(&packets[..count], false, original, out, cx),
        }
        packets = &packets[count..];
    }
}
