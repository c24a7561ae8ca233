//! Reading a file of any size as hashed chunks, in parallel and past its holes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use gpunap_chunk::Fingerprint;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::manifest::{FileChunk, MAX_CHUNKS};
use crate::{BATCH, CHUNK, Error, Result, parallel};

const ZEROS: &[u8] = &[0; CHUNK];

/// Hands `each` the chunks of the file's first `size` bytes that are not zeros, a batch at a time, and gives its
/// results in the order of the file. The last chunk is filled up with zeros, and so is a file that shrinks.
pub fn scan<T: Send>(
    file: &File,
    size: u64,
    failed: impl Fn(io::Error) -> Error + Sync,
    each: impl Fn(&[FileChunk], &[&[u8]]) -> Result<Vec<T>> + Sync,
) -> Result<Vec<T>> {
    let ranges = data_ranges(file, size).map_err(&failed)?;
    if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > MAX_CHUNKS as u64 {
        return Err(failed(io::Error::other("a snapshot holds at most 1 TiB of saved files")));
    }
    let cut = |Range { start, end }: Range<u64>| {
        (start..end).step_by(BATCH).map(move |first| first..end.min(first + BATCH as u64))
    };
    let batches: Vec<Range<u64>> = ranges.into_iter().flat_map(cut).collect();
    let results = parallel::map(&batches, |scratch: &mut Vec<u8>, batch| {
        let offset = batch.start * CHUNK as u64;
        scratch.resize((batch.end - batch.start) as usize * CHUNK, 0);
        let wanted = (size - offset).min(scratch.len() as u64) as usize;
        let got = read_up_to(file, &mut scratch[..wanted], offset).map_err(&failed)?;
        scratch[got..].fill(0);
        let hashed =
            batch.clone().zip(scratch.chunks(CHUNK)).filter(|(_, data)| *data != ZEROS).map(|(number, data)| {
                (FileChunk { number, hash: Fingerprint::from_bytes(blake3::hash(data).as_bytes()) }, data)
            });
        let (chunks, data): (Vec<_>, Vec<_>) = hashed.unzip();
        each(&chunks, &data)
    })?;
    Ok(results.into_iter().flatten().collect())
}

/// The chunks that [`scan`] finds.
pub fn hashes(file: &File, size: u64, failed: impl Fn(io::Error) -> Error + Sync) -> Result<Vec<FileChunk>> {
    scan(file, size, failed, |chunks, _| Ok(chunks.to_vec()))
}

/// The numbers of the chunks that are not wholly in holes.
pub fn data_ranges(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let end = size.div_ceil(CHUNK as u64);
    let is_sparse = end > 1 && file.metadata()?.blocks() * 512 < size;
    // Seeking moves the offset, which the caller's descriptor may share with the job.
    let own = is_sparse.then(|| File::open(format!("/proc/thread-self/fd/{}", file.as_raw_fd())).ok()).flatten();
    let (mut ranges, mut next) = (Vec::new(), 0);
    while next < end {
        let find = |from| own.as_ref().map_or(Err(Errno::INVAL), |own| seek(own, from));
        let found = find(SeekFrom::Data(next * CHUNK as u64)).and_then(|data| Ok((data, find(SeekFrom::Hole(data))?)));
        let range = match found {
            Ok((data, hole)) => data / CHUNK as u64..hole.max(data + 1).div_ceil(CHUNK as u64),
            Err(Errno::NXIO) => break,
            Err(_) => next..end,
        };
        next = range.end;
        ranges.push(range.start.min(end)..range.end.min(end));
    }
    Ok(ranges)
}

fn read_up_to(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut got = 0;
    while got < out.len() {
        match file.read_at(&mut out[got..], offset + got as u64) {
            Ok(0) => break,
            Ok(more) => got += more,
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(got)
}
