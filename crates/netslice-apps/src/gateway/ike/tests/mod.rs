//! The parts of IKE that need no peer. Whole exchanges are tested in `connection`.

mod cryptography;
mod formats;
mod fragments;
mod selectors;

use super::keys::{KeySource, SaKeys};
use super::proposal::Choice;
use super::{Proposals, message::Payloads};

fn bytes(hex: &str) -> Vec<u8> {
    let digits = hex.replace([' ', '\n'], "");
    let byte = |at: usize| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

/// The same keys each time.
fn keys(proposal: &str) -> SaKeys {
    let proposals = Proposals::for_ike(proposal).unwrap().0;
    let suite = Choice::among(&proposals, &proposals, None).unwrap().suite;
    let source = KeySource { nonces: [&[1; 16], &[2; 16]], shared: &vec![3; 32].into() };
    SaKeys::derive(suite, [1, 2], source, None)
}

/// Reads a chain with one payload.
fn parse(kind: u8, body: &[u8]) -> Option<Payloads> {
    let mut chain = Vec::new();
    super::message::write_structure([0, 0], body, &mut chain);
    Payloads::parse(kind, &chain).ok()
}
