//! This process's entry in the books that it shares with the other users of the simulated devices.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::SystemTime;

use gpunap_simctl::ledger::{Ledger, MAX_DEVICES, Ticket, Usage, process_name};

use crate::devices::on_host;
use crate::error::{DEVICE_UNAVAILABLE, OUT_OF_MEMORY, Result, ensure};
use crate::process::Held;
use crate::settings::settings;
use crate::table::lock;

/// What each context takes of its device.
pub const CONTEXT_BYTES: u64 = 4 << 20;

struct Account {
    usage: [Usage; MAX_DEVICES],
    /// The file that publishes `usage`, and its name. A checkpointed process has none.
    entry: Option<(Held, String)>,
}

static ACCOUNT: Mutex<Account> =
    Mutex::new(Account { usage: [Usage { private: 0, shared: 0, contexts: 0 }; MAX_DEVICES], entry: None });

/// A number for a file name that differs even between two processes restored from one image.
pub fn unique() -> u64 {
    RandomState::new().hash_one((SystemTime::now(), std::process::id()))
}

impl Account {
    fn update(&mut self, device: usize, change: impl FnOnce(&mut Usage)) {
        change(&mut self.usage[device]);
        if let Some((file, _)) = &self.entry {
            // The record exists already, so overwriting it needs no space.
            let _ = Usage::write(&[self.usage[device]], file, on_host(device));
        }
    }

    fn publish(&mut self, ledger: &Ledger) -> Result {
        let name = process_name(std::process::id(), unique());
        let file = Held::new(ledger.create(&name)?)?;
        let mut all = [Usage::default(); MAX_DEVICES];
        self.usage.iter().enumerate().for_each(|(device, usage)| all[on_host(device)] = *usage);
        Usage::write(&all, &file, 0)?;
        self.entry = Some((file, name));
        Ok(())
    }
}

/// Locks the books, and makes sure that this process is in them.
fn with_books<T>(run: impl FnOnce(&mut Account, &Ledger) -> Result<T>) -> Result<T> {
    let mut account = lock(&ACCOUNT);
    let ledger = Ledger::lock(&settings()?.dir)?;
    if account.entry.is_none() {
        // The census deletes what dead processes left behind.
        ledger.census()?;
        account.publish(&ledger)?;
    }
    run(&mut account, &ledger)
}

fn book(ledger: &Ledger, device: usize, bytes: u64, contexts: u64) -> Result {
    let (settings, device) = (settings()?, on_host(device));
    if settings.exclusive && contexts > 0 {
        let taken = ledger.census()?.users.iter().any(|user| user.device == device && user.contexts > 0);
        ensure(!taken, DEVICE_UNAVAILABLE)?;
    }
    ensure(ledger.book(device, bytes, settings.memory)?, OUT_OF_MEMORY)
}

/// Takes bytes and contexts of a device, if there is room.
pub fn take(device: usize, bytes: u64, contexts: u64) -> Result {
    with_books(|account, ledger| {
        book(ledger, device, bytes, if account.usage[device].contexts == 0 { contexts } else { 0 })?;
        account.update(device, |usage| {
            usage.private += bytes;
            usage.contexts += contexts;
        });
        Ok(())
    })
}

/// Changes the counters in a way that needs no more room on the device.
pub fn adjust(device: usize, change: impl FnOnce(&mut Usage)) {
    lock(&ACCOUNT).update(device, change);
}

/// Creates the file `name`, which counts `bytes` from now on in place of this process, and fills it.
pub fn hand_over(device: usize, bytes: u64, name: &str, fill: impl FnOnce(&Held) -> Result) -> Result<Held> {
    let file = with_books(|account, ledger| {
        let file = Held::new(ledger.create(name)?)?;
        account.update(device, |usage| (usage.private, usage.shared) = (usage.private - bytes, usage.shared + bytes));
        Ok(file)
    })?;
    fill(&file).inspect_err(|_| take_back(device, bytes)).map(|()| file)
}

/// Counts shared bytes as this process's own again.
pub fn take_back(device: usize, bytes: u64) {
    adjust(device, |usage| (usage.private, usage.shared) = (usage.private + bytes, usage.shared - bytes));
}

/// Notes that this process holds shared memory that another file counts.
pub fn hold(device: usize, bytes: u64) -> Result {
    with_books(|account, _| {
        account.update(device, |usage| usage.shared += bytes);
        Ok(())
    })
}

/// Opens the shared file `name` if somebody still holds it.
pub fn join(name: &str) -> Result<Option<Held>> {
    with_books(|_, ledger| ledger.join(name)?.map(Held::new).transpose())
}

/// Closes a file of the books, and deletes it if no other holder is left.
pub fn let_go(file: Held, name: &str) {
    drop(file);
    // If this fails, the next census deletes it.
    let _ = settings().and_then(|settings| Ok(Ledger::lock(&settings.dir)?.sweep(name)?));
}

/// The bytes of a device that nobody uses.
pub fn free_bytes(device: usize) -> Result<u64> {
    let ticket = Ticket::take(&settings()?.dir);
    with_books(|_, ledger| Ok(settings()?.memory.saturating_sub(ledger.used(on_host(device), ticket)?)))
}

/// Leaves the books, but remembers what this process had. Returns how much that is.
pub fn leave() -> u64 {
    let mut account = lock(&ACCOUNT);
    if let Some((file, name)) = account.entry.take() {
        let_go(file, &name);
    }
    account.usage.iter().map(|usage| usage.private).sum()
}

/// Takes again all that this process had when it left, or nothing.
pub fn rejoin() -> Result {
    let mut account = lock(&ACCOUNT);
    let ledger = Ledger::lock(&settings()?.dir)?;
    for (device, usage) in account.usage.iter().enumerate().filter(|(_, usage)| usage.private > 0) {
        book(&ledger, device, usage.private, usage.contexts)?;
    }
    account.publish(&ledger)
}
