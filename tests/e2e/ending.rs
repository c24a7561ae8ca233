//! A suspended job that is told to end, and whose last steps need CUDA.

use crate::support::{Job, MIB, World, programs, signal};

cases! {
    it_gets_its_memory_back_for_its_last_steps: sim, gpu;
    without_room_its_calls_fail: sim;
    without_the_memory_that_it_shared_its_calls_fail: sim;
    without_a_keeper_its_calls_fail: sim;
    after_a_resume_its_handler_is_as_it_was: sim;
}

fn start(world: &World, part: &str) -> Job {
    let job = world.start(world.under(programs::linked(source!("tenant.c"), &[])).arg(part));
    assert_eq!(job.line(), "ready");
    job
}

/// Ends a suspended job in each way, after `meanwhile`, and returns what each saw of its buffer.
fn last_words<T>(world: &World, meanwhile: impl Fn() -> T) -> [String; 3] {
    [("term", ""), ("term", "--keep-context"), ("exit", "")].map(|(part, options)| {
        let job = start(world, part);
        job.suspend(options);
        let _held = meanwhile();
        if part == "term" {
            signal(job.pid, libc::SIGTERM)
        } else {
            job.send("")
        }
        let words = job.line();
        assert_eq!(job.finish().code(), Some(7));
        words
    })
}

fn it_gets_its_memory_back_for_its_last_steps(world: World) {
    assert_eq!(last_words(&world, || ()), ["intact"; 3]);
}

fn without_room_its_calls_fail(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    assert_eq!(last_words(&world, || world.start(&mut world.plain(programs::puppet())).ready("hog")), ["refused"; 3]);
}

fn without_the_memory_that_it_shared_its_calls_fail(world: World) {
    let (job, [exporter, importer]) = world.launcher();
    exporter.obey("alloc 0 4M");
    importer.obey(format!("open 0 4M {}; catch-term", exporter.obey("export 0")));
    job.suspend("");
    [exporter.pid, importer.pid].into_iter().for_each(|pid| signal(pid, libc::SIGTERM));
    importer.send("verify");
    assert!(job.finish().success());
}

fn without_a_keeper_its_calls_fail(world: World) {
    assert_eq!(last_words(&world.without_keeper(), || ()), ["refused"; 3]);
}

fn after_a_resume_its_handler_is_as_it_was(world: World) {
    let job = start(&world.without_keeper(), "term");
    job.cycle();
    signal(job.pid, libc::SIGTERM);
    assert_eq!(job.line(), "intact");
}
