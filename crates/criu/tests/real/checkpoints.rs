//! Files that a snapshot catches half written, and does not hold.

use std::fs;

use gpunap_criu::DumpOptions;

use crate::harness::{Job, Snapshot, criu};

fn half_way() -> Job {
    Job::start(
        "
os.mkdir('out')
model = open('out/model.tmp', 'wb', buffering=0)
model.write(b'first ')",
    )
}

fn dump_leaving_the_folder(job: &Job) -> Snapshot {
    job.dump_as(DumpOptions { leave: &[job.path("out")], ..DumpOptions::default() })
}

#[test]
#[ignore = "needs CRIU"]
fn one_that_is_left_and_has_been_finished_gets_no_second_tail() {
    let mut job = half_way();
    let snapshot = dump_leaving_the_folder(&job);
    job.ask("model.write(b'second')");
    job.kill();
    job.restore(&snapshot);
    job.ask("model.write(b'second')");
    assert_eq!(job.read("out/model.tmp"), "first second");
}

#[test]
#[ignore = "needs CRIU"]
fn one_that_has_lost_its_head_goes_on_only_if_it_is_named() {
    let mut job = half_way();
    let (snapshot, draft) = (dump_leaving_the_folder(&job), job.path("out/model.tmp"));
    job.kill();
    fs::rename(&draft, job.path("elsewhere")).unwrap();
    for later in [None, Some("a later checkpoint"), Some("")] {
        later.into_iter().for_each(|later| fs::write(&draft, later).unwrap());
        assert!(job.refusal_of(&snapshot).contains(&format!("--leave {}", draft.display())), "{later:?}");
        assert!(job.try_restore_leaving(&criu(), &snapshot, &[job.path("out")]).is_err(), "{later:?}");
    }
    fs::remove_file(&draft).unwrap();
    job.restored = Some(job.try_restore_leaving(&criu(), &snapshot, &[draft]).unwrap());
    job.ask("model.write(b'second')");
    assert_eq!(job.read("out/model.tmp"), "second");
}

#[test]
#[ignore = "needs CRIU"]
fn another_file_with_the_same_ends_is_not_taken_for_it() {
    let mut job = half_way();
    job.ask("model.write(b'.' * 5000 + b'old' + b'.' * 5000)");
    let snapshot = job.dump_uncovered();
    job.kill();
    let later = job.read("out/model.tmp").replace("old", "new") + "second";
    fs::rename(job.path("out/model.tmp"), job.path("elsewhere")).unwrap();
    for name in ["out/model.pt", "out/model.tmp"] {
        fs::write(job.path(name), &later).unwrap();
        assert!(job.refusal_of(&snapshot).contains("does not hold it"), "{name}");
    }
    fs::rename(job.path("elsewhere"), job.path("out/renamed")).unwrap();
    job.restore(&snapshot);
    assert!(job.read("out/model.tmp").contains("old"));
}

#[test]
#[ignore = "needs CRIU"]
fn the_last_dump_holds_it_whatever_the_budget_and_a_new_folder_is_named() {
    let mut job = half_way();
    let snapshot = job.dump_as(DumpOptions { budget: 0, is_last: true, ..DumpOptions::default() });
    job.kill();
    fs::remove_dir_all(job.path("out")).unwrap();
    job.restore(&snapshot);
    assert_eq!(job.read("out/model.tmp"), "first ");
    assert!(job.notes().contains("/out is gone; the job goes on in a new one"), "{}", job.notes());
}

#[test]
#[ignore = "needs CRIU"]
fn one_that_is_closed_before_the_freeze_costs_nothing_of_the_budget() {
    let job = half_way();
    job.ask("model.write(b'x' * 40000)");
    let options = DumpOptions { budget: 50000, ..DumpOptions::default() };
    let dump = criu().prepare_dump_as(job.pid(), &job.new_images(), &job.work(), options).unwrap();
    job.ask("model.close(), (second := open('second', 'wb', buffering=0)).write(b'x' * 40000)");
    assert_eq!(dump.run().unwrap().uncovered().iter().find(|file| file.written), None);
}
