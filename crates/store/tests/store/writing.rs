//! Round trips, incremental snapshots, and the writer's rules.

use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Extent, Fingerprint};
use gpunap_store::{BATCH, Base, Buffers, CHUNK, Error, PageBuffer, Pending, Sizes, Store};
use serde_json::json;

use crate::common::*;

/// Large enough for all sixteen packs, with zeros here and there.
fn large_job() -> Job {
    Job::from([(A, (0..900).map(|n| if n % 50 < 3 { 0 } else { n }).collect()), (B, vec![7, 0, 9])])
}

/// [`Contents`] up to 899, in page-aligned memory.
struct Mapped(PageBuffer);

impl ChunkSource for Mapped {
    fn read(&self, _: &[Extent], _: &mut [u8]) -> gpunap_chunk::Result<()> {
        Err(gpunap_chunk::Error::Failed("the source has failed".into()))
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        self.0.get(at.offset as usize..at.end() as usize)
    }
}

fn write_index(pending: &Pending, index: &ChunkIndex, source: &dyn ChunkSource) -> gpunap_store::Result<()> {
    pending.write_buffers(&[Buffers { process: A.process, index, source }])
}

#[test]
fn chunks_from_several_sources_come_back() {
    let ((_folder, writer), job) = (new_store(), large_job());
    let (memory, before) = (Mapped(bytes(&(0..900).collect::<Vec<_>>())), SystemTime::now());
    let pending = writer.begin().unwrap();
    let mapped = Buffers { process: A.process, index: &index(A.id, &job[&A]), source: &memory };
    pending
        .write_buffers(&[mapped, Buffers { process: B.process, index: &index(B.id, &job[&B]), source: &Contents }])
        .unwrap();
    let committed = finish(pending, &Job::new()).unwrap();
    assert_eq!((committed.id, committed.base), (1, None));
    assert_eq!(
        committed.sizes,
        Sizes { written: chunks(848), reused: 0, zero: chunks(55), files: 6, ..Sizes::default() }
    );
    assert_eq!(fs::read_dir(writer.path().join("packs")).unwrap().count(), 16);

    let store = Store::open(writer.path()).unwrap();
    assert_holds(&store, 1, &job);
    let snapshot = store.snapshot(1).unwrap();
    assert!((before..=SystemTime::now()).contains(&snapshot.time()));
    assert_eq!(store.list().unwrap()[0].summary.as_ref().unwrap().sizes, committed.sizes);
    assert_eq!(store.verify(None).unwrap(), []);
}

#[test]
fn threads_read_in_any_order_and_alignment() {
    let (_folder, writer) = new_store();
    save(&writer, &job(1..=400));
    let (snapshot, mut random) = (writer.snapshot(1).unwrap(), Random(1));
    let mut all: Vec<(u32, Extent)> = (1..).zip(snapshot.chunk_index(A.process).extents()).collect();
    (0..50).for_each(|_| all.swap(random.below(400), random.below(400)));
    thread::scope(|scope| {
        for (number, share) in all.chunks(111).enumerate() {
            let snapshot = &snapshot;
            scope.spawn(move || {
                let mut memory = PageBuffer::new(BATCH * CHUNK + 1);
                for batch in share.chunks(BATCH) {
                    let (contents, at): (Vec<_>, Vec<_>) = batch.iter().copied().unzip();
                    // Odd threads use memory that direct I/O cannot take.
                    let out = &mut memory[number % 2..][..batch.len() * CHUNK];
                    snapshot.read(&at, out).unwrap();
                    assert!(*out == *bytes(&contents));
                }
            });
        }
    });
}

#[test]
fn one_snapshot_can_be_the_source_of_another() {
    let ((_first, from), (_second, to), job) = (new_store(), new_store(), job([1, 0, 2]));
    save(&from, &job);
    let (snapshot, pending) = (from.snapshot(1).unwrap(), to.begin().unwrap());
    write_index(&pending, snapshot.chunk_index(A.process), &snapshot).unwrap();
    finish(pending, &Job::new()).unwrap();
    assert_holds(&to, 1, &job);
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
fn an_unknown_fingerprint_never_matches() {
    let (_folder, writer) = new_store();
    for content in [1, 2] {
        let (pending, chunk) =
            (writer.begin().unwrap(), ChunkRef { fingerprint: Fingerprint::UNKNOWN, at: Some(extent(content)) });
        write_index(&pending, &ChunkIndex { buffers: [(A.id, vec![chunk])].into() }, &Contents).unwrap();
        let id = pending.commit(json!(null)).unwrap().id;
        assert!(*read(&writer.snapshot(id).unwrap(), A, &[0]).unwrap() == *bytes(&[content]));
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
        let pending = writer.begin().unwrap();
        write(&pending, A, &[5, 6]).unwrap();
        pending
    };
    drop(started());
    assert_eq!(tree(writer.path()), before);

    let pending = started();
    assert_error(write_index(&pending, &index(2, &[1]), &Mapped(bytes(&[]))), "the source has failed");
    assert_error(pending.commit(json!(null)), "not every chunk was written");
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
    let pending = writer.begin().unwrap();
    assert_error(writer.begin(), "already under way");
    assert_error(writer.prune(1), "already under way");
    write(&pending, A, &[1, 0, 2]).unwrap();
    assert_error(write(&pending, A, &[]), "added twice");
    let lost = ChunkIndex { buffers: [(2, vec![ChunkRef { fingerprint: fingerprint(1), at: None }])].into() };
    assert_error(write_index(&pending, &lost, &Contents), "buffer 2 of process 0 is incomplete");
    finish(pending, &Job::new()).unwrap();
    assert_holds(&writer, 2, &job([1, 0, 2]));

    let snapshot = writer.snapshot(2).unwrap();
    assert_error(snapshot.read_extents(&[Extent::raw(9, 0)], &mut [0; CHUNK]), "cannot read these");
    assert_error(snapshot.read_extents(&[Extent::raw(0, 0); 2], &mut [0; CHUNK]), "2 chunks into 65536 bytes");
    assert_error(writer.remove(&[1, 2]), "at least one");
    assert_error(writer.prune(0), "at least one");
}

#[test]
fn there_is_one_writer_and_programs_that_it_starts_inherit_nothing() {
    let (_folder, writer) = new_store();
    let path = writer.path().to_owned();
    let pending = writer.begin().unwrap();
    write(&pending, A, &[1]).unwrap();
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

#[test]
fn there_is_one_supervisor_beside_the_writer() {
    let (_folder, writer) = new_store();
    let lock = Store::lock_for_supervisor(writer.path()).unwrap().unwrap();
    assert!(Store::lock_for_supervisor(writer.path()).unwrap().is_none());
    // NFS honours no lock on a folder.
    assert!(writer.path().join("supervisor.lock").is_file());
    drop(lock);
    assert!(Store::lock_for_supervisor(writer.path()).unwrap().is_some());
}
