//! A limit on host memory.

use std::path::PathBuf;

use super::{Job, PATIENCE, World, poll, programs};

/// A new memory cgroup below this process's own.
pub struct Cgroup {
    folder: PathBuf,
    limit_file: &'static str,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
        let path_after = |mark| own.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let (parent, limit_file) = match path_after(":memory:") {
            Some(path) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
            None => (format!("/sys/fs/cgroup{}", path_after("0::").unwrap()), "memory.max"),
        };
        let folder = PathBuf::from(format!("{parent}/gpunap-e2e-{}-{name}", std::process::id()));
        std::fs::create_dir(&folder).expect("a cgroup of our own");
        Self { folder, limit_file }
    }

    pub fn limit(&self, bytes: u64) {
        std::fs::write(self.folder.join(self.limit_file), bytes.to_string()).expect("a memory controller");
    }

    /// Sets the limit so that a process in it can take this much more.
    pub fn leave(&self, pid: u32, bytes: u64) {
        const AMPLE: u64 = 4 << 30;
        self.limit(AMPLE);
        self.limit(AMPLE - gpunap_os::memory::available_to(pid) + bytes);
    }

    /// Starts a puppet in it, with these options of `gpunap run`.
    pub fn puppet(&self, world: &World, options: &str) -> Job {
        let (inner, mut shell) = (world.under_with(options, programs::puppet()), world.bare("sh"));
        shell.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]).arg(&self.folder);
        world.start(shell.arg(inner.get_program()).args(inner.get_args())).ready("")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // The keeper lingers in it.
        poll(PATIENCE, || std::fs::remove_dir(&self.folder).ok());
    }
}
