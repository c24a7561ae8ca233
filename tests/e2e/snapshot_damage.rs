//! Full disks, damaged files, and stores of other versions.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::snapshot_support::{Site, crash, flip, hear, processes, reseal};
use crate::support::{CHUNK, MIB, Random, World, exit, number, signal};

cases! {
    the_version_1_sample_stays_readable: sim;
    metadata_that_does_not_fit_is_damage: sim;
    a_full_disk_costs_one_snapshot_and_not_the_job: criu;
    a_supervisor_outlasts_a_full_disk: criu;
    damage_is_named_and_never_loaded: criu;
    the_next_snapshot_does_not_build_on_damage: criu;
    a_newer_format_is_left_alone: criu;
}

fn copy(world: &World, from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    world.run(world.bare("cp").arg("-r").args([from, to])).ok();
}

fn sample(world: World) -> Site {
    let site = Site::new(world);
    copy(&site.world, &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/store-v1"), &site.store);
    site
}

/// What `gpunap verify` says of a damaged store.
#[track_caller]
fn verdict(site: &Site) -> Value {
    let outcome = site.gpunap("verify STORE --json");
    let verdict: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome}"));
    outcome.refused(exit::DAMAGED, "is damaged");
    assert_eq!(verdict["ok"], false);
    verdict
}

fn the_version_1_sample_stays_readable(world: World) {
    let site = sample(world);
    assert_eq!(site.gpunap("verify STORE --json").json(), json!({ "ok": true, "whole": [1, 2], "damage": [] }));
    let row = |id, time, written, zero| {
        json!({
            "id": id, "time": time, "command": ["python", "train.py"], "processes": 1, "problems": [],
            "gpus": ["gpunap simulated GPU (GPU-6770756e-6170-2d73-696d-2d6770752d30)"], "driver": "/opt/gpunap/libcuda.so.1",
            "gpu_bytes": 2 * MIB, "written_bytes": written, "zero_bytes": zero, "cpu_bytes": 27,
        })
    };
    let rows = [row(1, 1798179531, 2 * CHUNK, 30 * CHUNK), row(2, 1798179531, CHUNK, 29 * CHUNK)];
    let whole = json!({ "path": site.store, "command": ["./train.py"], "finished": true, "snapshots": rows });
    assert_eq!(site.gpunap("inspect STORE --json").json(), whole);
    let text = site.gpunap("inspect STORE").ok();
    assert!(text.contains("./train.py (finished)") && text.contains("2026-12-25 06:18:51"), "{text}");
}

fn metadata_that_does_not_fit_is_damage(world: World) {
    let site = sample(world);
    site.edit_metadata(2, |metadata| metadata["tree"] = json!(7));
    assert_eq!(verdict(&site)["whole"], json!([1]));
    assert!(site.gpunap("inspect STORE").ok().contains("metadata cannot be read"));
    site.edit_metadata(1, |metadata| metadata["processes"][0]["orders"][0]["seed"][0] = json!(1));
    assert!(verdict(&site)["damage"].to_string().contains("does not match its fingerprint"));
}

/// A small file system in the case's folder, which holds the store.
struct Disk(Site);

impl Disk {
    fn new(world: World) -> Self {
        let folder = world.path("disk");
        fs::create_dir(&folder).unwrap();
        world.run(world.bare("mount").args(["-t", "tmpfs", "-o", "size=96m,mode=700", "tmpfs"]).arg(&folder)).ok();
        let mut site = Site::new(world);
        site.store = folder.join("store");
        Self(site)
    }

    fn leave_free(&self, bytes: u64) {
        let mut filler = fs::File::create(self.0.world.path("disk/filler")).unwrap();
        filler.write_all(&vec![0; 97 << 20]).unwrap_err();
        filler.set_len(filler.metadata().unwrap().len().saturating_sub(bytes)).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = self.0.world.bare("umount").arg("-l").arg(self.0.world.path("disk")).status();
    }
}

fn a_full_disk_costs_one_snapshot_and_not_the_job(world: World) {
    let disk = Disk::new(world);
    let (site, job) = (&disk.0, disk.0.world.puppet("alloc 0 4M; churn 1"));
    let size = number(&site.snapshot(&job, ""), "written_bytes");
    job.obey("fill 0 0 4M 5");
    // Full at the start, among CRIU's small files, and among the pages and chunks.
    for (free, options) in [(0, ""), (8192, ""), (40960, "--stop"), (MIB, ""), (size / 2, "--stop")] {
        disk.leave_free(free);
        let outcome = site.gpunap(&format!("snapshot {} --to STORE {options}", job.pid));
        outcome.refused(exit::FAILED, "space");
        job.make_progress();
        job.verify();
        assert_eq!(site.gpunap("verify STORE --json").json()["whole"], json!([1]));
    }
    disk.leave_free(0);
    site.restore("").0.verify();
    disk.leave_free(u64::MAX);
    site.snapshot(&job, "--stop");
    site.restore("--snapshot 2").0.verify();
}

fn a_supervisor_outlasts_a_full_disk(world: World) {
    let disk = Disk::new(world);
    let site = &disk.0;
    let job = site.start(site.trainer("--to STORE --on-signal USR1", ""));
    site.spin(&job);
    site.snapshot(&job, "");
    disk.leave_free(MIB);
    signal(job.pid, libc::SIGUSR1);
    assert!(hear(&job, "gpunap: no snapshot").contains("space"));
    site.spin(&job);
    disk.leave_free(u64::MAX);
    signal(job.pid, libc::SIGUSR1);
    assert_eq!((job.finish().code(), site.ids()), (Some(75), vec![1, 2]));
}

fn damage_is_named_and_never_loaded(world: World) {
    let job = world.puppet("alloc 0 2M; stack 2048");
    let (whole, site, mut random) = (world.path("whole"), Site::new(world), Random(5));
    site.snapshot(&job, "");
    job.obey("fill 0 0 1M 3; stack 4096");
    site.snapshot(&job, "");
    crash(job);
    copy(&site.world, &site.store, &whole);
    let files = fs::read_dir(whole.join("snapshots/2/files")).unwrap().flatten().map(|file| file.file_name());
    let pages = files.filter_map(|name| name.into_string().ok()).find(|name| name.starts_with("pages-")).unwrap();
    let pages = format!("snapshots/2/files/{pages}");
    for name in ["packs/2-0.pack", "snapshots/2/manifest", "snapshots/2/files/pstree.img", &pages] {
        for harm in ["flip", "truncate", "remove"] {
            copy(&site.world, &whole, &site.store);
            let file = site.store.join(name);
            let offset = random.below(file.metadata().unwrap().len());
            match harm {
                "flip" => flip(&file, offset, random.below(8)),
                "truncate" => fs::File::options().write(true).open(&file).unwrap().set_len(offset).unwrap(),
                _ => fs::remove_file(&file).unwrap(),
            }
            site.gpunap("restore STORE --snapshot 2").refused(exit::DAMAGED, name);
            let job = site.start(site.command("restore STORE"));
            assert!(hear(&job, "trying the one before").contains(name), "{harm} {name}");
            hear(&job, "restored snapshot 1 ");
            assert_eq!((job.obey("verify; stack"), processes(&job).len()), ("2048".into(), 1));
            assert!(job.finish().success());
            let verdict = verdict(&site);
            assert_eq!((&verdict["whole"], &verdict["damage"][0]["file"]), (&json!([1]), &json!(file)));
            assert_ne!(site.gpunap("inspect STORE --json").json()["snapshots"][1]["problems"], json!([]));
        }
    }
}

fn the_next_snapshot_does_not_build_on_damage(world: World) {
    let job = world.puppet("alloc 0 2M");
    let site = Site::new(world);
    (0..2).for_each(|_| _ = site.snapshot(&job, ""));
    flip(&site.store.join("packs/1-0.pack"), 3 * CHUNK + 9, 4);
    let outcome = site.gpunap("restore STORE");
    assert!(outcome.status.code() == Some(exit::DAMAGED) && outcome.stderr.contains("chunk 3 of"), "{outcome}");
    assert_eq!(verdict(&site)["whole"], json!([]));
    site.snapshot(&job, "--stop --keep 1");
    assert_eq!(site.gpunap("verify STORE --json").json()["whole"], json!([3]));
    site.restore("").0.verify();
}

fn a_newer_format_is_left_alone(world: World) {
    let job = world.puppet("alloc 0 2M");
    let site = Site::new(world);
    (0..2).for_each(|_| _ = site.snapshot(&job, ""));
    let snapshot = format!("snapshot {} --to STORE --keep 1", job.pid);
    let all_refuse = || {
        for words in ["restore STORE", "verify STORE", &snapshot, "run --to STORE --sim -- true"] {
            site.gpunap(words).refused(exit::UNSUPPORTED, "format version 3");
        }
    };
    reseal(&site.store.join("snapshots/2/manifest"), 3, |_| {});
    all_refuse();
    assert!(site.gpunap("inspect STORE").ok().contains("use a newer gpunap"));
    site.restore("--snapshot 1").0.verify();
    reseal(&site.store.join("snapshots/2/manifest"), 2, |_| {});
    reseal(&site.store.join("gpunap-store"), 3, |_| {});
    all_refuse();
    reseal(&site.store.join("gpunap-store"), 2, |_| {});
    assert_eq!(site.gpunap("verify STORE --json").json()["whole"], json!([1, 2]));
    job.verify();
}
