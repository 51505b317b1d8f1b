//! Packet-level deduplication (Spring and Wetherall, SIGCOMM 2000).
//!
//! Both ends write payloads to a circular log, at the position that the sender gives. The sender
//! refers only to bytes that the receiver has acknowledged, and the receiver checks each reference
//! again. So a lost packet costs some savings, but cannot make another packet be lost or corrupted.
//!
//! All slices share one log, so a repeat is found whichever slice sent the original.

mod budget;
mod cache;
mod compress;
mod decompress;
mod log;

pub use budget::SweepBudget;
pub use cache::SenderCache;
pub use compress::Compressor;
pub use decompress::Decompressor;
pub use log::ByteLog;

/// The header is one 64-bit word: a set bit, which no IP packet starts with; a bit that says
/// whether there are references; the length of the packet's own headers in 4-byte units; a bit that
/// says whether the payload goes in the log; and its position there.
pub const HEADER: usize = 8;
const MARK: u64 = 1 << 63;
const HAS_REFERENCES: u64 = 1 << 62;
const HEADERS_SHIFT: u32 = 56;
const IS_LOGGED: u64 = 1 << 55;
const POSITION: u64 = IS_LOGGED - 1;
/// A report acknowledges a range of the log with its position in 8 bytes, and its length in 4.
const ACKNOWLEDGED_RANGE: usize = 12;
const MAX_HEADERS: usize = 4 * 63;

/// Whether `body` starts with the deduplication header, and not with an IP header.
#[inline]
pub fn has_header(body: &[u8]) -> bool {
    body.first().is_some_and(|first| first & 0x80 != 0)
}

/// A run of bytes that is replaced by its position in the log.
#[derive(Clone, Copy)]
struct Reference {
    /// How many literal bytes come between the previous reference and this one.
    skip: usize,
    len: usize,
    /// How far before the packet's own position the bytes are in the log. Another slice may have
    /// logged them after it.
    distance: i64,
}

impl Reference {
    const LEN: usize = 9;
    /// A distance has 40 bits, with its sign.
    const MAX_DISTANCE: i64 = (1 << 39) - 1;

    fn to_bytes(self) -> [u8; Self::LEN] {
        let [.., a, b, c, d, e] = self.distance.to_be_bytes();
        let [skip, len] = [self.skip, self.len].map(|it| (it as u16).to_be_bytes());
        [skip[0], skip[1], len[0], len[1], a, b, c, d, e]
    }

    fn from_bytes(&[s, t, l, m, a, b, c, d, e]: &[u8; Self::LEN]) -> Self {
        let [skip, len] = [[s, t], [l, m]].map(|it| u16::from_be_bytes(it).into());
        Reference { skip, len, distance: i64::from_be_bytes([a, b, c, d, e, 0, 0, 0]) >> 24 }
    }
}
