//! The logs of the command, the keeper and the preloaded library.

use crate::support::{World, eventually, exit};

cases! {
    the_command_is_silent_unless_asked: sim;
    the_job_and_its_keeper_keep_theirs: sim;
}

fn the_command_is_silent_unless_asked(world: World) {
    let job = world.puppet("alloc 0 4M");
    let run = |verb: &str, setting| world.run(world.command(&format!("{verb} {}", job.pid)).env("GPUNAP_LOG", setting));
    assert_eq!(run("suspend", "").stderr, "");
    let (brief, detailed) = (run("resume -v", "").stderr, run("suspend", "gpunap_control=debug").stderr);
    assert!(brief.contains("INFO") && brief.contains("resumed") && !brief.contains("DEBUG"), "{brief}");
    assert!(detailed.contains("DEBUG") && detailed.contains("drain"), "{detailed}");
    run("resume", "verbose").refused(exit::FAILED, "GPUNAP_LOG is \"verbose\"");
}

fn the_job_and_its_keeper_keep_theirs(world: World) {
    let job = world.clone().with("GPUNAP_HOME", world.path("home")).puppet("alloc 0 4M");
    job.cycle();
    let (log, file) = (job.gpunap("log").ok(), world.path("home/keeper.log"));
    assert!(log.contains("suspend: done; it is suspended") && log.contains(file.to_str().unwrap()), "{log}");
    eventually("the keeper has logged", || std::fs::read_to_string(&file).is_ok_and(|it| it.contains("has started")));
}
