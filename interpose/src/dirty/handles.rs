//! From the handle in a launch to its kernel. The driver reuses handles, so each is forgotten before it can.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpunap_driver::sys::{self, Handle};
use gpunap_driver::{Context, code};
use gpunap_shadow::{Tier, limits};

use super::code::Image;
use super::kernel::{Kernel, Verdict};
use super::{journal, read};
use crate::call::Call;
use crate::lock;

/// The driver has each thing twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A `CUmodule` or `CUfunction`, which ends with its context.
    Bound,
    /// A `CUlibrary` or `CUkernel`.
    Free,
}

#[derive(Clone)]
struct Entry {
    kind: Kind,
    context: Option<Context>,
    /// `None` if gpunap has not seen where it came from.
    image: Option<Arc<Image>>,
}

impl Entry {
    fn new(kind: Kind, image: Option<Arc<Image>>) -> Self {
        let context = (kind == Kind::Bound).then(Context::current).flatten().map(|(context, _)| context);
        Self { kind, context, image }
    }

    fn is_of(&self, image: Option<&Arc<Image>>) -> bool {
        self.image.as_ref().map(Arc::as_ptr) == image.map(Arc::as_ptr)
    }
}

struct Handles {
    /// Modules and libraries.
    owners: BTreeMap<Handle, Entry>,
    /// Functions and kernels, and what the driver has said about those that were launched.
    functions: BTreeMap<Handle, (Entry, Option<Arc<Kernel>>)>,
}

static HANDLES: Mutex<Handles> = Mutex::new(Handles { owners: BTreeMap::new(), functions: BTreeMap::new() });

fn forget(is_gone: impl Fn(&Entry) -> bool) {
    let mut handles = lock(&HANDLES);
    handles.owners.retain(|_, entry| !is_gone(entry));
    handles.functions.retain(|_, (entry, _)| !is_gone(entry) && entry.image.is_some());
    drop(handles);
    journal::forget_kernels();
}

/// Enters a new module or library.
pub(super) fn loaded(handle: Handle, kind: Kind, image: Arc<Image>) {
    let entry = Entry::new(kind, Some(image));
    let old = lock(&HANDLES).owners.insert(handle, entry);
    if let Some(old) = old {
        forget(|entry| entry.is_of(old.image.as_ref()));
    }
}

/// Before `cuModuleUnload(module)` and `cuLibraryUnload(library)`.
pub fn unload(call: &Call) {
    let image = lock(&HANDLES).owners.get(&(call.args::<1>()[0] as Handle)).and_then(|entry| entry.image.clone());
    forget(|entry| entry.is_of(image.as_ref()));
}

/// Forgets the modules and functions of a context that is gone.
pub fn context_ended(context: Context) {
    forget(|entry| entry.kind == Kind::Bound && entry.context.is_none_or(|own| own == context));
}

/// The image of a module or library, which is entered now if its loading was not seen.
fn image_of(owner: Handle, kind: Kind) -> Option<Arc<Image>> {
    let known = lock(&HANDLES).owners.get(&owner).map(|entry| entry.image.clone());
    known.unwrap_or_else(|| {
        let entry = Entry::new(kind, Some(Image::unseen()));
        lock(&HANDLES).owners.entry(owner).or_insert(entry).image.clone()
    })
}

/// Enters the `count` functions or kernels at `place`.
///
/// # Safety
/// The driver must have just written them.
unsafe fn resolved(place: u64, count: u32, kind: Kind, image: Option<Arc<Image>>) {
    for index in (0..u64::from(count)).filter(|_| place != 0) {
        // SAFETY: the caller vouches for the place.
        let handle = unsafe { read(place + 8 * index) };
        let is_same = |(entry, _): &(Entry, _)| entry.kind == kind && entry.is_of(image.as_ref());
        if !lock(&HANDLES).functions.get(&handle).is_some_and(is_same) {
            let entry = Entry::new(kind, image.clone());
            let old = lock(&HANDLES).functions.insert(handle, (entry, None));
            if old.is_some() {
                journal::forget_kernels();
            }
        }
    }
}

/// `cuModuleGetFunction(function, module, name)`.
pub unsafe fn module_function(call: &Call) {
    let [place, module] = call.args();
    // SAFETY: the call has succeeded.
    unsafe { resolved(place, 1, Kind::Bound, image_of(module as Handle, Kind::Bound)) }
}

/// `cuLibraryGetKernel(kernel, library, name)`.
pub unsafe fn library_kernel(call: &Call) {
    let [place, library] = call.args();
    // SAFETY: the call has succeeded.
    unsafe { resolved(place, 1, Kind::Free, image_of(library as Handle, Kind::Free)) }
}

/// `cuKernelGetFunction(function, kernel)`.
pub unsafe fn kernel_function(call: &Call) {
    let [place, kernel] = call.args();
    let image = lock(&HANDLES).functions.get(&(kernel as Handle)).and_then(|(entry, _)| entry.image.clone());
    // SAFETY: the call has succeeded.
    unsafe { resolved(place, 1, Kind::Bound, image) }
}

/// `cuLibraryGetModule(module, library)`.
pub unsafe fn library_module(call: &Call) {
    if let [place @ 1..=u64::MAX, library] = call.args() {
        let entry = Entry::new(Kind::Bound, image_of(library as Handle, Kind::Free));
        // SAFETY: the call has succeeded.
        lock(&HANDLES).owners.insert(unsafe { read(place) }, entry);
    }
}

/// `cuModuleEnumerateFunctions(functions, room, module)`.
pub unsafe fn module_functions(call: &Call) {
    let ([place, room, module], mut count) = (call.args(), 0);
    // SAFETY: the driver has accepted the module, and written as many functions as it has and there was room for.
    unsafe {
        if sys::cuModuleGetFunctionCount(&mut count, module as Handle).is_ok() {
            resolved(place, count.min(room as u32), Kind::Bound, image_of(module as Handle, Kind::Bound));
        }
    }
}

/// `cuLibraryEnumerateKernels(kernels, room, library)`.
pub unsafe fn library_kernels(call: &Call) {
    let ([place, room, library], mut count) = (call.args(), 0);
    // SAFETY: the driver has accepted the library, and written as many kernels as it has and there was room for.
    unsafe {
        if sys::cuLibraryGetKernelCount(&mut count, library as Handle).is_ok() {
            resolved(place, count.min(room as u32), Kind::Free, image_of(library as Handle, Kind::Free));
        }
    }
}

/// Whether a function or kernel handle has been seen.
pub(super) fn is_known(handle: Handle) -> bool {
    lock(&HANDLES).functions.contains_key(&handle)
}

/// The kernel behind a function or kernel handle. The driver is asked once, in ways that a capture allows.
///
/// # Safety
/// The driver must have just accepted the handle.
#[cold]
pub(super) unsafe fn kernel(handle: Handle) -> Arc<Kernel> {
    let seen = match lock(&HANDLES).functions.get(&handle) {
        Some((_, Some(kernel))) => return kernel.clone(),
        other => other.map(|(entry, _)| entry.clone()),
    };
    let kinds = [Kind::Bound, Kind::Free].into_iter().filter(|&kind| seen.as_ref().is_none_or(|it| it.kind == kind));
    // SAFETY: the caller vouches for the handle. The driver refuses one of the other kind.
    let described = kinds.into_iter().find_map(|kind| Some((kind, unsafe { describe(handle, kind) }?)));
    let Some((kind, kernel)) = described else {
        let kernel = Kernel::new("kernels without a name".into(), Vec::new());
        let _ = kernel.verdict.set(Verdict::unproved(Tier::Unknown, "the driver does not tell their parameters"));
        return Arc::new(kernel);
    };
    // SAFETY: as above.
    let image = seen.and_then(|entry| entry.image).or_else(|| unsafe { owner_of(handle, kind) });
    // SAFETY: a kernel of it has just been accepted, so it is loaded.
    let kernel = unsafe { image.clone().unwrap_or_else(Image::unseen).adopt(kernel) };
    let entry = Entry::new(kind, image);
    lock(&HANDLES).functions.insert(handle, (entry, Some(kernel.clone())));
    kernel
}

/// # Safety
/// `handle` must be a live function or kernel, as `kind` says.
unsafe fn owner_of(handle: Handle, kind: Kind) -> Option<Arc<Image>> {
    let mut owner = 0;
    let ask = if kind == Kind::Bound { sys::cuFuncGetModule } else { sys::cuKernelGetLibrary };
    // SAFETY: the caller vouches for the handle, and the place is valid.
    unsafe { ask(&mut owner, handle) }.ok()?;
    lock(&HANDLES).owners.get(&owner)?.image.clone()
}

/// # Safety
/// `handle` must be a live function or kernel.
unsafe fn describe(handle: Handle, kind: Kind) -> Option<Kernel> {
    let get_name = if kind == Kind::Bound { sys::cuFuncGetName } else { sys::cuKernelGetName };
    let get_param = if kind == Kind::Bound { sys::cuFuncGetParamInfo } else { sys::cuKernelGetParamInfo };
    let mut params: Vec<Range<usize>> = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the caller vouches for the handle, and the places are valid.
        match unsafe { get_param(handle, params.len(), &mut offset, &mut size) } {
            Ok(()) if params.len() < limits::PARAM_BYTES => {
                params.push(offset..offset.checked_add(size).filter(|&end| end <= limits::PARAM_BYTES)?);
            }
            // This is how the driver says that there are no more.
            Err(error) if error.code == code::INVALID_VALUE => break,
            _ => return None,
        }
    }
    let mut name = std::ptr::null();
    // SAFETY: as above.
    unsafe { get_name(&mut name, handle) }.ok().filter(|()| !name.is_null())?;
    // SAFETY: the driver's C string, which lives as long as the kernel.
    Some(Kernel::new(unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned(), params))
}
