//! Any bytes as a capture file, through all that replay does to its packets.
#![no_main]

#[path = "../../crates/netslice-wire/tests/common/mod.rs"]
mod common;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| common::exercise_file(bytes));
