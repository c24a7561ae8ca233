//! Opening stores, finding CRIU, and their errors as failures.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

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
        Error::Locked(_) | Error::Busy(_) | Error::Leased(_) => Kind::Busy,
        Error::NewerVersion { .. } | Error::NotPrivate { .. } | Error::Untrusted(_) => Kind::Unsupported,
        _ => Kind::Failed,
    }
    .because(error)
}

/// One of CRIU's errors, with the kind that decides the exit status.
pub fn criu_failure(error: gpunap_criu::Error) -> Failure {
    use gpunap_criu::Error;
    match &error {
        Error::Unavailable(_) | Error::Unsupported(_) => Kind::Unsupported,
        Error::Transient(_) | Error::Occupied(_) => Kind::Busy,
        Error::StillRuns(_) => Kind::WrongState,
        Error::Damaged(_) => Kind::Damaged,
        Error::Io { error, .. } => {
            error.get_ref().and_then(|inner| inner.downcast_ref::<Failure>()).map_or(Kind::Failed, |it| it.kind)
        }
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

/// Opens or makes a store to add to, and waits up to `patience` for another writer. A writer starts by clearing up,
/// which it must not do where others can write.
pub fn open_writer(folder: &Path, patience: Duration) -> Result<Writer> {
    let open = || {
        Store::open(folder).map_or(Ok(()), |store| store.check_private())?;
        Store::open_for_writing(folder).and_then(|writer| writer.check_private().map(|()| writer))
    };
    let started = Instant::now();
    loop {
        match open().map_err(store_failure) {
            Err(failure) if failure.kind == Kind::Busy && started.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

/// Where a store keeps CRIU's log of the last dump and of the last restore that failed.
pub fn log_folder(store: &Store) -> PathBuf {
    store.path().join("logs")
}

/// The bytes that this process has read and written so far.
pub fn own_io() -> (u64, u64) {
    procfs::process::Process::myself().and_then(|process| process.io()).map_or((0, 0), |io| (io.rchar, io.wchar))
}

/// A job's exit status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
