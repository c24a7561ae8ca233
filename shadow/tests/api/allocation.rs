//! Filling a template runs on the application's launch path.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gpunap_shadow::{Module, Ptx, Template, Tier};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System.alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn shareable<T: Send + Sync>(value: T) -> T {
    value
}

#[test]
fn filling_allocates_nothing() {
    let module: Module = shareable(Module::capture(include_bytes!("../corpus/triton/matmul_f32.ptx"), None).unwrap());
    let ptx: Ptx = shareable(module.open(None).unwrap());
    let template: Template = shareable(ptx.template(ptx.kernels().next().unwrap()).unwrap());
    let params = 64_u32.to_le_bytes().repeat(template.param_bytes() / 4);
    let (before, mut bytes) = (ALLOCATIONS.get(), 0);
    let tier = template.fill([2, 2, 1], [128, 1, 1], &params, &mut |write| {
        bytes += write.ranges().map(|range| range.end - range.start).sum::<u64>();
    });
    assert_eq!((ALLOCATIONS.get(), tier), (before, Tier::Proved));
    assert!(before > 0 && bytes > 0);
    assert_eq!(template.fill([2, 2, 1], [128, 1, 1], &params[1..], &mut |_| unreachable!()), Tier::Unknown);
}
