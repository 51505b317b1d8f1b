//! What the stages tell each other in a frame's mark, and how they share out flows.

use super::network;
use crate::common::mix::mix;
use netslice::wire::ether_type;
use netslice::{Context, Frame, Time};
use std::time::Duration;

/// How far the segment starts before the first byte that is new.
pub const BEHIND: u32 = 0xffff;
/// It came from the second port.
pub const FROM_RIGHT: u32 = 1 << 16;
/// It was made for inspection, and does not go on.
pub const SHADOW: u32 = 1 << 17;
/// It is the first of the shadows that decide about the next settled frames of its bucket.
pub const OPENS: u32 = 1 << 18;
/// Its shadows have been inspected in its place. With [`OPENS`] it has none, and passes.
pub const SETTLED: u32 = 1 << 19;
/// Its payload is the next of its stream.
pub const IN_STREAM: u32 = 1 << 20;
/// It has been seen as a packet before.
pub const STREAM_ONLY: u32 = 1 << 21;
/// Its payload has no place in the stream, so it counts as one of its own.
pub const LONE: u32 = 1 << 22;
/// Bytes are missing before it.
pub const GAP: u32 = 1 << 23;
pub const TRACKED: u32 = 1 << 24;
pub const TO_CLIENT: u32 = 1 << 25;
pub const ESTABLISHED: u32 = 1 << 26;
pub const BEGINS_FLOW: u32 = 1 << 27;
pub const BEGINS_DIRECTION: u32 = 1 << 28;
pub const ENDS_DIRECTION: u32 = 1 << 29;
pub const ENDS_FLOW: u32 = 1 << 30;
/// There was no room to keep it for inspection, so it may not pass.
pub const NO_ROOM: u32 = 1 << 31;

/// Like [`Frame::flow_hash`], but also for a fragment that is too short for its transport header.
#[inline]
pub fn hosts(frame: &mut Frame) -> u32 {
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

/// The time of the packets, which for a file is not the present. Without packets it runs on.
#[derive(Default)]
pub struct Clock {
    pub now: Time,
    ticked: Time,
}

impl Clock {
    const TICK: Duration = Duration::from_millis(250);

    #[inline]
    pub fn follow(&mut self, frames: &[Frame]) -> Time {
        self.now = frames.last().map_or(self.now, |frame| self.now.max(frame.timestamp()));
        self.now
    }

    pub fn tick(&mut self, cx: &mut Context) -> Time {
        if self.now == self.ticked {
            self.now += Self::TICK;
        }
        self.ticked = self.now;
        cx.wake_at(cx.now() + Self::TICK);
        self.now
    }
}
