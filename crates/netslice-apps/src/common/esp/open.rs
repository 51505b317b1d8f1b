//! An inbound SA: the replay check, authentication and decryption.

use super::replay::ReplayWindow;
use super::{Cipher, CipherState, ICV, Keys, PADDING, SharedWindow, TRAILER};
use netslice::Result;
use std::ops::Range;
use std::sync::Arc;

/// How many high halves [`Inbound::search_number`] tries above and below the current one.
const HIGH_HALVES: u32 = 4096;

/// The result of decrypting an authentic packet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Opened {
    /// The payload's place in the packet.
    pub payload: Range<usize>,
    /// The payload's IP protocol number.
    pub next_header: u8,
    /// Whether this packet has the highest sequence number so far.
    pub is_newest: bool,
}

/// An SA that authenticates and decrypts packets, and accepts each at most once.
pub struct Inbound {
    cipher: Cipher,
    extended: bool,
    state: CipherState,
    window: ReplayWindow,
    /// If copies of this SA open packets on other cores, this decides what is a replay.
    shared_window: Option<Arc<SharedWindow>>,
    is_closed: bool,
}

impl Inbound {
    /// An SA that treats the sequence numbers up to `received` as replays.
    pub fn new(keys: &Keys, received: u64) -> Result<Self> {
        let Keys { cipher, extended, .. } = *keys;
        let window = ReplayWindow::new(received);
        Ok(Inbound {
            cipher,
            extended,
            state: CipherState::new(keys)?,
            window,
            shared_window: None,
            is_closed: false,
        })
    }

    /// One of several copies of a new SA with 32-bit sequence numbers, which together accept each packet once.
    pub(crate) fn sharing(keys: &Keys, window: &Arc<SharedWindow>) -> Result<Self> {
        Ok(Inbound { shared_window: Some(Arc::clone(window)), ..Self::new(keys, 0)? })
    }

    /// The highest sequence number that has been accepted.
    #[inline]
    pub fn received(&self) -> u64 {
        self.window.top()
    }

    /// Refuses every packet from now on, and returns the highest sequence number accepted.
    pub(crate) fn close(&mut self) -> u64 {
        self.is_closed = true;
        self.window.top()
    }

    /// Whether a packet that [`open`](Self::open) refused would be authentic from a sender whose
    /// sequence numbers have restarted at zero. This works only for CBC, since the AEAD ciphers
    /// overwrite a refused packet.
    #[cold]
    pub(crate) fn is_authentic_from_start(&self, packet: &[u8]) -> bool {
        match (&self.state, packet.split_last_chunk::<ICV>()) {
            (CipherState::Cbc(cbc), Some((signed, icv))) => {
                cbc.is_signed(signed, self.extended.then_some(0), icv)
            }
            _ => false,
        }
    }

    /// Searches for the extended sequence number with which a refused packet is authentic (RFC 4303
    /// appendix A3). This takes about a millisecond, and works only for CBC.
    #[cold]
    pub(crate) fn search_number(&self, packet: &[u8]) -> Option<u64> {
        let CipherState::Cbc(cbc) = &self.state else { return None };
        if !self.extended {
            return None;
        }
        let (signed, icv) = packet.split_last_chunk::<ICV>()?;
        let low = u64::from_be_bytes(*signed.first_chunk()?) as u32;
        let own = (self.window.top() >> 32) as u32;
        let candidates = own.saturating_sub(HIGH_HALVES)..=own.saturating_add(HIGH_HALVES);
        let high = cbc.find_high_half(signed, candidates, icv)?;
        Some(u64::from(high) << 32 | u64::from(low))
    }

    /// Moves the window up to just below the number of an authentic packet. It never moves back.
    pub(crate) fn resynchronise(&mut self, number: u64) {
        if number > self.window.top() {
            self.window = ReplayWindow::new(number - 1);
        }
    }

    /// Checks and decrypts an ESP packet in place. The error is the reason to drop it.
    #[inline]
    pub fn open(&mut self, packet: &mut [u8]) -> Result<Opened, &'static str> {
        if self.is_closed {
            return Err("unknown_spi");
        }
        let header_len = self.cipher.header_len();
        let signed_len = packet.len().checked_sub(self.cipher.icv_len()).ok_or("truncated")?;
        let (signed, icv) = packet.split_at_mut(signed_len);
        let len = signed
            .len()
            .checked_sub(header_len)
            .filter(|&len| len >= TRAILER)
            .ok_or("truncated")?;
        let low = u64::from_be_bytes(*signed.first_chunk().ok_or("truncated")?) as u32;
        let number = if self.extended { self.window.extend(low) } else { low.into() };
        let is_new = match &self.shared_window {
            None => self.window.is_new(number),
            Some(shared) => shared.is_new(low),
        };
        if !is_new {
            return Err("replayed");
        }
        match &self.state {
            CipherState::Aead(aead) => {
                if !icv.first_chunk().is_some_and(|icv| aead.open(signed, number, icv)) {
                    return Err("bad_icv");
                }
            }
            CipherState::Cbc(cbc) => {
                if len & self.cipher.alignment_mask() != 0 {
                    return Err("truncated");
                }
                if !cbc.is_signed(signed, self.extended.then_some((number >> 32) as u32), icv) {
                    return Err("bad_icv");
                }
                cbc.decrypt(signed);
            }
        }
        // Another core may have taken the same packet meanwhile.
        if self.shared_window.as_ref().is_some_and(|shared| !shared.record(low)) {
            return Err("replayed");
        }
        let is_newest = self.window.record(number);
        let [ref rest @ .., padding, next_header] = signed[header_len..] else {
            return Err("truncated");
        };
        let len = rest.len().checked_sub(padding.into()).ok_or("bad_padding")?;
        if !is_padded(rest, padding) {
            return Err("bad_padding");
        }
        Ok(Opened { payload: header_len..header_len + len, next_header, is_newest })
    }
}

/// Whether `bytes` end in 1, 2, 3… `count` (§2.4). There must be at least `count` bytes.
#[inline(always)]
fn is_padded(bytes: &[u8], count: u8) -> bool {
    match (bytes.last_chunk(), count) {
        // The usual padding is compared as one 128-bit word.
        (Some(&last), 1..=16) => {
            let unused = 128 - 8 * u32::from(count);
            u128::from_le_bytes(last) >> unused == u128::from_le_bytes(PADDING) << unused >> unused
        }
        _ => bytes.iter().rev().zip((1..=count).rev()).all(|(&byte, number)| byte == number),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_byte_of_padding_counts_and_none_before_it() {
        for (payload, count) in
            [0, 3, 40].into_iter().flat_map(|it| (0..=255).map(move |n| (it, n)))
        {
            let good: Vec<_> = std::iter::repeat_n(7, payload).chain(1..=count).collect();
            assert!(super::is_padded(&good, count));
            for at in 0..good.len() {
                let mut changed = good.clone();
                changed[at] ^= 0x80;
                assert_eq!(super::is_padded(&changed, count), at < payload, "{at} of {count}");
            }
        }
    }
}
