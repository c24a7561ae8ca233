//! A model of a job whose every byte follows from a few numbers.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpunap_chunk::codec::{self, Format, samples};
use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Codec, Extent, Fingerprint};
use gpunap_store::{BufferKey, Buffers, CHUNK, Committed, PageBuffer, Pending, Result, Snapshot, Store, Writer};
use serde_json::json;
use tempfile::TempDir;

pub const A: BufferKey = BufferKey { process: 0, id: 1 };
pub const B: BufferKey = BufferKey { process: 3, id: u64::MAX };

/// For each buffer, a number for each chunk that stands for its contents. 0 is a chunk of zeros.
pub type Job = BTreeMap<BufferKey, Vec<u32>>;

/// Contents from here on are weights, which are stored compressed.
pub const WEIGHTS: u32 = 1 << 30;

pub fn job(contents: impl IntoIterator<Item = u32>) -> Job {
    Job::from([(A, contents.into_iter().collect())])
}

pub fn fingerprint(content: u32) -> Fingerprint {
    Fingerprint([u64::from(content) << 32 | u64::from(content); 4])
}

pub fn bytes(contents: &[u32]) -> PageBuffer {
    let mut out = PageBuffer::new(contents.len() * CHUNK);
    for (chunk, content) in out.chunks_mut(CHUNK).zip(contents) {
        match content.checked_sub(WEIGHTS) {
            Some(seed) => chunk.copy_from_slice(&*samples::weights(Format::ALL[seed as usize % 3], seed.into())),
            None => chunk.copy_from_slice(&content.to_le_bytes().repeat(CHUNK / 4)),
        }
    }
    out
}

/// A chunk's bytes as they are stored.
pub fn stored(content: u32) -> Vec<u8> {
    let bytes = bytes(&[content]);
    if content < WEIGHTS { bytes.to_vec() } else { codec::compress(bytes[..].try_into().unwrap()).unwrap() }
}

/// Where [`Contents`] has a chunk.
pub fn extent(content: u32) -> Extent {
    Extent::new(0, chunks(content.into()), if content < WEIGHTS { CHUNK } else { stored(content).len() } as u32)
}

pub fn chunks(count: u64) -> u64 {
    count * CHUNK as u64
}

/// Makes chunks up as they are read: an extent's offset tells its content.
pub struct Contents;

impl ChunkSource for Contents {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> gpunap_chunk::Result<()> {
        out.copy_from_slice(&at.iter().map(|at| stored((at.offset / chunks(1)) as u32)).collect::<Vec<_>>().concat());
        Ok(())
    }
}

/// One buffer in [`Contents`].
pub fn index(id: u64, contents: &[u32]) -> ChunkIndex {
    let chunk =
        |&content: &u32| ChunkRef { fingerprint: fingerprint(content), at: (content != 0).then(|| extent(content)) };
    ChunkIndex { buffers: [(id, contents.iter().map(chunk).collect())].into() }
}

pub fn write(pending: &Pending, key: BufferKey, contents: &[u32]) -> Result<()> {
    pending.write_buffers(&[Buffers { process: key.process, index: &index(key.id, contents), source: &Contents }])
}

/// Reads and decompresses chunks of a buffer that are not zeros.
pub fn read(snapshot: &Snapshot, key: BufferKey, chunks: &[u32]) -> Result<PageBuffer> {
    let all = &snapshot.chunk_index(key.process).buffers[&key.id];
    let at: Vec<_> = chunks.iter().map(|&chunk| all[chunk as usize].at.unwrap()).collect();
    let mut out = PageBuffer::new(at.iter().map(|at| at.len as usize).sum());
    out.fill(0xEE);
    let read = snapshot.read_extents(&at, &mut out);
    read.inspect_err(|_| assert!(out.iter().all(|&byte| byte == 0), "data was left behind an error"))?;
    let (mut rest, mut data) = (&out[..], PageBuffer::new(at.len() * CHUNK));
    for (at, chunk) in at.iter().zip(data.as_chunks_mut().0) {
        match (at.codec, rest.split_off(..at.len as usize).unwrap()) {
            (Codec::Raw, stored) => chunk.copy_from_slice(stored),
            (Codec::Compressed, stored) => codec::decompress(stored, chunk).unwrap(),
        }
    }
    Ok(data)
}

pub fn finish(pending: Pending, job: &Job) -> Result<Committed> {
    job.iter().try_for_each(|(key, contents)| write(&pending, *key, contents))?;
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
        let (stored, expected): (Vec<u32>, Vec<u32>) =
            (0..).zip(contents).filter(|(_, content)| **content != 0).unzip();
        assert!(
            *read(snapshot, *key, &stored)? == *bytes(&expected),
            "{key} of snapshot {} has wrong bytes",
            snapshot.id()
        );
        let found = snapshot.chunk_index(key.process).buffers[&key.id]
            .iter()
            .map(|chunk| (chunk.fingerprint, chunk.at.is_some()));
        assert!(found.eq(contents.iter().map(|&content| (fingerprint(content), content != 0))));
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

/// A nameless file in memory, from which nothing can be reflinked.
pub fn file_of(content: &[u8]) -> fs::File {
    let file = fs::File::from(rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(content, 0).unwrap();
    file
}

pub fn content_of(file: &fs::File) -> Vec<u8> {
    let mut content = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut content, 0).unwrap();
    content
}

/// A saved file's bytes, extracted over other ones.
pub fn extracted(snapshot: &Snapshot, name: &str) -> Result<Vec<u8>> {
    let file = file_of(&[0xEE; 3 * CHUNK]);
    let outcome = snapshot.extract_file(name, &file).map(|()| content_of(&file));
    outcome.inspect_err(|_| assert_eq!(file.metadata().unwrap().len(), 0, "data was left behind an error"))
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

const CHILD_STORE: &str = "GPUNAP_TEST_STORE";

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
