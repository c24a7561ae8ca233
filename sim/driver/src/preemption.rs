//! What becomes of a kernel that waits and cannot be preempted: it keeps the device from other processes' kernels, and
//! the driver ends that by faulting its context.
//!
//! While such a kernel waits, its process holds a lock on the file `hold-DEVICE`. A kernel of another process that
//! finds it so writes to the file, and waits for the lock.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpunap_simctl::ledger::MAX_DEVICES;

use crate::devices::on_host;
use crate::error::Result;
use crate::process::Held;
use crate::settings::settings;

/// How many holds this process has on each device. Its own kernels run side by side.
static OWN: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

fn path(device: usize) -> Result<PathBuf> {
    Ok(settings()?.dir.join(format!("hold-{}", on_host(device))))
}

/// A waiting kernel's hold on its device.
pub struct Hold {
    device: usize,
    file: Held,
    /// The file's length at the start.
    complaints: u64,
}

impl Hold {
    pub fn take(device: usize) -> Result<Self> {
        let file = Held::new(File::options().append(true).create(true).open(path(device)?)?)?;
        let hold = Self { device, complaints: file.metadata()?.len(), file };
        OWN[device].fetch_add(1, SeqCst);
        hold.file.lock_shared()?;
        Ok(hold)
    }

    /// Whether another process's kernel has asked for the device since.
    pub fn is_in_the_way(&self) -> Result<bool> {
        Ok(self.file.metadata()?.len() > self.complaints)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.file.unlock();
        OWN[self.device].fetch_sub(1, SeqCst);
    }
}

/// Waits until no other process has a hold on a device.
pub fn await_turn(device: usize) -> Result {
    let Ok(mut file) = File::options().append(true).open(path(device)?) else { return Ok(()) };
    while OWN[device].load(SeqCst) == 0 && file.try_lock().is_err() {
        // A shared lock is refused only by another kernel that is asking just as this one is.
        if file.try_lock_shared().is_ok() {
            file.unlock()?;
            file.write_all(b"!")?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(file.unlock()?)
}
