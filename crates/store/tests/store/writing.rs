//! Round trips, incremental snapshots, and the writer's rules.

use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use gpunap_store::{BATCH, Base, CHUNK, Error, PageBuffer, Sizes, Store, UNKNOWN_TAG, ZERO_TAG};
use serde_json::json;

use crate::common::*;

/// Large enough for all sixteen packs, with zeros here and there.
fn large_job() -> Job {
    Job::from([(A, (0..900).map(|n| if n % 50 < 3 { 0 } else { n }).collect()), (B, vec![7, 0, 9])])
}

#[test]
fn chunks_from_memory_come_back() {
    let ((_folder, writer), job) = (new_store(), large_job());
    let memory = [bytes(&job[&A]), bytes(&job[&B])];
    let before = SystemTime::now();
    let mut pending = writer.begin().unwrap();
    for (key, contents) in &job {
        pending.add_buffer(*key, contents.iter().copied().map(tag).collect()).unwrap();
    }
    // The two ways of writing can be mixed.
    pending.write_chunks(A, &[10], &bytes(&[10])).unwrap();
    pending.write_from_memory(|key, chunk| &memory[usize::from(key == B)][chunk as usize * CHUNK..][..CHUNK]).unwrap();
    let committed = finish(pending, &Job::new()).unwrap();
    assert_eq!((committed.id, committed.base), (1, None));
    assert_eq!(committed.sizes, Sizes { written: chunks(848), reused: 0, zero: chunks(55), files: 6 });
    assert_eq!(fs::read_dir(writer.path().join("packs")).unwrap().count(), 16);

    let store = Store::open(writer.path()).unwrap();
    assert_holds(&store, 1, &job);
    let snapshot = store.snapshot(1).unwrap();
    assert!((before..=SystemTime::now()).contains(&snapshot.time()));
    assert_eq!(store.list().unwrap()[0].summary.as_ref().unwrap().sizes, committed.sizes);
    assert_eq!(store.verify(None).unwrap(), []);
}

#[test]
fn threads_write_and_read_in_any_order_and_alignment() {
    let ((_folder, writer), contents) = (new_store(), large_job()[&A].clone());
    let of = |batch: &[u32]| bytes(&batch.iter().map(|&chunk| contents[chunk as usize]).collect::<Vec<_>>());
    let mut pending = writer.begin().unwrap();
    let mut needed = pending.add_buffer(A, contents.iter().copied().map(tag).collect()).unwrap();
    let mut random = Random(1);
    (0..100).for_each(|_| needed.swap(random.below(800), random.below(800)));
    // Odd threads use memory that direct I/O cannot take.
    let in_threads = |work: &(dyn Fn(&[u32], &mut [u8]) + Sync)| {
        thread::scope(|scope| {
            for (number, share) in needed.chunks(111).rev().enumerate() {
                scope.spawn(move || {
                    let mut memory = PageBuffer::new(BATCH * CHUNK + 1);
                    share.chunks(BATCH).for_each(|batch| work(batch, &mut memory[number % 2..][..batch.len() * CHUNK]));
                });
            }
        });
    };
    in_threads(&|batch, memory| {
        memory.copy_from_slice(&of(batch));
        pending.write_chunks(A, batch, memory).unwrap();
    });
    finish(pending, &Job::new()).unwrap();
    let snapshot = writer.snapshot(1).unwrap();
    in_threads(&|batch, memory| {
        snapshot.read_chunks(A, batch, memory).unwrap();
        assert!(*memory == *of(batch));
    });
}

#[test]
fn only_changed_chunks_are_written_again() {
    let (_folder, writer) = new_store();
    let jobs = [
        job([1, 2, 3, 0]),
        Job::from([(A, vec![1, 9, 0, 4, 5]), (B, vec![1])]),
        Job::from([(A, vec![1, 9]), (B, vec![])]),
        Job::new(),
    ];
    for (job, expected) in jobs.iter().zip([[3, 0, 1], [4, 1, 1], [0, 2, 0], [0, 0, 0]]) {
        let sizes = save(&writer, job).sizes;
        assert_eq!([sizes.written, sizes.reused, sizes.zero], expected.map(chunks));
    }
    assert_eq!(allocated_chunks(&writer), 7);
    (1..).zip(&jobs).for_each(|(id, job)| assert_holds(&writer, id, job));
    assert!(writer.newest_first().unwrap().map(|(id, _)| id).eq([4, 3, 2, 1]));
}

#[test]
fn an_unknown_tag_never_matches() {
    let (_folder, writer) = new_store();
    for content in [1, 2] {
        let mut pending = writer.begin().unwrap();
        assert_eq!(pending.add_buffer(A, vec![ZERO_TAG, UNKNOWN_TAG]).unwrap(), [1]);
        pending.write_chunks(A, &[1], &bytes(&[content])).unwrap();
        let id = pending.commit(json!(null)).unwrap().id;
        let mut out = vec![0; CHUNK];
        writer.snapshot(id).unwrap().read_chunks(A, [1], &mut out).unwrap();
        assert!(out == *bytes(&[content]));
    }
}

#[test]
fn the_base_can_be_named_or_left_out() {
    let (_folder, writer) = new_store();
    save(&writer, &job([1, 2]));
    save(&writer, &job([3, 4]));
    let pending = writer.begin_on(Base::Snapshot(1)).unwrap();
    assert_eq!(pending.base(), Some((1, &json!({ "step": 1 }))));
    assert_eq!(finish(pending, &job([1, 2])).unwrap().sizes.reused, chunks(2));
    assert_eq!(finish(writer.begin_on(Base::None).unwrap(), &job([1, 2])).unwrap().sizes.reused, 0);
    assert_error(writer.begin_on(Base::Snapshot(9)), "has no snapshot 9");
    assert_eq!(save(&writer, &job([1, 2])).base, Some(4));
}

#[test]
fn files_of_any_size_stay_where_they_were_written() {
    let (_folder, writer) = new_store();
    let large: Vec<u8> = (0..(17 << 20) + 5).map(|n: u32| (n % 251) as u8).collect();
    let pending = writer.begin().unwrap();
    fs::write(pending.files_dir().join("empty"), "").unwrap();
    fs::write(pending.files_dir().join("pages 1.img"), &large).unwrap();
    let inode = fs::metadata(pending.files_dir().join("pages 1.img")).unwrap().ino();
    pending.commit(json!(null)).unwrap();

    let snapshot = writer.snapshot(1).unwrap();
    assert!(snapshot.files().eq([("empty", 0), ("pages 1.img", large.len() as u64)]));
    let path = snapshot.verified_files_dir().unwrap().join("pages 1.img");
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
    assert!(fs::read(&path).unwrap() == large);
    flip(&path, (17 << 20) + 4, 0);
    assert_error(snapshot.verified_files_dir(), "pages 1.img at byte 17825792");
}

#[test]
fn a_snapshot_that_is_dropped_or_refused_leaves_nothing() {
    let (folder, writer) = new_store();
    save(&writer, &job([1]));
    let (before, outside) = (tree(writer.path()), folder.path().join("outside"));
    fs::write(&outside, "x").unwrap();
    let started = || {
        let mut pending = writer.begin().unwrap();
        stream(&mut pending, A, &[5, 6]).unwrap();
        pending
    };
    drop(started());
    assert_eq!(tree(writer.path()), before);

    let mut pending = started();
    pending.add_buffer(B, vec![tag(1)]).unwrap();
    assert_error(pending.commit(json!(null)), "chunk 0 of buffer 18446744073709551615 of process 3 was not written");
    let pending = started();
    symlink(&outside, pending.files_dir().join("link")).unwrap();
    assert_error(pending.commit(json!(null)), "neither a regular file nor a folder");
    let pending = started();
    fs::hard_link(&outside, pending.files_dir().join("link")).unwrap();
    assert_error(pending.commit(json!(null)), "another hard link");
    let pending = started();
    fs::write(pending.files_dir().join("two\nlines"), "").unwrap();
    assert_error(pending.commit(json!(null)), "control character");
    assert_error(started().commit((0..200).fold(json!(0), |inner, _| json!([inner]))), "could not be read back");
    assert_eq!(tree(writer.path()), before);
    assert_eq!(save(&writer, &job([1])).id, 2);
}

#[test]
fn misuse_is_named() {
    let (_folder, writer) = new_store();
    save(&writer, &job([1]));
    let mut pending = writer.begin().unwrap();
    assert_error(writer.begin(), "already under way");
    assert_error(writer.prune(1), "already under way");
    assert_eq!(pending.add_buffer(A, vec![tag(1), ZERO_TAG, tag(2)]).unwrap(), [2]);
    assert_error(pending.add_buffer(A, vec![]), "added twice");
    assert_error(pending.write_chunks(B, &[0], &bytes(&[1])), "has not been added");
    for chunk in [0, 1, 3] {
        assert_error(pending.write_chunks(A, &[chunk], &bytes(&[1])), "does not need chunk");
    }
    assert_error(pending.write_chunks(A, &[2], &[0; 5]), "from 5 bytes");
    assert_error(pending.write_from_memory(|_, _| &[0; 5]), "has 5 bytes");
    pending.write_chunks(A, &[2], &bytes(&[2])).unwrap();
    assert_error(pending.write_chunks(A, &[2], &bytes(&[3])), "given twice");
    finish(pending, &Job::new()).unwrap();
    assert_holds(&writer, 2, &job([1, 0, 2]));

    let snapshot = writer.snapshot(2).unwrap();
    assert_error(snapshot.read_chunks(B, 0..1, &mut [0; CHUNK]), "has no buffer");
    assert_error(snapshot.read_chunks(A, 0..u32::MAX, &mut [0; CHUNK]), "has no chunk 3");
    assert_error(snapshot.read_chunks(A, 0..2, &mut [0; CHUNK]), "2 chunks into 65536 bytes");
    assert_error(writer.prune(0), "at least one");
}

#[test]
fn there_is_one_writer_and_programs_that_it_starts_inherit_nothing() {
    let (_folder, writer) = new_store();
    let path = writer.path().to_owned();
    let mut pending = writer.begin().unwrap();
    stream(&mut pending, A, &[1]).unwrap();
    let open = String::from_utf8(Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap().stdout).unwrap();
    assert!(open.contains("/proc/") && !open.contains(path.to_str().unwrap()), "{open}");
    drop(writer);
    assert!(matches!(Store::open_for_writing(&path), Err(Error::Locked(_))));
    assert_eq!(Store::open(&path).unwrap().list().unwrap(), []);
    finish(pending, &Job::new()).unwrap();
    assert_holds(&Store::open_for_writing(&path).unwrap(), 1, &job([1]));
}

#[test]
fn what_is_not_a_store_is_refused_and_left_alone() {
    let folder = scratch();
    assert_error(Store::open(folder.path().join("missing")), "no such folder");
    assert_error(Store::open(folder.path()), "is not a gpunap store");
    fs::write(folder.path().join("thesis.tex"), "text").unwrap();
    assert_error(Store::open_for_writing(folder.path()), "holds other files");
    assert_error(Store::open_for_writing(folder.path().join("thesis.tex")), "not a folder");
    fs::write(folder.path().join("gpunap-store"), "notes").unwrap();
    assert_error(Store::open_for_writing(folder.path()), "not a store's marker");
    assert_eq!(tree(folder.path()).len(), 3);
}

#[test]
fn the_job_record_is_replaced() {
    let (_folder, writer) = new_store();
    assert_eq!(writer.job_record().unwrap(), None);
    for finished in [false, true] {
        let record = json!({ "command": ["python", "train.py"], "finished": finished });
        writer.set_job_record(&record).unwrap();
        assert_eq!(Store::open(writer.path()).unwrap().job_record().unwrap(), Some(record));
    }
}
