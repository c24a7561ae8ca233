//! The `GPUNAP_SIM_*` environment variables, read once.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;

use gpunap_simctl::ledger::MAX_DEVICES;

use crate::error::{INVALID_DEVICE, INVALID_VALUE, Result, valid};

pub struct Settings {
    pub dir: PathBuf,
    pub devices: usize,
    pub memory: u64,
    pub version: i32,
    pub exclusive: bool,
    pub fresh_is_zero: bool,
    pub mps: bool,
    pub mig: bool,
}

/// The settings, or `INVALID_VALUE` if one is malformed.
pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    SETTINGS.get_or_init(read).as_ref().map_err(|&error| error)
}

/// Checks a `CUdevice`.
pub fn device(ordinal: i32) -> Result<usize> {
    let devices = settings()?.devices;
    usize::try_from(ordinal).ok().filter(|&device| device < devices).ok_or(INVALID_DEVICE)
}

pub fn uuid(device: usize) -> [u8; 16] {
    let mut uuid = *b"gpunap-sim-gpu-0";
    uuid[15] += device as u8;
    uuid
}

fn read() -> Result<Settings> {
    let dir = match env::var_os("GPUNAP_SIM_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => std::path::absolute(dir)?,
        None => gpunap_simctl::default_dir()?,
    };
    let devices = parse("GPUNAP_SIM_DEVICES", 1)?;
    let exclusive = parse("GPUNAP_SIM_EXCLUSIVE", 0u8)?;
    let fresh = parse("GPUNAP_SIM_FRESH", String::from("garbage"))?;
    valid(devices <= MAX_DEVICES && exclusive <= 1 && ["garbage", "zero"].contains(&fresh.as_str()))?;
    let partition = parse("GPUNAP_SIM_PARTITION", String::from("none"))?;
    valid(["none", "mps", "mig"].contains(&partition.as_str()))?;
    Ok(Settings {
        dir,
        devices,
        memory: parse("GPUNAP_SIM_MEMORY", 4 << 30)?,
        version: parse("GPUNAP_SIM_DRIVER_VERSION", 13000)?,
        exclusive: exclusive == 1,
        fresh_is_zero: fresh == "zero",
        mps: partition == "mps",
        mig: partition == "mig",
    })
}

fn parse<T: FromStr>(name: &str, default: T) -> Result<T> {
    match env::var_os(name).filter(|value| !value.is_empty()) {
        Some(value) => value.to_str().and_then(|text| text.parse().ok()).ok_or(INVALID_VALUE),
        None => Ok(default),
    }
}
