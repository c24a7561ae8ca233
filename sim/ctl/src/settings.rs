//! The `GPUNAP_SIM_*` environment variables that shape the simulated machine.

use std::env;
use std::str::FromStr;

use crate::ledger::MAX_DEVICES;

/// The simulated machine. docs/simulator.md explains each setting.
pub struct Machine {
    /// The number of devices.
    pub devices: usize,
    /// The bytes of each.
    pub memory: u64,
    /// What the sizes and addresses of VMM memory are multiples of.
    pub granule: u64,
    /// As from `cuDriverGetVersion`.
    pub version: i32,
    /// Whether a device takes one process only.
    pub exclusive: bool,
    /// Whether new memory is zeroed.
    pub fresh_is_zero: bool,
    /// Whether the devices say that they are under MPS.
    pub mps: bool,
    /// Whether they say that they are MIG instances.
    pub mig: bool,
}

impl Machine {
    /// What the environment asks for, or a line about the first variable that is malformed.
    pub fn from_environment() -> Result<Self, String> {
        let devices = format!("a number from 0 to {MAX_DEVICES}");
        let partition = choice("GPUNAP_SIM_PARTITION", &["none", "mps", "mig"])?;
        Ok(Self {
            devices: read("GPUNAP_SIM_DEVICES", 1, &devices, |&count| count <= MAX_DEVICES)?,
            memory: read("GPUNAP_SIM_MEMORY", 4 << 30, "a number of bytes, without a unit", |_| true)?,
            granule: read("GPUNAP_SIM_GRANULE", 2 << 20, "a power of two from 65536 to 2097152", |bytes: &u64| {
                bytes.is_power_of_two() && (64 << 10..=2 << 20).contains(bytes)
            })?,
            version: read("GPUNAP_SIM_DRIVER_VERSION", 13000, "a CUDA version such as 13000", |_| true)?,
            exclusive: choice("GPUNAP_SIM_EXCLUSIVE", &["0", "1"])? == "1",
            fresh_is_zero: choice("GPUNAP_SIM_FRESH", &["garbage", "zero"])? == "zero",
            mps: partition == "mps",
            mig: partition == "mig",
        })
    }
}

/// One of `choices`, by default the first.
fn choice(name: &str, choices: &[&str]) -> Result<String, String> {
    read(name, choices[0].into(), &choices.join(" or "), |value: &String| choices.contains(&value.as_str()))
}

fn read<T: FromStr>(name: &str, default: T, wanted: &str, is_valid: impl Fn(&T) -> bool) -> Result<T, String> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(default) };
    let value = text.to_str().and_then(|text| text.parse().ok()).filter(is_valid);
    value.ok_or_else(|| format!("{name} is {text:?}, and should be {wanted}"))
}
