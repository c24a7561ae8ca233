//! The public API on small handwritten kernels, on damaged input and on random programs.

mod allocation;
mod containers;
mod explain;
mod random_programs;
mod robustness;
mod tiers;
mod unrolled;

use gpunap_ptxrun::{Fault, Memory};
use gpunap_shadow::{Explanation, Tier};

/// Where the first argument points.
const OUT: u64 = 0x7000_0000_0000;

/// A module with one kernel, `k(out, n, m)`. `%rd0`, `%r0` and `%r1` hold those, and `%r2` the global thread index.
fn kernel(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64
        .visible .entry k(.param .u64 out, .param .u32 n, .param .u32 m) {{
            .reg .pred %p<16>; .reg .b32 %r<64>; .reg .b64 %rd<16>;
            ld.param.u64 %rd0, [out]; ld.param.u32 %r0, [n]; ld.param.u32 %r1, [m];
            mov.u32 %r2, %ctaid.x; mov.u32 %r3, %ntid.x; mov.u32 %r4, %tid.x; mad.lo.s32 %r2, %r2, %r3, %r4;
            {body}
        }}\n"
    )
}

/// Explains [`kernel`] for 4 blocks of 64 threads.
fn launch(body: &str, n: i128, m: i128) -> Explanation {
    gpunap_shadow::explain(kernel(body).as_bytes(), "k", [4, 1, 1], [64, 1, 1], &[OUT.into(), n, m]).unwrap()
}

/// The offsets from [`OUT`] and the lengths of a proved launch's writes.
#[track_caller]
fn proved(explanation: &Explanation) -> Vec<(i64, u64)> {
    assert_eq!(explanation.tier, Tier::Proved, "{}", explanation.reason);
    explanation.writes.iter().map(|span| (span.start.wrapping_sub(OUT) as i64, span.len)).collect()
}

/// Memory that notes the start and end of each write, wherever it is, and faults at the `limit`th.
struct Recorder {
    writes: Vec<(u64, u64)>,
    limit: usize,
}

impl Memory for Recorder {
    fn read(&mut self, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Err(Fault)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.writes.push((address, address + bytes.len() as u64));
        if self.writes.len() < self.limit { Ok(()) } else { Err(Fault) }
    }
}

/// A seeded xorshift generator.
struct Random(u64);

impl Random {
    fn new(seed: u64) -> Self {
        Self((seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 24) as usize % limit
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

/// How many random cases to run: `SHADOW_CASES`, or `default`.
fn cases(default: u64) -> u64 {
    std::env::var("SHADOW_CASES").map_or(default, |text| text.parse().expect("SHADOW_CASES is a number"))
}
