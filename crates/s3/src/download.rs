//! Getting a snapshot's data from the bucket.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use gpunap_os::threads::try_in_parallel;
use gpunap_store::{Damage, Error, Part, Result, Snapshot, Store};
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::copy::LocalCopy;
use crate::errors::{at, damage, failed};
use crate::head::Head;
use crate::index::{self, Index, Object};
use crate::ranges::Ranges;
use crate::sweep::Pins;
use crate::{Moved, News, Settings};

/// Opens a snapshot of the copy with all its data. If that is there and not known to be damaged, no request is made.
pub fn fetch(settings: &Settings, copy: &LocalCopy, id: u64) -> Result<Snapshot> {
    // Replicas that start together wait here for the first one's download.
    let (_alone, store) = (copy.lock("fetch")?, copy.store()?);
    let snapshot = store.snapshot(id)?;
    if copy.state()?.hollow.contains(&id) {
        copy.change(|state| _ = state.hollow.remove(&id))?;
    }
    let is_doubtful = snapshot.is_suspect()? || !snapshot.quick_check()?.is_empty();
    let lacking = || {
        let state = copy.state()?;
        Ok::<_, Error>(Ranges::used(&state.parts(&snapshot)?).common(&state.missing))
    };
    if !is_doubtful && lacking()?.is_empty() {
        return Ok(snapshot);
    }
    let started = Instant::now();
    match Bucket::connect(settings)
        .map(Bucket::cancellable)
        .and_then(|bucket| download(&bucket, copy, &store, &snapshot, is_doubtful))
    {
        Ok(0) => {}
        Ok(bytes) => {
            (settings.listener)(News::Downloaded(id, Moved { bytes, seconds: started.elapsed().as_secs_f64() }))
        }
        // The damage may be the bucket's alone. Reading tells.
        Err(error) if lacking().is_ok_and(|left| left.is_empty()) && !copy.is_scratch => {
            let is_sent = store.stamp(id)?.is_some_and(|it| copy.state().is_ok_and(|state| state.sent.contains(&it)));
            // If the damage is here, the bucket may well have the snapshot whole.
            if is_sent && !matches!(error, Error::Damaged(_)) && !snapshot.verify(None)?.is_empty() {
                return Err(error);
            }
            settings.note(error.to_string())
        }
        Err(error) => return Err(error),
    }
    Ok(snapshot)
}

/// Downloads what is missing, or with `anew` all. Returns the number of bytes.
fn download(bucket: &Bucket, copy: &LocalCopy, store: &Store, snapshot: &Snapshot, anew: bool) -> Result<u64> {
    let (id, stamp, state) = (snapshot.id(), store.stamp(snapshot.id())?, copy.state()?);
    let head = Head::read(bucket)?.head;
    let own = head.snapshots.iter().find(|entry| Some(entry.stamp) == stamp);
    // One that the bucket lacks has its older data from those that it has.
    let sources: Vec<_> = own.map_or_else(|| head.snapshots.iter().collect(), |own| vec![own]);
    let pins = Pins::new(bucket, sources.iter().map(|entry| entry.index.as_str()))?;
    let explain = |error| match error {
        Error::Damaged(_) if Head::read(bucket).is_ok_and(|it| !sources.iter().all(|old| it.head.has(old.stamp))) => {
            pruned(bucket, id)
        }
        Error::Damaged(damage) => Damage { snapshot: Some(id), ..*damage }.into(),
        other => other,
    };
    let (parts, objects) = match own {
        Some(own) => Index::read(bucket, &own.index).map(|it| (it.parts, it.objects)).map_err(explain)?,
        None => {
            let indexes = Index::read_all(bucket, sources.iter().map(|entry| entry.index.as_str()))?;
            (state.parts(snapshot)?, indexes.into_values().flat_map(|index| index.objects).collect())
        }
    };
    let (used, offered) = (Ranges::used(parts.get(1..).unwrap_or_default()), index::spans(&objects));
    if !used.common(&state.missing).minus(&offered).is_empty() {
        return Err(pruned(bucket, id));
    }
    let wanted = used.common(if anew { &offered } else { &state.missing });
    copy.make_room(wanted.bytes());
    let parts: HashMap<&str, &Part> = parts.iter().map(|part| (part.name.as_str(), part)).collect();
    let outcomes = each(bucket, index::holding(&objects, &wanted), &wanted, |name, offset, bytes| {
        pins.renew();
        store.open_part(parts[name])?.write_all_at(bytes, offset).map_err(at("write", &store.path().join(name)))
    });
    let got =
        index::spans(outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).map(|(object, _)| *object)).common(&wanted);
    copy.change(|state| {
        (state.fetched, state.missing) = (state.fetched.plus(&got.common(&state.missing)), state.missing.minus(&got));
    })?;
    let mut errors: Vec<_> = outcomes.into_iter().filter_map(|(_, outcome)| outcome.err()).collect();
    errors.sort_by_key(|error| matches!(error, Error::Damaged(_)));
    let more = errors.len().saturating_sub(1);
    match errors.into_iter().next().map(explain) {
        Some(Error::Damaged(it)) if more > 0 => {
            Err(damage(it.file, Some(id), format!("{}; {more} more are damaged", it.problem)).into())
        }
        Some(error) if got != wanted => Err(error),
        _ if anew && own.is_some() => parts.keys().try_for_each(|part| store.unmark(part)).map(|()| got.bytes()),
        _ => Ok(got.bytes()),
    }
}

fn pruned(bucket: &Bucket, id: u64) -> Error {
    failed(format_args!("snapshot {id} has been pruned from {} meanwhile; try again", bucket.settings.url))
}

/// Reads objects in parallel, and gives `write` the file, offset and bytes of all that is `wanted` of them. Returns the
/// outcome for each object that was tried. Any error but damage ends the trying.
pub fn each<'a>(
    bucket: &Bucket,
    objects: Vec<&'a Object>,
    wanted: &Ranges,
    write: impl Fn(&str, u64, &[u8]) -> Result<()> + Sync,
) -> Vec<(&'a Object, Result<()>)> {
    let (outcomes, first) = (Mutex::new(Vec::new()), objects.first().copied());
    let unpack = |object: &Object, mut content: &[u8]| {
        for (file, span) in &object.spans {
            let bytes =
                content.split_off(..(span.end - span.start) as usize).ok_or_else(|| failed("an index is wrong"))?;
            for range in wanted.within(file, span.clone()) {
                write(
                    file,
                    range.start,
                    &bytes[(range.start - span.start) as usize..(range.end - span.start) as usize],
                )?;
            }
        }
        Ok(())
    };
    let ended = try_in_parallel(objects, bucket.settings.connections, |buffer, object| {
        match index::read(bucket, (&object.name, object.length()), buffer, |content| unpack(object, content)) {
            outcome @ (Ok(()) | Err(Error::Damaged(_))) => outcomes.lock().push((object, outcome)),
            Err(error) => return Err(error),
        }
        Ok(())
    });
    let mut outcomes = outcomes.into_inner();
    outcomes.extend(first.zip(ended.err().map(Err)));
    outcomes
}
