//! Parses DNS messages (RFC 1035 §4.1).

use super::{Buffer, Fields};

pub const PORTS: [u16; 2] = [53, 5353];
pub const HEADER: usize = 12;
const MAX_QUESTIONS: u16 = 32;
const MAX_LABELS: usize = 255;

/// Appends the name at `at`, and returns where it ends.
pub fn name(message: &[u8], mut at: usize, out: &mut Vec<u8>) -> Option<usize> {
    let start = out.len();
    let mut end = None;
    for _ in 0..MAX_LABELS {
        match usize::from(*message.get(at)?) {
            0 => return end.or(Some(at + 1)),
            len @ 1..64 if out.len() - start < 1024 => {
                if out.len() > start {
                    out.push(b'.');
                }
                out.extend(message.get(at + 1..at + 1 + len)?);
                at += 1 + len;
            }
            high @ 192.. => {
                // A compression pointer. The name ends after the first one.
                end.get_or_insert(at + 2);
                at = (high & 63) << 8 | usize::from(*message.get(at + 1)?);
            }
            _ => return None,
        }
    }
    None
}

/// The 16-bit number at `at`.
pub fn word(message: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*message.get(at..)?.first_chunk()?))
}

pub fn is_response(message: &[u8]) -> bool {
    word(message, 2).is_some_and(|flags| flags & 0x8000 != 0)
}

pub fn opcode(message: &[u8]) -> u8 {
    message.get(2).map_or(0, |flags| flags >> 3 & 15)
}

/// Fills `fields` from a message, and returns whether all of its questions fit. Those of a response are ignored.
pub fn read(message: &[u8], fields: &mut Fields) -> bool {
    fields.clear();
    fields.add_bytes(Buffer::DnsOpcode, &[opcode(message)]);
    let count = if is_response(message) { 0 } else { word(message, 4).unwrap_or(0) };
    let mut at = HEADER;
    for _ in 0..count.min(MAX_QUESTIONS) {
        let start = fields.bytes.len();
        // No server reads on after a malformed question.
        let Some(end) = name(message, at, &mut fields.bytes) else { return true };
        fields.add_range(Buffer::Query, start..fields.bytes.len(), 0, super::BufferEnd::Final);
        at = end + 4;
    }
    count <= MAX_QUESTIONS
}
