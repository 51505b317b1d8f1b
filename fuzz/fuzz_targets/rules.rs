//! Any bytes as a file of rules, as the options of a rule, and as a list of patterns. What loads is
//! then tried on those bytes.
#![no_main]

#[path = "../../crates/netslice-apps/tests/detector/mod.rs"]
mod detector;

use detector::{Connection, Detector, datagram};
use std::cell::RefCell;

thread_local!(static DETECTOR: RefCell<Detector> = Detector::new("alert ip any any -> any any (sid:1;)").into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rules = netslice_apps::ids::Rules::default();
    let text = netslice::files::decode_text(bytes);
    rules.add_rules("file", &text);
    rules.add_rules("options", &format!("alert ip any any -> any any (sid:1;{text})"));
    rules.add_patterns("patterns", &text);
    assert!(!rules.to_string().contains(['\x1b', '\r']));
    DETECTOR.with_borrow_mut(|detector| {
        // Drop rules that an earlier input left would have most sets refused.
        detector.ids.set_rules(&detector::read("alert ip any any -> any any (sid:1;)")).unwrap();
        if detector.ids.set_rules(&rules).is_ok() {
            detector.push_all(Connection::new(0).all(&[bytes, bytes], 100));
            detector.push(0, &datagram(53, bytes));
            assert!(detector.lines().iter().all(|line| line.is_ascii()));
        }
    });
});
