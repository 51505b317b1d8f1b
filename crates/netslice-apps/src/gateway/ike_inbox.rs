//! The IKE messages that wait for the control plane.
//!
//! The slices copy them into buffers of a fixed size. The control plane swaps those for empty ones.

use super::ike::Endpoints;
use std::ops::Range;

const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 2 << 20;
/// A longer message has to come in IKE's own fragments.
const LONGEST: usize = 32 << 10;

pub struct IkeInbox {
    messages: Vec<(Endpoints, Range<usize>)>,
    bytes: Vec<u8>,
}

impl Default for IkeInbox {
    fn default() -> Self {
        IkeInbox {
            messages: Vec::with_capacity(MAX_MESSAGES),
            bytes: Vec::with_capacity(MAX_BYTES),
        }
    }
}

impl IkeInbox {
    /// The error is the reason to drop the message. A quarter of the room is kept for those of a known IKE SA.
    pub fn push(
        &mut self,
        from: Endpoints,
        message: &[u8],
        is_known: bool,
    ) -> Result<(), &'static str> {
        let place = self.bytes.len()..self.bytes.len() + message.len();
        let room = |all: usize| if is_known { all } else { all / 4 * 3 };
        if message.len() > LONGEST {
            return Err("too_long");
        } else if self.messages.len() >= room(MAX_MESSAGES) || place.end > room(MAX_BYTES) {
            return Err("control_busy");
        }
        self.bytes.extend_from_slice(message);
        self.messages.push((from, place));
        Ok(())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Endpoints, &[u8])> {
        self.messages.iter().map(|(from, place)| (*from, &self.bytes[place.clone()]))
    }

    pub fn clear(&mut self) {
        self.messages.clear();
        self.bytes.clear();
    }
}
