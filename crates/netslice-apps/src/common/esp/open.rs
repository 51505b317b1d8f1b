//! The receiving end of an SA.

use super::replay::Window;
use super::{Cipher, HEADER, ICV, Keyed, Keys, PADDING, TRAILER, associated, nonce};
use netslice::Result;
use ring::aead::Aad;
use std::ops::Range;

/// How many high halves [`Inbound::search_number`] tries on each side of the window's.
const HIGH_HALVES: u32 = 4096;

/// What was in an authentic packet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Opened {
    /// Where the payload is now.
    pub payload: Range<usize>,
    /// Its protocol.
    pub next_header: u8,
    /// Whether no packet with a higher number has come.
    pub is_newest: bool,
}

/// Opens packets, each at most once.
pub struct Inbound {
    cipher: Cipher,
    extended: bool,
    keyed: Keyed,
    window: Window,
    is_closed: bool,
}

impl Inbound {
    /// It refuses the numbers up to `received`.
    pub fn new(keys: &Keys, received: u64) -> Result<Self> {
        let Keys { cipher, extended, .. } = *keys;
        let window = Window::new(received);
        Ok(Inbound { cipher, extended, keyed: Keyed::new(keys)?, window, is_closed: false })
    }

    /// The highest number that has come.
    #[inline]
    pub fn received(&self) -> u64 {
        self.window.top()
    }

    /// Refuses every packet from now on, and returns the highest number that has come.
    pub(crate) fn close(&mut self) -> u64 {
        self.is_closed = true;
        self.window.top()
    }

    /// Whether a packet that [`open`](Self::open) has refused would be authentic from a sender whose
    /// numbers have started again. Only CBC leaves such a packet as it was.
    #[cold]
    pub(crate) fn is_authentic_from_start(&self, packet: &[u8]) -> bool {
        match (&self.keyed, packet.split_last_chunk::<ICV>()) {
            (Keyed::Cbc(cbc), Some((signed, icv))) => {
                cbc.is_signed(signed, self.extended.then_some(0), icv)
            }
            _ => false,
        }
    }

    /// The extended number with which a packet that [`open`](Self::open) has refused is authentic
    /// (RFC 4303 appendix A3). It takes a millisecond or so, and works only for CBC.
    #[cold]
    pub(crate) fn search_number(&self, packet: &[u8]) -> Option<u64> {
        let Keyed::Cbc(cbc) = &self.keyed else { return None };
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
            self.window = Window::new(number - 1);
        }
    }

    /// Checks and decrypts an ESP packet in place. The error is the reason to drop it.
    #[inline]
    pub fn open(&mut self, packet: &mut [u8]) -> Result<Opened, &'static str> {
        if self.is_closed {
            return Err("unknown_spi");
        }
        let front = self.cipher.front();
        let (signed, icv) = packet.split_last_chunk_mut::<ICV>().ok_or("truncated")?;
        let len =
            signed.len().checked_sub(front).filter(|&len| len >= TRAILER).ok_or("truncated")?;
        let [header, iv] =
            [0, HEADER].map(|at| signed[at..].first_chunk().copied().unwrap_or_default());
        let spi = (u64::from_be_bytes(header) >> 32) as u32;
        let low = u64::from_be_bytes(header) as u32;
        let number = if self.extended { self.window.extend(low) } else { low.into() };
        if !self.window.is_new(number) {
            return Err("replayed");
        }
        match &self.keyed {
            Keyed::Aead(key, salt) => {
                let mut data = [0; 12];
                let (data, body) = match self.cipher {
                    Cipher::Aes128Gmac => (Aad::from(&*signed), &mut [][..]),
                    _ => (associated(spi, number, self.extended, &mut data), &mut signed[front..]),
                };
                key.open_in_place_separate_tag(nonce(*salt, iv), data, (*icv).into(), body, 0..)
                    .map_err(|_| "bad_icv")?;
            }
            Keyed::Cbc(_) if len & self.cipher.mask() != 0 => return Err("truncated"),
            Keyed::Cbc(cbc)
                if cbc.is_signed(signed, self.extended.then_some((number >> 32) as u32), icv) =>
            {
                cbc.decrypt(signed)
            }
            Keyed::Cbc(_) => return Err("bad_icv"),
        }
        let is_newest = self.window.note(number);
        let [ref rest @ .., padding, next_header] = signed[front..] else {
            return Err("truncated");
        };
        let len = rest.len().checked_sub(padding.into()).ok_or("bad_padding")?;
        if !is_padded(rest, padding) {
            return Err("bad_padding");
        }
        Ok(Opened { payload: front..front + len, next_header, is_newest })
    }
}

/// Whether `bytes` end in 1, 2, 3… `count` (§2.4). They are at least that many.
#[inline(always)]
fn is_padded(bytes: &[u8], count: u8) -> bool {
    match (bytes.last_chunk(), count) {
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
