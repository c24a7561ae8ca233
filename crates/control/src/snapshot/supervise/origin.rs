//! What makes a job the same job: its command line and its working folder. Its environment is only compared.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use gpunap_protocol::{Kind, Result};

use crate::saveable::{self, Variables};
use crate::snapshot::record::Record;

/// Variables that tell one login, allocation or container from the next, and credentials, of which not even a hash is
/// recorded. A name that ends in `_` is a prefix.
const PASSING: &str = "SLURM_ SLURMD_ SRUN_ PBS_ LSB_ KUBERNETES_ SSH_ TMUX TMUX_ TERM TERM_ XDG_SESSION_ SUDO_ VSCODE_ \
    DBUS_ MEMORY_PRESSURE_ INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID HOSTNAME DISPLAY WINDOW WINDOWID STY COLUMNS \
    LINES PWD OLDPWD SHLVL GPUNAP_LOG AWS_ GPUNAP_S3_";
/// The most names in a message.
const NAMED: usize = 12;

/// How this `gpunap run` was called.
pub struct Origin {
    command: Vec<String>,
    /// `None` if it has been removed.
    pub directory: Option<String>,
    environment: BTreeMap<String, String>,
}

impl Origin {
    pub fn here(command: &[OsString]) -> Self {
        Self {
            command: command.iter().map(|word| word.to_string_lossy().into()).collect(),
            directory: std::env::current_dir().ok().map(|path| path.to_string_lossy().into()),
            environment: hashes(saveable::environment()),
        }
    }

    /// The record of a job that starts here.
    pub fn record(&self) -> Record {
        let (directory, environment) = (self.directory.clone(), Some(self.environment.clone()));
        Record { command: self.command.clone(), directory, environment, ..Record::default() }
    }

    /// Fails if the store in `folder` has another job's snapshots, or if this job has finished.
    pub fn check(&self, record: &Record, has_snapshots: bool, folder: &Path) -> Result<()> {
        let folder = folder.display();
        let elsewhere = record.directory.as_ref().filter(|&directory| Some(directory) != self.directory.as_ref());
        let other = match elsewhere {
            _ if record.command != self.command => Some(format!("another command ({})", record.command.join(" "))),
            Some(directory) => Some(format!("the job that this command started in {directory}")),
            None => None,
        };
        Err(Kind::WrongState.because(match other {
            Some(other) if has_snapshots => {
                format!("{folder} holds snapshots of {other}; use another folder, or `gpunap restore {folder}`")
            }
            None if record.finished => {
                format!("the job of {folder} has finished; to run it again, remove that folder or use another")
            }
            _ => return Ok(()),
        }))
    }

    /// A line on the variables that differ from the job's. It has no values, which may be secret.
    pub fn changes(&self, record: &Record) -> Option<String> {
        let (then, now) = (record.environment.as_ref()?, &self.environment);
        let names = then.keys().chain(now.keys()).filter(|&name| then.get(name) != now.get(name));
        let names: BTreeSet<_> = names.map(|name| name.escape_debug().to_string()).collect();
        let mut list = names.iter().take(NAMED).cloned().collect::<Vec<_>>().join(", ");
        list.extend((names.len() > NAMED).then(|| format!(" and {} more", names.len() - NAMED)));
        (!names.is_empty())
            .then(|| format!("the environment has changed ({list}); the job keeps the one that it was started with"))
    }
}

fn hashes(variables: Variables) -> BTreeMap<String, String> {
    let is_passing = |name: &str| {
        name == "_" || PASSING.split_whitespace().any(|it| name == it || it.ends_with('_') && name.starts_with(it))
    };
    let lasting = variables.into_iter().filter(|(name, _)| !is_passing(name));
    lasting.map(|(name, value)| (name, format!("{:016x}", xxhash_rust::xxh3::xxh3_64(value.as_bytes())))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(command: &str, directory: &str, variables: &[(&str, &str)]) -> Origin {
        let environment = hashes(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect());
        Origin { command: vec![command.into()], directory: Some(directory.into()), environment }
    }

    #[test]
    fn another_command_or_folder_is_another_job() {
        let record = Record { finished: true, ..origin("train", "/a", &[]).record() };
        let check = |command, directory, any| origin(command, directory, &[]).check(&record, any, "s".as_ref());
        assert!(check("serve", "/a", true).unwrap_err().message.contains("another command (train)"));
        assert!(check("train", "/b", true).unwrap_err().message.contains("started in /a"));
        assert!(check("train", "/a", false).unwrap_err().message.contains("has finished"));
        assert_eq!((check("serve", "/a", false), check("train", "/b", false)), (Ok(()), Ok(())));
    }

    #[test]
    fn a_record_of_version_1_fits_any_folder_and_environment() {
        let record = serde_json::from_str(r#"{"command":["train"],"finished":false,"running":null}"#).unwrap();
        let origin = origin("train", "/b", &[("RATE", "1")]);
        assert_eq!((origin.check(&record, true, "s".as_ref()), origin.changes(&record)), (Ok(()), None));
    }

    #[test]
    fn changed_variables_are_named_unless_they_change_by_themselves() {
        let record = origin("a", "/", &[("RATE", "1"), ("OLD", ""), ("SAME", "x"), ("SLURM_JOB_ID", "1")]).record();
        let changes = |variables| origin("a", "/", variables).changes(&record);
        assert_eq!(changes(&[("RATE", "1"), ("OLD", ""), ("SAME", "x"), ("SLURM_JOB_ID", "2"), ("_", "sh")]), None);
        assert!(changes(&[("RATE", "2"), ("NEW", ""), ("SAME", "x")]).unwrap().contains("(NEW, OLD, RATE)"));
    }
}
