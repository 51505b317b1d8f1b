//! ESP (RFC 4303) on byte slices: security associations (SAs) that encrypt and decrypt in place.
//!
//! The gateway adds the outer IP and UDP headers.

mod aead;
mod cbc;
mod open;
mod replay;
mod seal;
mod secret;
mod shared_window;

pub use open::{Inbound, Opened};
pub use seal::{Outbound, Plaintext};
pub use secret::Secret;
pub(crate) use secret::Wiped;
pub(crate) use shared_window::SharedWindow;

use netslice::{Error, Result};
use ring::hmac;
use std::{fmt, str::FromStr};

/// The IP protocol number of ESP.
pub const PROTOCOL: u8 = 50;
/// The next header of a dummy packet (RFC 4303 §2.6).
pub(crate) const DUMMY: u8 = 59;

/// The length of the SPI and the sequence number.
const HEADER: usize = 8;
/// The length of the pad length and next header fields.
const TRAILER: usize = 2;
/// The length of the integrity check value of the AEAD ciphers, and of HMAC-SHA-256.
const ICV: usize = 16;
const SALT: usize = 4;
const PADDING: [u8; 16] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];

/// How packets are encrypted and authenticated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cipher {
    /// RFC 4106.
    #[default]
    Aes128Gcm,
    /// RFC 4106.
    Aes256Gcm,
    /// RFC 7634.
    ChaCha20Poly1305,
    /// RFC 3602, with the HMAC of RFC 4868.
    Aes128CbcSha256,
    /// RFC 3602, with the HMAC of RFC 4868.
    Aes256CbcSha256,
    /// RFC 3602, with the HMAC of RFC 4868. Only IKE chooses it.
    Aes128CbcSha384,
    /// RFC 3602, with the HMAC of RFC 4868. Only IKE chooses it.
    Aes256CbcSha384,
    /// RFC 3602, with the HMAC of RFC 4868. Only IKE chooses it.
    Aes128CbcSha512,
    /// RFC 3602, with the HMAC of RFC 4868. Only IKE chooses it.
    Aes256CbcSha512,
    /// RFC 4543, which authenticates but **does not encrypt**. Parsing a name never gives this.
    Aes128Gmac,
}

impl Cipher {
    /// Every cipher that a site file can name.
    pub const ALL: &[Cipher] = &[
        Cipher::Aes128Gcm,
        Cipher::Aes256Gcm,
        Cipher::ChaCha20Poly1305,
        Cipher::Aes128CbcSha256,
        Cipher::Aes256CbcSha256,
    ];

    /// Whether the sequence number is the nonce, so that using one twice with a key breaks the
    /// cipher.
    #[inline]
    pub fn has_counter(self) -> bool {
        matches!(
            self,
            Cipher::Aes128Gcm | Cipher::Aes256Gcm | Cipher::ChaCha20Poly1305 | Cipher::Aes128Gmac
        )
    }

    /// The HMAC of a CBC cipher.
    pub(crate) fn hmac(self) -> Option<hmac::Algorithm> {
        match self {
            Cipher::Aes128CbcSha256 | Cipher::Aes256CbcSha256 => Some(hmac::HMAC_SHA256),
            Cipher::Aes128CbcSha384 | Cipher::Aes256CbcSha384 => Some(hmac::HMAC_SHA384),
            Cipher::Aes128CbcSha512 | Cipher::Aes256CbcSha512 => Some(hmac::HMAC_SHA512),
            _ => None,
        }
    }

    /// The length of the integrity check value. That of an HMAC is half of its hash.
    #[inline]
    pub(crate) fn icv_len(self) -> usize {
        match self {
            Cipher::Aes128CbcSha384 | Cipher::Aes256CbcSha384 => 24,
            Cipher::Aes128CbcSha512 | Cipher::Aes256CbcSha512 => 32,
            _ => ICV,
        }
    }

    /// The lengths of [`Keys::key`] and [`Keys::auth_key`].
    pub fn key_lens(self) -> (usize, usize) {
        let len = match self {
            Cipher::Aes128Gcm | Cipher::Aes128Gmac => 16,
            Cipher::Aes128CbcSha256 | Cipher::Aes128CbcSha384 | Cipher::Aes128CbcSha512 => 16,
            Cipher::Aes256Gcm | Cipher::ChaCha20Poly1305 => 32,
            Cipher::Aes256CbcSha256 | Cipher::Aes256CbcSha384 | Cipher::Aes256CbcSha512 => 32,
        };
        if self.has_counter() { (len + SALT, 0) } else { (len, 2 * self.icv_len()) }
    }

    /// The length of the ESP header and the IV, which come before the payload.
    #[inline]
    pub fn header_len(self) -> usize {
        HEADER + if self.has_counter() { aead::IV } else { cbc::BLOCK }
    }

    /// The alignment of the encrypted part, minus one. GCM needs only four bytes, but a partial
    /// block costs it as much time as ten whole ones.
    #[inline]
    fn alignment_mask(self) -> usize {
        if self == Cipher::ChaCha20Poly1305 { 3 } else { cbc::BLOCK - 1 }
    }

    /// The length of the padding, the trailer and the ICV after a payload of `len` bytes.
    #[inline]
    pub fn trailer_len(self, len: usize) -> usize {
        ((len + TRAILER).wrapping_neg() & self.alignment_mask()) + TRAILER + self.icv_len()
    }

    /// The length of the ESP packet that carries `len` bytes.
    #[inline]
    pub fn packet_len(self, len: usize) -> usize {
        self.header_len() + len + self.trailer_len(len)
    }

    /// The longest payload that fits in an ESP packet of `len` bytes.
    pub fn capacity(self, len: usize) -> usize {
        (len.saturating_sub(self.header_len() + self.icv_len()) & !self.alignment_mask())
            .saturating_sub(TRAILER)
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Cipher::Aes128Gcm => "aes128-gcm",
            Cipher::Aes256Gcm => "aes256-gcm",
            Cipher::ChaCha20Poly1305 => "chacha20-poly1305",
            Cipher::Aes128CbcSha256 => "aes128-cbc-sha256",
            Cipher::Aes256CbcSha256 => "aes256-cbc-sha256",
            Cipher::Aes128CbcSha384 => "aes128-cbc-sha384",
            Cipher::Aes256CbcSha384 => "aes256-cbc-sha384",
            Cipher::Aes128CbcSha512 => "aes128-cbc-sha512",
            Cipher::Aes256CbcSha512 => "aes256-cbc-sha512",
            Cipher::Aes128Gmac => "unencrypted",
        })
    }
}

impl FromStr for Cipher {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let found = Self::ALL.iter().find(|cipher| bare(&cipher.to_string()) == bare(text));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(Cipher::to_string).collect();
            Error::new(format!("`{text}`"), "that is no cipher")
                .fix(format!("choose from {}", names.join(", ")))
        })
    }
}

/// The parameters of one SA, which both ends know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Keys {
    /// The security parameter index, by which the receiver finds the SA.
    pub spi: u32,
    /// The algorithms for encryption and integrity.
    pub cipher: Cipher,
    /// The encryption key. For an AEAD cipher, four bytes of salt follow it.
    pub key: Secret,
    /// The HMAC key, which is empty for an AEAD cipher.
    pub auth_key: Secret,
    /// Whether the SA has 64-bit extended sequence numbers, whose low half is sent (§2.2.1).
    pub extended: bool,
}

impl Keys {
    /// An SA with 32-bit sequence numbers.
    pub fn new(spi: u32, cipher: Cipher, key: Secret, auth_key: Secret) -> Self {
        Keys { spi, cipher, key, auth_key, extended: false }
    }

    /// A hash that identifies the SA without revealing its keys.
    pub fn fingerprint(&self) -> u64 {
        use sha2::Digest;
        let parts = [
            b"netslice sa",
            &self.spi.to_be_bytes()[..],
            self.key.expose(),
            self.auth_key.expose(),
        ];
        let digest = parts.iter().fold(sha2::Sha256::new(), Digest::chain_update).finalize();
        digest.first_chunk().copied().map_or(0, u64::from_be_bytes)
    }
}

/// A cipher with its keys expanded.
enum CipherState {
    Aead(aead::Aead),
    Cbc(Box<cbc::Cbc>),
}

impl CipherState {
    fn new(keys: &Keys) -> Result<Self> {
        let Keys { spi, cipher, key, auth_key, extended } = keys;
        let key = key.expose();
        let auth_key = auth_key.expose();
        let (key_len, auth_key_len) = cipher.key_lens();
        let refuse = |cause: &str| Error::new(format!("SPI {spi:#x}"), cause);
        let wrong_length = || {
            refuse("a key has the wrong length").fix(format!(
                "{cipher} takes a key of {key_len} bytes and an auth_key of {auth_key_len}"
            ))
        };
        if *spi < 256 {
            return Err(refuse("it is reserved").fix("use 0x100 or more"));
        }
        if key.len() != key_len || auth_key.len() != auth_key_len {
            return Err(wrong_length());
        }
        if *extended && *cipher == Cipher::Aes128Gmac {
            return Err(refuse("GMAC has no extended sequence numbers here"));
        }
        let state = match cipher.hmac() {
            None => aead::Aead::new(keys).map(CipherState::Aead),
            Some(hmac) => {
                cbc::Cbc::new(key, hmac, auth_key).map(|cbc| CipherState::Cbc(cbc.into()))
            }
        };
        state.ok_or_else(wrong_length)
    }
}
