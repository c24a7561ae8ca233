//! Host to GPU: fill new buffers, and prove that they are right.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use gpunap_chunk::{Bytes, ChunkIndex, ChunkRef, ChunkSource, Error, Fingerprint, Transfer};
use gpunap_driver::Stream;
use gpunap_kernels::Key;

use crate::checked::on_the_host;
use crate::moves::{Flow, Move, Progress, Submit};
use crate::scanner::Scanner;
use crate::window::{chunks, groups};
use crate::{CHUNK, GpuCopier, Result, Window, route};

/// Fills the buffers that `window` shows with the chunks that `index` gives for them. The host memory that this takes
/// does not grow with their size.
pub fn load(
    copier: &GpuCopier,
    index: &ChunkIndex,
    source: &dyn ChunkSource,
    window: &mut Window,
    progress: Progress,
) -> Result<Transfer> {
    let started = Instant::now();
    let _current = copier.enter()?;
    let buffers = chunks_of(index, window)?;
    let mut report = Transfer { tracked_bytes: window.bytes(), ..Transfer::default() };
    let stream = Stream::new()?;
    let plan = |window: &mut Window, submit: Submit| {
        for group in groups(chunks(window.buffers())) {
            window.reach(group[group.len() - 1].0)?;
            let (mut moves, mut zeros) = (Vec::new(), Vec::new());
            for (buffer, chunk) in group {
                let device = window.address(buffer, chunk);
                match buffers[buffer as usize][chunk as usize].at {
                    Some(at) => moves.push(Move { device, at }),
                    None => zeros.push(device),
                }
            }
            // One memset from the first zero chunk to the last is quicker than one for each gap; the moves come after.
            if let (Some(first), Some(last)) = (zeros.first(), zeros.last()) {
                stream.zero(*first, last + CHUNK - first)?;
                stream.synchronize()?;
            }
            submit(&moves)?;
            progress(zeros.len() as u64 * CHUNK);
            report.moved_bytes += moves.len() as u64 * CHUNK;
            report.link_bytes += moves.iter().map(|it| u64::from(it.at.len)).sum::<u64>();
            report.zero_bytes += zeros.len() as u64 * CHUNK;
        }
        Ok(())
    };
    let damaged = Mutex::default();
    // SAFETY: nothing goes to the host.
    unsafe { route::carry(copier, Flow::ToDevice(source, &damaged), window, progress, plan) }?;
    let damaged = damaged.into_inner().unwrap_or_else(PoisonError::into_inner);
    if let Some(&first) = damaged.iter().min() {
        return Err(differ(window, damaged.len(), window.chunk_at(first)));
    }
    Ok(Transfer { seconds: started.elapsed().as_secs_f64(), ..report })
}

/// Names the first of so many damaged chunks.
fn differ(window: &Window, count: usize, (buffer, chunk): (u32, u32)) -> crate::Error {
    let (size, id, offset) =
        (Bytes(count as u64 * CHUNK), window.buffers()[buffer as usize].id, u64::from(chunk) * CHUNK);
    Error::Damaged(format!("{size} differ from what was saved, first in buffer {id} at offset {offset}")).into()
}

fn chunks_of<'a>(index: &'a ChunkIndex, window: &Window) -> Result<Vec<&'a [ChunkRef]>> {
    window.buffers().iter().map(|buffer| Ok(index.chunks(buffer)?)).collect()
}

/// Fingerprints the chunks that were saved without a scan, so that the next save can skip them; with `check`, all.
pub(crate) fn rescan(
    copier: &GpuCopier,
    (index, source): (&mut ChunkIndex, &dyn ChunkSource),
    key: &Key,
    window: &Window,
    check: bool,
    report: &mut Transfer,
) -> Result<()> {
    let (specs, buffers) = (window.buffers(), chunks_of(index, window)?);
    let saved = |(buffer, chunk): (u32, u32)| &buffers[buffer as usize][chunk as usize];
    let wanted = groups(chunks(specs).filter(|&at| check || saved(at).fingerprint == Fingerprint::UNKNOWN));
    let mut scanner = Scanner::new(copier, key, window.bytes())?;
    let (mut learned, mut wrong) = (Vec::new(), Vec::new());
    for group in wanted {
        let fingerprints = scanner.scan(group.iter().map(|&(buffer, chunk)| window.address(buffer, chunk)), report)?;
        for (at, found) in group.into_iter().zip(fingerprints) {
            let mut expected = saved(at).fingerprint;
            if expected == Fingerprint::UNKNOWN {
                learned.push((at, found));
                expected = if check { on_the_host(saved(at), source, key)? } else { found };
            }
            if found != expected {
                wrong.push(at);
            }
        }
    }
    scanner.put_by();
    if let Some(&first) = wrong.first() {
        return Err(differ(window, wrong.len(), first));
    }
    for run in learned.chunk_by(|((buffer, _), _), ((next, _), _)| buffer == next) {
        if let Some(chunks) = index.buffers.get_mut(&specs[run[0].0.0 as usize].id) {
            run.iter().for_each(|&((_, chunk), found)| chunks[chunk as usize].fingerprint = found);
        }
    }
    report.checked_bytes = if check { window.bytes() } else { 0 };
    Ok(())
}
