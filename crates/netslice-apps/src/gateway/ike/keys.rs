//! Derives the keys of an IKE SA (§2.14) and of its children (§2.17), encrypts its messages (§3.14, RFC 5282),
//! and proves the pre-shared key (§2.15).

use super::identity::Identity;
use super::message::Auth;
use super::proposal::Suite;
use crate::common::esp::{Cipher, Keys, Secret};
use aes::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use aes::{Aes128, Aes256, Block};
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use subtle::ConstantTimeEq;

const SHARED_KEY_METHOD: u8 = 2;
const KEY_PAD: &[u8] = b"Key Pad for IKEv2";
/// This is half the key of the strongest PRF (§2.10).
const NONCE_LEN: usize = 32;
const AEAD_IV_LEN: usize = 8;
const SALT_LEN: usize = 4;
const BLOCK_LEN: usize = 16;

fn random_bytes(len: usize) -> Option<Vec<u8>> {
    Some(Secret::random(len).ok()?.expose().into())
}

pub fn random_nonce() -> Option<Vec<u8>> {
    random_bytes(NONCE_LEN)
}

/// A number that is never zero, so it can be an SPI.
pub fn random_number() -> Option<u64> {
    Some(u64::from_be_bytes(*random_bytes(8)?.first_chunk()?).max(1))
}

pub fn prf(algorithm: hmac::Algorithm, key: &[u8], parts: &[&[u8]]) -> Secret {
    let mut context = hmac::Context::with_key(&hmac::Key::new(algorithm, key));
    parts.iter().for_each(|part| context.update(part));
    context.sign().as_ref().to_vec().into()
}

/// Cuts keys of these lengths from prf+ (§2.13).
fn expand<const N: usize>(
    algorithm: hmac::Algorithm,
    key: &Secret,
    seed: &[&[u8]],
    lengths: [usize; N],
) -> [Secret; N] {
    let mut block = Secret::default();
    let mut used = 0;
    let mut counter = 0u8;
    let mut next_byte = || {
        if used == block.expose().len() {
            counter += 1;
            block =
                prf(algorithm, key.expose(), &[&[block.expose()], seed, &[&[counter]]].concat());
            used = 0;
        }
        used += 1;
        block.expose()[used - 1]
    };
    // Each vector gets its exact size at once, so no copy of a key is left behind.
    lengths.map(|len| (0..len).map(|_| next_byte()).collect::<Vec<_>>().into())
}

/// What both ends of an exchange put into new keys.
pub struct KeySource<'a> {
    pub nonces: [&'a [u8]; 2],
    /// The result of Diffie-Hellman, which is empty for a child SA without it.
    pub shared: &'a Secret,
}

/// The first two messages and their nonces, which authentication covers.
pub struct Transcript {
    pub messages: [Vec<u8>; 2],
    pub nonces: [Vec<u8>; 2],
}

impl Transcript {
    pub fn key_source<'a>(&'a self, shared: &'a Secret) -> KeySource<'a> {
        KeySource { nonces: self.nonces.each_ref().map(Vec::as_slice), shared }
    }
}

/// The keys of an IKE SA. Each pair has one for what each side sends.
pub struct SaKeys {
    pub suite: Suite,
    derivation: Secret,
    integrity: [Secret; 2],
    encryption: [Secret; 2],
    authentication: [Secret; 2],
    /// How many times we have encrypted, which is the IV of an AEAD cipher.
    sealed: u64,
}

impl SaKeys {
    /// `old` has the keys of the SA that this one replaces (§2.18).
    pub fn derive(
        suite: Suite,
        spis: [u64; 2],
        source: KeySource<'_>,
        old: Option<&SaKeys>,
    ) -> Self {
        let nonces = source.nonces.concat();
        let shared = source.shared.expose();
        let seed = match old {
            Some(old) => prf(old.suite.prf, old.derivation.expose(), &[shared, &nonces]),
            None => prf(suite.prf, &nonces, &[shared]),
        };
        let spis = spis.map(u64::to_be_bytes).concat();
        let prf_len = suite.prf.digest_algorithm().output_len();
        let (key_len, integrity_len) = suite.cipher.key_lens();
        let lengths = [prf_len, integrity_len, integrity_len, key_len, key_len, prf_len, prf_len];
        let [sk_d, sk_ai, sk_ar, sk_ei, sk_er, sk_pi, sk_pr] =
            expand(suite.prf, &seed, &[&nonces, &spis], lengths);
        SaKeys {
            suite,
            derivation: sk_d,
            integrity: [sk_ai, sk_ar],
            encryption: [sk_ei, sk_er],
            authentication: [sk_pi, sk_pr],
            sealed: 0,
        }
    }

    /// The two SAs of a child: that of the exchange's initiator to send with, and that of its responder.
    /// `spis` are in the same order.
    pub fn for_child(&self, cipher: Cipher, spis: [u32; 2], source: KeySource<'_>) -> [Keys; 2] {
        let (key_len, integrity_len) = cipher.key_lens();
        let seed = [source.shared.expose(), source.nonces[0], source.nonces[1]];
        let lengths = [key_len, integrity_len, key_len, integrity_len];
        let [key_i, integrity_i, key_r, integrity_r] =
            expand(self.suite.prf, &self.derivation, &seed, lengths);
        [
            Keys::new(spis[0], cipher, key_i, integrity_i),
            Keys::new(spis[1], cipher, key_r, integrity_r),
        ]
    }

    /// The AUTH payload of `side`.
    pub fn prove(
        &self,
        psk: &Secret,
        side: usize,
        identity: &Identity,
        first: &Transcript,
    ) -> Auth {
        let algorithm = self.suite.prf;
        let bound_identity = prf(algorithm, self.authentication[side].expose(), &[identity.body()]);
        let key = prf(algorithm, psk.expose(), &[KEY_PAD]);
        let signed = [&first.messages[side][..], &first.nonces[1 - side], bound_identity.expose()];
        Auth {
            method: SHARED_KEY_METHOD,
            data: prf(algorithm, key.expose(), &signed).expose().into(),
        }
    }

    fn iv_len(&self) -> usize {
        if self.suite.cipher.has_counter() { AEAD_IV_LEN } else { BLOCK_LEN }
    }

    /// The length of the padding, without the byte that counts it.
    fn padding_len(&self, len: usize) -> usize {
        if self.suite.cipher.has_counter() { 0 } else { BLOCK_LEN - 1 - len % BLOCK_LEN }
    }

    /// How much [`seal`](Self::seal) appends for `len` bytes.
    pub fn sealed_len(&self, len: usize) -> usize {
        self.iv_len() + len + self.padding_len(len) + 1 + self.suite.cipher.icv_len()
    }

    fn aead(&self, side: usize, iv: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let (key, salt) = self.encryption[side].expose().split_last_chunk::<SALT_LEN>()?;
        let algorithm = match self.suite.cipher {
            Cipher::Aes128Gcm => &aead::AES_128_GCM,
            Cipher::Aes256Gcm => &aead::AES_256_GCM,
            _ => &aead::CHACHA20_POLY1305,
        };
        let nonce = Nonce::try_assume_unique_for_key(&[salt, iv].concat()).ok()?;
        Some((LessSafeKey::new(UnboundKey::new(algorithm, key).ok()?), nonce))
    }

    fn checksum(&self, side: usize, signed: &[u8]) -> Option<Vec<u8>> {
        let cipher = self.suite.cipher;
        let whole = prf(cipher.hmac()?, self.integrity[side].expose(), &[signed]);
        Some(whole.expose().get(..cipher.icv_len())?.into())
    }

    /// Appends the IV, the ciphertext and the checksum to `message`, which has the headers.
    pub fn seal(&mut self, side: usize, mut message: Vec<u8>, plaintext: &[u8]) -> Option<Vec<u8>> {
        let padding_len = self.padding_len(plaintext.len());
        let mut text = [plaintext, &vec![0; padding_len], &[padding_len as u8]].concat();
        if self.suite.cipher.has_counter() {
            self.sealed += 1;
            let iv = self.sealed.to_be_bytes();
            let (key, nonce) = self.aead(side, &iv)?;
            key.seal_in_place_append_tag(nonce, Aad::from(&message), &mut text).ok()?;
            return Some([&message, &iv[..], &text].concat());
        }
        let iv = random_bytes(BLOCK_LEN)?;
        let key = self.encryption[side].expose();
        let (blocks, _) = Block::slice_as_chunks_mut(&mut text);
        match cbc::Encryptor::<Aes128>::new_from_slices(key, &iv) {
            Ok(mut aes) => aes.encrypt_blocks(blocks),
            Err(_) => {
                cbc::Encryptor::<Aes256>::new_from_slices(key, &iv).ok()?.encrypt_blocks(blocks)
            }
        }
        message.extend(iv.iter().chain(&text));
        message.extend(self.checksum(side, &message)?);
        Some(message)
    }

    /// The plaintext of an authentic `message`, whose IV is at `start`.
    pub fn open(&self, side: usize, message: &[u8], start: usize) -> Option<Vec<u8>> {
        let (headers, rest) = message.split_at_checked(start)?;
        let (iv, rest) = rest.split_at_checked(self.iv_len())?;
        let mut text = rest.to_vec();
        let text_len = rest.len().checked_sub(self.suite.cipher.icv_len())?;
        if self.suite.cipher.has_counter() {
            let (key, nonce) = self.aead(side, iv)?;
            key.open_in_place(nonce, Aad::from(headers), &mut text).ok()?;
        } else {
            let (signed, checksum) = message.split_at(start + iv.len() + text_len);
            let is_authentic: bool = self.checksum(side, signed)?.ct_eq(checksum).into();
            if !is_authentic || !text_len.is_multiple_of(BLOCK_LEN) {
                return None;
            }
            let key = self.encryption[side].expose();
            let (blocks, _) = Block::slice_as_chunks_mut(&mut text[..text_len]);
            match cbc::Decryptor::<Aes128>::new_from_slices(key, iv) {
                Ok(mut aes) => aes.decrypt_blocks(blocks),
                Err(_) => {
                    cbc::Decryptor::<Aes256>::new_from_slices(key, iv).ok()?.decrypt_blocks(blocks)
                }
            }
        }
        text.truncate(text_len);
        let padding_len = text.pop()?;
        text.truncate(text.len().checked_sub(padding_len.into())?);
        Some(text)
    }
}

impl Auth {
    pub fn is_by_shared_key(&self) -> bool {
        self.method == SHARED_KEY_METHOD
    }

    /// Compares in constant time.
    pub fn equals(&self, expected: &Auth) -> bool {
        self.method == expected.method && bool::from(self.data.ct_eq(&expected.data))
    }
}
