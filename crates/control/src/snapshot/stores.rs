//! Opening stores, finding CRIU, and their errors as failures.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use gpunap_criu::Criu;
use gpunap_protocol::{Failure, Kind, Result};
use gpunap_store::{Store, Writer};

use crate::host::Host;

/// A store's error as a failure.
pub fn store_failure(error: gpunap_store::Error) -> Failure {
    use gpunap_store::Error;
    match error {
        Error::Source(error) => return error.into(),
        Error::Damaged(_) => Kind::Damaged,
        Error::Locked(_) | Error::Busy(_) => Kind::Busy,
        Error::NewerVersion { .. } | Error::NotPrivate { .. } => Kind::Unsupported,
        _ => Kind::Failed,
    }
    .because(error)
}

/// One of CRIU's errors, with the kind that decides the exit status.
pub fn criu_failure(error: gpunap_criu::Error) -> Failure {
    use gpunap_criu::Error;
    match error {
        Error::Unavailable(_) | Error::Unsupported(_) => Kind::Unsupported,
        Error::Transient(_) | Error::Occupied(_) => Kind::Busy,
        Error::Damaged(_) => Kind::Damaged,
        _ => Kind::Failed,
    }
    .because(error)
}

/// A CRIU that can work here.
pub fn find_criu(host: &dyn Host) -> Result<Criu> {
    let criu = Criu::find().and_then(|criu| criu.check().map(|()| criu)).map_err(criu_failure)?;
    criu.warning().into_iter().for_each(|warning| host.note(&warning));
    Ok(criu)
}

/// Opens a store to restore from. Restoring runs its code, so nobody else may have been able to write it.
pub fn open_private(folder: &Path) -> Result<Store> {
    Store::open(folder).and_then(|store| store.check_private().map(|()| store)).map_err(store_failure)
}

/// Opens or makes a store to add to. A writer starts by clearing up, which it must not do where others can write.
pub fn open_writer(folder: &Path) -> Result<Writer> {
    let open = || {
        Store::open(folder).map_or(Ok(()), |store| store.check_private())?;
        Store::open_for_writing(folder).and_then(|writer| writer.check_private().map(|()| writer))
    };
    open().map_err(store_failure)
}

/// Runs CRIU's part with a folder for its log, which is kept if the failure names it.
pub fn with_work_folder<T>(work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let mut folder = tempfile::Builder::new().prefix("gpunap-criu-").tempdir()?;
    let outcome = work(folder.path());
    let is_named = outcome.as_ref().is_err_and(|failure| failure.message.contains(&*folder.path().to_string_lossy()));
    folder.disable_cleanup(is_named);
    outcome
}

/// A job's exit status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
