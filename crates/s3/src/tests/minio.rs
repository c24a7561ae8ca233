//! Against a real server.

use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::scope;
use std::time::{Duration, SystemTime};

use gpunap_minio::{Relay, Server};
use gpunap_store::Error;

use super::*;
use crate::bucket::{Bucket, Condition, LARGEST};
use crate::head::Head;
use crate::index::{self, Index};

/// For a machine that is going to be cut off. A busy server has to answer in half of it.
const IMPATIENT: (&str, &str) = ("GPUNAP_S3_TIMEOUT", "20");
/// For one that is held up for as long as others take.
const PATIENT: (&str, &str) = ("GPUNAP_S3_TIMEOUT", "600");
/// So that a transfer which is held up has some objects done and some not begun.
const ONE_BY_ONE: (&str, &str) = ("GPUNAP_S3_CONNECTIONS", "1");

struct Site(Server);

impl Site {
    fn new() -> Self {
        Self(Server::start(&std::env::temp_dir()).unwrap())
    }

    fn machine(&self) -> Machine {
        self.machine_at(URL, &[])
    }

    fn machine_at(&self, url: &str, changes: &[(&str, &str)]) -> Machine {
        Machine::new(url, self.0.variables(self.0.address), changes)
    }

    fn relayed(&self, changes: &[(&str, &str)]) -> (Machine, Relay) {
        let relay = Relay::start(self.0.address).unwrap();
        (Machine::new(URL, self.0.variables(relay.address), changes), relay)
    }

    fn bucket(&self) -> Bucket {
        Bucket::connect(&self.machine().settings).unwrap()
    }

    /// The whole MiB in the bucket.
    fn size(&self) -> u64 {
        self.bucket().list("").unwrap().values().map(|status| status.size).sum::<u64>() / MIB
    }

    /// The index of a snapshot, and the first of its objects that holds a file of such a name.
    fn objects(&self, id: u64, file: &str) -> [String; 2] {
        let bucket = self.bucket();
        let entry = Head::read(&bucket).unwrap().head.snapshots.into_iter().find(|entry| entry.id == id).unwrap();
        let objects = Index::read(&bucket, &entry.index).unwrap().objects;
        let object = objects.iter().find(|object| object.spans[0].0.contains(file)).unwrap();
        [&entry.index, &object.name].map(|name| index::path(name))
    }

    fn flip(&self, name: &str) {
        let (bucket, mut object) = (self.bucket(), Vec::new());
        bucket.get(name, LARGEST, &mut object).unwrap().unwrap();
        object[40] ^= 1;
        bucket.put(name, object.into(), Condition::Always).unwrap();
    }
}

#[test]
#[ignore = "needs MinIO"]
fn only_what_is_new_goes_up_and_only_what_is_used_comes_down() {
    let site = Site::new();
    let (first, second, jobs) = (site.machine(), site.machine(), [1, 2, 3].map(|step| job(24, 20, step)));
    assert_eq!([first.save(&jobs[0]), first.save(&jobs[1])], [24, 4]);
    // Another machine builds on data that it has never had.
    assert_eq!(second.save(&jobs[2]), 4);
    assert_eq!([3, 3, 1].map(|id| second.restore(id, &jobs[id as usize - 1]).unwrap()), [20, 0, 4]);
    assert_eq!(first.restore(3, &jobs[2]).unwrap(), 4);

    let writer = second.writer().unwrap();
    let on_disk = || {
        let packs = fs::read_dir(writer.store().path().join("packs")).unwrap();
        packs.map(|pack| pack.unwrap().metadata().unwrap().blocks() * 512).sum::<u64>() / MIB
    };
    assert_eq!((on_disk(), writer.trim().map(|()| on_disk()).unwrap()), (28, 24));
    assert_eq!(second.restore(1, &jobs[0]).unwrap(), 4);
    local(&writer).set_job_record(&json!({ "finished": true })).unwrap();
    assert_eq!((site.size(), local(&writer).prune(1).unwrap().removed), (32, vec![1, 2]));
    assert_eq!((writer.upload().unwrap().bytes, site.size()), (0, 24));
    assert_eq!(site.machine().restore(3, &jobs[2]).unwrap(), 24);
    let store = first.reader().unwrap();
    assert_eq!((store.ids().unwrap(), store.job_record().unwrap()), (vec![3], Some(json!({ "finished": true }))));

    // A large file of the snapshot's own goes up once.
    let library = vec![7; 3 << 20];
    let sent = [(); 2].map(|()| (take_with(&writer, &jobs[2], &library), writer.upload().unwrap().bytes / MIB).1);
    assert_eq!((sent, site.machine().restore(5, &jobs[2]).unwrap()), ([3, 0], 27));
}

#[test]
#[ignore = "needs MinIO"]
fn a_server_that_is_killed_in_mid_upload_costs_no_snapshot() {
    let mut site = Site::new();
    let ((machine, relay), jobs) = (site.relayed(&[IMPATIENT, ONE_BY_ONE]), [job(1, 0, 1), job(32, 0, 2)]);
    machine.save(&jobs[0]);
    let writer = machine.writer().unwrap();
    take(&writer, &jobs[1]);
    local(&writer).prune(1).unwrap();
    relay.hold_after(20 * MIB);
    let outcome = scope(|scope| {
        let upload = scope.spawn(|| writer.upload());
        assert!(relay.wait_until_holding());
        site.0.kill();
        relay.lead_to(None);
        upload.join().unwrap()
    });
    refusal(outcome, "snapshot 2 waits in");
    check(writer.store(), 2, &jobs[1]).unwrap();

    site.0.restart().unwrap();
    assert_eq!(site.machine().ids(), [1]);
    site.machine().restore(1, &jobs[0]).unwrap();
    relay.lead_to(Some(site.0.address));
    let resent = writer.upload().unwrap().bytes / MIB;
    assert!((12..=20).contains(&resent), "{resent} MiB");
    assert_eq!((site.machine().ids(), site.machine().restore(2, &jobs[1]).unwrap(), site.size()), (vec![2], 32, 32));
}

#[test]
#[ignore = "needs MinIO"]
fn the_last_snapshot_overtakes_one_that_has_hardly_begun() {
    let site = Site::new();
    let ((machine, relay), jobs) = (site.relayed(&[PATIENT, ONE_BY_ONE]), [job(24, 0, 1), job(1, 0, 2)]);
    let writer = machine.writer().unwrap();
    take(&writer, &jobs[0]);
    relay.hold_after(MIB);
    scope(|scope| {
        let upload = scope.spawn(|| writer.upload());
        assert!(relay.wait_until_holding());
        take(&writer, &jobs[1]);
        writer.hurry();
        relay.lead_to(Some(site.0.address));
        upload.join().unwrap().unwrap();
    });
    assert!(matches!(machine.news.lock()[..], [News::Uploaded(2, _), News::Uploaded(1, _)]));
    site.machine().restore(1, &jobs[0]).unwrap();
}

#[test]
#[ignore = "needs MinIO"]
fn a_silent_writer_is_taken_over_and_its_snapshot_is_put_aside() {
    let site = Site::new();
    let ((first, relay), second, jobs) =
        (site.relayed(&[IMPATIENT]), site.machine(), [1, 2, 3].map(|it| job(2, 1, it)));
    first.save(&jobs[0]);
    let writer = first.writer().unwrap();
    take(&writer, &jobs[1]);
    relay.hold_after(MIB / 2);
    refusal(writer.upload(), "has not answered for 20 s");
    second.save(&jobs[2]);
    relay.lead_to(Some(site.0.address));
    refusal(writer.upload(), "another writer has taken over");
    refusal(first.reader(), "still writes to the old local copy");
    refusal(first.writer(), "still writes to the old local copy");
    drop(writer);

    first.restore(2, &jobs[2]).unwrap();
    check(&Store::open(first.told("snapshot 2; that is now in ")).unwrap(), 2, &jobs[1]).unwrap();
}

#[test]
#[ignore = "needs MinIO"]
fn a_check_keeps_one_snapshot_and_the_spare_head_is_renewed() {
    let site = Site::new();
    let (machine, other, jobs) = (site.machine(), site.machine(), [1, 2, 3, 4].map(|step| job(2, 1, step)));
    jobs.iter().for_each(|job| _ = machine.save(job));
    other.restore(2, &jobs[1]).unwrap();
    let store = crate::open(&other.settings, Purpose::Check).unwrap().0;
    (1..=4).rev().for_each(|id| check(&store, id, &jobs[id as usize - 1]).unwrap());
    drop(store);
    assert_eq!([4, 3, 2, 1].map(|id| other.restore(id, &jobs[id as usize - 1]).unwrap()), [0, 1, 0, 1]);

    // As if a writer had died between its commit and the spare.
    let (bucket, mut stale) = (site.bucket(), Vec::new());
    bucket.get("gpunap-head.spare", LARGEST, &mut stale).unwrap().unwrap();
    machine.save(&jobs[0]);
    bucket.put("gpunap-head.spare", stale.into(), Condition::Always).unwrap();
    assert_eq!(machine.writer().unwrap().upload().unwrap().bytes, 0);
    site.flip("gpunap-head");
    assert_eq!(other.ids(), [1, 2, 3, 4, 5]);
}

#[test]
#[ignore = "needs MinIO"]
fn a_download_that_fails_is_not_taken_for_damage() {
    let site = Site::new();
    let (mut machine, job, is_cancelled) = (site.machine(), job(1, 0, 1), Arc::<AtomicBool>::default());
    machine.settings = machine.settings.clone().cancelled_by(is_cancelled.clone());
    machine.save(&job);
    let store = machine.reader().unwrap();
    is_cancelled.store(true, Relaxed);
    // A copy that is only in doubt does without the bucket.
    store.mark_damaged("packs/1-0.pack");
    check(&store, 1, &job).unwrap();
    fs::File::options().write(true).open(store.path().join("packs/1-0.pack")).unwrap().write_all_at(b"x", 9).unwrap();
    assert!(matches!(store.fetch(1), Err(Error::Remote(_))));
    is_cancelled.store(false, Relaxed);
    check(&store, 1, &job).unwrap();

    let (lock, target) = (store.path().with_file_name("fetch.lock"), store.path().with_file_name("target"));
    fs::remove_file(&lock).and_then(|()| symlink(&target, &lock)).unwrap();
    assert!(matches!(store.fetch(1), Err(Error::Remote(_))) && !target.exists());
}

#[test]
#[ignore = "needs MinIO"]
fn a_writer_that_loses_its_lease_in_mid_upload_neither_commits_nor_deletes() {
    let site = Site::new();
    let ((first, relay), second, jobs) = (site.relayed(&[PATIENT]), site.machine(), [1, 2, 3].map(|it| job(2, 1, it)));
    first.save(&jobs[0]);
    let writer = first.writer().unwrap();
    take(&writer, &jobs[1]);
    local(&writer).prune(1).unwrap();
    relay.hold_after(MIB / 2);
    scope(|scope| {
        let upload = scope.spawn(|| writer.upload());
        assert!(relay.wait_until_holding());
        // As if it had run out, while the upload still waits.
        Head::update(&site.bucket(), |head| Ok(head.lease.take().is_some())).unwrap();
        second.save(&jobs[2]);
        relay.lead_to(Some(site.0.address));
        refusal(upload.join().unwrap(), "another writer has taken over");
    });
    site.machine().restore(1, &jobs[0]).unwrap();
    site.machine().restore(2, &jobs[2]).unwrap();
}

#[test]
#[ignore = "needs MinIO"]
fn of_writers_that_race_one_wins() {
    let site = Site::new();
    let machines = [(); 4].map(|()| site.machine());
    let outcomes =
        scope(|scope| machines.each_ref().map(|it| scope.spawn(|| it.writer())).map(|it| it.join().unwrap()));
    let winner = outcomes.iter().position(Result::is_ok).unwrap();
    let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(errors.len() == 3 && errors.iter().all(|error| matches!(error, Error::Leased(_))), "{errors:?}");
    // The winner's machine shares the lease, and the last to leave gives it back.
    machines[winner].save(&job(1, 0, 1));
    assert!(Head::read(&site.bucket()).unwrap().head.lease.is_some());
    drop(outcomes);
    assert!(Head::read(&site.bucket()).unwrap().head.lease.is_none());
}

#[test]
#[ignore = "needs MinIO"]
fn pruning_spares_what_a_reader_is_downloading() {
    let site = Site::new();
    let (machine, (reader, relay), jobs) =
        (site.machine(), site.relayed(&[PATIENT, ONE_BY_ONE]), [job(24, 0, 1), job(1, 0, 2)]);
    machine.save(&jobs[0]);
    let (writer, late) = (machine.writer().unwrap(), site.machine());
    let late_store = late.reader().unwrap();
    let replace = || (take(&writer, &jobs[1]), local(&writer).prune(1).unwrap(), writer.upload().unwrap());
    relay.hold_after(MIB);
    scope(|scope| {
        let restore = scope.spawn(|| reader.restore(1, &jobs[0]));
        assert!(relay.wait_until_holding());
        replace();
        assert_eq!((machine.ids(), site.size()), (vec![2], 25));
        relay.lead_to(Some(site.0.address));
        assert_eq!(restore.join().unwrap().unwrap(), 24);
    });
    replace();
    assert_eq!(site.size(), 1);
    refusal(late_store.fetch(1), "has been pruned");
}

#[test]
#[ignore = "needs MinIO"]
fn damage_is_named_and_not_built_on() {
    let site = Site::new();
    let (machine, jobs) = (site.machine(), [1, 2].map(|step| job(2, 1, step)));
    jobs.iter().for_each(|job| _ = machine.save(job));
    let [index, object] = site.objects(2, "packs/2-");
    site.flip(&object);
    refusal(site.machine().restore(2, &jobs[1]), &format!("snapshot 2 is damaged: {URL}/{object}"));
    site.machine().restore(1, &jobs[0]).unwrap();
    assert_eq!(site.machine().save(&jobs[1]), 1);
    site.machine().restore(3, &jobs[1]).unwrap();

    site.bucket().delete(&site.objects(1, "packs/1-")[1..]).unwrap();
    refusal(site.machine().restore(3, &jobs[1]), "the object is missing");
    // The machine that still has the data does without the bucket's.
    machine.restore(2, &jobs[1]).unwrap();
    assert_eq!(site.machine().save(&jobs[1]), 1);

    site.flip(&index);
    site.flip("gpunap-head");
    let other = site.machine();
    let found = crate::open(&other.settings, Purpose::Examine).unwrap().1;
    assert_eq!(
        found.iter().map(|it| it.file.clone()).collect::<Vec<_>>(),
        [&index, "gpunap-head"].map(|it| format!("{URL}/{it}"))
    );
    other.restore(4, &jobs[1]).unwrap();

    // Damage to the local copy is found by one read, and mended before the next.
    let pack = other.reader().unwrap().path().join("packs/4-0.pack");
    fs::File::options().write(true).open(pack).unwrap().write_all_at(b"x", 9).unwrap();
    refusal(other.restore(4, &jobs[1]), "does not match its checksum");
    other.restore(4, &jobs[1]).unwrap();

    let writer = other.writer().unwrap();
    assert_eq!(local(&writer).prune(1).unwrap().removed, [1, 2, 3]);
    writer.upload().unwrap();
    assert_eq!((crate::open(&other.settings, Purpose::Examine).unwrap().1, site.size()), (vec![], 2));
}

#[test]
#[ignore = "needs MinIO"]
fn strangers_and_mistakes_are_refused() {
    let site = Site::new();
    site.machine().save(&job(1, 0, 1));
    let all = site.0.run(&["cat", "s3:jobs"]).unwrap();
    assert!(all.len() as u64 > MIB && !all.windows(WORDS.len()).any(|it| it == WORDS.as_bytes()));
    for (url, change, words) in [
        (URL, ("AWS_SECRET_ACCESS_KEY", "hidden"), "SignatureDoesNotMatch"),
        (URL, ("AWS_ACCESS_KEY_ID", "hidden"), "InvalidAccessKeyId"),
        (URL, ("GPUNAP_S3_KEY", "hidden-key-of-thirty-two-letters"), "not written with this GPUNAP_S3_KEY"),
        ("s3://absent/job", ONE_BY_ONE, "NoSuchBucket"),
        ("s3://jobs/team", ONE_BY_ONE, "is not a gpunap store"),
    ] {
        let machine = site.machine_at(url, &[change]);
        for line in [refusal(machine.writer(), words), refusal(machine.reader(), words)] {
            assert!(line.contains(url) && !line.contains("hidden") && !line.contains(&site.0.secret), "{line}");
        }
        assert_eq!(fs::read_dir(&machine.settings.cache).unwrap().count(), 0);
    }
    assert_eq!(site.0.run(&["cat", "s3:jobs"]).unwrap().len(), all.len());
}

#[test]
#[ignore = "needs MinIO"]
fn a_store_can_be_moved_and_local_copies_do_not_outlast_their_use() {
    let site = Site::new();
    let (machine, jobs) = (site.machine(), [1, 2].map(|step| job(1, 0, step)));
    machine.save(&jobs[0]);
    site.0.run(&["move", "s3:jobs/team/job 1", "s3:jobs/moved"]).unwrap();
    let cache = [("GPUNAP_S3_CACHE", machine.settings.cache.to_str().unwrap())];
    let moved = site.machine_at("s3://jobs/moved", &cache);
    refusal(machine.reader(), "is not a gpunap store");
    machine.save(&jobs[1]);
    site.machine().restore(1, &jobs[1]).unwrap();
    // What the machine had of the old store may be all that is left of it.
    let former = machine.told("no longer has this machine's snapshot 1; that is now in ");
    let former = former.strip_suffix(" for a week").unwrap();
    machine.ids();
    check(&Store::open(former).unwrap(), 1, &jobs[0]).unwrap();
    fs::File::open(former).unwrap().set_modified(SystemTime::now() - Duration::from_secs(8 * 24 * 3600)).unwrap();
    moved.restore(1, &jobs[0]).unwrap();

    take(&machine.writer().unwrap(), &jobs[0]);
    let copies = || fs::read_dir(&machine.settings.cache).unwrap().map(|entry| entry.unwrap().path());
    let after_two_days = || {
        let then = SystemTime::now() - Duration::from_secs(48 * 3600);
        copies().for_each(|copy| fs::File::open(copy.join("use.lock")).unwrap().set_modified(then).unwrap());
        machine.ids();
        copies().count()
    };
    // One is in use, and the other has a snapshot that the bucket lacks.
    let store = moved.reader().unwrap();
    assert_eq!(after_two_days(), 2);
    drop(store);
    assert_eq!(after_two_days(), 1);
    machine.writer().unwrap().upload().unwrap();
    assert_eq!((after_two_days(), machine.ids()), (0, vec![1, 2]));
}
