//! Descriptors of exported memory that the application holds.
//!
//! One would keep the old memory on the GPU. So while the gate is closed, a stand-in has its number.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use gpunap_os::descriptors::Guarded;
use gpunap_protocol::Result;

use super::{Origin, fetch, origin_of, recognise, release_imports};
use crate::lock;
use crate::memory::{Buffer, Memory, marks, memory};

static HAS_STAND_INS: AtomicBool = AtomicBool::new(false);
/// What the stand-ins have replaced. Until the whole job has paused, an exporter may still free its buffer.
static ORIGINALS: Mutex<BTreeMap<Origin, Guarded<OwnedFd>>> = Mutex::new(BTreeMap::new());

/// Puts stand-ins in place of the application's descriptors, and returns the other processes that they are from.
pub fn set_aside() -> Result<BTreeSet<u32>> {
    let (own, mut exporters) = (std::process::id(), BTreeSet::new());
    let replace = |number, original: Guarded<OwnedFd>, origin: Origin| -> Result<()> {
        let stand_in = marks::stand_in(origin)?;
        // The application's threads run on, and may have closed the number or used it again.
        if marks::is_same(number, original.as_raw_fd()) {
            HAS_STAND_INS.store(true, Ordering::Relaxed);
            marks::replace(number, stand_in.as_fd())?;
            lock(&ORIGINALS).insert(origin, original);
        }
        Ok(())
    };
    let mut ledger = memory();
    let signed = marks::of_application().into_iter().filter_map(|number| Some((number, marks::exporter(number)?)));
    let (ours, others): (Vec<_>, Vec<_>) = signed.partition(|&(_, pid)| pid == own);
    let duplicate = |(number, pid)| {
        Some((number, marks::duplicate(number).filter(|copy| marks::exporter(copy.as_raw_fd()) == Some(pid))?))
    };
    for (number, original) in ours.into_iter().filter_map(duplicate) {
        recognise(&mut ledger, original.as_raw_fd(), None).map_or(Ok(()), |id| replace(number, original, (own, id)))?;
    }
    drop(ledger);
    for (number, original) in others.into_iter().filter_map(duplicate) {
        if let Some(origin) = origin_of(original.as_raw_fd(), false) {
            replace(number, original, origin)?;
            exporters.insert(origin.0);
        }
    }
    Ok(exporters)
}

/// Undoes [`set_aside`] for the buffers that stay, so that the application may pass them on meanwhile.
pub fn put_back_staying(memory: &Memory) {
    let origin = |buffer: &Buffer| buffer.exporter.unwrap_or((std::process::id(), buffer.id));
    let staying: BTreeSet<Origin> = memory.buffers.values().filter(|it| it.stays.is_some()).map(origin).collect();
    let originals = lock(&ORIGINALS);
    for number in marks::of_application() {
        let original = marks::stands_for(number).filter(|it| staying.contains(it)).and_then(|it| originals.get(&it));
        // A stand-in that stays is put back with the others.
        let _ = original.map(|original| marks::replace(number, original.as_fd()));
    }
}

/// Closes what the stand-ins have replaced, as the process begins to leave.
pub fn let_go() {
    lock(&ORIGINALS).clear();
}

/// Undoes [`set_aside`], with the memory that the buffers have now. A stand-in that stays can still be imported.
pub fn put_back() {
    if !HAS_STAND_INS.swap(false, Ordering::Relaxed) {
        return;
    }
    let originals = std::mem::take(&mut *lock(&ORIGINALS));
    for number in marks::of_application() {
        let Some(origin) = marks::stands_for(number) else { continue };
        let original = || originals.get(&origin).filter(|it| !marks::is_retired(it.as_raw_fd()))?.try_clone().ok();
        let Some(descriptor) = fetch(origin).ok().or_else(original) else {
            HAS_STAND_INS.store(true, Ordering::Relaxed);
            continue;
        };
        let mut memory = memory();
        if marks::stands_for(number) == Some(origin) {
            let _ = marks::replace(number, descriptor.as_fd());
        }
        memory.unused.extend((origin.0 != std::process::id()).then_some(origin));
    }
    release_imports();
}
