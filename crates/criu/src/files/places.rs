//! What a file's place says about it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Pid;

pub(super) const SHARED_MEMORY: &str = "/dev/shm";
/// The file that only a replica has. It holds the replica's id.
pub const REPLICA_MARK: &str = "/dev/shm/gpunap-replica";

/// The folders that a reboot or a scheduler empties.
pub(crate) struct Temporary(Vec<PathBuf>);

impl Temporary {
    pub fn of(root: Pid) -> Self {
        let named = gpunap_os::process::variable(root as u32, "TMPDIR").filter(|path| path.starts_with('/'));
        let folders = [SHARED_MEMORY, "/tmp", "/var/tmp", "/var/spool", "/run"].into_iter().chain(named.as_deref());
        Self(folders.filter_map(|folder| Path::new(folder).canonicalize().ok()).collect())
    }

    pub fn holds(&self, path: &Path) -> bool {
        self.0.iter().any(|folder| path.starts_with(folder))
    }
}

/// Whether this is where `shm_open` and `sem_open` put their files.
pub(crate) fn is_shared_memory(path: &Path) -> bool {
    path.parent() == Some(Path::new(SHARED_MEMORY))
}

/// Whether this lies where compilers keep what they have made for a job.
pub(crate) fn is_cached(path: &Path) -> bool {
    const WORDS: [&[u8]; 5] = [b"cache", b"Cache", b".triton", b"torchinductor", b"torch_extensions"];
    let folders = path.parent().unwrap_or(path).as_os_str().as_bytes();
    WORDS.iter().any(|word| folders.windows(word.len()).any(|part| part == *word))
}

/// Whether this is part of an installed package, which is of no use without its files that are not open.
pub(crate) fn is_installed(path: &Path) -> bool {
    const SYSTEM: [&str; 7] = ["/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/nix/store"];
    path.iter().any(|part| part == "site-packages" || part == "dist-packages")
        || SYSTEM.iter().any(|folder| path.starts_with(folder)) && !is_cached(path)
}

/// The files and folders that the user wants left as they are.
#[derive(Default)]
pub(crate) struct Exempt(Vec<PathBuf>);

impl Exempt {
    /// The job's paths have no symbolic links, so these are resolved as far as they exist.
    pub fn new(paths: &[PathBuf]) -> Self {
        let resolve = |path: &PathBuf| {
            let path = std::path::absolute(path).ok()?;
            path.ancestors().find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)))
        };
        Self(paths.iter().filter_map(resolve).collect())
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.0
    }

    /// Whether the user has named this very file, and not only a folder above it.
    pub fn names(&self, path: &Path) -> bool {
        self.0.iter().any(|exempt| exempt == path)
    }

    pub fn holds(&self, path: &Path) -> bool {
        self.0.iter().any(|exempt| path.starts_with(exempt))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_is_no_installed_package() {
        for (path, cached, installed) in [
            ("/home/a/.triton/cache/X/launcher.so", true, false),
            ("/usr/src/app/.cache/kernel.so", true, false),
            ("/usr/lib/libc.so.6", false, true),
            ("/tmp/venv/lib/site-packages/torch/_C.so", false, true),
            ("/etc/ld.so.cache", false, false),
        ] {
            assert_eq!((is_cached(path.as_ref()), is_installed(path.as_ref())), (cached, installed), "{path}");
        }
    }

    #[test]
    fn an_exempt_path_need_not_exist_and_may_lead_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let real = folder.path().canonicalize().unwrap();
        std::os::unix::fs::symlink(&real, real.join("link")).unwrap();
        let exempt = Exempt::new(&[real.join("link/runs")]);
        assert!(exempt.holds(&real.join("runs")) && exempt.holds(&real.join("runs/1/log")));
        assert!(!exempt.holds(&real.join("runs2")));
    }
}
