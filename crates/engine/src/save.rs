//! GPU to host: decide which chunks have changed, and move those.

use std::ops::Range;

use gpunap_chunk::{BufferSpec, ChunkIndex, ChunkRef, Fingerprint, Method, SaveSpec, Transfer};
use gpunap_kernels::Key;

use crate::moves::{Flow, Move, Progress, Submit};
use crate::scanner::Scanner;
use crate::window::{chunks, groups};
use crate::{CHUNK, GpuCopier, Result, Tier, Window, route};

/// Brings an index and its tier up to date. Predictions count only if they hold the save before this one, which is the
/// baseline. After a failure the index still has every extent that is taken, but not what they hold.
pub(crate) fn save(
    copier: &GpuCopier,
    (index, tier): (&mut ChunkIndex, &dyn Tier),
    spec: &SaveSpec,
    has_baseline: bool,
    window: &mut Window,
    progress: Progress,
) -> Result<Transfer> {
    let mut save = Save::new(index, tier, spec, has_baseline);
    let outcome = save.run(copier, window, progress);
    save.put_back();
    let (report, tracked_bytes) = (save.report, window.bytes());
    outcome.map(|()| Transfer {
        tracked_bytes,
        unchanged_bytes: tracked_bytes - report.moved_bytes - report.zero_bytes,
        ..report
    })
}

/// A chunk that has to be looked at.
struct Candidate {
    buffer: u32,
    chunk: u32,
    scan: bool,
    /// Whether it was predicted to have changed, if there is a prediction.
    predicted: Option<bool>,
}

struct Save<'a> {
    index: &'a mut ChunkIndex,
    tier: &'a dyn Tier,
    spec: &'a SaveSpec,
    /// The buffers' chunks, out of the index while they change.
    buffers: Vec<Vec<ChunkRef>>,
    /// For each buffer, a prediction that holds against its chunks.
    predictions: Vec<Option<&'a [Range<u32>]>>,
    report: Transfer,
}

impl<'a> Save<'a> {
    /// Takes the buffers out of the index, and discards those that are gone.
    fn new(index: &'a mut ChunkIndex, tier: &'a dyn Tier, spec: &'a SaveSpec, has_baseline: bool) -> Self {
        const NEW: ChunkRef = ChunkRef { fingerprint: Fingerprint::UNKNOWN, at: None };
        let take = |buffer: &'a BufferSpec| match index.get(buffer).is_some().then(|| index.buffers.remove(&buffer.id))
        {
            Some(Some(chunks)) => (chunks, buffer.prediction.as_deref().filter(|_| has_baseline)),
            _ => (vec![NEW; (buffer.size / CHUNK) as usize], None),
        };
        let (buffers, predictions) = spec.buffers.iter().map(take).unzip();
        std::mem::take(index).extents().for_each(|at| tier.release(at));
        Self { index, tier, spec, buffers, predictions, report: Transfer::default() }
    }

    fn run(&mut self, copier: &GpuCopier, window: &mut Window, progress: Progress) -> Result<()> {
        let (spec, tier, predictions) = (self.spec, self.tier, self.predictions.clone());
        let key = Key::new(&spec.seed);
        let mut scanner = Scanner::new(copier, &key, window.bytes())?;
        let candidates = chunks(&spec.buffers).filter_map(|(buffer, chunk)| {
            let predicted = predictions[buffer as usize].map(|ranges| contains(ranges, chunk));
            let scan = match (spec.method, predicted) {
                (Method::ScanPredicted | Method::CopyPredicted, Some(false)) => return None,
                (Method::CopyPredicted, Some(true)) | (Method::CopyAll, _) => false,
                _ => true,
            };
            Some(Candidate { buffer, chunk, scan, predicted })
        });
        let plan = |window: &mut Window, submit: Submit| {
            let mut passed_over = window.bytes();
            for group in groups(candidates) {
                window.reach_ahead(group[group.len() - 1].buffer)?;
                let addresses =
                    group.iter().filter(|chunk| chunk.scan).map(|chunk| window.address(chunk.buffer, chunk.chunk));
                let fingerprints = scanner.scan(addresses, &mut self.report)?;
                let moves = self.decide(&group, fingerprints, &mut scanner, window)?;
                submit(&moves)?;
                progress((group.len() - moves.len()) as u64 * CHUNK);
                passed_over -= group.len() as u64 * CHUNK;
            }
            progress(passed_over);
            // The last groups are still moving.
            self.put_back();
            Ok(tier.publish(self.index)?)
        };
        // SAFETY: each extent belongs to one chunk of the host copy, which is borrowed exclusively.
        unsafe { route::carry(copier, Flow::ToHost(tier), window, progress, plan) }?;
        scanner.put_by();
        Ok(())
    }

    /// Updates the chunks of a group, and returns the moves that make them true.
    fn decide(
        &mut self,
        group: &[Candidate],
        fingerprints: Vec<Fingerprint>,
        scanner: &mut Scanner,
        window: &Window,
    ) -> Result<Vec<Move>> {
        let everything = matches!(self.spec.method, Method::CopyAll | Method::ScanAndCopyAll);
        let mut fingerprints = fingerprints.into_iter();
        let mut copied = Vec::new();
        for candidate in group {
            let chunk = &mut self.buffers[candidate.buffer as usize][candidate.chunk as usize];
            let new = candidate.scan.then(|| fingerprints.next()).flatten().unwrap_or(Fingerprint::UNKNOWN);
            let old = std::mem::replace(&mut chunk.fingerprint, new);
            let known = new != Fingerprint::UNKNOWN && old != Fingerprint::UNKNOWN;
            let changed = known && new != old;
            self.report.predicted_bytes += CHUNK * u64::from(candidate.predicted == Some(true));
            self.report.changed_bytes += CHUNK * u64::from(changed);
            self.report.missed_bytes += CHUNK * u64::from(changed && candidate.predicted == Some(false));
            if new == Fingerprint::ZERO && !everything {
                chunk.at.take().into_iter().for_each(|at| self.tier.release(at));
            } else if everything || changed || !known {
                chunk.at.take().into_iter().for_each(|at| self.tier.release(at));
                copied.push(candidate);
            }
        }
        let address = |candidate: &Candidate| window.address(candidate.buffer, candidate.chunk);
        let lens = scanner.measure(copied.iter().map(|it| address(it)), self.tier.takes_compressed())?;
        let mut fresh = self.tier.reserve(&lens)?.into_iter();
        self.report.moved_bytes += copied.len() as u64 * CHUNK;
        self.report.link_bytes += lens.iter().map(|&len| u64::from(len)).sum::<u64>();
        let mut moves = Vec::with_capacity(copied.len());
        for candidate in copied {
            let at =
                fresh.next().ok_or_else(|| crate::Error::failed("internal error: the tier gave too few extents"))?;
            self.buffers[candidate.buffer as usize][candidate.chunk as usize].at = Some(at);
            moves.push(Move { device: address(candidate), at });
        }
        Ok(moves)
    }

    /// Puts the buffers back into the index.
    fn put_back(&mut self) {
        for (buffer, chunks) in self.spec.buffers.iter().zip(self.buffers.drain(..)) {
            self.report.zero_bytes += chunks.iter().filter(|chunk| chunk.at.is_none()).count() as u64 * CHUNK;
            self.index.buffers.insert(buffer.id, chunks);
        }
    }
}

fn contains(sorted: &[Range<u32>], chunk: u32) -> bool {
    sorted.get(sorted.partition_point(|range| range.end <= chunk)).is_some_and(|range| range.start <= chunk)
}
