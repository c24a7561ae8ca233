//! The `GPUNAP_SIM_*` environment variables, read once.

use std::env;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::OnceLock;

use gpunap_simctl::Machine;

use crate::error::{INVALID_VALUE, Result};

pub struct Settings {
    pub dir: PathBuf,
    machine: Machine,
    /// Whether only devices with neighbouring ordinals have a path to each other.
    chain: bool,
}

impl Settings {
    /// Whether one device can reach the other's memory.
    pub fn has_path(&self, from: usize, to: usize) -> bool {
        !self.chain || from.abs_diff(to) <= 1
    }
}

impl Deref for Settings {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

/// The settings, or `INVALID_VALUE` if one is malformed.
pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    SETTINGS.get_or_init(read).as_ref().map_err(|&error| error)
}

fn read() -> Result<Settings> {
    let dir = match env::var_os("GPUNAP_SIM_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => std::path::absolute(dir)?,
        None => gpunap_simctl::default_dir()?,
    };
    let chain = match env::var("GPUNAP_SIM_LINKS").as_deref() {
        Ok("chain") => true,
        Ok("all" | "") | Err(_) => false,
        Ok(_) => return Err(INVALID_VALUE),
    };
    Ok(Settings { dir, chain, machine: Machine::from_environment().map_err(|_| INVALID_VALUE)? })
}
