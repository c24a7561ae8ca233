//! Suspends a job, waits, and resumes it, through the library alone.
//!
//! ```sh
//! gpunap run -- python serve.py &
//! cargo run -p gpunap-control --example nap -- $! 5s
//! ```

use gpunap_control::{Installed, Job, Resume, Suspend};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [pid, length] = &words[..] else { return Err("usage: nap PID DURATION".into()) };
    let length = gpunap_protocol::units::duration(length)?;

    let job = Job::new(&Installed::at("gpunap"), pid.parse()?)?;
    println!("{}", job.suspend(&Suspend::default())?);
    std::thread::sleep(length);
    println!("{}", job.resume(&Resume { wait: length, ..Resume::default() })?);
    Ok(())
}
