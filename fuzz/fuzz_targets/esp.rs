//! Any bytes as frames from the WAN, as ESP for each cipher, and as what an authentic peer has sealed.
#![no_main]

#[path = "../../crates/netslice-apps/tests/pair/mod.rs"]
mod pair;

use netslice_apps::esp::{Cipher, Inbound, Keys};
use netslice_apps::gateway::{LAN, WAN};
use std::cell::RefCell;

thread_local!(static PAIR: RefCell<pair::Pair> = pair::Pair::joined(|_| {}).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let cipher = Cipher::ALL[bytes.len() % Cipher::ALL.len()];
    let (key, auth_key) = cipher.key_lens();
    let keys = Keys::new(0x1001, cipher, vec![1; key].into(), vec![2; auth_key].into());
    assert!(Inbound::new(&keys, 0).unwrap().open(&mut bytes.to_vec()).is_err());
    PAIR.with_borrow_mut(|pair| {
        let pair::Pair { sides: [near, far], .. } = pair;
        let frame = pair::with_header_checksum(bytes.to_vec());
        assert!(far.open(&frame).is_empty());
        near.protect.push_with(LAN, &frame, |frame| frame.set_mark(near.id.mark()));
        for sealed in near.protect.take(WAN).into_iter().chain(near.seal(&frame)) {
            assert!(far.open(&sealed).iter().all(|frame| frame[30..33] == [198, 19, 0]));
        }
        near.selectors.take(LAN);
        far.selectors.take(WAN);
    });
});
