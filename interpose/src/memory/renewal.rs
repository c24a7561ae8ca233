//! Memory of the process's own for buffers that have come back by descriptor.
//!
//! Imported memory cannot be exported, so a buffer that may yet be asked for a fabric handle cannot keep such memory.

use gpunap_driver::{Access, Context, Device, Physical, Reservation, Result, Stream, set_access, unmap};

use super::{Buffer, Memory};

impl Memory {
    /// Does that, while the GPU is idle and no other process has the buffers. One for which the GPU has no room, or
    /// no longer the ability, stays as it is. After a failure, mappings may have to be established again.
    pub fn regain_abilities(&mut self, contexts: &[(Context, Device)]) -> Result<()> {
        let has_lost_some = |buffer: &Buffer| {
            buffer.is_exportable() && !buffer.is_shareable() && buffer.physical().is_ok_and(|it| it.export().is_err())
        };
        for id in self.own().filter(|(_, buffer)| has_lost_some(buffer)).map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(buffer) = self.buffers.get_mut(&id) else { continue };
            let context = contexts.iter().find(|(_, device)| *device == buffer.device);
            let Some(own) = context.and_then(|&(context, _)| copy(buffer, context).ok()) else { continue };
            for (&address, mapping) in self.mappings.iter_mut().filter(|(_, it)| it.buffer == id && it.mapped) {
                unmap(address, mapping.size)?;
                mapping.mapped = false;
            }
            buffer.retire_descriptor();
            let own = buffer.physical.insert(own);
            let mut mappings = self.mappings.iter_mut().filter(|(_, it)| it.buffer == id);
            mappings.try_for_each(|(&address, mapping)| mapping.establish(address, own))?;
        }
        Ok(())
    }
}

fn copy(buffer: &Buffer, context: Context) -> Result<Physical> {
    let (_current, size) = (context.enter()?, buffer.size);
    let (own, window) = (Physical::create(size, &buffer.properties)?, Reservation::new(2 * size)?);
    let [to, from] = [window.address(), window.address() + size];
    let copied = own.map(to, size, 0).and_then(|()| {
        buffer.physical()?.map(from, size, 0)?;
        set_access(to, 2 * size, &[Access::full(buffer.device)])?;
        let stream = Stream::new()?;
        stream.copy(to, from, size).and_then(|()| stream.synchronize())
    });
    let _ = [to, from].map(|address| unmap(address, size));
    copied.map(|()| own)
}
