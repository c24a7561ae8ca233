//! `gpunap doctor`.

use std::process::Command;

use serde_json::Value;

use crate::support::{World, exit, programs};

cases! {
    passes_a_sound_job: sim, gpu;
    works_without_a_gpu: sim;
    names_what_suspend_refuses: sim;
    names_managed_memory: sim, gpu;
    names_a_context_that_has_failed: sim;
    warns_of_a_restored_job_that_shares_its_gpu: sim;
    warnings_do_not_fail_it: sim;
    says_why_there_is_no_job: sim;
}

/// The command, on the case's driver and with no job.
fn on_machine(world: &World) -> Command {
    let mut command = world.plain(World::binary());
    command.args(["doctor", "--json"]);
    command
}

/// The verdict and the detail of the first check that has this name.
#[track_caller]
fn check(report: &Value, name: &str) -> String {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let found = found.unwrap_or_else(|| panic!("no check '{name}' in {report}"));
    format!("{}: {}", found["verdict"].as_str().unwrap(), found["detail"].as_str().unwrap())
}

fn passes_a_sound_job(world: World) {
    let job = world.puppet("alloc 0 4M");
    let report = job.gpunap("doctor --json").json();
    assert_eq!(report["can_suspend"], true);
    for name in ["driver", "GPU", "MPS", "MIG", "process", "sharing"] {
        assert!(check(&report, name).starts_with("ok"), "{report}");
    }
    for name in ["compute mode", "CRIU", "privileges", "huge pages", "keeper's pages", "open files", "host memory"] {
        assert!(!check(&report, name).starts_with("blocks"), "{report}");
    }
    assert_eq!(check(&report, "driver").contains("simulated"), !world.is_gpu);
    assert!(check(&report, "process").contains(&format!("{} is running", job.pid)));
    assert!(job.gpunap("doctor").ok().ends_with("Nothing blocks a suspend.\n"));
    assert_eq!(world.run(&mut on_machine(&world)).json()["can_suspend"], true);
    job.suspend("");
    let finding = check(&job.gpunap("doctor --json").json(), "process");
    assert!(finding.starts_with("warning") && finding.contains("has to be resumed"), "{finding}");
    job.resume("");
    job.verify();
}

fn works_without_a_gpu(world: World) {
    let outcome = world.run(on_machine(&world).env("GPUNAP_SIM_DEVICES", "0"));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(check(&report, "driver").starts_with("blocks") && check(&report, "host memory").contains("available"));
    assert_eq!(report["can_suspend"], false);
    outcome.refused(exit::UNSUPPORTED, "need no GPU");
}

fn names_what_suspend_refuses(world: World) {
    for (name, value, cause) in [
        ("GPUNAP_SIM_PARTITION", "mps", "MPS"),
        ("GPUNAP_SIM_PARTITION", "mig", "MIG"),
        ("GPUNAP_SIM_DRIVER_VERSION", "12040", "driver 570 or later"),
    ] {
        let world = world.clone().without_keeper().with(name, value);
        world.run(&mut on_machine(&world)).refused(exit::UNSUPPORTED, cause);
        for job in ["alloc 0 1000", "alloc 0 4M"].map(|script| world.puppet(script)) {
            job.gpunap("doctor").refused(exit::UNSUPPORTED, cause);
            job.gpunap("suspend").refused(exit::UNSUPPORTED, cause);
            job.verify();
        }
    }
}

fn names_managed_memory(world: World) {
    let job = world.puppet("managed 0 2M");
    let predictions = |report: &Value| ["can_suspend", "keeps_context", "can_snapshot"].map(|key| report[key] == true);
    let report = job.gpunap("doctor --json").json();
    assert_eq!(predictions(&report), [true, true, false]);
    assert!(check(&report, "contexts").starts_with("warning") && check(&report, "contexts").contains("managed memory"));
    job.obey("free 0");
    assert_eq!(predictions(&job.gpunap("doctor --json").json()), [true, false, true]);
}

fn names_a_context_that_has_failed(world: World) {
    let job = world.puppet("alloc 1 1000; vmm 0 2M; unmap 0; launch 0");
    assert_eq!(job.obey("sync"), "700");
    job.gpunap("doctor").refused(exit::UNSUPPORTED, "has failed for good");
}

fn warns_of_a_restored_job_that_shares_its_gpu(world: World) {
    let (job, neighbour) = (world.puppet("alloc 0 4M"), world.puppet("alloc 0 4M"));
    let warns = || job.gpunap("doctor").ok().contains(&format!("with process {}", neighbour.pid));
    job.suspend("--keep-context");
    job.resume("");
    assert!(!warns());
    job.cycle();
    assert!(warns());
    neighbour.suspend("");
    assert!(!warns());
}

fn warnings_do_not_fail_it(world: World) {
    let world = world.with("GPUNAP_SIM_EXCLUSIVE", "1").with("GPUNAP_CRIU", "/nonexistent/criu");
    let mut limited = world.plain("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$0" doctor --json"#]).arg(World::binary());
    let report = world.run(&mut limited).json();
    assert!(check(&report, "compute mode").starts_with("warning: 0: exclusive"));
    assert!(check(&report, "CRIU").starts_with("warning: cannot run /nonexistent/criu"));
    assert!(check(&report, "open files").starts_with("warning: hard limit 256"));
}

fn says_why_there_is_no_job(world: World) {
    world.gpunap(&format!("doctor {}", i32::MAX)).refused(exit::NO_JOB, "there is no process");
    let plain = world.start(&mut world.plain(programs::puppet())).ready("");
    plain.gpunap("doctor").refused(exit::NO_JOB, "uses CUDA without gpunap");
}
