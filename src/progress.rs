//! A progress bar on the terminal.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use gpunap_control::Job;
use indicatif::{ProgressBar, ProgressStyle};

/// Runs `work`, and meanwhile shows how far the job's processes are, if standard error is a terminal.
pub fn showing<T>(job: &Job, doing: &'static str, work: impl FnOnce() -> T) -> T {
    let bar = ProgressBar::no_length().with_message(doing);
    let style = ProgressStyle::with_template("{msg} [{bar:24}] {binary_bytes} of {binary_total_bytes}");
    let Some(style) = style.ok().filter(|_| !bar.is_hidden()) else { return work() };
    bar.set_style(style.progress_chars("# "));
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(Duration::from_millis(80)) == Err(RecvTimeoutError::Timeout) {
                let (done, all) = job.progress();
                bar.set_length(all);
                bar.set_position(done.min(all));
            }
            bar.finish_and_clear();
        });
        let _working = working;
        work()
    })
}
