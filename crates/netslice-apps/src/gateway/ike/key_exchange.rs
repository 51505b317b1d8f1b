//! Diffie-Hellman in group 14 (RFC 3526), groups 19 and 20 (RFC 5903) and group 31 (RFC 8031).

use super::message::KeyExchange;
use super::proposal::id;
use crate::common::esp::{Secret, Wiped};
use crypto_bigint::modular::{FixedMontyForm, FixedMontyParams};
use crypto_bigint::{Odd, U384, U2048};
use ring::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey};
use ring::rand::SystemRandom;

/// RFC 3526 §3.
pub const MODP_2048_PRIME: U2048 = U2048::from_be_hex(concat!(
    "FFFFFFFFFFFFFFFFC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74",
    "020BBEA63B139B22514A08798E3404DDEF9519B3CD3A431B302B0A6DF25F1437",
    "4FE1356D6D51C245E485B576625E7EC6F44C42E9A637ED6B0BFF5CB6F406B7ED",
    "EE386BFB5A899FA5AE9F24117C4B1FE649286651ECE45B3DC2007CB8A163BF05",
    "98DA48361C55D39A69163FA8FD24CF5F83655D23DCA3AD961C62F356208552BB",
    "9ED529077096966D670C354E4ABC9804F1746C08CA18217C32905E462E36CE3B",
    "E39E772C180E86039B2783A2EC07A28FB5C55DF06F4C52C9DE2BCBF695581718",
    "3995497CEA956AE515D2261898FA051015728E5A8AACAA68FFFFFFFFFFFFFFFF",
));
const MODP_2048_GENERATOR: U2048 = U2048::from_u8(2);
/// SEC 1 puts this before a point's coordinates, and IKE does not (RFC 5903 §7).
const UNCOMPRESSED: [u8; 1] = [4];

enum Private {
    /// It has 384 bits, where RFC 3526 §8 asks for up to 320.
    Exponent(Secret),
    Scalar(Wiped<Option<EphemeralPrivateKey>>),
}

/// A key pair for one exchange.
pub struct KeyPair {
    private: Private,
    pub public: KeyExchange,
}

/// The curve of a group, and what ring has before its public values.
fn curve(group: u16) -> Option<(&'static agreement::Algorithm, &'static [u8])> {
    match group {
        id::ECP_256 => Some((&agreement::ECDH_P256, &UNCOMPRESSED)),
        id::ECP_384 => Some((&agreement::ECDH_P384, &UNCOMPRESSED)),
        id::CURVE_25519 => Some((&agreement::X25519, &[])),
        _ => None,
    }
}

/// Takes the same time for every exponent. The result is as long as the prime (§2.14).
fn power(base: &U2048, exponent: &Secret) -> Option<Secret> {
    let modulus = FixedMontyParams::new_vartime(Odd::new(MODP_2048_PRIME).into_option()?);
    let result = FixedMontyForm::new(base, &modulus).pow(&U384::from_be_slice(exponent.expose()));
    Some(result.retrieve().to_be_bytes().to_vec().into())
}

impl KeyPair {
    pub fn generate(group: u16) -> Option<Self> {
        if group == id::MODP_2048 {
            let exponent = Secret::random(U384::BYTES).ok()?;
            let public = power(&MODP_2048_GENERATOR, &exponent)?.expose().into();
            let public = KeyExchange { group, public };
            return Some(KeyPair { private: Private::Exponent(exponent), public });
        }
        let (algorithm, prefix) = curve(group)?;
        let generate = || EphemeralPrivateKey::generate(algorithm, &SystemRandom::new()).ok();
        let scalar = generate()?;
        let public = scalar.compute_public_key().ok()?.as_ref().strip_prefix(prefix)?.into();
        let private = Private::Scalar(Wiped::new(Some(scalar), Some(generate()?)));
        Some(KeyPair { private, public: KeyExchange { group, public } })
    }

    /// The shared secret, unless the peer's value is not a valid one of our group (RFC 6989).
    pub fn agree(self, theirs: &KeyExchange) -> Option<Secret> {
        if theirs.group != self.public.group || theirs.public.len() != self.public.public.len() {
            return None;
        }
        match self.private {
            Private::Exponent(exponent) => {
                let value = U2048::from_be_slice(&theirs.public);
                let is_valid =
                    value > U2048::ONE && value < MODP_2048_PRIME.wrapping_sub(&U2048::ONE);
                if is_valid { power(&value, &exponent) } else { None }
            }
            Private::Scalar(mut scalar) => {
                let (algorithm, prefix) = curve(theirs.group)?;
                let point = UnparsedPublicKey::new(algorithm, [prefix, &theirs.public].concat());
                agreement::agree_ephemeral(scalar.take()?, &point, |it| it.to_vec().into()).ok()
            }
        }
    }
}
