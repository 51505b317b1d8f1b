//! What the primitives must refuse. That they agree with another implementation shows in the tests with strongSwan.

use super::*;
use crate::gateway::ike::key_exchange::{KeyPair, MODP_2048_PRIME};
use crate::gateway::ike::message::KeyExchange;
use crate::gateway::ike::proposal::id;
use crypto_bigint::U2048;

fn is_taken(group: u16, public: &[u8]) -> bool {
    let theirs = KeyExchange { group, public: public.into() };
    KeyPair::generate(group).unwrap().agree(&theirs).is_some()
}

#[test]
fn public_values_outside_their_group_are_refused() {
    let below_prime = |less: u8| MODP_2048_PRIME.wrapping_sub(&U2048::from_u8(less));
    for value in [U2048::ZERO, U2048::ONE, below_prime(1), below_prime(0), U2048::MAX] {
        assert!(!is_taken(id::MODP_2048, &value.to_be_bytes()));
    }
    for value in [U2048::from_u8(2), below_prime(2)] {
        assert!(is_taken(id::MODP_2048, &value.to_be_bytes()));
    }
    for group in [id::MODP_2048, id::ECP_256, id::ECP_384, id::CURVE_25519] {
        let valid = KeyPair::generate(group).unwrap().public.public;
        assert!(is_taken(group, &valid));
        assert!(!is_taken(group, &valid[1..]));
        assert!(!is_taken(group, &vec![0; valid.len()]));
        let of_other_group = KeyExchange { group: 24, public: valid };
        assert!(KeyPair::generate(group).unwrap().agree(&of_other_group).is_none());
    }
    assert!(!is_taken(id::ECP_256, &[1; 64]) && !is_taken(id::ECP_384, &[1; 96]));
}

#[test]
fn the_top_bit_of_an_x25519_value_is_ignored() {
    let [ours, theirs] = [(); 2].map(|()| KeyPair::generate(id::CURVE_25519).unwrap());
    let mut marked = theirs.public.clone();
    marked.public[31] |= 0x80;
    let expected = theirs.agree(&ours.public).unwrap();
    assert_eq!(ours.agree(&marked).unwrap(), expected);
}

#[test]
fn a_message_opens_only_unchanged_and_in_its_direction_and_no_iv_repeats() {
    for cipher in ["aes128gcm16", "aes256gcm16", "chacha20poly1305", "aes128", "aes256"] {
        let mut keys = keys(&format!("{cipher}-sha384-ecp256"));
        let [first, second] = [(); 2].map(|()| keys.seal(0, b"head".into(), b"text").unwrap());
        assert_ne!(first[4..12], second[4..12]);
        assert_eq!(first.len(), 4 + keys.sealed_len(4));
        assert_eq!(keys.open(0, &first, 4).unwrap(), b"text");
        assert_eq!(keys.open(1, &first, 4), None);
        for at in 0..first.len() {
            let mut changed = first.clone();
            changed[at] ^= 1;
            assert_eq!(keys.open(0, &changed, 4), None);
            assert_eq!(keys.open(0, &first[..at], 4), None);
        }
    }
}

#[test]
fn authentic_ciphertext_that_is_not_in_whole_blocks_is_refused() {
    let mut keys = keys("aes128-sha256-ecp256");
    // The checksum covers the headers too, so with a shorter header the same message has a longer ciphertext.
    let message = keys.seal(0, vec![0; 16], &[0; 300]).unwrap();
    assert!((1..16).all(|start| keys.open(0, &message, start).is_none()));
}

#[test]
fn a_childs_keys_differ_by_direction_and_depend_on_its_key_exchange() {
    let keys = keys("aes128-sha256-ecp256");
    let child = |shared: &[u8]| {
        let source = KeySource { nonces: [&[1; 16], &[2; 16]], shared: &shared.to_vec().into() };
        keys.for_child(keys.suite.cipher, [256, 256], source).map(|it| it.fingerprint())
    };
    let mut all = [child(&[]), child(&[1])].concat();
    all.sort();
    all.dedup();
    assert_eq!(all.len(), 4);
}

#[test]
fn a_rekey_takes_its_seed_from_the_old_prf_and_its_keys_from_the_new_one() {
    use ring::hmac::{self, HMAC_SHA256, HMAC_SHA512};
    let sign = |algorithm, key: &[u8], parts: &[&[u8]]| {
        hmac::sign(&hmac::Key::new(algorithm, key), &parts.concat()).as_ref().to_vec()
    };
    // §2.14 and §2.18 by hand, for the values in `keys`. SK_d is the first block of prf+.
    let nonces = [[1; 16], [2; 16]].concat();
    let spis = [1u64, 2].map(u64::to_be_bytes).concat();
    let first_seed = sign(HMAC_SHA256, &nonces, &[&[3; 32]]);
    let first_sk_d = sign(HMAC_SHA256, &first_seed, &[&nonces, &spis, &[1]]);
    let seed = sign(HMAC_SHA256, &first_sk_d, &[&[3; 32], &nonces]);
    let sk_d = sign(HMAC_SHA512, &seed, &[&nonces, &spis, &[1]]);
    let child_keys = sign(HMAC_SHA512, &sk_d, &[&[3; 32], &nonces, &[1]]);

    let shared = vec![3; 32].into();
    let source = || KeySource { nonces: [&[1; 16], &[2; 16]], shared: &shared };
    let suite = keys("aes128gcm16-prfsha512-ecp256").suite;
    let new = SaKeys::derive(suite, [1, 2], source(), Some(&keys("aes128-sha256-ecp256")));
    let [from_initiator, from_responder] = new.for_child(suite.cipher, [256, 512], source());
    assert_eq!(from_initiator.key.expose(), &child_keys[..20]);
    assert_eq!(from_responder.key.expose(), &child_keys[20..40]);
}
