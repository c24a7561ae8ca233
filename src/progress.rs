//! A progress bar on the terminal.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use gpunap_control::{Job, Measure};
use indicatif::{ProgressBar, ProgressStyle};

const TICK: Duration = Duration::from_millis(80);

/// Runs `work`, and meanwhile shows how far the job's processes are.
pub fn showing<T>(job: &Job, doing: &'static str, work: impl FnOnce() -> T) -> T {
    let job = job.clone();
    let measure = move || {
        let (done, all) = job.progress();
        (done, Some(all))
    };
    let _bar = Bar::start(doing, TICK, Box::new(measure));
    work()
}

/// A bar that is drawn until it is dropped, if standard error is a terminal.
pub struct Bar(Option<(Sender<()>, JoinHandle<()>)>);

impl Bar {
    /// It appears after `delay`.
    pub fn start(doing: &'static str, delay: Duration, measure: Measure) -> Self {
        let (working, finished) = mpsc::channel();
        let draw = move || {
            let (bar, mut pause) = (ProgressBar::no_length().with_message(doing), delay);
            while finished.recv_timeout(std::mem::replace(&mut pause, TICK)) == Err(RecvTimeoutError::Timeout) {
                let (done, all) = measure();
                let template = match all {
                    Some(_) => "{msg} [{bar:24}] {binary_bytes} of {binary_total_bytes}",
                    None => "{msg}: {binary_bytes} written in {elapsed}",
                };
                ProgressStyle::with_template(template)
                    .into_iter()
                    .for_each(|it| bar.set_style(it.progress_chars("# ")));
                all.into_iter().for_each(|all| bar.set_length(all));
                bar.set_position(done.min(all.unwrap_or(done)));
            }
            bar.finish_and_clear();
        };
        let drawing = std::io::stderr().is_terminal().then(|| std::thread::Builder::new().spawn(draw).ok());
        Self(drawing.flatten().map(|thread| (working, thread)))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((working, thread)) = self.0.take() {
            drop(working);
            let _ = thread.join();
        }
    }
}
