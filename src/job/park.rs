//! Waking a process that has closed its sockets for CRIU.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use gpunap_protocol::job::{Need, Report, Request, Unpark};
use gpunap_protocol::{Kind, Result, socket};

use super::{Member, room};
use crate::process::Life;

/// Rings a process's doorbell until it listens again, and connects. It waits for as long as CRIU holds the process.
pub fn wake(life: Life, doorbell: i32) -> Result<Member> {
    let path = format!("/proc/{}/fd/{doorbell}", life.pid);
    let mut pause = Duration::from_micros(500);
    while life.goes_on() {
        let _ = ring(&path);
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
        if let Some(Ok(member @ Member { channel: Some(_), .. })) = Member::find(life.pid, &socket::job_names()) {
            return Ok(member);
        }
    }
    Err(Kind::NoJob.because(format_args!("process {} has ended", life.pid)))
}

/// Writes a byte to an anonymous pipe. It is the process that says what lies at `path`, and we may be root, so the
/// file is opened for writing only once it is known to be such a pipe.
fn ring(path: &str) -> std::io::Result<()> {
    let held = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let own = format!("/proc/self/fd/{}", held.as_raw_fd());
    if std::fs::read_link(&own)?.to_string_lossy().starts_with("pipe:") {
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(own)?.write_all(&[0])?;
    }
    Ok(())
}

impl Member {
    /// Gives a woken process its buffers back. It is paused afterwards, or suspended if another has taken the room for
    /// its driver's state meanwhile and does not give it back soon.
    pub fn unpark(&self, request: Unpark, descriptors: &[OwnedFd]) -> Result<Report> {
        let channel = self.channel()?;
        let needs: Vec<Need> = self.status.needs.iter().map(|need| Need { tracked_bytes: 0, ..need.clone() }).collect();
        let has_room = |attempt: u32| {
            std::thread::sleep(Duration::from_millis(100) * attempt.min(1));
            room::check(needs.iter(), self.status.driver.simulated).is_ok()
        };
        // A restore has checked before it began, and perhaps for other GPUs.
        let room_checked = request.restored || (0..100).any(has_room);
        channel.send(&Request::Unpark(Unpark { descriptors: descriptors.len(), room_checked, ..request }))?;
        channel.send_descriptors(&descriptors.iter().map(AsFd::as_fd).collect::<Vec<BorrowedFd>>())?;
        channel.receive()?
    }
}
