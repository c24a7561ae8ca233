//! A progress line on the terminal.

use std::io::{IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use gpunap_protocol::{Bytes, socket};

use super::{Job, Member};

const WIDTH: u64 = 24;

impl Job {
    /// Runs `work`, and meanwhile shows how far the job's processes are, if standard error is a terminal.
    pub fn showing_progress<T>(&self, doing: &str, work: impl FnOnce() -> T) -> T {
        if !std::io::stderr().is_terminal() {
            return work();
        }
        let (working, finished) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while finished.recv_timeout(Duration::from_millis(80)) == Err(RecvTimeoutError::Timeout) {
                    let names = socket::job_names();
                    let statuses = self.members.iter().filter_map(|member| Member::find(member.pid, &names)?.ok());
                    let (done, all) = statuses.fold((0, 0), |(done, all), it| {
                        (done + it.status.progress_bytes, all + it.status.tracked_bytes)
                    });
                    let done = done.min(all);
                    let bar = "#".repeat((done * WIDTH / all.max(1)) as usize);
                    let _ = write!(
                        std::io::stderr(),
                        "\r{doing} [{bar:0$}] {1} of {2}\x1b[K",
                        WIDTH as usize,
                        Bytes(done),
                        Bytes(all)
                    );
                }
                let _ = write!(std::io::stderr(), "\r\x1b[K");
            });
            let _working = working;
            work()
        })
    }
}
