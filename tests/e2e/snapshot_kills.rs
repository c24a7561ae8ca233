//! `kill -9` at seeded random moments of a snapshot or a restore: 50 each for the job, the keeper and the two commands.

use std::fs;
use std::time::{Duration, Instant};

use gpunap_simctl::{Fault, restores};

use crate::snapshot_support::{Site, crash, is_alive, processes};
use crate::support::{Job, PATIENCE, Random, World, eventually, number, poll, signal};

cases! {
    of_the_job: criu;
    of_the_job_while_criu_holds_it: criu;
    of_the_keeper: criu;
    of_the_snapshot_command: criu;
    of_the_snapshot_command_during_the_keeper_s_copy: criu;
    of_the_snapshot_command_during_the_driver_s_checkpoint: criu;
    of_the_snapshot_command_while_one_rank_is_still_leaving: criu;
    of_the_restore_command: criu;
}

const KILLS: u32 = 50;

/// A trainer that has a snapshot.
struct Trial {
    site: Site,
    random: Random,
    /// How long the command that is to be disturbed has lately taken.
    span: Duration,
    /// The newest snapshot, and a step that it includes.
    newest: (u64, u64),
}

impl Trial {
    fn new(world: World, seed: u64, arguments: &str) -> (Self, Job) {
        let temporary = world.path("tmp");
        fs::create_dir(&temporary).unwrap();
        let site = Site::new(world.with("TMPDIR", temporary));
        let job = site.start(site.trainer("", arguments));
        let step = site.spin(&job);
        let span = Duration::from_secs_f64(site.snapshot(&job, "")["seconds"].as_f64().unwrap());
        (Self { site, random: Random(seed), span, newest: (1, step) }, job)
    }

    fn wait_at_random(&mut self) {
        std::thread::sleep(self.span * self.random.below(1000) as u32 / 1000);
    }

    /// Kills `victim`, or else the command, during a snapshot that follows `step`. Then checks the store.
    /// Returns whether there was something to kill.
    fn disturb(&mut self, job: &Job, step: u64, victim: Option<u32>) -> bool {
        let words = format!("snapshot {} --to STORE --keep 2 --json", job.pid);
        let mut command = self.site.world.begin(&mut self.site.command(&words));
        self.wait_at_random();
        let was_late = command.has_ended();
        victim.or((!was_late).then(|| command.pid())).into_iter().for_each(|pid| signal(pid, libc::SIGKILL));
        // The moments follow the machine's pace, so that about one in six comes after the end.
        self.span = self.span.mul_f64(if was_late { 0.8 } else { 1.05 });
        let outcome = command.finish();
        let verdict = self.site.gpunap("verify STORE --json").json();
        let id = verdict["whole"].as_array().unwrap().last().unwrap().as_u64().unwrap();
        if outcome.status.success() {
            assert_eq!([number(&outcome.json(), "snapshot"), id], [self.newest.0 + 1; 2]);
        } else {
            // Only a command that is killed may have committed without saying so.
            assert!(id == self.newest.0 || id == self.newest.0 + 1 && victim.is_none(), "{id} after {outcome}");
        }
        if id > self.newest.0 {
            self.newest = (id, step);
        }
        victim.is_some() || !was_late
    }

    /// Restores the newest snapshot, and returns the job with a step that it has made since.
    fn restore(&self) -> (Job, u64) {
        let (job, id) = self.site.restore("");
        let step = self.site.spin(&job);
        assert!(id == self.newest.0 && step > self.newest.1, "step {step} of {id} for {:?}", self.newest);
        (job, step)
    }

    /// Kills something other than the job again and again. The job has to run on, and is restored now and then.
    fn spare_the_job(mut self, mut job: Job, victim: impl Fn(&Site, &Job) -> Option<u32>) {
        for kill in 1..=KILLS {
            let (step, victim) = (self.site.spin(&job), victim(&self.site, &job));
            eventually("a kill comes in time", || self.disturb(&job, step, victim));
            self.site.spin(&job);
            if kill % 10 == 0 {
                crash(job);
                job = self.restore().0;
            }
        }
        self.site.snapshot(&job, "");
        assert_eq!(fs::read_dir(self.site.world.path("tmp")).unwrap().count(), 0, "temporary files are left");
    }
}

fn of_the_job(world: World) {
    let (mut trial, mut job) = Trial::new(world, 1, "");
    let mut step = trial.newest.1;
    for _ in 0..KILLS {
        trial.disturb(&job, step, Some(processes(&job)[0]));
        assert!(!job.finish().success());
        (job, step) = trial.restore();
    }
}

/// CRIU then often waits for a thread whose end only it could bring about.
fn of_the_job_while_criu_holds_it(world: World) {
    let (mut trial, mut job) = Trial::new(world, 5, "");
    for _ in 0..10 {
        let (site, root) = (&trial.site, processes(&job)[0]);
        let mut command = site.world.begin(&mut site.command(&format!("snapshot {root} --to STORE")));
        let is_free = || fs::read_to_string(format!("/proc/{root}/status")).unwrap().contains("TracerPid:\t0\n");
        let started = Instant::now();
        while is_free() && !command.has_ended() {
            assert!(started.elapsed() < PATIENCE, "CRIU never takes hold of the job");
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(trial.span * trial.random.below(20) as u32 / 1000);
        signal(root, libc::SIGKILL);
        trial.newest.0 += u64::from(command.finish().status.success());
        assert!(!job.finish().success());
        job = trial.restore().0;
    }
}

fn of_the_keeper(world: World) {
    let (trial, job) = Trial::new(world, 2, "");
    trial.spare_the_job(job, |site, job| {
        let keeper = || job.gpunap("status --json").json()["keeper"]["pid"].as_u64();
        // A job that starts in the same surroundings brings a new keeper.
        let neighbour = keeper().is_none().then(|| site.world.puppet("alloc 0 2M"));
        neighbour.iter().for_each(|_| _ = job.cycle());
        Some(keeper().expect("a keeper") as u32)
    });
}

fn of_the_snapshot_command(world: World) {
    let (trial, job) = Trial::new(world, 3, "partner");
    trial.spare_the_job(job, |_, _| None);
}

/// The job has been through a driver restore by then, so it must not run before the copy has ended.
fn of_the_snapshot_command_during_the_keeper_s_copy(world: World) {
    let job = world.puppet("alloc 0 4M");
    let site = Site::new(world);
    site.snapshot(&job, "");
    let copying = Fault::hang().call("cuMemMap").arm(job.keeper()).unwrap();
    let command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
    eventually("the job is back on the GPU", || copying.hit().is_some() && restores(job.pid).unwrap() == 2);
    eventually("it has its buffers", || job.state() == "paused");
    job.stays_paused_without(command.pid());
    drop(copying);
    job.verify();
    assert_eq!(site.snapshot(&job, "")["snapshot"], 2);
}

fn of_the_snapshot_command_during_the_driver_s_checkpoint(world: World) {
    let [job, restored] = ["", "; churn 1"].map(|it| world.puppet(&format!("alloc 0 4M{it}")));
    let site = Site::new(world);
    restored.cycle();
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(job.pid).unwrap();
    let command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
    assert!(leaving.wait(PATIENCE).is_some());
    restored.stays_idle_without(command.pid());
    drop(leaving);
    restored.make_progress();
    job.verify();
    eventually("it can be saved", || site.gpunap(&format!("snapshot {} --to STORE", job.pid)).status.success());
}

fn of_the_snapshot_command_while_one_rank_is_still_leaving(world: World) {
    let (job, [quick, slow]) = world.launcher();
    [&quick, &slow].iter().for_each(|rank| _ = rank.obey("alloc 0 4M"));
    let site = Site::new(world);
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(slow.pid).unwrap();
    let command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
    eventually("one has left the GPU", || leaving.hit().is_some() && !quick.is_on_gpu());
    signal(command.pid(), libc::SIGKILL);
    eventually("it is back", || restores(quick.pid).unwrap() == 1);
    assert!(poll(Duration::from_secs(1), || (quick.state() == "running").then_some(())).is_none());
    drop(leaving);
    [quick, slow].iter().for_each(Job::verify);
}

/// The processes that a case has started, or restored from those, each with its name.
fn everything(site: &Site) -> Vec<(u32, String)> {
    let mark = site.world.devices().into_os_string().into_string().unwrap() + "\0";
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let read = |pid, file| String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into();
    let is_marked = |environment: String| environment.contains(&mark);
    pids.filter(|&pid| is_marked(read(pid, "environ"))).map(|pid| (pid, read(pid, "comm"))).collect()
}

fn of_the_restore_command(world: World) {
    let (mut trial, job) = Trial::new(world, 4, "partner");
    let (site, originals) = (Site::new(trial.site.world.clone()), processes(&job));
    let mut original = Some(job);
    let started = Instant::now();
    let (first, _) = trial.site.restore("");
    trial.span = started.elapsed();
    crash(first);
    site.order("spin 0");
    for kill in 0..KILLS {
        // First with the job's pids taken, and then with them free.
        original.take_if(|_| kill == KILLS / 2).into_iter().for_each(crash);
        let mut command = trial.site.command("restore STORE");
        let restore = site.world.begin(&mut command);
        trial.wait_at_random();
        // As a shell's `kill -9 %1` does, every third kill takes CRIU along.
        signal(if kill % 3 == 0 { restore.pid().wrapping_neg() } else { restore.pid() }, libc::SIGKILL);
        let was_late = restore.finish().stderr.contains("restored snapshot");
        trial.span = trial.span.mul_f64(if was_late { 0.8 } else { 1.05 });
        let is_original = |pid| original.is_some() && originals.contains(&pid);
        let left =
            || everything(&site).into_iter().filter(|(pid, name)| name != "gpunap-keeper\n" && !is_original(*pid));
        eventually("no process is left waiting", || {
            // A job that was whole runs on without its command.
            let roots = left().filter(|(_, name)| was_late && name == "trainer\n");
            for (pid, _) in roots.filter(|(pid, _)| runs(&site, *pid)) {
                // SAFETY: kill takes plain numbers.
                unsafe { libc::kill(pid as i32, libc::SIGKILL) };
            }
            !left().any(|(pid, _)| is_alive(pid))
        });
    }
    trial.restore();
}

fn runs(site: &Site, pid: u32) -> bool {
    site.gpunap(&format!("status {pid} --json")).stdout.contains("\"state\":\"running\"")
}
