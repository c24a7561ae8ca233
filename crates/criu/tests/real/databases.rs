//! SQLite, in each journal mode.

use std::fs;

use crate::harness::{Job, names_in};

const MODES: [&str; 5] = ["delete", "truncate", "persist", "memory", "wal"];

/// A database for each mode. A small cache makes a transaction write to the files before its commit.
fn job() -> Job {
    Job::start(&format!(
        "
import sqlite3
dbs = [sqlite3.connect(mode) for mode in {MODES:?}]
for db, mode in zip(dbs, {MODES:?}):
    db.executescript(f'pragma journal_mode={{mode}}; pragma cache_size=2; pragma synchronous=off; create table t (step, pad)')
def insert(step):
    [db.execute('insert into t values (?, zeroblob(30000))', [step]) for db in dbs]
def commit():
    [db.commit() for db in dbs]
def rows(name):
    db = sqlite3.connect(name)
    return db.execute('pragma integrity_check').fetchone()[0] + str([step for step, in db.execute('select step from t')])
insert(1), commit()"
    ))
}

#[track_caller]
fn assert_rows(job: &Job, ending: &str, modes: &[&str], expected: &str) {
    for mode in modes {
        assert_eq!(job.ask(&format!("rows('{mode}{ending}')")), format!("ok{expected}"), "{mode}{ending}");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_database_goes_back_and_what_is_kept_of_it_can_be_opened() {
    let mut job = job();
    let snapshot = job.dump();
    job.ask("insert(2), commit(), insert(3)");
    job.kill();
    job.restore(&snapshot);
    assert!(!job.path("delete-journal").exists(), "it would undo what the job writes next");
    job.ask("insert(4), commit()");
    assert_rows(&job, "", &MODES, "[1, 4]");
    // A journal in memory is lost with the job.
    assert_rows(&job, ".after-snapshot", &["delete", "truncate", "persist", "wal"], "[1, 2]");
    assert_eq!(job.notes().lines().count(), MODES.len(), "{}", job.notes());
}

#[test]
#[ignore = "needs CRIU"]
fn a_transaction_goes_on_also_in_a_database_that_was_removed() {
    let mut job = job();
    job.ask("insert(2)");
    let snapshot = job.dump();
    for remove in [false, true, false] {
        job.ask("commit(), insert(3), commit(), [db.close() for db in dbs]");
        job.kill();
        // A file that is still open keeps its inode's number from the new one.
        let _old = MODES.map(|mode| fs::File::open(job.path(mode)).unwrap());
        for name in names_in(&job.path("")).into_iter().filter(|_| remove) {
            fs::remove_file(job.path(&name)).unwrap();
        }
        job.restore(&snapshot);
        job.ask("commit(), insert(4), commit()");
        assert_rows(&job, "", &MODES, "[1, 2, 4]");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_database_that_another_process_writes_is_left_unless_that_would_break_a_transaction() {
    let mut job = job();
    let idle = job.dump();
    job.ask("dbs[0].execute('insert into t values (2, 0)')");
    let busy = job.dump();
    job.kill();
    let other = Job::start(&format!(
        "import sqlite3; dbs = [sqlite3.connect({:?} + mode) for mode in {MODES:?}]",
        job.path("")
    ));
    other.ask("[db.executescript('insert into t values (7, 0)') for db in dbs]");
    assert!(job.refusal_of(&busy).contains("within a transaction"));
    job.restore(&idle);
    job.ask("insert(8), commit()");
    assert_rows(&job, "", &MODES, "[1, 7, 8]");
}

#[test]
#[ignore = "needs CRIU"]
fn an_old_log_is_not_put_beside_a_database_that_is_left() {
    let mut job = job();
    let snapshot = job.dump();
    job.ask("insert(2), commit(), [db.close() for db in dbs]");
    job.kill();
    assert!(!job.path("wal-wal").exists());
    job.restored = Some(job.try_restore_leaving(&crate::harness::criu(), &snapshot, &[job.path("")]).unwrap());
    job.ask("insert(3), commit()");
    assert_rows(&job, "", &MODES, "[1, 2, 3]");
}
