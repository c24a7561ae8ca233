//! Who holds how much of each simulated device.
//!
//! A folder holds a `proc-PID-ID` file of counters for each process and a `mem-DEVICE-BYTES-ID` file for each
//! allocation that has been shared. A file counts only while an open descriptor holds a lock on it, so the kernel
//! keeps the books right when a process is killed.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The most devices that can be simulated.
pub const MAX_DEVICES: usize = 16;

/// What one process holds of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes that only this process can reach, its contexts included.
    pub private: u64,
    /// Bytes that it has exported or imported and still holds. Their `mem-` files count them against the device.
    pub shared: u64,
    /// Live contexts.
    pub contexts: u64,
}

const RECORD: usize = 24;

impl Usage {
    /// Stores the counters of the devices from `first` on in a process's file.
    pub fn write(all: &[Self], file: &File, first: usize) -> io::Result<()> {
        let words = all.iter().flat_map(|usage| [usage.private, usage.shared, usage.contexts]);
        file.write_all_at(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>(), (first * RECORD) as u64)
    }

    /// Every device's. What has not been written yet counts as nothing.
    fn read(file: &File) -> [Self; MAX_DEVICES] {
        let mut records = [[[0; 8]; 3]; MAX_DEVICES];
        let _ = file.read_at(records.as_flattened_mut().as_flattened_mut(), 0);
        records.map(|it| it.map(u64::from_le_bytes)).map(|[private, shared, contexts]| Self {
            private,
            shared,
            contexts,
        })
    }
}

/// One line of what `nvidia-smi` would list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    /// The process, as numbered in its own pid namespace.
    pub pid: u32,
    /// The device's number on the host, whichever of them the process sees.
    pub device: usize,
    /// Device memory that the process holds, shared memory and contexts included.
    pub bytes: u64,
    /// Its contexts on the device.
    pub contexts: u64,
}

/// The folder's live content.
#[derive(Debug, Default)]
pub struct Census {
    /// Bytes in use on each device.
    pub used: [u64; MAX_DEVICES],
    /// Every process that holds memory or a context, once for each device.
    pub users: Vec<User>,
}

/// The ledger's file has each device's bound, then the number of the last shared census that has begun, and then the
/// number and the result of the last that has ended.
const BEGUN: u64 = 8 * MAX_DEVICES as u64;
const ENDED: u64 = BEGUN + 8;

/// A caller's place among the censuses. Any that begins later tells it the truth.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl Ticket {
    /// Takes no lock.
    pub fn take(dir: &Path) -> Self {
        Self(File::open(dir.join("ledger")).map_or(u64::MAX, |file| words::<1>(&file, BEGUN)[0]))
    }
}

/// What has not been written yet counts as 0.
fn words<const N: usize>(file: &File, at: u64) -> [u64; N] {
    let mut bytes = [[0; 8]; N];
    let _ = file.read_at(bytes.as_flattened_mut(), at);
    bytes.map(u64::from_le_bytes)
}

/// Exclusive access to a folder's books, until dropped.
pub struct Ledger<'a> {
    dir: &'a Path,
    file: File,
}

impl<'a> Ledger<'a> {
    /// Waits for the books in `dir`, which is created if missing.
    pub fn lock(dir: &'a Path) -> io::Result<Self> {
        let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).open(dir.join("ledger"));
        let file =
            open().or_else(|_| DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| open()))?;
        lock_exclusive(&file)?;
        Ok(Self { dir, file })
    }

    /// Counts what is alive and deletes what is not.
    pub fn census(&self) -> io::Result<Census> {
        let mut census = Census::default();
        for entry in fs::read_dir(self.dir)? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let pid = name.strip_prefix("proc-").and_then(|rest| rest.split_once('-')?.0.parse::<u32>().ok());
            let memory = parse_memory_name(name);
            if pid.is_none() && memory.is_none() {
                continue;
            }
            let Some(file) = self.open_if_held(&path)? else { continue };
            if let Some((device, bytes)) = memory {
                census.used[device] += bytes;
            }
            let Some(pid) = pid else { continue };
            for (device, usage) in Usage::read(&file).into_iter().enumerate() {
                census.used[device] += usage.private;
                if usage != Usage::default() {
                    let bytes = usage.private + usage.shared;
                    census.users.push(User { pid, device, bytes, contexts: usage.contexts });
                }
            }
        }
        census.users.sort_by_key(|user| (user.pid, user.device));
        Ok(census)
    }

    /// The bytes in use on `device` at some moment since the ticket was taken. Callers that wait at the same time share
    /// one census, since the real driver answers each in constant time.
    pub fn used(&self, device: usize, since: Ticket) -> io::Result<u64> {
        let [ended, used @ ..] = words::<{ MAX_DEVICES + 1 }>(&self.file, ENDED);
        if ended > since.0 {
            return Ok(used[device]);
        }
        let number = words::<1>(&self.file, BEGUN)[0] + 1;
        self.file.write_all_at(&number.to_le_bytes(), BEGUN)?;
        let used = self.census()?.used;
        let record: Vec<u8> = [number].into_iter().chain(used).flat_map(u64::to_le_bytes).collect();
        self.file.write_all_at(&record, ENDED).map(|()| used[device])
    }

    /// Books `bytes` more on `device` if they fit in `capacity`. The caller adds them to its own file before it
    /// drops the ledger.
    ///
    /// The ledger stores only an upper bound of each device's use, so freeing costs nothing and a census is needed
    /// only when the bound reaches the capacity.
    pub fn book(&self, device: usize, bytes: u64, capacity: u64) -> io::Result<bool> {
        let (mut stored, at) = ([0; 8], device as u64 * 8);
        self.file.read_at(&mut stored, at)?;
        let mut bound = u64::from_le_bytes(stored);
        if bound.saturating_add(bytes) > capacity {
            bound = self.census()?.used[device];
        }
        let fits = bound.saturating_add(bytes) <= capacity;
        self.file.write_all_at(&(if fits { bound + bytes } else { bound }).to_le_bytes(), at)?;
        Ok(fits)
    }

    /// Creates a file that counts for as long as the returned descriptor, or any copy of it, is open.
    pub fn create(&self, name: &str) -> io::Result<File> {
        let file = OpenOptions::new().read(true).write(true).create_new(true).open(self.dir.join(name))?;
        description_lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK)?;
        Ok(file)
    }

    /// Becomes one more holder of a file, unless its last holder has gone.
    pub fn join(&self, name: &str) -> io::Result<Option<File>> {
        let file = self.open_if_held(&self.dir.join(name))?;
        file.map(|file| description_lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK).map(|_| file)).transpose()
    }

    /// Deletes a file if nobody holds it.
    pub fn sweep(&self, name: &str) -> io::Result<()> {
        self.open_if_held(&self.dir.join(name)).map(drop)
    }

    fn open_if_held(&self, path: &Path) -> io::Result<Option<File>> {
        let file = match OpenOptions::new().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        if description_lock(&file, libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK {
            return Ok(Some(file));
        }
        // A file that cannot be deleted still does not count.
        let _ = fs::remove_file(path);
        Ok(None)
    }
}

impl Drop for Ledger<'_> {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile has a copy of the descriptor.
        let _ = self.file.unlock();
    }
}

pub(crate) fn lock_exclusive(file: &File) -> io::Result<()> {
    loop {
        match file.lock() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

fn description_lock(file: &File, command: i32, kind: i32) -> io::Result<i32> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open and `lock` is a valid `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}

/// The name of a process's file of counters.
pub fn process_name(pid: u32, id: u64) -> String {
    format!("proc-{pid}-{id:x}")
}

/// The name of the file that holds a shared allocation.
pub fn memory_name(device: usize, bytes: u64, id: u64) -> String {
    format!("mem-{device}-{bytes}-{id:x}")
}

/// The device and size in a [`memory_name`].
pub fn parse_memory_name(name: &str) -> Option<(usize, u64)> {
    let mut fields = name.strip_prefix("mem-")?.split('-');
    let device = fields.next()?.parse().ok().filter(|&device| device < MAX_DEVICES)?;
    Some((device, fields.next()?.parse().ok()?))
}

/// The folder used without `GPUNAP_SIM_DIR`, created if missing. Fails if it belongs to another user.
pub fn default_dir() -> io::Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let dir = PathBuf::from(format!("/tmp/gpunap-sim-{uid}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let metadata = fs::symlink_metadata(&dir)?;
    if !metadata.is_dir() || metadata.uid() != uid {
        return Err(io::Error::new(ErrorKind::PermissionDenied, format!("{} is not this user's", dir.display())));
    }
    Ok(dir)
}

/// The processes that hold memory or a context on the devices of `dir`: the stand-in for `nvidia-smi`.
pub fn users(dir: &Path) -> io::Result<Vec<User>> {
    Ok(Ledger::lock(dir)?.census()?.users)
}

/// The bytes in use on one device of `dir`, memory that only a descriptor keeps alive included.
pub fn used_bytes(dir: &Path, device: usize) -> io::Result<u64> {
    let used = Ledger::lock(dir)?.census()?.used;
    used.get(device).copied().ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, format!("no device {device}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_census_is_shared_only_with_callers_that_came_before_it() {
        let dir = std::env::temp_dir().join(format!("gpunap-ledger-{}", std::process::id()));
        let ledger = Ledger::lock(&dir).unwrap();
        let (early, memory) = (Ticket::take(&dir), ledger.create(&memory_name(1, 500, 7)).unwrap());
        assert_eq!(ledger.used(1, Ticket::take(&dir)).unwrap(), 500);
        let more = ledger.create(&memory_name(1, 20, 8)).unwrap();
        assert_eq!([early, Ticket::take(&dir)].map(|ticket| ledger.used(1, ticket).unwrap()), [500, 520]);
        drop((memory, more));
        fs::remove_dir_all(&dir).unwrap();
    }
}
