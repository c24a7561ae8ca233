//! `gpunap status --prometheus`: the text format that a node exporter's textfile collector reads.

use std::fmt::Display;

use gpunap_protocol::job::{State, Status};
use gpunap_protocol::keeper;

/// A metric's name without the prefix, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const PROCESS: [Metric<Status>; 8] = [
    ("tracked_bytes", "GPU memory that gpunap moves itself.", |it| it.tracked_bytes),
    ("driver_bytes", "GPU allocations that are left to the driver's checkpoint.", |it| it.driver_bytes),
    ("host_bytes", "Host memory that holds a copy of GPU data.", |it| it.host_bytes),
    ("shared_bytes", "The part of that copy that lies in the host memory of others.", |it| it.shared_bytes),
    ("disk_bytes", "The part of that copy that lies on disk.", |it| it.disk_bytes),
    ("blockers", "Reasons for which a checkpoint would fail.", |it| it.blockers.len() as u64),
    ("checkpoints_total", "Completed suspends and snapshots.", |it| it.checkpoints),
    ("restores_total", "Restores from a snapshot.", |it| it.restores),
];
const KEEPER: [Metric<keeper::Status>; 2] = [
    ("keeper_gpu_bytes", "GPU memory that a keeper holds.", |it| it.gpu_bytes),
    ("keeper_budget_bytes", "The most host memory that a keeper prepares ahead.", |it| it.budget_bytes),
];
const STATES: [State; 8] = {
    use State::*;
    [Running, Paused, Suspending, Suspended, Resuming, Snapshotting, Locked, Failed]
};

/// The metrics of processes, each given with its pid and name, and of their keepers.
pub fn text<'a>(
    processes: impl Iterator<Item = (u32, &'a str, &'a Status)>,
    silent: usize,
    keepers: &[keeper::Status],
) -> String {
    let processes: Vec<_> =
        processes.map(|(pid, name, status)| (format!("pid=\"{pid}\",name=\"{}\"", escaped(name)), status)).collect();
    let mut lines = family("processes", "CUDA processes under gpunap.", [(String::new(), processes.len())]);
    lines.extend(family("silent_processes", "Further ones that do not answer.", [(String::new(), silent)]));
    let states = processes.iter().flat_map(|(labels, status)| {
        STATES.map(|state| (format!("{labels},state=\"{state}\""), u8::from(status.state == state)))
    });
    lines.extend(family("state", "1 for the state that a process is in.", states));
    // A process that is parked for CRIU cannot be asked, and zeros would look like a reset of its counters.
    let answered = || processes.iter().filter(|(_, status)| status.driver.version != 0);
    for (name, help, read) in PROCESS {
        lines.extend(family(name, help, answered().map(|(labels, status)| (labels.clone(), read(status)))));
    }
    for (name, help, read) in KEEPER {
        lines.extend(family(name, help, keepers.iter().map(|it| (format!("pid=\"{}\"", it.pid), read(it)))));
    }
    lines.join("\n")
}

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) -> Vec<String> {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples = samples.into_iter().map(|(labels, value)| match labels.is_empty() {
        true => format!("gpunap_{name} {value}"),
        false => format!("gpunap_{name}{{{labels}}} {value}"),
    });
    [format!("# HELP gpunap_{name} {help}"), format!("# TYPE gpunap_{name} {kind}")]
        .into_iter()
        .chain(samples)
        .collect()
}

fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use gpunap_protocol::job::Driver;

    use super::*;

    #[test]
    fn names_are_escaped_and_a_parked_process_has_only_its_state() {
        let driver = Driver { version: 13000, ..Driver::default() };
        let running = Status { checkpoints: 3, driver, ..Status::default() };
        let parked = Status { state: State::Snapshotting, ..Status::default() };
        let text = text([(7, "a\"b\\c\n", &running), (8, "p", &parked)].into_iter(), 1, &[]);
        assert!(text.contains("\ngpunap_silent_processes 1\n"));
        assert!(text.contains("\ngpunap_processes 2\n"));
        assert!(text.contains(r#"gpunap_checkpoints_total{pid="7",name="a\"b\\c\n"} 3"#));
        assert!(text.contains(r#"gpunap_state{pid="8",name="p",state="snapshotting"} 1"#));
        assert!(text.contains(r#"gpunap_state{pid="8",name="p",state="running"} 0"#));
        assert!(!text.contains(r#"gpunap_checkpoints_total{pid="8""#));
    }
}
