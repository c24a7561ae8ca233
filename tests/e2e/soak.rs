//! Many cycles under busy threads: no wrong byte, no hang and no growth.

use crate::support::{Job, World, poll, programs};

cases! {
    a_busy_job_survives_many_cycles: sim_both;
    three_jobs_take_turns: sim, gpu;
}

/// A process's descriptors, threads, mappings, and resident KiB.
fn footprint(pid: u32) -> [u64; 4] {
    let count = |folder| std::fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count() as u64;
    let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let status = read("status");
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
    [count("fd"), count("task"), read("maps").lines().count() as u64, resident.unwrap()]
}

/// The footprints of the jobs and their keeper, with the threads at rest and the same buffers each time.
fn measure(world: &World, jobs: &[Job]) -> Vec<(u32, [u64; 4])> {
    for job in jobs {
        job.obey("calm");
        job.cycle();
        job.verify();
    }
    let pids = jobs.iter().map(|job| job.pid).chain(world.has_keeper.then(|| jobs[0].keeper()));
    pids.map(|pid| (pid, footprint(pid))).collect()
}

fn expect_no_growth(before: &[(u32, [u64; 4])]) {
    // Allocators keep some arenas and stacks for later threads.
    const LEEWAY: [u64; 4] = [0, 0, 24, 24 << 10];
    for &(pid, before) in before {
        let is_within = |after: &[u64; 4]| (0..4).all(|kind| after[kind] <= before[kind] + LEEWAY[kind]);
        // A command's last connection may still be winding up.
        let settled = poll(std::time::Duration::from_secs(3), || Some(footprint(pid)).filter(is_within));
        assert!(
            settled.is_some(),
            "descriptors, threads, mappings, KiB of {pid}: {before:?}, then {:?}",
            footprint(pid)
        );
    }
}

fn a_busy_job_survives_many_cycles(world: World) {
    // Filling new memory with garbage would take most of the time.
    let world = world.with("GPUNAP_SIM_FRESH", "zero");
    let jobs = [world.puppet("alloc 0 1100000; alloc 1 1000")];
    let run = |cycles: u64| {
        let job = &jobs[0];
        job.obey("churn 2");
        for cycle in 0..cycles {
            job.obey(format!("flip 0 {} 1; launch 1", cycle * 1009));
            job.cycle();
            job.verify();
        }
        job.make_progress();
        measure(&world, &jobs)
    };
    let before = run(20);
    run(if world.has_keeper { 980 } else { 20 });
    expect_no_growth(&before);
}

/// One job at a time is on the GPU. The next comes back while the last leaves.
fn three_jobs_take_turns(world: World) {
    let started = [(); 3].map(|()| world.start(&mut world.under(programs::puppet())));
    let jobs = started.map(|job| job.ready("alloc 0 4M; vmm 1 2M; alloc 2 1000"));
    let together = |orders: &[(&str, usize)]| {
        let begin =
            |&(verb, job): &(&str, usize)| world.begin(&mut world.command(&format!("{verb} {}", jobs[job].pid)));
        orders.iter().map(begin).collect::<Vec<_>>().into_iter().for_each(|command| _ = command.finish().ok());
    };
    let run = |turns: usize| {
        jobs.iter().for_each(|job| _ = job.obey("churn 2"));
        together(&[("suspend", 1), ("suspend", 2)]);
        for turn in 0..turns {
            let job = &jobs[turn % 3];
            job.make_progress();
            job.obey(format!("verify; fill 0 {} 1M {}; launch 1; launch 2", turn * 4099, turn + 1));
            together(&[("suspend", turn % 3), ("resume", (turn + 1) % 3)]);
        }
        together(&[("resume", (turns + 1) % 3), ("resume", (turns + 2) % 3)]);
        measure(&world, &jobs)
    };
    // With the cycles around the turns, that makes 50.
    let before = run(6);
    run(34);
    expect_no_growth(&before);
}
