//! A job of several processes. Its first has no CUDA, and adds up the numbers in the others' answers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Map, Value};

use super::answer;
use crate::{Doing, Result};

/// Starts `count` workloads with these options, and passes stdin on to them until it ends.
pub fn lead(count: u32, options: &[String]) -> Result<()> {
    let mut command = Command::new(std::env::current_exe().doing("finding the gpunap command")?);
    command.arg("workload").args(options).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut members: Vec<Child> =
        (0..count).map(|_| command.spawn().doing("starting a workload")).collect::<Result<_>>()?;
    let mut outputs: Vec<_> =
        members.iter_mut().filter_map(|member| member.stdout.take()).map(BufReader::new).collect();
    add_up("ready", &mut outputs)?;
    for line in std::io::stdin().lock().lines() {
        let line = line.doing("reading stdin")?;
        let Some(name) = line.split_whitespace().next() else { continue };
        if name == "quit" {
            break;
        }
        for stdin in members.iter_mut().filter_map(|member| member.stdin.as_mut()) {
            writeln!(stdin, "{line}").doing("passing a command on")?;
        }
        add_up(name, &mut outputs)?;
    }
    members.iter_mut().try_for_each(|member| match member.wait().doing("waiting for a workload")? {
        status if status.success() => Ok(()),
        status => Err(format!("a workload ended with {status}")),
    })
}

/// Reads an answer from each, and gives their sum or the last error.
fn add_up(name: &str, outputs: &mut [BufReader<ChildStdout>]) -> Result<()> {
    let (mut sums, mut error) = (Map::new(), None);
    for output in outputs {
        let line = output.lines().next().ok_or("a workload has ended")?.doing("reading an answer")?;
        let mut fields: Map<String, Value> = serde_json::from_str(&line).doing("reading an answer")?;
        if fields.remove("answer").is_some_and(|found| found != name) {
            error = Some(fields);
            continue;
        }
        for (key, value) in fields.into_iter().filter(|(key, _)| key != "pid") {
            let sum = sums.entry(key).or_insert(0.into());
            *sum = sum.as_u64().zip(value.as_u64()).map_or(Value::Null, |(sum, more)| (sum + more).into());
        }
    }
    match error {
        Some(fields) => answer("error", fields.into()),
        None => answer(name, sums.into()),
    }
}
