//! Puts the fragments of a message together (RFC 7383 §2.6).

const MAX_FRAGMENTS: u16 = 128;
/// The most that a message may have, which bounds what an IKE SA holds.
const MAX_BYTES: usize = 32 << 10;

/// The decrypted content of an authentic datagram. A whole message is fragment 1 of 1.
pub struct Fragment {
    pub number: u16,
    pub total: u16,
    /// The type of the message's first payload, which only fragment 1 has.
    pub first_payload: u8,
    pub bytes: Vec<u8>,
}

/// The fragments of one message, in the order of their numbers.
#[derive(Default)]
pub struct Fragments(Vec<Option<Fragment>>);

impl Fragments {
    /// Once the message is whole, returns the type of its first payload and its bytes.
    pub fn add(&mut self, fragment: Fragment) -> Option<(u8, Vec<u8>)> {
        if fragment.total > MAX_FRAGMENTS || !(1..=fragment.total).contains(&fragment.number) {
            return None;
        }
        let total = usize::from(fragment.total);
        // A sender that finds its fragments too long starts again with more of them.
        if total > self.0.len() || total == 1 {
            self.0 = std::iter::repeat_with(|| None).take(total).collect();
        }
        let held: usize = self.0.iter().flatten().map(|it| it.bytes.len()).sum();
        if total < self.0.len() || held + fragment.bytes.len() > MAX_BYTES {
            return None;
        }
        let index = usize::from(fragment.number) - 1;
        self.0[index].get_or_insert(fragment);
        if self.0.iter().any(Option::is_none) {
            return None;
        }
        let all: Vec<_> = self.0.drain(..).flatten().collect();
        Some((all.first()?.first_payload, all.into_iter().flat_map(|it| it.bytes).collect()))
    }
}
