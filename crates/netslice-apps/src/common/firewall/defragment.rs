//! Reassembly before connection tracking.
//!
//! The rules see the whole datagram, as the kernel's do. Its fragments are kept, and it is they that
//! are then forwarded or dropped.

use super::packet::{Packet, Slot};
use crate::common::reassembly::StrictQueue;

pub type Defragmenter = StrictQueue<Notes>;

/// What a datagram takes over from its first fragment, after the chains that come before reassembly.
#[derive(Clone, Copy)]
pub struct Notes {
    input: u64,
    mark: u64,
    state: u64,
}

impl Notes {
    pub fn of(packet: &Packet<'_>) -> Self {
        Notes { input: packet[Slot::Input], mark: packet[Slot::Mark], state: packet[Slot::State] }
    }

    pub fn read(self, datagram: &[u8]) -> Option<Packet<'_>> {
        let mut packet = Packet::read(datagram, self.input)?;
        packet[Slot::Mark] = self.mark;
        packet[Slot::State] = self.state;
        Some(packet)
    }
}
