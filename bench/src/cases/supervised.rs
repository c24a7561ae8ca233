//! A Hugging Face Trainer under `gpunap run --every`, which is killed three times and loses its compile caches. It must
//! end with the losses and files of an undisturbed run.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use gpunap_os::process;

use super::{Kind, check_criu};
use crate::harness::Bench;
use crate::job::Job;
use crate::launcher::{Role, Spec};
use crate::options::Peer::Gpunap;
use crate::report::Row;
use crate::storage::{files, folder_in};
use crate::{Doing, GIB, MIB, Result, command, interrupt};

const SCRIPT: &str = "finetune.py";
const KILLS: u32 = 3;
const EVERY: &str = "4s";
/// The steps between the Trainer's own checkpoints.
const SAVE_STEPS: usize = 10;
const POLL: Duration = Duration::from_millis(50);

/// Where one of the two runs keeps its files.
struct Place {
    results: PathBuf,
    caches: PathBuf,
}

impl Place {
    fn new(folder: &Path, name: &str) -> Result<Self> {
        let results = folder.join(name);
        fs::create_dir(&results).doing(results.display())?;
        Ok(Self { results, caches: folder.join(format!("{name}-caches")) })
    }

    /// Makes a Python command run the script here, until the step that the link `end` will name.
    fn script(&self, bench: &Bench, mut python: Command, end: &Path) -> Command {
        python.arg(bench.rig.path(SCRIPT)).args(bench.rig.gpu.simulated.then_some("--rehearse"));
        python.arg(&self.results).arg(end).arg(format!("--save-steps={SAVE_STEPS}")).env("PYTHONHASHSEED", "0");
        python.envs(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"].map(|name| (name, self.caches.join(name))));
        python
    }

    /// How many steps the log shows.
    fn steps(&self) -> usize {
        fs::read_to_string(self.results.join("losses.txt")).map_or(0, |log| log.lines().count())
    }
}

/// The supervisor, and the job below it.
struct Run<'a> {
    bench: &'a Bench<'a>,
    supervisor: Job,
    store: PathBuf,
    place: Place,
}

impl Run<'_> {
    fn wait_for<T>(&mut self, what: &str, row: &Row, found: impl Fn(&Self) -> Option<T>) -> Result<T> {
        self.bench.start_step(row, format_args!("waiting for {what}"));
        let deadline = Instant::now() + 2 * self.bench.rig.limit;
        loop {
            interrupt::check()?;
            match (found(self), self.supervisor.ended()) {
                (Some(found), _) => return Ok(found),
                (None, Some(status)) => return Err(format!("the supervisor has ended ({status})")),
                (None, None) if Instant::now() > deadline => {
                    return Err("it did not come in time (see --timeout)".into());
                }
                (None, None) => std::thread::sleep(POLL),
            }
        }
    }

    fn newest_snapshot(&self) -> Option<u64> {
        let rig = self.bench.rig;
        let listing = rig.run(rig.gpunap().arg("inspect").arg(&self.store).arg("--json")).ok()?.json().ok()?;
        listing["snapshots"].as_array()?.iter().filter_map(|snapshot| snapshot["id"].as_u64()).max()
    }

    /// The trainer's process, if it is running.
    fn trainer(&self) -> Option<u32> {
        let status = self.bench.rig.control("status", self.supervisor.pid(), &[]).ok()?.1;
        let running = status["processes"].as_array()?.iter().find(|process| process["state"] == "running")?;
        running["pid"].as_u64().map(|pid| pid as u32)
    }

    /// Lets the job take a new snapshot and pass a checkpoint of its own after it, and kills it. Returns the step.
    fn crash(&mut self, row: &mut Row) -> Result<usize> {
        let before = self.newest_snapshot();
        self.wait_for("a snapshot", row, |run| (run.newest_snapshot() > before).then_some(()))?;
        let later = self.place.steps() + SAVE_STEPS + 2;
        self.wait_for("a checkpoint after it", row, |run| (run.place.steps() >= later).then_some(()))?;
        // Killing a restored process that is on the GPU can hang the host. The next snapshot may be in the way.
        let pid = self.wait_for("a suspend", row, |run| {
            run.trainer().filter(|&pid| run.bench.rig.control("suspend", pid, &[]).is_ok())
        })?;
        let cached = files(&self.place.caches).map_or(0, |files| files.len());
        let (step, removed) = (self.place.steps(), fs::remove_dir_all(&self.place.caches));
        process::tree(pid).into_iter().for_each(command::kill);
        row.notes.push(format!("killed at step {step}, and {cached} files of its compile caches removed"));
        // Only the first time must there be any: a restore need not bring back what the job no longer has in use.
        if !row.facts.contains_key("removed_cache_files") {
            removed.doing("removing the compile caches")?;
            row.fact("removed_cache_files", cached);
        }
        let victim = process::ProcessId::of(pid);
        self.wait_for("its end", row, |_| victim.is_none_or(|victim| !victim.is_alive()).then_some(()))?;
        self.wait_for("the restore", row, Self::trainer).map(|_| step)
    }

    /// Returns the furthest step that the job has reached.
    fn disturb(&mut self, row: &mut Row) -> Result<usize> {
        self.wait_for("the first steps", row, |run| (run.place.steps() > 2).then_some(()))?;
        let furthest = (0..KILLS).try_fold(0, |furthest, _| self.crash(row).map(|step| step.max(furthest)))?;
        Ok(furthest.max(self.place.steps()))
    }
}

fn finish(job: &mut Job, limit: Duration) -> Result<()> {
    job.expect_until(&["done"], Instant::now() + limit)?;
    match job.wait(limit) {
        Some(status) if status.success() => Ok(()),
        other => Err(format!("it did not end well: {}", other.map_or("it still runs".into(), |it| it.to_string()))),
    }
}

/// Fails unless every file in `expected` is the same in `found`. Returns their number, and the names of other files.
fn compare(expected: &Path, found: &Path) -> Result<(usize, Vec<PathBuf>)> {
    let names = |folder: &Path| -> Result<Vec<PathBuf>> {
        let all = files(folder).doing(folder.display())?;
        Ok(all.iter().filter_map(|file| file.strip_prefix(folder).ok()).map(Path::to_owned).collect())
    };
    let wanted = names(expected)?;
    let differs = |name: &&PathBuf| fs::read(expected.join(name)).ok() != fs::read(found.join(name)).ok();
    let wrong: Vec<_> = wanted.iter().filter(differs).collect();
    if wrong.is_empty() {
        return Ok((wanted.len(), names(found)?.into_iter().filter(|name| !wanted.contains(name)).collect()));
    }
    let [ours, theirs] = [found, expected].map(|it| fs::read_to_string(it.join("losses.txt")).unwrap_or_default());
    let losses = match ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs) {
        Some((ours, theirs)) => format!("the log has '{ours}' for '{theirs}'"),
        None => "the losses agree as far as both logs go".into(),
    };
    let (count, some) = (wrong.len(), &wrong[wrong.len().saturating_sub(8)..]);
    Err(format!("{count} of {} files are missing or differ, such as {some:?}; {losses}", wanted.len()))
}

pub struct Supervised;

impl Supervised {
    fn measure(bench: &Bench, row: &mut Row) -> Result<()> {
        let (rig, python) = (bench.rig, &bench.args.python);
        let parents = &bench.args.stores;
        let (stores, folder) = (folder_in(&parents[0])?, folder_in(&parents[parents.len() - 1])?);
        let (end, store) = (folder.path().join("end"), stores.path().join("store"));
        let [calm, place] = [Place::new(folder.path(), "undisturbed")?, Place::new(folder.path(), "killed")?];
        let mut command = calm.script(bench, rig.bare(python), &end);
        command.arg("--wait");
        let mut plain = Job::start(command, &rig.path("undisturbed.log"), rig.limit)?;
        let options = [format!("--to={}", store.display()), format!("--every={EVERY}"), format!("--restart={KILLS}")];
        let command = place.script(bench, rig.preloaded(&options, python), &end);
        let mut run =
            Run { bench, supervisor: Job::restore(command, &rig.path("supervisor.log"), rig.limit)?, store, place };

        let furthest = run.disturb(row).map_err(|cause| bench.blame(&cause));
        // After a failure this has both runs end by themselves, at once.
        let last = furthest.as_ref().map_or(0, |step| (step + 2 * SAVE_STEPS).next_multiple_of(SAVE_STEPS));
        symlink(last.to_string(), &end).doing("naming the last step")?;
        bench.step(row, format_args!("both runs go to step {last}"));
        let ended = furthest.and_then(|_| finish(&mut run.supervisor, rig.limit));
        let log = fs::read_to_string(rig.path("supervisor.log")).unwrap_or_default();
        row.fact("supervisor", log.lines().filter(|line| line.starts_with("gpunap:")).collect::<Vec<_>>());
        ended.map_err(|cause| format!("{cause}\n{}", run.supervisor.stderr()))?;
        finish(&mut plain, rig.limit).map_err(|cause| format!("the undisturbed run: {cause}\n{}", plain.stderr()))?;

        if calm.steps() != last {
            return Err(format!("the undisturbed run has logged {} of {last} steps", calm.steps()));
        }
        let (same, others) = compare(&calm.results, &run.place.results)?;
        row.fact("steps", last);
        row.fact("other_files", &others);
        row.notes.push(format!(
            "{last} losses and all {same} files are the undisturbed run's, byte for byte; {} more lie beside them",
            others.len()
        ));
        Ok(())
    }
}

impl Kind for Supervised {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        check_criu()?;
        let bytes = if bench.rig.gpu.simulated { 8 * MIB } else { 2 * GIB };
        Ok(vec![Spec::script(Role::Keeper, SCRIPT, Vec::new(), bytes)])
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut row = Row::new(Gpunap.label(), "");
        row.failure = Self::measure(bench, &mut row).err();
        bench.add(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_differs_or_is_missing_is_named() {
        let [expected, found] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (expected, found) = (expected.path(), found.path());
        for folder in [expected, found] {
            fs::create_dir(folder.join("inner")).unwrap();
            fs::write(folder.join("inner/model"), "weights").unwrap();
            fs::write(folder.join("losses.txt"), "1 a\n2 b\n").unwrap();
        }
        fs::write(found.join("kept"), "").unwrap();
        assert_eq!(compare(expected, found), Ok((2, vec!["kept".into()])));
        fs::write(found.join("losses.txt"), "1 a\n2 c\n").unwrap();
        fs::remove_file(found.join("inner/model")).unwrap();
        let failure = compare(expected, found).unwrap_err();
        assert!(failure.contains("inner/model") && failure.contains("'2 c' for '2 b'"), "{failure}");
    }
}
