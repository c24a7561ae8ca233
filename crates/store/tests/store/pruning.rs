//! Pruning frees space and breaks nothing.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use gpunap_store::{Error, Pruned, Store};

use crate::common::*;

#[test]
fn kept_snapshots_stay_whole_and_only_their_chunks_take_space() {
    let (_folder, writer) = new_store();
    let (mut random, mut contents, mut fresh) = (Random(2), (1..=70).collect::<Vec<u32>>(), 100..);
    let mut history = Vec::new();
    for id in 1..=25_u64 {
        for _ in 0..random.below(30) {
            contents[random.below(70)] = if random.below(5) == 0 { 0 } else { fresh.next().unwrap() };
        }
        save(&writer, &job(contents.clone()));
        history.push(contents.clone());
        writer.prune(3).unwrap();
        let kept: Vec<u64> = (id.saturating_sub(2).max(1)..=id).collect();
        assert_eq!(writer.ids().unwrap(), kept);
        let mut live = BTreeSet::<u32>::new();
        for id in kept {
            assert_holds(&writer, id, &job(history[id as usize - 1].clone()));
            live.extend(history[id as usize - 1].iter().filter(|&&content| content != 0));
        }
        assert_eq!(allocated_chunks(&writer), live.len() as u64);
    }
}

#[test]
fn the_packs_that_a_snapshot_uses_do_not_grow_with_its_history() {
    let (_folder, writer) = new_store();
    // Each snapshot adds one chunk that never changes again.
    (1..=210).for_each(|count| _ = save(&writer, &job(1..=count)));
    writer.prune(1).unwrap();
    assert!(fs::read_dir(writer.path().join("packs")).unwrap().count() <= 193);
    assert_holds(&writer, 210, &job(1..=210));
}

#[test]
fn an_open_snapshot_outlasts_pruning() {
    let (_folder, writer) = new_store();
    let jobs = [job([1, 2]), job([1, 3]), job([4, 5])];
    jobs.iter().for_each(|job| _ = save(&writer, job));
    let reader = Store::open(writer.path()).unwrap().snapshot(2).unwrap();
    assert_eq!(writer.prune(1).unwrap(), Pruned { removed: vec![1], in_use: vec![2] });
    restore(&reader, &jobs[1]).unwrap();
    drop(reader);
    assert_eq!(writer.prune(1).unwrap(), Pruned { removed: vec![2], in_use: vec![] });
    assert_eq!(allocated_chunks(&writer), 2);
    assert_error(writer.snapshot(2), "has no snapshot 2");
}

#[test]
fn readers_that_race_with_pruning_see_no_damage() {
    let (_folder, writer) = new_store();
    let job_at = |id: u64| job([1, id as u32 / 3 + 10, id as u32 + 1000]);
    save(&writer, &job_at(1));
    let (store, done) = (Store::open(writer.path()).unwrap(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert!(store.list().unwrap().iter().all(|info| info.damage.is_empty() && !info.suspect));
                store.check_private().unwrap();
                for id in store.ids().unwrap() {
                    match store.snapshot(id) {
                        Err(Error::NoSuchSnapshot { .. }) => {}
                        opened => restore(&opened.unwrap(), &job_at(id)).unwrap(),
                    }
                }
            }
        });
        let written =
            (2..100).try_for_each(|id| finish(writer.begin()?, &job_at(id)).and_then(|_| writer.prune(1)).map(drop));
        done.store(true, Ordering::Relaxed);
        written.unwrap();
    });
}

#[test]
fn damaged_snapshots_do_not_count_as_kept() {
    let (_folder, writer) = new_store();
    (1..=6).for_each(|content| _ = save(&writer, &job([content])));
    let path = |name| writer.path().join(name);
    flip(&path("snapshots/6/manifest"), 50, 0);
    truncate(&path("packs/5-0.pack"), 9);
    flip(&path("packs/4-0.pack"), 9, 0);
    flip(&path("snapshots/3/files/nested/core.img"), 0, 0);
    assert_eq!(writer.verify(None).unwrap().len(), 4);
    assert_eq!(writer.prune(1).unwrap().removed, [1]);
    assert_holds(&writer, 2, &job([2]));
    // The packs of a damaged manifest stay while it does, so it can still be repaired.
    flip(&path("snapshots/6/manifest"), 50, 0);
    assert_holds(&writer, 6, &job([6]));
    fs::remove_file(path("snapshots/6/manifest")).unwrap();

    save(&writer, &job([7]));
    assert_eq!(writer.prune(1).unwrap().removed, [2, 3, 4, 5, 6]);
    assert_eq!(tree(&path("packs")), [path("packs"), path("packs/7-0.pack")]);
}

#[test]
fn a_hard_linked_copy_of_a_pack_gets_no_holes() {
    let (folder, writer) = new_store();
    save(&writer, &job([1, 2]));
    fs::hard_link(writer.path().join("packs/1-0.pack"), folder.path().join("backup")).unwrap();
    save(&writer, &job([1, 3]));
    assert_eq!(writer.prune(1).unwrap().removed, [1]);
    assert!(fs::read(folder.path().join("backup")).unwrap() == *bytes(&[1, 2]));
}

#[test]
fn chosen_snapshots_are_spared_or_removed() {
    let (_folder, writer) = new_store();
    (1..=5).for_each(|content| _ = save(&writer, &job([9, content])));
    assert_eq!(writer.prune_except(2, &[2]).unwrap().removed, [1, 3]);
    assert_eq!(writer.remove(&[4, 77]).unwrap().removed, [4]);
    [2, 5].into_iter().for_each(|id| assert_holds(&writer, id.into(), &job([9, id])));
    assert_eq!(allocated_chunks(&writer), 3);
}
