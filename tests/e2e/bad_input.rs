//! Commands that cannot be carried out: one line that says what to do, a non-zero exit, and an unharmed process.

use crate::support::{World, exit, programs};

cases! {
    a_pid_that_is_gone: sim;
    words_that_make_no_sense: sim;
    a_malformed_setting_of_the_simulator: sim;
    a_process_without_cuda: sim;
    a_process_without_the_preload: sim, gpu;
    the_wrong_state: sim_both, gpu;
    an_old_driver: sim_both;
    managed_memory: sim, gpu;
    a_folder_that_cannot_be_used: sim;
    output_that_cannot_be_written: sim;
}

const VERBS: [&str; 3] = ["suspend", "resume", "status"];

fn a_pid_that_is_gone(world: World) {
    let job = world.puppet("");
    let pid = job.pid;
    assert!(job.finish().success());
    for verb in VERBS {
        world.gpunap(&format!("{verb} {pid}")).refused(exit::NO_JOB, &format!("no process {pid}"));
    }
    let printed: serde_json::Value = world.gpunap(&format!("suspend --json {pid}")).stdout.parse().unwrap();
    assert_eq!(printed["error"]["kind"], "no_job");
}

fn words_that_make_no_sense(world: World) {
    let job = world.puppet("");
    let timeout = format!("suspend {} --timeout 5", job.pid);
    for (words, cause) in [("suspend 0", "process id"), ("resume x!", "process id"), (&timeout, "no unit")] {
        let outcome = world.gpunap(words);
        assert!(outcome.status.code() == Some(exit::USAGE) && outcome.stderr.contains(cause), "{outcome}");
    }
    assert_eq!(job.state(), "running");
}

fn a_malformed_setting_of_the_simulator(world: World) {
    for (name, value, advice) in [
        ("GPUNAP_SIM_MEMORY", "8G", "a number of bytes"),
        ("GPUNAP_SIM_DEVICES", "17", "a number from 0 to 16"),
        ("GPUNAP_SIM_FRESH", "ones", "garbage or zero"),
    ] {
        for words in [&["run", "--sim", "--", "true"][..], &["demo", "--sim"]] {
            let outcome = world.run(world.plain(World::binary()).args(words).env(name, value));
            outcome.refused(exit::FAILED, &format!("{name} is {value:?}, and should be {advice}"));
        }
    }
}

fn a_process_without_cuda(world: World) {
    for (mut command, cause) in
        [(world.plain("cat"), "does not use CUDA"), (world.under("cat"), "not initialised CUDA")]
    {
        let cat = world.start(&mut command);
        for verb in VERBS {
            assert_eq!(cat.ask(verb), verb);
            cat.gpunap(verb).refused(exit::NO_JOB, cause);
        }
        assert!(cat.finish().success());
    }
}

fn a_process_without_the_preload(world: World) {
    let job = world.start(&mut world.plain(programs::puppet())).ready("alloc 0 4M");
    for verb in VERBS {
        job.gpunap(verb).refused(exit::NO_JOB, "gpunap run");
    }
    job.verify();
}

fn the_wrong_state(world: World) {
    let job = world.puppet("alloc 0 4M");
    job.gpunap("resume").refused(exit::WRONG_STATE, "running already");
    job.suspend("");
    job.gpunap("suspend").refused(exit::WRONG_STATE, &format!("gpunap resume {}", job.pid));
    job.resume("");
    job.verify();
}

fn an_old_driver(world: World) {
    let job = world.with("GPUNAP_SIM_DRIVER_VERSION", "12040").puppet("alloc 0 4M");
    job.gpunap("suspend").refused(exit::UNSUPPORTED, "570");
    job.obey("launch 0; verify");
}

fn managed_memory(world: World) {
    let job = world.puppet("alloc 0 4M; managed 1 2M");
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "managed memory");
    assert!(job.gpunap("status").ok().contains("managed memory"));
    job.obey("verify; free 1");
    // Whether the real driver takes a process that has once had managed memory is its own affair.
    let second = job.gpunap("suspend --free-context");
    assert!(second.status.success() || world.is_gpu, "{second}");
    if second.status.success() {
        job.resume("");
    }
    job.verify();
}

fn a_folder_that_cannot_be_used(world: World) {
    let job = world.puppet("alloc 0 4M");
    std::fs::write(world.path("file"), "mine").unwrap();
    for (folder, cause) in [(world.path("file"), "cannot use"), ("/proc".into(), "cannot create a file")] {
        job.gpunap(&format!("suspend --to {}", folder.display())).refused(exit::FAILED, cause);
        job.verify();
    }
    assert_eq!(std::fs::read_to_string(world.path("file")).unwrap(), "mine");
}

fn output_that_cannot_be_written(world: World) {
    let job = world.puppet("alloc 0 4M");
    let to_full_disk = |verb: &str| {
        let script = format!(r#"exec "$0" {verb} {} >/dev/full"#, job.pid);
        world.run(world.bare("sh").args(["-c", &script]).arg(World::binary()))
    };
    to_full_disk("status --prometheus").refused(exit::FAILED, "No space left");
    // Its status says whether the job is suspended.
    to_full_disk("suspend").ok();
    assert_eq!(job.state(), "suspended");
}
