//! Encrypts a run of packets straight into UDP super-frames (GSO).
//!
//! Each segment of such a frame is one ordinary ESP packet, so the wire does not show the
//! difference. But the kernel handles up to 64 of them for the cost of one.

use super::IpIds;
use crate::common::esp::{Outbound, Plaintext};
use crate::gateway::outer::{OuterHeaders, inner_protocol};
use netslice::wire::Segments;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame};

/// The most segments that Linux takes in one UDP super-frame before version 6.9.
const MAX_SEGMENTS: usize = 64;
/// Linux segments a longer frame in software.
const MAX_FRAME: usize = 0xffff;

/// One packet to encrypt: a frame, or a segment of a super-frame.
#[derive(Clone)]
struct InnerPacket<'run> {
    frame: &'run Frame,
    segments: Option<Segments<'run>>,
    index: usize,
}

impl InnerPacket<'_> {
    /// The packet's length, without the Ethernet header.
    #[inline]
    fn len(&self) -> usize {
        let frame_len = self.segments.as_ref().map_or(self.frame.len(), |it| it.len_of(self.index));
        frame_len - Ethernet::LEN
    }

    #[inline]
    fn traffic_class(&self) -> u8 {
        inner_protocol(self.frame).1
    }

    /// Writes the packet into its place in the ESP packet `esp`.
    #[inline]
    fn write<'esp>(&self, esp: &'esp mut [u8], header_len: usize) -> Plaintext<'esp> {
        let len = self.len();
        // The Ethernet header lands where the ESP header will be.
        let place = &mut esp[header_len - Ethernet::LEN..header_len + len];
        match &self.segments {
            Some(segments) => segments.write(self.index, place),
            None => place.copy_from_slice(self.frame),
        }
        Plaintext { bytes: esp, len, next_header: inner_protocol(self.frame).0 }
    }
}

fn inner_packets(run: &[Frame]) -> impl Iterator<Item = InnerPacket<'_>> + Clone {
    run.iter().flat_map(|frame| {
        let segments = Segments::new(frame, frame.offload()).ok();
        let count = segments.as_ref().map_or(1, Segments::count);
        (0..count).map(move |index| InnerPacket { frame, segments: segments.clone(), index })
    })
}

/// The ESP packets that go in one frame.
struct Group {
    count: usize,
    /// The length of each but the last, which may be shorter.
    segment_size: usize,
    total_len: usize,
    traffic_class: u8,
}

/// Makes the frames of one SA.
pub struct SuperFrameWriter<'a> {
    pub sa: &'a mut Outbound,
    pub outer: &'a OuterHeaders,
    pub ids: &'a mut IpIds,
    /// A longer outer packet has to be fragmented, so it gets a frame of its own.
    pub mtu: usize,
}

impl SuperFrameWriter<'_> {
    /// The group of `first` and as many of the packets that follow it as fit.
    fn group<'run>(
        &self,
        first: &InnerPacket<'run>,
        following: impl Iterator<Item = InnerPacket<'run>>,
    ) -> Group {
        let cipher = self.sa.cipher();
        let segment_size = cipher.packet_len(first.len());
        let traffic_class = first.traffic_class();
        let mut group = Group { count: 1, segment_size, total_len: segment_size, traffic_class };
        if self.outer.len() + segment_size > Ethernet::LEN + self.mtu {
            return group;
        }
        for packet in following.take(MAX_SEGMENTS - 1) {
            let len = cipher.packet_len(packet.len());
            let fits = len <= segment_size && self.outer.len() + group.total_len + len <= MAX_FRAME;
            if !fits || packet.traffic_class() != traffic_class {
                break;
            }
            group.count += 1;
            group.total_len += len;
            if len < segment_size {
                break;
            }
        }
        group
    }

    /// Encrypts all packets of `run` into new frames in `out`. Each frame of `run` must be a valid
    /// super-frame or have no offload state, and the SA must have a sequence number for each packet.
    pub fn write(&mut self, run: &[Frame], out: &mut Batch, cx: &mut Context) {
        let start = self.outer.len();
        let header_len = self.sa.cipher().header_len();
        let mut packets = inner_packets(run);
        loop {
            let mut following = packets.clone();
            let Some(first) = following.next() else { return };
            let mut group = self.group(&first, following);
            let mut frame = cx.alloc_like(first.frame, start + group.total_len);
            if frame.is_none() {
                // The large buffers are used up, but there may be small ones.
                group = Group { count: 1, total_len: group.segment_size, ..group };
                frame = cx.alloc_like(first.frame, start + group.total_len);
            }
            let Some(mut frame) = frame else {
                packets.next();
                cx.count_lost_copy();
                continue;
            };

            // The SA takes a few packets at a time, so each is encrypted while it is in the L1 cache.
            let places = frame[start..].chunks_mut(group.segment_size);
            self.sa.seal(places.zip(&mut packets).map(|(esp, it)| it.write(esp, header_len)));
            self.outer.write(&mut frame, group.traffic_class, self.ids.take(group.count));
            if group.count > 1 {
                self.outer.leave_to_gso(&mut frame, group.segment_size);
            } else {
                self.outer.finish(std::slice::from_mut(&mut frame));
            }
            frame.set_mark(0);
            out.push(frame);
        }
    }
}
