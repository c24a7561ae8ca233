//! `gpunap verify`.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use gpunap_control::snapshot::{Metadata, fetch, open_to_examine, store_failure};
use gpunap_kernels::{Fingerprint, Key};
use gpunap_protocol::{Kind, Result};
use gpunap_store::{Damage, Error, StoredChunk};
use serde::Serialize;

use crate::host::host;
use crate::output::Format;

/// How much damage is listed as text.
const SHOWN: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap verify ckpt && gpunap restore ckpt")]
pub struct Args {
    /// The store: a folder, or s3://BUCKET/PREFIX
    #[arg(value_parser = super::folder::store())]
    dir: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Verdict {
    ok: bool,
    /// The snapshots that can be restored.
    whole: Vec<u64>,
    damage: Vec<Damage>,
}

pub fn run(args: Args) -> Result<()> {
    let verdict = verify(&args.dir);
    let ok = verdict.as_ref().is_ok_and(|verdict| verdict.ok);
    args.format.show(verdict)?;
    if ok { Ok(()) } else { Err(Kind::Damaged.because(format_args!("{} is damaged", args.dir.display()))) }
}

/// Checks the store's checksums, and each chunk against the fingerprint that the GPU took of it.
fn verify(folder: &Path) -> Result<Verdict> {
    let (store, mut damage) = open_to_examine(&host(), folder)?;
    // A snapshot's own is found again below.
    damage.retain(|damage| damage.snapshot.is_none());
    let listed = store.list().map_err(store_failure)?;
    let (mut seeds, mut keys) = (HashMap::new(), HashMap::new());
    for (id, summary) in listed.iter().filter_map(|info| Some((info.id, info.summary.as_ref()?))) {
        let metadata = Metadata::parse(&summary.metadata).map_err(|failure| {
            let file = store.path().join(format!("snapshots/{id}/manifest")).display().to_string();
            let problem = failure.message;
            damage.push(Damage { snapshot: Some(id), file, offset: None, buffer: None, chunk: None, problem });
        });
        for (process, number) in metadata.into_iter().flat_map(|metadata| metadata.processes).zip(0u32..) {
            for spec in process.specs {
                keys.entry(spec.seed).or_insert_with(|| Key::new(&spec.seed));
                seeds.insert((id, number), spec.seed);
            }
        }
    }
    let fits = |chunk: &StoredChunk| match seeds.get(&(chunk.snapshot.id(), chunk.buffer.process)) {
        Some(seed) if chunk.fingerprint != Fingerprint::UNKNOWN => {
            keys[seed].fingerprint(chunk.data) == chunk.fingerprint
        }
        _ => true,
    };
    damage.extend(store.verify_own_files().map_err(store_failure)?);
    for info in listed.iter().rev() {
        match fetch(&*host(), &store, info.id).and_then(|snapshot| snapshot.verify(Some(&fits))) {
            Err(Error::Damaged(found)) => damage.push(*found),
            Err(Error::NoSuchSnapshot { .. }) => {}
            found => damage.extend(found.map_err(store_failure)?),
        }
    }
    let (copy, name) = (store.path().display().to_string(), store.name());
    damage.iter_mut().for_each(|damage| damage.file = damage.file.replacen(&copy, &name, 1));
    if listed.is_empty() && damage.is_empty() {
        return Err(Kind::NoJob.because(format_args!("{} holds no snapshot", folder.display())));
    }
    let whole = listed
        .iter()
        .map(|info| info.id)
        .filter(|&id| damage.iter().all(|damage| damage.snapshot != Some(id)))
        .collect();
    Ok(Verdict { ok: damage.is_empty(), whole, damage })
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.damage.iter().take(SHOWN).try_for_each(|damage| writeln!(f, "{damage}"))?;
        if self.damage.len() > SHOWN {
            writeln!(f, "and {} more; --json lists all", self.damage.len() - SHOWN)?;
        }
        match &self.whole[..] {
            [] => f.write_str("no snapshot is whole"),
            whole => write!(f, "whole snapshots: {}", whole.iter().map(u64::to_string).collect::<Vec<_>>().join(", ")),
        }
    }
}
