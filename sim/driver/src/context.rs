//! Contexts, and each thread's stack of them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::account::{self, CONTEXT_BYTES};
use crate::error::{CONTEXT_IS_DESTROYED, Error, INVALID_CONTEXT, OUT_OF_MEMORY, Result, ensure, from_code};
use crate::table::{Handle, Table, lock, serial};

pub struct Context {
    /// A primary context has the same handle each time that it is activated.
    pub handle: Handle,
    pub id: u64,
    pub device: usize,
    pub flags: AtomicU32,
    /// By `CUlimit`.
    pub limits: Mutex<[u64; 7]>,
    /// The ids of the contexts whose memory its kernels may touch.
    pub peers: Mutex<BTreeSet<u64>>,
    /// Whether a kernel of it can be interrupted for another process's work. A restore ends that.
    pub is_preemptible: AtomicBool,
    sticky: AtomicI32,
}

static CONTEXTS: Table<Context> = Table::new();
/// Each green context's primary one. A green context owns nothing but streams, so elsewhere it stands for that.
pub static GREEN: Table<Context> = Table::new();

impl Context {
    pub fn create(handle: Handle, device: usize, flags: u32) -> Result {
        account::take(device, CONTEXT_BYTES, 1)?;
        let context = Self {
            handle,
            id: serial(),
            device,
            flags: flags.into(),
            limits: Mutex::new([1024, 8_650_752, 8 << 20, 2, 2048, 64, 0]),
            peers: Mutex::default(),
            is_preemptible: true.into(),
            sticky: AtomicI32::new(0),
        };
        CONTEXTS.insert(handle, Arc::new(context));
        Ok(())
    }

    pub fn get(handle: Handle) -> Result<Arc<Self>> {
        ensure(handle != 0, INVALID_CONTEXT)?;
        CONTEXTS.get(handle).or_else(|_| GREEN.get(handle)).map_err(|_| CONTEXT_IS_DESTROYED)
    }

    /// The calling thread's context, even if it has faulted.
    pub fn current_even_if_faulted() -> Result<Arc<Self>> {
        Self::get(top())
    }

    /// The calling thread's context, or the error that its work has met.
    pub fn current() -> Result<Arc<Self>> {
        let context = Self::current_even_if_faulted()?;
        context.health().map(|()| context)
    }

    /// The context of a handle, where null means the calling thread's.
    pub fn given_or_current(handle: Handle) -> Result<Arc<Self>> {
        Self::get(if handle == 0 { top() } else { handle })
    }

    pub fn health(&self) -> Result {
        from_code(self.sticky.load(SeqCst))
    }

    /// Makes every later call in this context fail with the first error that its work met.
    pub fn fault(&self, error: Error) {
        let _ = self.sticky.compare_exchange(0, error.0, SeqCst, SeqCst);
    }

    pub fn reaches(&self, other: &Self) -> bool {
        self.id == other.id || lock(&self.peers).contains(&other.id)
    }

    /// Ends it, and returns whether this call has done so. What belongs to it is the caller's to free.
    pub fn end(&self) -> bool {
        if CONTEXTS.remove(self.handle).is_err() {
            return false;
        }
        self.fault(CONTEXT_IS_DESTROYED);
        GREEN.retain(|primary| primary.id != self.id);
        account::adjust(self.device, |usage| {
            usage.private -= CONTEXT_BYTES;
            usage.contexts -= 1;
        });
        true
    }
}

/// `handle` if it is that of a green context, and null otherwise.
pub fn green(handle: Handle) -> Handle {
    GREEN.get(handle).map_or(0, |_| handle)
}

/// What a restore does to the contexts that exist.
pub fn lose_preemption() {
    CONTEXTS.filter(|_| true).iter().for_each(|context| context.is_preemptible.store(false, SeqCst));
}

const DEPTH: usize = 256;

thread_local! {
    static STACK: RefCell<(usize, [Handle; DEPTH])> = const { RefCell::new((0, [0; DEPTH])) };
}

/// The handle of the calling thread's context, or null.
pub fn top() -> Handle {
    STACK.with_borrow(|(depth, handles)| handles[..*depth].last().copied().unwrap_or(0))
}

pub fn push(handle: Handle) -> Result {
    STACK.with_borrow_mut(|(depth, handles)| {
        *handles.get_mut(*depth).ok_or(OUT_OF_MEMORY)? = handle;
        *depth += 1;
        Ok(())
    })
}

pub fn pop() -> Option<Handle> {
    STACK.with_borrow_mut(|(depth, handles)| {
        *depth = depth.checked_sub(1)?;
        Some(handles[*depth])
    })
}
