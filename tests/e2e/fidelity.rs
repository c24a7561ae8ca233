//! Where VMM memory under the preload could differ from what NVIDIA documents, and what ties memory to its place.

use serde_json::Value;

use crate::snapshot_support::Site;
use crate::support::{Job, MIB, World, exit, number, programs};
use crate::transparency::compare_answers;

cases! {
    marked_memory_makes_copies_and_fills_wait: sim, gpu;
    green_contexts_leave_memory_to_their_primary_one: sim, gpu;
    ipc_flags_are_checked: sim, gpu;
    the_peers_of_an_opener_reach_what_it_opens: sim;
    a_peer_without_a_path_does_not_hinder_an_opener: sim;
    memory_has_the_abilities_that_it_would_have: sim, gpu;
    hidden_abilities_are_denied: sim, gpu;
    each_ability_is_hidden_alone: sim;
    registered_memory_stays_until_it_is_deregistered: sim;
    bound_memory_stays_until_it_is_unbound: sim;
    a_dma_buf_ties_memory_until_it_is_closed: sim, gpu;
    a_shared_event_keeps_the_contexts: sim, gpu;
    memory_stays_capable_of_a_fabric_handle: sim;
    memory_that_is_only_capable_of_a_fabric_handle_is_snapshotted: criu;
}

fn compare(world: World, topic: &str) -> String {
    compare_answers(world, source!("fidelity.c"), topic)
}

/// Agreeing is not enough: these are the answers that NVIDIA documents.
#[track_caller]
fn expect(answers: &str, wanted: &[&str]) {
    let missing: Vec<_> = wanted.iter().filter(|line| !answers.lines().any(|answer| answer == **line)).collect();
    assert!(missing.is_empty(), "missing {missing:#?} in\n{answers}");
}

fn marked_memory_makes_copies_and_fills_wait(world: World) {
    let wanted = [
        "at first / cuMemsetD8_v2(marked, 0, 64) || mark(marked, 1): 0 waits",
        "at first / mark(earlier, 1): 0 returns early",
        "marked / cuMemsetD8_v2(marked + 9, 0, 64): 0 waits",
        "marked / cuMemcpyDtoD_v2(marked, plain, 64): 0 waits",
        "marked / cuMemsetD32Async(marked, 0, 64, NULL): 0 returns early",
    ];
    expect(&compare(world, "memops"), &wanted);
}

fn green_contexts_leave_memory_to_their_primary_one(world: World) {
    let wanted = [
        "in a green context / attribute 1 of an allocation: 0 0 primary",
        "in a green context / cuMemFree_v2(in_green[1]): 0 waits",
        "after its end / cuMemFree_v2(in_green[3]): 0",
        "after a reset / is_allocated(in_green[4]): 0",
    ];
    expect(&compare(world, "green"), &wanted);
}

fn ipc_flags_are_checked(world: World) {
    expect(&compare(world, "ipc"), &["opened with flags 1 / result: 0", "opened with flags 0 / result: 1"]);
}

fn the_peers_of_an_opener_reach_what_it_opens(world: World) {
    let answers = compare(world.with("GPUNAP_SIM_DEVICES", "2"), "ipc");
    expect(&answers, &["opened with flags 1 / increment(load_increment(), address, NULL) ?: cuCtxSynchronize(): 0"]);
}

fn a_peer_without_a_path_does_not_hinder_an_opener(world: World) {
    let world = world.without_keeper().with("GPUNAP_SIM_DEVICES", "3").with("GPUNAP_SIM_LINKS", "chain");
    let answers = world.run(world.under(programs::linked(source!("fidelity.c"), &[])).arg("chain")).ok();
    assert_eq!(answers.lines().filter(|line| line.ends_with(": 0")).count(), 3, "{answers}");
}

fn memory_has_the_abilities_that_it_would_have(world: World) {
    let capable = "decompression / attribute 21 of a large allocation: 0 0 0xaaaaaaaa00000001 0xaaaaaaaa00000001";
    expect(&compare(world.with("GPUNAP_SIM_DEVICES", "2"), "abilities"), &[capable]);
}

/// What the device says of fabric handles, what creating such memory returns, and the same for multicast.
fn abilities(world: &World, hidden: &str) -> Vec<i32> {
    let world = world.clone().without_keeper().with("GPUNAP_SIM_DEVICES", "2").with("GPUNAP_HIDE", hidden);
    let answers = world.run(world.under(programs::linked(source!("fidelity.c"), &[])).arg("abilities")).ok();
    let lines = answers.lines().filter(|line| !line.starts_with("decompression") && !line.contains("attribute"));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn hidden_abilities_are_denied(world: World) {
    assert_eq!(abilities(&world, "multicast,fabric"), [0, 801, 0, 801]);
}

fn each_ability_is_hidden_alone(world: World) {
    assert_eq!(abilities(&world, "fabric"), [0, 801, 1, 0]);
    assert_eq!(abilities(&world, "multicast"), [1, 0, 0, 801]);
    assert_eq!(abilities(&world, ""), [1, 0, 1, 0]);
}

fn pinner(world: &World, script: &str) -> Job {
    let card = (!world.is_gpu).then(|| programs::card(&["-Wl,-soname,card,--default-symver"]));
    world.start(world.under(programs::linked(source!("pinner.c"), &[])).args(card)).ready(script)
}

fn blockers(job: &Job) -> String {
    let blockers = job.status()["blockers"].take();
    blockers.as_array().unwrap().iter().map(Value::to_string).collect()
}

/// The bytes that have stayed for a reason with these words in it.
pub fn stayed(report: &Value, words: &str) -> u64 {
    let all = report["stayed"].as_array().into_iter().flatten();
    all.filter(|it| it["reason"].as_str().unwrap().contains(words)).map(|it| number(it, "bytes")).sum()
}

/// A pinner's tied buffer, and no other, stays for this reason, and is still what the other end sees.
#[track_caller]
fn expect_tied(job: &Job, reason: &str) {
    assert!(blockers(job).contains(reason), "{reason}: {}", blockers(job));
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, reason);
    let report = job.cycle();
    assert_eq!((stayed(&report, reason), stayed(&report, "")), (4 * MIB, 4 * MIB), "{report}");
    assert!(report["context_stays"] == true && report["tracked_bytes"] == 8 * MIB, "{report}");
    job.verify();
}

#[track_caller]
fn expect_free(job: &Job) {
    assert_eq!(blockers(job), "");
    let report = job.cycle();
    assert!(report["context_stays"] == false && report["tracked_bytes"] == 12 * MIB, "{report}");
    job.verify();
}

fn registered_memory_stays_until_it_is_deregistered(world: World) {
    let job = pinner(&world, "fail; on-demand");
    expect_free(&job);
    for (way, end, reason) in [
        ("verbs", "deregister", "RDMA"),
        ("verbs-versioned", "deregister", "RDMA"),
        ("verbs-described", "deregister", "RDMA"),
        ("verbs-linked", "deregister", "RDMA"),
        ("dma-buf-registered", "deregister", "dma-buf"),
        ("storage", "storage", "GPUDirect Storage"),
        ("gdrcopy", "unpin", "GDRCopy"),
        ("gdrcopy", "close-session", "GDRCopy"),
    ] {
        job.obey(format!("tie {way}"));
        expect_tied(&job, reason);
        job.obey(format!("untie {end}"));
        assert_eq!(blockers(&job), "", "{way}");
    }
    expect_free(&job);
}

fn bound_memory_stays_until_it_is_unbound(world: World) {
    let world = world.with("GPUNAP_SIM_DEVICES", "2").without_keeper();
    for (way, unbinds) in [("", true), ("-v2", true), ("-address", true), ("-address-v2", true), ("", false)] {
        let job = pinner(&world, &format!("tie multicast{way}"));
        expect_tied(&job, "multicast");
        if unbinds {
            job.obey("untie unbind");
            let report = job.cycle();
            assert!(report["context_stays"] == true && report["tracked_bytes"] == 12 * MIB, "{report}");
        }
        job.obey("untie release");
        expect_free(&job);
    }
}

fn a_dma_buf_ties_memory_until_it_is_closed(world: World) {
    let job = pinner(&world, "tie dma-buf");
    expect_tied(&job, "dma-buf");
    job.obey("untie close");
    expect_free(&job);
}

fn a_shared_event_keeps_the_contexts(world: World) {
    let (shell, [recorder, waiter]) = world.launcher_of(programs::linked(source!("pinner.c"), &[]));
    waiter.obey(format!("open-event {}", recorder.obey("export-event")));
    assert!([&recorder, &waiter].iter().all(|job| blockers(job).contains("event")));
    assert_eq!(shell.cycle()["context_stays"], true);
    recorder.obey("verify; hold-event");
    assert_eq!(waiter.obey("verify; query-event"), "600");
    recorder.obey("reach-event");
    assert_eq!(waiter.obey("query-event"), "0");
    for job in [&waiter, &recorder] {
        job.obey("close-event");
        assert_eq!(blockers(job), "");
    }
}

fn memory_stays_capable_of_a_fabric_handle(world: World) {
    let job = pinner(&world, "capable");
    expect_free(&job);
    assert_eq!(job.obey("export-fabric"), "0");
    expect_tied(&job, "fabric handle");
}

fn memory_that_is_only_capable_of_a_fabric_handle_is_snapshotted(world: World) {
    let (job, site) = (pinner(&world, "capable"), Site::new(world));
    site.snapshot(&job, "");
    assert_eq!(job.obey("verify; export-fabric"), "0");
    assert!(job.finish().success());
    assert_eq!(site.restore("").0.obey("verify; export-fabric"), "0");
}
