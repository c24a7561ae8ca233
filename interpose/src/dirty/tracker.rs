//! The marks and counts that the journal is folded into.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use gpunap_protocol::dirty::{Checkpoint, Counts, Source, Writer};
use gpunap_shadow::Tier;

use super::chunks::Chunks;
use super::event::{Event, Graph, Outcome, Page};
use super::kernel::{Kernel, Verdict};
use super::sieve::{self, Sieve, Sifted};
use super::switches;
use crate::lock;

/// The most kernels that are counted apart, and how much of a name is kept.
const ROWS: usize = 2048;
const NAME: usize = 400;

static TRACKER: Mutex<Tracker> = Mutex::new(Tracker {
    chunks: Chunks::new(),
    interval: 1,
    tier: Tier::Proved,
    rows: Vec::new(),
    index: BTreeMap::new(),
    guesses: 0,
    pending: None,
    last: None,
    missed_bytes: 0,
});

/// Locks the tracker.
pub fn tracker() -> MutexGuard<'static, Tracker> {
    lock(&TRACKER)
}

/// Whether a panic may have lost events on their way in.
pub fn is_damaged() -> bool {
    TRACKER.is_poisoned()
}

/// See the module.
pub struct Tracker {
    pub chunks: Chunks,
    /// The number of the time between two saves.
    pub interval: u64,
    /// The worst tier in this interval.
    pub tier: Tier,
    pub rows: Vec<Row>,
    index: BTreeMap<Source, BTreeMap<String, usize>>,
    guesses: u64,
    /// The save that has begun and not scored yet, and the last one that has.
    pub pending: Option<Checkpoint>,
    pub last: Option<Checkpoint>,
    pub missed_bytes: u64,
}

/// A kernel, or another kind of writer.
pub struct Row {
    pub writer: Writer,
    /// The tier that the writer's reason is for. `None` while that is only for the time being.
    explained: Option<Tier>,
}

impl Tracker {
    /// Marks and counts the events of a page, and empties it.
    pub fn fold(&mut self, page: &mut Page) {
        for event in page.events.drain(..) {
            let outcome = self.mark(&event, &page.bytes);
            self.count(outcome);
        }
        for Sifted { row, tier, pointers } in sieve::launches(&page.sifted) {
            let bytes = self.guess(pointers.iter().copied());
            self.count(Outcome { row, tier, bytes, is_final: true });
        }
        page.bytes.clear();
        page.sifted.clear();
        page.nodes = 0;
    }

    /// Stops noting writes until the next save, if that has to scan whatever else is written.
    pub fn rest_if_useless(&mut self) {
        if self.tier != Tier::Proved && switches::rest() {
            self.tier = Tier::Unknown;
        }
    }

    /// Starts the next interval. No call may be in progress.
    pub fn reset(&mut self) {
        switches::end_rest();
        self.chunks.clear();
        self.interval += 1;
        self.tier = Tier::Proved;
        self.rows.iter_mut().for_each(|row| row.writer.since_checkpoint = Counts::default());
    }

    fn mark(&mut self, event: &Event, bytes: &[u8]) -> Outcome {
        let (source, name, tier, bytes, reason) = match event {
            Event::Launch { kernel, grid, block, params } => {
                return self.launch(kernel, *grid, *block, &bytes[params.clone()]);
            }
            Event::Write(source, write) => {
                let name = if *source == Source::Copy { "copies" } else { "fills" };
                (*source, name, Tier::Proved, self.chunks.mark(write), "their arguments say what they write")
            }
            Event::Replay(graph) => {
                let (tier, bytes) = self.replay(graph);
                (Source::Graph, "graph replays", tier, bytes, "a replay has the tier of its worst node")
            }
            Event::Blind(name, tier) => (Source::Other, *name, *tier, 0, "gpunap cannot tell what they write"),
        };
        let row = self.row(source, name);
        self.explain(row, Some(tier), reason);
        Outcome { row, tier, bytes, is_final: true }
    }

    fn launch(&mut self, kernel: &Kernel, grid: [u32; 3], block: [u32; 3], params: &[u8]) -> Outcome {
        let row = *kernel.row.get_or_init(|| self.row(Source::Kernel, &kernel.name));
        let (verdict, mut bytes) = (kernel.verdict.get(), 0);
        let (tier, reason) = match verdict {
            Some(Verdict::Template(template)) => {
                match template.fill(grid, block, params, &mut |write| bytes += self.chunks.mark(&write)) {
                    Tier::Proved => (Tier::Proved, template.reason()),
                    tier => (tier, "with some arguments an index may wrap around, or has no bound"),
                }
            }
            Some(Verdict::Unproved(tier, reason)) => {
                kernel.sieve.get_or_init(|| Sieve::new(row, *tier, kernel.params()));
                (*tier, reason.as_str())
            }
            None => (Tier::Guessed, "it was launched before its analysis had finished"),
        };
        if tier == Tier::Guessed {
            bytes = self.guess(params.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)));
        }
        self.explain(row, verdict.map(|_| tier), reason);
        Outcome { row, tier, bytes, is_final: verdict.is_some() }
    }

    fn guess(&mut self, words: impl Iterator<Item = u64>) -> u64 {
        self.guesses += 1;
        self.chunks.guess(words, self.guesses)
    }

    /// Counts a graph's nodes, and marks them once in an interval.
    fn replay(&mut self, graph: &Graph) -> (Tier, u64) {
        let mut marked = lock(&graph.marked);
        let holds = |(interval, outcomes): &(u64, Vec<Outcome>)| {
            *interval == self.interval && outcomes.iter().all(|outcome| outcome.is_final)
        };
        let outcomes = match marked.take().filter(holds) {
            Some((_, outcomes)) => outcomes,
            None => graph.nodes.values().map(|(event, bytes)| self.mark(event, bytes)).collect(),
        };
        let (mut tier, mut bytes) = (Tier::Proved, 0);
        for &outcome in &outcomes {
            self.count(outcome);
            (tier, bytes) = (tier.max(outcome.tier), bytes + outcome.bytes);
        }
        *marked = Some((self.interval, outcomes));
        (tier, bytes)
    }

    fn count(&mut self, Outcome { row, tier, bytes, .. }: Outcome) {
        self.tier = self.tier.max(tier);
        let writer = &mut self.rows[row].writer;
        for counts in [&mut writer.total, &mut writer.since_checkpoint] {
            counts.launches += 1;
            *match tier {
                Tier::Proved => &mut counts.proved,
                Tier::Guessed => &mut counts.guessed,
                Tier::Unknown => &mut counts.unknown,
            } += 1;
            counts.predicted_bytes = counts.predicted_bytes.saturating_add(bytes);
        }
    }

    fn row(&mut self, source: Source, name: &str) -> usize {
        let (names, name) = (self.index.entry(source).or_default(), &name[..name.floor_char_boundary(NAME)]);
        let name = if names.len() < ROWS || names.contains_key(name) { name } else { "further kernels" };
        names.get(name).copied().unwrap_or_else(|| {
            names.insert(name.into(), self.rows.len());
            self.rows.push(Row { writer: Writer { source, name: name.into(), ..Writer::default() }, explained: None });
            self.rows.len() - 1
        })
    }

    /// Keeps the worst tier that a row has had once its analysis had finished, and the reason.
    fn explain(&mut self, row: usize, tier: Option<Tier>, reason: &str) {
        let Row { writer, explained } = &mut self.rows[row];
        if tier > *explained || writer.reason.is_empty() {
            (writer.tier, writer.reason) = (tier.unwrap_or(Tier::Guessed).to_string(), reason.into());
            *explained = tier;
        }
    }
}
