//! Other devices' access to device memory: dma-bufs, and what stands for the kernel's pinning of it.
//!
//! A dma-buf is a socket in which one message lies for ever, which says what memory it is. Like the real one it can be
//! polled, and lives while a descriptor or a pin refers to it.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};

use rustix::net::{RecvFlags, recv};

use crate::abi::{Out, entry_points};
use crate::block::Block;
use crate::error::{INVALID_VALUE, Result, to_code, valid};
use crate::process::Held;
use crate::space::space;
use crate::table::lock;

/// The memory that a pin holds, and the dma-buf if it goes by one.
type Pinned = (Arc<Block>, Option<Held>);

/// Each pin, by the host address at which it shows the memory.
static PINS: Mutex<BTreeMap<usize, Pinned>> = Mutex::new(BTreeMap::new());

/// `NAME OFFSET LEN` for a range within one allocation or mapping.
fn describe(address: u64, len: u64) -> Result<String> {
    let region = space().region(address).cloned().ok_or(INVALID_VALUE)?;
    let (block, offset) = (region.block().ok_or(INVALID_VALUE)?, address - region.start);
    valid(len > 0 && len <= block.len - offset)?;
    Ok(format!("{} {offset} {len}", block.share()?))
}

fn pin(description: &str, dma_buf: Option<Held>) -> Result<usize> {
    let [name, offset, len] = description.split(' ').collect::<Vec<_>>()[..] else { return Err(INVALID_VALUE) };
    let (offset, len) = offset.parse().ok().zip(len.parse().ok()).ok_or(INVALID_VALUE)?;
    let block = Block::open(name)?;
    let window = block.pin().bytes(offset, len) as usize;
    lock(&PINS).insert(window, (block, dma_buf));
    Ok(window)
}

/// Pins the memory that is at `address` now, as a kernel module would, and shows it at a host address.
#[unsafe(no_mangle)]
extern "C" fn gpunap_simulated_pin(window: Out<usize>, address: u64, len: u64) -> i32 {
    to_code(window.set_with(|| pin(&describe(address, len)?, None)))
}

/// The same for the memory of a dma-buf, which must be open.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpunap_simulated_pin_dma_buf(window: Out<usize>, descriptor: i32) -> i32 {
    to_code(window.set_with(|| {
        valid(descriptor >= 0)?;
        // SAFETY: the caller keeps it open during the call.
        let dma_buf = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
        let mut bytes = [0; 128];
        let (len, _) = recv(&dma_buf, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT).map_err(|_| INVALID_VALUE)?;
        pin(&String::from_utf8_lossy(&bytes[..len]), Some(Held::new(dma_buf.into())?))
    }))
}

/// Ends a pin.
#[unsafe(no_mangle)]
extern "C" fn gpunap_simulated_unpin(window: usize) -> i32 {
    to_code(valid(lock(&PINS).remove(&window).is_some()))
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemGetHandleForAddressRange @ 11070: (out: Out<i32>, address: u64, len: u64, kind: u32, flags: u64) {
        const DMA_BUF: u32 = 1;
        valid(kind == DMA_BUF && flags <= 1)?;
        out.set_with(|| {
            let (sender, dma_buf) = UnixDatagram::pair()?;
            sender.send(describe(address, len)?.as_bytes())?;
            Ok(dma_buf.into_raw_fd())
        })
    }
}
