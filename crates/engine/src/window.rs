//! The engine's own view of a set of buffers.

use gpunap_chunk::BufferSpec;
use gpunap_driver::{Access, Device, Reservation, set_access, unmap};

use crate::{CHUNK, Error, Result};

/// Maps the buffer with this index at this address. Called once for each buffer, in order.
type Mapper<'a> = Box<dyn FnMut(usize, u64) -> Result<()> + 'a>;

/// So few buffers are mapped in one go with those before them, in about 15 ms.
const FEW: usize = 256;

/// Buffers mapped back to back, as the transfer gets near them, so that mapping hides behind copying.
///
/// Copies can then span small buffers, and how the application has mapped or protected them does not matter.
pub struct Window<'a> {
    device: Device,
    buffers: &'a [BufferSpec],
    /// Each buffer's address, and then the end of the last.
    starts: Vec<u64>,
    /// The buffers from `retired` up to `mapped` are mapped.
    retired: usize,
    mapped: usize,
    /// Whether buffers are still needed after they have moved.
    pub(crate) stay_open: bool,
    mapper: Mapper<'a>,
    on_retire: Option<Box<dyn Fn(usize) + 'a>>,
    _addresses: Option<Reservation>,
}

impl<'a> Window<'a> {
    /// Reserves addresses for `buffers`. `mapper` is called with each buffer's index and address, in order.
    pub fn new(
        device: Device,
        buffers: &'a [BufferSpec],
        mapper: impl FnMut(usize, u64) -> Result<()> + 'a,
    ) -> Result<Self> {
        const LARGEST: u64 = 1 << 44;
        let mut starts = vec![0];
        let mut total = 0u64;
        for buffer in buffers {
            total = total.saturating_add(buffer.size);
            if buffer.size == 0 || buffer.size % CHUNK != 0 || total > LARGEST {
                return Err(Error::failed(format_args!(
                    "buffer {} has the impossible size {}",
                    buffer.id, buffer.size
                )));
            }
            starts.push(total);
        }
        let addresses = (total > 0).then(|| Reservation::new(total)).transpose()?;
        starts.iter_mut().for_each(|start| *start += addresses.as_ref().map_or(0, Reservation::address));
        Ok(Self {
            device,
            buffers,
            starts,
            retired: 0,
            mapped: 0,
            stay_open: false,
            mapper: Box::new(mapper),
            on_retire: None,
            _addresses: addresses,
        })
    }

    /// Has `tell` hear, now and then, how many of the first buffers have moved and are unmapped. In a save, the host copy's
    /// index describes them by then. A transfer through the ring tells nothing.
    pub fn on_retire(&mut self, tell: impl Fn(usize) + 'a) {
        self.on_retire = Some(Box::new(tell));
    }

    pub(crate) fn buffers(&self) -> &'a [BufferSpec] {
        self.buffers
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.starts[self.buffers.len()] - self.starts[0]
    }

    pub(crate) fn address(&self, buffer: u32, chunk: u32) -> u64 {
        self.starts[buffer as usize] + u64::from(chunk) * CHUNK
    }

    /// The inverse of [`Self::address`].
    pub(crate) fn chunk_at(&self, address: u64) -> (u32, u32) {
        let buffer = self.starts[1..].partition_point(|&end| end <= address);
        (buffer as u32, ((address - self.starts[buffer]) / CHUNK) as u32)
    }

    /// Makes the buffers up to and including `buffer` accessible.
    pub(crate) fn reach(&mut self, buffer: u32) -> Result<()> {
        let first = self.mapped;
        while self.mapped <= buffer as usize {
            (self.mapper)(self.mapped, self.starts[self.mapped])?;
            self.mapped += 1;
        }
        if self.mapped > first {
            set_access(
                self.starts[first],
                self.starts[self.mapped] - self.starts[first],
                &[Access::full(self.device)],
            )?;
        }
        Ok(())
    }

    /// [`Self::reach`] for a save. While copies to the host fill the link, mapping a buffer takes 30 times as long, so
    /// most of it ends up being done while the link waits. A few growing bursts keep that wait short, and let the plan
    /// end long before the copies do.
    pub(crate) fn reach_ahead(&mut self, buffer: u32) -> Result<()> {
        if (buffer as usize) < self.mapped {
            return Ok(());
        }
        match (buffer as usize + 1).max(4 * self.mapped) {
            end if end + FEW >= self.buffers.len() => self.reach_all(),
            end => self.reach(end as u32 - 1),
        }
    }

    /// Calls the mapper for the buffers that a transfer had no need to reach.
    pub fn reach_all(&mut self) -> Result<()> {
        (self.buffers.len() as u32).checked_sub(1).map_or(Ok(()), |last| self.reach(last))
    }

    /// Unmaps the buffers that end at or before `address`, so that this too hides behind copying. The plan must have
    /// ended, and so must all moves below `address`.
    pub(crate) fn retire(&mut self, address: u64) {
        let end = self.starts[1..=self.mapped].partition_point(|&end| end <= address);
        if !self.stay_open && end > self.retired {
            self.unmap_up_to(end);
            self.on_retire.iter().for_each(|tell| tell(end));
        }
    }

    fn unmap_up_to(&mut self, end: usize) {
        let first = self.retired;
        // A mapping that stayed would keep its buffer's memory, so fall back to one call for each.
        if end > first && unmap(self.starts[first], self.starts[end] - self.starts[first]).is_err() {
            (first..end).for_each(|buffer| _ = unmap(self.starts[buffer], self.buffers[buffer].size));
        }
        self.retired = first.max(end);
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.unmap_up_to(self.mapped);
    }
}

/// Every (buffer, chunk) of `buffers`, in the order of their addresses.
pub(crate) fn chunks(buffers: &[BufferSpec]) -> impl Iterator<Item = (u32, u32)> {
    buffers
        .iter()
        .zip(0..)
        .flat_map(|(buffer, index)| (0..(buffer.size / CHUNK) as u32).map(move |chunk| (index, chunk)))
}

/// Cuts a sequence into groups.
pub(crate) fn groups<T>(mut all: impl Iterator<Item = T>) -> impl Iterator<Item = Vec<T>> {
    std::iter::from_fn(move || {
        Some(all.by_ref().take(crate::GROUP).collect::<Vec<T>>()).filter(|group| !group.is_empty())
    })
}
