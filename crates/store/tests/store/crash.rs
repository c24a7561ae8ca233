//! Writers that are killed.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use gpunap_store::Store;
use serde_json::json;

use crate::common::*;

/// Each chunk changes with its own period.
fn job_at(id: u64) -> Job {
    job((1..=24).map(|period| (period << 20) | (id as u32 / period)))
}

#[test]
fn a_writer_killed_at_any_moment_loses_no_committed_snapshot() {
    if let Some(path) = child_store() {
        println!("\nstarting");
        let writer = Store::open_for_writing(path).unwrap();
        loop {
            let pending = writer.begin().unwrap();
            let id = pending.id();
            finish(pending, &job_at(id)).unwrap();
            // Fails, and so ends the loop, once the parent is gone.
            println!("committed {id}");
            writer.set_job_record(&json!(id)).unwrap();
            writer.prune(2).unwrap();
        }
    }
    let (folder, mut random) = (scratch(), Random(4));
    let (path, mut reported) = (folder.path().join("store"), 0);
    for round in 0..200 {
        let mut writer = child(&path).spawn().unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map(Result::unwrap);
        // Waiting for a commit now and then gives progress however slow the disk is.
        let cue = if round % 4 == 3 { "committed " } else { "starting" };
        let first = lines.find(|line| line.starts_with(cue)).unwrap();
        std::thread::sleep(Duration::from_micros(random.below(200 * round.min(50) + 1) as u64));
        writer.kill().unwrap();
        assert_eq!(writer.wait().unwrap().signal(), Some(libc::SIGKILL));
        let commits = [first].into_iter().chain(lines).filter_map(|line| line.strip_prefix("committed ")?.parse().ok());
        reported = commits.last().unwrap_or(reported);
        if reported == 0 {
            continue;
        }

        let store = Store::open(&path).unwrap();
        let ids = store.ids().unwrap();
        assert!(*ids.last().unwrap() >= reported, "snapshot {reported} is lost: {ids:?}");
        ids.iter().for_each(|&id| assert_holds(&store, id, &job_at(id)));
        assert_eq!(store.verify(None).unwrap(), []);
        store.check_private().unwrap();
        // In the other rounds the cleaning is left to the next child, which may be killed in the middle of it.
        if round % 2 == 1 {
            drop(Store::open_for_writing(&path).unwrap());
            let left = |path: &&PathBuf| path.extension().is_some_and(|e| e != "pack" && e != "img" && e != "lock");
            assert_eq!(tree(&path).iter().find(left), None);
            let mut live: Vec<u32> = ids.iter().flat_map(|&id| job_at(id).remove(&A).unwrap()).collect();
            live.sort_unstable();
            live.dedup();
            assert_eq!(allocated_chunks(&store), live.len() as u64);
        }
    }
    assert!(reported >= 50);
}

#[test]
fn a_store_whose_creation_was_interrupted_is_completed() {
    let folder = scratch();
    fs::write(folder.path().join("gpunap-store.lock"), "").unwrap();
    fs::write(folder.path().join("gpunap-store.new"), "half").unwrap();
    let writer = Store::open_for_writing(folder.path()).unwrap();
    save(&writer, &job([1]));
    assert_holds(&writer, 1, &job([1]));
}
