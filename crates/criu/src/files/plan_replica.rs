//! What a replica gets of each file. The machine's files stay as they are, so every change is a new file in a layer.

use std::os::unix::fs::MetadataExt;

use super::change::{Action, Group, Source};
use super::compare::{has_sample, looks_unchanged, present};
use super::database;
use super::planner::{Companion, Edit, Planner};
use crate::error::Result;
use crate::tree::{JobFile, Node, Role};

impl<'a> Planner<'a, '_> {
    /// Plans a file, or a database and its companions.
    pub(super) fn group_of_replica(&mut self, file: &'a JobFile, companions: &[Companion<'a>]) -> Result<()> {
        let is_left = self.situation.exempt.holds(file.path()) && file.role != Role::Nameless;
        if is_left && file.path().exists() || matches!(file.role, Role::Input | Role::Renamed) {
            self.group(file, companions)?;
            for input in std::mem::take(&mut self.plan.changes.private) {
                self.add(input, Action::Create(Source::Saved(input)));
            }
            return Ok(());
        }
        for &(ending, member) in [("", Some(file))].iter().chain(companions) {
            let path = database::with_ending(file.path(), ending);
            match (member, present(&path)?) {
                (Some(member), _) => {
                    let source = self.source_for_replica(member)?;
                    self.add(member, Action::Create(source));
                }
                (None, Some(now)) => {
                    self.plan.changes.groups.push(Group::of_one(Node::new(path, &now), None, Action::Remove));
                }
                (None, None) => {}
            }
        }
        let link =
            |alias: &Node| Group::of_one(alias.clone(), None, Action::Create(Source::HardLink(file.path().into())));
        self.plan.changes.groups.extend(file.aliases.iter().map(link));
        Ok(())
    }

    fn source_for_replica(&mut self, file: &'a JobFile) -> Result<Source<'a>> {
        let now = present(file.path())?;
        let is_log = matches!(file.role, Role::Log { .. });
        let is_as_it_was = now.as_ref().is_some_and(|now| match file.role {
            Role::Log { .. } => now.size() >= file.size && has_sample(file, file.path()),
            role => looks_unchanged(file, now) && (file.settled || role != Role::Memory),
        });
        Ok(match file.role {
            Role::Fifo => Source::Fifo,
            _ if file.is_saved() => self.contents.source(file)?,
            _ if file.size == 0 => Source::Zeros(0),
            role if matches!(role, Role::Log { append: true, .. }) || is_log && self.is_plain_log(file) => {
                self.edits.insert(file.path(), Edit::StartsEmpty);
                Source::Zeros(0)
            }
            _ if is_as_it_was => Source::Prefix(file.path().into(), file.size),
            _ => return self.refuse_uncovered(file, now.as_ref()),
        })
    }
}
