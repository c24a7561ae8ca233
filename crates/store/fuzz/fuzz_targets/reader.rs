//! Feeds the reader a copy of the sample store in which one file is the fuzzer's.
//!
//! Most inputs are wrapped in valid checksums, so that they reach the parser and the reads behind it.

#![no_main]

#[path = "../../tests/store/forge.rs"]
mod forge;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use forge::{HEADER, JOB, MANIFEST, seal};
use gpunap_store::Store;

const VALID: &[u8] = include_bytes!("../../tests/fixtures/store-v2/snapshots/2/manifest");

/// libFuzzer ends without running destructors, so the copy stays in the temporary folder.
static STORE: LazyLock<Store> = LazyLock::new(|| {
    let copy = std::env::temp_dir().join(format!("gpunap-fuzz-{}", std::process::id()));
    forge::copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/store-v2"), &copy);
    Store::open(copy).unwrap()
});

/// Applies edits of three bytes each (what, where, value) to valid bytes, so that no seed corpus is needed.
fn edited(valid: &[u8], edits: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for &[what, low, value] in edits.as_chunks().0 {
        let at = (usize::from(what >> 2) << 8 | usize::from(low)) % bytes.len();
        match what & 3 {
            0 => bytes.insert(at, value),
            1 if bytes.len() > 1 => _ = bytes.remove(at),
            _ => bytes[at] = value,
        }
    }
    bytes
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((mode, rest)) = input.split_first() else { return };
    let manifest = match mode % 4 {
        0 => edited(VALID, rest),
        1 => seal(1 + u32::from(mode / 4 % 2), MANIFEST, rest),
        _ => seal(2, MANIFEST, &edited(&VALID[HEADER..], rest)),
    };
    fs::write(STORE.path().join("snapshots/2/manifest"), manifest).unwrap();
    fs::write(STORE.path().join("job"), seal(1, JOB, rest)).unwrap();
    forge::exercise(&STORE);
});
