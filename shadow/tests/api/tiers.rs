//! The ranges or the tier that each kind of write gets.

use gpunap_shadow::Tier;

use crate::{launch, proved};

const STORE: &str = "mad.wide.s32 %rd1, %r5, 4, %rd0; st.global.u32 [%rd1], 0;";

#[test]
fn a_guard_bounds_the_range() {
    let body = format!("mov.u32 %r5, %r2; setp.ge.s32 %p0, %r2, %r0; @%p0 ret; {STORE}");
    assert_eq!(proved(&launch(&body, 100, 0)), [(0, 400)]);
    assert_eq!(proved(&launch(&body, 1000, 0)), [(0, 1024)]);
    assert_eq!(proved(&launch(&body, -1, 0)), []);
}

#[test]
fn a_pitched_write_keeps_its_gaps() {
    let body =
        format!("mov.u32 %r5, %ctaid.x; mad.lo.s32 %r5, %r5, %r1, %r4; setp.ge.s32 %p0, %r4, %r0; @%p0 ret; {STORE}");
    assert_eq!(proved(&launch(&body, 10, 50_000)), [0, 1, 2, 3].map(|row| (row * 200_000, 40)));
    assert_eq!(proved(&launch(&body, 10, -50_000)), [-3, -2, -1, 0].map(|row| (row * 200_000, 40)));
}

#[test]
fn wrap_around_costs_the_proof_only_where_it_can_happen() {
    let offset = format!("add.s32 %r5, %r2, %r0; {STORE}");
    let most = i128::from(i32::MAX);
    assert_eq!(proved(&launch(&offset, most - 255, 0)), [((most as i64 - 255) * 4, 1024)]);
    assert_eq!(launch(&offset, most - 254, 0).tier, Tier::Guessed);
    let stride = format!("mov.u32 %r5, %r2; L: {STORE} add.s32 %r5, %r5, 256; setp.lt.s32 %p0, %r5, %r0; @%p0 bra L;");
    assert_eq!(proved(&launch(&stride, most - 255, 0)), [(0, (most as u64 - 255) * 4)]);
    assert_eq!(launch(&stride, most - 254, 0).tier, Tier::Guessed);
}

#[test]
fn stores_under_different_flags_share_their_arithmetic() {
    let body = format!(
        "mul.lo.s32 %r6, %r0, %r0; and.b32 %r7, %r1, 1; and.b32 %r8, %r1, 2;
        setp.eq.s32 %p0, %r7, 0; @%p0 bra SECOND; add.s32 %r5, %r6, %r2; {STORE}
        SECOND: setp.eq.s32 %p1, %r8, 0; @%p1 ret; mad.lo.s32 %r5, %r6, %r0, %r2; {STORE}"
    );
    let (square, cube) = ((40_000, 1024), (4_000_000, 1024));
    for (flags, writes) in [(0, vec![]), (1, vec![square]), (2, vec![cube]), (3, vec![square, cube])] {
        assert_eq!(proved(&launch(&body, 100, flags)), writes, "flags {flags}");
    }
    // Only the cube wraps around.
    assert_eq!(proved(&launch(&body, 2000, 1)), [(16_000_000, 1024)]);
    assert_eq!(launch(&body, 2000, 3).tier, Tier::Guessed);
}

#[test]
fn stores_with_the_same_strides_keep_their_own_places_and_widths() {
    let body = "mov.u32 %r5, %ctaid.x; mul.wide.s32 %rd1, %r5, %r1; add.s64 %rd1, %rd0, %rd1;
        st.global.u32 [%rd1], 0; st.global.u32 [%rd1+10000], 0; st.global.u8 [%rd1+20000], 0;
        cvt.s64.s32 %rd2, %r0; add.s64 %rd1, %rd1, %rd2; st.global.u8 [%rd1], 0;";
    let row = [(0, 4), (10_000, 4), (20_000, 1), (30_000, 1)];
    let writes: Vec<_> = (0..4).flat_map(|index| row.map(|(start, len)| (index * 50_000 + start, len))).collect();
    assert_eq!(proved(&launch(body, 30_000, 50_000)), writes);
}

#[test]
fn bulk_copies_and_matrix_stores_are_writes() {
    for copy in [
        "cp.async.bulk.global.shared::cta.bulk_group [%rd0+16], [%r1], %r0; cp.async.bulk.commit_group;",
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%rd0+16], [%r1], %r0;",
    ] {
        assert_eq!(proved(&launch(copy, 4096, 0)), [(16, 4096)]);
    }
    let matrix = "wmma.store.d.sync.aligned.row.m8n32k16.global.f32 [%rd0], {%r8, %r9}, %r0;";
    assert_eq!(proved(&launch(matrix, 5000, 0)), (0..8).map(|row| (row * 20_000, 128)).collect::<Vec<_>>());
    assert_eq!(proved(&launch("discard.global.L2 [%rd0], 128;", 0, 0)), [(0, 128)]);
}

#[test]
fn shared_and_local_memory_do_not_count() {
    let body = ".shared .b8 tile[64]; .local .b8 stack[64];
        st.shared.u32 [tile], 0; cp.async.ca.shared.global [tile], [%rd0], 16; cp.async.wait_all;
        cvta.local.u64 %rd1, stack; mad.wide.s32 %rd1, %r2, 4, %rd1; st.u32 [%rd1], 0;
        setp.lt.s32 %p0, %r2, %r0; selp.b64 %rd2, %rd0, %rd1, %p0; st.u16 [%rd2], 0;";
    assert_eq!(proved(&launch(body, 1, 0)), [(0, 2)]);
}

#[test]
fn what_cannot_be_followed_lowers_the_tier() {
    for (body, tier, reason) in [
        (format!("ld.global.u32 %r5, [%rd0]; {STORE}"), Tier::Guessed, "depends on data"),
        (format!("add.sat.s32 %r5, %r2, %r0; {STORE}"), Tier::Guessed, "not followed"),
        (format!("mov.u32 %r5, 0; frob.b32 %r6, %r5; {STORE}"), Tier::Guessed, "`frob.b32`"),
        (format!("mov.u32 %r5, 0; L: {STORE} add.s32 %r5, %r5, 1; bra L;"), Tier::Guessed, "no bound"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [out, {%r0}], [%r1];".into(), Tier::Guessed, "tensor"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd0, {%r0}], [%r1];".into(), Tier::Unknown, "tensor"),
        ("st.local.u64 [%rd2], %rd0; ld.local.u64 %rd1, [%rd2]; st.u8 [%rd1], 0;".into(), Tier::Guessed, "data"),
        ("frob.global.b32 [%rd0], %r0;".into(), Tier::Unknown, "`frob.global.b32`"),
        ("ld.global.u64 %rd1, [%rd0]; st.u8 [%rd1], 0;".into(), Tier::Unknown, "pointer"),
        ("sust.b.1d.b32.trap [%rd0, {%r0}], {%r1};".into(), Tier::Unknown, "`sust"),
        ("multimem.st.global.u32 [%rd0], %r0;".into(), Tier::Unknown, "`multimem"),
        ("red.global.add.u32 [counter], 1;".into(), Tier::Unknown, "variable"),
        ("call elsewhere;".into(), Tier::Unknown, "`elsewhere`"),
        ("call %rd0, (), prototype;".into(), Tier::Unknown, "through a pointer"),
        ("setp.eq.s32 %p0, %r2, 0; @%p0 bra B; A: bar.sync 0; B: bra A;".into(), Tier::Unknown, "one entry"),
    ] {
        let answer = launch(&body, 1, 1);
        assert_eq!((answer.tier, answer.writes.len()), (tier, 0), "{body}");
        assert!(answer.reason.contains(reason), "{body}: {}", answer.reason);
    }
}

#[test]
fn a_source_location_hides_no_store() {
    let body = ".loc 1 2 3, function_name $L__info+4, inlined_at 1 5 6 st.global.u8 [%rd0], 0;";
    assert_eq!(proved(&launch(body, 0, 0)), [(0, 1)]);
}

#[test]
fn inner_scopes_hide_registers_and_labels() {
    let block = "{ .reg .b32 %r5; mov.u32 %r5, 9; bra DONE; st.global.u8 [%rd0+99999], 0; DONE: }";
    assert_eq!(proved(&launch(&format!("mov.u32 %r5, 1; {block} {block} {STORE}"), 0, 0)), [(4, 4)]);
}

#[test]
fn a_join_inside_a_branch_says_nothing_about_the_other_branch() {
    let body = format!(
        "mov.u32 %r5, 0; setp.eq.s32 %p0, %r0, 0; @%p0 bra DONE;
        setp.lt.s32 %p1, %r2, 5; @%p1 bra LOW;
        setp.eq.s32 %p2, %r1, 0; @%p2 ret; mov.u32 %r5, %r2; bra JOIN;
        LOW: setp.eq.s32 %p3, %r1, 0; @%p3 ret; setp.eq.s32 %p4, %r1, 1; @%p4 ret; mov.u32 %r5, 7;
        JOIN: DONE: {STORE}"
    );
    assert_eq!(proved(&launch(&body, 0, 0)), [(0, 4)]);
}
