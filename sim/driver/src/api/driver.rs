//! Initialisation, error texts and `cuGetProcAddress`.

use std::ptr;

use gpunap_simctl::page::base_name;

use crate::abi::{In, Out, entry_points, is_per_thread};
use crate::error::{INVALID_VALUE, NOT_FOUND, Result, describe, ensure, valid};
use crate::process;
use crate::settings::settings;

const FOUND: u32 = 0;
const NO_SUCH_SYMBOL: u32 = 1;
const VERSION_TOO_LOW: u32 = 2;
const PER_THREAD_STREAM: u64 = 2;

/// The newest variant of `name` that `version` knows, and a `CUdriverProcAddressQueryResult`.
fn look_up(name: &In<u8>, version: i32, flags: u64) -> Result<(*const (), u32)> {
    let (name, driver) = (name.text()?, settings()?.version);
    valid(flags <= PER_THREAD_STREAM && version <= driver)?;
    let variants = || {
        let all = super::EXPORTS.iter().copied().flatten();
        all.filter(|export| export.since <= driver && base_name(export.symbol).as_bytes() == name)
    };
    let best = variants()
        .filter(|export| export.since <= version && (flags == PER_THREAD_STREAM || !is_per_thread(export.symbol)))
        .max_by_key(|export| (is_per_thread(export.symbol), export.since));
    Ok(match best {
        Some(export) => (export.address, FOUND),
        None => (ptr::null(), if variants().next().is_some() { VERSION_TOO_LOW } else { NO_SUCH_SYMBOL }),
    })
}

#[repr(C)]
struct PrivateTable(usize, extern "C" fn(In<u8>) -> *const ());

/// The entry point with exactly this symbol, or null.
extern "C" fn find_privately(symbol: In<u8>) -> *const () {
    let mut all = super::EXPORTS.iter().copied().flatten();
    all.find(|export| symbol.text() == Ok(export.symbol.as_bytes())).map_or(ptr::null(), |export| export.address)
}

fn set_text(out: &Out<*const u8>, text: Option<*const u8>) -> Result {
    out.set(text.unwrap_or(ptr::null()))?;
    text.map(drop).ok_or(INVALID_VALUE)
}

entry_points! {
    EXPORTS: Free;

    fn cuInit @ 2000: (flags: u32) {
        valid(flags == 0)?;
        process::initialise()
    }

    fn cuDriverGetVersion @ 2020: (version: Out<i32>) {
        version.set(settings()?.version)
    }

    // Its one private table holds its size and a way to every entry point that passes no preload.
    fn cuGetExportTable @ 3000: (out: Out<&PrivateTable>, id: In<[u8; 16]>) {
        static TABLE: PrivateTable = PrivateTable(size_of::<PrivateTable>(), find_privately);
        valid(id.get()? == *b"gpunap-sim-table")?;
        out.set(&TABLE)
    }

    fn cuGetErrorName @ 6000: (code: i32, out: Out<*const u8>) {
        set_text(&out, describe(code).map(|(name, _)| name.as_ptr()))
    }

    fn cuGetErrorString @ 6000: (code: i32, out: Out<*const u8>) {
        set_text(&out, describe(code).map(|(_, text)| text.as_ptr().cast()))
    }

    fn cuGetProcAddress @ 11030: (name: In<u8>, out: Out<*const ()>, version: i32, flags: u64) {
        let (address, status) = look_up(&name, version, flags)?;
        out.set(address)?;
        ensure(status == FOUND, NOT_FOUND)
    }

    fn cuGetProcAddress_v2 @ 12000: (name: In<u8>, out: Out<*const ()>, version: i32, flags: u64, why: Out<u32>) {
        let (address, status) = look_up(&name, version, flags)?;
        why.set_optional(status);
        out.set(address)
    }
}
