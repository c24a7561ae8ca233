//! Builds files from `docs/format.md` alone, with valid checksums around any contents, and runs the reader over them.
//! The fuzz target uses this file too.

use std::fs;
use std::path::{Component, Path};

use gpunap_store::{CHUNK, Error, Store};
use xxhash_rust::xxh3::xxh3_64;

pub const MANIFEST: u32 = 2;
pub const JOB: u32 = 3;
pub const HEADER: usize = 40;

pub fn seal(version: u32, kind: u32, payload: &[u8]) -> Vec<u8> {
    let mut file = b"\x89GPUNAP\n".to_vec();
    file.extend(version.to_le_bytes());
    file.extend(kind.to_le_bytes());
    file.extend((payload.len() as u64).to_le_bytes());
    file.extend(xxh3_64(payload).to_le_bytes());
    file.extend(xxh3_64(&file).to_le_bytes());
    file.extend(payload);
    file
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target);
        } else {
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

/// Reads all that can be read of snapshot 2, and says whether its manifest was accepted. The only errors allowed are
/// damage and a newer version, no name leaves the store, and reading agrees with verifying.
pub fn exercise(store: &Store) -> bool {
    let expected = |error: Error| {
        assert!(matches!(error, Error::Damaged(_) | Error::NewerVersion { .. }), "{error}");
        assert!(!error.to_string().contains('\n'), "{error}");
    };
    let _ = store.job_record().map_err(expected);
    assert_eq!(store.list().unwrap().len(), 2);
    let Ok(snapshot) = store.snapshot(2).map_err(expected) else { return false };
    for (name, _) in snapshot.files() {
        assert!(Path::new(name).components().all(|part| matches!(part, Component::Normal(_))), "{name:?}");
    }
    let mut whole = snapshot.verified_files_dir().map_err(expected).is_ok();
    let mut out = vec![0; 4 * CHUNK];
    for (key, _) in snapshot.buffers() {
        let stored: Vec<_> =
            snapshot.chunk_index(key.process).buffers[&key.id].iter().filter_map(|chunk| chunk.at).collect();
        for batch in stored.chunks(4) {
            let len = batch.iter().map(|at| at.len as usize).sum();
            whole &= snapshot.read_extents(batch, &mut out[..len]).map_err(expected).is_ok();
        }
    }
    for (name, _) in snapshot.saved_files() {
        whole &= snapshot.check_file(name).map_err(expected).is_ok();
    }
    whole &= snapshot.quick_check().unwrap().is_empty();
    // Only verifying decompresses: a reader leaves that to the GPU.
    let damage = snapshot.verify(None).unwrap();
    assert_eq!(damage.iter().all(|damage| damage.problem.ends_with("cannot be decompressed")), whole);
    true
}
