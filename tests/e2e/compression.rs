//! Weights cross the link compressed and stay so, wherever they go.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use serde_json::Value;

use crate::snapshot_support::{Site, crash, flip};
use crate::support::{CHUNK, Job, MIB, World, exit, number, programs, signal};

cases! {
    weights_take_less_and_random_data_stays_as_it_is: sim_both, gpu_both;
    chunks_change_between_raw_and_compressed: sim_both, gpu_both;
    weights_go_to_disk_compressed: sim_both, gpu_both;
    a_job_decompresses_from_its_dead_keepers_pool: sim, gpu;
    a_damaged_chunk_on_disk_is_named_and_the_job_stays_suspended: sim, gpu;
    a_damaged_chunk_on_disk_reaches_no_snapshot: criu;
    a_store_holds_compressed_chunks_and_names_a_damaged_one: criu;
}

const WEIGHTS: &str = "alloc 0 16M; weights 0 0 16M 1";

/// The bytes on the link, in percent of those on the GPU.
fn percent(report: &Value) -> u64 {
    100 * number(report, "link_bytes") / number(report, "moved_bytes")
}

#[track_caller]
fn assert_compressed(report: &Value) {
    assert!((68..72).contains(&percent(report)), "{report}");
}

fn weights_take_less_and_random_data_stays_as_it_is(world: World) {
    let job = world.puppet(WEIGHTS);
    for (change, options) in [("sync", ""), ("weights 0 0 16M 2", "--check"), ("sync", "--full --check")] {
        job.obey(change);
        for report in [job.suspend(options), job.resume("")] {
            assert_eq!(number(&report, "moved_bytes"), 16 * MIB);
            assert_compressed(&report);
        }
        job.verify();
    }
    job.obey("fill 0 0 16M 3");
    assert_eq!([job.suspend(""), job.resume("")].each_ref().map(percent), [100, 100]);
    job.verify();
}

fn chunks_change_between_raw_and_compressed(world: World) {
    let job = world.puppet("alloc 0 8M; alloc 1 2M");
    for round in 1..=4 {
        // Stretches of each kind, which shift from round to round and end anywhere in a chunk.
        for (stretch, offset) in (round..).zip((round * 1000..7 * MIB).step_by(5 * CHUNK as usize + 2)) {
            let (command, seed) = [("weights", stretch), ("fill", stretch), ("fill", 0)][stretch as usize % 3];
            job.obey(format!("{command} 0 {offset} {} {seed}", 4 * CHUNK));
        }
        let report = job.cycle();
        job.verify();
        assert!(percent(&report) < 100, "{report}");
    }
}

fn weights_go_to_disk_compressed(world: World) {
    let (job, to) = (world.puppet(WEIGHTS), format!("--to {}", world.path("disk").display()));
    assert_compressed(&job.suspend(&to));
    assert_compressed(&job.resume(""));
    job.obey("verify; weights 0 0 4M 2");
    job.suspend("");
    assert_compressed(&job.suspend(&to));
    assert_compressed(&job.resume(""));
    job.verify();
}

fn a_job_decompresses_from_its_dead_keepers_pool(world: World) {
    let job = world.puppet(WEIGHTS);
    let keeper = job.keeper();
    assert_eq!(job.suspend("")["keeper"], true);
    signal(keeper, libc::SIGKILL);
    let report = job.resume("");
    assert_eq!(report["keeper"], false);
    assert_compressed(&report);
    job.verify();
}

/// Suspends a job to disk, and gives a path to its unnamed file.
fn suspend_to_disk(world: &World, job: &Job) -> PathBuf {
    let folder = world.path("disk");
    job.suspend(&format!("--to {}", folder.display()));
    let mut descriptors = fs::read_dir(format!("/proc/{}/fd", job.pid)).unwrap().map(|entry| entry.unwrap().path());
    descriptors.find(|path| fs::read_link(path).is_ok_and(|to| to.parent() == Some(&folder))).unwrap()
}

fn a_damaged_chunk_on_disk_reaches_no_snapshot(world: World) {
    for data in [WEIGHTS, "alloc 0 4M"] {
        let (job, site) = (world.puppet(data), Site::new(world.clone()));
        let file = suspend_to_disk(&world, &job);
        // The job has the file under another number after a snapshot.
        let held = fs::File::open(file).unwrap();
        let file = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
        flip(&file, 20_000, 3);
        site.gpunap(&format!("snapshot {} --to STORE", job.pid)).refused(exit::DAMAGED, "the copy on disk differs");
        assert_eq!(job.state(), "suspended");
        flip(&file, 20_000, 3);
        assert_eq!(site.snapshot(&job, "")["snapshot"], 1);
        crash(job);
        site.restore("").0.verify();
        fs::remove_dir_all(&site.store).unwrap();
    }
}

fn a_damaged_chunk_on_disk_is_named_and_the_job_stays_suspended(world: World) {
    let job = world.puppet(WEIGHTS);
    let file = suspend_to_disk(&world, &job);
    flip(&file, 20_000, 3);
    job.gpunap("resume").refused(exit::DAMAGED, "64.0 KiB differ from what was saved, first in buffer");
    assert_eq!(job.status()["state"], "suspended");
    flip(&file, 20_000, 3);
    job.resume("");
    job.verify();
}

fn a_store_holds_compressed_chunks_and_names_a_damaged_one(world: World) {
    let site = Site::new(world);
    let job = site.world.start(&mut site.world.under_with("--snapshots", programs::puppet())).ready(WEIGHTS);
    let stored = |report: &Value| number(report, "written_bytes") - number(report, "cpu_bytes");
    let first = site.snapshot(&job, "");
    assert_compressed(&first);
    assert_eq!(stored(&first), number(&first, "link_bytes"));
    job.obey("weights 0 0 2M 2");
    assert!(stored(&site.snapshot(&job, "")) < 3 * MIB / 2);
    crash(job);
    let listed = &site.gpunap("inspect STORE --json").json()["snapshots"][1];
    assert_eq!(number(listed, "gpu_bytes"), 16 * MIB);
    site.gpunap("verify STORE").ok();
    let (job, id) = site.restore("");
    job.verify();
    assert_eq!(id, 2);
    crash(job);

    flip(&site.store.join("packs/2-0.pack"), 50_000, 0);
    let verdict = site.gpunap("verify STORE");
    assert!(verdict.stdout.contains("(chunk 1 of buffer"), "{}", verdict.stdout);
    let (job, id) = site.restore("");
    job.verify();
    assert_eq!(id, 1);
}
