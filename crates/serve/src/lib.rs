//! One HTTP endpoint in front of many GPU servers, which their requests wake. This is `gpunap serve`.
//!
//! | Module | Job |
//! |---|---|
//! | `config`, `file` | The settings, and the file that holds them |
//! | `server` | Accepts connections, and ends everything in order |
//! | `route`, `proxy`, `relay` | Finds a request's model, holds the request, and passes the answer on |
//! | `board` | What each model is doing, who waits for it, and who is using it |
//! | `scheduler` | Starts, wakes and parks models, one step at a time for each set of GPUs |
//! | `watch` | Notices crashes, and what others have done to a job |
//! | `backend`, `jobs` | What can be done to a model, and how that is done to a real job |
//!
//! All of it runs on one thread, except the backend's calls, which block.

mod backend;
mod board;
pub mod config;
mod file;
mod jobs;
mod metrics;
mod probe;
mod proxy;
mod record;
mod refusal;
mod relay;
mod route;
mod scheduler;
mod server;
#[cfg(test)]
mod tests;
mod watch;

use std::path::Path;
use std::sync::Arc;

use gpunap_control::{Host, Kind, Result};
use tokio::signal::unix::{SignalKind, signal};

pub use config::Config;
pub use file::read;

/// Serves until TERM or INT, and then ends every model's job. Logs and records go below `home`, the user's own folder.
pub fn serve(config: Config, host: &Arc<dyn Host>, home: &Path) -> Result<()> {
    config.check_exposure()?;
    let config = Arc::new(config);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let jobs = Arc::new(jobs::Jobs::open(config.clone(), host.clone(), home)?);
        let (tell, told) = tokio::sync::mpsc::unbounded_channel();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signal, tell) = (signal(kind)?, tell.clone());
            tokio::spawn(async move { while signal.recv().await.is_some() && tell.send(()).is_ok() {} });
        }
        let listener = server::listen(config.listen)
            .map_err(|error| Kind::Failed.because(format_args!("cannot listen on {}: {error}", config.listen)))?;
        let (address, logs) = (listener.local_addr()?, jobs.logs().display());
        host.note(&format_args!("listening on http://{address}; the models' logs are in {logs}"));
        server::run(listener, board::Board::new(config, jobs), told).await;
        Ok(())
    });
    // A step that was under way has lost its job, and need not be waited for.
    runtime.shutdown_background();
    outcome
}
