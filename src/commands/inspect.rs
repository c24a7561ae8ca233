//! `gpunap inspect`.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use gpunap_control::snapshot::{Metadata, Record, open_to_examine, store_failure};
use gpunap_criu::Uncovered;
use gpunap_protocol::{Bytes, Result};
use gpunap_store::SnapshotInfo;
use serde::Serialize;

use crate::host::host;
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap inspect ckpt")]
pub struct Args {
    /// The store: a folder, or s3://BUCKET/PREFIX
    #[arg(value_parser = super::folder::store())]
    dir: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Contents {
    path: String,
    command: Vec<String>,
    finished: bool,
    snapshots: Vec<Row>,
}

#[derive(Default, Serialize)]
struct Row {
    id: u64,
    /// Seconds since 1970.
    time: Option<u64>,
    command: Vec<String>,
    processes: usize,
    gpus: BTreeSet<String>,
    driver: Option<String>,
    gpu_bytes: u64,
    /// The part of `gpu_bytes` that this snapshot added to the store.
    written_bytes: u64,
    zero_bytes: u64,
    cpu_bytes: u64,
    /// Version 1 of the store does not say.
    #[serde(flatten)]
    files: Option<Files>,
    /// What is known to be wrong without reading the data.
    problems: Vec<String>,
}

/// The job's own files.
#[derive(Serialize)]
struct Files {
    file_bytes: u64,
    uncovered: Vec<Uncovered>,
}

impl Row {
    fn uncovered(&self) -> impl Iterator<Item = &Uncovered> {
        self.files.iter().flat_map(|files| &files.uncovered)
    }
}

pub fn run(args: Args) -> Result<()> {
    args.format.show(inspect(&args.dir))
}

fn inspect(folder: &Path) -> Result<Contents> {
    let (store, damage) = open_to_examine(&host(), folder)?;
    let mut listed = store.list().map_err(store_failure)?;
    for found in damage {
        match listed.iter_mut().find(|info| Some(info.id) == found.snapshot) {
            Some(info) => info.damage = vec![found],
            None => crate::output::note(found),
        }
    }
    let snapshots: Vec<Row> = listed.into_iter().map(row).collect();
    let record = Record::of(&store).map_err(crate::output::note).ok().flatten();
    let finished = record.as_ref().is_some_and(|record| record.finished);
    let command = record.map(|record| record.command).or_else(|| Some(snapshots.last()?.command.clone()));
    Ok(Contents { path: store.name(), command: command.unwrap_or_default(), finished, snapshots })
}

fn row(info: SnapshotInfo) -> Row {
    let mut row =
        Row { id: info.id, problems: info.damage.iter().map(ToString::to_string).collect(), ..Row::default() };
    row.problems
        .extend(info.newer_version.map(|version| format!("it has format version {version}; use a newer gpunap")));
    row.problems.extend(info.suspect.then(|| "damage has been found in its data; run `gpunap verify`".into()));
    let Some(summary) = info.summary else { return row };
    row.time = Some(summary.unix_time_ns / 1_000_000_000);
    (row.gpu_bytes, row.written_bytes) = (summary.sizes.buffers(), summary.sizes.written);
    (row.zero_bytes, row.cpu_bytes) = (summary.sizes.zero, summary.sizes.files);
    match Metadata::parse(&summary.metadata) {
        Ok(metadata) => {
            let needs = metadata.processes.iter().flat_map(|process| &process.needs);
            row.gpus = needs.map(|need| format!("{} ({})", need.model, need.gpu)).collect();
            (row.command, row.processes) = (metadata.command, metadata.tree.processes.len());
            let files = Files { file_bytes: summary.sizes.saved_files, uncovered: metadata.tree.uncovered() };
            row.files = metadata.tree.lists_all_files().then_some(files);
            row.driver = metadata.driver.map(|driver| driver.path);
        }
        Err(failure) => row.problems.push(failure.message),
    }
    row
}

/// `2026-01-31 23:59:59`.
fn utc(seconds: u64) -> String {
    // SAFETY: all zeros is a valid tm, and both pointers are valid.
    let time = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::gmtime_r(&(seconds as libc::time_t), &mut time);
        time
    };
    let (year, month) = (time.tm_year + 1900, time.tm_mon + 1);
    format!("{year}-{month:02}-{:02} {:02}:{:02}:{:02}", time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec)
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}{}", self.path, self.command.join(" "), if self.finished { " (finished)" } else { "" })?;
        let Some(newest) = self.snapshots.last() else { return f.write_str("no snapshots") };
        newest.gpus.iter().try_for_each(|gpu| writeln!(f, "on {gpu}"))?;
        write!(
            f,
            "{:>6}  {:19}  {:>9}  {:>10}  {:>10}  {:>10}  {:>10}",
            "ID", "TIME (UTC)", "PROCESSES", "GPU DATA", "NEW OF IT", "CPU DATA", "FILES"
        )?;
        for row in &self.snapshots {
            let [gpu, new, cpu, files] = [
                row.gpu_bytes,
                row.written_bytes,
                row.cpu_bytes,
                row.files.as_ref().map_or(0, |files| files.file_bytes),
            ]
            .map(Bytes);
            let time = row.time.map(utc).unwrap_or_default();
            write!(
                f,
                "\n{:>6}  {time:19}  {:>9}  {gpu:>10}  {new:>10}  {cpu:>10}  {files:>10}",
                row.id, row.processes
            )?;
            row.problems.iter().try_for_each(|problem| write!(f, "\n{:8}{problem}", ""))?;
            for Uncovered { path, bytes, written, .. } in row.uncovered().filter(|file| !file.installed) {
                let how = if *written { "written" } else { "read" };
                write!(f, "\n{:8}not covered: {} ({}, {how})", "", path.display(), Bytes(*bytes))?;
            }
        }
        match newest.uncovered().filter(|file| file.installed).count() {
            0 => Ok(()),
            count => write!(f, "\nnot covered either: {count} installed programs and libraries, which --json lists"),
        }
    }
}
