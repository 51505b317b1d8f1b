//! ESP (RFC 4303) on bytes: security associations that seal and open packets in place.
//!
//! The [gateway](crate::gateway) puts the tunnel's headers around these.

mod cbc;
mod open;
mod replay;
mod seal;
mod secret;

pub use open::{Inbound, Opened};
pub use seal::{Outbound, Plain};
pub use secret::Secret;
pub(crate) use secret::Wiped;

use netslice::{Error, Result};
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use std::{fmt, str::FromStr};

/// The IP protocol number.
pub const PROTOCOL: u8 = 50;
/// The next header of a packet that carries nothing (§2.6).
pub(crate) const DUMMY: u8 = 59;

/// The SPI and the sequence number.
const HEADER: usize = 8;
/// The length of the padding, and the next header.
const TRAILER: usize = 2;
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
    /// RFC 4543, which **does not encrypt**. No name is read as this one.
    Aes128Gmac,
}

impl Cipher {
    /// All that encrypt.
    pub const ALL: &[Cipher] = &[
        Cipher::Aes128Gcm,
        Cipher::Aes256Gcm,
        Cipher::ChaCha20Poly1305,
        Cipher::Aes128CbcSha256,
        Cipher::Aes256CbcSha256,
    ];

    fn aead(self) -> Option<&'static aead::Algorithm> {
        match self {
            Cipher::Aes128Gcm | Cipher::Aes128Gmac => Some(&aead::AES_128_GCM),
            Cipher::Aes256Gcm => Some(&aead::AES_256_GCM),
            Cipher::ChaCha20Poly1305 => Some(&aead::CHACHA20_POLY1305),
            _ => None,
        }
    }

    /// Whether it is ruined by a sequence number that is used twice with one key.
    #[inline]
    pub fn has_counter(self) -> bool {
        !matches!(self, Cipher::Aes128CbcSha256 | Cipher::Aes256CbcSha256)
    }

    /// The lengths of [`Keys::key`] and [`Keys::auth_key`].
    pub fn key_lens(self) -> (usize, usize) {
        let len =
            if matches!(self, Cipher::Aes128Gcm | Cipher::Aes128Gmac | Cipher::Aes128CbcSha256) {
                16
            } else {
                32
            };
        if self.has_counter() { (len + SALT, 0) } else { (len, 32) }
    }

    /// The bytes before the payload.
    #[inline]
    pub fn front(self) -> usize {
        HEADER + if self.has_counter() { 8 } else { cbc::BLOCK }
    }

    /// What the encrypted part that we send is a multiple of, less one. GCM could do with less, but
    /// a part of a block takes it as long as ten whole ones.
    #[inline]
    fn mask(self) -> usize {
        if self == Cipher::ChaCha20Poly1305 { 3 } else { cbc::BLOCK - 1 }
    }

    /// The bytes after a payload of `len`.
    #[inline]
    pub fn back(self, len: usize) -> usize {
        ((len + TRAILER).wrapping_neg() & self.mask()) + TRAILER + ICV
    }

    /// The longest payload of an ESP packet of at most `len` bytes.
    pub fn capacity(self, len: usize) -> usize {
        (len.saturating_sub(self.front() + ICV) & !self.mask()).saturating_sub(TRAILER)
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
            Cipher::Aes128Gmac => "unencrypted",
        })
    }
}

impl FromStr for Cipher {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        Self::ALL.iter().copied().find(|one| bare(&one.to_string()) == bare(text)).ok_or_else(
            || {
                let all: Vec<_> = Self::ALL.iter().map(Cipher::to_string).collect();
                Error::new(format!("`{text}`"), "that is no cipher")
                    .fix(format!("choose from {}", all.join(", ")))
            },
        )
    }
}

/// One direction's security association, as both ends know it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Keys {
    /// Names it to the receiver.
    pub spi: u32,
    /// The cipher.
    pub cipher: Cipher,
    /// For a cipher that has a counter, the key and then four bytes of salt.
    pub key: Secret,
    /// Empty for those.
    pub auth_key: Secret,
    /// Whether sequence numbers have 64 bits, of which the low half is sent (§2.2.1).
    pub extended: bool,
}

impl Keys {
    /// With sequence numbers of 32 bits.
    pub fn new(spi: u32, cipher: Cipher, key: Secret, auth_key: Secret) -> Self {
        Keys { spi, cipher, key, auth_key, extended: false }
    }

    /// Tells this SA from others, and gives nothing of its keys away.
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
enum Keyed {
    Aead(Wiped<LessSafeKey>, [u8; SALT]),
    Cbc(Box<cbc::Cbc>),
}

impl Keyed {
    fn new(Keys { spi, cipher, key, auth_key, extended }: &Keys) -> Result<Self> {
        let key = key.expose();
        let auth_key = auth_key.expose();
        let lens = cipher.key_lens();
        let refuse = || {
            Error::new(format!("SPI {spi:#x}"), "a key has the wrong length").fix(format!(
                "{cipher} takes a key of {} bytes and an auth_key of {}",
                lens.0, lens.1
            ))
        };
        if *spi < 256 {
            return Err(
                Error::new(format!("SPI {spi:#x}"), "it is reserved").fix("use 0x100 or more")
            );
        } else if (key.len(), auth_key.len()) != lens {
            return Err(refuse());
        } else if *extended && *cipher == Cipher::Aes128Gmac {
            return Err(Error::new(
                format!("SPI {spi:#x}"),
                "GMAC has no extended sequence numbers here",
            ));
        }
        let keyed = match (cipher.aead(), key.split_last_chunk()) {
            (Some(algorithm), Some((key, salt))) => {
                let expand = |key| UnboundKey::new(algorithm, key).ok().map(LessSafeKey::new);
                // The blank is of the same kind, so that it covers the same bytes.
                let both = expand(key).zip(expand(&[0; 32][..key.len()]));
                both.map(|(key, blank)| Keyed::Aead(Wiped::new(key, blank), *salt))
            }
            _ => cbc::Cbc::new(key, auth_key).map(|cbc| Keyed::Cbc(cbc.into())),
        };
        keyed.ok_or_else(refuse)
    }
}

#[inline(always)]
fn nonce(salt: [u8; SALT], iv: [u8; 8]) -> Nonce {
    let mut nonce = [0; aead::NONCE_LEN];
    nonce[..SALT].copy_from_slice(&salt);
    nonce[SALT..].copy_from_slice(&iv);
    Nonce::assume_unique_for_key(nonce)
}

/// RFC 4106 §5.
#[inline(always)]
fn associated(spi: u32, number: u64, extended: bool, bytes: &mut [u8; 12]) -> Aad<&[u8]> {
    bytes[..4].copy_from_slice(&spi.to_be_bytes());
    bytes[4..].copy_from_slice(&if extended { number } else { number << 32 }.to_be_bytes());
    Aad::from(&bytes[..if extended { 12 } else { 8 }])
}
