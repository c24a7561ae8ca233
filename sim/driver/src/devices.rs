//! Which of the host's devices each ordinal of this process stands for.
//!
//! The rest of the driver goes by ordinals. Devices that the process does not see have those after the visible ones,
//! because it may import their memory.

use std::sync::Mutex;

use crate::error::{INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, Result, ensure, valid};
use crate::settings::settings;
use crate::table::lock;

struct Order {
    on_host: Vec<usize>,
    visible: usize,
}

static ORDER: Mutex<Order> = Mutex::new(Order { on_host: Vec::new(), visible: 0 });

/// Reads `CUDA_VISIBLE_DEVICES`. A machine with one device ignores it, since it is then meant for real GPUs.
pub fn choose() -> Result {
    let count = settings()?.devices;
    let mut on_host: Vec<usize> = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) if count > 1 => list.split(',').map_while(|name| named(name.trim(), count)).collect(),
        _ => (0..count).collect(),
    };
    let (visible, hidden): (_, Vec<_>) = (on_host.len(), (0..count).filter(|it| !on_host.contains(it)).collect());
    ensure(visible > 0, NO_DEVICE)?;
    ensure(visible + hidden.len() == count, INVALID_DEVICE)?;
    on_host.extend(hidden);
    *lock(&ORDER) = Order { on_host, visible };
    Ok(())
}

/// The host's device with this number, or the only one whose UUID starts so.
fn named(name: &str, count: usize) -> Option<usize> {
    let Some(start) = name.strip_prefix("GPU-").map(|hex| hex.replace('-', "")) else {
        return name.parse().ok().filter(|&number| number < count);
    };
    let mut alike = (0..count).filter(|&it| format!("{:032x}", u128::from_be_bytes(uuid(it))).starts_with(&start));
    alike.next().filter(|_| alike.next().is_none())
}

/// How many devices the process sees.
pub fn visible() -> usize {
    lock(&ORDER).visible
}

/// Checks a `CUdevice`.
pub fn device(ordinal: i32) -> Result<usize> {
    usize::try_from(ordinal).ok().filter(|&device| device < visible()).ok_or(INVALID_DEVICE)
}

/// The host's number for a device.
pub fn on_host(device: usize) -> usize {
    lock(&ORDER).on_host.get(device).copied().unwrap_or(device)
}

/// Undoes [`on_host`].
pub fn from_host(number: usize) -> Result<usize> {
    lock(&ORDER).on_host.iter().position(|&it| it == number).ok_or(INVALID_VALUE)
}

/// The UUID of the host's device with this number.
pub fn uuid(number: usize) -> [u8; 16] {
    let mut uuid = *b"gpunap-sim-gpu-0";
    uuid[15] += number as u8;
    uuid
}

/// Where a restore puts each device of the host: four bits for each, its old number XOR its new one.
#[derive(Clone, Copy)]
pub struct Moves(pub u64);

impl Moves {
    /// From a device map, which has to be empty or name every device of the host once on each side.
    pub fn new(pairs: &[[[u8; 16]; 2]]) -> Result<Self> {
        let count = settings()?.devices;
        valid(pairs.is_empty() || pairs.len() == count)?;
        let number = |id| (0..count).find(|&it| uuid(it) == id).ok_or(INVALID_VALUE);
        let (mut moves, mut left, mut taken) = (0, 0u32, 0u32);
        for &[old, new] in pairs {
            let (old, new) = (number(old)?, number(new)?);
            (moves, left, taken) = (moves | ((old ^ new) as u64) << (4 * old), left | 1 << old, taken | 1 << new);
        }
        valid([left, taken].iter().all(|side| side.count_ones() as usize == pairs.len())).map(|()| Self(moves))
    }

    /// Moves this process, which is off the devices.
    pub fn apply(self) {
        lock(&ORDER).on_host.iter_mut().for_each(|number| *number ^= (self.0 >> (4 * *number)) as usize & 15);
    }
}
