//! Jobs that have equal data.

use gpunap_simctl::Fault;
use serde_json::json;

use crate::snapshot_support::{Site, crash};
use crate::support::{CHUNK, Job, MIB, World, eventually, number, signal};

cases! {
    a_second_replica_takes_no_memory_and_moves_nothing: sim, gpu;
    one_s_change_or_end_leaves_the_other_whole: sim, gpu;
    both_outlive_their_keeper: sim, gpu;
    those_that_are_saved_at_once_end_up_sharing: sim;
    those_on_other_gpus_share_too: sim;
    a_failed_save_offers_nothing: sim;
    a_snapshot_holds_what_it_has_found: criu;
}

const MODEL: &str = "alloc 0 16M; fill 0 0 16M 7";

/// What a job holds and what it has in others' memory, once its keeper has settled.
fn held(job: &Job) -> [u64; 2] {
    job.keeper();
    let status = job.status();
    ["host_bytes", "shared_bytes"].map(|key| number(&status, key))
}

fn a_second_replica_takes_no_memory_and_moves_nothing(world: World) {
    let (first, second) = (world.puppet(MODEL), world.puppet(MODEL));
    assert_eq!(number(&first.suspend(""), "moved_bytes"), 16 * MIB);
    second.obey("flip 0 5M 1");
    let report = second.suspend("");
    assert_eq!(["moved_bytes", "shared_bytes"].map(|key| number(&report, key)), [CHUNK, 16 * MIB - CHUNK]);
    second.resume("--check");
    second.obey("verify; flip 0 5M 1");
    second.suspend("");
    eventually("it has no memory of its own", || [held(&first), held(&second)] == [[16 * MIB, 0], [0, 16 * MIB]]);
    assert!(second.gpunap("status").ok().contains("has 16.0 MiB in host memory that others hold"));
    for job in [second, first] {
        job.resume("--check");
        job.verify();
    }
}

fn one_s_change_or_end_leaves_the_other_whole(world: World) {
    let [first, second, third] = [(); 3].map(|()| world.puppet(MODEL));
    [&first, &second, &third].into_iter().for_each(|job| _ = job.suspend(""));
    first.resume("");
    first.obey("fill 0 0 16M 8");
    first.cycle();
    first.verify();
    assert!(first.finish().success());
    eventually("one has inherited the chunks", || held(&second)[0] + held(&third)[0] == 16 * MIB);
    second.resume("--drop-cache");
    second.verify();
    // Whatever was freed wrongly is overwritten now.
    let other = world.puppet("alloc 0 32M");
    other.suspend("");
    third.resume("--drop-cache");
    third.verify();
    eventually("the chunks are gone", || [&second, &third, &other].map(held) == [[0, 0], [0, 0], [32 * MIB, 0]]);
}

fn both_outlive_their_keeper(world: World) {
    let jobs = [(); 2].map(|()| world.puppet(MODEL));
    let moved = jobs.each_ref().map(|job| number(&job.suspend(""), "moved_bytes"));
    assert_eq!(moved, [16 * MIB, 0]);
    signal(jobs[0].keeper(), libc::SIGKILL);
    for job in jobs {
        let report = job.resume("");
        assert_eq!((&report["keeper"], number(&report, "checked_bytes")), (&json!(false), 16 * MIB));
        job.verify();
        assert!(job.finish().success());
    }
}

fn those_that_are_saved_at_once_end_up_sharing(world: World) {
    let jobs = [(); 2].map(|()| world.puppet(MODEL));
    let stuck = Fault::hang().call("cuMemcpyDtoHAsync").arm(jobs[1].keeper()).unwrap();
    let commands = jobs.each_ref().map(|job| world.begin(&mut world.command(&format!("suspend --json {}", job.pid))));
    eventually("both have looked for their chunks in vain", || stuck.calls() >= 2);
    drop(stuck);
    assert_eq!(commands.map(|command| number(&command.finish().json(), "moved_bytes")), [16 * MIB; 2]);
    eventually("one copy is left", || {
        let both = jobs.each_ref().map(held);
        both.contains(&[0, 16 * MIB]) && both.contains(&[16 * MIB, 0])
    });
    // They read the index that was published last.
    signal(jobs[0].keeper(), libc::SIGKILL);
    for job in jobs {
        job.resume("");
        job.verify();
    }
}

fn those_on_other_gpus_share_too(world: World) {
    let world = world.with("GPUNAP_SIM_DEVICES", "2");
    let (first, second) = (world.puppet(MODEL), world.puppet(&format!("device 1; {MODEL}")));
    first.suspend("");
    assert_eq!(number(&second.suspend(""), "shared_bytes"), 16 * MIB);
    signal(first.pid, libc::SIGKILL);
    eventually("it has inherited the chunks", || held(&second) == [16 * MIB, 0]);
    assert_eq!(second.resume("")["keeper"], json!(true));
    second.verify();
}

fn a_failed_save_offers_nothing(world: World) {
    let (first, second) = (world.puppet(MODEL), world.puppet(MODEL));
    second.keeper();
    let broken = Fault::fail(1).call("cuMemcpyDtoHAsync_v2").arm(first.keeper()).unwrap();
    assert_eq!(first.suspend("")["keeper"], json!(false));
    drop(broken);
    assert_eq!(number(&second.cycle(), "moved_bytes"), 16 * MIB);
    second.verify();
}

fn a_snapshot_holds_what_it_has_found(world: World) {
    let (first, second, site) = (world.puppet(MODEL), world.puppet(MODEL), Site::new(world));
    first.suspend("");
    assert_eq!(number(&site.snapshot(&second, ""), "shared_bytes"), 16 * MIB);
    crash(second);
    site.restore("").0.verify();
}
