//! Fatbins and cubins: measuring, copying out, decompressing and indexing.

#![no_main]

use gpunap_shadow::{ImageLen, Module, image_len};

libfuzzer_sys::fuzz_target!(|image: &[u8]| {
    if let ImageLen::Need(len) = image_len(image) {
        assert!(len > image.len());
    }
    for sm in [None, Some(90)] {
        if let Ok(module) = Module::capture(image, sm) {
            assert!(module.stored_bytes() <= image.len());
            let _ = module.open(sm);
        }
    }
});
