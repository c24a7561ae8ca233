//! The calls that load modules and libraries.

use super::code::{Code, Image, architecture};
use super::handles::{self, Kind};
use super::read;
use crate::call::Call;

/// `CU_LIBRARY_BINARY_IS_PRESERVED`.
const PRESERVED: u32 = 1;

/// Enters what a load has given. `code` gets the call's second argument.
unsafe fn loaded(call: &Call, kind: Kind, code: impl FnOnce(u64) -> Code) {
    if let [place @ 1..=u64::MAX, source @ 1..=u64::MAX] = call.args() {
        architecture();
        // SAFETY: the driver has just written the handle there.
        handles::loaded(unsafe { read(place) }, kind, Image::new(code(source)));
    }
}

/// `cuModuleLoadData(module, image, ...)` and `cuModuleLoadFatBinary`.
pub unsafe fn module(call: &Call) {
    // SAFETY: the driver has accepted the image.
    unsafe { loaded(call, Kind::Bound, |image| Code::given(image, false)) }
}

/// `cuModuleLoad(module, path)`.
pub unsafe fn module_file(call: &Call) {
    // SAFETY: the driver has accepted the path.
    unsafe { loaded(call, Kind::Bound, |path| Code::in_file(path)) }
}

/// `cuLibraryLoadData(library, image, JIT options, their values, their number, options, values, number)`.
pub unsafe fn library(call: &Call) {
    let [.., options, values, count] = call.args::<8>();
    // SAFETY: the driver has read both lists, and accepted the image.
    unsafe {
        let preserves =
            |index: u64| read::<u32>(options + 4 * index) == PRESERVED && read::<u64>(values + 8 * index) != 0;
        let is_preserved = options != 0 && values != 0 && (0..u64::from(count as u32)).any(preserves);
        loaded(call, Kind::Free, |image| Code::given(image, is_preserved));
    }
}

/// `cuLibraryLoadFromFile(library, path, ...)`.
pub unsafe fn library_file(call: &Call) {
    // SAFETY: the driver has accepted the path.
    unsafe { loaded(call, Kind::Free, |path| Code::in_file(path)) }
}
