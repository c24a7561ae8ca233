//! PTX text: parsing, analysing and filling. The input's last bytes double as the arguments.

#![no_main]

use gpunap_shadow::{Module, Tier};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Ok(ptx) = Module::capture(text, None).and_then(|module| module.open(None)) else { return };
    for template in ptx.kernels().take(4).filter_map(|name| ptx.template(name).ok()) {
        let params: Vec<_> = text.iter().rev().copied().cycle().take(template.param_bytes()).collect();
        let mut writes = Vec::new();
        let tier = template.fill([70_000, 3, 2], [32, 4, 2], &params, &mut |write| writes.push(write));
        assert!(tier >= template.tier() && (tier == Tier::Proved || writes.is_empty()));
        assert!(writes.iter().all(|write| write.coarsened(1 << 16).hull() == write.hull()));
    }
});
