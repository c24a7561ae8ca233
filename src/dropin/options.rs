//! `cuda-checkpoint`'s command line.

use std::time::Duration;

use gpunap_driver::Uuid;

/// CRIU looks for `--action` in the first 2,047 bytes.
pub const HELP: &str = concat!(
    "gpunap ",
    env!("CARGO_PKG_VERSION"),
    ", standing in for cuda-checkpoint.

Operations:
--get-state --pid <pid>
        Print running, locked, checkpointed or failed
--action lock | checkpoint | restore | unlock --pid <pid>
        Take one step. A restore leaves the process locked
--toggle --pid <pid>
        Go from running to checkpointed, or back
--get-restore-tid --pid <pid>
        Print the id of the driver's thread that has to stay awake
--launch-job|-j <program> [<argument>...]
        Become the program, under gpunap

Options:
--pid|-p <pid>
        The process, or one of its threads
--timeout|-t <milliseconds>
        How long a lock waits for the GPU's work to end; for ever if 0 or absent
--device-map|-d <old>=<new>,...
        The UUIDs of GPUs that a restore moves between
--help|-h
        Print this"
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

impl Action {
    const ALL: [Self; 4] = [Self::Lock, Self::Checkpoint, Self::Restore, Self::Unlock];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    GetState,
    GetRestoreTid,
    Toggle,
    Action(Action),
}

#[derive(Debug, PartialEq)]
pub struct Options {
    pub operation: Operation,
    pub pid: u32,
    /// Zero for none.
    pub timeout: Duration,
    pub device_map: Vec<(Uuid, Uuid)>,
}

impl Options {
    /// `None` asks for help.
    pub fn parse(mut words: impl Iterator<Item = String>) -> Result<Option<Self>, String> {
        let (mut operations, mut pid, mut timeout, mut device_map) = (Vec::new(), None, 0u32, Vec::new());
        while let Some(word) = words.next() {
            let (name, mut attached) = match word.split_once('=').filter(|_| word.starts_with("--")) {
                Some((name, value)) => (name, Some(value)),
                None if word.starts_with("--") => (word.as_str(), None),
                None => word.split_at_checked(2).map_or((word.as_str(), None), |(name, value)| {
                    (name, Some(value).filter(|value| !value.is_empty()))
                }),
            };
            let mut value =
                || attached.take().map(String::from).or_else(|| words.next()).ok_or(format!("{name} needs a value"));
            match name {
                "--help" | "-h" => return Ok(None),
                "--get-state" => operations.push(Operation::GetState),
                "--get-restore-tid" => operations.push(Operation::GetRestoreTid),
                "--toggle" => operations.push(Operation::Toggle),
                "--action" => {
                    let value = value()?;
                    let action = Action::ALL.into_iter().find(|action| action.name() == value);
                    operations.push(Operation::Action(action.ok_or(format!("'{value}' is not an action"))?));
                }
                "--pid" | "-p" => {
                    let value = value()?;
                    let number = value.parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
                    pid = Some(number.ok_or(format!("'{value}' is not a process id"))?);
                }
                "--timeout" | "-t" => {
                    let value = value()?;
                    timeout = value.parse().map_err(|_| format!("'{value}' is not a number of milliseconds"))?;
                }
                "--device-map" | "-d" => device_map = value()?.split(',').map(pair).collect::<Result<_, _>>()?,
                _ => return Err(format!("'{word}' is not an option")),
            }
            if attached.is_some() {
                return Err(format!("{name} takes no value"));
            }
        }
        let [operation] = operations[..] else {
            return Err("give one of --get-state, --action, --toggle and --get-restore-tid".into());
        };
        let pid = pid.ok_or("--pid is missing")?;
        Ok(Some(Self { operation, pid, timeout: Duration::from_millis(timeout.into()), device_map }))
    }
}

fn pair(text: &str) -> Result<(Uuid, Uuid), String> {
    let (old, new) = text.split_once('=').ok_or(format!("'{text}' is not a pair OLD=NEW of GPU UUIDs"))?;
    Ok((old.parse()?, new.parse()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Option<Options>, String> {
        Options::parse(line.split_whitespace().map(String::from))
    }

    #[test]
    fn long_short_and_attached_forms_agree() {
        let (old, new) = (Uuid([1; 16]), Uuid([2; 16]));
        let wanted = Options {
            operation: Operation::Action(Action::Restore),
            pid: 42,
            timeout: Duration::from_millis(7),
            device_map: vec![(old, new), (new, old)],
        };
        let map = format!("{old}={new},{new}={old}");
        for line in [
            format!("--action restore --pid 42 --timeout 7 --device-map {map}"),
            format!("--pid=42 --action=restore --timeout=7 --device-map={map}"),
            format!("-p 42 -t7 -d {map} --action restore"),
        ] {
            assert_eq!(parse(&line).unwrap().as_ref(), Some(&wanted), "{line}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (line, cause) in [
            ("", "give one of"),
            ("--toggle --get-state -p 1", "give one of"),
            ("--toggle", "--pid is missing"),
            ("--toggle=1 -p 1", "takes no value"),
            ("--toggle -p", "needs a value"),
            ("--toggle -p 0", "not a process id"),
            ("--action nap -p 1", "not an action"),
            ("--action lock -p 1 -t -5", "milliseconds"),
            ("--action restore -p 1 -d a=b", "not a GPU UUID"),
            ("é", "not an option"),
        ] {
            assert!(parse(line).unwrap_err().contains(cause), "{line}");
        }
    }
}
