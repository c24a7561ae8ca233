//! Has a thread that CRIU is restoring make a few system calls, while it waits for CRIU's next stage.

use std::ffi::{c_long, c_uint};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;
use std::{io, mem};

use crate::error::checked;
use crate::{Pid, spawn};

/// The length of the instruction `syscall`.
const INSTRUCTION: u64 = 2;
/// The bytes below the stack pointer that the thread may be using.
const RED_ZONE: u64 = 128;

/// A thread that is traced and stopped. Dropping this lets it wait on.
pub(crate) struct Stopped {
    thread: Pid,
    /// Its registers, about to make the interrupted call again.
    waiting: Option<libc::user_regs_struct>,
}

impl Stopped {
    /// Stops a thread once it waits on a futex, which it can be made to do again without harm.
    pub fn in_futex(thread: Pid) -> io::Result<Self> {
        for _ in 0..1000 {
            let mut stopped = Self { thread, waiting: None };
            stopped.request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)?;
            stopped.until_stop(libc::PTRACE_INTERRUPT)?;
            let registers = stopped.registers()?;
            if registers.orig_rax == libc::SYS_futex as u64 {
                let (rip, rax) = (registers.rip - INSTRUCTION, registers.orig_rax);
                stopped.waiting = Some(libc::user_regs_struct { rip, rax, orig_rax: u64::MAX, ..registers });
                return Ok(stopped);
            }
            drop(stopped);
            std::thread::sleep(Duration::from_millis(1));
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Puts a path on the thread's stack, and returns its address.
    pub fn push(&self, path: &Path) -> io::Result<u64> {
        let text = [path.as_os_str().as_bytes(), &[0]].concat();
        let address = self.registers()?.rsp - RED_ZONE - text.len() as u64;
        File::options().write(true).open(format!("/proc/{}/mem", self.thread))?.write_all_at(&text, address)?;
        Ok(address)
    }

    pub fn call(&self, number: c_long, [rdi, rsi, rdx]: [u64; 3]) -> io::Result<u64> {
        let waiting = self.waiting.ok_or(io::ErrorKind::InvalidInput)?;
        self.set_registers(&libc::user_regs_struct { rax: number as u64, rdi, rsi, rdx, ..waiting })?;
        // It stops on its way into the call, and on its way out.
        self.until_stop(libc::PTRACE_SYSCALL)?;
        self.until_stop(libc::PTRACE_SYSCALL)?;
        match self.registers()?.rax as i64 {
            errno @ -4095..0 => Err(io::Error::from_raw_os_error(-errno as i32)),
            result => Ok(result as u64),
        }
    }

    fn until_stop(&self, request: c_uint) -> io::Result<()> {
        self.request(request, 0)?;
        spawn::wait(self.thread)?.stopped_signal().map(drop).ok_or_else(|| io::Error::other("the thread has ended"))
    }

    fn request(&self, request: c_uint, number: usize) -> io::Result<()> {
        // SAFETY: every request that is made here takes a plain number, or ignores it.
        checked(unsafe { libc::ptrace(request, self.thread, 0usize, number) }).map(drop)
    }

    fn registers(&self) -> io::Result<libc::user_regs_struct> {
        // SAFETY: zeros are valid registers, and the kernel writes one such structure.
        unsafe {
            let mut registers: libc::user_regs_struct = mem::zeroed();
            checked(libc::ptrace(libc::PTRACE_GETREGS, self.thread, 0usize, &raw mut registers)).map(|_| registers)
        }
    }

    fn set_registers(&self, registers: &libc::user_regs_struct) -> io::Result<()> {
        // SAFETY: the kernel reads one such structure.
        checked(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.thread, 0usize, registers) }).map(drop)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = self.waiting.map(|waiting| self.set_registers(&waiting));
        let _ = self.request(libc::PTRACE_DETACH, 0);
    }
}
