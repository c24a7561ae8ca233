//! Host to GPU: fill new buffers, and prove that they are right.

use std::time::Instant;

use gpunap_driver::Stream;
use gpunap_kernels::{Fingerprint, Key};
use gpunap_protocol::{Bytes, Kind, Result, Transfer};

use crate::lane::Scanner;
use crate::moves::{Direction, Endpoint, Move, Progress, Route, Submit};
use crate::shelf::NO_SLOT;
use crate::window::{chunks, groups};
use crate::{CHUNK, Lane, Shelf, Window};

/// Fills the buffers that `window` shows from `shelf`. With `check`, every chunk's fingerprint must then be as saved.
pub fn load(lane: &Lane, shelf: &mut Shelf, window: &mut Window, check: bool, progress: Progress) -> Result<Transfer> {
    let started = Instant::now();
    let _current = lane.enter()?;
    let entries = window.items().iter().map(|item| shelf.entry(item)).collect::<Result<Vec<_>>>()?;
    let place = |item: u32, chunk: u32| {
        let slot = entries[item as usize].slots[chunk as usize];
        (slot != NO_SLOT).then(|| shelf.pool.place(slot))
    };
    let will_rescan = check || shelf.has_unscanned;
    window.stay_open = will_rescan;
    // SAFETY: the places are slots of the pool, which is borrowed, and pinned if the route is direct.
    let mut account = unsafe { fill(lane, &shelf.pool.route()?, window, place, progress) }?;
    if will_rescan {
        rescan(lane, shelf, window, check, &mut account)?;
    }
    account.host_bytes = shelf.pool.bytes();
    account.seconds = started.elapsed().as_secs_f64();
    Ok(account)
}

/// Fills the buffers that `window` shows from `endpoint`, with bounded memory. `place` takes an item's index and a
/// chunk's, and gives the chunk's place or `None` for zeros.
pub fn stream_in(
    lane: &Lane,
    window: &mut Window,
    endpoint: impl Endpoint,
    place: impl Fn(u32, u32) -> Option<u64>,
    progress: Progress,
) -> Result<Transfer> {
    let started = Instant::now();
    let _current = lane.enter()?;
    // SAFETY: the route is not direct.
    let account = unsafe { fill(lane, &Route::Ring(Box::new(endpoint)), window, place, progress) }?;
    Ok(Transfer { seconds: started.elapsed().as_secs_f64(), ..account })
}

/// # Safety
/// The places must be what [`Route::carry`] demands.
unsafe fn fill(
    lane: &Lane,
    route: &Route,
    window: &mut Window,
    place: impl Fn(u32, u32) -> Option<u64>,
    progress: Progress,
) -> Result<Transfer> {
    let mut account = Transfer { tracked_bytes: window.bytes(), ..Transfer::default() };
    let stream = Stream::new()?;
    let plan = |window: &mut Window, submit: Submit| {
        for group in groups(chunks(window.items())) {
            window.reach(group[group.len() - 1].0)?;
            let (mut moves, mut zeros) = (Vec::new(), Vec::new());
            for (item, chunk) in group {
                let device = window.address(item, chunk);
                match place(item, chunk) {
                    Some(place) => moves.push(Move { device, place }),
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
            account.moved_bytes += moves.len() as u64 * CHUNK;
            account.zero_bytes += zeros.len() as u64 * CHUNK;
        }
        Ok(())
    };
    // SAFETY: the caller vouches for the places.
    unsafe { route.carry(lane, Direction::ToDevice, window, progress, plan) }?;
    Ok(account)
}

/// Fingerprints the chunks that were saved without a scan, so that the next save can skip them; with `check`, all.
fn rescan(lane: &Lane, shelf: &mut Shelf, window: &Window, check: bool, account: &mut Transfer) -> Result<()> {
    let items = window.items();
    let entries = items.iter().map(|item| shelf.entry(item)).collect::<Result<Vec<_>>>()?;
    let saved = |(item, chunk): (u32, u32)| entries[item as usize].prints[chunk as usize];
    let wanted = groups(chunks(items).filter(|&at| check || saved(at) == Fingerprint::UNKNOWN));
    let key = shelf.key();
    let mut scanner = Scanner::new(lane, &key)?;
    let (mut learned, mut wrong) = (Vec::new(), Vec::new());
    for group in wanted {
        let prints = scanner.scan(group.iter().map(|&(item, chunk)| window.address(item, chunk)), account)?;
        for (at, found) in group.into_iter().zip(prints) {
            let mut expected = saved(at);
            if expected == Fingerprint::UNKNOWN {
                learned.push((at, found));
                expected =
                    if check { of_host_copy(shelf, &key, entries[at.0 as usize].slots[at.1 as usize])? } else { found };
            }
            if found != expected {
                wrong.push(at);
            }
        }
    }
    scanner.put_by();
    if let Some(&(item, chunk)) = wrong.first() {
        let (size, id, offset) = (Bytes(wrong.len() as u64 * CHUNK), items[item as usize].id, u64::from(chunk) * CHUNK);
        return Err(Kind::Damaged
            .because(format_args!("{size} differ from what was saved, first in buffer {id} at offset {offset}")));
    }
    for ((item, chunk), print) in learned {
        if let Some(entry) = shelf.entries.get_mut(&items[item as usize].id) {
            entry.prints[chunk as usize] = print;
        }
    }
    shelf.has_unscanned = false;
    account.checked_bytes = if check { window.bytes() } else { 0 };
    Ok(())
}

fn of_host_copy(shelf: &Shelf, key: &Key, slot: u32) -> Result<Fingerprint> {
    #[repr(align(4096))]
    struct Aligned([u8; CHUNK as usize]);
    let mut data = Aligned([0; _]);
    shelf.pool.endpoint()?.get(&[Move { device: 0, place: shelf.pool.place(slot) }], &mut data.0)?;
    Ok(key.fingerprint(&data.0))
}
