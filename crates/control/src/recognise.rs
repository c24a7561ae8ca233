//! What a process is to gpunap, as far as `/proc` tells.

use std::path::Path;

use gpunap_os::namespace::{Namespaces, is_rootless};
use gpunap_os::process;
use gpunap_os::threads::THREAD_NAME;
use gpunap_protocol::keeper;
use gpunap_protocol::socket::{self, DETACHED_THREAD, LOCKED_THREAD};

fn has_thread(pid: u32, name: &str) -> bool {
    process::threads(pid).iter().any(|thread| thread.comm == name)
}

/// Whether it has closed its control socket for CRIU.
pub fn is_detached(pid: u32) -> bool {
    has_thread(pid, DETACHED_THREAD)
}

/// Whether `cuda-checkpoint`'s lock has taken its buffers, and they are not back yet.
pub fn is_locked(pid: u32) -> bool {
    has_thread(pid, LOCKED_THREAD)
}

/// Whether it has a control socket that cannot be reached from this network namespace.
pub fn listens_elsewhere(pid: u32) -> bool {
    let networks = process::namespace(pid, "net").zip(process::namespace(std::process::id(), "net"));
    networks.is_some_and(|(its, ours)| its != ours) && has_control_thread(pid) && !is_in_known_network(pid)
}

/// Whether it has the preload's thread that listens, or will after a snapshot.
pub fn has_control_thread(pid: u32) -> bool {
    process::threads(pid).iter().any(|thread| [THREAD_NAME, DETACHED_THREAD].contains(&&*thread.comm))
        && has_preload(pid)
}

/// Whether its network namespace is one that commands look into: this user's own, or one that is announced.
fn is_in_known_network(pid: u32) -> bool {
    let network = process::namespace(pid, "net");
    let is_own = || is_rootless() && Namespaces::of(pid, &["net"]).is_ok_and(|inside| inside.within(|| Ok(())).is_ok());
    socket::announced_networks().into_iter().any(|holder| process::namespace(holder, "net") == network) || is_own()
}

/// Whether a signal or a tracer has stopped gpunap's threads in it.
pub fn is_frozen(pid: u32) -> bool {
    let mut ours = process::threads(pid).into_iter().filter(|thread| thread.comm.starts_with("gpunap-")).peekable();
    ours.peek().is_some() && ours.all(|thread| matches!(thread.state, 't' | 'T'))
}

/// Whether it has ended or the kernel is ending it, which takes a while with much memory.
pub fn is_exiting(pid: u32) -> bool {
    let exiting = procfs::process::StatFlags::PF_EXITING.bits();
    process::threads(pid).iter().all(|thread| thread.flags & exiting != 0)
}

/// Whether it has called the simulated driver.
pub fn is_simulated(pid: u32) -> bool {
    process::maps(pid).is_some_and(|maps| maps.contains("/memfd:gpunap-sim-control"))
}

/// The subcommand that it runs, if it is a gpunap command.
fn subcommand(pid: u32) -> Option<String> {
    let name = process::name(pid);
    let is_ours = name.starts_with("gpunap") || name == process::name(std::process::id());
    is_ours.then(|| process::command(pid).into_iter().skip(1).find(|word| !word.starts_with('-')))?
}

/// Whether it is a `gpunap restore` or `gpunap run --to`, which waits for a job.
pub fn is_supervisor(pid: u32) -> bool {
    subcommand(pid).is_some_and(|word| word == "restore" || word == "run")
}

/// Whether it is a keeper.
pub fn is_keeper(pid: u32) -> bool {
    process::name(pid) == keeper::NAME
}

/// The path of the `libgpunap.so` that it has loaded.
pub fn preload(pid: u32) -> Option<String> {
    let maps = process::maps(pid)?;
    let line = maps.lines().find(|line| line.contains("/libgpunap"))?;
    Some(line[line.find('/')?..].to_owned())
}

/// Whether it has `libgpunap.so` loaded.
pub fn has_preload(pid: u32) -> bool {
    preload(pid).is_some()
}

/// Whether it uses CUDA out of gpunap's sight. gpunap's own commands do not count: even NVML, which any of
/// them may ask, loads the driver and opens its device.
pub fn uses_cuda_without_preload(pid: u32) -> bool {
    let has_device = || process::descriptors(pid).iter().any(|(_, target)| target == Path::new("/dev/nvidia-uvm"));
    // The real driver's file is named by its version, and the simulated one's by its soname.
    let maps = process::maps(pid).unwrap_or_default();
    let uses_cuda = maps.contains("/libcuda.so.1\n") || maps.contains("/libcuda.so") && has_device();
    let is_command = |word: String| word == "free-memory" || word != "workload" && process::name(pid) == "gpunap";
    let is_ours = || is_keeper(pid) || is_supervisor(pid) || subcommand(pid).is_some_and(is_command);
    uses_cuda && !maps.contains("/libgpunap") && !is_ours()
}
