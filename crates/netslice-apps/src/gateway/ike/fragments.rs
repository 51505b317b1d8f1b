//! Puts the fragments of a message together (RFC 7383 §2.6).

use netslice::Time;
use std::time::Duration;

const MAX_FRAGMENTS: u16 = 128;
/// The most that a message may have, which bounds what an IKE SA holds.
const MAX_BYTES: usize = 32 << 10;
/// The fragments of a message that is not whole by then are discarded.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The decrypted content of an authentic datagram, or of a whole message.
pub struct Plaintext {
    /// The type of the message's first encrypted payload, which only fragment 1 has.
    pub first_payload: u8,
    /// The type of an unknown critical payload that came in the clear before it.
    pub unknown_critical: Option<u8>,
    pub bytes: Vec<u8>,
}

/// A fragment's place in its message.
#[derive(Clone, Copy)]
pub struct Place {
    pub number: u16,
    pub total: u16,
}

/// The fragments of one message.
#[derive(Default)]
pub struct Fragments {
    /// In the order of their numbers.
    parts: Vec<Option<Plaintext>>,
    /// When the first of them came.
    since: Time,
}

impl Fragments {
    /// Returns the message once it is whole. `place` is `None` for one that is not fragmented.
    pub fn add(&mut self, place: Option<Place>, part: Plaintext, now: Time) -> Option<Plaintext> {
        let Some(Place { number, total }) = place else {
            self.parts.clear();
            return Some(part);
        };
        if total > MAX_FRAGMENTS || !(1..=total).contains(&number) {
            return None;
        }
        let total = usize::from(total);
        // A sender that finds its fragments too long starts again with more of them.
        if total > self.parts.len() {
            self.parts = std::iter::repeat_with(|| None).take(total).collect();
            self.since = now;
        }
        let held: usize = self.parts.iter().flatten().map(|it| it.bytes.len()).sum();
        if total < self.parts.len() || held + part.bytes.len() > MAX_BYTES {
            return None;
        }
        self.parts[usize::from(number) - 1].get_or_insert(part);
        if self.parts.iter().any(Option::is_none) {
            return None;
        }
        let mut parts = self.parts.drain(..).flatten();
        let mut message = parts.next()?;
        message.bytes.extend(parts.flat_map(|it| it.bytes));
        Some(message)
    }

    pub fn expire(&mut self, now: Time) {
        if now.since(self.since) >= TIMEOUT {
            self.parts.clear();
        }
    }
}
