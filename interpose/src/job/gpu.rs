//! One GPU's share of a checkpoint: its host copy, and who moves it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use gpunap_driver::{Context, Device, Primary, Uuid};
use gpunap_engine::{Backing, Lane, Pool, Shelf, Window};
use gpunap_protocol::descriptors::Guarded;
use gpunap_protocol::keeper::{self, Event, Order, Request};
use gpunap_protocol::{Channel, Item, Kind, MAX_DESCRIPTORS, Result, Transfer};

use super::status;
use crate::memory::Memory;

/// A keeper that is silent for this long counts as dead. It reports every GiB.
const KEEPER_SILENCE: Duration = Duration::from_secs(60);

/// A GPU that the paused process uses.
pub struct Gpu {
    pub device: Device,
    pub uuid: Uuid,
    pub model: String,
    pub context: Context,
    /// A context made for the purpose, where the application has memory but no context.
    _primary: Option<Primary>,
    /// Its free memory when the process paused.
    pub free_bytes: u64,
    /// What the contexts' thread stacks took.
    pub stack_bytes: u64,
    /// The save that holds the buffers' contents, once it is complete. In a hand-off, as much of it as is.
    pub shelved: Option<Order>,
    /// If a keeper made that save: its shelf's descriptors, so that the keeper's death loses nothing.
    pub kept: Option<Vec<Guarded<OwnedFd>>>,
}

impl Gpu {
    /// Takes stock of `device`, on which the application has `context`.
    pub fn new(device: Device, context: Option<Context>) -> Result<Self> {
        let (context, primary) = match context {
            Some(context) => (context, None),
            None => Primary::retain(device).map(|primary| (primary.context(), Some(primary)))?,
        };
        let (uuid, model, free_bytes) = (device.uuid()?, device.name()?, context.enter()?.free_memory()?);
        Ok(Self {
            device,
            uuid,
            model,
            context,
            _primary: primary,
            free_bytes,
            stack_bytes: 0,
            shelved: None,
            kept: None,
        })
    }

    /// Whether a keeper has saved all its buffers.
    pub fn is_kept(&self, memory: &Memory) -> bool {
        let count = memory.own().filter(|(_, buffer)| buffer.device == self.device).count();
        self.kept.is_some() && self.shelved.as_ref().is_some_and(|order| order.items.len() == count)
    }

    /// The save that a keeper could load into new memory.
    pub fn loadable(&self, memory: &mut Memory) -> Option<Order> {
        let is_vacant = memory.own_on(self.device).all(|buffer| buffer.physical.is_none());
        self.shelved.clone().filter(|_| is_vacant && self.is_kept(memory))
    }

    /// An empty shelf in this process's memory, or in an unnamed file in `folder`.
    pub fn shelf(&self, folder: Option<BorrowedFd>) -> Result<Shelf> {
        let backing = folder.map_or(Ok(Backing::Private), |folder| unnamed_file(folder).map(Backing::Disk))?;
        Ok(Shelf::new(Pool::new(backing, self.device.numa_node())))
    }

    /// Saves the buffers in this process.
    pub fn save(&self, memory: &Memory, shelf: &mut Shelf, order: &Order) -> Result<Transfer> {
        let lane = Lane::open(self.device, self.context)?;
        gpunap_engine::save(&lane, shelf, order, &mut self.window(memory, &order.items)?, &status::advance)
    }

    /// Loads the buffers in this process.
    pub fn load(&self, memory: &Memory, shelf: &mut Shelf, order: &Order, check: bool) -> Result<Transfer> {
        let lane = Lane::open(self.device, self.context)?;
        gpunap_engine::load(&lane, shelf, &mut self.window(memory, &order.items)?, check, &status::advance)
    }

    fn window<'a>(&self, memory: &'a Memory, items: &'a [Item]) -> Result<Window<'a>> {
        Window::new(self.device, items, |index, address| {
            let buffer = &memory.buffers[&items[index].id];
            Ok(buffer.physical()?.map(address, buffer.size, 0)?)
        })
    }

    /// Has the keeper start a save. Its events come over the result.
    pub fn hand_over(&self, keeper: &str, memory: &mut Memory, order: &Order, piecemeal: bool) -> Result<Channel> {
        let channel = self.connect(keeper, memory)?;
        channel.ask::<()>(&Request::Save { pid: None, order: order.clone(), piecemeal })?;
        self.send_buffers(&channel, memory)?;
        Ok(channel)
    }

    /// Sends the buffers' descriptors, in batches so that the receiver can start while the rest are exported.
    pub fn send_buffers(&self, channel: &Channel, memory: &mut Memory) -> Result<()> {
        let mut buffers = memory.own_on(self.device).peekable();
        while buffers.peek().is_some() {
            let batch = buffers.by_ref().take(MAX_DESCRIPTORS).map(|buffer| buffer.share());
            channel.send_descriptors(&batch.collect::<gpunap_driver::Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    /// Has the keeper allocate the buffers and start a load. Its events come over the result.
    pub fn ask_to_load(
        &self,
        keeper: &str,
        memory: &mut Memory,
        request: &Request,
        vacating: Option<BorrowedFd>,
    ) -> Result<Channel> {
        let channel = self.connect(keeper, memory)?;
        channel.send_with(request, vacating.as_slice()).map(|()| channel)
    }

    /// Waits until the keeper has secured the buffers of a load, and gives each its descriptor.
    pub fn receive_buffers(&self, channel: Channel, memory: &mut Memory) -> Result<Channel> {
        let count = memory.own_on(self.device).count();
        let mut descriptors = Vec::new();
        while descriptors.len() < count {
            match keeper::next_event(&channel, &status::advance)? {
                (Event::Buffers, batch) => descriptors.extend(batch.into_iter().map(Guarded::high)),
                _ => return Err(Kind::Failed.because("the keeper sent too few buffers")),
            }
        }
        memory
            .own_on(self.device)
            .zip(descriptors)
            .for_each(|(buffer, descriptor)| buffer.descriptor = Some(descriptor));
        Ok(channel)
    }

    fn connect(&self, keeper: &str, memory: &mut Memory) -> Result<Channel> {
        if !memory.own_on(self.device).all(|buffer| buffer.is_shareable()) {
            return Err(Kind::Unsupported.because("some memory cannot be shared by descriptor"));
        }
        let channel = keeper::connect(keeper)?;
        channel.set_timeout(Some(KEEPER_SILENCE))?;
        Ok(channel)
    }

    /// Opens the shelf of a keeper that cannot load it.
    pub fn adopt(&self, order: &Order) -> Option<Result<Shelf>> {
        let descriptors: Vec<BorrowedFd> = self.kept.as_ref()?.iter().map(|descriptor| descriptor.as_fd()).collect();
        Some(Shelf::adopt(&descriptors, order.seed))
    }
}

/// A file that nobody can delete or replace, and that goes away with the process. Direct I/O keeps it out of memory.
fn unnamed_file(folder: BorrowedFd) -> Result<File> {
    let name = std::ffi::CString::new(format!(".gpunap-{}", std::process::id())).unwrap_or_default();
    let flags = libc::O_RDWR | libc::O_CREAT | libc::O_EXCL | libc::O_CLOEXEC;
    // SAFETY: the folder is open and the name is a C string. The new descriptor is ours.
    unsafe {
        let descriptor = libc::openat(folder.as_raw_fd(), name.as_ptr(), flags, 0o600);
        if descriptor < 0 {
            return Err(
                Kind::Failed.because(format_args!("cannot create a file there: {}", std::io::Error::last_os_error()))
            );
        }
        libc::unlinkat(folder.as_raw_fd(), name.as_ptr(), 0);
        // Refused where the file system has none.
        libc::fcntl(descriptor, libc::F_SETFL, libc::O_DIRECT);
        Ok(File::from_raw_fd(descriptor))
    }
}
