//! Single instructions against values worked out from the PTX ISA, and the ways in which a launch fails.

use gpunap_ptxrun::{Error, Memory, Module, Param, Region};

const BASE: u64 = 0x1_0000_0000;

fn module(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n{declarations}
        .entry test(.param .u64 results) {{
            .reg .b64 d, out, own; .reg .b32 r, a, b, t; .reg .b16 h; .reg .pred p, q;
            ld.param.u64 out, [results]; mov.u32 t, %tid.x; mov.b64 d, 0; mov.b32 r, 0;
            {body};
            mad.wide.u32 own, t, 4, out; st.global.u32 [own], r;
        }}"
    )
}

/// Register `r` of each thread at the end.
fn run_module(module: &Module, threads: u32) -> Result<Vec<u32>, Error> {
    let mut memory = Region { base: BASE, bytes: vec![0; 4 * threads as usize] };
    module.kernel("test").unwrap().launch([1; 3], [threads, 1, 1], 0, &BASE.to_le_bytes(), &mut memory)?;
    Ok(memory.bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
}

fn run(threads: u32, body: &str) -> Result<Vec<u32>, Error> {
    run_module(&Module::parse(&module("", body))?, threads)
}

fn check(table: &[(&str, u32)]) {
    for &(body, expected) in table {
        assert_eq!(run(1, body).map(|r| format!("{:#x}", r[0])), Ok(format!("{expected:#x}")), "{body}");
    }
}

fn check_threads(threads: u32, body: &str, expected: fn(u32) -> u32) {
    assert_eq!(run(threads, body), Ok((0..threads).map(expected).collect()), "{body}");
}

#[test]
fn integers() {
    check(&[
        ("add.u32 a, -1, 3; shr.u32 r, a, 1", 1),
        ("add.sat.s32 r, 0x7fffffff, 1", 0x7fff_ffff),
        ("mul.hi.u32 r, -1, -1", 0xffff_fffe),
        ("mul.hi.s32 r, -2, 3", u32::MAX),
        ("mul.hi.u64 d, -1, -1; mov.b64 {r, _}, d", 0xffff_fffe),
        ("mul.wide.s32 d, -2, 3; mov.b64 {_, r}, d", u32::MAX),
        ("mul.wide.u32 d, -2, 3; mov.b64 {_, r}, d", 2),
        ("div.s32 r, -7, 2", -3i32 as u32),
        ("div.u32 r, -7, 2", 0x7fff_fffc),
        ("rem.s32 r, -7, 2", u32::MAX),
        ("shl.b32 r, 1, 32", 0),
        ("shr.s32 r, -8, 99", u32::MAX),
        ("shf.l.wrap.b32 r, 0xf0000000, 1, 36", 0x1f),
        ("shf.r.clamp.b32 r, 1, 2, 40", 2),
        ("min.s32 r, -1, 1", u32::MAX),
        ("min.u32 r, -1, 1", 1),
        ("clz.b32 r, 0x100", 23),
        ("popc.b32 r, -1", 32),
        ("brev.b32 r, 6", 0x6000_0000),
        ("bfind.s32 r, -5", 2),
        ("bfe.s32 r, 0xe0, 4, 4", -2i32 as u32),
        ("bfe.u32 r, 0xe0000000, 28, 8", 0xe),
        ("bfi.b32 r, 0xab, -1, 8, 4", 0xffff_fbff),
        ("prmt.b32 r, 0x03020180, 0x07060504, 0x8741", 0xff07_0401),
        ("lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("add.cc.u32 a, -1, 1; addc.u32 r, 5, 0", 6),
        ("sub.cc.u32 a, 0, 1; subc.u32 r, 5, 0", 4),
        ("cvt.s32.s8 r, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 r, 300", 255),
        ("setp.lt.u32 p|q, -1, 1; selp.b32 r, 1, 2, q", 1),
        ("setp.eq.u32 q, 0, 0; setp.lt.and.s32 p, -1, 1, !q; @!p mov.b32 r, 9", 9),
        ("st.global.u8 [out], 0x80; ld.global.s8 r, [out]", 0xffff_ff80),
        ("st.u32 [out], 3; atom.inc.u32 a, [out], 3; atom.dec.u32 b, [out], 8; ld.u32 r, [out]", 8),
        ("atom.cas.b32 a, [out], 1, 5; atom.cas.b32 a, [out], 0, 6; ld.u32 r, [out]", 6),
        ("table: .branchtargets x, y; brx.idx 1, table; x: add.u32 r, r, 1; y: add.u32 r, r, 2", 2),
        ("{ .reg .b32 r; mov.b32 r, 1; bra end; end: } { bra end; mov.b32 r, 2; end: }", 0),
    ]);
}

#[test]
fn floats() {
    let half = |from: &str| format!("cvt.{from}; cvt.u32.u16 r, h");
    check(&[
        ("fma.rn.f32 r, 1.5, 2.0, -0.5", 2.5f32.to_bits()),
        ("div.rz.f32 r, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.rn.f32 r, 1.0, 3.0", 0x3eaa_aaab),
        ("add.ftz.f32 r, 0f00000001, 0f00000001", 0),
        ("max.f32 r, 0f7fc00000, 1.0", 1f32.to_bits()),
        ("setp.ltu.f32 p, 0f7fc00000, 1.0; setp.ne.f32 q, 0f7fc00000, 1.0; @p mov.b32 r, 1; @q mov.b32 r, 2", 1),
        ("cvt.rni.s32.f32 r, 2.5", 2),
        ("cvt.rmi.s32.f32 r, -2.5", -3i32 as u32),
        ("cvt.rzi.u32.f32 r, -2.5", 0),
        ("cvt.rzi.s32.f32 r, 0f7f800000", 0x7fff_ffff),
        ("cvt.rn.f32.u32 r, 16777219", 16_777_220f32.to_bits()),
        ("cvt.rz.f32.s32 r, -16777219", (-16_777_218f32).to_bits()),
        (&half("rn.f16.f32 h, 65519.0"), 0x7bff),
        (&half("rn.f16.f32 h, 65520.0"), 0x7c00),
        (&half("rz.f16.f32 h, 100000.0"), 0x7bff),
        (&half("rn.f16.f32 h, 0fb3800000"), 0x8001),
        (&half("rn.bf16.f32 h, 0f3f818000"), 0x3f82),
        ("cvt.rn.f16x2.f32 r, 1.0, -2.0", 0x3c00_c000),
        ("add.f16x2 r, 0x3c00c000, 0x3c003c00", 0x4000_bc00),
        ("cvt.f32.f16 r, 0x0001", 0x3380_0000),
    ]);
}

#[test]
fn warps_and_barriers() {
    check_threads(64, "shfl.sync.bfly.b32 r, t, 5, 31, -1", |t| t ^ 5);
    check_threads(32, "shfl.sync.up.b32 r, t, 3, 0, -1", |t| if t < 3 { t } else { t - 3 });
    check_threads(32, "shfl.sync.down.b32 a|p, t, 2, 0x181f, -1; selp.b32 r, a, 99, p", |t| {
        if t % 8 < 6 { t + 2 } else { 99 }
    });
    check_threads(32, "shfl.sync.idx.b32 r, t, 1, 0x1c1f, -1", |t| t / 4 * 4 + 1);
    check_threads(40, "setp.lt.u32 p, t, 35; vote.sync.ballot.b32 r, p, -1", |t| if t < 32 { u32::MAX } else { 7 });
    check_threads(32, "setp.ge.u32 p, t, 4; @p exit; redux.sync.add.u32 r, t, 15", |t| if t < 4 { 6 } else { 0 });
    check_threads(4, "and.b32 a, t, 1; match.any.sync.b32 r, a, 15", |t| 5 << (t & 1));
    check_threads(100, "setp.lt.u32 p, t, 70; bar.red.popc.u32 r, 0, p", |_| 70);
    let mirror = ".shared .b32 cells[96]; mov.u32 b, cells; mad.lo.u32 a, t, 4, b; st.shared.u32 [a], t; bar.sync 0;
                  mad.lo.s32 a, t, -4, b; ld.shared.u32 r, [a+380]";
    check_threads(96, mirror, |t| 95 - t);
}

#[test]
fn a_spinning_thread_lets_the_others_run() {
    let body = ".shared .b32 flag; setp.eq.u32 p, t, 1; @p st.shared.u32 [flag], 7;
                spin: ld.volatile.shared.u32 r, [flag]; setp.ne.u32 p, r, 7; @p bra spin";
    check_threads(2, body, |_| 7);
}

#[test]
fn variables_are_read_only_until_placed() {
    let table = ".global .u32 table[3] = {7, 8};";
    let reader =
        Module::parse(&module(table, "ld.global.u32 a, [table+4]; ld.global.u32 b, [table+8]; add.u32 r, a, b"));
    assert_eq!(run_module(&reader.unwrap(), 1), Ok(vec![8]));

    let mut writer = Module::parse(&module(table, "st.global.u32 [table+4], 9; exit")).unwrap();
    assert!(matches!(run_module(&writer, 2), Err(Error::Fault { write: true, .. })));
    assert_eq!((writer.variables()[0].size, &writer.variables()[0].initial[..]), (12, &[7, 0, 0, 0, 8, 0, 0, 0][..]));
    assert!(writer.place("table", BASE) && !writer.place("missing", BASE));
    assert_eq!(run_module(&writer, 2), Ok(vec![0, 9]));
}

#[test]
fn parameters_are_aligned() {
    let text = ".version 8.0 .entry k(.param .u8 a, .param .align 16 .b8 b[20], .param .u64 .ptr .align 64 c) {}";
    let kernel = Module::parse(text).unwrap().kernel("k").unwrap();
    assert_eq!(kernel.params(), [(0, 1), (16, 20), (40, 8)].map(|(offset, size)| Param { offset, size }));
    let mut memory = Region { base: 0, bytes: Vec::new() };
    assert!(matches!(kernel.launch([1; 3], [1; 3], 0, &[0; 47], &mut memory), Err(Error::Launch(_))));
    assert!(matches!(kernel.launch([1; 3], [32, 33, 1], 0, &[0; 48], &mut memory), Err(Error::Launch(_))));
    assert!(memory.read(0, &mut [0]).is_err());
}

#[test]
fn nothing_is_skipped() {
    let unknown =
        ["tex.1d.v4.u32.s32 {r, a, b, t}, [d, {a}]", "add.odd.u32 r, 1, 1", "add.u32 r, 1", "mov.u32 r, %smid"];
    for body in unknown.into_iter().chain(["bra nowhere", "add.rz.f64 d, d, d", "ld.global.v2.u32 r, [out]"]) {
        assert!(matches!(run(1, body), Err(Error::Unsupported { .. })), "{body}");
    }
    assert!(matches!(run(1, "st.global.u32 [out+4], 1"), Err(Error::Fault { address, .. }) if address == BASE + 4));
    assert!(matches!(run(2, "ld.global.u32 r, [out+2]"), Err(Error::Fault { write: false, .. })));
    assert!(matches!(run(1, "st.shared.u32 [0], 1"), Err(Error::Fault { .. })));
    assert!(matches!(run(1, "trap"), Err(Error::Trap { .. })));
    assert_eq!(run(2, "bar.sync t"), Err(Error::Deadlock));
    let endless = Module::parse(&module(".func again() { call again; }", "call again")).unwrap();
    assert!(matches!(run_module(&endless, 1), Err(Error::Trap { .. })));
}

#[test]
fn a_truncated_module_has_no_kernel() {
    let text = module(".const .b8 é[2] = {1, 2};", "/* nothing */ mov.f32 r, -0f3f800000");
    assert!(Module::parse(&text).unwrap().kernel("test").is_some());
    for (cut, _) in text.char_indices() {
        assert!(!Module::parse(&text[..cut]).is_ok_and(|module| module.kernel("test").is_some()), "cut at {cut}");
    }
}
