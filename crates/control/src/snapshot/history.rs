//! Which snapshots a supervisor must spare, and which one it restarts from. Nothing here does I/O or reads a clock.
//!
//! A snapshot can be whole and still hold a job that is bound to fail. Two things give that away:
//!
//! - **A loss.** It lacks a process that the snapshot before had. Workers also end by design, so it is only suspect:
//!   the one before is spared until the job has outlived the loss, and is chosen if a crash follows soon.
//! - **A failure that repeats.** The job ends with the same status before it has got past its last crash. Then the
//!   snapshot that it came from is doomed, and so are those taken since.
//!
//! One that lacks a written file may be of no use after the next write, so the newest that lacks none is spared too.
//!
//! All times are the job's running time, which stands still while it waits in a queue.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A job that outlives a loss by this much did not need the process. Collectives time out after half of it at most.
const PROBATION: Duration = Duration::from_secs(3600);
/// A crash this soon after a loss is put down to it.
const SOON: Duration = Duration::from_secs(300);
/// The most snapshots that are spared for losses.
const LOSSES: usize = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The status after `SIGKILL`, which comes from outside and says little about the job.
const KILLED: i32 = 128 + libc::SIGKILL;

/// The names of a snapshot's live processes, by the pid that each sees.
pub type Processes = BTreeMap<i32, String>;

/// See the module. It is kept in the job record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    now: Duration,
    snapshots: BTreeMap<u64, Entry>,
    /// The snapshot that the job last was at.
    last: Option<u64>,
    /// Those that the job has neither made good nor outlived, oldest first.
    losses: Vec<Loss>,
    /// The last crash, until the job has got past it.
    crash: Option<Crash>,
    run: Run,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    processes: Processes,
    taken: Duration,
    /// How long the job went on from here until it crashed.
    lasted: Option<Duration>,
    doomed: bool,
    /// It lacks a file that the job writes.
    #[serde(default)]
    uncovered: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Loss {
    /// The last snapshot that has the process.
    before: u64,
    noticed: Duration,
    spared_until: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Crash {
    status: i32,
    repeats: u32,
}

/// The job since it was last started or restored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Run {
    from: Option<u64>,
    started: Duration,
    first_snapshot: Option<u64>,
}

/// Whether a process has gone, and no new one of its name has taken its place.
fn has_lost(before: &Processes, after: &Processes) -> bool {
    let mut balance = BTreeMap::<&str, i64>::new();
    for (these, those, change) in [(before, after, -1), (after, before, 1)] {
        let only_here = these.iter().filter(|(pid, _)| !those.contains_key(pid));
        only_here.for_each(|(_, name)| *balance.entry(name).or_default() += change);
    }
    balance.values().any(|&change| change < 0)
}

impl History {
    /// The job has run for this much longer.
    pub fn advance(&mut self, time: Duration) {
        self.now = self.now.saturating_add(time);
    }

    /// Forgets the snapshots that are not among `ids`, and returns those of them that it does not know yet.
    pub fn match_up(&mut self, ids: &[u64]) -> Vec<u64> {
        self.snapshots.retain(|id, _| ids.binary_search(id).is_ok());
        self.losses.retain(|loss| self.snapshots.contains_key(&loss.before));
        ids.iter().copied().filter(|id| !self.snapshots.contains_key(id)).collect()
    }

    /// The job begins to run, from this snapshot or afresh.
    pub fn begin(&mut self, from: Option<u64>) {
        self.losses.retain(|loss| Some(loss.before) < from);
        (self.last, self.run) = (from, Run { from, started: self.now, first_snapshot: None });
    }

    /// A restore has tried these snapshots in vain.
    pub fn pass_over(&mut self, ids: impl Iterator<Item = u64>) {
        for id in ids {
            self.snapshots.entry(id).and_modify(|entry| entry.doomed = true);
        }
    }

    /// Notes a snapshot of this age. Returns whether it has lost a process since the one before.
    pub fn add(&mut self, id: u64, processes: Processes, is_covered: bool, age: Duration) -> bool {
        let taken = self.now.saturating_sub(age);
        let lost_since = |id: &u64| self.snapshots.get(id).is_some_and(|it| has_lost(&it.processes, &processes));
        self.losses.retain(|loss| taken < loss.spared_until && lost_since(&loss.before));
        let (before, spared_until) = (self.last.filter(lost_since), taken.saturating_add(PROBATION));
        match (before, self.losses.get_mut(LOSSES - 1)) {
            // An earlier snapshot serves for this loss too.
            (Some(_), Some(last)) => last.spared_until = spared_until,
            (Some(before), None) => self.losses.push(Loss { before, noticed: taken, spared_until }),
            (None, _) => {}
        }
        self.snapshots.insert(id, Entry { processes, taken, lasted: None, doomed: false, uncovered: !is_covered });
        self.last = Some(id);
        self.run.first_snapshot.get_or_insert(id);
        self.crash = self.crash_ahead();
        before.is_some()
    }

    /// The job has asked for a snapshot itself, which shows that it has moved on, however short its run was.
    pub fn note_progress(&mut self) {
        self.crash = None;
    }

    /// The last crash, unless this run has got past it.
    fn crash_ahead(&self) -> Option<Crash> {
        let lasted = self.run.from.and_then(|id| self.snapshots.get(&id)?.lasted);
        let ran = self.now.saturating_sub(self.run.started);
        let has_outlived = lasted.is_some_and(|lasted| ran > lasted + lasted / 2 + Duration::from_secs(1));
        let has_moved_on =
            |crash: &Crash| self.run.first_snapshot.is_some() && (lasted.is_none() || crash.status == KILLED);
        self.crash.filter(|crash| !has_outlived && !has_moved_on(crash))
    }

    /// The job has crashed with this exit status. Returns how long to pause before a restart.
    pub fn crash(&mut self, status: i32) -> Duration {
        let repeats = self.crash_ahead().filter(|last| last.status == status).map_or(0, |last| last.repeats + 1);
        self.crash = Some(Crash { status, repeats });
        let Run { from, started, first_snapshot } = self.run;
        let is_cause = |loss: &&Loss| status != KILLED && self.now.saturating_sub(loss.noticed) < SOON;
        let after_loss = self.losses.iter().find(is_cause).map(|loss| loss.before + 1);
        // All that share a loss with the snapshot that has failed again would fail too.
        let shared_loss = self.losses.iter().rfind(|loss| Some(loss.before) < from).map(|loss| loss.before + 1);
        let repeated = shared_loss.or(from).filter(|_| repeats > 0);
        let doomed_from = after_loss.into_iter().chain(repeated).min();
        for (&id, entry) in &mut self.snapshots {
            entry.doomed |= doomed_from.is_some_and(|first| id >= first);
            if Some(id) == from || first_snapshot.is_some_and(|first| id >= first) {
                entry.lasted = Some(self.now.saturating_sub(entry.taken.max(started)));
            }
        }
        // Then the cause lies outside the job, and may pass.
        if self.snapshots.values().all(|entry| entry.doomed) {
            self.snapshots.values_mut().for_each(|entry| entry.doomed = false);
        }
        repeats.checked_sub(1).map_or(Duration::ZERO, |n| Duration::from_secs(1 << n.min(16)).min(LONGEST_PAUSE))
    }

    /// These snapshots in the order in which to try them.
    pub fn best_first(&self, mut ids: Vec<u64>) -> Vec<u64> {
        ids.sort_by_key(|id| (self.snapshots.get(id).is_some_and(|entry| entry.doomed), std::cmp::Reverse(*id)));
        ids
    }

    /// The snapshots that pruning must spare, beside the newest `keep`.
    pub fn spared(&self, keep: usize) -> Vec<u64> {
        let sound = || self.snapshots.iter().rev().filter(|(_, entry)| !entry.doomed).map(|(&id, _)| id);
        let way_back = sound().filter(|&id| self.crash.is_some() && Some(id) <= self.run.from).take(keep.max(2));
        let covered = sound().find(|id| !self.snapshots[id].uncovered);
        sound().take(keep).chain(way_back).chain(covered).chain(self.losses.iter().map(|loss| loss.before)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A supervisor with `--keep 2`, and its store.
    #[derive(Default)]
    struct Model {
        history: History,
        ids: Vec<u64>,
        lacks_a_file: bool,
    }

    impl Model {
        fn run(&mut self, seconds: u64) -> &mut Self {
            self.history.advance(Duration::from_secs(seconds));
            self
        }

        /// Takes snapshots, ten seconds apart, of a job with these pids.
        fn save(&mut self, count: usize, pids: &[i32]) -> &mut Self {
            for _ in 0..count {
                let id = self.ids.last().map_or(1, |id| id + 1);
                let (processes, is_covered) =
                    (pids.iter().map(|&pid| (pid, "python".into())).collect(), !self.lacks_a_file);
                self.run(10).history.add(id, processes, is_covered, Duration::ZERO);
                self.ids.push(id);
                let spared = self.history.spared(2);
                self.ids.retain(|old| old + 2 > id || spared.contains(old));
                assert_eq!(self.history.match_up(&self.ids), [0; 0]);
            }
            self
        }

        /// Returns the snapshot to restart from, and the pause. The history goes through its stored form.
        fn crash(&mut self, status: i32) -> (u64, u64) {
            let pause = self.history.crash(status);
            self.history = serde_json::from_value(serde_json::json!(self.history)).unwrap();
            let from = self.history.best_first(self.ids.clone()).first().copied();
            self.history.begin(from);
            (from.unwrap_or(0), pause.as_secs())
        }
    }

    #[test]
    fn the_snapshot_before_a_loss_is_spared_and_chosen() {
        let mut model = Model::default();
        assert_eq!(model.save(3, &[1, 2]).save(5, &[1]).ids, [3, 7, 8]);
        assert_eq!(model.crash(1), (3, 0));
        assert_eq!(model.save(1, &[1, 2]).ids, [3, 8, 9]);
        assert_eq!(model.save(10, &[1, 2]).ids, [18, 19]);
    }

    #[test]
    fn the_newest_snapshot_with_all_files_is_spared() {
        let mut model = Model::default();
        model.save(3, &[1]).lacks_a_file = true;
        assert_eq!(model.save(5, &[1]).ids, [3, 7, 8]);
        model.lacks_a_file = false;
        assert_eq!(model.save(1, &[1]).ids, [8, 9]);
    }

    #[test]
    fn a_snapshot_that_was_passed_over_displaces_no_other() {
        let mut model = Model::default();
        model.save(2, &[1]).history.pass_over([2].into_iter());
        model.history.begin(Some(1));
        assert_eq!(model.save(1, &[1]).history.best_first(vec![1, 2, 3]), [3, 1, 2]);
        assert_eq!(model.ids, [1, 2, 3]);
    }

    #[test]
    fn a_loss_long_ago_is_blamed_only_when_the_failure_repeats() {
        let mut model = Model::default();
        assert_eq!(model.save(1, &[1, 2]).save(60, &[1]).crash(1), (61, 0));
        assert_eq!(model.crash(1), (1, 1));
    }

    #[test]
    fn a_loss_is_forgiven_once_it_is_outlived_or_made_good() {
        assert_eq!(Model::default().save(1, &[1, 2]).save(1, &[1]).run(3600).save(2, &[1]).ids, [3, 4]);
        assert_eq!(Model::default().save(1, &[1, 2]).save(2, &[1]).save(1, &[1, 3]).ids, [3, 4]);
    }

    #[test]
    fn only_a_namesake_makes_a_loss_good() {
        let job = |pid, name: &str| Processes::from([(1, "sh".into()), (pid, name.into())]);
        assert!(has_lost(&job(2, "python"), &job(3, "sleep")));
        assert!(!has_lost(&job(2, "python"), &job(3, "python")) && !has_lost(&job(2, "python"), &job(2, "renamed")));
    }

    #[test]
    fn many_losses_spare_few_snapshots_and_one_before_the_last() {
        let (mut model, pids) = (Model::default(), [1, 2, 3, 4, 5, 6, 7, 8]);
        (2..=8).rev().for_each(|count| _ = model.save(1, &pids[..count]));
        assert_eq!(model.ids, [1, 2, 3, 6, 7]);
        assert_eq!(model.run(3500).save(1, &[1]).run(3000).save(2, &[1]).ids, [3, 9, 10]);
    }

    #[test]
    fn failures_that_repeat_go_further_back_with_a_growing_pause() {
        let mut model = Model::default();
        assert_eq!(model.save(5, &[1]).run(25).crash(1), (5, 0));
        // The doomed job's own snapshots do not displace the way back.
        assert_eq!(model.save(2, &[1]).run(5).ids, [4, 5, 6, 7]);
        assert_eq!(model.crash(1), (4, 1));
        // With none left to try, it begins again with the newest.
        assert_eq!([(); 7].map(|()| model.crash(1)), [(7, 2), (6, 4), (5, 8), (4, 16), (7, 32), (6, 60), (5, 60)]);
    }

    #[test]
    fn another_status_or_progress_is_no_repeat() {
        let mut model = Model::default();
        assert_eq!(model.save(2, &[1]).run(5).crash(1), (2, 0));
        assert_eq!(model.crash(2), (2, 0));
        assert_eq!(model.run(5).crash(2), (2, 0));
        assert_eq!(model.run(100).crash(KILLED), (2, 0));
        assert_eq!(model.save(1, &[1]).crash(KILLED), (3, 0));
        assert_eq!(model.run(60).crash(1), (3, 0));
        model.save(1, &[1]).history.note_progress();
        assert_eq!(model.crash(1), (4, 0));
    }

    #[test]
    fn a_job_without_snapshots_pauses_too() {
        let mut model = Model::default();
        assert_eq!([(); 3].map(|()| model.crash(4)), [(0, 0), (0, 1), (0, 2)]);
    }
}
