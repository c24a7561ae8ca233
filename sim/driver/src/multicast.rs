//! Multicast objects: what is written to one arrives in the memory that each device has bound to it.
//!
//! An object is a memory file that all its holders append lines to: `new DEVICES SIZE`, `add DEVICE`,
//! `bind DEVICE OFFSET SIZE FROM NAME` and `unbind DEVICE OFFSET`. Devices go by their numbers on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

use crate::block::Block;
use crate::devices::on_host;
use crate::error::{INVALID_VALUE, Result, valid};
use crate::process::Held;
use crate::table::{Table, lock};

const NAME: &str = "gpunap-sim-multicast";

/// The objects that the application has a handle to.
pub static OBJECTS: Table<Multicast> = Table::new();
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Whether this process has a handle to an object, or a mapping of one.
pub fn any() -> bool {
    HELD.load(SeqCst) > 0
}

pub struct Multicast {
    file: Held,
    /// The memory that this process has bound, by device and offset. A binding keeps it alive.
    bound: Mutex<BTreeMap<(u64, u64), Arc<Block>>>,
}

/// `len` bytes from `from` of the shared memory `name`.
pub struct Binding {
    pub len: u64,
    pub from: u64,
    pub name: String,
}

#[derive(Default)]
pub struct State {
    wanted: u64,
    pub size: u64,
    /// Each device's bindings, by offset.
    pub devices: BTreeMap<u64, BTreeMap<u64, Binding>>,
}

impl Multicast {
    pub fn create(devices: u32, size: u64) -> Result<Self> {
        let file = memfd_create(NAME, MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        fcntl_setfl(&file, OFlags::APPEND).map_err(std::io::Error::from)?;
        let object = Self::hold(file.into())?;
        object.append(format!("new {devices} {size}")).map(|()| object)
    }

    /// The object behind a descriptor, if it is one. The caller keeps its descriptor.
    pub fn import(descriptor: i32) -> Result<Option<Self>> {
        let target = std::fs::read_link(format!("/proc/thread-self/fd/{descriptor}"));
        if !target.is_ok_and(|target| target.to_string_lossy().starts_with(&format!("/memfd:{NAME}"))) {
            return Ok(None);
        }
        // SAFETY: it is open, and the application keeps it so during its call.
        Self::hold(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into()).map(Some)
    }

    fn hold(file: File) -> Result<Self> {
        let file = Held::new(file)?;
        HELD.fetch_add(1, SeqCst);
        Ok(Self { file, bound: Mutex::default() })
    }

    pub fn export(&self) -> Result<i32> {
        Ok(self.file.try_clone()?.into_raw_fd())
    }

    fn append(&self, line: String) -> Result {
        Ok((&*self.file).write_all((line + "\n").as_bytes())?)
    }

    pub fn state(&self) -> Result<State> {
        let mut bytes = vec![0; self.file.metadata()?.len() as usize];
        self.file.read_exact_at(&mut bytes, 0)?;
        let mut state = State::default();
        for line in String::from_utf8_lossy(&bytes).lines() {
            let words: Vec<_> = line.split(' ').collect();
            let numbers: Vec<u64> = words.iter().filter_map(|word| word.parse().ok()).collect();
            match (words[0], &numbers[..]) {
                ("new", &[devices, size]) => (state.wanted, state.size) = (devices, size),
                ("add", &[device]) => _ = state.devices.entry(device).or_default(),
                ("bind", &[device, offset, len, from]) => {
                    let binding = Binding { len, from, name: words[words.len() - 1].into() };
                    state.devices.entry(device).or_default().insert(offset, binding);
                }
                ("unbind", &[device, offset]) => _ = state.devices.entry(device).or_default().remove(&offset),
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(state)
    }

    /// The state once every device has joined, which binding and mapping wait for.
    pub fn when_complete(&self) -> Result<State> {
        loop {
            match self.state()? {
                state if state.devices.len() as u64 >= state.wanted => return Ok(state),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    pub fn add(&self, device: usize) -> Result {
        let (state, device) = (self.state()?, on_host(device) as u64);
        valid(!state.devices.contains_key(&device) && (state.devices.len() as u64) < state.wanted)?;
        self.append(format!("add {device}"))
    }

    pub fn bind(&self, offset: u64, block: Arc<Block>, from: u64, len: u64) -> Result {
        let (state, device) = (self.when_complete()?, on_host(block.device) as u64);
        let fits = |start: u64, room| start.checked_add(len).is_some_and(|end| end <= room);
        valid(fits(offset, state.size) && fits(from, block.len))?;
        let below = state.devices.get(&device).ok_or(INVALID_VALUE)?.range(..offset + len).next_back();
        valid(below.is_none_or(|(start, binding)| start + binding.len <= offset))?;
        self.append(format!("bind {device} {offset} {len} {from} {}", block.share()?))?;
        lock(&self.bound).insert((device, offset), block);
        Ok(())
    }

    pub fn unbind(&self, device: usize, offset: u64, len: u64) -> Result {
        let device = on_host(device) as u64;
        let within = (device, offset)..(device, offset.saturating_add(len));
        let gone: BTreeSet<_> = lock(&self.bound).extract_if(within, |_, _| true).map(|(key, _)| key).collect();
        valid(!gone.is_empty())?;
        gone.into_iter().try_for_each(|(device, offset)| self.append(format!("unbind {device} {offset}")))
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        lock(&self.bound).keys().for_each(|(device, offset)| _ = self.append(format!("unbind {device} {offset}")));
        HELD.fetch_sub(1, SeqCst);
    }
}
