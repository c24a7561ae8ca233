//! `gpunap run`, and programs that do not use CUDA.

use std::os::unix::process::ExitStatusExt;

use crate::support::{World, programs, signal};

cases! {
    keeps_arguments_streams_and_exit_status: sim_both;
    keeps_pid_and_signals: sim_both;
    keeps_other_preloads: sim;
    explains_a_program_that_cannot_start: sim;
    a_program_without_cuda_notices_nothing: sim_both, gpu;
    the_preload_alone_is_enough: sim, gpu;
}

fn keeps_arguments_streams_and_exit_status(world: World) {
    let outcome = world.run(world.under("sh").args(["-c", r#"echo "$0|$1"; echo err >&2; exit 42"#, "a b", "--json"]));
    assert_eq!((outcome.status.code(), &*outcome.stdout, &*outcome.stderr), (Some(42), "a b|--json\n", "err\n"));

    let cat = world.start(&mut world.under("cat"));
    assert_eq!(cat.ask("through"), "through");
    assert!(cat.finish().success());
}

fn keeps_pid_and_signals(world: World) {
    let script = "trap 'echo caught' USR1; echo $$; while :; do sleep 0.02; done";
    let job = world.start(world.under("sh").args(["-c", script]));
    assert_eq!(job.line(), job.pid.to_string());
    signal(job.pid, libc::SIGUSR1);
    assert_eq!(job.line(), "caught");
    signal(job.pid, libc::SIGTERM);
    assert_eq!(job.finish().signal(), Some(libc::SIGTERM));
}

fn keeps_other_preloads(world: World) {
    let neighbour = programs::c(source!("neighbour.c"), &["-shared"]);
    let listed = world.run(world.under("printenv").arg("LD_PRELOAD").env("LD_PRELOAD", &neighbour)).ok();
    assert_eq!(listed.trim_end(), format!("{}:{}", neighbour.display(), World::preload().display()));

    // Its RTLD_NEXT must lead past itself, wherever it stands.
    for order in [[&*neighbour, World::preload()], [World::preload(), &*neighbour]] {
        let mut command = world.plain(programs::c(source!("bystander.c"), &[]));
        let said = world.run(command.env("LD_PRELOAD", std::env::join_paths(order).unwrap())).ok();
        assert!(said.contains("neighbour: getppid\nparent known: 1\n"), "{said}");
    }
}

fn explains_a_program_that_cannot_start(world: World) {
    world.run(&mut world.under("no-such-program")).refused(127, "no-such-program");
    std::fs::write(world.path("text"), "").unwrap();
    world.run(&mut world.under(world.path("text"))).refused(126, "text");
}

fn a_program_without_cuda_notices_nothing(world: World) {
    let program = programs::c(source!("bystander.c"), &[]);
    let (plain, under) = (world.run(&mut world.plain(&program)).ok(), world.run(&mut world.under(&program)));
    assert_eq!(under.stderr, "");
    assert_eq!(under.ok(), plain);
    for line in ["threads: 1\n", "cuInit in the default scope: error, nothing\n", "getpid in the next file: libc"] {
        assert!(plain.contains(line), "{plain}");
    }
}

fn the_preload_alone_is_enough(world: World) {
    let job = world.start(world.plain(programs::puppet()).env("LD_PRELOAD", World::preload())).ready("alloc 0 8M");
    assert_eq!(job.suspend("")["keeper"], false);
    assert!(!job.is_on_gpu());
    job.resume("");
    job.verify();
    assert!(job.finish().success());
}
