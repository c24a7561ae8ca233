//! What is moved, what is not, and where it is kept.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::Value;

use crate::support::{CHUNK, Job, MIB, World, eventually, exit, number, programs, signal};

cases! {
    zeros_and_unchanged_chunks_stay: sim_both, gpu_both;
    full_copies_everything_and_drop_cache_forgets: sim_both, gpu;
    check_notices_a_damaged_host_copy: sim, gpu;
    the_data_can_go_to_a_folder: sim_both, gpu;
    dead_ranges_come_back_as_zeros_once: sim_both, gpu;
    dead_ranges_can_be_withdrawn: sim;
    the_header_works_without_gpunap: sim;
    new_buffers_inherit_nothing: sim_both, gpu;
    a_schedulers_warning_leaves_the_keeper_its_copy: sim;
}

/// The bytes that were moved, unchanged and zeros.
fn split(report: &Value) -> [u64; 3] {
    ["moved_bytes", "unchanged_bytes", "zero_bytes"].map(|key| number(report, key))
}

fn zeros_and_unchanged_chunks_stay(world: World) {
    let job = world.puppet("alloc 0 16M; fill 0 4M 10M 0");
    assert_eq!(split(&job.suspend("")), [6 * MIB, 0, 10 * MIB]);
    assert_eq!(number(&job.resume(""), "moved_bytes"), 6 * MIB);
    job.verify();
    assert_eq!(split(&job.cycle()), [0, 6 * MIB, 10 * MIB]);
    // One chunk of data changes, one of zeros gets data, and one of data becomes zeros.
    job.obey(format!("verify; flip 0 77 1; flip 0 5M 128; fill 0 1M {CHUNK} 0"));
    assert_eq!(split(&job.cycle()), [2 * CHUNK, 6 * MIB - 2 * CHUNK, 10 * MIB]);
    job.verify();
}

fn full_copies_everything_and_drop_cache_forgets(world: World) {
    let job = world.puppet("alloc 0 8M; fill 0 0 2M 0");
    let held = || number(&job.status(), "host_bytes");
    job.cycle();
    assert!(held() >= 6 * MIB);
    assert_eq!(split(&job.suspend("--full")), [8 * MIB, 0, 0]);
    assert_eq!(number(&job.resume("--drop-cache"), "host_bytes"), 0);
    eventually("the host copy is gone", || held() == 0);
    job.verify();
    assert_eq!(split(&job.suspend("--check")), [6 * MIB, 0, 2 * MIB]);
    assert_eq!(number(&job.resume(""), "checked_bytes"), 8 * MIB);
    job.verify();
}

/// Flips a bit in the largest nameless file that a suspended process holds: its host copy.
fn flip_host_copy(job: &Job) {
    let open = std::fs::read_dir(format!("/proc/{}/fd", job.pid)).unwrap().flatten().map(|entry| entry.path());
    let nameless =
        open.filter_map(|path| Some((path.metadata().ok().filter(|it| it.is_file() && it.nlink() == 0)?, path)));
    let (_, path) = nameless.max_by_key(|(metadata, _)| metadata.len()).expect("a host copy");
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, 12345).unwrap();
    file.write_all_at(&[byte[0] ^ 4], 12345).and_then(|()| file.sync_all()).unwrap();
}

fn check_notices_a_damaged_host_copy(world: World) {
    let job = world.puppet("alloc 0 4M");
    job.suspend("");
    flip_host_copy(&job);
    job.gpunap("resume --check").refused(exit::DAMAGED, "");
    assert_eq!((job.state(), job.is_on_gpu()), ("suspended".into(), false));
    flip_host_copy(&job);
    assert_eq!(number(&job.resume("--check"), "checked_bytes"), 4 * MIB);
    job.verify();

    // Unchecked, the damage reaches the job: so the job's own comparison can fail too.
    job.suspend("");
    flip_host_copy(&job);
    job.resume("");
    assert!(job.ask("verify").contains("has 1 wrong"));
}

fn the_data_can_go_to_a_folder(world: World) {
    let (job, folder) = (world.puppet("alloc 0 8M; fill 0 0 2M 0"), world.path("new/folder"));
    let to = format!("--to {}", folder.display());
    assert_eq!(split(&job.suspend(&to)), [6 * MIB, 0, 2 * MIB]);
    assert!(!job.is_on_gpu());
    // The file has no name, so nothing that happens to the folder harms it.
    std::fs::remove_dir(&folder).unwrap();
    flip_host_copy(&job);
    job.gpunap("resume").refused(exit::DAMAGED, "");
    flip_host_copy(&job);
    job.resume("");
    job.obey("verify; flip 0 3M 1");
    job.cycle();
    job.verify();
}

fn dead_ranges_come_back_as_zeros_once(world: World) {
    let job = world.puppet("alloc 0 8M; alloc 1 4096");
    let (start, size) = (MIB - 3, 4 * MIB + 10);
    assert_eq!([job.obey(format!("dead 0 {start} {size}")), job.obey("dead 1 100 50")], ["0", "0"]);
    assert_eq!(split(&job.cycle()), [4 * MIB, 0, 4 * MIB]);
    job.obey(format!("assume 0 {start} {size} 0; assume 1 100 50 0; verify; fill 0 0 8M 5; fill 1 0 4096 6"));
    assert_eq!(split(&job.cycle()), [8 * MIB, 0, 0]);
    job.verify();
}

fn dead_ranges_can_be_withdrawn(world: World) {
    let job = world.puppet("alloc 0 4M; alloc 1 3M; vmm 2 2M; dead 0 0 4M; withdraw");
    assert_eq!(job.obey("dead 1 0 4M"), "1", "a range beyond the allocation is not device memory");
    job.obey("alloc 3 4M; dead 3 0 4M; free 3; alloc 3 4M; dead 2 0 2M; remap 2; fill 2 0 2M 9");
    job.cycle();
    job.verify();
}

fn the_header_works_without_gpunap(world: World) {
    let job = world.start(&mut world.plain(programs::puppet())).ready("alloc 0 2M");
    assert_eq!([job.obey("dead 0 0 2M"), job.obey("withdraw")], ["2", "2"]);
}

fn new_buffers_inherit_nothing(world: World) {
    let job = world.puppet("alloc 0 4M; fill 0 0 4M 7; alloc 1 4M; vmm 2 4M; alloc 3 2M");
    job.cycle();
    // The same contents in a new buffer, zeros where there was data, and other memory behind the same addresses.
    job.obey("free 0; alloc 0 4M; fill 0 0 4M 7; free 1; alloc 1 4M; fill 1 0 4M 0; remap 2; fill 2 0 1M 8");
    assert_eq!(number(&job.cycle(), "unchanged_bytes"), 2 * MIB);
    job.obey("verify; handle 2");
}

fn a_schedulers_warning_leaves_the_keeper_its_copy(world: World) {
    let job = world.puppet("alloc 0 2M");
    job.cycle();
    let keeper = job.keeper();
    for warning in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGXCPU] {
        signal(keeper, warning);
    }
    assert_eq!((split(&job.cycle()), job.keeper()), ([0, 2 * MIB, 0], keeper));
}
