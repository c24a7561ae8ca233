//! What a job costs in host memory and in the keeper's attention follows its size. Time is for the benchmark.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use crate::support::{MIB, World, eventually, number, programs};

cases! {
    small_processes_take_little_host_memory: sim_both;
    an_idle_keeper_sleeps_and_keeps_nothing_of_ended_jobs: sim;
    a_job_with_more_buffers_than_descriptors_copies_for_itself: sim;
}

/// What a process's descriptors lead to.
fn open_files(pid: u32) -> Vec<fs::Metadata> {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().flat_map(|entry| entry.path().metadata()).collect()
}

fn small_processes_take_little_host_memory(world: World) {
    const PROCESSES: usize = 16;
    let (job, ranks) = world.launcher::<PROCESSES>();
    ranks.iter().zip(1..).for_each(|(rank, seed)| _ = rank.obey(format!("alloc 0 2M; fill 0 0 2M {seed}")));
    assert_eq!(number(&job.suspend(""), "host_bytes"), PROCESSES as u64 * 2 * MIB);
    if world.has_keeper {
        // The same by the kernel's count of the keeper's memory files, with their indexes.
        let nameless = open_files(job.keeper()).into_iter().filter(|file| file.is_file() && file.nlink() == 0);
        let per_process = nameless.map(|file| file.blocks() * 512).sum::<u64>() / PROCESSES as u64;
        assert!((2 * MIB..3 * MIB).contains(&per_process), "{per_process} bytes");
    }
    job.resume("");
    ranks.iter().for_each(|rank| rank.verify());
}

/// How often a process's threads have gone to sleep.
fn sleeps(pid: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let text: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status"))).collect();
    text.lines().filter_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<u64>().ok()).sum()
}

fn an_idle_keeper_sleeps_and_keeps_nothing_of_ended_jobs(world: World) {
    let job = world.puppet("alloc 0 2M");
    job.cycle();
    let keeper = job.keeper();
    eventually("the keeper sleeps through half a second", || {
        let before = sleeps(keeper);
        std::thread::sleep(Duration::from_millis(500));
        sleeps(keeper) == before
    });
    let before = open_files(keeper).len();
    for _ in 0..3 {
        let other = world.puppet("alloc 0 2M");
        other.cycle();
        assert_eq!(other.keeper(), keeper);
        assert!(other.finish().success());
    }
    eventually("the keeper has closed what it had for the others", || open_files(keeper).len() <= before);
}

fn a_job_with_more_buffers_than_descriptors_copies_for_itself(world: World) {
    let mut command = world.under("sh");
    let job = world.start(command.args(["-c", "ulimit -n 40 && exec \"$0\""]).arg(programs::puppet())).ready("");
    (0..40).for_each(|buffer| _ = job.obey(format!("alloc {buffer} 2M")));
    let report = job.cycle();
    assert_eq!((&report["keeper"], number(&report, "moved_bytes")), (&false.into(), 80 * MIB));
    job.verify();
}
