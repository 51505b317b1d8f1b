//! The sending end of an SA.

use super::cbc::{BLOCK, Cbc, LANES};
use super::{Cipher, HEADER, ICV, Keyed, Keys, PADDING, Secret, TRAILER, associated, nonce};
use aes::Aes128;
use aes::cipher::{BlockCipherEncrypt, KeyInit};
use netslice::{Error, Result};
use ring::aead::Aad;

/// A packet to seal in place.
#[derive(Debug)]
pub struct Plain<'packet> {
    /// [`Cipher::front`] bytes, the payload, and [`Cipher::back`] bytes.
    pub bytes: &'packet mut [u8],
    /// The payload's length.
    pub len: usize,
    /// Its protocol: 4 for IPv4, and 41 for IPv6.
    pub next_header: u8,
}

/// Seals packets. It cannot be cloned, since that would use a sequence number twice.
pub struct Outbound {
    spi: u32,
    cipher: Cipher,
    extended: bool,
    sent: u64,
    keyed: Keyed,
    /// An IV of CBC is the sequence number under this key, which nobody else has (SP 800-38A, C).
    ivs: Box<Aes128>,
}

impl Outbound {
    /// The first packet gets the number after `sent`. If the cipher [has a counter](Cipher::has_counter),
    /// no packet with these keys may ever have had one of the numbers to come.
    pub fn new(keys: &Keys, sent: u64) -> Result<Self> {
        let ivs = Aes128::new_from_slice(Secret::random(BLOCK)?.expose());
        let ivs = ivs.map_err(|error| Error::new("AES", error))?.into();
        let Keys { spi, cipher, extended, .. } = *keys;
        Ok(Outbound { spi, cipher, extended, sent, keyed: Keyed::new(keys)?, ivs })
    }

    /// Its cipher.
    #[inline]
    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// The last number that was used.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Counts the numbers up to `number` as used.
    pub(crate) fn skip_to(&mut self, number: u64) {
        self.sent = self.sent.max(number);
    }

    /// How many numbers are left. They never wrap (§3.3.3).
    #[inline]
    pub fn left(&self) -> u64 {
        if self.extended { u64::MAX } else { u32::MAX.into() }.saturating_sub(self.sent)
    }

    /// Seals packets in order. One that is of the wrong length, or for which no number is
    /// [`left`](Self::left), is overwritten with zeros.
    #[inline]
    pub fn seal<'packet>(&mut self, packets: impl Iterator<Item = Plain<'packet>>) {
        let mut waiting: [(&mut [u8], u64); LANES] = Default::default();
        let mut count = 0;
        for Plain { bytes, len, next_header } in packets {
            let front = self.cipher.front();
            let back = self.cipher.back(len);
            if self.left() == 0 || bytes.len().checked_sub(front + back) != Some(len) {
                bytes.fill(0);
                continue;
            }
            self.sent += 1;
            // What is too much of the padding is written over.
            let padding = back - TRAILER - ICV;
            let tail = &mut bytes[front + len..];
            tail[..PADDING.len()].copy_from_slice(&PADDING);
            tail[padding..][..TRAILER].copy_from_slice(&[padding as u8, next_header]);
            let header = u64::from(self.spi) << 32 | u64::from(self.sent as u32);
            bytes[..HEADER].copy_from_slice(&header.to_be_bytes());
            // A cipher that read these bytes at once would have to wait for them.
            waiting[count] = (bytes, self.sent);
            count = (count + 1) % LANES;
            if count == 0 {
                self.encrypt(&mut waiting);
            }
        }
        self.encrypt(&mut waiting[..count]);
    }

    #[inline]
    fn encrypt(&self, packets: &mut [(&mut [u8], u64)]) {
        let (key, salt) = match &self.keyed {
            Keyed::Aead(key, salt) => (key, *salt),
            Keyed::Cbc(cbc) => return self.seal_together(cbc, packets),
        };
        for (bytes, number) in packets {
            let iv = number.to_be_bytes();
            let mut data = [0; 12];
            let end = bytes.len() - ICV;
            bytes[HEADER..][..iv.len()].copy_from_slice(&iv);
            let (signed, icv) = bytes.split_at_mut(end);
            let (data, body) = match self.cipher {
                Cipher::Aes128Gmac => (Aad::from(&*signed), &mut [][..]),
                _ => (
                    associated(self.spi, *number, self.extended, &mut data),
                    &mut signed[HEADER + iv.len()..],
                ),
            };
            match key.seal_in_place_separate_tag(nonce(salt, iv), data, body) {
                Ok(tag) => icv[..ICV].copy_from_slice(tag.as_ref()),
                Err(_) => body.fill(0),
            }
        }
    }

    #[inline(never)]
    fn seal_together(&self, cbc: &Cbc, packets: &mut [(&mut [u8], u64)]) {
        let mut bodies: [&mut [[u8; BLOCK]]; LANES] = Default::default();
        for (body, (bytes, number)) in bodies.iter_mut().zip(&mut *packets) {
            let end = bytes.len() - ICV;
            let mut iv = u128::from(*number).to_be_bytes().into();
            self.ivs.encrypt_block(&mut iv);
            *body = bytes[HEADER..end].as_chunks_mut().0;
            body[0] = iv.into();
        }
        cbc.encrypt(&mut bodies);
        for (bytes, number) in packets {
            if let Some((packet, icv)) = bytes.split_last_chunk_mut() {
                cbc.sign(packet, self.extended.then_some((*number >> 32) as u32), icv);
            }
        }
    }
}
