//! The two bytes in which a frame remembers how it was captured.

use netslice_wire::capture::Direction;

const DIRECTION_BITS: u32 = 2;

/// A direction, and the number under which a `pcap:` port has filed the frame's interface and
/// comments. Zero is none, for both.
#[derive(Clone, Copy, Default)]
pub(super) struct CaptureInfo(u16);

/// One more than the highest number of an annotation.
pub(crate) const ANNOTATIONS: u16 = 1 << (u16::BITS - DIRECTION_BITS);

impl CaptureInfo {
    #[inline]
    pub fn new(direction: Option<Direction>, annotation: u16) -> Self {
        CaptureInfo(
            annotation << DIRECTION_BITS | direction.map_or(0, |direction| direction as u16),
        )
    }

    #[inline]
    pub fn direction(self) -> Option<Direction> {
        match self.0 % (1 << DIRECTION_BITS) {
            1 => Some(Direction::In),
            2 => Some(Direction::Out),
            _ => None,
        }
    }

    #[inline]
    pub fn annotation(self) -> u16 {
        self.0 >> DIRECTION_BITS
    }
}
