//! The libraries that the command carries, and where it puts them.
//!
//! Each lies in a folder named by its content. A restored job needs the very file that it ran with, so an upgrade adds
//! a folder and never changes one.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpunap_os::files::private_folder;
use gpunap_protocol::{Kind, Result, socket};

/// A carried library.
pub struct Library {
    /// Its file name, and any others that programs load it by.
    names: &'static [&'static str],
    /// The hash of its content.
    hash: &'static str,
    bytes: &'static [u8],
}

/// `libgpunap.so`.
pub static PRELOAD: Library = Library {
    names: &["libgpunap.so"],
    hash: env!("GPUNAP_PRELOAD_HASH"),
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/libgpunap_preload.so")),
};

/// The simulated driver.
pub static SIM: Library = Library {
    names: &["libcuda.so.1", "libcuda.so"],
    hash: env!("GPUNAP_SIM_HASH"),
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/libcuda_sim.so")),
};

/// The simulated driver's path, unless a setting would make its `cuInit` fail, which could not say why.
pub fn simulated_driver() -> Result<PathBuf> {
    gpunap_simctl::Machine::from_environment().map_err(|reason| Kind::Failed.because(reason))?;
    SIM.path()
}

impl Library {
    /// The library's path. It is written there if it is missing or differs.
    pub fn path(&self) -> Result<PathBuf> {
        let mut causes = Vec::new();
        for home in homes() {
            match self.install(&home) {
                Ok(path) => return Ok(path),
                Err(error) => causes.push(format!("{}: {error}", home.display())),
            }
        }
        let (name, causes) = (self.names[0], causes.join("; "));
        Err(Kind::Failed
            .because(format_args!("cannot install {name} ({causes}); set GPUNAP_HOME to a folder of your own")))
    }

    fn install(&self, home: &Path) -> io::Result<PathBuf> {
        let folder = std::path::absolute(home)?.join("lib").join(self.hash);
        if folder.to_string_lossy().contains([' ', ':']) {
            return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space or a colon"));
        }
        [home, &home.join("lib"), &folder].into_iter().try_for_each(make_private)?;
        let path = folder.join(self.names[0]);
        if fs::read(&path).ok().as_deref() != Some(self.bytes) {
            let draft = folder.join(format!(".{}", std::process::id()));
            let _ = fs::remove_file(&draft);
            let written = fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o500)
                .open(&draft)
                .and_then(|mut file| file.write_all(self.bytes));
            // A link never replaces the file that another command has just installed and a job may have mapped.
            let placed = written.and_then(|()| match fs::hard_link(&draft, &path) {
                Err(_) if fs::read(&path).ok().as_deref() != Some(self.bytes) => fs::rename(&draft, &path),
                _ => Ok(()),
            });
            let _ = fs::remove_file(&draft);
            placed?;
        }
        self.names[1..].iter().for_each(|alias| _ = std::os::unix::fs::symlink(self.names[0], folder.join(alias)));
        Ok(path)
    }
}

/// Makes a folder if it is missing, and fails if another user could write to it.
pub fn make_private(folder: &Path) -> io::Result<()> {
    private_folder(folder)?;
    // The link's owner as well as the folder's: either could swap what is in it.
    let (link, target) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    if [link.uid(), target.uid()].iter().any(|uid| ![0, socket::user()].contains(uid)) || target.mode() & 0o022 != 0 {
        return Err(io::Error::other("others could write there"));
    }
    Ok(())
}

/// The first of those folders that can be used.
pub fn home() -> Result<PathBuf> {
    let home = homes().into_iter().find(|home| make_private(home).is_ok());
    let none = || Kind::Failed.because("gpunap has no folder to write to; set GPUNAP_HOME to one of your own");
    Ok(std::path::absolute(home.ok_or_else(none)?)?)
}

/// Where to try, best first.
fn homes() -> Vec<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(chosen) = set("GPUNAP_HOME") {
        // No shell expands a tilde in quotes or in a unit file.
        let below_home = chosen.strip_prefix("~").ok().zip(set("HOME")).map(|(rest, home)| home.join(rest));
        return vec![below_home.unwrap_or(chosen)];
    }
    let data = set("XDG_DATA_HOME").or_else(|| set("HOME").map(|home| home.join(".local/share")));
    let spare = ["/var/tmp", "/tmp"].map(|folder| PathBuf::from(format!("{folder}/gpunap-{}", socket::user())));
    data.map(|data| data.join("gpunap")).into_iter().chain(spare).collect()
}
