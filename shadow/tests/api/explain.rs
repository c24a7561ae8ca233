//! Arguments, errors and the form of the answer.

use gpunap_shadow::{Error, Stride, Write, explain, limits, parse_argument};

use crate::{OUT, kernel, launch, proved};

fn complaint(name: &str, block: u32, args: &[i128]) -> String {
    explain(kernel("").as_bytes(), name, [1; 3], [block, 1, 1], args).unwrap_err().to_string()
}

#[test]
fn mistakes_are_named() {
    assert_eq!(complaint("q", 1, &[]), "no kernel named `q`; the module has k");
    assert!(complaint("k", 1, &[1, 2]).starts_with("`k` takes 3 argument(s), but got 2"));
    assert!(complaint("k", 1, &[0, 1 << 32, 0]).starts_with("argument 2 is out of range"));
    assert!(complaint("k", 1, &[0, 0, -(1 << 31) - 1]).starts_with("argument 3 is out of range"));
    assert!(complaint("k", 0, &[0, 0, 0]).contains("cannot be launched"));
}

#[test]
fn numbers_are_decimal_or_hexadecimal() {
    let parsed = ["010", "-7", " 0xFF", "-0x10", "0xffffffffffffffff"].map(|text| parse_argument(text).unwrap());
    assert_eq!(parsed, [10, -7, 255, -16, u64::MAX.into()]);
    for bad in ["", "1.5", "--1", "0x", "0x10000000000000000"] {
        assert!(matches!(parse_argument(bad), Err(Error::BadLaunch(_))), "{bad}");
    }
}

#[test]
fn a_negative_argument_may_be_given_either_way() {
    let body = "mad.wide.s32 %rd1, %r0, 4, %rd0; st.global.u32 [%rd1], 0;";
    assert_eq!(proved(&launch(body, -5, 0)), [(-20, 4)]);
    assert_eq!(proved(&launch(body, 0xffff_fffb, 0)), [(-20, 4)]);
}

#[test]
fn a_struct_is_given_as_words() {
    let text = ".version 8.0 .entry k(.param .u8 flag, .param .align 8 .b8 view[20]) {
        .reg .b32 %r<3>; .reg .b64 %rd<2>;
        ld.param.v2.u32 {%r0, %r1}, [view]; ld.param.u64 %rd0, [view+8]; ld.param.u32 %r2, [view+16];
        mad.lo.s32 %r0, %r0, %r1, %r2; cvt.s64.s32 %rd1, %r0; add.s64 %rd0, %rd0, %rd1; st.u8 [%rd0], 0; }";
    let answer = explain(text.as_bytes(), "k", [1; 3], [1; 3], &[1, 5 << 32 | 3, OUT.into(), 100]).unwrap();
    assert_eq!(proved(&answer), [(115, 1)]);
}

#[test]
fn too_many_ranges_are_joined() {
    let text = kernel("mad.wide.s32 %rd1, %r2, 8192, %rd0; st.global.u8 [%rd1], 0;");
    let blocks = limits::EXPLAINED_RANGES / 512;
    let answer = explain(text.as_bytes(), "k", [blocks as u32, 1, 1], [1024, 1, 1], &[OUT.into(), 0, 0]).unwrap();
    assert_eq!(proved(&answer), [(0, (blocks * 1024 - 1) * 8192 + 1)]);
}

#[test]
fn strided_writes_hold_their_bytes_and_coarsening_keeps_their_chunks() {
    let chunks = |ranges: &mut dyn Iterator<Item = std::ops::Range<u64>>| -> std::collections::BTreeSet<u64> {
        ranges.flat_map(|range| range.start >> 16..=(range.end - 1) >> 16).collect()
    };
    for seed in 0..300 {
        let mut random = crate::Random::new(seed);
        let mut strides = vec![Stride { step: 0, count: 0 }; random.below(6)];
        strides
            .fill_with(|| Stride { step: random.pick(&[1, 3, 5]) << random.below(22), count: random.pick(&[1, 2, 3]) });
        let starts = strides.iter().fold(vec![OUT], |starts, stride| {
            (0..stride.count).flat_map(|i| starts.iter().map(move |start| start + i * stride.step)).collect()
        });
        let write = Write::strided(OUT, 16, &mut strides);
        for start in starts {
            assert!(write.ranges().any(|range| range.start <= start && start + 16 <= range.end), "{write:?}");
        }
        assert_eq!(chunks(&mut write.ranges()), chunks(&mut write.coarsened(1 << 16).ranges()), "{write:?}");
    }
}
