//! The options of pcapng blocks that a copy keeps, such as names and comments.
//!
//! They are held as they are written: little-endian, padded, and without the end marker.

use super::read::Fields;
use super::{COMMENT, FCS_LENGTH_MASK, LinkType, PACKET_FLAGS};

/// Options that hold text or addresses, and so have no byte order.
const INTERFACE_BYTES: [u16; 10] = [COMMENT, 2, 3, 4, 5, 6, 7, 12, 15, 18];
/// `if_speed`, `if_txspeed` and `if_rxspeed`.
const INTERFACE_NUMBERS: [u16; 3] = [8, 16, 17];
/// `if_filter`, whose first byte is zero if it is text.
const INTERFACE_FILTER: u16 = 11;
/// `epb_dropcount`, `epb_packetid` and `epb_queue`.
const PACKET_NUMBERS: [u16; 3] = [4, 5, 6];

/// What a file says about the interface that packets were captured on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Interface {
    /// The first header of its packets.
    pub link_type: LinkType,
    /// How many bytes at the end of each packet are the frame check sequence.
    pub fcs_len: u8,
    /// The interface's name, comments, addresses and speed.
    pub(super) options: Vec<u8>,
    /// The comments of its section, if it is the first interface there.
    pub(super) section_comments: Vec<u8>,
}

impl Interface {
    /// An interface without a name.
    pub fn new(link_type: LinkType) -> Self {
        Interface { link_type, ..Interface::default() }
    }

    /// The bytes that its name, comments and other options take.
    pub fn options_len(&self) -> usize {
        self.options.len() + self.section_comments.len()
    }
}

pub(super) fn push(code: u16, value: &[u8], out: &mut Vec<u8>) {
    out.extend(code.to_le_bytes());
    out.extend((value.len() as u16).to_le_bytes());
    out.extend(value);
    out.resize(out.len() + value.len().next_multiple_of(4) - value.len(), 0);
}

fn push_number(code: u16, value: Fields<'_>, out: &mut Vec<u8>) {
    match value.bytes().len() {
        4 => push(code, &value.little_endian::<4>(0), out),
        8 => push(code, &value.little_endian::<8>(0), out),
        _ => {}
    }
}

pub(super) fn of_section(block: Fields<'_>) -> Vec<u8> {
    let mut kept = Vec::new();
    for (code, value) in block.options(24) {
        if code == COMMENT {
            push(code, value.bytes(), &mut kept);
        }
    }
    kept
}

pub(super) fn of_interface(block: Fields<'_>) -> Vec<u8> {
    let mut kept = Vec::new();
    for (code, value) in block.options(16) {
        let is_filter_text = code == INTERFACE_FILTER && value.bytes().first() == Some(&0);
        if INTERFACE_BYTES.contains(&code) || is_filter_text {
            push(code, value.bytes(), &mut kept);
        } else if INTERFACE_NUMBERS.contains(&code) {
            push_number(code, value, &mut kept);
        }
    }
    kept
}

/// Appends the options of a packet block, which begin at `at`.
pub(super) fn of_packet(block: Fields<'_>, at: usize, keeps_fcs: bool, out: &mut Vec<u8>) {
    for (code, value) in block.options(at) {
        if code == COMMENT {
            push(code, value.bytes(), out);
        } else if code == PACKET_FLAGS {
            let flags = if keeps_fcs { value.u32(0) } else { value.u32(0) & !FCS_LENGTH_MASK };
            push(code, &flags.to_le_bytes(), out);
        } else if PACKET_NUMBERS.contains(&code) {
            push_number(code, value, out);
        }
    }
}
