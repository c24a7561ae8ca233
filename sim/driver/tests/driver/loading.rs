//! Symbols, settings, devices and contexts.

use std::ffi::{CStr, CString};
use std::process::Command;

use crate::harness::*;

/// The symbol that `cuGetProcAddress_v2` picks, as `dladdr` names it, or the reason for none.
fn look_up(name: &str, version: u32, flags: u32) -> Result<String, u32> {
    let (name, mut address, mut status) = (CString::new(name).unwrap(), 1u64, 9u32);
    ok!(cuGetProcAddress_v2(name.as_ptr(), &raw mut address, version, flags, &raw mut status));
    if address == 0 {
        return Err(status);
    }
    // SAFETY: zeroes are a valid `Dl_info`, and `dladdr` fills it with C strings.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        assert!(libc::dladdr(address as _, &raw mut info) != 0 && info.dli_saddr as u64 == address);
        Ok(CStr::from_ptr(info.dli_sname).to_str().unwrap().to_owned())
    }
}

#[test]
fn look_ups_choose_by_version_and_stream_flag() {
    isolated(&[], || {
        for (name, version, flags, expected) in [
            ("cuMemAlloc", 13000, 0, Ok("cuMemAlloc_v2")),
            ("cuMemAlloc", 13000, 2, Ok("cuMemAlloc_v2")),
            ("cuCtxCreate", 11030, 0, Ok("cuCtxCreate_v2")),
            ("cuCtxCreate", 12000, 0, Ok("cuCtxCreate_v3")),
            ("cuCtxCreate", 13000, 0, Ok("cuCtxCreate_v4")),
            ("cuMemcpyHtoD", 12000, 1, Ok("cuMemcpyHtoD_v2")),
            ("cuMemcpyHtoD", 12000, 2, Ok("cuMemcpyHtoD_v2_ptds")),
            ("cuStreamWaitValue32", 12000, 2, Ok("cuStreamWaitValue32_v2_ptsz")),
            ("cuGetProcAddress", 11030, 0, Ok("cuGetProcAddress")),
            ("cuMemCreate", 10000, 0, Err(2)),
            ("cuMemAlloc_v2", 13000, 0, Err(1)),
        ] {
            assert_eq!(look_up(name, version, flags), expected.map(String::from), "{name} at {version}");
        }
        assert_eq!(cu!(cuGetProcAddress_v2(c"cuInit".as_ptr(), [0u64].as_mut_ptr(), 13010, 0, 0)), INVALID_VALUE);
    });
}

#[test]
fn the_library_stands_in_for_libcuda_and_binds_to_itself() {
    let listing = Command::new("readelf").args(["-W", "-d", "-r", "--dyn-syms"]).arg(library()).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    assert!(listing.contains("[libcuda.so.1]") && listing.contains("gpunap_simulated_driver"));
    let lines = || listing.lines().filter(|line| line.contains(" cu"));
    assert_eq!(lines().find(|line| line.contains("R_X86_64")), None);
    let mut addresses: Vec<_> = lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    let exports = addresses.len();
    addresses.sort_unstable();
    addresses.dedup();
    assert!(exports > 200 && addresses.len() == exports, "two of {exports} exports share an address");
}

#[test]
fn an_old_driver_lacks_the_checkpoint_calls() {
    on_gpu(&[("DRIVER_VERSION", "12040")], || {
        assert_eq!(get!(cuDriverGetVersion()), 12040);
        assert_eq!(look_up("cuCheckpointProcessLock", 12040, 0), Err(1));
        assert_eq!(cu!(cuCheckpointProcessLock(std::process::id(), 0)), NOT_SUPPORTED);
    });
}

#[test]
fn a_malformed_setting_fails_initialisation() {
    isolated(&[("MEMORY", "lots")], || assert_eq!(cu!(cuInit(0)), INVALID_VALUE));
}

#[test]
fn calls_need_initialisation_and_a_context() {
    isolated(&[("DEVICES", "2")], || {
        let mut out = [0u8; 32];
        assert_eq!(cu!(cuDeviceGetCount(out.as_mut_ptr())), NOT_INITIALIZED);
        ok!(cuInit(0));
        assert_eq!(get!(cuDeviceGetCount()), 2);
        ok!(cuDeviceGetName(out.as_mut_ptr(), 32, 1));
        assert_eq!(CStr::from_bytes_until_nul(&out).unwrap(), c"gpunap simulated GPU");
        assert_eq!(cu!(cuDeviceGet(out.as_mut_ptr(), 2)), 101);
        assert_eq!(cu!(cuMemAlloc_v2(out.as_mut_ptr(), 1)), INVALID_CONTEXT);
        assert_eq!(cu!(cuCtxSynchronize()), INVALID_CONTEXT);
        map(create(2 * MIB, false), 2 * MIB);
        let mut name = std::ptr::null();
        ok!(cuGetErrorName(700, &raw mut name));
        // SAFETY: the driver returns a static C string.
        assert_eq!(unsafe { CStr::from_ptr(name) }, c"CUDA_ERROR_ILLEGAL_ADDRESS");
    });
}

#[test]
fn the_end_of_a_context_frees_its_memory_but_not_mapped_memory() {
    on_gpu(&[], || {
        let (primary, created) = (get!(cuCtxGetCurrent()), get!(cuCtxCreate_v2(0, 0)));
        let (plain, mapped) = (get!(cuMemAlloc_v2(8 * MIB)), map(create(2 * MIB, false), 2 * MIB));
        write(mapped, b"stays");
        let stream = get!(cuStreamCreate(0));
        assert_eq!(used(), 2 * CONTEXT + 10 * MIB);
        ok!(cuCtxDestroy_v2(created));
        assert_eq!((get!(cuCtxGetCurrent()), used()), (primary, CONTEXT + 2 * MIB));
        assert_eq!((cu!(cuMemFree_v2(plain)), cu!(cuStreamQuery(stream))), (INVALID_VALUE, INVALID_HANDLE));

        get!(cuMemAlloc_v2(8 * MIB));
        ok!(cuDevicePrimaryCtxReset_v2(0));
        assert_eq!((cu!(cuCtxSynchronize()), used()), (709, 2 * MIB));
        assert_eq!(start(), primary);
        assert_eq!(read(mapped, 5), b"stays");
    });
}
