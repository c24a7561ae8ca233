//! The header that the store's marker, the job record and the manifests share.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Context;
use crate::{Damage, Error, FORMAT_VERSION, Result, fsutil, layout};

const MAGIC: &[u8; 8] = b"\x89GPUNAP\n";
const HEADER: usize = 40;
pub const MAX_JSON: usize = 64 << 20;

#[derive(Clone, Copy)]
pub enum Kind {
    Marker = 1,
    Manifest = 2,
    Job = 3,
}

impl Kind {
    fn max_length(self) -> u64 {
        match self {
            Self::Marker => 0,
            Self::Manifest => 1 << 30,
            Self::Job => MAX_JSON as u64,
        }
    }
}

/// What a valid header says of the payload.
pub struct Header {
    pub version: u32,
    length: u64,
    pub checksum: u64,
}

/// Reads and checks the header alone.
pub fn read_header(file: &File, path: &Path, kind: Kind) -> Result<Header> {
    let mut header = [0; HEADER];
    file.read_exact_at(&mut header, 0).reading(path)?;
    let field = |at: usize, size: usize| header[at..at + size].iter().rev().fold(0, |n, &b| n << 8 | u64::from(b));
    let damage = |at, problem: String| Err(Damage::new(path, problem).at(at).into());
    let version = field(8, 4) as u32;
    if !header.starts_with(MAGIC) {
        return damage(0, "the magic number is wrong".into());
    }
    // The checksum comes before the version, so that a flipped bit does not pass for a newer format.
    if xxh3_64(&header[..32]) != field(32, 8) {
        return damage(0, format!("the header, which gives format version {version}, does not match its checksum"));
    }
    if version > FORMAT_VERSION {
        return Err(Error::NewerVersion { path: path.into(), version });
    }
    if version == 0 {
        return damage(8, "there is no format version 0".into());
    }
    if field(12, 4) != kind as u64 {
        return damage(12, "the header is that of another kind of file".into());
    }
    let length = field(16, 8);
    if length > kind.max_length() {
        return damage(16, format!("the length {length} is above the limit of {}", kind.max_length()));
    }
    Ok(Header { version, length, checksum: field(24, 8) })
}

/// Reads and checks an open file, and gives its format version and its payload.
pub fn read_from(file: &File, path: &Path, kind: Kind) -> Result<(u32, Vec<u8>)> {
    let header = read_header(file, path, kind)?;
    let (size, expected) = (file.metadata().reading(path)?.len(), HEADER as u64 + header.length);
    fsutil::compare_size(path, size, expected)?;
    let mut payload = vec![0; header.length as usize];
    file.read_exact_at(&mut payload, HEADER as u64).reading(path)?;
    if xxh3_64(&payload) != header.checksum {
        return Err(Damage::new(path, "the contents do not match their checksum").at(HEADER as u64).into());
    }
    Ok((header.version, payload))
}

pub fn read(path: &Path, kind: Kind) -> Result<Vec<u8>> {
    Ok(read_from(&fsutil::open(path)?.0, path, kind)?.1)
}

/// Writes a new file and syncs it, though not its folder.
pub fn write(path: &Path, kind: Kind, payload: &[u8]) -> Result<()> {
    if payload.len() as u64 > kind.max_length() {
        let (path, limit) = (path.display(), kind.max_length());
        return Err(Error::Invalid(format!("{path} would be larger than the format's limit of {limit} bytes")));
    }
    let mut header = MAGIC.to_vec();
    header.extend(FORMAT_VERSION.to_le_bytes());
    header.extend((kind as u32).to_le_bytes());
    header.extend((payload.len() as u64).to_le_bytes());
    header.extend(xxh3_64(payload).to_le_bytes());
    header.extend(xxh3_64(&header).to_le_bytes());
    let mut file = fsutil::create(path)?;
    file.write_all(&header).and_then(|()| file.write_all(payload)).and_then(|()| file.sync_all()).doing("write", path)
}

/// Replaces the file `name` in `folder` atomically and durably.
pub fn replace(folder: &Path, name: &str, kind: Kind, payload: &[u8]) -> Result<()> {
    let path = folder.join(name);
    let new = path.with_extension(layout::NEW);
    fsutil::remove(&new)?;
    let replaced = write(&new, kind, payload).and_then(|()| fs::rename(&new, &path).doing("replace", &path));
    if replaced.is_err() {
        let _ = fsutil::remove(&new);
    }
    replaced.and_then(|()| fsutil::sync(folder))
}

/// Serialises the caller's JSON, refusing what could not be read back.
pub fn json_bytes(value: &Value, what: &str) -> Result<Vec<u8>> {
    let bytes = value.to_string().into_bytes();
    if bytes.len() > MAX_JSON {
        return Err(Error::Invalid(format!("{what} has {} bytes; the limit is {MAX_JSON}", bytes.len())));
    }
    match serde_json::from_slice::<Value>(&bytes) {
        Ok(_) => Ok(bytes),
        Err(cause) => Err(Error::Invalid(format!("{what} could not be read back: {cause}"))),
    }
}
