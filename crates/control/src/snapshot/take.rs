//! Taking a snapshot.
//!
//! ```text
//! before:      save the job's files
//! the stall:   drain → detach → CRIU → attach → run on
//!                      └ the keeper copies changed chunks ┘
//! afterwards:  write CRIU's pages and the changed chunks → commit
//! ```

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, DumpOptions, Pid, Uncovered};
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Bytes, Kind, Result};
use gpunap_s3::Moved;
use gpunap_store::Writer;
use serde::Serialize;
use serde_json::json;

use super::metadata::{Library, Metadata, is_replica, run_of};
use super::saved_files::Sink;
use super::stall::Stall;
use super::stores::{criu_failure, find_criu, log_folder, open_writer, own_io, store_failure};
use super::{bucket, record};
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::recognise;
use crate::report::{Report, merged, phases_line};

/// How long a snapshot waits for its store. A supervisor has that while it records a job that has just started.
const RECORDING: Duration = Duration::from_secs(2);

/// How to take a snapshot.
#[derive(Clone, Debug)]
pub struct Options {
    /// End the job once the snapshot is durable.
    pub stop: bool,
    /// Then remove all but this many snapshots, and the newest that holds every written file.
    pub keep: Option<usize>,
    /// How long to wait for GPU work to end, for a process that makes no progress, and with `stop` for an upload.
    pub timeout: Duration,
    /// The most bytes of the job's files to copy.
    pub file_budget: u64,
    /// Files and folders that are not saved, and that restores leave as they are.
    pub leave: Vec<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            stop: false,
            keep: None,
            timeout: DEFAULT_TIMEOUT,
            file_budget: gpunap_criu::DEFAULT_FILE_BUDGET,
            leave: Vec::new(),
        }
    }
}

/// The report of a snapshot.
pub struct Taken {
    /// Its number in the store.
    pub id: u64,
    stopped: bool,
    /// Whether the job was suspended, and is so still unless it was stopped.
    suspended: bool,
    /// How long the job could not use the GPU.
    stall_seconds: f64,
    write_seconds: f64,
    sizes: gpunap_store::Sizes,
    /// The files that the job writes and the snapshot does not hold.
    uncovered: Vec<Uncovered>,
    /// What went to a bucket, if the caller has waited for that.
    uploaded: Option<Moved>,
    report: Report,
}

impl Job {
    /// Adds a snapshot to the store in `folder`. Unless it succeeds with `stop`, the job runs on. For a
    /// `gpunap restore` or `gpunap run --to`, it saves that command's job.
    ///
    /// A limit on file size kills a caller that neither ignores nor handles `SIGXFSZ`.
    pub fn snapshot(&self, folder: &Path, options: &Options) -> Result<Taken> {
        let job = supervised(self.pid()).map_or_else(|| Ok(self.clone()), |root| Job::new(&self.host, root))?;
        // Before the store is made, so that a refusal leaves nothing behind.
        drop(Stall::begin(&job, options.timeout)?);
        let criu = find_criu(&*self.host)?;
        let Some(remote) = bucket::writer(&self.host, folder, true)? else {
            let writer = open_writer(folder, RECORDING)?;
            record::check_owner(&writer, job.pid())?;
            return take(&job, &criu, &writer, options, &|| Ok(()));
        };
        let (writer, uploaded) = (open_writer(remote.store().path(), RECORDING)?, Cell::new(Moved::default()));
        record::check_owner(remote.store(), job.pid())?;
        let count = |moved| uploaded.set(uploaded.get() + moved);
        // A container ends with its job, and takes this command and the local copy along. So `stop` uploads first.
        let taken = bucket::with_deadline(&*self.host, &remote, options.timeout, |send| {
            let taken = take(&job, &criu, &writer, options, &|| send().map(count));
            drop(writer);
            taken
        })?;
        match bucket::send(&*self.host, &remote).map(count) {
            Err(failure) if options.stop => self.host.note(&failure.during("cannot remove old snapshots")),
            Err(failure) if !taken.suspended => return Err(failure.and("the job runs on")),
            outcome => outcome?,
        }
        Ok(Taken { uploaded: Some(uploaded.get()), ..taken })
    }
}

/// The job of a `gpunap restore` or `gpunap run --to`, whose pid is the one that the shell gives.
fn supervised(pid: u32) -> Option<u32> {
    if !recognise::is_supervisor(pid) {
        return None;
    }
    // Orphans of the job are its children too, and younger than the root.
    let below = process::tree(pid).into_iter().skip(1).filter(|&pid| recognise::has_preload(pid));
    let oldest =
        below.filter_map(ProcessId::of).reduce(|oldest, it| if it.is_older_than(oldest) { it } else { oldest });
    oldest.map(|root| root.pid)
}

/// What has to succeed between a snapshot's commit and the end of its job.
type BeforeStop<'a> = &'a dyn Fn() -> Result<()>;

/// [`Job::snapshot`] into a store that is open.
pub(super) fn take(
    job: &Job,
    criu: &Criu,
    writer: &Writer,
    options: &Options,
    before_stop: BeforeStop,
) -> Result<Taken> {
    let before = own_io().1;
    let progress = job.host.progress("taking a snapshot", Box::new(move || (own_io().1 - before, None)));
    let progress = Cell::new(Some(progress));
    let taken = add(job, criu, writer, options, &|| {
        progress.take();
        before_stop()
    })?;
    drop(progress);
    for Uncovered { path, bytes, .. } in &taken.uncovered {
        job.host.note(&format_args!(
            "snapshot {} does not hold {} ({}), and may not be restorable once the job has changed that; raise \
             --file-budget, or exempt the file with --leave",
            taken.id,
            path.display(),
            Bytes(*bytes)
        ));
    }
    let spared = || if taken.uncovered.is_empty() { None } else { newest_covered(writer) };
    if let Some(Err(error)) = options.keep.map(|keep| writer.prune_except(keep, spared().as_slice())) {
        job.host.note(&store_failure(error).during("cannot remove old snapshots"));
    }
    Ok(taken)
}

fn newest_covered(writer: &Writer) -> Option<u64> {
    let metadata = |id| Metadata::parse(writer.snapshot(id).ok()?.metadata()).ok();
    writer.ids().ok()?.into_iter().rfind(|&id| metadata(id).is_some_and(|it| it.is_covered()))
}

fn add(job: &Job, criu: &Criu, writer: &Writer, options: &Options, before_stop: BeforeStop) -> Result<Taken> {
    let (root, mut stall) = (job.pid(), Stall::begin(job, options.timeout)?);
    let libraries = process::tree(root).into_iter().filter_map(recognise::preload).collect::<BTreeSet<_>>();
    let libraries = libraries.into_iter().map(Library::at).collect::<Result<_>>()?;
    stall.prepare(options.stop)?;
    let sink = Arc::new(Sink(writer.begin().map_err(store_failure)?));
    let base = sink.0.base().and_then(|(_, metadata)| Metadata::parse(metadata).ok()).map(|base| base.tree);
    let files = DumpOptions {
        sink: Some(sink.clone()),
        base: base.as_ref(),
        budget: options.file_budget,
        is_last: options.stop,
        leave: &options.leave,
        growth: &stall.growth(),
    };
    let dump =
        criu.prepare_dump_as(root as Pid, sink.0.files_dir(), &log_folder(writer), files).map_err(criu_failure)?;
    stall.end_step("prepare");

    let stalled = Instant::now();
    let capture = || {
        stall.detach()?;
        let captured = dump.capture().map_err(criu_failure)?;
        stall.end_step("CRIU");
        stall.check_no_latecomer()?;
        if options.stop { stall.collect() } else { stall.release() }.map(|()| captured)
    };
    let captured = capture().map_err(|failure| stall.roll_back(failure))?;
    let stall_seconds = stalled.elapsed().as_secs_f64();

    let writing = Instant::now();
    let write = || {
        let tree = std::thread::scope(|scope| {
            let pages = scope.spawn(|| captured.write().map_err(criu_failure));
            let chunks = stall.write(&sink.0);
            chunks.and(pages.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while writing pages"))))
        })?;
        let uncovered = tree.uncovered().into_iter().filter(|file| file.written).collect();
        let metadata = Metadata {
            command: process::command(root),
            driver: stall.driver(),
            libraries,
            processes: stall.processes(),
            tree,
            stop: options.stop,
            root: run_of(root),
            replica: is_replica(root),
        };
        let Sink(pending) =
            Arc::into_inner(sink).ok_or_else(|| Kind::Failed.because("internal error: the dump goes on"))?;
        Ok((pending.commit(json!(metadata)).map_err(store_failure)?, uncovered))
    };
    let (committed, uncovered) = write().map_err(|failure| stall.roll_back(failure))?;
    stall.end_step("write");
    let write_seconds = writing.elapsed().as_secs_f64();
    if options.stop {
        before_stop().map_err(|failure| stall.roll_back(failure))?;
        kill_tree(root);
        stall.stand_down();
    }
    let (id, sizes) = (committed.id, committed.sizes);
    Ok(Taken {
        id,
        stopped: options.stop,
        suspended: stall.is_suspended(),
        stall_seconds,
        write_seconds,
        sizes,
        uncovered,
        uploaded: None,
        report: stall.report(),
    })
}

/// Kills a process and all below it, except this one and keepers.
pub(super) fn kill_tree(root: u32) {
    process::kill_tree(root, |pid| {
        pid == std::process::id() || recognise::is_keeper(pid) || crate::network::keeps_network(pid)
    });
}

impl Taken {
    fn written_bytes(&self) -> u64 {
        self.sizes.written + self.sizes.files + self.sizes.saved_files_written
    }

    fn write_gb_per_s(&self) -> Option<f64> {
        (!self.report.simulated).then(|| self.written_bytes() as f64 / self.write_seconds / 1e9)
    }

    /// One line that says what happened.
    pub fn headline(&self) -> String {
        let (written, reused) = (Bytes(self.written_bytes()), Bytes(self.sizes.reused));
        let mut line = format!("snapshot {} of {}: wrote {written}", self.id, self.report.pid);
        line.extend(self.write_gb_per_s().map(|rate| format!(" at {rate:.1} GB/s")));
        line += &format!(", reused {reused}; ");
        line + &match (self.stopped, self.report.simulated) {
            (true, _) => "the job is stopped".into(),
            _ if self.suspended => "the job stays suspended".into(),
            (false, true) => "the job runs on (simulated driver)".into(),
            (false, false) => {
                format!("the job stalled for {:.2} s of {:.2} s", self.stall_seconds, self.report.seconds)
            }
        }
    }
}

impl Serialize for Taken {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let own = json!({
            "snapshot": self.id,
            "stopped": self.stopped,
            "suspended": self.suspended,
            "stall_seconds": self.stall_seconds,
            "written_bytes": self.written_bytes(),
            "reused_bytes": self.sizes.reused,
            "cpu_bytes": self.sizes.files + self.sizes.saved_files_written,
            "file_bytes": self.sizes.saved_files,
            "file_bytes_written": self.sizes.saved_files_written,
            "uncovered": self.uncovered,
            "write_gb_per_s": self.write_gb_per_s(),
            "uploaded_bytes": self.uploaded.map(|moved| moved.bytes),
            "upload_seconds": self.uploaded.map(|moved| moved.seconds),
        });
        merged(json!(self.report), own).serialize(serializer)
    }
}

impl fmt::Display for Taken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        if self.report.simulated { Ok(()) } else { write!(f, "\n  {}", phases_line(&self.report.phases)) }
    }
}
