//! Decides what a restore does about each of the job's files, or that it cannot be done. Nothing is changed here.
//!
//! A plan follows from the snapshot and the present files alone. So whatever a killed restore has left, the next one
//! finds what remains to be done.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::holders::Holders;
use super::planner::{Edit, Planner};
use super::situation::{Plan, Situation};
use super::{database, folders, library, links, unrecorded};
use crate::error::Result;
use crate::images::{self, Files, Image, Kind, regular, remap};
use crate::tree::{JobFile, Role};

impl<'a> Situation<'a, '_> {
    /// Makes the plan, and edits `files` and `remaps` to match its outcome.
    pub fn plan(&self, files: &mut Files, remaps: &mut Image) -> Result<Plan<'a>> {
        let recorded: HashSet<u64> = self.tree.files.iter().flat_map(|file| file.ids.iter().copied()).collect();
        // CRIU's links lasted only as long as the dump.
        let (gone, others) = remaps.entries.drain(..).partition(|remap| recorded.contains(&remap.number(remap::ID)));
        remaps.entries = others;
        let unused = gone.iter().map(|remap| remap.number(remap::TARGET)).chain(self.redirection.abandoned.clone());
        let unused: Vec<u64> = unused.collect();

        let written = self.files().filter(|file| file.role.is_written() || file.role == Role::Fifo);
        written
            .flat_map(|file| [&file.node].into_iter().chain(&file.aliases))
            .try_for_each(|it| links::check(&it.path))?;
        let holders = Holders::find(self.files().filter(|file| !file.installed).map(JobFile::path), &[]);
        let mut planner = Planner::new(self, holders);
        let by_path: HashMap<&Path, &JobFile> = self.files().map(|file| (file.path(), file)).collect();
        let mut databases = HashSet::new();
        for file in self.files() {
            databases.extend(self.contents.is_database(file)?.then(|| file.path()));
        }
        let companions: HashSet<PathBuf> = databases.iter().flat_map(|path| database::companions(path)).collect();
        for file in self.files().filter(|file| !companions.contains(file.path())) {
            let endings = database::COMPANIONS.into_iter().filter(|_| databases.contains(file.path()));
            let member = |ending| (ending, by_path.get(&*database::with_ending(file.path(), ending)).copied());
            let companions: Vec<_> = endings.map(member).collect();
            match self.libraries.filter(|_| library::is_own(file.path()) && file.is_saved() && file.role == Role::Input)
            {
                Some(spare) => planner.library(file, spare)?,
                None if self.is_replica => planner.group_of_replica(file, &companions)?,
                None => planner.group(file, &companions)?,
            }
        }
        let Planner { mut plan, edits, .. } = planner;
        plan.notes.extend(self.parted(files));
        self.edit(files, &edits);
        if !self.is_replica {
            folders::plan_renamed(self.tree, files, &mut plan.changes, &mut plan.notes);
        }
        folders::plan_missing(self.tree, folders::used(files, &unused), &mut plan.changes, &mut plan.notes)?;
        plan.changes
            .paths()
            .chain(edits.iter().filter(|(_, edit)| !matches!(edit, Edit::MovesTo(_))).map(|(path, _)| *path))
            .try_for_each(links::check)?;
        let remapped = remaps.entries.iter().map(|remap| remap.number(remap::ID));
        unrecorded::check(files, &recorded.into_iter().chain(unused).chain(remapped).collect(), &plan.changes.folders)?;
        Ok(plan)
    }

    /// A line for each written file that the job will no longer share with its other names.
    fn parted(&self, files: &Files) -> Vec<String> {
        let written: HashMap<u64, _> = files.of(Kind::Regular).filter(|(_, entry)| images::is_written(entry)).collect();
        let is_linked = |file: &&JobFile| file.role == Role::Nameless && file.identity.is_some_and(|it| it.links > 0);
        let entries = self.files().filter(is_linked).filter_map(|file| file.ids.iter().find_map(|id| written.get(id)));
        let describe = |entry| {
            let path = images::path_in(entry, regular::NAME);
            format!(
                "{} had been removed; the job writes on in a copy, which its other names do not show",
                path.display()
            )
        };
        entries.map(describe).collect()
    }

    fn edit(&self, files: &mut Files, edits: &HashMap<&Path, Edit>) {
        let by_id: HashMap<u64, &JobFile> =
            self.files().flat_map(|file| file.ids.iter().map(move |id| (*id, file))).collect();
        files.edit_all(Kind::Regular, |id, entry| {
            let Some(file) = by_id.get(&id) else { return };
            entry.set_bytes(regular::NAME, file.path().as_os_str().as_bytes());
            // These are checked here. The build id stays for a program of which only the ends are known.
            [regular::SIZE, regular::MODE].into_iter().for_each(|field| entry.remove(field));
            if file.is_saved() || file.role.is_written() || edits.contains_key(file.path()) {
                entry.remove(regular::BUILD_ID);
            }
            let is_output = self.redirection.outputs.contains(&id);
            let is_at_end = images::is_written(entry) && entry.number(regular::POSITION) == file.size;
            match edits.get(file.path()) {
                Some(Edit::MovesTo(path)) => _ = entry.set_bytes(regular::NAME, path.as_os_str().as_bytes()),
                Some(Edit::StartsEmpty) => _ = entry.set(regular::POSITION, 0),
                // Others go on writing to a standard stream, and no longer share its offset.
                Some(Edit::GoesOnAt(_)) if is_output => {
                    entry.set(regular::FLAGS, entry.number(regular::FLAGS) | libc::O_APPEND as u64);
                }
                Some(Edit::GoesOnAt(end)) if is_at_end => _ = entry.set(regular::POSITION, *end),
                _ => {}
            }
        });
    }
}
