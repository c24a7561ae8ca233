//! Opaque handles, and the objects that they stand for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{INVALID_HANDLE, Result};

/// A `CUcontext`, `CUstream` or the like. It points at nothing, and is never reused, so a stale one is an error.
pub type Handle = u64;

/// A number that is greater than every earlier one in this process.
pub fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::SeqCst)
}

pub fn new_handle() -> Handle {
    0x0100_0000_0000 + serial() * 16
}

/// Locks a mutex, also after a panic that an entry point turned into an error.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Table<T>(Mutex<BTreeMap<Handle, Arc<T>>>);

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, object: T) -> Handle {
        let handle = new_handle();
        self.insert(handle, Arc::new(object));
        handle
    }

    pub fn insert(&self, handle: Handle, object: Arc<T>) {
        lock(&self.0).insert(handle, object);
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        lock(&self.0).get(&handle).cloned().ok_or(INVALID_HANDLE)
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        lock(&self.0).remove(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        lock(&self.0).retain(|_, object| keep(object));
    }

    pub fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        lock(&self.0).values().filter(|object| wanted(object)).cloned().collect()
    }

    pub fn handles(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        lock(&self.0).iter().filter(|(_, object)| wanted(object)).map(|(&handle, _)| handle).collect()
    }

    /// The handle of the first object that is `wanted`, which is created if there is none.
    pub fn find_or_add(&self, wanted: impl Fn(&T) -> bool, create: impl FnOnce() -> T) -> Handle {
        let mut objects = lock(&self.0);
        if let Some((&handle, _)) = objects.iter().find(|(_, object)| wanted(object)) {
            return handle;
        }
        let handle = new_handle();
        objects.insert(handle, Arc::new(create()));
        handle
    }
}
