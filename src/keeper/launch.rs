//! Finding or starting the keeper for a job.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::{Command, Stdio};
use std::time::Duration;

use gpunap_protocol::job::Driver;
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Kind, Result, socket};

use crate::libraries::PRELOAD;

/// Makes sure that a keeper runs for as long as this process, and returns its name.
///
/// Jobs share one if they have the same user, build, visible GPUs, pid namespace and cgroup. The last keeps each
/// scheduler's job within its own memory limit, and out of reach of another's end.
pub fn attach(driver: &Driver, budget: Option<u64>) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    let place = (std::fs::read("/proc/self/cgroup").ok(), std::fs::read_link("/proc/self/ns/pid").ok());
    (PRELOAD.hash, driver.simulated, &driver.environment, place).hash(&mut hasher);
    let name = format!("gpunap/keeper/{}/{:016x}", socket::user(), hasher.finish());
    let join = || {
        let channel = keeper::connect(&name)?;
        channel.set_timeout(Some(Duration::from_secs(5)))?;
        channel.ask::<()>(&Request::Attach)
    };
    let mut outcome = join();
    // An idle keeper may be just leaving, or another command just starting one.
    for pause in [0, 10, 100, 500] {
        if outcome.as_ref().is_err_and(|failure| failure.kind != Kind::Timeout) {
            std::thread::sleep(Duration::from_millis(pause));
            outcome = start(&name, driver, budget).and_then(|()| join());
        }
    }
    outcome.map(|()| name).map_err(|failure| failure.during("cannot start a keeper"))
}

/// Returns once the keeper listens, or has found that another does.
fn start(name: &str, driver: &Driver, budget: Option<u64>) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["keeper", "serve", name]).args(driver.simulated.then_some("--sim"));
    command.args(budget.map(|budget| format!("--budget={budget}"))).env_remove("LD_PRELOAD");
    Driver::own_environment().into_iter().for_each(|(name, _)| _ = command.env_remove(name));
    command.envs(driver.environment.iter().filter(|(name, _)| Driver::reads(name)).cloned());
    // Waiting fails where SIGCHLD is ignored, but only once the child is gone.
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait();
    Ok(())
}
