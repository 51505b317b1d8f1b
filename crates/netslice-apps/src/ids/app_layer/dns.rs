//! Parses the names in a DNS query (RFC 1035 §4.1).

use super::{Buffer, Fields};

pub const PORTS: [u16; 2] = [53, 5353];
pub const HEADER: usize = 12;
const MAX_QUESTIONS: u16 = 32;
const MAX_LABELS: usize = 255;

/// Appends the name at `at`, and returns where it ends.
fn name(message: &[u8], mut at: usize, out: &mut Vec<u8>) -> Option<usize> {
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

/// The questions of one message.
pub struct Questions {
    at: usize,
    /// How many of the announced questions are still unread.
    left: u16,
    read: u16,
}

impl Questions {
    /// Starts at the first question. The questions of a response are ignored.
    pub fn of(message: &[u8]) -> Self {
        let left = match message.first_chunk::<HEADER>() {
            Some(&[_, _, 0..128, _, high, low, ..]) => u16::from_be_bytes([high, low]),
            _ => 0,
        };
        Questions { at: HEADER, left, read: 0 }
    }

    /// Whether questions remain unread, other than after a malformed one.
    pub fn has_unread(&self) -> bool {
        self.left > 0
    }

    /// Puts the next question's name in `fields`, and returns whether there was one.
    pub fn next(&mut self, message: &[u8], fields: &mut Fields) -> bool {
        fields.clear();
        if self.left == 0 || self.read == MAX_QUESTIONS {
            return false;
        }
        let mut end = None;
        fields.set(Buffer::Query, |out| end = name(message, self.at, out));
        let Some(end) = end else {
            self.left = 0;
            return false;
        };
        self.at = end + 4;
        self.left -= 1;
        self.read += 1;
        true
    }
}
