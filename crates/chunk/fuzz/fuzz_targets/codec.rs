//! Feeds the codec the fuzzer's bytes: as a chunk, as a compressed one, and as changes to either.

#![no_main]

#[path = "../../tests/codec/laws.rs"]
mod laws;

libfuzzer_sys::fuzz_target!(|input: &[u8]| laws::exercise(input));
