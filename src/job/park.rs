//! Waking a process that has closed its sockets for CRIU.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

use gpunap_protocol::job::{Report, Request, Unpark};
use gpunap_protocol::{Kind, Result, socket};

use super::Member;
use crate::process::Life;

/// Rings a process's doorbell until it listens again, and connects. It waits for as long as CRIU holds the process.
pub fn wake(life: Life, doorbell: i32) -> Result<Member> {
    let path = format!("/proc/{}/fd/{doorbell}", life.pid);
    let mut pause = Duration::from_micros(500);
    while life.goes_on() {
        if std::fs::metadata(&path).is_ok_and(|file| file.file_type().is_fifo()) {
            let _ = std::fs::File::options()
                .write(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&path)
                .and_then(|mut bell| bell.write(&[0]));
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
        if let Some(Ok(member @ Member { channel: Some(_), .. })) = Member::find(life.pid, &socket::job_names()) {
            return Ok(member);
        }
    }
    Err(Kind::NoJob.because(format_args!("process {} has ended", life.pid)))
}

impl Member {
    /// Gives a woken process its buffers back. It is paused afterwards.
    pub fn unpark(&self, request: Unpark, descriptors: &[OwnedFd]) -> Result<Report> {
        let channel = self.channel()?;
        channel.send(&Request::Unpark(Unpark { descriptors: descriptors.len(), ..request }))?;
        channel.send_descriptors(&descriptors.iter().map(AsFd::as_fd).collect::<Vec<BorrowedFd>>())?;
        channel.receive()?
    }
}
