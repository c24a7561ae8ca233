//! Machines that share a bucket, and jobs whose every byte follows from a few numbers.

mod minio;
mod mocks;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Extent, Fingerprint};
use gpunap_store::{Buffers, CHUNK, Result, Store};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use crate::{Location, News, Purpose, Settings, Writer};

const URL: &str = "s3://jobs/team/job 1";
const MIB: u64 = 1 << 20;
/// A job has it in its memory.
const WORDS: &str = "the job's own secret";

/// A machine with its own local copy.
struct Machine {
    settings: Settings,
    news: Arc<Mutex<Vec<News>>>,
    _disk: TempDir,
}

impl Machine {
    fn new(url: &str, variables: Vec<(String, String)>, changes: &[(&str, &str)]) -> Self {
        let (disk, news) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<News>>>::default());
        let mut variables: BTreeMap<_, _> = variables.into_iter().collect();
        variables.insert("GPUNAP_S3_CACHE".into(), disk.path().join("cache").display().to_string());
        variables.extend(changes.iter().map(|&(name, value)| (name.into(), value.into())));
        let (location, heard) = (Location::parse(url.as_ref()).unwrap(), news.clone());
        let settings = Settings::new(&location, variables, Arc::new(move |it| heard.lock().push(it))).unwrap();
        Self { settings, news, _disk: disk }
    }

    fn writer(&self) -> Result<Writer> {
        Writer::open(&self.settings, true)
    }

    fn reader(&self) -> Result<Store> {
        Ok(crate::open(&self.settings, Purpose::Restore)?.0)
    }

    /// What follows these words in a note.
    fn told(&self, words: &str) -> String {
        let rest =
            |news: &News| if let News::Note(line) = news { Some(line.split_once(words)?.1.into()) } else { None };
        self.news.lock().iter().find_map(rest).unwrap()
    }

    /// The snapshots that the bucket has.
    fn ids(&self) -> Vec<u64> {
        crate::open(&self.settings, Purpose::Examine).unwrap().0.ids().unwrap()
    }

    /// Takes a snapshot and uploads it. Returns the whole MiB that were sent.
    fn save(&self, job: &[u32]) -> u64 {
        let writer = self.writer().unwrap();
        take(&writer, job);
        writer.upload().unwrap().bytes / MIB
    }

    /// Reads a snapshot as a restore does. Returns the whole MiB that were downloaded.
    fn restore(&self, id: u64, job: &[u32]) -> Result<u64> {
        let heard = self.news.lock().len();
        check(&self.reader()?, id, job)?;
        let bytes = |news: &News| if let News::Downloaded(_, moved) = news { moved.bytes } else { 0 };
        Ok(self.news.lock()[heard..].iter().map(bytes).sum::<u64>() / MIB)
    }
}

/// A job of so many MiB, of which those from `same` on are as `step` has left them.
fn job(size: u32, same: u32, step: u32) -> Vec<u32> {
    (0..size * 16).map(|chunk| 1 + chunk + if chunk < same * 16 { 0 } else { step << 16 }).collect()
}

fn bytes(content: u32) -> Vec<u8> {
    content.to_le_bytes().repeat(CHUNK / 4)
}

/// An extent's offset tells its content.
struct Contents;

impl ChunkSource for Contents {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> gpunap_chunk::Result<()> {
        at.iter()
            .zip(out.chunks_mut(CHUNK))
            .for_each(|(at, out)| out.copy_from_slice(&bytes((at.offset >> 16) as u32)));
        Ok(())
    }
}

fn local(writer: &Writer) -> gpunap_store::Writer {
    Store::open_for_writing(writer.store().path()).unwrap()
}

/// Adds a snapshot to the local copy.
fn take(writer: &Writer, job: &[u32]) {
    take_with(writer, job, &[]);
}

fn take_with(writer: &Writer, job: &[u32], library: &[u8]) {
    let pending = local(writer).begin().unwrap();
    let chunk = |&content: &u32| ChunkRef {
        fingerprint: Fingerprint([content.into(); 4]),
        at: Some(Extent::new(0, u64::from(content) << 16, CHUNK as u32)),
    };
    let index = ChunkIndex { buffers: [(1, job.iter().map(chunk).collect())].into() };
    pending.write_buffers(&[Buffers { process: 0, index: &index, source: &Contents }]).unwrap();
    fs::create_dir(pending.files_dir().join("nested")).unwrap();
    fs::write(pending.files_dir().join("nested/core.img"), format!("{WORDS} {}", pending.id())).unwrap();
    fs::write(pending.files_dir().join("library"), library).unwrap();
    pending.commit(json!({ "command": WORDS })).unwrap();
}

/// Bytes that differ from the job's are a failure, never an error.
fn check(store: &Store, id: u64, job: &[u32]) -> Result<()> {
    let snapshot = store.fetch(id)?;
    let core = fs::read_to_string(snapshot.verified_files_dir()?.join("nested/core.img")).unwrap();
    assert_eq!(core, format!("{WORDS} {id}"));
    let (chunks, mut data) = (&snapshot.chunk_index(0).buffers[&1], vec![0; CHUNK]);
    assert_eq!(chunks.len(), job.len());
    for (chunk, &content) in chunks.iter().zip(job) {
        snapshot.read_extents(&[chunk.at.unwrap()], &mut data)?;
        assert!(data == bytes(content), "snapshot {id} has another job's data");
    }
    Ok(())
}

#[track_caller]
fn refusal<T>(outcome: Result<T>, words: &str) -> String {
    let line = outcome.err().expect("it has worked").to_string();
    assert!(line.contains(words), "{line}");
    line
}
