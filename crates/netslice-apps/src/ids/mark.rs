//! The bits of a frame's mark, in which each stage tells the next what it has learned.
//!
//! A *pseudo packet* is a frame that exists only to be inspected: a reassembled datagram, what a tunnel
//! carries, or the copy of an out-of-order segment. The real frames follow their pseudo packets, and inherit the
//! verdict on them.

use super::network;
use super::origin::Origin;
use crate::common::mix::mix;
use netslice::wire::ether_type;
use netslice::{Bucket, Context, Frame, Time};
use std::time::Duration;

/// The mask of a number: how many bytes at the start of the segment the stream already has. The
/// number saturates.
pub const OVERLAP_LEN: u32 = 0xffff;

// A frame that is not `IN_STREAM` has these in the place of that number.
/// The mask of a bucket's index.
const BUCKET: u32 = Bucket::COUNT as u32 - 1;
/// The frame goes to that bucket, and is dropped if the pseudo packets before it are.
pub const FOLLOWS_PSEUDO: u32 = 1 << 14;
/// Only its IP header is inspected, since it is a fragment or is damaged.
pub const HEADER_ONLY: u32 = 1 << 15;

/// The frame came from the second port.
pub const FROM_RIGHT: u32 = 1 << 16;
/// The frame is a pseudo packet, which is inspected and never forwarded.
pub const PSEUDO: u32 = 1 << 17;
/// The frame is the first of a run of pseudo packets, and so resets its bucket's verdict.
pub const FIRST_PSEUDO: u32 = 1 << 18;
/// The frame is not inspected, and takes the verdict on its bucket's latest pseudo packets.
pub const INHERITS_VERDICT: u32 = 1 << 19;
/// The frame passes without inspection, since it inherits from an empty run of pseudo packets.
pub const BYPASS: u32 = INHERITS_VERDICT | FIRST_PSEUDO;
/// The payload continues its stream.
pub const IN_STREAM: u32 = 1 << 20;
/// The rules for single packets have already seen this segment.
pub const STREAM_ONLY: u32 = 1 << 21;
/// The payload has no place in the stream, so it is inspected as a stream of its own.
pub const OUT_OF_STREAM: u32 = 1 << 22;
/// Bytes of the stream are missing before this segment.
pub const GAP: u32 = 1 << 23;
/// The packet belongs to a flow in the table of the reassembly stage.
pub const TRACKED: u32 = 1 << 24;
pub const TO_CLIENT: u32 = 1 << 25;
pub const ESTABLISHED: u32 = 1 << 26;
pub const BEGINS_FLOW: u32 = 1 << 27;
pub const BEGINS_DIRECTION: u32 = 1 << 28;
pub const ENDS_DIRECTION: u32 = 1 << 29;
pub const ENDS_FLOW: u32 = 1 << 30;
/// There was no room to keep the segment for inspection, so it must be dropped.
pub const NO_ROOM: u32 = 1 << 31;

// From decoding to reassembly, the frames of a run have these in the place of the flags above.
/// The mask of a number: one more than the replica that has sent the run.
pub const RUN_SENDER: u32 = 0x3ff << 21;
/// The frame is the last of its run.
pub const ENDS_RUN: u32 = 1 << 31;

/// The bits for a run of a pseudo packet and its followers that `replica` sends.
pub fn run_of(replica: usize) -> u32 {
    let shift = RUN_SENDER.trailing_zeros();
    (replica as u32 % (RUN_SENDER >> shift) + 1) << shift
}

/// The output of the detection stage by which a frame with these marks goes on.
#[inline]
pub fn output_of(marks: u32) -> usize {
    if marks & FROM_RIGHT == 0 { 1 } else { 2 }
}

/// Returns `flag` if `control` holds, and otherwise no bits.
#[inline(always)]
pub fn flag_if(control: bool, flag: u32) -> u32 {
    if control { flag } else { 0 }
}

/// The bits that send a frame after the pseudo packets of `bucket`.
pub fn following(bucket: Bucket) -> u32 {
    FOLLOWS_PSEUDO | bucket.index() as u32
}

/// Whether `marks` has `flag`, which is one of those that share the place of [`OVERLAP_LEN`].
#[inline]
pub fn has_low(marks: u32, flag: u32) -> bool {
    marks & (IN_STREAM | flag) == flag
}

/// The hash that chooses a frame's replica once it has been decoded.
#[inline]
pub fn steering_hash(frame: &mut Frame) -> u32 {
    let marks = frame.mark();
    if has_low(marks, FOLLOWS_PSEUDO) {
        return marks & BUCKET;
    }
    // Each depth has another bucket, so a packet in a tunnel cannot disturb a flow outside it.
    let origin = if marks & PSEUDO != 0 { Origin::split(frame).1 } else { None };
    let depth = origin.map_or(0, |origin| origin.depth);
    host_pair_hash(frame).wrapping_add(depth.into())
}

/// A symmetric hash of the two IP addresses. Unlike
/// [`Frame::flow_hash`], it also works on a fragment that is too short for its transport header.
#[inline]
pub fn host_pair_hash(frame: &mut Frame) -> u32 {
    let hash = || {
        let (kind, at) = network::header(frame)?;
        let ipv4 =
            |at: usize| Some(mix(u32::from_ne_bytes(*frame.get(at..)?.first_chunk()?).into()));
        let half = |at: usize| Some(u64::from_ne_bytes(*frame.get(at..)?.first_chunk()?));
        let ipv6 = |at: usize| Some(mix(mix(half(at)?) ^ half(at + 8)?));
        match kind {
            ether_type::IPV4 => Some(ipv4(at + 12)?.wrapping_add(ipv4(at + 16)?)),
            _ => Some(ipv6(at + 8)?.wrapping_add(ipv6(at + 24)?)),
        }
    };
    hash().unwrap_or(0) as u32
}

/// A clock that follows the packets' timestamps, which for a capture file lie in the past.
#[derive(Default)]
pub struct PacketClock {
    pub now: Time,
    /// The value of `now` at the last timer tick.
    ticked: Time,
}

impl PacketClock {
    const TICK: Duration = Duration::from_millis(250);

    #[inline]
    pub fn follow(&mut self, frames: &[Frame]) -> Time {
        if let Some(frame) = frames.last() {
            self.now = self.now.max(frame.timestamp());
        }
        self.now
    }

    /// Called from a stage's timer. Advances the clock if no packet has done so since the last
    /// tick.
    pub fn tick(&mut self, cx: &mut Context) -> Time {
        if self.now == self.ticked {
            self.now += Self::TICK;
        }
        self.ticked = self.now;
        cx.wake_at(cx.now() + Self::TICK);
        self.now
    }
}
