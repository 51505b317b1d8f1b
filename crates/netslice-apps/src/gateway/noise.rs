//! X25519 key pairs, and the Noise IK handshake. Most of this file wraps the `snow` crate's
//! primitives so that they wipe their keys.

use crate::common::esp::{Secret, Wiped};
use base64::prelude::*;
use netslice::{Error, Result};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{self, Dh, Random};
use std::{fmt, str::FromStr};

const PATTERN: &str = "Noise_IK_25519_ChaChaPoly_SHA256";
const LEN: usize = 32;

/// An X25519 private key. As text it is in Base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrivateKey(Secret);

/// An X25519 public key. As text it is in Base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(super) [u8; LEN]);

impl PrivateKey {
    /// A new random key.
    pub fn generate() -> Result<Self> {
        Secret::random(LEN).map(PrivateKey)
    }

    /// A key that is derived from `seed`, and so is no secret. It is for unencrypted tunnels.
    pub(super) fn known_from(seed: &[u8]) -> Self {
        PrivateKey(<sha2::Sha256 as sha2::Digest>::digest(seed).to_vec().into())
    }

    /// The text for a key file.
    pub fn to_text(&self) -> Secret {
        BASE64_STANDARD.encode(self.0.expose()).into_bytes().into()
    }

    fn curve(&self) -> Option<Box<dyn Dh>> {
        let mut curve = WipingResolver.resolve_dh(&DHChoice::Curve25519)?;
        curve.set(self.0.expose());
        Some(curve)
    }

    /// The matching public key.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.curve().and_then(|curve| curve.pubkey().try_into().ok()).unwrap_or_default())
    }

    /// The Diffie-Hellman secret shared with `peer`, or `None` if `peer` is a point of low order.
    pub(super) fn agree(&self, peer: PublicKey) -> Option<Secret> {
        let curve = self.curve()?;
        let shared = Secret::filled(LEN, |out| curve.dh(&peer.0, out)).ok()?;
        // The fold has no early exit, so its time does not depend on the secret.
        let is_zero = shared.expose().iter().fold(0, |any, byte| any | byte) == 0;
        if is_zero { None } else { Some(shared) }
    }
}

fn decode(text: &str) -> Result<Secret> {
    let bytes = BASE64_STANDARD.decode(text.trim()).ok().map(Secret::from);
    bytes.filter(|bytes| bytes.expose().len() == LEN).ok_or_else(|| {
        Error::new("the key", "it is not 32 bytes in Base64")
            .fix("make one with `netslice gateway keygen FILE`")
    })
}

impl FromStr for PrivateKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        decode(text).map(PrivateKey)
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        decode(text).map(|bytes| PublicKey(bytes.expose().try_into().unwrap_or_default()))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

/// The state of a handshake, which is wiped on drop.
pub type Noise = Wiped<snow::HandshakeState>;

/// Starts a handshake: as the initiator if `peer` is given, and otherwise as the responder.
pub fn begin(own: &PrivateKey, peer: Option<PublicKey>, prologue: &[u8]) -> Option<Noise> {
    let build = |own: &[u8]| {
        let builder = snow::Builder::with_resolver(PATTERN.parse()?, Box::new(WipingResolver));
        let builder = builder.local_private_key(own)?.prologue(prologue)?;
        match &peer {
            Some(peer) => builder.remote_public_key(&peer.0)?.build_initiator(),
            None => builder.build_responder(),
        }
    };
    Some(Wiped::new(build(own.0.expose()).ok()?, build(&[0; LEN]).ok()?))
}

/// Runs `work`, and then overwrites the stack that it used, where snow leaves copies of its keys.
pub fn with_wiped_stack<T>(work: impl FnOnce() -> T) -> T {
    const DEPTH: usize = 64 << 10;
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = in_own_frame(work);
    zeroize::zeroize_stack::<DEPTH>();
    result
}

/// Supplies snow with primitives that wipe their keys on drop.
struct WipingResolver;

impl CryptoResolver for WipingResolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        DefaultResolver.resolve_rng()
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::new(WipedCurve(DefaultResolver.resolve_dh(choice)?)))
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn types::Hash>> {
        Some(Box::new(WipedHash(DefaultResolver.resolve_hash(choice)?)))
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        Some(Box::new(WipedCipher(DefaultResolver.resolve_cipher(choice)?)))
    }
}

struct WipedCurve(Box<dyn Dh>);

impl Drop for WipedCurve {
    fn drop(&mut self) {
        self.0.set(&[0; LEN]);
        std::hint::black_box(&*self.0);
    }
}

impl Dh for WipedCurve {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn pub_len(&self) -> usize {
        self.0.pub_len()
    }

    fn priv_len(&self) -> usize {
        self.0.priv_len()
    }

    fn set(&mut self, key: &[u8]) {
        self.0.set(key);
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), snow::Error> {
        self.0.generate(random)
    }

    fn pubkey(&self) -> &[u8] {
        self.0.pubkey()
    }

    fn privkey(&self) -> &[u8] {
        self.0.privkey()
    }

    fn dh(&self, peer: &[u8], out: &mut [u8]) -> Result<(), snow::Error> {
        self.0.dh(peer, out)
    }
}

/// At the end of a handshake, snow stores each direction's key in one of these.
struct WipedCipher(Box<dyn types::Cipher>);

impl Drop for WipedCipher {
    fn drop(&mut self) {
        self.0.set(&[0; LEN]);
        std::hint::black_box(&*self.0);
    }
}

impl types::Cipher for WipedCipher {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn set(&mut self, key: &[u8; LEN]) {
        self.0.set(key);
    }

    fn encrypt(&self, nonce: u64, associated: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        self.0.encrypt(nonce, associated, plain, out)
    }

    fn decrypt(
        &self,
        nonce: u64,
        associated: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        self.0.decrypt(nonce, associated, sealed, out)
    }
}

/// A hash's buffer holds its last input, from which a key was derived.
struct WipedHash(Box<dyn types::Hash>);

impl Drop for WipedHash {
    fn drop(&mut self) {
        // Input that is shorter than a block is copied to the buffer.
        self.0.reset();
        self.0.input(&[0; 63]);
        std::hint::black_box(&*self.0);
    }
}

impl types::Hash for WipedHash {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn block_len(&self) -> usize {
        self.0.block_len()
    }

    fn hash_len(&self) -> usize {
        self.0.hash_len()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn input(&mut self, data: &[u8]) {
        self.0.input(data);
    }

    fn result(&mut self, out: &mut [u8]) {
        self.0.result(out);
    }
}
