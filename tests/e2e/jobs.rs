//! Jobs of several processes: all or nothing.

use gpunap_simctl::Fault;

use crate::support::{Job, MIB, World, exit, number};

cases! {
    a_launcher_stands_for_all_below_it: sim_both, gpu;
    one_failure_undoes_the_others: sim_both;
    one_blocker_stops_all: sim;
    ranks_that_wait_on_each_other_are_drained: sim, gpu;
}

fn states<const N: usize>(ranks: &[Job; N]) -> [String; N] {
    ranks.each_ref().map(Job::state)
}

fn a_launcher_stands_for_all_below_it(world: World) {
    let (launcher, ranks) = world.launcher::<2>();
    ranks.iter().zip(1..).for_each(|(rank, seed)| _ = rank.obey(format!("alloc 0 4M; fill 0 0 4M {seed}; launch 0")));
    assert_eq!(number(&launcher.suspend(""), "moved_bytes"), 8 * MIB);
    assert!(!ranks.iter().any(Job::is_on_gpu));
    // A part of the job may come back first.
    ranks[0].resume("");
    assert_eq!(states(&ranks), ["running", "suspended"]);
    launcher.resume("");
    ranks.iter().for_each(Job::verify);
}

fn one_failure_undoes_the_others(world: World) {
    let (launcher, ranks) = world.launcher::<3>();
    ranks.iter().for_each(|rank| _ = rank.obey("alloc 0 4M"));
    let steps = [
        ("suspend", "cuCheckpointProcessCheckpoint", "running"),
        ("resume", "cuCheckpointProcessRestore", "suspended"),
    ];
    for (verb, call, state) in steps {
        let _fault = Fault::fail(999).call(call).arm(ranks[1].pid).unwrap();
        launcher.gpunap(verb).refused(exit::FAILED, &format!("process {}", ranks[1].pid));
        assert_eq!(states(&ranks), [state; 3]);
        assert!(ranks.iter().all(|rank| rank.is_on_gpu() == (state == "running")));
        launcher.gpunap(verb).ok();
    }
    ranks.iter().for_each(Job::verify);
}

fn one_blocker_stops_all(world: World) {
    let (launcher, ranks) = world.launcher::<2>();
    ranks[0].obey("alloc 0 4M");
    ranks[1].obey("managed 0 4096");
    launcher.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "managed");
    assert_eq!(number(&ranks[0].status(), "checkpoints"), 0);
    ranks.iter().for_each(Job::verify);
}

/// One rank is slow, so the other nearly always waits for work that has yet to be launched.
fn ranks_that_wait_on_each_other_are_drained(world: World) {
    let steps = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    steps.as_file().set_len(4096).unwrap();
    let (launcher, ranks) = world.launcher::<2>();
    ranks[0].obey(format!("alloc 0 2M; rank 0 0 {}", steps.path().display()));
    ranks[1].obey(format!("alloc 0 2M; rank 1 100000 {}", steps.path().display()));
    for _ in 0..2 {
        ranks[0].make_progress();
        launcher.suspend("--timeout 15s");
        launcher.resume("");
    }
    ranks[1].make_progress();
    ranks.iter().for_each(|rank| _ = rank.obey("calm; verify"));
}
