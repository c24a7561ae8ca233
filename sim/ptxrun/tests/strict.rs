//! A strict launch finds the faults that it is there for.

use gpunap_ptxrun::{Error, Module, Region};

/// Runs 64 threads, each with its number in `t`, the address of its own shared word in `own` and of the next in `next`.
fn run(body: &str, seed: u64) -> Result<Vec<u8>, Error> {
    let text = format!(
        ".version 8.0 .target sm_70 .address_size 64 .shared .align 4 .b8 words[260];
         .entry k(.param .u64 out) {{ .reg .b32 t, x, own, next; .reg .b64 p; .reg .pred odd;
         ld.param.u64 p, [out]; mov.u32 t, %tid.x; mov.u32 x, words; mad.lo.u32 own, t, 4, x; add.u32 next, own, 4;
         and.b32 x, t, 1; setp.eq.u32 odd, x, 1;
         {body} }}"
    );
    let (kernel, mut memory) = (Module::parse(&text)?.kernel("k").unwrap(), Region { base: 64, bytes: vec![0; 4] });
    kernel.launch_strictly(1, 64, &64u64.to_le_bytes(), &mut memory, seed).map(|()| memory.bytes)
}

#[test]
fn a_missing_barrier_is_a_race_in_every_order() {
    let (write, read, add) = ("st.shared.u32 [own], t;", "ld.shared.u32 x, [next];", "red.shared.add.u32 [next], 1;");
    for seed in 0..4 {
        for [first, second] in [[write, read], [read, write], [write, add], [write, "st.shared.u8 [next + 3], t;"]] {
            assert_eq!(run(&format!("{first} {second}"), seed), Err(Error::Race { line: 5 }));
            assert!(run(&format!("{first} bar.sync 0; {second}"), seed).is_ok());
        }
    }
    assert!(run("ld.shared.u32 x, [words]; red.shared.add.u32 [words + 4], 1;", 0).is_ok());
}

#[test]
fn a_barrier_or_a_shuffle_that_some_threads_miss_is_found() {
    let two_barriers = "@odd bra other; bar.sync 0; ret; other: bar.sync 0;";
    for body in ["@odd ret; bar.sync 0;", two_barriers, "@odd ret; shfl.sync.bfly.b32 x, t, 1, 31, -1;"] {
        assert_eq!(run(body, 0), Err(Error::Divergence { line: 5 }), "{body}");
    }
}

#[test]
fn the_order_and_the_garbage_follow_from_the_seed() {
    for body in ["st.global.u32 [p], t;", "ld.shared.u32 x, [words]; st.global.u32 [p], x;"] {
        assert_eq!(run(body, 1), run(body, 1));
        assert_ne!(run(body, 1), run(body, 2));
    }
}
