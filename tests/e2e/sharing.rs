//! Memory that processes share by descriptor.

use std::path::PathBuf;

use gpunap_protocol::job::{Request, Sharing};
use gpunap_protocol::socket;
use gpunap_simctl::{Fault, used_bytes};

use crate::support::{Job, MIB, World, eventually, exit, number, programs};

cases! {
    is_saved_once_and_shared_again: sim_both, gpu_both;
    descriptors_that_are_held_name_the_new_memory: sim_both, gpu;
    a_failed_suspend_keeps_the_tie: sim_both;
    a_snapshot_keeps_the_tie: criu;
    a_process_may_import_its_own: sim, gpu;
    another_job_is_refused: sim;
    a_process_without_gpunap_is_refused: sim, gpu;
    memory_that_its_exporter_has_freed_is_refused: sim;
    a_descriptor_of_replaced_memory_is_not_imported: sim;
    a_child_may_inherit_a_descriptor: sim, gpu;
    a_descriptor_outlives_a_pause_in_which_its_exporter_lets_go: sim;
}

fn sharer() -> PathBuf {
    programs::linked(source!("sharer.c"), &[])
}

fn alone(world: &World) -> Job {
    world.start(&mut world.under(sharer())).ready("")
}

/// Exports slot `slot` of `from`, and puts the descriptor into the same slot of `to`. Both keep theirs.
fn pass(world: &World, from: &Job, to: &Job, slot: u32) {
    let path = world.path(&to.pid.to_string());
    if !path.exists() {
        to.obey(format!("listen 0 {}", path.display()));
    }
    from.obey(format!("export {slot}; send {slot} {}", path.display()));
    to.obey(format!("receive {slot}"));
}

/// Has `from` make memory that holds `word`, and `to` import it.
fn share(world: &World, from: &Job, to: &Job, slot: u32, word: u32) {
    from.obey(format!("create {slot}; write {slot} {word}"));
    pass(world, from, to, slot);
    assert_eq!(to.obey(format!("import {slot} {slot}")), "0");
    assert_eq!(read(to, slot), word);
}

#[track_caller]
fn read(job: &Job, slot: u32) -> u32 {
    job.obey(format!("read {slot}")).parse().unwrap()
}

/// Demands that what one writes, the other reads.
#[track_caller]
fn assert_tied((writer, written): (&Job, u32), (reader, slot): (&Job, u32)) {
    let word = read(writer, written) + 1;
    writer.obey(format!("write {written} {word}"));
    assert_eq!(read(reader, slot), word);
}

fn assert_device_empties(world: &World, job: &Job) {
    if !world.is_gpu {
        if world.has_keeper {
            job.gpunap("keeper release").ok();
        }
        eventually("the device is empty", || used_bytes(&world.devices(), 0).unwrap() == 0);
    }
}

fn is_saved_once_and_shared_again(world: World) {
    let (job, [first, second]) = world.launcher_of(sharer());
    share(&world, &first, &second, 0, 100);
    share(&world, &second, &first, 1, 200);
    first.obey("close 0; close 1; release 1");
    second.obey("close 0; close 1");
    for round in 0..2 {
        assert_eq!(number(&job.suspend(""), "tracked_bytes"), 8 * MIB);
        assert!(!first.is_on_gpu() && !second.is_on_gpu());
        assert_device_empties(&world, &job);
        job.resume("");
        assert_eq!([read(&first, 0), read(&second, 0), read(&first, 1)], [100, 100, 200].map(|word| word + round));
        assert_tied((&second, 0), (&first, 0));
        assert_tied((&second, 1), (&first, 1));
    }
    second.obey("alias 2 0");
    assert_tied((&first, 0), (&second, 2));
}

fn descriptors_that_are_held_name_the_new_memory(world: World) {
    let (job, [exporter, importer, third]) = world.launcher_of(sharer());
    share(&world, &exporter, &importer, 0, 7);
    // Of this one the importer keeps nothing but the descriptor.
    share(&world, &exporter, &importer, 1, 8);
    importer.obey("unmap 1; release 1");
    job.suspend("");
    assert!(!exporter.is_on_gpu() && !importer.is_on_gpu());
    assert_device_empties(&world, &job);
    job.resume("");

    assert_eq!([importer.obey("import 2 0"), importer.obey("import 1 1")], ["0", "0"]);
    assert_tied((&exporter, 0), (&importer, 2));
    assert_tied((&exporter, 1), (&importer, 1));
    // The number holds the driver's kind of descriptor again, which a process without gpunap can import.
    let (outsider, path) = (world.start(&mut world.plain(sharer())).ready(""), world.path("outsider"));
    outsider.obey(format!("listen 0 {}", path.display()));
    for holder in [&exporter, &importer] {
        holder.obey(format!("send 0 {}", path.display()));
        assert_eq!(outsider.obey("receive 0; import 0 0"), "0");
        assert_tied((&exporter, 0), (&outsider, 0));
    }
    pass(&world, &exporter, &third, 1);
    assert_eq!(third.obey("import 1 1"), "0");
    assert_tied((&third, 1), (&importer, 1));
}

fn a_failed_suspend_keeps_the_tie(world: World) {
    let (job, [exporter, importer]) = world.launcher_of(sharer());
    share(&world, &exporter, &importer, 0, 7);
    for failing in [&importer, &exporter] {
        let _fault = Fault::fail(999).call("cuCheckpointProcessCheckpoint").from_then_on().arm(failing.pid).unwrap();
        job.gpunap("suspend").refused(exit::FAILED, "the job runs on");
        assert_tied((&importer, 0), (&exporter, 0));
        assert_eq!(importer.obey("import 1 0"), "0");
        assert_tied((&exporter, 0), (&importer, 1));
    }
}

fn a_process_may_import_its_own(world: World) {
    let job = alone(&world);
    assert_eq!(job.obey("create 0; write 0 5; export 0; import 1 0"), "0");
    assert_eq!(number(&job.cycle(), "tracked_bytes"), 4 * MIB);
    assert_eq!(job.obey("release 0; import 2 0"), "0");
    assert_eq!(read(&job, 1), 5);
    assert_tied((&job, 2), (&job, 0));
}

fn another_job_is_refused(world: World) {
    let (exporter, importer) = (alone(&world), alone(&world));
    share(&world, &exporter, &importer, 0, 7);
    importer.obey("release 0");
    for (job, peer) in [(&exporter, &importer), (&importer, &exporter)] {
        let reason = format!("shares GPU memory with process {}", peer.pid);
        job.gpunap("suspend").refused(exit::UNSUPPORTED, &reason);
        job.gpunap("doctor").refused(exit::UNSUPPORTED, &reason);
    }
    assert_tied((&exporter, 0), (&importer, 0));
    importer.obey("unmap 0; close 0");
    exporter.cycle();
    importer.cycle();
    assert_eq!(read(&exporter, 0), 8);
}

fn a_process_without_gpunap_is_refused(world: World) {
    let (job, outsider) = (alone(&world), world.start(&mut world.plain(sharer())).ready(""));
    share(&world, &job, &outsider, 0, 7);
    job.obey("close 0");
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "that no process under gpunap has imported");
    assert_eq!(job.cycle()["stayed"][0]["reason"], "exported to a process without gpunap");
    assert_tied((&job, 0), (&outsider, 0));
    job.obey("unmap 0; release 0");

    share(&world, &outsider, &job, 1, 9);
    job.obey("close 1; release 1");
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "cannot trace");
    assert_eq!(job.cycle()["context_stays"], true);
    assert_tied((&outsider, 1), (&job, 1));
    job.obey("unmap 1");
    job.cycle();
}

fn memory_that_its_exporter_has_freed_is_refused(world: World) {
    let (job, [exporter, importer]) = world.launcher_of(sharer());
    share(&world, &exporter, &importer, 0, 7);
    exporter.obey("close 0; unmap 0; release 0");
    job.gpunap("suspend").refused(exit::UNSUPPORTED, "its exporter has freed");
    assert_eq!(read(&importer, 0), 7);
    importer.obey("close 0; unmap 0; release 0");
    job.cycle();
}

fn a_descriptor_of_replaced_memory_is_not_imported(world: World) {
    let (exporter, importer) = (alone(&world), alone(&world));
    share(&world, &exporter, &importer, 0, 7);
    importer.obey("unmap 0; release 0");
    exporter.cycle();
    assert_eq!(importer.obey("import 0 0"), "1");
}

fn a_child_may_inherit_a_descriptor(world: World) {
    let job = alone(&world);
    assert_eq!(job.obey("create 0; write 0 42; export 0; inherit 0"), "42");
    job.cycle();
    assert_eq!(job.obey("write 0 43; inherit 0"), "43");
}

fn a_snapshot_keeps_the_tie(world: World) {
    let (job, [exporter, importer]) = world.launcher_of(sharer());
    share(&world, &exporter, &importer, 0, 7);
    job.gpunap(&format!("snapshot --to {}", world.path("store").display())).ok();
    assert_eq!(importer.obey("import 1 0"), "0");
    assert_tied((&importer, 1), (&exporter, 0));
    assert_tied((&exporter, 0), (&importer, 0));
    job.cycle();
    assert_eq!(read(&importer, 0), 9);
}

fn a_descriptor_outlives_a_pause_in_which_its_exporter_lets_go(world: World) {
    let (exporter, holder) = (alone(&world), alone(&world));
    exporter.obey("create 0; write 0 7");
    pass(&world, &exporter, &holder, 0);
    let channel = socket::connect_to_job(holder.pid).unwrap();
    let paused: Sharing = channel.ask(&Request::Pause { timeout_ms: 10_000, may_keep_context: false }).unwrap();
    assert_eq!(paused.peers, [exporter.pid]);
    exporter.obey("close 0; unmap 0; release 0");
    channel.ask::<()>(&Request::Unpause).unwrap();
    assert_eq!(holder.obey("import 0 0"), "0");
    assert_eq!(read(&holder, 0), 7);
}
