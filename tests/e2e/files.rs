//! The files of a restored job, through the commands. `crates/criu` has a test for each kind of file and fate.

mod random_work;

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::snapshot_support::{Site, flip, hear, restored, until};
use crate::support::{Job, MIB, World, eventually, exit, number, programs, signal};

cases! {
    files_are_saved_incrementally_and_come_back: criu;
    a_snapshot_that_cannot_be_restored_is_named_and_passed_over: criu;
    what_is_exempt_stays_as_it_is: criu;
    a_damaged_file_changes_nothing: criu;
    a_restore_beside_the_original_tries_no_other_snapshot: criu;
    failures_leave_their_log_in_the_store_and_nothing_elsewhere: criu;
    pruning_spares_a_snapshot_with_all_files_and_a_stop_saves_all: criu;
    a_shell_s_status_0_hides_no_failed_restore: criu;
}

/// Says `ready`, and then prints the value of each line of its input.
const EVALUATOR: &str = "
import os, socket, sys
print('ready', flush=True)
for line in sys.stdin:
    print('=', eval(line), flush=True)";

/// A Python job with `data` open, in a folder of its own.
fn start(world: World) -> (Site, Job, PathBuf) {
    let [folder, temporary] = ["job", "tmp"].map(|name| world.path(name));
    fs::create_dir(&folder).and(fs::create_dir(&temporary)).unwrap();
    let site = Site::new(world.with("TMPDIR", temporary));
    let job =
        site.world.start(site.world.under_with("--snapshots", "python3").args(["-c", EVALUATOR]).current_dir(&folder));
    hear(&job, "ready");
    ask(&job, "(data := os.open('data', os.O_RDWR | os.O_CREAT)), os.pwrite(data, b'one', 0)");
    (site, job, folder)
}

#[track_caller]
fn ask(job: &Job, expression: &str) -> String {
    job.send(expression);
    hear(job, "= ").split_off(2)
}

fn crash(job: Job) {
    signal(job.pid, libc::SIGKILL);
    job.finish();
}

fn files_are_saved_incrementally_and_come_back(world: World) {
    let (site, job, folder) = start(world);
    ask(&job, "os.pwrite(data, os.urandom(8 << 20), 3)");
    assert!(number(&site.snapshot(&job, ""), "file_bytes_written") >= 8 * MIB);
    ask(&job, "os.pwrite(data, b'two', 0)");
    let (report, saved) = (site.snapshot(&job, "--keep 1"), fs::read(folder.join("data")).unwrap());
    assert!(number(&report, "file_bytes") >= 8 * MIB && number(&report, "file_bytes_written") < MIB, "{report}");
    crash(job);
    fs::remove_dir_all(&folder).unwrap();
    assert_eq!(ask(&site.restore("").0, "os.pread(data, 3, 0)"), "b'two'");
    assert!(fs::read(folder.join("data")).unwrap() == saved);
}

fn a_snapshot_that_cannot_be_restored_is_named_and_passed_over(world: World) {
    let (site, job, folder) = start(world);
    site.snapshot(&job, "");
    ask(&job, "(large := os.open('large', os.O_RDWR | os.O_CREAT)), os.pwrite(large, os.urandom(2 << 20), 0)");
    let (taken, large) =
        (site.gpunap(&format!("snapshot {} --to STORE --file-budget 1M", job.pid)), folder.join("large"));
    if !taken.stderr.contains("does not hold") {
        // The file system has reflinks, which cost nothing of the budget.
        return assert!(!site.gpunap("inspect STORE").ok().contains("job/large"));
    }
    assert!(site.gpunap("inspect STORE").ok().contains(large.to_str().unwrap()));
    let listed = site.gpunap("inspect STORE --json").json()["snapshots"][1]["uncovered"].take();
    let listed = listed.as_array().unwrap().iter().find(|file| file["path"] == json!(large)).unwrap();
    assert_eq!((&listed["written"], number(listed, "bytes")), (&json!(true), 2 * MIB));
    ask(&job, "os.pwrite(large, b'later', 99999), os.pwrite(data, b'two', 0)");
    crash(job);

    let check = site.gpunap("restore STORE --check --json").json();
    let rows = check["snapshots"].as_array().unwrap();
    assert_eq!(
        (&check["chosen"], &rows[0]["restorable"], &rows[1]["restorable"]),
        (&json!(1), &json!(true), &json!(false))
    );
    assert!(rows[1]["reason"].as_str().unwrap().contains("job/large"), "{check}");
    site.gpunap("restore STORE --check --snapshot 2").refused(exit::FAILED, "job/large");
    assert_eq!(site.gpunap(&format!("restore STORE --check --json --leave {}", large.display())).json()["chosen"], 2);
    assert_eq!((fs::read_dir(&folder).unwrap().count(), fs::read(folder.join("data")).unwrap()), (2, b"two".into()));

    let job = site.start(site.command("restore STORE"));
    let passed_over = hear(&job, "cannot restore snapshot 2");
    assert!(passed_over.contains("job/large") && passed_over.ends_with("trying the one before"), "{passed_over}");
    assert!(hear(&job, "job/data had changed").ends_with("job/data.after-snapshot"));
    assert_eq!((restored(&job), ask(&job, "os.pread(data, 9, 0)").as_str()), (1, "b'one'"));
}

fn pruning_spares_a_snapshot_with_all_files_and_a_stop_saves_all(world: World) {
    let (site, job, folder) = start(world);
    site.snapshot(&job, "");
    let reports = [(); 2].map(|()| site.snapshot(&job, "--file-budget 0 --keep 1"));
    let has_reflinks = reports[1]["uncovered"] == json!([]);
    assert_eq!(site.ids(), if has_reflinks { &[3][..] } else { &[1, 3] });
    site.snapshot(&job, "--file-budget 0 --keep 1 --stop");
    job.finish();
    fs::remove_file(folder.join("data")).unwrap();
    assert_eq!(site.ids(), [4]);
    assert_eq!(ask(&site.restore("").0, "os.pread(data, 9, 0)"), "b'one'");
}

fn a_shell_s_status_0_hides_no_failed_restore(world: World) {
    let site = Site::new(world);
    let mut shell = site.world.under_with("--snapshots", "sh");
    shell.args(["-c", "\"$@\" & read line; exit 0", "sh"]).arg(programs::linked(source!("trainer.c"), &[]));
    let job = site.world.start(shell.arg(site.world.path("order")));
    site.run_to(&job, 3);
    site.snapshot(&job, "--stop");
    job.finish();
    for pack in fs::read_dir(site.store.join("packs")).unwrap().map(|entry| entry.unwrap().path()) {
        (4096..fs::metadata(&pack).unwrap().len()).step_by(1 << 16).for_each(|offset| flip(&pack, offset, 0));
    }
    // The shell's input is at its end now.
    site.gpunap("restore STORE").refused(exit::DAMAGED, "cannot restore snapshot 1");
}

fn what_is_exempt_stays_as_it_is(world: World) {
    let (site, job, folder) = start(world);
    let leave = format!("--leave {}", folder.display());
    site.snapshot(&job, &leave);
    site.snapshot(&job, "");
    ask(&job, "os.pwrite(data, b'two', 0)");
    crash(job);
    for options in ["--snapshot 1", &leave] {
        let (job, _) = site.restore(options);
        assert_eq!(ask(&job, "os.pread(data, 9, 0), os.listdir()"), "(b'two', ['data'])");
        assert!(job.finish().success());
    }
}

fn a_damaged_file_changes_nothing(world: World) {
    let (site, job, folder) = start(world);
    ask(&job, "os.pwrite(data, b'precious' * 999, 0)");
    site.snapshot(&job, "");
    ask(&job, "os.pwrite(data, b'two', 0)");
    crash(job);
    for pack in fs::read_dir(site.store.join("packs")).unwrap().map(|entry| entry.unwrap().path()) {
        let found = fs::read(&pack).unwrap().windows(16).position(|bytes| bytes == b"preciousprecious");
        found.into_iter().for_each(|offset| flip(&pack, offset as u64, 0));
    }
    for words in ["restore STORE --check", "restore STORE"] {
        site.gpunap(words).refused(exit::DAMAGED, "job/data");
    }
    assert!(fs::read(folder.join("data")).unwrap().starts_with(b"two") && fs::read_dir(&folder).unwrap().count() == 1);
}

fn a_restore_beside_the_original_tries_no_other_snapshot(world: World) {
    let (site, job, _) = start(world);
    // The first snapshot has no file that the two would share.
    ask(&job, "os.close(data)");
    site.snapshot(&job, "");
    ask(&job, "(data := os.open('data', os.O_RDWR))");
    site.snapshot(&job, "");
    for words in ["restore STORE", "restore STORE --check"] {
        site.gpunap(words).refused(exit::WRONG_STATE, &format!("still runs as process {}", job.pid));
    }
}

fn failures_leave_their_log_in_the_store_and_nothing_elsewhere(world: World) {
    let (site, job, _) = start(world);
    site.snapshot(&job, "");
    // CRIU cannot save a datagram that is not finished.
    ask(&job, "(udp := socket.socket(socket.AF_INET, socket.SOCK_DGRAM)).setsockopt(socket.IPPROTO_UDP, 1, 1)");
    site.gpunap(&format!("snapshot {} --to STORE", job.pid)).refused(exit::FAILED, "store/logs/dump.log");
    crash(job);
    // A CRIU that fails at once.
    let (criu, broken) = (gpunap_criu::Criu::find().unwrap(), site.world.path("broken"));
    let script = format!(
        "#!/bin/sh\ncase $* in *swrk*) echo 'Error (a.c:1): broken' >&2; exit 1;; esac\nexec {} \"$@\"",
        criu.path().display()
    );
    site.world.run(site.world.bare("sh").args(["-c", "echo \"$1\" >$0; chmod +x $0"]).arg(&broken).arg(script)).ok();
    site.world
        .run(site.command("restore STORE").env("GPUNAP_CRIU", broken))
        .refused(exit::FAILED, "store/logs/restore.log");
    assert!(fs::read_to_string(site.store.join("logs/restore.log")).unwrap().contains("broken"));
    let job = site.start(site.command("restore STORE"));
    until(&job, "restored snapshot");
    eventually("the temporary folder is empty", || fs::read_dir(site.world.path("tmp")).unwrap().count() == 0);
}
