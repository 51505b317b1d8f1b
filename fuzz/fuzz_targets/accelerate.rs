//! Any bytes as a peer's packets, repairs, references and reports.
#![no_main]

#[path = "../../crates/netslice-apps/tests/pair/mod.rs"]
mod pair;

use netslice_apps::gateway::{Fec, LAN, WAN};
use pair::long::{LongPair, STEP, features};
use std::cell::RefCell;

const CACHE: u64 = 1 << 20;

fn joined(fec: Option<Fec>) -> LongPair {
    LongPair::joined(
        features(|it| {
            it.fec = fec;
            it.dedup = Some(CACHE);
        }),
        "",
    )
}

thread_local!(static PAIRS: RefCell<[LongPair; 2]> = [None, Some(Fec::Auto)].map(joined).into());

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(u8, u8, &[u8])>)| {
    PAIRS.with_borrow_mut(|pairs| {
        let end = &mut pairs[usize::from(input.0)].ends[0];
        // A report is heard only if it names the epoch that this end sends with.
        let mark = end.side.id.mark();
        end.accelerate
            .push_with(LAN, &pair::datagram(0).min_len(300).build(), |it| it.set_mark(mark));
        let sent = end.accelerate.take(WAN);
        let own = sent.first().map_or(&[][..], |frame| &frame[15..19]);
        // It must also have the size of the cache.
        let as_report = |bytes: &[u8]| {
            let mut report = [own, bytes].concat();
            if let Some(cache) = report.get_mut(40..48) {
                cache.copy_from_slice(&CACHE.to_be_bytes());
            }
            report
        };
        for &(kind, pause, bytes) in input.1.iter().take(64) {
            let header = [0x88, 0xb5, 0x20 | kind & 7, 0, 0, 0, kind >> 7, kind >> 6 & 1];
            let body = if kind & 7 == 3 { as_report(bytes) } else { bytes.into() };
            let frame = [&[0; 12][..], &header, &body].concat();
            end.accelerate.push_with(WAN, &frame, |frame| frame.set_mark(mark));
            end.accelerate.advance(STEP * u32::from(pause).pow(2));
        }
        [LAN, WAN].into_iter().for_each(|side| drop(end.accelerate.take(side)));
        assert!(end.accelerate.account().balanced());
    });
});
