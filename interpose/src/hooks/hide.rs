//! `GPUNAP_HIDE`: the devices deny abilities whose use would rule a snapshot out. Libraries then do without.

use std::sync::OnceLock;

use gpunap_driver::{Properties, code};

use super::give;
use crate::call::Call;

const POOL_HANDLE_TYPES: i32 = 119;
const FABRIC: i32 = 128;
const MULTICAST: i32 = 132;
const MULTICAST_ENDPOINTS: i32 = 154;
/// What else a device says about logical endpoints, which are part of the fabric.
const ENDPOINTS: [i32; 4] = [153, 155, 156, 158];

/// What is hidden.
#[derive(Clone, Copy)]
pub(super) struct Hidden {
    pub multicast: bool,
    pub fabric: bool,
}

pub(super) fn hidden() -> Hidden {
    static HIDDEN: OnceLock<Hidden> = OnceLock::new();
    *HIDDEN.get_or_init(|| {
        let list = std::env::var("GPUNAP_HIDE").unwrap_or_default();
        let has = |name| list.split(',').any(|word| word.trim() == name);
        Hidden { multicast: has("multicast"), fabric: has("fabric") }
    })
}

/// Whether these handle types include one that is hidden.
pub(super) fn hides_any(handle_types: u32) -> bool {
    handle_types & Properties::FABRIC != 0 && hidden().fabric
}

/// `cuDeviceGetAttribute(value, attribute, device)`.
pub unsafe fn attribute(call: &Call) -> i32 {
    let (result, [place, attribute], Hidden { multicast, fabric }) = (call.forward(), call.args(), hidden());
    let denied = match attribute as i32 {
        POOL_HANDLE_TYPES if fabric => Properties::FABRIC,
        MULTICAST | MULTICAST_ENDPOINTS if multicast => u32::MAX,
        which if fabric && ([FABRIC, MULTICAST_ENDPOINTS].contains(&which) || ENDPOINTS.contains(&which)) => u32::MAX,
        _ => return result,
    };
    match result {
        // SAFETY: the driver has just written an int there.
        code::SUCCESS => unsafe { give(place, (place as *const u32).read_unaligned() & !denied) },
        failure => failure,
    }
}

/// `cuMulticastGetGranularity(granularity, properties, option)`.
pub unsafe fn multicast_granularity(call: &Call) -> i32 {
    if hidden().multicast { code::NOT_SUPPORTED } else { call.forward() }
}

/// `cuMemPoolCreate(pool, properties)`.
pub unsafe fn create_pool(call: &Call) -> i32 {
    // SAFETY: the application's properties, which start with the kind of memory and its handle types.
    match unsafe { (call.args::<2>()[1] as *const [u32; 2]).as_ref() } {
        Some(&[_, handle_types]) if hides_any(handle_types) => code::NOT_SUPPORTED,
        _ => call.forward(),
    }
}
