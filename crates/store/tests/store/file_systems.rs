//! Full disks, and file systems that lack direct I/O, holes or the permission to write.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io, ptr, thread};

use gpunap_store::{CHUNK, Error, Saved, Store, Writer};
use serde_json::json;

use crate::common::*;

fn large_file() -> fs::File {
    file_of(&bytes(&(1..=100).collect::<Vec<_>>()))
}

/// Fails a snapshot in each way of writing, with no room for 100 chunks or 4 MiB of metadata.
fn run_out_of_space(writer: &Writer, file: &fs::File) {
    save(writer, &job([1, 2]));
    writer.set_job_record(&json!("old")).unwrap();
    let (before, long) = (tree(writer.path()), json!("x".repeat(4 << 20)));
    let with_file = || writer.begin()?.add_file("large", file).map(drop);
    for result in [
        finish(writer.begin().unwrap(), &job(1..=100)).map(drop),
        with_file(),
        writer.begin().unwrap().commit(long.clone()).map(drop),
        writer.set_job_record(&long),
    ] {
        assert!(matches!(result, Err(Error::Full { .. })), "{result:?}");
        assert_error(result, "out of disk space for ");
    }
    assert_eq!(tree(writer.path()), before);
    assert_eq!(writer.job_record().unwrap(), Some(json!("old")));
    assert_holds(writer, 1, &job([1, 2]));
    save(writer, &job([1, 3]));
}

#[test]
fn a_limit_on_file_size_fails_the_snapshot_and_nothing_else() {
    if let Some(path) = child_store() {
        let file = large_file();
        let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
        // SAFETY: ignoring a signal runs no code, and `limit` outlives the call.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        return run_out_of_space(&Store::open_for_writing(path).unwrap(), &file);
    }
    let folder = scratch();
    let output = child(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_holds(&Store::open(folder.path()).unwrap(), 2, &job([1, 3]));
}

fn mount(kind: &CStr, target: &Path, flags: libc::c_ulong, options: &CStr) {
    let target = CString::new(target.as_os_str().as_bytes()).unwrap();
    // SAFETY: all four are C strings that outlive the call.
    let result = unsafe { libc::mount(ptr::null(), target.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) };
    assert_eq!(result, 0, "cannot mount: {}", io::Error::last_os_error());
}

/// Runs `test` on a new file system that only its own thread sees.
fn on_mount(kind: &CStr, options: &CStr, test: impl FnOnce(&Path) + Send) {
    let folder = scratch();
    thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: the call takes no memory and affects this thread alone.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0, "{}", io::Error::last_os_error());
            mount(c"", Path::new("/"), libc::MS_REC | libc::MS_PRIVATE, c"");
            mount(kind, folder.path(), 0, options);
            test(folder.path());
        });
    });
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_full_disk_fails_the_snapshot_and_can_be_pruned() {
    on_mount(c"tmpfs", c"size=2m", |folder| {
        let writer = Store::open_for_writing(folder.join("store")).unwrap();
        run_out_of_space(&writer, &large_file());
        fs::write(folder.join("filler"), vec![1; 2 << 20]).unwrap_err();
        drop(writer);
        let writer = Store::open_for_writing(folder.join("store")).unwrap();
        assert_eq!(writer.prune(1).unwrap().removed, [1]);
        assert_eq!(allocated_chunks(&writer), 2);
        assert_holds(&writer, 2, &job([1, 3]));
    });
}

#[test]
#[ignore = "needs root, to mount a ramfs"]
fn without_direct_io_or_holes_space_stays_bounded() {
    on_mount(c"ramfs", c"mode=700", |folder| {
        let writer = Store::open_for_writing(folder).unwrap();
        // Each snapshot changes one chunk fewer, which would pin a pack of dead chunks for ever.
        for id in 1..=40 {
            let job = job((1..=40).map(|chunk| chunk << 8 | chunk.min(id)));
            save(&writer, &job);
            writer.prune(1).unwrap();
            assert_holds(&writer, id.into(), &job);
            let packs = tree(&folder.join("packs"));
            assert!(packs[1..].iter().map(|pack| pack.metadata().unwrap().len()).sum::<u64>() <= chunks(3 * 40));
        }
    });
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_read_only_store_is_read_and_verified() {
    on_mount(c"tmpfs", c"mode=700", |folder| {
        let writer = Store::open_for_writing(folder).unwrap();
        save(&writer, &job([1]));
        save(&writer, &job([2]));
        drop(writer);
        flip(&folder.join("packs/2-0.pack"), 0, 0);
        mount(c"", folder, libc::MS_REMOUNT | libc::MS_BIND | libc::MS_RDONLY, c"");
        let store = Store::open(folder).unwrap();
        assert_holds(&store, 1, &job([1]));
        assert_eq!(store.verify(None).unwrap().len(), 1);
        assert_error(Store::open_for_writing(folder), "Read-only file system");
    });
}

#[test]
#[ignore = "needs root and mkfs.xfs, to mount a file system with reflinks"]
fn large_files_are_reflinked_where_that_can_be_done() {
    on_mount(c"tmpfs", c"mode=700", |folder| {
        let script = "truncate -s 320M image && mkfs.xfs -q -m reflink=1 image && mkdir xfs && mount -o loop image xfs";
        assert!(Command::new("sh").args(["-c", script]).current_dir(folder).status().unwrap().success());
        let create = |name| fs::File::create_new(folder.join("xfs").join(name)).unwrap();
        let (writer, file, copy) =
            (Store::open_for_writing(folder.join("xfs/store")).unwrap(), create("a"), create("b"));
        let content = &bytes(&(0..40).collect::<Vec<_>>())[..40 * CHUNK - 5];
        file.write_all_at(content, 0).unwrap();

        let pending = writer.begin().unwrap();
        for _ in 0..2 {
            assert_eq!(
                pending.add_file("a", &file).unwrap(),
                Saved { size: content.len() as u64, written: 0, reflinked: true }
            );
        }
        file.write_all_at(b"after the stall", 9).unwrap();
        pending.commit(json!(null)).unwrap();
        let pending = writer.begin().unwrap();
        assert!(pending.carry_file("a").unwrap().unwrap().reflinked);
        pending.commit(json!(null)).unwrap();
        assert!(!writer.path().join("snapshots/1/reflink-0").exists());
        assert_eq!((writer.prune(1).unwrap().removed, allocated_chunks(&writer)), (vec![1], 0));

        let snapshot = writer.snapshot(2).unwrap();
        snapshot.extract_file("a", &copy).unwrap();
        assert!(content_of(&copy) == content && extracted(&snapshot, "a").unwrap() == content);
        assert!(snapshot.file_matches("a", &copy).unwrap() && !snapshot.file_matches("a", &file).unwrap());
        assert_eq!(writer.verify(None).unwrap(), []);
        writer.check_private().unwrap();

        flip(&writer.path().join("snapshots/2/reflink-0"), chunks(3), 0);
        assert_error(snapshot.extract_file("a", &copy), "reflink-0 at byte 196608");
        assert_eq!((content_of(&copy).len(), writer.verify(None).unwrap().len()), (0, 1));
        assert_eq!(writer.begin().unwrap().carry_file("a").unwrap(), None);
    });
}
