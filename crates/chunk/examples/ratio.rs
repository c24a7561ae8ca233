//! `ratio FILE...`: what the codec makes of each file's bytes, as if they lay on a GPU. Every chunk is checked.
//!
//! The header of a `.safetensors` file is left out. Chunks of zeros are counted apart, since they are never stored.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};

use gpunap_chunk::{Bytes, CHUNK, codec};

fn main() -> Result<(), Box<dyn Error>> {
    for path in std::env::args().skip(1) {
        let mut file = File::open(&path).map_err(|error| format!("cannot open {path}: {error}"))?;
        if path.ends_with(".safetensors") {
            let mut length = [0; 8];
            file.read_exact(&mut length)?;
            file.seek(SeekFrom::Current(i64::from_le_bytes(length)))?;
        }
        let (mut chunk, mut back) = (Box::new([0; CHUNK]), Box::new([0; CHUNK]));
        let (mut kinds, mut raw, mut stored) = (BTreeMap::<String, u64>::new(), 0, 0);
        loop {
            match file.read_exact(&mut *chunk) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                outcome => outcome?,
            }
            let (kind, len) = match codec::compress(&chunk) {
                _ if *chunk == [0; CHUNK] => ("zeros".into(), None),
                None => ("raw".into(), Some(CHUNK)),
                Some(bytes) => {
                    codec::decompress(&bytes, &mut back)?;
                    assert!(back == chunk, "a chunk of {path} has not come back");
                    (format!("{:?}", codec::format(&bytes)?).to_lowercase(), Some(bytes.len()))
                }
            };
            *kinds.entry(kind).or_default() += 1;
            (raw, stored) = len.map_or((raw, stored), |len| (raw + CHUNK as u64, stored + len as u64));
        }
        let percent = 100.0 * stored as f64 / raw.max(1) as f64;
        println!("{path}: {} to {}, {percent:.1}%; chunks: {kinds:?}", Bytes(raw), Bytes(stored));
    }
    Ok(())
}
