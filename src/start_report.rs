//! Tells the program that has spawned `run` or `restore` whether the job has started.
//!
//! Their streams and exit status are the job's, so the answer has a descriptor of its own. It is one line of JSON:
//! `{}`, a failure as `--json` prints it, or `{"usage": TEXT}`. When `run` becomes the job, the descriptor closes without
//! a line. `python/gpunap/_launch.py` is the other side.

use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::Mutex;

use gpunap_control::Failure;
use serde_json::{Value, json};

/// Has the descriptor's number.
const VARIABLE: &str = "GPUNAP_REPORT_FD";

static CALLER: Mutex<Option<File>> = Mutex::new(None);

/// Takes over the descriptor, if there is one, and keeps it and its variable from the job.
///
/// # Safety
/// This must be the only thread, and nothing in it may own a descriptor but the standard streams.
pub unsafe fn listen() {
    let given = std::env::var(VARIABLE).ok().and_then(|text| text.parse::<RawFd>().ok());
    let Some(descriptor) = given.filter(|&number| number > 2) else { return };
    // SAFETY: the caller vouches for the environment and the descriptor, and `fcntl` fails unless that is open.
    replace(unsafe {
        std::env::remove_var(VARIABLE);
        (libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) == 0).then(|| File::from_raw_fd(descriptor))
    });
}

/// The job runs. Only the first answer is sent.
pub fn started() {
    send(json!({}));
}

/// It will not run.
pub fn failed(failure: &Failure) {
    send(json!({ "error": failure }));
}

/// The command line is wrong.
pub fn misused(error: &clap::Error) {
    send(json!({ "usage": error.to_string() }));
}

fn send(answer: Value) {
    // A caller that has gone away is no reason to stop the job.
    let _ = replace(None).map(|mut caller| caller.write_all(format!("{answer}\n").as_bytes()));
}

fn replace(caller: Option<File>) -> Option<File> {
    std::mem::replace(&mut *CALLER.lock().ok()?, caller)
}
