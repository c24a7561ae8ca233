//! A job does random work on files, and is snapshotted, killed and restored at random moments.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpunap_os::process::{self, ProcessId};
use xxhash_rust::xxh3::xxh3_128;

use crate::snapshot_support::{Site, hear, until};
use crate::support::{Job, Random, World, eventually, poll, signal};

cases! {
    ends_as_an_undisturbed_run_and_loses_no_byte: criu;
}

const ROUNDS: usize = 6;

/// The hash of each file below a folder that is not empty, by its path from there.
fn contents(folder: &Path) -> BTreeMap<String, u128> {
    let (mut found, mut unvisited) = (BTreeMap::new(), vec![folder.to_owned()]);
    while let Some(path) = unvisited.pop() {
        unvisited.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        let bytes = fs::read(&path).unwrap_or_default();
        let name = path.strip_prefix(folder).unwrap().display().to_string();
        found.extend((!bytes.is_empty()).then(|| (name, xxh3_128(&bytes))));
    }
    found
}

struct Trial {
    site: Site,
    folder: PathBuf,
    random: Random,
    /// How long the last whole restore took.
    span: Duration,
}

impl Trial {
    fn pause(&mut self, longest: Duration) {
        std::thread::sleep(Duration::from_micros(self.random.below(longest.as_micros() as u64)));
    }

    /// Kills the job, and waits for the end of all that restores it.
    fn kill_job(&self) {
        let mark = self.site.world.devices().display().to_string();
        let is_ours =
            |&pid: &u32| ProcessId::of(pid).is_some() && process::variable(pid, "GPUNAP_SIM_DIR") == Some(mark.clone());
        eventually("nothing of the job is left", || {
            let left: Vec<u32> = process::all().into_iter().filter(is_ours).collect();
            let jobs = left.iter().filter(|&&pid| process::command(pid).iter().any(|word| word.ends_with("filer.py")));
            jobs.for_each(|&pid| process::kill_tree(pid, |_| false));
            left.is_empty()
        });
    }

    /// Kills a restore at any moment, or just when it has begun to change the files.
    fn kill_a_restore(&mut self, options: &str) {
        let changed = || fs::metadata(&self.folder).unwrap().modified().unwrap();
        let (before, started) = (changed(), Instant::now());
        let restore = self.site.world.begin(&mut self.site.command(&format!("restore STORE {options}")));
        if self.random.below(3) == 0 {
            self.pause(self.span);
        } else {
            while changed() == before && started.elapsed() < self.span {
                std::thread::sleep(Duration::from_micros(200));
            }
            self.pause(self.span / 8);
        }
        signal(restore.pid(), libc::SIGKILL);
        self.kill_job();
        let _ = restore.finish();
    }

    /// Restores the killed job, after some restores that are killed too, and checks that no file has been lost.
    fn restore(&mut self, options: &str) -> Job {
        self.site.order("hold");
        let before = contents(&self.folder);
        (0..self.random.below(3)).for_each(|_| self.kill_a_restore(options));
        let started = Instant::now();
        let job = self.site.start(self.site.command(&format!("restore STORE {options}")));
        let mut lines = until(&job, "restored snapshot");
        self.span = started.elapsed();
        assert!(!lines.iter().any(|line| line.contains("one before") || line.contains("not rolled back")), "{lines:?}");
        // The job finishes the step that it was in, which may destroy what it likes of one worker's files.
        let holding = lines.drain(..).find(|line| line.starts_with("holding")).unwrap_or_else(|| hear(&job, "holding"));
        let busy = holding.split(' ').nth(1).unwrap();
        let after: HashSet<u128> = contents(&self.folder).into_values().collect();
        let lost: Vec<_> =
            before.iter().filter(|(name, hash)| !name.starts_with(busy) && !after.contains(hash)).collect();
        assert!(lost.is_empty(), "the restore has destroyed {lost:?}");
        self.site.order("run");
        job
    }
}

fn ends_as_an_undisturbed_run_and_loses_no_byte(world: World) {
    let seed = std::env::var("GPUNAP_TEST_SEED").map_or(17, |seed| seed.parse().unwrap());
    let [folder, reference, program] = ["disturbed", "undisturbed", "filer.py"].map(|name| world.path(name));
    let (order, site) = (world.path("order"), Site::new(world));
    fs::write(&program, source!("filer.py").1).and(fs::create_dir(&folder)).and(fs::create_dir(&reference)).unwrap();
    let mut command = site.world.under_with("--snapshots", "python3");
    let mut job = site.world.start(command.arg(&program).arg(seed.to_string()).arg(&order).current_dir(&folder));
    hear(&job, "ready");
    let mut trial = Trial { site, folder, random: Random(seed), span: Duration::from_millis(300) };
    for _ in 0..ROUNDS {
        let mut ids = Vec::new();
        for _ in 0..=trial.random.below(2) {
            ids.push(trial.site.snapshot(&job, "--keep 2")["snapshot"].clone());
            trial.pause(Duration::from_millis(400));
        }
        trial.kill_job();
        let id = &ids[trial.random.below(ids.len() as u64) as usize];
        job = trial.restore(&format!("--snapshot {id}"));
        // A snapshot of a job that still waits would not say again what it was doing.
        let moving = contents(&trial.folder);
        assert!(poll(crate::support::PATIENCE, || (contents(&trial.folder) != moving).then_some(())).is_some());
    }
    trial.site.order("end");
    let steps = hear(&job, "steps ");
    assert!(job.finish().success());

    let mut command = trial.site.world.bare("python3");
    command.arg(&program).arg(seed.to_string()).arg(&order).arg(&steps["steps ".len()..]).current_dir(&reference);
    trial.site.world.run(&mut command).ok();
    let (found, mut expected) = (contents(&trial.folder), contents(&reference));
    expected.retain(|name, _| name.contains("finished"));
    assert!(expected.len() >= 10 && found.keys().any(|name| name.contains(".after-snapshot")), "nothing was tried");
    let wrong: Vec<_> = expected.iter().filter(|(name, hash)| found.get(*name) != Some(hash)).collect();
    assert!(wrong.is_empty(), "after {steps} with seed {seed}, these differ: {wrong:?}");
}
