//! The code of modules and libraries, kept from their loading until a kernel of theirs is launched.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, OnceLock};

use gpunap_driver::{Device, attribute};
use gpunap_shadow::{Error, ImageLen, Module, Tier, image_len, limits};

use super::kernel::{BUDGET, Kernel, Stored, Verdict};
use super::{read, switches, worker};
use crate::lock;

const NOT_KEPT: &str = "its code was not kept, since tracking had stood down; --dirty=verified keeps it";

/// The code of a module or library.
pub enum Code {
    /// At an address that stays valid for as long as its kernels can be launched.
    Preserved(u64),
    Stored(Arc<Stored>),
    /// There is no use in analysing it.
    Closed(Tier, String),
}

/// A module or library.
pub struct Image(Mutex<(Code, BTreeMap<String, Arc<Kernel>>)>);

impl Image {
    pub fn new(code: Code) -> Arc<Self> {
        Arc::new(Self(Mutex::new((code, BTreeMap::new()))))
    }

    /// One whose loading gpunap has not seen.
    pub fn unseen() -> Arc<Self> {
        Self::new(Code::Closed(Tier::Guessed, "its module was loaded through the driver's private tables".into()))
    }

    /// The image's own record of `kernel`, whose analysis starts now if it is new.
    ///
    /// # Safety
    /// The image must be loaded, and [`architecture`] must have been asked before.
    pub unsafe fn adopt(&self, kernel: Kernel) -> Arc<Kernel> {
        let (code, kernels) = &mut *lock(&self.0);
        if let Some(known) = kernels.get(&kernel.name).filter(|known| known.params().eq(kernel.params())) {
            return known.clone();
        }
        if let Code::Preserved(address) = *code {
            // SAFETY: it is loaded, so the application still preserves it.
            *code = unsafe { Code::at(address) };
        }
        let kernel = Arc::new(kernel);
        match code {
            Code::Stored(code) => worker::analyse(kernel.clone(), code.clone()),
            Code::Closed(tier, reason) => _ = kernel.verdict.set(Verdict::unproved(*tier, reason)),
            Code::Preserved(_) => {}
        }
        kernels.insert(kernel.name.clone(), kernel.clone());
        kernel
    }
}

/// The GPUs' version, such as 90. If they differ it is 0, for which no entry of a fatbin is the code that runs.
pub fn architecture() -> u32 {
    static FOUND: OnceLock<u32> = OnceLock::new();
    let of = |device: Device| {
        let part = |which| device.attribute(which).ok();
        Some((part(attribute::CAPABILITY_MAJOR)? * 10 + part(attribute::CAPABILITY_MINOR)?) as u32)
    };
    FOUND.get().copied().unwrap_or_else(|| {
        let Ok(devices) = Device::all() else { return 0 };
        let common = devices.into_iter().map(of).reduce(|a, b| a.filter(|_| a == b)).flatten();
        *FOUND.get_or_init(|| common.unwrap_or(0))
    })
}

impl Code {
    fn guessed(reason: &str) -> Self {
        Self::Closed(Tier::Guessed, reason.into())
    }

    fn of(image: &[u8]) -> Self {
        let sm = architecture();
        match Module::capture(image, Some(sm)) {
            Ok(module) if module.is_what_runs(sm) => match Stored::new(module, sm) {
                Some(stored) => Self::Stored(Arc::new(stored)),
                None => Self::guessed("the process has loaded more PTX than gpunap keeps"),
            },
            Ok(_) => Self::guessed("the device runs code built for another architecture than the PTX"),
            Err(error) => {
                Self::Closed(if error == Error::NoPtx { Tier::Guessed } else { Tier::Unknown }, error.to_string())
            }
        }
    }

    /// # Safety
    /// The driver must have accepted the image at `address`, and it must still be there.
    unsafe fn at(address: u64) -> Self {
        // SAFETY: `image_len` asks for no byte that a well-formed image lacks.
        let first = |len| unsafe { std::slice::from_raw_parts(address as *const u8, len) };
        let mut seen = 0;
        loop {
            match image_len(first(seen)) {
                ImageLen::Need(more) if more > seen => seen = more,
                ImageLen::Known(len) => return Self::of(first(len)),
                ImageLen::Text => {
                    // SAFETY: text ends with a NUL.
                    return Self::of(first(unsafe { libc::strnlen(address as _, limits::PTX_BYTES + 1) }));
                }
                _ => return Self::guessed("its module has a form that gpunap does not read"),
            }
        }
    }

    /// As [`Self::at`], but the image may be the CUDA runtime's wrapper. What that wraps is not even touched yet if
    /// it `is_preserved`: a framework loads hundreds of them and uses a few.
    pub unsafe fn given(address: u64, is_preserved: bool) -> Self {
        const WRAPPER: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
        // SAFETY: the magic number holds no NUL, so an image that has matched so far has another byte. A wrapper is
        // `{int magic; int version; const void *data; ...}`.
        unsafe {
            let copy = |address| if switches::has_stood_down() { Self::guessed(NOT_KEPT) } else { Self::at(address) };
            if !(address..).zip(WRAPPER).all(|(at, byte)| read::<u8>(at) == byte) {
                return copy(address);
            }
            match (read::<u32>(address + 4), read::<u64>(address + 8)) {
                (1, data @ 1..) if is_preserved => Self::Preserved(data),
                (1, data @ 1..) => copy(data),
                _ => Self::guessed("its module is linked from several others"),
            }
        }
    }

    /// # Safety
    /// `path` must be a C string.
    pub unsafe fn in_file(path: u64) -> Self {
        if switches::has_stood_down() {
            return Self::guessed(NOT_KEPT);
        }
        // SAFETY: the caller vouches for it.
        let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path as _) }.to_bytes());
        let is_fit = std::fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= BUDGET as u64);
        let image = is_fit.then(|| std::fs::read(path).ok()).flatten();
        image.map_or_else(
            || Self::guessed("its module's file is too large, or cannot be read again"),
            |it| Self::of(&it),
        )
    }
}
