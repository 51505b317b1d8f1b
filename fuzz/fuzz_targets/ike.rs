//! Any bytes as an IKE message, as the payloads of a first request, and as changes to a real one.
//!
//! Payloads in the clear go through the same parser as encrypted ones.
#![no_main]

#[path = "../../crates/netslice-apps/tests/pair/mod.rs"]
mod pair;

use netslice_wire::Builder;
use pair::ike::{Link, ike_message};
use pair::path;
use std::cell::RefCell;

fn connected() -> Link {
    let mut link = Link::new(|_, _| {});
    link.connect();
    link
}

thread_local!(static LINK: RefCell<Link> = connected().into());

fn with_length(mut message: Vec<u8>) -> Vec<u8> {
    let len = (message.len() as u32).to_be_bytes();
    if let Some(field) = message.get_mut(24..28) {
        field.copy_from_slice(&len);
    }
    message
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&first, rest)) = bytes.split_first() else { return };
    LINK.with_borrow_mut(|link| {
        // The first four messages are those that have made the tunnel.
        link.log.truncate(4);
        let real = |index: usize| ike_message(&link.log[index].1).unwrap();
        let mut changed = real(usize::from(first % 4));
        changed.iter_mut().zip(rest).for_each(|(byte, change)| *byte ^= change);
        let header = real(0);
        let request = [&header[..16], &[first], &header[17..28], rest].concat();
        let udp = Builder::udp((path(0).local, 5000).into(), (path(1).local, 500).into());
        for message in [bytes.to_vec(), changed, request] {
            let frame = udp.clone().payload(&with_length(message)).build();
            assert!(link.pair.sides[1].open(&frame).is_empty());
        }
        link.tick();
        // Nothing without the key may disturb the tunnel.
        assert_eq!(link.pair.carries(), [true; 2]);
        assert_eq!(link.status(1).trouble, None);
    });
});
