//! The AEAD ciphers of ESP: AES-GCM (RFC 4106), ChaCha20-Poly1305 (RFC 7634) and GMAC (RFC 4543).
//!
//! AES-GCM comes from ipsec-mb where the system has it and the CPU has VAES with AVX-512. All else
//! comes from ring.

use super::{Cipher, HEADER, ICV, Keys, SALT, Wiped};
use netslice::ipsec_mb::{self, Parameters};
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use std::sync::LazyLock;
use subtle::ConstantTimeEq;

/// The length of the explicit IV, which follows the ESP header.
pub const IV: usize = 8;
/// The lengths at which ipsec-mb is checked before its first use. They take its different paths.
const SELF_TEST_LENGTHS: [usize; 8] = [0, 5, 64, 255, 256, 769, 1440, 9000];

/// A library that does not give ring's results is never used.
static IPSEC_MB_IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
    let agrees = |cipher| SELF_TEST_LENGTHS.iter().all(|&len| libraries_agree(cipher, len, true));
    let is_usable = agrees(Cipher::Aes128Gcm) && agrees(Cipher::Aes256Gcm);
    if !is_usable && let Some(version) = ipsec_mb::version() {
        log::warn!("ipsec-mb {version} has failed its self-test, so ring does AES-GCM");
    }
    is_usable
});

impl Cipher {
    fn is_gcm(self) -> bool {
        matches!(self, Cipher::Aes128Gcm | Cipher::Aes256Gcm)
    }

    /// The library that encrypts with this cipher on this machine.
    pub fn library(self) -> &'static str {
        if self.is_gcm() && *IPSEC_MB_IS_USABLE {
            "ipsec-mb"
        } else if self.has_counter() {
            "ring"
        } else {
            "RustCrypto"
        }
    }
}

enum Key {
    IpsecMb(ipsec_mb::Key),
    Ring(Wiped<LessSafeKey>),
    /// ring's AES-GCM, with the whole packet as additional data.
    Gmac(Wiped<LessSafeKey>),
}

fn ring_key(cipher: Cipher, key: &[u8]) -> Option<Wiped<LessSafeKey>> {
    let algorithm = match cipher {
        Cipher::Aes128Gcm | Cipher::Aes128Gmac => &aead::AES_128_GCM,
        Cipher::Aes256Gcm => &aead::AES_256_GCM,
        Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        _ => return None,
    };
    let expand = |key| UnboundKey::new(algorithm, key).ok().map(LessSafeKey::new);
    // The blank key has the same algorithm, so that it overwrites the same bytes.
    Some(Wiped::new(expand(key)?, expand([0; 32].get(..key.len())?)?))
}

/// The expanded key of one SA.
pub struct Aead {
    key: Key,
    salt: [u8; SALT],
    extended: bool,
}

impl Aead {
    pub fn new(keys: &Keys) -> Option<Self> {
        let (key, &salt) = keys.key.expose().split_last_chunk()?;
        let key = match keys.cipher {
            cipher if cipher.is_gcm() && *IPSEC_MB_IS_USABLE => {
                Key::IpsecMb(ipsec_mb::Key::new(key)?)
            }
            Cipher::Aes128Gmac => Key::Gmac(ring_key(keys.cipher, key)?),
            cipher => Key::Ring(ring_key(cipher, key)?),
        };
        Some(Aead { key, salt, extended: keys.extended })
    }

    /// The nonce is the salt and the IV. The additional data is the SPI and the sequence number
    /// (RFC 4106 §4 and §5).
    #[inline(always)]
    fn parameters(&self, head: &[u8; HEADER + IV], number: u64) -> Parameters {
        let head = u128::from_be_bytes(*head);
        let spi = head >> 96;
        let iv = u128::from(head as u64);
        let salt = u128::from(u32::from_be_bytes(self.salt));
        let (number, additional_len) = if self.extended { (number, 12) } else { (number << 32, 8) };
        Parameters {
            nonce: (salt << 96 | iv << 32).to_be_bytes(),
            additional: (spi << 96 | u128::from(number) << 32).to_be_bytes(),
            additional_len,
        }
    }

    /// Encrypts a packet in place. `signed` is all of it but the ICV, with the header and the IV
    /// written. On failure it is overwritten, so that no plaintext can leave.
    #[inline(always)]
    pub fn seal(&self, signed: &mut [u8], number: u64, icv: &mut [u8; ICV]) {
        let Some((head, body)) = signed.split_first_chunk_mut() else { return signed.fill(0) };
        let parameters = self.parameters(head, number);
        let nonce = ring_nonce(&parameters);
        let tag = match &self.key {
            Key::IpsecMb(key) => return key.encrypt(&parameters, body, icv),
            Key::Ring(key) => key.seal_in_place_separate_tag(nonce, ring_aad(&parameters), body),
            Key::Gmac(key) => key.seal_in_place_separate_tag(nonce, Aad::from(&*signed), &mut []),
        };
        match tag {
            Ok(tag) => icv.copy_from_slice(tag.as_ref()),
            Err(_) => signed.fill(0),
        }
    }

    /// Decrypts a packet in place, and returns whether it is authentic. If not, none of its
    /// plaintext is left.
    #[inline(always)]
    pub fn open(&self, signed: &mut [u8], number: u64, icv: &[u8; ICV]) -> bool {
        let Some((head, body)) = signed.split_first_chunk_mut() else { return false };
        let parameters = self.parameters(head, number);
        let nonce = ring_nonce(&parameters);
        let tag = (*icv).into();
        match &self.key {
            Key::IpsecMb(key) => {
                let mut expected = [0; ICV];
                key.decrypt(&parameters, body, &mut expected);
                let is_authentic = are_equal(&expected, icv);
                if !is_authentic {
                    body.fill(0);
                }
                is_authentic
            }
            Key::Ring(key) => {
                key.open_in_place_separate_tag(nonce, ring_aad(&parameters), tag, body, 0..).is_ok()
            }
            Key::Gmac(key) => key
                .open_in_place_separate_tag(nonce, Aad::from(&*signed), tag, &mut [], 0..)
                .is_ok(),
        }
    }
}

/// Compares in constant time. One wide word is many times faster than 16 bytes.
#[inline(always)]
fn are_equal(left: &[u8; ICV], right: &[u8; ICV]) -> bool {
    let difference = u128::from_ne_bytes(*left) ^ u128::from_ne_bytes(*right);
    (difference as u64 | (difference >> 64) as u64).ct_eq(&0).into()
}

#[inline(always)]
fn ring_nonce(parameters: &Parameters) -> Nonce {
    let [nonce @ .., _, _, _, _] = parameters.nonce;
    Nonce::assume_unique_for_key(nonce)
}

#[inline(always)]
fn ring_aad(parameters: &Parameters) -> Aad<&[u8]> {
    Aad::from(&parameters.additional[..parameters.additional_len])
}

/// Whether ipsec-mb seals `len` bytes as ring does, opens the result, and refuses a damaged one.
/// It is false without ipsec-mb.
fn libraries_agree(cipher: Cipher, len: usize, extended: bool) -> bool {
    const NUMBER: u64 = 0x0102_0304_0506_0708;
    let pattern = |len: usize| (0..len).map(|at| (at * 31 + len) as u8).collect::<Vec<_>>();
    let key = pattern(cipher.key_lens().0 - SALT);
    let Some(ring) = ring_key(cipher, &key).map(Key::Ring) else { return false };
    let Some(fast) = ipsec_mb::Key::new(&key).map(Key::IpsecMb) else { return false };
    let [ring, fast] = [ring, fast].map(|key| Aead { key, salt: *b"salt", extended });

    let plain = pattern(HEADER + IV + len);
    let seal = |aead: &Aead| {
        let mut packet = plain.clone();
        let mut icv = [0; ICV];
        aead.seal(&mut packet, NUMBER, &mut icv);
        (packet, icv)
    };
    let (sealed, icv) = seal(&ring);
    let mut opened = sealed.clone();
    let mut damaged = sealed.clone();
    damaged[HEADER + IV + len - 1] ^= 1;
    seal(&fast) == (sealed, icv)
        && fast.open(&mut opened, NUMBER, &icv)
        && opened == plain
        && !fast.open(&mut damaged, NUMBER, &icv)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipsec_mb_is_used_where_it_loads_and_agrees_with_ring_at_every_length() {
        let is_loaded = ipsec_mb::version().is_some();
        for cipher in [Cipher::Aes128Gcm, Cipher::Aes256Gcm] {
            assert_eq!(cipher.library(), if is_loaded { "ipsec-mb" } else { "ring" });
            for len in (0..=9216).chain((9217..65_535).step_by(257)) {
                assert_eq!(libraries_agree(cipher, len, len % 3 == 0), is_loaded, "{cipher} {len}");
            }
        }
    }

    #[test]
    fn every_bit_of_an_icv_counts() {
        assert!(are_equal(&[7; ICV], &[7; ICV]));
        assert!((0..128).all(|bit| !are_equal(&[0; ICV], &(1u128 << bit).to_be_bytes())));
    }
}
