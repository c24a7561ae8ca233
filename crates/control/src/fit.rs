//! Whether a job would fit, for callers that plan which jobs to move. Every operation still checks for itself.

use std::sync::Arc;

use gpunap_protocol::job::{Driver, MemoryRequirement};
use gpunap_protocol::{Kind, Result};

use crate::host::Host;
use crate::room::{Gpus, Shortage};

/// Whether the GPUs have this much free now.
pub fn fits(host: &Arc<dyn Host>, driver: &Driver, needs: &[MemoryRequirement]) -> Result<bool> {
    match (Gpus { host: host.clone(), driver: driver.clone() }).check(needs, None) {
        Ok(()) => Ok(true),
        Err(Shortage::Full(failure)) if failure.kind == Kind::NoGpuMemory => Ok(false),
        Err(Shortage::Full(failure) | Shortage::Claimed(failure)) => Err(failure),
    }
}
