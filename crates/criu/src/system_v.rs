//! System V semaphores, message queues and shared memory, which CRIU saves only with a whole IPC namespace.
//!
//! They belong to no process, and a process needs no descriptor to use one. What shows is who used each last.

use std::collections::HashMap;
use std::time::SystemTime;

use gpunap_os::process::ProcessId;

use crate::error::{Error, Result};
use crate::{Pid, proc, tree};

/// Fails if one of these processes, the root first, uses an object that a restore would not bring back.
pub(crate) fn check(processes: &[Pid]) -> Result<()> {
    if processes.first().is_none_or(|&root| proc::is_apart(root, "ipc")) {
        return Ok(());
    }
    for (table, id, what) in [
        ("sem", "semid", "semaphore set"),
        ("msg", "msqid", "message queue"),
        ("shm", "shmid", "shared memory segment"),
    ] {
        let text = proc::text(format!("/proc/sysvipc/{table}"));
        let mut lines = text.lines().map(str::split_whitespace);
        let heading: Vec<&str> = lines.next().into_iter().flatten().collect();
        for line in lines {
            let row: HashMap<&str, i64> =
                heading.iter().copied().zip(line.map(|word| word.parse().unwrap_or(0))).collect();
            let column = |name: &str| row.get(name).copied().unwrap_or(0);
            // SAFETY: this command takes no further argument. rustix has no System V calls.
            let operators = (0..column("nsems"))
                .map(|number| unsafe { libc::semctl(column(id) as i32, number as i32, libc::GETPID) });
            let mut users =
                ["lspid", "lrpid", "cpid", "lpid"].map(|name| column(name) as Pid).into_iter().chain(operators);
            let last_use =
                ["otime", "stime", "rtime", "atime", "dtime", "ctime"].map(column).into_iter().max().unwrap_or(0);
            // An object that was last used before a process started shows an earlier process with its pid.
            let started =
                |pid: Pid| Some(tree::time(SystemTime::now() - ProcessId::of(pid as u32)?.age()?) / 1_000_000_000);
            if let Some(pid) =
                users.find(|pid| processes.contains(pid) && started(*pid).is_some_and(|start| start <= last_use + 1))
            {
                return Err(Error::Unsupported(format!(
                    "{} uses the System V {what} {} (key {:#x}), which a snapshot cannot hold; have the job remove it \
                     first, or use the POSIX kind",
                    proc::describe(pid),
                    column(id),
                    column("key") as u32
                )));
            }
        }
    }
    Ok(())
}
