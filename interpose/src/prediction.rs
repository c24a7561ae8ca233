//! From dirty tracking's marks and the ledger: what a checkpoint may skip, and what `status` and `explain` show.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use gpunap_engine::CHUNK;
use gpunap_protocol::dirty::{Checkpoint, Counts, Explanation, Mode, Source, Summary};
use gpunap_protocol::{Method, SaveSpec, Transfer};
use gpunap_shadow::Tier;

use crate::dirty::switches::{Sample, is_on, is_tracking, mode};
use crate::dirty::{Tracker, is_damaged, settled, tracker, trust};
use crate::memory::{Buffer, Memory};

/// How long a checkpoint, or the look at the status before it, waits for analyses that might spare it a scan.
const BRIEFLY: Duration = Duration::from_millis(10);
/// How long `explain` waits for them.
const AT_LEISURE: Duration = Duration::from_secs(2);
/// How long `explain` tracks a process whose tracking has stood down.
const SAMPLE: Duration = Duration::from_secs(1);
const RESTING: &str = "a write since the last checkpoint was not proved, so the next one scans; tracking then goes on";

fn patience(doubt: Option<&String>) -> Duration {
    if doubt.is_none() && tracker().tier == Tier::Proved { BRIEFLY } else { Duration::ZERO }
}

/// The marked chunks of every buffer whose marks tell all that is known, through all its mappings.
fn marked(tracker: &Tracker, memory: &Memory) -> BTreeMap<u64, Vec<Range<u32>>> {
    let is_followed = |buffer: &Buffer| {
        let is_shared = buffer.lent || buffer.exported || buffer.imported || buffer.blocker.is_some();
        tracker.tier != Tier::Unknown && buffer.remapped < tracker.interval && !is_shared
    };
    let mut all: BTreeMap<u64, Vec<Range<u32>>> =
        memory.own().filter(|(_, buffer)| is_followed(buffer)).map(|(id, _)| (id, Vec::new())).collect();
    for (&address, mapping) in &memory.mappings {
        let shift = (mapping.offset / CHUNK) as u32;
        match (all.get_mut(&mapping.buffer), tracker.chunks.runs(address)) {
            (Some(list), Some(runs)) if mapping.offset.is_multiple_of(CHUNK) => {
                list.extend(runs.into_iter().map(|run| run.start + shift..run.end + shift));
            }
            _ => _ = all.remove(&mapping.buffer),
        }
    }
    for list in all.values_mut() {
        list.sort_unstable_by_key(|run| run.start);
        list.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            run.end = if touches { run.end.max(next.end) } else { run.end };
            touches
        });
    }
    all
}

/// The buffers that were made ready for a network adapter, which writes without any call.
fn open_to_rdma(memory: &Memory) -> impl Iterator<Item = u64> {
    let asked = |id| memory.buffers.get(&id).is_some_and(|buffer| buffer.asked.rdma != 0);
    let open = memory.mappings.values().filter(move |mapping| match &mapping.allocation {
        Some(allocation) => allocation.sync_memops,
        None => asked(mapping.buffer),
    });
    open.map(|mapping| mapping.buffer)
}

/// Gives the specs of a save their predictions, and starts the next interval. The gate must be closed.
///
/// Specs that come as [`Method::ScanPredicted`] leave it to this function whether anything is skipped.
pub fn attach<'a>(memory: &Memory, specs: impl Iterator<Item = &'a mut SaveSpec>) {
    let doubt = trust::doubt(mode());
    let mut tracker = settled(patience(doubt.as_ref()));
    let mut marked = marked(&tracker, memory);
    let mut checkpoint = Checkpoint { tier: tracker.tier.to_string(), ..Checkpoint::default() };
    let is_tracking = is_tracking();
    let may_skip = is_tracking && tracker.tier == Tier::Proved && doubt.is_none() && !is_damaged();
    if may_skip {
        open_to_rdma(memory).for_each(|id| _ = marked.remove(&id));
    }
    for spec in specs {
        spec.method = match spec.method {
            Method::ScanPredicted if !may_skip => Method::Scan,
            Method::ScanPredicted if mode() == Mode::Shadow => Method::CopyPredicted,
            method => method,
        };
        checkpoint.method = spec.method;
        // Without a prediction a buffer is fingerprinted, and with a whole one it is scored as well.
        let is_scored = spec.method != Method::CopyPredicted;
        for buffer in spec.buffers.iter_mut().filter(|_| is_tracking) {
            let whole = std::iter::once(0..(buffer.size / CHUNK) as u32);
            buffer.prediction = marked.remove(&buffer.id).or_else(|| is_scored.then(|| whole.collect()));
        }
    }
    checkpoint.kernels = kernels(&tracker, |writer| writer.since_checkpoint);
    tracker.pending = is_tracking.then_some(checkpoint);
    tracker.reset();
}

/// Notes how the last save turned out.
pub fn score(transfer: &Transfer) {
    let mut tracker = tracker();
    let Some(pending) = tracker.pending.take() else { return };
    if transfer.missed_bytes > 0 && pending.tier == Tier::Proved.as_str() {
        trust::lose("a checkpoint has found changes that no proved write accounts for");
    }
    tracker.missed_bytes += transfer.missed_bytes;
    let Transfer { tracked_bytes, predicted_bytes, changed_bytes, missed_bytes, scanned_bytes, .. } = *transfer;
    tracker.last =
        Some(Checkpoint { tracked_bytes, predicted_bytes, changed_bytes, missed_bytes, scanned_bytes, ..pending });
}

/// Notes that the process has come back from a snapshot. A host copy of its may be of another of its lives.
pub fn restored() {
    tracker().tier = Tier::Unknown;
}

/// Folds the journal. That may take a moment, so it comes before the ledger is taken for [`predicted_bytes`].
pub fn catch_up() {
    drop(settled(patience(trust::doubt(Mode::Verified).as_ref())));
}

/// The size of the chunks that may have changed since the last save, as far as the journal is folded.
pub fn predicted_bytes(memory: &Memory) -> u64 {
    let marked = marked(&tracker(), memory);
    let bytes = |runs: &Vec<Range<u32>>| runs.iter().map(|run| run.len() as u64 * CHUNK).sum();
    memory.own().map(|(id, buffer)| marked.get(&id).map_or(buffer.size, bytes)).sum()
}

/// The figures of a status.
pub fn summary(predicted_bytes: Option<u64>) -> Summary {
    let tracker = tracker();
    let is_tracking = is_tracking();
    Summary {
        mode: match mode() {
            _ if !is_tracking => Mode::Scan,
            Mode::Auto => Mode::Verified,
            asked => asked,
        },
        auto: mode() == Mode::Auto,
        stood_down: (is_on() && !is_tracking).then(|| trust::doubt(Mode::Auto).unwrap_or_else(|| RESTING.into())),
        tier: is_tracking.then(|| tracker.tier.to_string()),
        predicted_bytes: predicted_bytes.filter(|_| is_tracking),
        missed_bytes: tracker.missed_bytes,
    }
}

fn kernels(tracker: &Tracker, counts: impl Fn(&gpunap_protocol::dirty::Writer) -> Counts) -> Counts {
    let writers = tracker.rows.iter().map(|row| &row.writer);
    writers.filter(|writer| writer.source == Source::Kernel).map(counts).fold(Counts::default(), Counts::plus)
}

/// Who has written how much. `summary` is asked once the analyses have had their time.
pub fn explain(summary: impl FnOnce() -> Summary) -> Explanation {
    let sample = (is_on() && !is_tracking()).then(Sample::begin);
    let sampled_seconds = sample.map(|_sample| {
        std::thread::sleep(SAMPLE);
        SAMPLE.as_secs_f64()
    });
    drop(settled(AT_LEISURE));
    let (dirty, always_scans) = (summary(), trust::doubt(mode()));
    let tracker = tracker();
    let mut writers: Vec<_> = tracker.rows.iter().map(|row| row.writer.clone()).collect();
    writers.sort_by_key(|writer| std::cmp::Reverse((writer.total.predicted_bytes, writer.total.launches)));
    Explanation {
        dirty,
        always_scans,
        sampled_seconds,
        kernels: kernels(&tracker, |writer| writer.total),
        last_checkpoint: tracker.last.clone(),
        writers,
    }
}
