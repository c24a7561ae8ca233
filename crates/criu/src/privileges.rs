//! Whether this process may dump and restore: as root with its capabilities, and otherwise in a user namespace.

use std::io;

use gpunap_os::namespace::{self, in_child};
use rustix::mount::{MountFlags, mount};
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::{Pid, proc};

/// The kernel's settings, each with the value at which it is in the way and one at which it is not.
const SETTINGS: [(&str, &str, &str); 8] = [
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "10000"),
    ("user.max_net_namespaces", "0", "10000"),
    ("user.max_mnt_namespaces", "0", "10000"),
    ("user.max_pid_namespaces", "0", "10000"),
    ("user.max_time_namespaces", "0", "10000"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.userns_restrict", "1", "0"),
];

/// What is in the way, and what to do about it.
pub(crate) fn missing() -> Option<String> {
    if namespace::is_rootless() {
        return obstacle().map(|problem| format!("snapshots without root cannot work here: {problem}"));
    }
    of_root(rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective))
}

fn of_root(held: CapabilitySet) -> Option<String> {
    // A dump would do with the first three, and could then not be restored.
    let needed = CapabilitySet::NET_ADMIN
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_TIME
        | CapabilitySet::SYS_CHROOT
        | CapabilitySet::SETPCAP;
    let missing: Vec<_> = (needed - held).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    (!missing.is_empty()).then(|| {
        format!(
            "snapshots need {}, because CRIU does: start the container with --cap-add or --privileged, or run as an ordinary user",
            missing.join(", ")
        )
    })
}

fn setting(name: &str) -> String {
    proc::text(format!("/proc/sys/{}", name.replace('.', "/"))).trim().into()
}

fn obstacle() -> Option<String> {
    if proc::status(std::process::id() as Pid).and_then(|status| status.seccomp).is_some_and(|mode| mode != 0) {
        return Some(
            "this process is under a seccomp filter, which only root can save; start the container with \
             `--security-opt seccomp=unconfined`, the pod with the seccompProfile Unconfined, or the service without \
             SystemCallFilter and its like"
                .into(),
        );
    }
    if setting("kernel.yama.ptrace_scope") == "3" {
        return Some("kernel.yama.ptrace_scope is 3, which forbids CRIU to trace the job; it needs 2 or less".into());
    }
    if setting("kernel.ns_last_pid").is_empty() {
        return Some("the kernel was built without CONFIG_CHECKPOINT_RESTORE".into());
    }
    let create = namespace::creator(UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::NEWTIME);
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let mount_proc = || Ok(mount("proc", "/proc", "proc", flags, None));
    let trial = in_child(0, || {
        namespace::creator(UnshareFlags::NEWNS)()?;
        in_child(libc::CLONE_NEWPID, mount_proc)
    });
    match in_child(0, create).and(trial) {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(in_the_way().unwrap_or_else(|| {
            format!(
                "a restored job could not have its own /proc ({error}), as when parts of this one are covered; start \
                 the container with `--security-opt systempaths=unconfined`, or the pod with the procMount Unmasked"
            )
        })),
        Err(error) => Some(in_the_way().unwrap_or_else(|| unexplained(&error))),
    }
}

fn in_the_way() -> Option<String> {
    let (name, bad, good) = SETTINGS.iter().find(|(name, bad, _)| setting(name) == *bad)?;
    Some(format!("{name} is {bad}; an administrator can change that with `sysctl {name}={good}`"))
}

fn unexplained(error: &io::Error) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::ENOSPC) => "user.max_user_namespaces or another of the limits user.max_*_namespaces is reached",
        Some(libc::EINVAL) => "the kernel lacks CONFIG_USER_NS, CONFIG_NET_NS, CONFIG_PID_NS or CONFIG_TIME_NS",
        _ => "a security module such as AppArmor or SELinux forbids it, or this is a chroot",
    };
    format!("a user namespace cannot be made ({error}): {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_told_which_capabilities_it_lacks() {
        assert_eq!(of_root(CapabilitySet::all()), None);
        assert!(of_root(CapabilitySet::all() - CapabilitySet::SYS_TIME).unwrap().contains("need CAP_SYS_TIME,"));
    }
}
