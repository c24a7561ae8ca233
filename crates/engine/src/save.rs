//! GPU to host: decide which chunks have changed, and move those.

use std::ops::Range;

use gpunap_chunk::{BufferSpec, ChunkIndex, ChunkRef, Fingerprint, Method, SaveSpec, Transfer};
use gpunap_kernels::Key;

use crate::moves::{Flow, Move, Progress, Submit};
use crate::scanner::Scanner;
use crate::window::{chunks, groups};
use crate::{CHUNK, GpuCopier, Result, Tier, Window, route};

/// Brings an index and its tier up to date. Predictions count only if they hold the save before this one, which is the
/// baseline. After a failure the index is good only for releasing its chunks.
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
        unchanged_bytes: tracked_bytes - report.moved_bytes - report.shared_bytes - report.zero_bytes,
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

/// One whose host copy has to change, and its new fingerprint.
type Stale<'a> = (&'a Candidate, Fingerprint);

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
        std::mem::take(index).buffers.values().for_each(|chunks| tier.release(chunks));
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
        // SAFETY: each extent that is written is new or has no other holder, and the host copy is borrowed exclusively.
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
        let stale = self.stale(group, fingerprints);
        let copied = self.without_known(stale);
        let address = |candidate: &Candidate| window.address(candidate.buffer, candidate.chunk);
        let lens = scanner.measure(copied.iter().map(|(it, _)| address(it)), self.tier.takes_compressed())?;
        self.place(&copied, &lens)?;
        self.report.moved_bytes += copied.len() as u64 * CHUNK;
        self.report.link_bytes += lens.iter().map(|&len| u64::from(len)).sum::<u64>();
        let lacking = || crate::Error::failed("internal error: the tier gave too few extents");
        copied
            .iter()
            .map(|(it, _)| Ok(Move { device: address(it), at: self.chunk(it).at.ok_or_else(lacking)? }))
            .collect()
    }

    /// The chunks whose host copy is not known to be right, each with its new fingerprint.
    fn stale<'g>(&mut self, group: &'g [Candidate], fingerprints: Vec<Fingerprint>) -> Vec<Stale<'g>> {
        let (mut fingerprints, mut stale) = (fingerprints.into_iter(), Vec::new());
        for candidate in group {
            let new = candidate.scan.then(|| fingerprints.next()).flatten().unwrap_or(Fingerprint::UNKNOWN);
            let old = *self.chunk(candidate);
            let known = new != Fingerprint::UNKNOWN && old.fingerprint != Fingerprint::UNKNOWN;
            let changed = known && new != old.fingerprint;
            self.report.predicted_bytes += CHUNK * u64::from(candidate.predicted == Some(true));
            self.report.changed_bytes += CHUNK * u64::from(changed);
            self.report.missed_bytes += CHUNK * u64::from(changed && candidate.predicted == Some(false));
            if self.copies_all() || changed || !known || new == Fingerprint::ZERO && old.at.is_some() {
                stale.push((candidate, new));
            }
        }
        stale
    }

    /// Settles the chunks that are zeros or that the tier has already, and returns the others.
    fn without_known<'g>(&mut self, stale: Vec<Stale<'g>>) -> Vec<Stale<'g>> {
        if self.copies_all() {
            return stale;
        }
        let (zeros, data): (Vec<Stale>, Vec<Stale>) = stale.into_iter().partition(|it| it.1 == Fingerprint::ZERO);
        let mut old: Vec<_> = zeros.iter().map(|(it, _)| std::mem::replace(self.chunk(it), ChunkRef::ZERO)).collect();
        let (found, mut copied) = (self.tier.find(&data.iter().map(|it| it.1).collect::<Vec<_>>()), Vec::new());
        for ((candidate, fingerprint), at) in data.into_iter().zip(found) {
            if at.is_some() {
                old.push(std::mem::replace(self.chunk(candidate), ChunkRef { fingerprint, at }));
                self.report.shared_bytes += CHUNK;
            } else {
                copied.push((candidate, fingerprint));
            }
        }
        self.tier.release(&old);
        copied
    }

    /// Gives each chunk an extent of its length. A run of neighbours keeps its old ones if all fit, and otherwise moves
    /// as one: a hole for each chunk would scatter the pool, and take longer to fill than the link takes for the data.
    fn place(&mut self, copied: &[Stale], lens: &[u32]) -> Result<()> {
        let old: Vec<ChunkRef> = copied.iter().map(|(candidate, _)| *self.chunk(candidate)).collect();
        let (mut fits, mut rest) = (Vec::with_capacity(old.len()), lens);
        for run in old.chunk_by(|one, next| one.at.zip(next.at).is_some_and(|(at, next)| at.precedes(&next))) {
            let lens = rest.split_off(..run.len()).unwrap_or_default();
            let all_fit = run.iter().map(|old| old.at.map(|at| at.len)).eq(lens.iter().copied().map(Some));
            fits.resize(fits.len() + run.len(), all_fit);
        }
        let fitting: Vec<ChunkRef> = (0..old.len()).filter(|&number| fits[number]).map(|number| old[number]).collect();
        let (mut owned, mut moving) = (self.tier.own(&fitting).into_iter(), Vec::new());
        for (number, &(candidate, fingerprint)) in copied.iter().enumerate() {
            let stays = fits[number] && owned.next() == Some(true);
            *self.chunk(candidate) = ChunkRef { fingerprint, at: old[number].at.filter(|_| stays) };
            moving.extend((!stays).then_some(number));
        }
        self.tier.release(&moving.iter().map(|&number| old[number]).collect::<Vec<_>>());
        let fresh = self.tier.reserve(&moving.iter().map(|&number| lens[number]).collect::<Vec<_>>())?;
        moving.into_iter().zip(fresh).for_each(|(number, at)| self.chunk(copied[number].0).at = Some(at));
        Ok(())
    }

    fn copies_all(&self) -> bool {
        matches!(self.spec.method, Method::CopyAll | Method::ScanAndCopyAll)
    }

    fn chunk(&mut self, candidate: &Candidate) -> &mut ChunkRef {
        &mut self.buffers[candidate.buffer as usize][candidate.chunk as usize]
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
