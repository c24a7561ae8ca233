//! GPU to host: decide which chunks have changed, and move those.

use std::ops::Range;
use std::time::Instant;

use gpunap_kernels::Fingerprint;
use gpunap_protocol::keeper::Order;
use gpunap_protocol::{Item, Method, Result, Transfer};

use crate::lane::Scanner;
use crate::moves::{Direction, Move, Progress, Submit};
use crate::shelf::{Entry, NO_SLOT};
use crate::window::{chunks, groups};
use crate::{CHUNK, Lane, Shelf, Window};

/// Host memory that a save leaves free: for the driver's staging and the rest of the machine.
const HOST_RESERVE: u64 = 1 << 30;

/// Brings `shelf` up to date with the buffers of `order`, which `window` shows. After a failure the shelf is empty.
pub fn save(
    lane: &Lane,
    shelf: &mut Shelf,
    order: &Order,
    window: &mut Window,
    progress: Progress,
) -> Result<Transfer> {
    let started = Instant::now();
    let _current = lane.enter()?;
    let has_baseline = shelf.holds(&order.seed, order.generation.wrapping_sub(1));
    if shelf.seed != order.seed {
        shelf.clear();
        shelf.seed = order.seed;
    }
    shelf.generation = 0;
    shelf.has_unscanned |= matches!(order.method, Method::CopyAll | Method::CopyForecast);
    shelf.pool.allow(HOST_RESERVE.min(window.bytes()));
    let mut save = Save::new(shelf, order, has_baseline);
    let outcome = save.run(lane, window, progress);
    save.shelve();
    let mut account = save.account;
    outcome.inspect_err(|_| shelf.clear())?;
    shelf.generation = order.generation;
    account.tracked_bytes = window.bytes();
    account.unchanged_bytes = account.tracked_bytes - account.moved_bytes - account.zero_bytes;
    account.host_bytes = shelf.pool.bytes();
    account.seconds = started.elapsed().as_secs_f64();
    Ok(account)
}

/// A chunk that has to be looked at.
struct Candidate {
    item: u32,
    chunk: u32,
    scan: bool,
    /// Whether it was forecast to have changed, if there is a forecast.
    forecast: Option<bool>,
}

struct Save<'a> {
    shelf: &'a mut Shelf,
    order: &'a Order,
    /// The items' entries, off the shelf while they change.
    entries: Vec<Entry>,
    /// For each item, a forecast that holds against its entry.
    forecasts: Vec<Option<&'a [Range<u32>]>>,
    account: Transfer,
}

impl<'a> Save<'a> {
    /// Takes the items' entries off the shelf, and discards those of buffers that are gone.
    fn new(shelf: &'a mut Shelf, order: &'a Order, has_baseline: bool) -> Self {
        let take = |item: &'a Item| {
            let len = (item.size / CHUNK) as usize;
            match shelf.entry(item).is_ok().then(|| shelf.entries.remove(&item.id)).flatten() {
                Some(entry) => (entry, item.forecast.as_deref().filter(|_| has_baseline)),
                None => (Entry { prints: vec![Fingerprint::UNKNOWN; len], slots: vec![NO_SLOT; len] }, None),
            }
        };
        let (entries, forecasts) = order.items.iter().map(take).unzip();
        shelf.clear();
        Self { shelf, order, entries, forecasts, account: Transfer::default() }
    }

    fn run(&mut self, lane: &Lane, window: &mut Window, progress: Progress) -> Result<()> {
        let (order, forecasts, key) = (self.order, self.forecasts.clone(), self.shelf.key());
        let mut scanner = Scanner::new(lane, &key)?;
        let candidates = chunks(&order.items).filter_map(|(item, chunk)| {
            let forecast = forecasts[item as usize].map(|ranges| contains(ranges, chunk));
            let scan = match (order.method, forecast) {
                (Method::ScanForecast | Method::CopyForecast, Some(false)) => return None,
                (Method::CopyForecast, Some(true)) | (Method::CopyAll, _) => false,
                _ => true,
            };
            Some(Candidate { item, chunk, scan, forecast })
        });
        let route = self.shelf.pool.route()?;
        let plan = |window: &mut Window, submit: Submit| {
            let mut passed_over = window.bytes();
            for group in groups(candidates) {
                window.reach_ahead(group[group.len() - 1].item)?;
                let addresses =
                    group.iter().filter(|chunk| chunk.scan).map(|chunk| window.address(chunk.item, chunk.chunk));
                let prints = scanner.scan(addresses, &mut self.account)?;
                let moves = self.decide(&group, prints, window)?;
                submit(&moves)?;
                progress((group.len() - moves.len()) as u64 * CHUNK);
                passed_over -= group.len() as u64 * CHUNK;
            }
            progress(passed_over);
            // The last groups are still moving.
            self.shelve();
            self.shelf.publish()
        };
        // SAFETY: the places are slots of the pool, which is pinned if the route is direct. It is borrowed until
        // this returns and only grows meanwhile, and each slot is given to one chunk.
        unsafe { route.carry(lane, Direction::ToHost, window, progress, plan) }?;
        scanner.put_by();
        Ok(())
    }

    /// Updates the entries of a group, and returns the moves that make them true.
    fn decide(&mut self, group: &[Candidate], prints: Vec<Fingerprint>, window: &Window) -> Result<Vec<Move>> {
        let everything = matches!(self.order.method, Method::CopyAll | Method::ScanAndCopyAll);
        let mut prints = prints.into_iter();
        let (mut copied, mut lacking) = (Vec::new(), 0);
        for candidate in group {
            let (entry, chunk) = (&mut self.entries[candidate.item as usize], candidate.chunk as usize);
            let new = candidate.scan.then(|| prints.next()).flatten().unwrap_or(Fingerprint::UNKNOWN);
            let old = std::mem::replace(&mut entry.prints[chunk], new);
            let known = new != Fingerprint::UNKNOWN && old != Fingerprint::UNKNOWN;
            let changed = known && new != old;
            self.account.predicted_bytes += CHUNK * u64::from(candidate.forecast == Some(true));
            self.account.changed_bytes += CHUNK * u64::from(changed);
            self.account.missed_bytes += CHUNK * u64::from(changed && candidate.forecast == Some(false));
            if new == Fingerprint::ZERO && !everything {
                match std::mem::replace(&mut entry.slots[chunk], NO_SLOT) {
                    NO_SLOT => {}
                    slot => self.shelf.pool.give(slot),
                }
            } else if everything || changed || !known {
                lacking += usize::from(entry.slots[chunk] == NO_SLOT);
                copied.push(candidate);
            }
        }
        let mut fresh = self.shelf.pool.take(lacking, window.bytes())?.into_iter();
        self.account.moved_bytes += copied.len() as u64 * CHUNK;
        let to_move = |candidate: &Candidate| {
            let slot = &mut self.entries[candidate.item as usize].slots[candidate.chunk as usize];
            if *slot == NO_SLOT {
                *slot = fresh.next().unwrap_or(NO_SLOT);
            }
            Move { device: window.address(candidate.item, candidate.chunk), place: self.shelf.pool.place(*slot) }
        };
        Ok(copied.into_iter().map(to_move).collect())
    }

    /// Puts the entries back on the shelf.
    fn shelve(&mut self) {
        for (item, entry) in self.order.items.iter().zip(self.entries.drain(..)) {
            self.account.zero_bytes += entry.slots.iter().filter(|&&slot| slot == NO_SLOT).count() as u64 * CHUNK;
            self.shelf.entries.insert(item.id, entry);
        }
    }
}

fn contains(sorted: &[Range<u32>], chunk: u32) -> bool {
    sorted.get(sorted.partition_point(|range| range.end <= chunk)).is_some_and(|range| range.start <= chunk)
}
