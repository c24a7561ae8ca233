//! What a restore does about one file, or about a database and its companions.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::change::{Action, Change, Group, Source};
use super::compare::{has_inode, has_sample, looks_unchanged, modified, present, rotated};
use super::contents::{self, Contents};
use super::holders::Holders;
use super::situation::{Plan, Situation};
use super::{database, library, places};
use crate::error::{Error, Result};
use crate::proc;
use crate::tree::{Identity, JobFile, Node, Role};

/// An input that has grown is compared in full up to this size, and otherwise by its sample.
const LARGEST_COMPARED: u64 = 64 << 20;

/// How CRIU is to open a file that is not as it was at the snapshot.
pub(super) enum Edit {
    AsItIs,
    MovesTo(PathBuf),
    StartsEmpty,
    /// A log that ends at this offset now.
    GoesOnAt(u64),
}

/// A companion's ending, and the companion if it existed at the snapshot.
pub(super) type Companion<'a> = (&'static str, Option<&'a JobFile>);

pub(super) struct Planner<'a, 's> {
    pub situation: &'s Situation<'a, 's>,
    pub contents: &'s Contents<'s>,
    holders: Holders<'a>,
    pub plan: Plan<'a>,
    pub edits: HashMap<&'a Path, Edit>,
}

impl<'a, 's> Planner<'a, 's> {
    pub fn new(situation: &'s Situation<'a, 's>, holders: Holders<'a>) -> Self {
        Self { situation, contents: situation.contents, holders, plan: Plan::default(), edits: HashMap::new() }
    }

    fn refuse<T>(&self, file: &JobFile, problem: &str, advice: &str) -> Result<T> {
        let (holder, path) = (self.situation.tree.describe(file.holder), file.path().display());
        let verb = if file.role.is_written() { "writes" } else { "reads" };
        Err(Error::Files(format!("{path}, which {holder} {verb}, {problem}; {advice}")))
    }

    pub fn refuse_uncovered<T>(&self, file: &JobFile, now: Option<&Metadata>) -> Result<T> {
        if now.is_none_or(|now| !now.is_file()) {
            let advice = match file.role {
                Role::Log { .. } => format!("put it back, or have it start empty: --leave {}", file.path().display()),
                _ => "put it back and restore again".into(),
            };
            return self.refuse(file, "is gone, and the snapshot does not hold it", &advice);
        }
        let advice = match file.installed {
            true => "install the version that the job ran with".into(),
            false => format!("put the old one back, or go on with this one: --leave {}", file.path().display()),
        };
        self.refuse(file, "has changed, and the snapshot does not hold it", &advice)
    }

    pub fn add(&mut self, file: &JobFile, action: Action<'a>) {
        self.plan.changes.groups.push(Group::of_one(file.node.clone(), modified(file), action));
    }

    fn outside_writer(&self, file: &JobFile) -> Option<String> {
        self.holders.writers(file.path()).next().map(proc::describe).or(file.shared_with.clone())
    }

    /// Whether a file that is written from front to back is known to be a log. Any other may be half a checkpoint.
    pub fn is_plain_log(&self, file: &JobFile) -> bool {
        file.ids.iter().any(|id| self.situation.redirection.outputs.contains(id))
            || file.path().extension().is_some_and(|ending| ["log", "out", "err"].iter().any(|it| ending == *it))
    }

    /// Where the job goes on in a file that it writes from front to back, and that stays as it is.
    fn position_in_left(&self, file: &JobFile, now: &Metadata, reason: &str) -> Result<Edit> {
        if self.is_plain_log(file) || self.outside_writer(file).is_some() {
            Ok(Edit::GoesOnAt(now.size()))
        } else if now.size() >= file.size && has_sample(file, file.path()) {
            Ok(Edit::AsItIs)
        } else if self.situation.exempt.names(file.path()) {
            Ok(Edit::GoesOnAt(now.size()))
        } else {
            let problem = format!("no longer has what the job had written, and is not rolled back: {reason}");
            let advice = format!("put the old one back, or go on at this one's end: --leave {}", file.path().display());
            self.refuse(file, &problem, &advice)
        }
    }

    /// Why a file is to stay as it is, if it is.
    fn reason_to_leave(&self, file: &JobFile) -> Option<String> {
        if file.left || self.situation.exempt.holds(file.path()) {
            return Some("it is exempt".into());
        }
        let writer = self.outside_writer(file);
        let is_unknown = file.identity.is_none() && file.role == Role::Data && !file.is_saved();
        let writer = writer.map(|writer| format!("{writer}, outside the job, has had it open for writing too"));
        writer.or(is_unknown.then(|| "the snapshot does not hold it".into()))
    }

    pub fn group(&mut self, file: &'a JobFile, companions: &[Companion<'a>]) -> Result<()> {
        let now = present(file.path())?;
        let members = || companions.iter().filter_map(|(_, companion)| *companion);
        match file.role {
            Role::Nameless => {
                self.contents.source(file)?;
                self.plan.changes.private.push(file);
            }
            Role::Fifo if now.is_none() => self.add(file, Action::Create(Source::Fifo)),
            Role::Fifo if now.as_ref().is_some_and(|now| now.file_type().is_fifo()) => {}
            Role::Fifo => return self.refuse(file, "is no longer a named pipe", "move it away"),
            // The companions of a database that the job only reads are those of its writers.
            Role::Input | Role::Renamed if members().next().is_some() && now.is_some() => {
                return self.leave(file, companions, "the job only reads it");
            }
            Role::Input | Role::Renamed => {
                self.input(file, now.as_ref())?;
                return members().try_for_each(|member| self.group(member, &[]));
            }
            Role::Log { append: true, .. } => match now {
                Some(now) if now.is_dir() => return self.refuse(file, "is a folder now", "move it away"),
                Some(_) => {}
                None if file.is_saved() && rotated(file, true).is_none() => {
                    self.add(file, Action::Create(self.contents.source(file)?))
                }
                None => {
                    self.plan.changes.groups.push(Group::of_one(
                        file.node.clone(),
                        None,
                        Action::Create(Source::Zeros(0)),
                    ));
                    self.edits.insert(file.path(), Edit::StartsEmpty);
                }
            },
            _ => match [file].into_iter().chain(members()).find_map(|member| self.reason_to_leave(member)) {
                Some(reason) if now.as_ref().is_some_and(|now| now.is_file()) => {
                    return self.leave(file, companions, &reason);
                }
                _ => return self.roll_back(file, companions),
            },
        }
        Ok(())
    }

    pub fn library(&mut self, file: &'a JobFile, spare: &Path) -> Result<()> {
        if let Some(path) = library::plan(file, self.situation.tree, self.contents, spare, &mut self.plan.changes)? {
            self.plan.notes.push(format!(
                "{} cannot be put back, so the job has it as {}; programs that it starts from now on lack it",
                file.path().display(),
                path.display()
            ));
            self.edits.insert(file.path(), Edit::MovesTo(path));
        }
        Ok(())
    }

    fn input(&mut self, file: &'a JobFile, now: Option<&Metadata>) -> Result<()> {
        let Some(now) = now else {
            let source = if file.is_saved() { self.contents.source(file)? } else { self.refuse_uncovered(file, None)? };
            self.add(file, Action::Create(source));
            return Ok(());
        };
        if now.is_file() && self.reason_to_leave(file).is_some() {
            self.edits.insert(file.path(), Edit::AsItIs);
            return Ok(());
        }
        let has_grown = now.is_file() && now.size() > file.size;
        let is_good = match file.identity {
            Some(_) if looks_unchanged(file, now) => true,
            _ if file.is_saved() && has_grown && file.size <= LARGEST_COMPARED => {
                let saved = self.contents.extracted(file)?;
                contents::open(file.path()).and_then(|now| contents::begins_with(&now, &saved)).unwrap_or(false)
            }
            _ if file.is_saved() && !has_grown => self.contents.equals_saved(file, now)?,
            None => now.is_file() && now.size() >= file.size,
            // Another file with its size and its ends is a copy of it, as on another machine.
            Some(then) => (has_grown || !then.is_same_file(&Identity::of(now))) && has_sample(file, file.path()),
        };
        if !is_good {
            let _whole =
                if file.is_saved() { self.contents.source(file)? } else { self.refuse_uncovered(file, Some(now))? };
            self.plan.changes.private.push(file);
            let path = file.path().display();
            self.plan.notes.push(format!(
                "{path} has changed since the snapshot and stays so; the job reads on in a copy of the old one"
            ));
        }
        Ok(())
    }

    /// Lets the job go on with a file, or a database, as it is now.
    fn leave(&mut self, file: &'a JobFile, companions: &[Companion<'a>], reason: &str) -> Result<()> {
        let mut has_changed = false;
        for &(ending, member) in [("", Some(file))].iter().chain(companions) {
            let now = present(&database::with_ending(file.path(), ending))?;
            let Some(member) = member else {
                has_changed |= now.is_some();
                continue;
            };
            let is_mapped = member.role == Role::Memory;
            match now {
                Some(now) if is_mapped && now.size() < member.size => {
                    return self.refuse(member, &format!("is shorter than its mapping, and {reason}"), "move it away");
                }
                Some(now) => {
                    let is_same = if member.is_saved() {
                        self.contents.equals_saved(member, &now)?
                    } else {
                        looks_unchanged(member, &now)
                    };
                    has_changed |= !is_same;
                    let is_log = matches!(member.role, Role::Log { .. }) && ending.is_empty();
                    let edit = if is_log { self.position_in_left(member, &now, reason)? } else { Edit::AsItIs };
                    self.edits.insert(member.path(), edit);
                }
                None => {
                    has_changed = true;
                    // An old log would undo what others have written. SQLite rebuilds an index that is all zeros.
                    if !member.ids.is_empty() {
                        self.add(member, Action::Create(Source::Zeros(if is_mapped { member.size } else { 0 })));
                    }
                }
            }
        }
        if has_changed && !companions.is_empty() && database::in_transaction(file.path(), &self.situation.tree.locks) {
            let problem = format!("has changed within a transaction of the job's, and is not rolled back: {reason}");
            return self.refuse(file, &problem, "restore another snapshot, or move it away with its companions");
        }
        if has_changed {
            self.plan.notes.push(format!(
                "{} has changed since the snapshot and is not rolled back: {reason}",
                file.path().display()
            ));
        }
        Ok(())
    }

    /// Brings a file, or a database and its companions, back to the snapshot.
    fn roll_back(&mut self, file: &'a JobFile, companions: &[Companion<'a>]) -> Result<()> {
        let mut changes = Vec::new();
        for &(ending, member) in [("", Some(file))].iter().chain(companions) {
            let path = database::with_ending(file.path(), ending);
            let now = present(&path)?;
            let (node, action) = match (member, &now) {
                (Some(member), _) => (member.node.clone(), self.action(member, now.as_ref())?),
                (None, Some(now)) => (Node::new(path, now), Action::Remove),
                (None, None) => continue,
            };
            changes.push(Change { node, modified: member.and_then(modified), ending, action });
        }
        // A database whose companions are merely gone has nothing to be kept.
        let keeps = |change: &Change| !matches!(change.action, Action::Copy | Action::Create(_));
        if !changes.iter().any(keeps) {
            changes.retain(|change| !matches!(change.action, Action::Copy));
        }
        let is_new = changes
            .iter()
            .any(|change| change.ending.is_empty() && matches!(change.action, Action::Create(_) | Action::Replace(_)));
        let is_rewritten = changes.iter().all(|change| matches!(change.action, Action::Rewrite(_)));
        // What is kept there would take memory until the next reboot.
        let elsewhere = self.situation.replaced.filter(|_| is_rewritten && places::is_shared_memory(file.path()));
        let keep_as =
            elsewhere.zip(file.path().file_name()).map_or(file.node.path.clone(), |(folder, name)| folder.join(name));
        self.plan.changes.groups.push(Group { path: file.node.path.clone(), keep_as, changes });
        for alias in &file.aliases {
            let (link, main) = (Source::HardLink(file.node.path.clone()), present(file.path())?);
            let action = match present(&alias.path)? {
                None => Action::Create(link),
                Some(now) if !is_new && main.is_some_and(|main| (main.dev(), main.ino()) == (now.dev(), now.ino())) => {
                    continue;
                }
                Some(_) => Action::Replace(link),
            };
            self.plan.changes.groups.push(Group::of_one(alias.clone(), None, action));
        }
        Ok(())
    }

    /// What makes a written file as it was. That is [`Action::Copy`] if it is so already.
    fn action(&mut self, file: &'a JobFile, now: Option<&Metadata>) -> Result<Action<'a>> {
        let is_stream = self.situation.redirection.shared.iter().any(|(id, _)| file.ids.contains(id));
        // A name that it has been given since, as by a backup, must keep its contents. So must another's mapping.
        let in_place = now.is_some_and(|now| {
            let is_linked_as_before = now.nlink() == 1
                || file.identity.is_some_and(|then| then.is_same_file(&Identity::of(now)) && now.nlink() <= then.links);
            let is_alone = is_linked_as_before
                && !file.path().is_symlink()
                && self.holders.of(file.path()).all(|holder| !holder.maps);
            now.is_file() && (is_stream || is_alone)
        });
        let put = |source| match now {
            None => Action::Create(source),
            Some(_) if in_place => Action::Rewrite(source),
            Some(_) => Action::Replace(source),
        };
        if file.is_saved() {
            let is_same = now.map_or(Ok(false), |now| self.contents.equals_saved(file, now))?;
            return Ok(if is_same { Action::Copy } else { put(self.contents.source(file)?) });
        }
        let is_log = matches!(file.role, Role::Log { .. });
        let is_plain_log = is_log && self.is_plain_log(file);
        // Two checkpoints of one model can have the same ends.
        let is_it = |now| is_plain_log || has_inode(file, now) || file.identity.is_some() && looks_unchanged(file, now);
        match now {
            Some(now) if is_log && is_it(now) && now.size() >= file.size && has_sample(file, file.path()) => {
                return Ok(match now.size() == file.size {
                    true => Action::Copy,
                    false if in_place => Action::Cut(file.size),
                    false => put(Source::Prefix(file.node.path.clone(), file.size)),
                });
            }
            // The times of a mapping that was being written prove nothing.
            Some(now)
                if !is_log
                    && looks_unchanged(file, now)
                    && (file.settled || file.role != Role::Memory || file.identity.is_none()) =>
            {
                return Ok(Action::Copy);
            }
            _ if file.size == 0 => return Ok(put(Source::Zeros(0))),
            _ => {}
        }
        if let Some(rotated) = rotated(file, is_plain_log) {
            return Ok(put(Source::Prefix(rotated, file.size)));
        }
        // Any other file may be renamed over a good one when the job has finished it.
        if !(is_plain_log || is_log && self.situation.exempt.names(file.path())) {
            return self.refuse_uncovered(file, now);
        }
        self.plan
            .notes
            .push(format!("{} was emptied or removed after the snapshot, and starts empty", file.path().display()));
        self.edits.insert(file.path(), Edit::StartsEmpty);
        Ok(if is_stream { Action::Copy } else { put(Source::Zeros(0)) })
    }
}
