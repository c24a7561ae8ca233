//! Bringing back a process that has left the GPU and closed its sockets for CRIU.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::job::{Attach, MemoryRequirement, Report, Request};
use gpunap_protocol::{Kind, Result, socket};

use crate::member::Member;
use crate::room::Gpus;

/// How long a process waits for room that somebody else has taken while it was detached.
const ROOM_WAIT: Duration = Duration::from_secs(10);

/// Writes to a process's wake pipe until it listens again, and connects. CRIU may hold it for a while yet.
pub fn wake(process: ProcessId, wake_pipe: i32, patience: Duration) -> Result<Member> {
    let (pid, started) = (process.pid, Instant::now());
    let mut pause = Duration::from_micros(500);
    while process.is_alive() {
        if started.elapsed() > patience {
            return Err(Kind::Timeout.because(format_args!(
                "process {pid} does not wake; if it is stopped, continue it with `kill -CONT {pid}`"
            )));
        }
        let _ = write_to_pipe(&process::file(pid, &format!("fd/{wake_pipe}")));
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
        if let Some(mut member) =
            Member::find(pid, &socket::job_names()).and_then(Result::ok).filter(Member::is_connected)
        {
            member.patience = patience;
            return Ok(member);
        }
    }
    Err(Kind::NoJob.because(format_args!("process {pid} has ended")))
}

/// Writes a byte to an anonymous pipe. It is the process that says what lies at `path`, and we may be root, so the
/// file is opened for writing only once it is known to be such a pipe.
fn write_to_pipe(path: &std::path::Path) -> std::io::Result<()> {
    let held = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let own = format!("/proc/self/fd/{}", held.as_raw_fd());
    if std::fs::read_link(&own)?.to_string_lossy().starts_with("pipe:") {
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(own)?.write_all(&[0])?;
    }
    Ok(())
}

/// What detached processes need beside their buffers, which have stayed on the GPU.
pub fn driver_needs<'a>(needs: impl IntoIterator<Item = &'a MemoryRequirement>) -> Vec<MemoryRequirement> {
    needs.into_iter().map(|need| MemoryRequirement { tracked_bytes: 0, ..need.clone() }).collect()
}

/// Whether the room that they left is still there, or comes back soon. Their claim on it is the older.
pub fn has_room(gpus: &Gpus, needs: &[MemoryRequirement]) -> bool {
    let started = Instant::now();
    while gpus.check(needs, None).is_err() {
        if started.elapsed() > ROOM_WAIT {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    true
}

/// Gives a woken process its buffers back. It is paused afterwards, or without room for its driver's state, suspended.
pub fn attach(member: &Member, request: Attach, descriptors: &[OwnedFd]) -> Result<Report> {
    send_buffers(member, request, descriptors).and_then(|()| member.answer(member.patience_with_driver()))
}

/// The same without the wait for its answer.
pub fn send_buffers(member: &Member, request: Attach, descriptors: &[OwnedFd]) -> Result<()> {
    let send = || {
        member.channel()?.send(&Request::Attach(Attach { descriptors: descriptors.len(), ..request }))?;
        member.channel()?.send_descriptors(&descriptors.iter().map(AsFd::as_fd).collect::<Vec<BorrowedFd>>())
    };
    send().map_err(|failure| member.name_in(failure))
}
