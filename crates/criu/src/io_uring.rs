//! Keeps a job away from io_uring, which CRIU cannot save.

use std::io;

use crate::error::checked;

/// Makes `io_uring_setup` fail with `ENOSYS` in the calling thread and all that it executes or starts, for good.
///
/// Call it just before executing the job; it is safe in `pre_exec`. libuv, and so PyTorch's `TCPStore` and uvloop,
/// opens an io_uring whatever the environment says, and manages without one as it does on older kernels.
///
/// This installs a seccomp filter and needs `CAP_SYS_ADMIN`. A process under the filter cannot dump, so do not call it
/// in the process that takes the snapshots.
pub fn forbid_io_uring() -> io::Result<()> {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // The call has the same number in the 32-bit interface, so the architecture need not be tested.
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_io_uring_setup as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // Without the flag, older kernels take a filter for a sandbox and change the job's speculation settings.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` points to `len` valid steps, which the kernel copies.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
        .map(drop)
}
