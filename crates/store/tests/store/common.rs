//! A model of a job whose every byte follows from a few numbers.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpunap_store::{BATCH, BufferKey, CHUNK, Committed, PageBuffer, Pending, Result, Snapshot, Store, Tag, Writer};
use serde_json::json;
use tempfile::TempDir;

pub const A: BufferKey = BufferKey { process: 0, id: 1 };
pub const B: BufferKey = BufferKey { process: 3, id: u64::MAX };

/// For each buffer, a number for each chunk that stands for its contents. 0 is a chunk of zeros.
pub type Job = BTreeMap<BufferKey, Vec<u32>>;

pub fn job(contents: impl IntoIterator<Item = u32>) -> Job {
    Job::from([(A, contents.into_iter().collect())])
}

pub fn tag(content: u32) -> Tag {
    content.to_le_bytes().repeat(8).try_into().unwrap()
}

pub fn bytes(contents: &[u32]) -> PageBuffer {
    let mut out = PageBuffer::new(contents.len() * CHUNK);
    for (chunk, content) in out.chunks_mut(CHUNK).zip(contents) {
        chunk.copy_from_slice(&content.to_le_bytes().repeat(CHUNK / 4));
    }
    out
}

pub fn chunks(count: u64) -> u64 {
    count * CHUNK as u64
}

/// Adds the buffer and streams the chunks that are needed.
pub fn stream(pending: &mut Pending, key: BufferKey, contents: &[u32]) -> Result<()> {
    for batch in pending.add_buffer(key, contents.iter().copied().map(tag).collect())?.chunks(BATCH) {
        let data = bytes(&batch.iter().map(|&chunk| contents[chunk as usize]).collect::<Vec<_>>());
        pending.write_chunks(key, batch, &data)?;
    }
    Ok(())
}

pub fn finish(mut pending: Pending, job: &Job) -> Result<Committed> {
    job.iter().try_for_each(|(key, contents)| stream(&mut pending, *key, contents))?;
    let id = pending.id();
    fs::create_dir(pending.files_dir().join("nested")).unwrap();
    fs::write(pending.files_dir().join("nested/core.img"), format!("core {id}")).unwrap();
    pending.commit(json!({ "step": id }))
}

pub fn save(writer: &Writer, job: &Job) -> Committed {
    finish(writer.begin().unwrap(), job).unwrap()
}

/// Reads the whole snapshot as a restore does. Bytes that differ from the job's are a failure, never an error.
pub fn restore(snapshot: &Snapshot, job: &Job) -> Result<()> {
    assert_eq!(*snapshot.metadata(), json!({ "step": snapshot.id() }));
    assert!(snapshot.buffers().eq(job.iter().map(|(key, contents)| (*key, chunks(contents.len() as u64)))));
    let core = fs::read_to_string(snapshot.verified_files_dir()?.join("nested/core.img")).unwrap();
    assert_eq!(core, format!("core {}", snapshot.id()));
    for (key, contents) in job {
        let mut out = PageBuffer::new(contents.len() * CHUNK);
        out.fill(0xEE);
        let read = snapshot.read_chunks(*key, 0..contents.len() as u32, &mut out);
        read.inspect_err(|_| assert!(out.iter().all(|&byte| byte == 0), "data was left behind an error"))?;
        assert!(*out == *bytes(contents), "{key} of snapshot {} has wrong bytes", snapshot.id());
        assert!(snapshot.tags(*key)?.iter().copied().eq(contents.iter().copied().map(tag)));
    }
    Ok(())
}

pub fn assert_holds(store: &Store, id: u64, job: &Job) {
    restore(&store.snapshot(id).unwrap(), job).unwrap();
}

#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected) && !message.contains('\n'), "{message:?} should say {expected:?} in one line");
}

/// A private temporary folder, whatever the umask.
pub fn scratch() -> TempDir {
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir().unwrap()
}

pub fn new_store() -> (TempDir, Writer) {
    let folder = scratch();
    let writer = Store::open_for_writing(folder.path().join("store")).unwrap();
    (folder, writer)
}

/// The folder and everything in it.
pub fn tree(root: &Path) -> Vec<PathBuf> {
    let mut paths = vec![root.to_path_buf()];
    if root.is_dir() {
        paths.extend(fs::read_dir(root).unwrap().flat_map(|entry| tree(&entry.unwrap().path())));
    }
    paths.sort();
    paths
}

/// The chunks' worth of space that the packs take on disk.
pub fn allocated_chunks(store: &Store) -> u64 {
    let packs = fs::read_dir(store.path().join("packs")).unwrap();
    packs.map(|pack| pack.unwrap().metadata().unwrap().blocks() * 512 / chunks(1)).sum()
}

pub fn flip(path: &Path, offset: u64, bit: u8) {
    let file = fs::OpenOptions::new().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << bit], offset).unwrap();
}

pub fn truncate(path: &Path, size: u64) {
    fs::OpenOptions::new().write(true).open(path).unwrap().set_len(size).unwrap();
}

const CHILD_STORE: &str = "GPUNAP_IMAGE_TEST_STORE";

/// Runs the calling test again in a process of its own, in which [`child_store`] gives `store`.
pub fn child(store: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--nocapture"]).env(CHILD_STORE, store).stdout(Stdio::piped());
    command
}

pub fn child_store() -> Option<PathBuf> {
    std::env::var_os(CHILD_STORE).map(PathBuf::from)
}

/// A seeded generator (a 64-bit linear congruence).
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }
}
