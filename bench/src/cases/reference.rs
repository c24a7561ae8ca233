//! What a job that nothing disturbs gives.

use std::time::Duration;

use serde_json::Value;

use super::partner;
use crate::Result;
use crate::harness::Bench;
use crate::job::{Job, number};
use crate::launcher::Subject;
use crate::report::Row;

/// What an undisturbed job answered to a list of commands.
#[derive(Clone)]
pub struct Reference(Vec<Value>);

impl Reference {
    pub fn take(job: &mut Job, commands: &[&str]) -> Result<Self> {
        commands.iter().map(|command| job.ask(command)).collect::<Result<_>>().map(Self)
    }

    /// Takes it from the workload without gpunap, as a step of its own. A failure ends that workload.
    pub fn of_plain(bench: &Bench, plain: &mut Result<Subject>, commands: &[&str]) -> Result<Self> {
        let job = &mut partner(plain)?.job;
        bench.step(&Row::default(), "the undisturbed run");
        let taken = Self::take(job, commands).map_err(|cause| format!("{}\n{}", bench.blame(&cause), job.stderr()));
        taken.inspect_err(|cause| *plain = Err(cause.clone()))
    }

    /// Takes it from vLLM itself, which then starts over.
    pub fn take_and_rewind(job: &mut Job, commands: &[&str]) -> Result<Self> {
        job.ask("rewind")?;
        let reference = Self::take(job, commands)?;
        job.ask("rewind").map(|_| reference)
    }

    /// Fails unless `answer` has the result of the command at `index`.
    pub fn check(&self, index: usize, answer: &Value) -> Result<()> {
        let (expected, found) = (leaves(&self.0[index]["result"]), leaves(&answer["result"]));
        if expected.is_empty() || expected.len() != found.len() {
            return Err(format!(
                "round {index} has {} results, and the undisturbed run {}",
                found.len(),
                expected.len()
            ));
        }
        match expected.iter().zip(&found).position(|(expected, found)| expected != found) {
            None => Ok(()),
            Some(at) => Err(format!(
                "result {at} of round {index}{} is {}, and {} in the undisturbed run",
                if index == 0 { ", before any checkpoint," } else { "" },
                found[at],
                expected[at]
            )),
        }
    }

    /// How long the round at `index` takes.
    pub fn seconds(&self, index: usize) -> Result<f64> {
        number(&self.0[index], "seconds")
    }

    /// Starts the round at `index`, and returns when about a third of it is done.
    pub fn start_round(&self, job: &mut Job, index: usize) -> Result<()> {
        job.send("work")?;
        job.expect("busy")?;
        std::thread::sleep(Duration::from_secs_f64(self.seconds(index)? / 3.0));
        Ok(())
    }
}

fn leaves(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Null => Vec::new(),
        leaf => vec![leaf],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_difference_from_the_reference_is_named() {
        let answer = |result| json!({"result": result});
        let reference = Reference(vec![answer(json!([])), answer(json!([[1, 2], [3]]))]);
        assert_eq!(reference.check(1, &answer(json!([[1, 2], [3]]))), Ok(()));
        let wrong = reference.check(1, &answer(json!([[1, 2], [4]])));
        assert_eq!(wrong, Err("result 2 of round 1 is 4, and 3 in the undisturbed run".into()));
        assert!(reference.check(1, &answer(json!([[1, 2]]))).is_err());
        assert!(reference.check(0, &answer(json!([]))).is_err(), "an empty result proves nothing");
    }
}
