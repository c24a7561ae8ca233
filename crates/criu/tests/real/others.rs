//! What others do to the job's paths before and during a restore.

use std::fs;
use std::os::unix::fs::{chown, lchown, symlink};

use crate::harness::{Job, criu, names_in};

const USER: Option<u32> = Some(4242);

const FILES: &str = "
os.mkdir('out')
data, gone, log = [open('out/' + name, mode, buffering=0) for name, mode in [('data', 'wb'), ('gone', 'wb'), ('log', 'ab')]]
data.write(b'one'), gone.write(b'one'), log.write(b'one')";

#[test]
#[ignore = "needs CRIU"]
fn a_new_link_is_followed_only_if_it_is_root_s_or_leads_to_its_owner_s() {
    let mut job = Job::start(FILES);
    let snapshot = job.dump();
    job.kill();
    fs::create_dir(job.path("other")).and(fs::write(job.path("other/data"), "precious")).unwrap();
    let link = |target, name, owner| symlink(job.path(target), job.path(name)).and(lchown(job.path(name), owner, None));
    link("other", "second", USER).unwrap();
    for (name, target, owner) in [
        ("out", "other", USER),
        ("out", "second", None),
        ("out/log", "other/data", USER),
        ("out/data", "other/data", USER),
    ] {
        fs::rename(job.path(name), job.path("moved")).and(link(target, name, owner)).unwrap();
        let refusal = job.refusal_of(&snapshot);
        assert!(refusal.contains("is a symbolic link of user 4242"), "{refusal}");
        assert!(job.try_restore_leaving(&criu(), &snapshot, &[job.path(name)]).is_err());
        assert!(names_in(&job.path("other")) == ["data"] && job.read("other/data") == "precious");
        fs::remove_file(job.path(name)).and(fs::rename(job.path("moved"), job.path(name))).unwrap();
    }
    fs::rename(job.path("out"), job.path("other/out")).and(link("other/out", "out", None)).unwrap();
    for owner in [None, USER] {
        chown(job.path("other/out"), owner, None).and(lchown(job.path("out"), owner, None)).unwrap();
        fs::remove_file(job.path("out/gone")).unwrap();
        job.restore(&snapshot);
        job.ask("data.write(b'two')");
        assert_eq!([job.read("other/out/data"), job.read("other/out/gone")], ["onetwo", "one"]);
        job.kill();
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_rollback_keeps_what_was_written_meanwhile_and_goes_on_after_a_failure() {
    let mut job = Job::start(FILES);
    let snapshot = job.dump();
    job.ask("data.write(b'two')");
    job.kill();
    fs::remove_file(job.path("out/gone")).unwrap();
    let restored = job.try_restore(&criu(), &snapshot).unwrap();
    fs::write(job.path("out/data"), "new").and(fs::write(job.path("out/gone"), "NEW")).unwrap();
    let said = restored.roll_back().unwrap_err().to_string();
    let kept = ["out/data.after-snapshot.2", "out/gone.after-snapshot"];
    assert_eq!(
        (kept.map(|name| job.read(name)), job.read("out/data")),
        (["new".into(), "NEW".into()], "onetwo".into())
    );
    assert!(kept.iter().all(|name| said.contains(name)) && !job.path("out/gone").exists(), "{said}");

    // Whichever of the two is rolled back first.
    for (replaced, other) in [("out/data", "out/gone"), ("out/gone", "out/data")] {
        fs::write(job.path(replaced), replaced).and(fs::write(job.path(other), "later")).unwrap();
        let restored = job.try_restore(&criu(), &snapshot).unwrap();
        fs::write(job.path("new"), "another").and(fs::rename(job.path("new"), job.path(replaced))).unwrap();
        let said = restored.roll_back().unwrap_err().to_string();
        assert!(said.contains("another file now"), "{said}");
        assert_eq!([job.read(replaced), job.read(other)], ["another", "later"]);
        assert!(names_in(&job.path("out")).iter().any(|name| job.read(&format!("out/{name}")) == replaced));
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_written_file_that_is_parted_from_its_other_name_is_named() {
    let mut job = Job::start(&format!("{FILES}\nos.link('out/data', 'twin'); os.remove('out/data')"));
    job.cycle();
    assert!(job.notes().contains("out/data") && job.notes().contains("writes on in a copy"), "{}", job.notes());
}
