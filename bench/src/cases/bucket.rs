//! A snapshot's way to an S3 server and back, beside rclone with the same files and as many connections.
//!
//! Only the transfers between the local disk and the server are timed. No driver takes part in those, so the simulated
//! one will do.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpunap_minio::{BUCKET, Server};
use gpunap_os::process;
use gpunap_protocol::Bytes;
use procfs::process::Process;
use rustix::fs::{Advice, fadvise};

use super::{Kind, check_criu, spread};
use crate::command::Finished;
use crate::harness::Bench;
use crate::job::number;
use crate::launcher::Spec;
use crate::options::Peer::Gpunap;
use crate::report::Row;
use crate::storage::{files, folder_in};
use crate::{Doing, Result};

/// The client at its fastest: as many requests at once as gpunap makes, and no checksums.
const RCLONE: [&str; 6] = [
    "copy",
    "--transfers=16",
    "--s3-upload-concurrency=16",
    "--multi-thread-streams=16",
    "--s3-disable-checksum",
    "--ignore-checksum",
];

pub struct Bucket;

/// The seconds and the peak memory of one transfer.
type Sample = (f64, u64);

/// Runs a command that has `word` in an argument, and gives the most anonymous memory that it had while `counts`.
fn watch(
    bench: &Bench,
    command: &mut Command,
    word: &str,
    counts: impl Fn() -> bool + Sync,
) -> Result<(Finished, u64)> {
    let has_ended = AtomicBool::new(false);
    let sample = || {
        let (mut found, mut peak) = (None, 0);
        while !has_ended.load(Relaxed) {
            let is_it = |&pid: &u32| process::command(pid).iter().any(|it| it.contains(word));
            found = found.or_else(|| process::tree(std::process::id()).into_iter().skip(1).find(is_it));
            let status =
                found.filter(|_| counts()).and_then(|pid| Process::new(pid as i32).and_then(|it| it.status()).ok());
            peak = peak.max(status.and_then(|it| it.rssanon).unwrap_or(0) * 1024);
            std::thread::sleep(Duration::from_millis(10));
        }
        peak
    };
    std::thread::scope(|scope| {
        let (peak, finished) = (scope.spawn(sample), bench.rig.run(command));
        has_ended.store(true, Relaxed);
        Ok((finished?, peak.join().unwrap_or(0)))
    })
}

impl Bucket {
    /// gpunap's upload, rclone's, gpunap's download and rclone's, and the bytes of each.
    fn round(bench: &Bench, server: &Server, pid: u32, parent: &Path) -> Result<([Sample; 4], u64)> {
        const WORD: &str = "timed-";
        let folder = folder_in(parent)?;
        let (url, plain) = (format!("s3://{BUCKET}/{WORD}store"), format!("s3:{BUCKET}/{WORD}files"));
        // Before its commit, a snapshot holds a copy of the job's own memory, whatever the store.
        let is_transferring = || {
            let mut copies = folder.path().join("cache").read_dir().into_iter().flatten().flatten();
            copies.any(|copy| copy.path().join("store/snapshots/1").exists())
        };
        let gpunap = |words: &[&str]| {
            let mut command = bench.rig.gpunap();
            command.envs(server.variables(server.address)).env("GPUNAP_S3_CACHE", folder.path().join("cache"));
            watch(bench, command.env_remove("GPUNAP_S3_CONNECTIONS").args(words), WORD, is_transferring)
        };
        let rclone = |from: &Path, to: &Path| {
            let outcome = watch(bench, server.rclone().args(RCLONE).args([from, to]), WORD, || true);
            outcome.map(|(finished, peak)| (finished.seconds, peak))
        };
        let (taken, peak) = gpunap(&["snapshot", &pid.to_string(), "--json", "--to", &url])?;
        let (up, bytes) =
            ((number(&taken.json()?, "upload_seconds")?, peak), number(&taken.json()?, "uploaded_bytes")?);
        let store = files(folder.path()).doing("listing the local copy")?;
        // gpunap has read them from the disk too.
        store.iter().flat_map(std::fs::File::open).for_each(|file| _ = fadvise(file, 0, None, Advice::DontNeed));
        let their_up = rclone(&folder.path().join("cache"), plain.as_ref())?;
        std::fs::remove_dir_all(folder.path().join("cache")).doing("removing the local copy")?;

        let (verified, peak) = gpunap(&["verify", &url])?;
        let seconds =
            verified.stderr.split_once("downloaded ").and_then(|(_, it)| it.split_once(" in ")?.1.split(' ').next());
        let down = (seconds.and_then(|it| it.parse().ok()).ok_or("`gpunap verify` has told of no download")?, peak);
        let their_down = rclone(plain.as_ref(), &folder.path().join("files"))?;
        server.run(&["delete", &format!("s3:{BUCKET}")]).doing("emptying the bucket")?;
        Ok(([up, their_up, down, their_down], bytes as u64))
    }

    fn measure(bench: &Bench, pid: u32, row: &mut Row) -> Result<()> {
        let (parent, mut rounds, mut bytes) = (&bench.args.stores[0], Vec::new(), 0);
        let server = Server::start(parent).doing("starting MinIO")?;
        for round in 1..=bench.args.cycles {
            bench.step(row, format_args!("round {round} of {}", bench.args.cycles));
            let samples;
            (samples, bytes) = Self::round(bench, &server, pid, parent)?;
            rounds.push(samples);
        }
        for (way, first) in [("upload", 0), ("download", 2)] {
            let rate =
                |at: usize| spread(rounds.iter().map(|it| bytes as f64 / 1e6 / it[at].0.max(0.01))).map(|it| it.median);
            let [own_peak, their_peak] =
                [first, first + 1].map(|at| rounds.iter().map(|it| it[at].1).max().unwrap_or(0));
            let (own, theirs) = (rate(first)?, rate(first + 1)?);
            row.fact(&format!("{way}_share_of_rclone"), own / theirs);
            row.fact(&format!("{way}_peak_bytes"), own_peak);
            row.notes.push(format!(
                "{way}: {own:.0} MB/s, {:.0}% of rclone's {theirs:.0}; at most {} of memory, and rclone {}",
                100.0 * own / theirs,
                Bytes(own_peak),
                Bytes(their_peak)
            ));
        }
        Ok(())
    }
}

impl Kind for Bucket {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        check_criu()?;
        for program in ["minio", "rclone"] {
            bench.rig.run(Command::new(program).arg("--version")).map_err(|_| format!("needs {program} on PATH"))?;
        }
        let spec = |size| Spec { snapshots: true, ..Spec::random(Gpunap.into(), size, 1) };
        Ok(vec![spec(bench.size() / 4), spec(bench.size())])
    }

    fn run(&self, bench: &mut Bench) {
        for variant in ["small", "large"] {
            let mut subject = bench.take(Gpunap.into());
            bench.row(Row::new(Gpunap.label(), variant), &mut subject, |bench, subject, row| {
                Self::measure(bench, subject.job.pid(), row)
            });
        }
    }
}
