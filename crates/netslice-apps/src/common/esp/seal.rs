//! An outbound SA: sequence numbers, padding, encryption and the ICV.

use super::cbc::{BLOCK, Cbc, INTERLEAVED_PACKETS};
use super::{Cipher, CipherState, HEADER, Keys, PADDING, Secret, TRAILER, aead};
use aes::Aes128;
use aes::cipher::{BlockCipherEncrypt, KeyInit};
use netslice::{Error, Result};

/// A packet to encrypt in place.
#[derive(Debug)]
pub struct Plaintext<'packet> {
    /// Room for [`Cipher::header_len`] bytes, the payload, and room for [`Cipher::trailer_len`]
    /// bytes.
    pub bytes: &'packet mut [u8],
    /// The payload's length.
    pub len: usize,
    /// The payload's IP protocol number: 4 for IPv4, and 41 for IPv6.
    pub next_header: u8,
}

/// An SA that encrypts packets. It is not `Clone`, since a copy would reuse sequence numbers.
pub struct Outbound {
    spi: u32,
    cipher: Cipher,
    extended: bool,
    sent: u64,
    state: CipherState,
    /// A CBC IV is the sequence number encrypted with this random key (SP 800-38A, appendix C).
    iv_cipher: Box<Aes128>,
}

impl Outbound {
    /// The first packet gets the sequence number after `sent`. If the cipher [has a
    /// counter](Cipher::has_counter), no later number may ever have been used with these keys.
    pub fn new(keys: &Keys, sent: u64) -> Result<Self> {
        let iv_cipher = Aes128::new_from_slice(Secret::random(BLOCK)?.expose());
        let iv_cipher = iv_cipher.map_err(|error| Error::new("AES", error))?.into();
        let Keys { spi, cipher, extended, .. } = *keys;
        Ok(Outbound { spi, cipher, extended, sent, state: CipherState::new(keys)?, iv_cipher })
    }

    /// The SA's cipher.
    #[inline]
    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// The last sequence number that was used.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Counts the numbers up to `number` as used.
    pub(crate) fn skip_to(&mut self, number: u64) {
        self.sent = self.sent.max(number);
    }

    /// How many sequence numbers remain. The counter never wraps (§3.3.3).
    #[inline]
    pub fn remaining(&self) -> u64 {
        if self.extended { u64::MAX } else { u32::MAX.into() }.saturating_sub(self.sent)
    }

    /// Encrypts packets in order. A packet is overwritten with zeros if its length is wrong or no
    /// sequence number remains, so that plaintext can never leave.
    #[inline]
    pub fn seal<'packet>(&mut self, packets: impl Iterator<Item = Plaintext<'packet>>) {
        let mut group: [(&mut [u8], u64); INTERLEAVED_PACKETS] = Default::default();
        let mut count = 0;
        for Plaintext { bytes, len, next_header } in packets {
            let header_len = self.cipher.header_len();
            let trailer_len = self.cipher.trailer_len(len);
            if self.remaining() == 0
                || bytes.len().checked_sub(header_len + trailer_len) != Some(len)
            {
                bytes.fill(0);
                continue;
            }
            self.sent += 1;
            // A copy of fixed length is faster. The trailer and the ICV overwrite the excess.
            let padding = trailer_len - TRAILER - self.cipher.icv_len();
            let tail = &mut bytes[header_len + len..];
            tail[..PADDING.len()].copy_from_slice(&PADDING);
            tail[padding..][..TRAILER].copy_from_slice(&[padding as u8, next_header]);
            let header = u64::from(self.spi) << 32 | u64::from(self.sent as u32);
            bytes[..HEADER].copy_from_slice(&header.to_be_bytes());
            // The sequence number is the AEAD ciphers' IV. CBC replaces it with its own.
            bytes[HEADER..][..aead::IV].copy_from_slice(&self.sent.to_be_bytes());
            // Encryption is deferred, since a wide load straight after these stores would stall.
            group[count] = (bytes, self.sent);
            count = (count + 1) % INTERLEAVED_PACKETS;
            if count == 0 {
                self.encrypt(&mut group);
            }
        }
        self.encrypt(&mut group[..count]);
    }

    #[inline]
    fn encrypt(&self, packets: &mut [(&mut [u8], u64)]) {
        let aead = match &self.state {
            CipherState::Aead(aead) => aead,
            CipherState::Cbc(cbc) => return self.encrypt_cbc(cbc, packets),
        };
        for (bytes, number) in packets {
            if let Some((signed, icv)) = bytes.split_last_chunk_mut() {
                aead.seal(signed, *number, icv);
            }
        }
    }

    /// Encrypts a group of CBC packets in step, and then signs each.
    #[inline(never)]
    fn encrypt_cbc(&self, cbc: &Cbc, packets: &mut [(&mut [u8], u64)]) {
        let mut bodies: [&mut [[u8; BLOCK]]; INTERLEAVED_PACKETS] = Default::default();
        for (body, (bytes, number)) in bodies.iter_mut().zip(&mut *packets) {
            let end = bytes.len() - self.cipher.icv_len();
            let mut iv = u128::from(*number).to_be_bytes().into();
            self.iv_cipher.encrypt_block(&mut iv);
            *body = bytes[HEADER..end].as_chunks_mut().0;
            body[0] = iv.into();
        }
        cbc.encrypt(&mut bodies);
        for (bytes, number) in packets {
            let (packet, icv) = bytes.split_at_mut(bytes.len() - self.cipher.icv_len());
            cbc.sign(packet, self.extended.then_some((*number >> 32) as u32), icv);
        }
    }
}
