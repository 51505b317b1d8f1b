//! Any frames and offload state into the ESP stage's GSO path, and the result, damaged or not, into
//! its GRO path.
#![no_main]

#[path = "../../crates/netslice-apps/tests/pair/mod.rs"]
mod pair;

use netslice::TestPort;
use netslice::wire::Offload;
use netslice_apps::gateway::{LAN, WAN};
use pair::{Pair, tunnel};
use std::cell::RefCell;

fn joined() -> Pair {
    let tunnels = [0, 1].map(|side| tunnel(side, |_| {}));
    let mut pair = Pair::on(TestPort::new().super_frames(), tunnels);
    pair.run(std::time::Duration::from_secs(1));
    pair
}

thread_local!(static PAIR: RefCell<Pair> = joined().into());

libfuzzer_sys::fuzz_target!(|input: (u16, Option<u16>, Option<(u16, u8)>, bool, &[u8])| {
    let (mss, outer_size, damage, is_raw, bytes) = input;
    let [from, to] = pair::HOSTS.map(|host| host.parse().unwrap());
    let mut frame = netslice::wire::Builder::tcp(from, to, 0x10).payload(bytes).build();
    frame[20] = 0x40;
    let frame = pair::with_header_checksum(if is_raw { bytes.into() } else { frame });
    PAIR.with_borrow_mut(|Pair { sides: [near, far], .. }| {
        near.protect.push_with(LAN, &frame, |frame| {
            frame.set_offload(Offload::unfinished(34, 16).with_segment_size(mss));
            frame.set_mark(near.id.mark());
        });
        for (mut offload, mut sealed) in near.protect.take_offloaded(WAN) {
            if let Some(size) = outer_size {
                offload = Offload::unfinished(34, 6).with_segment_size(size);
            }
            if let Some((at, bits)) = damage {
                let at = usize::from(at) % sealed.len();
                sealed[at] ^= bits;
            }
            far.protect.push_offloaded(WAN, &pair::with_header_checksum(sealed), offload);
        }
        [LAN, WAN].into_iter().for_each(|side| drop(far.protect.take(side)));
        assert!(near.protect.account().balanced() && far.protect.account().balanced());
    });
});
