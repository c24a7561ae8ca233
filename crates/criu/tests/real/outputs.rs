//! Files that the job has open or mapped for writing, whatever becomes of them and their names.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::sync::{Arc, Mutex};

use gpunap_criu::{DumpOptions, FileSink};

use crate::harness::{Job, criu, eventually, names_in};

const DATA: &str = "
import mmap
data = os.open('data', os.O_RDWR | os.O_CREAT, 0o640)
os.pwrite(data, b'one', 0)
with open('mapped', 'w+b') as file:
    file.truncate(1 << 20)
    mapped = mmap.mmap(file.fileno(), 0)
mapped[:3] = b'one'
def change():
    os.pwrite(data, b'twotwo', 0)
    mapped[:3] = b'two'
def values():
    return os.pread(data, 9, 0), mapped[:3]";

#[test]
#[ignore = "needs CRIU"]
fn data_and_mappings_go_back_and_remain_the_same_files() {
    let mut job = Job::start(DATA);
    let (snapshot, inode) = (job.dump(), fs::metadata(job.path("data")).unwrap().ino());
    job.ask("change()");
    job.kill();
    let (before, check) = (job.contents(), criu().check_restore(&snapshot.images, &snapshot.tree, Default::default()));
    assert!(check.unwrap().join("\n").contains("data would be rolled back") && job.contents() == before);
    job.restore(&snapshot);
    assert_eq!(job.ask("values()"), "(b'one', b'one')");
    assert_eq!(fs::metadata(job.path("data")).unwrap().ino(), inode);
    assert!(job.read("data.after-snapshot") == "twotwo" && job.read("mapped.after-snapshot").starts_with("two"));
    assert_eq!(job.notes().lines().count(), 2, "{}", job.notes());

    job.kill();
    job.restore(&snapshot);
    assert_eq!(job.notes(), "", "what has not changed is not kept again");
}

#[test]
#[ignore = "needs CRIU"]
fn a_file_comes_back_whatever_has_taken_its_name() {
    let mut job = Job::start(DATA);
    let snapshot = job.dump();
    job.kill();
    fs::write(job.path("precious"), "kept").unwrap();
    for name in ["data", "mapped"] {
        fs::remove_file(job.path(name)).unwrap();
    }
    symlink("precious", job.path("data")).unwrap();
    fs::create_dir_all(job.path("mapped/inner")).unwrap();
    job.restore(&snapshot);
    assert_eq!(job.ask("values(), change()"), "((b'one', b'one'), None)");
    assert_eq!([job.read("data"), job.read("precious"), job.read("data.after-snapshot")], ["twotwo", "kept", "kept"]);
    assert!(job.path("mapped.after-snapshot/inner").is_dir());
    assert_eq!(fs::metadata(job.path("data")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
#[ignore = "needs CRIU"]
fn old_hard_links_follow_and_new_ones_keep_their_contents() {
    let mut job = Job::start(&format!("{DATA}\nos.link('data', 'twin'); twin = open('twin', 'rb', buffering=0)"));
    let snapshot = job.dump();
    job.ask("change(), os.link('mapped', 'backup')");
    job.kill();
    job.restore(&snapshot);
    assert_eq!((job.ask("values()").as_str(), job.read("twin").as_str()), ("(b'one', b'one')", "one"));
    assert!(job.read("backup").starts_with("two"));

    job.kill();
    ["data", "twin"].into_iter().for_each(|name| fs::remove_file(job.path(name)).unwrap());
    job.restore(&snapshot);
    assert_eq!(job.ask("change() or twin.read()"), "b'twotwo'");
    assert_eq!([job.read("data"), job.read("twin")], ["twotwo"; 2]);
}

#[test]
#[ignore = "needs CRIU"]
fn a_finished_checkpoint_stays_while_its_draft_comes_back() {
    let mut job = Job::start(
        "
from pathlib import Path
os.makedirs('staging/inner')
Path('staging/inner/config').write_text('closed')
model = open('staging/model', 'wb', buffering=0)
model.write(b'first ')
def finish(name):
    model.write(b'second'), model.close(), Path('staging/late').write_text('late')
    os.rename('staging', name)",
    );
    let snapshot = job.dump();
    job.ask("finish('one')");
    job.kill();
    job.restore(&snapshot);
    assert_eq!(job.read("staging/model"), "first ");
    assert_eq!(names_in(&job.path("staging")), ["inner", "model"]);
    job.ask("finish('two')");
    for folder in ["one", "two"] {
        assert_eq!(
            ["model", "inner/config"].map(|name| job.read(&format!("{folder}/{name}"))),
            ["first second", "closed"]
        );
    }
}

#[test]
#[ignore = "needs CRIU"]
fn what_is_beyond_the_budget_is_listed_and_must_be_unchanged_or_exempt() {
    let mut job = Job::start("large, small = [os.open(name, os.O_RDWR | os.O_CREAT) for name in ('large', 'small')]");
    job.ask("os.pwrite(large, b'x' * 99999, 0), os.pwrite(small, b'one', 0)");
    let snapshot = job.dump_as(DumpOptions { budget: 50000, ..DumpOptions::default() });
    let written: Vec<_> = snapshot.tree.uncovered().into_iter().filter(|file| file.written).collect();
    assert_eq!((written.len(), &written[0].path, written[0].bytes), (1, &job.path("large"), 99999));
    job.kill();
    job.restore(&snapshot);
    job.ask("os.pwrite(large, b'y', 50000), os.pwrite(small, b'two', 0)");
    job.kill();
    let refusal = job.refusal_of(&snapshot);
    assert!(refusal.contains("(python3) writes, has changed") && refusal.contains("--leave"), "{refusal}");
    job.restored = Some(job.try_restore_leaving(&criu(), &snapshot, &[job.path("large")]).unwrap());
    assert_eq!(job.ask("os.pread(large, 1, 50000), os.pread(small, 9, 0)"), "(b'y', b'one')");
}

#[test]
#[ignore = "needs CRIU"]
fn version_1_leaves_a_data_file_that_it_does_not_hold() {
    let mut job = Job::start("data = os.open('data', os.O_RDWR | os.O_CREAT); os.pwrite(data, b'one', 0)");
    let snapshot = job.dump_uncovered().in_version_1();
    job.ask("os.pwrite(data, b'two', 3)");
    job.kill();
    assert!(job.restore(&snapshot).notes()[0].contains("is not rolled back"));
    assert_eq!(job.ask("os.pread(data, 9, 0)"), "b'onetwo'");
}

#[test]
#[ignore = "needs CRIU"]
fn files_are_saved_as_a_job_with_mounts_of_its_own_sees_them() {
    let mut job = Job::new();
    fs::create_dir(job.path("private")).unwrap();
    fs::write(job.path("private/data"), "the host's").unwrap();
    let code = format!(
        "
import ctypes
libc = ctypes.CDLL(None)
assert libc.unshare({}) == libc.mount(None, b'/', None, {}, None) == libc.mount(b'x', b'private', b'tmpfs', 0, None) == 0
data = open('private/data', 'w+b', buffering=0)
data.write(b'its own')
os.execv(sys.executable, [sys.executable, sys.argv[0], f'data = {{os.set_inheritable(data.fileno(), True) or data.fileno()}}'])",
        libc::CLONE_NEWNS,
        libc::MS_REC | libc::MS_PRIVATE
    );
    job.launch(&code, |command| command);
    job.cycle();
    assert_eq!(job.ask("os.pread(data, 9, 0)"), "b'its own'");
    assert_eq!(job.read("private/data.after-snapshot"), "the host's");
}

/// Notes the size of each file that is read.
#[derive(Default)]
struct Sizes(Mutex<Vec<u64>>);

impl Sizes {
    fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl FileSink for Sizes {
    fn save(&self, _name: &str, file: &fs::File) -> std::io::Result<()> {
        file.metadata().map(|file| self.0.lock().unwrap().push(file.len()))
    }

    fn reflink(&self, _name: &str, _file: &fs::File) -> std::io::Result<bool> {
        Ok(false)
    }

    fn reuse(&self, _name: &str) -> std::io::Result<bool> {
        Ok(true)
    }

    fn forget(&self, _name: &str) {}
}

#[test]
#[ignore = "needs CRIU"]
fn only_files_that_have_changed_are_read_in_the_stall_or_for_the_next_snapshot() {
    let job = Job::start(DATA);
    let age = |name| fs::metadata(job.path(name)).unwrap().modified().unwrap().elapsed().unwrap_or_default();
    eventually("the files to settle", || (age("mapped").as_millis() > 2100).then_some(()));
    // Elsewhere a write to a mapping need not show.
    let notices = [0xEF53, 0x5846_5342, 0x9123_683E].contains(&rustix::fs::statfs(job.path("")).unwrap().f_type);
    let (sink, always) = (Arc::new(Sizes::default()), if notices { &[][..] } else { &[1 << 20] });
    let prepare = |base| {
        let options = DumpOptions { sink: Some(sink.clone()), base, ..DumpOptions::default() };
        criu().prepare_dump_as(job.pid(), &job.new_images(), &job.work(), options).unwrap()
    };
    let first = prepare(None);
    assert!(sink.take().contains(&(1 << 20)));
    let base = first.run().unwrap();
    assert_eq!(sink.take(), always);
    let second = prepare(Some(&base));
    assert_eq!(sink.take(), always);
    job.ask("change()");
    second.run().unwrap();
    assert_eq!(sink.take(), [6, 1 << 20]);
}
