//! Sending repeated bytes once (Spring and Wetherall, SIGCOMM 2000).
//!
//! Both ends write payloads to a log, at the position that the sender names. The sender refers only
//! to what the receiver has reported to have, and the receiver checks that again. So a lost packet
//! costs some savings, and can neither take others with it nor bring a wrong byte.

mod budget;
mod expand;
mod log;
mod shrink;

pub use budget::Budget;
pub use expand::Expander;
pub use shrink::Shrinker;

/// One word: a mark that no IP packet starts with, whether there are copies, the length of the
/// packet's own headers in fours, and the position.
pub const HEADER: usize = 8;
const MARK: u64 = 1 << 63;
const HAS_COPIES: u64 = 1 << 62;
const POSITION_BITS: u32 = 56;
const MAX_HEADERS: usize = 4 * 63;

#[inline]
pub fn is_logged(body: &[u8]) -> bool {
    body.first().is_some_and(|first| first & 0x80 != 0)
}

/// Bytes that are left out, after `skip` that are not. They are `distance` before the packet's position.
#[derive(Clone, Copy)]
struct Reference {
    skip: usize,
    len: usize,
    distance: u64,
}

impl Reference {
    const LEN: usize = 9;

    fn to_bytes(self) -> [u8; Self::LEN] {
        let [.., a, b, c, d, e] = self.distance.to_be_bytes();
        let [skip, len] = [self.skip, self.len].map(|it| (it as u16).to_be_bytes());
        [skip[0], skip[1], len[0], len[1], a, b, c, d, e]
    }

    fn from_bytes(&[s, t, l, m, a, b, c, d, e]: &[u8; Self::LEN]) -> Self {
        let [skip, len] = [[s, t], [l, m]].map(|it| u16::from_be_bytes(it).into());
        Reference { skip, len, distance: u64::from_be_bytes([0, 0, 0, a, b, c, d, e]) }
    }
}
