//! Uploading beside a job that runs on.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpunap_os::threads::{without_signals, worker};
use gpunap_store::{Error, Result};

use crate::Writer;
use crate::errors::failed;

const FIRST_PAUSE: Duration = Duration::from_millis(500);

/// A thread that uploads whenever it is woken, and tries again until that has worked.
pub struct Sender {
    writer: Arc<Writer>,
    wake: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Sender {
    /// Starts the thread, which waits to be woken.
    pub fn start(writer: Writer) -> Result<Self> {
        let (writer, (wake, woken)) = (Arc::new(writer), mpsc::channel());
        let shared = writer.clone();
        let thread = without_signals(|| worker().spawn(move || send(&shared, &woken))).map_err(failed)?;
        Ok(Self { writer, wake, thread })
    }

    /// Says that the copy has changed. It does not wait.
    pub fn wake(&self) {
        let _ = self.wake.send(());
    }

    /// Ends the thread and uploads what is left. After a failure it begins anew, until `patience` has passed.
    pub fn finish(self, patience: Duration) -> Result<Writer> {
        let (Self { writer, wake, thread }, started) = (self, Instant::now());
        writer.hurry();
        drop(wake);
        let _ = thread.join();
        loop {
            match writer.upload() {
                Err(Error::Remote(_)) if started.elapsed() < patience => std::thread::sleep(FIRST_PAUSE),
                outcome => break outcome.map(drop)?,
            }
        }
        Arc::into_inner(writer).ok_or_else(|| failed("internal error: the upload goes on"))
    }
}

fn send(writer: &Writer, woken: &mpsc::Receiver<()>) {
    let (mut pause, mut told) = (Duration::MAX, String::new());
    while woken.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Disconnected) {
        if std::iter::repeat_with(|| woken.try_recv()).find_map(Result::err) == Some(mpsc::TryRecvError::Disconnected) {
            break;
        }
        let Err(error) = writer.upload() else {
            (pause, told) = (Duration::MAX, String::new());
            continue;
        };
        pause = pause.checked_mul(2).map_or(FIRST_PAUSE, |longer| longer.min(writer.settings().timeout));
        let line = format!("no upload yet, and the job runs on: {error}");
        if line != told {
            writer.settings().note(line.clone());
            told = line;
        }
    }
}
