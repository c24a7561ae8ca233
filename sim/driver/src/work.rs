//! What a stream can hold, and what that does when it runs.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::context::Context;
use crate::error::{Result, UNKNOWN, to_code};
use crate::module::Launch;
use crate::signal::Signal;
use crate::space::{Agent, space};
use crate::table::Handle;
use crate::view::Memory;
pub use crate::view::{Side, Word};
use crate::{preemption, process};

pub type HostFunction = unsafe extern "C" fn(*mut c_void);
pub type StreamCallback = unsafe extern "C" fn(Handle, i32, *mut c_void);

#[derive(Clone)]
pub enum Work {
    Copy(Transfer),
    /// Repeats the low `size` bytes of `value`.
    Fill {
        to: Side,
        extent: Extent,
        value: u32,
        size: u64,
    },
    Kernel(Launch),
    Host(HostFunction, usize),
    Callback(StreamCallback, Handle, usize),
    WaitValue {
        word: Word,
        value: u64,
        comparison: u32,
    },
    WriteValue {
        word: Word,
        value: u64,
    },
    /// Runs earlier work of another stream, as far as that can go.
    After(Arc<dyn Fn() -> std::result::Result<(), Stall> + Send + Sync>),
    /// Reaches the record of an IPC event with this number.
    Signal(Signal, u64),
    /// Waits for that.
    Await(Signal, u64),
    Timestamp(Arc<OnceLock<Instant>>),
    /// Frees a region, unless it is gone already.
    Free {
        address: u64,
        born: u64,
    },
}

#[derive(Clone)]
pub struct Transfer {
    pub to: Side,
    pub from: Side,
    pub extent: Extent,
    /// What a pageable source held at the call, if `from` points at this copy of it.
    pub staged: Option<Arc<[u8]>>,
}

#[derive(Clone, Copy)]
pub struct Extent {
    /// In bytes.
    pub width: u64,
    pub rows: u64,
    pub slices: u64,
}

impl Extent {
    fn row_starts(self, side: Side) -> impl Iterator<Item = u64> {
        let slices = (0..self.slices).map(move |slice| side.address + slice * side.slice_pitch);
        slices.flat_map(move |start| (0..self.rows).map(move |row| start + row * side.row_pitch))
    }
}

/// Why work cannot finish yet.
#[derive(PartialEq)]
pub enum Stall {
    /// Another thread is running work that comes first.
    Busy,
    /// It waits for a value in memory.
    Waiting,
}

impl Work {
    /// Does the work, unless it has to wait. A failure becomes the context's sticky error.
    pub fn run(&self, context: &Context, stamp: u64) -> std::result::Result<(), Stall> {
        let agent = if matches!(self, Self::Kernel(_)) { Agent::Kernel(context) } else { Agent::CopyEngine };
        let memory = Memory::new(agent, stamp);
        let perform = |memory: &Memory| catch_unwind(AssertUnwindSafe(|| self.perform(memory))).unwrap_or(Err(UNKNOWN));
        let outcome = match *self {
            Self::Callback(function, stream, data) => {
                // SAFETY: the application gave us this function to call with this argument.
                process::callback(|| unsafe { function(stream, to_code(context.health()), data as _) });
                Ok(())
            }
            _ if context.health().is_err() => Ok(()),
            Self::After(ref advance) => return advance(),
            Self::Await(ref signal, record) => return signal.has_reached(record).then_some(()).ok_or(Stall::Waiting),
            Self::WaitValue { word, value, comparison } => match memory.load(word) {
                Ok(seen) if !satisfies(seen, value, word.size, comparison) => return Err(Stall::Waiting),
                other => other.map(drop),
            },
            Self::Kernel(_) => preemption::await_turn(context.device).and_then(|()| perform(&memory)),
            Self::Copy(Transfer { to, .. }) | Self::Fill { to, .. } => {
                memory.for_each_device(to.address).and_then(|views| views.iter().try_for_each(perform))
            }
            _ => perform(&memory),
        };
        outcome.unwrap_or_else(|error| context.fault(error));
        Ok(())
    }

    fn perform(&self, memory: &Memory) -> Result {
        match *self {
            Self::Copy(Transfer { to, from, extent, .. }) => {
                for (target, source) in extent.row_starts(to).zip(extent.row_starts(from)) {
                    memory.copy(Side { address: target, ..to }, Side { address: source, ..from }, extent.width)?;
                }
            }
            Self::Fill { to, extent, value, size } => {
                extent.row_starts(to).try_for_each(|start| memory.fill(start, extent.width, value, size))?;
            }
            Self::Kernel(ref launch) => launch.run(memory)?,
            // SAFETY: the application gave us this function to call with this argument.
            Self::Host(function, data) => process::callback(|| unsafe { function(data as _) }),
            Self::WriteValue { word, value } => memory.store(word, value)?,
            Self::Signal(ref signal, record) => signal.reach(record),
            Self::Timestamp(ref time) => drop(time.set(Instant::now())),
            Self::Free { address, born } => {
                let mut space = space();
                if space.region(address).is_some_and(|region| region.born == born) {
                    space.remove(address);
                }
            }
            Self::Callback(..) | Self::After(_) | Self::Await(..) | Self::WaitValue { .. } => {}
        }
        Ok(())
    }
}

/// `CUstreamWaitValue_flags`.
fn satisfies(seen: u64, value: u64, size: u64, comparison: u32) -> bool {
    let unused = 64 - 8 * size;
    match comparison {
        0 => (seen.wrapping_sub(value) << unused) as i64 >= 0,
        1 => seen == value,
        2 => seen & value != 0,
        _ => !(seen | value) << unused != 0,
    }
}
