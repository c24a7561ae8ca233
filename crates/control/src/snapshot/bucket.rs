//! Stores at `s3://` URLs, which `gpunap-s3` keeps as copies on the local disk.

use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use gpunap_os::threads::{without_signals, worker};
use gpunap_protocol::{Bytes, Kind, Result};
use gpunap_s3::{Location, Moved, News, Settings, Writer};

use super::stores::{own_io, store_failure};
use crate::host::Host;

/// The settings for a store, if it is in a bucket.
pub fn settings(host: &Arc<dyn Host>, store: &Path) -> Result<Option<Settings>> {
    if !Location::is_meant(store) {
        return Ok(None);
    }
    let location = Location::parse(store).map_err(|reason| Kind::Failed.because(reason))?;
    let (host, url) = (host.clone(), location.clone());
    let size = |Moved { bytes, seconds }| format!("{} in {seconds:.2} s", Bytes(bytes));
    let tell = move |news| match news {
        News::Uploaded(id, moved) => host.note(&format_args!("uploaded snapshot {id} to {url}: {}", size(moved))),
        News::Downloaded(id, moved) => host.note(&format_args!("downloaded snapshot {id} from {url}: {}", size(moved))),
        News::Note(line) => host.note(&line),
    };
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    Settings::new(&location, variables, Arc::new(tell)).map(Some).map_err(store_failure)
}

/// Becomes the writer of a store, if it is in a bucket.
pub fn writer(host: &Arc<dyn Host>, store: &Path, create: bool) -> Result<Option<Writer>> {
    settings(host, store)?.map(|settings| Writer::open(&settings, create).map_err(store_failure)).transpose()
}

/// Shows an upload's progress until the result is dropped.
pub fn progress(host: &dyn Host) -> Box<dyn Send> {
    let before = own_io().0;
    host.progress("uploading", Box::new(move || (own_io().0 - before, None)))
}

/// Uploads what the bucket lacks, and frees the local disk of older snapshots.
pub fn send(host: &dyn Host, writer: &Writer) -> Result<Moved> {
    let _progress = progress(host);
    let moved = writer.upload().map_err(store_failure)?;
    if let Err(error) = writer.trim() {
        host.note(&store_failure(error).during("cannot free the local copy's older data"));
    }
    Ok(moved)
}

/// Gives `work` a way to [`send`] that fails after `timeout`. Such an upload goes on, and is waited for after `work`.
pub fn with_deadline<T>(
    host: &dyn Host,
    writer: &Writer,
    timeout: Duration,
    work: impl FnOnce(&dyn Fn() -> Result<Moved>) -> Result<T>,
) -> Result<T> {
    std::thread::scope(|scope| {
        let late = Cell::new(None);
        let outcome = work(&|| {
            let (done, ended) = mpsc::channel();
            without_signals(|| worker().spawn_scoped(scope, move || _ = done.send(send(host, writer))))?;
            ended.recv_timeout(timeout).unwrap_or_else(|_| {
                late.set(Some(ended));
                Err(Kind::Timeout.because(format_args!("the upload has not ended within {timeout:?}")))
            })
        });
        outcome.map_err(|failure| {
            let Some(ended) = late.take() else { return failure };
            host.note(&format_args!("{failure}; the upload goes on"));
            match ended.recv() {
                Ok(Ok(_)) => failure.and("the bucket has the snapshot now"),
                Ok(Err(second)) => failure.and(second),
                Err(_) => failure,
            }
        })
    })
}

/// Sends the snapshots that this machine has taken for a store and could not upload. Returns the ids that it then has.
pub fn upload(host: &Arc<dyn Host>, store: &Path) -> Result<(Vec<u64>, Moved)> {
    let writer = writer(host, store, false)?.ok_or_else(|| Kind::Failed.because("only an s3:// store is uploaded"))?;
    let moved = send(&**host, &writer)?;
    Ok((writer.store().ids().map_err(store_failure)?, moved))
}
