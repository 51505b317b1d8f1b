//! Any bytes as a handshake: as they are, inside a true envelope, and inside true Noise too.
#![no_main]

#[path = "../../crates/netslice-apps/tests/pair/mod.rs"]
mod pair;

use pair::reference::{ReferencePeer, to_second};
use std::cell::RefCell;
use std::time::Duration;

thread_local!(static PAIR: RefCell<pair::Pair> = pair::Pair::joined(|_| {}).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.len() >= 1000 {
        return;
    }
    let Some((mode, bytes)) = bytes.split_first() else { return };
    PAIR.with_borrow_mut(|pair| {
        pair.now += Duration::from_micros(1);
        let mut reference = ReferencePeer::new(pair.now.as_nanos());
        let second = &mut pair.sides[1];
        assert!(second.open(&to_second(&[&[0; 4], bytes].concat())).is_empty());
        let mut offer = ReferencePeer::offer();
        offer.iter_mut().zip(bytes).for_each(|(byte, change)| *byte ^= change);
        let noise = match mode % 3 {
            0 => bytes.to_vec(),
            1 => reference.noise(bytes),
            _ => reference.noise(&offer),
        };
        reference.call(&noise, second, pair.now);
        // No handshake that is left unfinished may disturb the keys in use.
        assert_eq!(pair.carries(), [true; 2]);
    });
});
