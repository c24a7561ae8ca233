//! Devices and what they report.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::str::FromStr;

use crate::Result;
use crate::sys::{self, out};

/// The `CUdevice_attribute` values that gpunap reads.
#[allow(missing_docs)]
pub mod attribute {
    pub const TEXTURE_ALIGNMENT: i32 = 14;
    pub const MULTIPROCESSORS: i32 = 16;
    pub const COMPUTE_MODE: i32 = 20;
    pub const MAX_THREADS_PER_MULTIPROCESSOR: i32 = 39;
    pub const CAPABILITY_MAJOR: i32 = 75;
    pub const CAPABILITY_MINOR: i32 = 76;
    pub const VMM: i32 = 102;
    pub const POSIX_DESCRIPTORS: i32 = 103;
    pub const RDMA_WITH_VMM: i32 = 110;
    pub const MPS: i32 = 133;
    pub const DECOMPRESSION_ALGORITHMS: i32 = 136;
}

/// Initialises the driver.
pub fn init() -> Result<()> {
    // SAFETY: takes no pointers.
    unsafe { sys::cuInit(0) }
}

/// The CUDA version that the driver implements, such as 13000.
pub fn version() -> Result<i32> {
    // SAFETY: `out` gives a valid place.
    out(|version| unsafe { sys::cuDriverGetVersion(version) })
}

/// A device, by its ordinal in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device(pub i32);

impl Device {
    /// Every device that this process sees.
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: `out` gives a valid place.
        Ok((0..out(|count| unsafe { sys::cuDeviceGetCount(count) })?).map(Self).collect())
    }

    /// The device with this UUID, if this process sees it.
    pub fn find(uuid: Uuid) -> Result<Option<Self>> {
        Ok(Self::all()?.into_iter().find(|device| device.uuid() == Ok(uuid)))
    }

    /// One of [`attribute`].
    pub fn attribute(self, attribute: i32) -> Result<i32> {
        // SAFETY: `out` gives a valid place.
        out(|value| unsafe { sys::cuDeviceGetAttribute(value, attribute, self.0) })
    }

    /// Whether the driver knows a yes-or-no attribute, and says yes.
    pub fn has(self, attribute: i32) -> bool {
        self.attribute(attribute).is_ok_and(|value| value != 0)
    }

    /// The model name.
    pub fn name(self) -> Result<String> {
        self.text(sys::cuDeviceGetName)
    }

    /// Whether it is a MIG instance. Only its name tells, as in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    pub fn is_mig(self) -> bool {
        self.name().is_ok_and(|name| name.split(' ').any(|word| word == "MIG"))
    }

    /// The identity that all processes agree on.
    pub fn uuid(self) -> Result<Uuid> {
        // SAFETY: `out` gives a valid place.
        out(|uuid| unsafe { sys::cuDeviceGetUuid_v2(uuid, self.0) }).map(Uuid)
    }

    /// The size of its memory.
    pub fn total_memory(self) -> Result<u64> {
        // SAFETY: `out` gives a valid place.
        out(|bytes| unsafe { sys::cuDeviceTotalMem_v2(bytes, self.0) })
    }

    /// The NUMA node that its PCIe slot belongs to, where the system says.
    pub fn numa_node(self) -> Option<u32> {
        let slot = self.text(sys::cuDeviceGetPCIBusId).ok()?.to_lowercase();
        std::fs::read_to_string(format!("/sys/bus/pci/devices/{slot}/numa_node")).ok()?.trim().parse().ok()
    }

    fn text(self, call: unsafe fn(*mut c_char, i32, i32) -> Result<()>) -> Result<String> {
        let mut bytes = [0u8; 256];
        // SAFETY: both callers pass a call that writes at most the given length.
        unsafe { call(bytes.as_mut_ptr().cast(), 255, self.0) }?;
        Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
    }
}

/// A GPU's UUID. Its text form is that of `nvidia-smi -L`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        write!(f, "GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

impl FromStr for Uuid {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let hex = text.trim().trim_start_matches("GPU-").replace('-', "");
        match u128::from_str_radix(&hex, 16) {
            Ok(value) if hex.len() == 32 => Ok(Self(value.to_be_bytes())),
            _ => Err(format!("'{text}' is not a GPU UUID; `nvidia-smi -L` lists them")),
        }
    }
}
