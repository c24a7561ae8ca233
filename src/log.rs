//! Where the `tracing` events of the command and the keeper go.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use gpunap_control::{Kind, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::libraries;

const VARIABLE: &str = "GPUNAP_LOG";
/// A keeper's log that has grown past this becomes the older one.
const LARGEST: u64 = 4 << 20;

/// The filter that the variable gives, or else this level.
fn filter(level: LevelFilter) -> Result<Targets> {
    let Some(text) = std::env::var(VARIABLE).ok().filter(|text| !text.trim().is_empty()) else {
        return Ok(Targets::new().with_default(level));
    };
    let text = text.replace(' ', "");
    // A word that is no level would be taken for a module, and log nothing.
    let is_known = |targets: &Targets| targets.iter().all(|(module, _)| module.starts_with("gpunap"));
    let targets = text.parse().ok().filter(is_known).ok_or_else(|| {
        Kind::Failed.because(format_args!("{VARIABLE} is {text:?}; write it like debug or info,gpunap_control=trace"))
    })?;
    let default = targets.default_level().unwrap_or(LevelFilter::OFF);
    Ok(targets.with_default(default.max(level)))
}

fn start(filter: Targets, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let _ = tracing_subscriber::registry()
        .with(filter)
        // The HTTP libraries' events can hold credentials.
        .with(filter_fn(|event| event.target().starts_with("gpunap")))
        .with(tracing_subscriber::fmt::layer().with_writer(writer))
        .try_init();
}

/// Logs on standard error, if the variable or `-v` ask for it.
pub fn to_stderr(verbosity: u8) -> Result<()> {
    let levels = [LevelFilter::OFF, LevelFilter::INFO, LevelFilter::DEBUG];
    start(filter(levels.get(usize::from(verbosity)).copied().unwrap_or(LevelFilter::TRACE))?, std::io::stderr);
    Ok(())
}

/// Logs to the file that all keepers of this user share, and returns its path.
pub fn to_keeper_file() -> Option<PathBuf> {
    let path = libraries::home().ok()?.join("keeper.log");
    let file = path.clone();
    start(filter(LevelFilter::INFO).ok()?, move || open(&file));
    Some(path)
}

/// Opened for each line, because any keeper may have moved it.
fn open(path: &Path) -> Box<dyn Write> {
    if path.metadata().is_ok_and(|file| file.len() > LARGEST) {
        let _ = std::fs::rename(path, path.with_extension("log.1"));
    }
    match File::options().create(true).append(true).open(path) {
        Ok(mut file) => {
            let _ = write!(file, "{} ", std::process::id());
            Box::new(file)
        }
        Err(_) => Box::new(std::io::sink()),
    }
}
