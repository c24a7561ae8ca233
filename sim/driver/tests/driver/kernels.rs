//! Modules, launches, and what a kernel may touch.

use std::ffi::{CStr, CString};
use std::sync::atomic::Ordering::SeqCst;

use crate::harness::*;

const PTX: &CStr = c".version 8.0 .target sm_70 .address_size 64
    .global .u32 bias = 100;
    .visible .entry add(.param .u32 value, .param .u64 out) {
        .reg .b32 v, b; .reg .b64 p;
        ld.param.u32 v, [value]; ld.param.u64 p, [out]; ld.global.u32 b, [bias];
        add.u32 v, v, b; red.global.add.u32 [p], v; ret;
    }
    .visible .entry spin(.param .u32 value, .param .u64 flag) {
        .reg .b32 v; .reg .b64 p; .reg .pred z;
        ld.param.u64 p, [flag];
    again:
        ld.volatile.global.u32 v, [p]; setp.eq.u32 z, v, 0; @z bra again; ret;
    }";

pub fn function(name: &CStr) -> u64 {
    get!(cuModuleGetFunction(get!(cuModuleLoadData(PTX.as_ptr())), name.as_ptr()))
}

pub fn launch(function: u64, value: u32, address: u64, stream: u64) -> i32 {
    let parameters = [&raw const value as u64, &raw const address as u64];
    cu!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters.as_ptr(), 0))
}

#[test]
fn every_form_of_loading_and_launching_runs_the_kernel() {
    on_gpu(&[], || {
        let ((word, host), add) = (pinned_word(), function(c"add"));
        assert_eq!(launch(add, 1, host, 0), 0);

        let (packed, size) = ([2, host], 16usize);
        let extra = [1, packed.as_ptr() as u64, 2, &raw const size as u64, 0];
        let configuration = [2u32, 1, 1, 3, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0];
        ok!(cuLaunchKernelEx(configuration.as_ptr(), add, 0, extra.as_ptr()));

        let text = PTX.to_bytes_with_nul();
        let len = text.len() as u64;
        let headers = [0x0010_0001_ba55_ed50, 64 + len, 1 | 64 << 32, len, 0, 0, 0, 0, 0, 0].map(u64::to_le_bytes);
        let library = get!(cuLibraryLoadData([headers.as_flattened(), text].concat().as_ptr()));
        let kernel = get!(cuLibraryGetKernel(library, c"add".as_ptr()));
        write(get!(cuLibraryGetGlobal(0, library, c"bias".as_ptr())), &[0; 4]);
        assert_eq!((launch(kernel, 3, host, 0), launch(get!(cuKernelGetFunction(kernel)), 4, host, 0)), (0, 0));

        assert_eq!(word.load(SeqCst), 101 + 6 * 102);
        ok!(cuCtxSynchronize());
        assert_eq!(word.load(SeqCst), 101 + 6 * 102 + 3 + 4);

        let (mut offset, mut size) = (0u64, 0u64);
        ok!(cuFuncGetParamInfo(add, 1, &raw mut offset, &raw mut size));
        assert_eq!((offset, size), (8, 8));
        ok!(cuLibraryUnload(library));
        assert_eq!(launch(kernel, 3, host, 0), INVALID_HANDLE);
    });
}

#[test]
fn bad_images_names_and_launches_are_refused() {
    on_gpu(&[], || {
        for (image, code) in [(c"hello", 200), (c"\x7fELF", 209), (c".version 8.0 .entry broken(", 218)] {
            assert_eq!(cu!(cuModuleLoadData([0u64].as_mut_ptr(), image.as_ptr())), code);
        }
        let (module, add) = (get!(cuModuleLoadData(PTX.as_ptr())), function(c"add"));
        assert_eq!(cu!(cuModuleGetFunction([0u64].as_mut_ptr(), module, c"sub".as_ptr())), NOT_FOUND);
        assert_eq!(cu!(cuLaunchKernel(add, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)), INVALID_VALUE);
        get!(cuCtxCreate_v2(0, 0));
        assert_eq!(launch(add, 0, 0, 0), INVALID_HANDLE);
    });
}

#[test]
fn kernels_reach_only_what_their_context_may() {
    on_gpu(&[("DEVICES", "2")], || {
        let (first, on_first) = (get!(cuCtxGetCurrent()), get!(cuMemAlloc_v2(4)));
        let (mapped_on_first, mut pageable) = (map(create(2 * MIB, false), 2 * MIB), 0u32);
        for (address, peer, code) in [
            (&raw mut pageable as u64, true, ILLEGAL_ADDRESS),
            (mapped_on_first, true, ILLEGAL_ADDRESS),
            (on_first, false, ILLEGAL_ADDRESS),
            (on_first + 4, true, ILLEGAL_ADDRESS),
            (on_first, true, 0),
        ] {
            get!(cuCtxCreate_v2(0, 1));
            if peer {
                ok!(cuCtxEnablePeerAccess(first, 0));
            }
            assert_eq!((launch(function(c"add"), 1, address, 0), cu!(cuCtxSynchronize())), (0, code));
        }
    });
}

#[test]
fn the_projects_own_kernels_run() {
    on_gpu(&[], || {
        let module = get!(cuModuleLoadData(CString::new(gpunap_kernels::PTX).unwrap().as_ptr()));
        let fill = get!(cuModuleGetFunction(module, c"gpunap_fill".as_ptr()));
        let (data, seeds) = (get!(cuMemAlloc_v2(32)), get!(cuMemAlloc_v2(8)));
        write(seeds, &77u64.to_le_bytes());
        let run = |words: u64| {
            let parameters = [&raw const data, &raw const words, &raw const seeds];
            ok!(cuLaunchKernel(fill, 1, 1, 1, 256, 1, 1, 0, 0, parameters.as_ptr(), 0));
            cu!(cuCtxSynchronize())
        };
        assert_eq!(run(4), 0);
        assert_eq!(read(data + 24, 8), gpunap_kernels::pattern(77, 3).to_le_bytes());
        assert_eq!(run(5), ILLEGAL_ADDRESS);
    });
}
