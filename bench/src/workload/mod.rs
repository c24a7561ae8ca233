//! The built-in workload, `gpunap workload`: a driver-API program that holds random data and can check every word.
//!
//! A command is a line on stdin. Each answer is a line on stdout with a JSON object, whose first key is `answer`.
//!
//! | Command | Effect | Answer |
//! |---|---|---|
//! | (start) | allocates and fills the buffers | `{"answer":"ready","pid":P,"bytes":N,"buffers":N}` |
//! | `dirty PERCENT [contiguous\|scattered]` | gives that share of the 64 KiB chunks new random data | `{"answer":"dirty","bytes":N}` |
//! | `verify` | compares every word with what was written | `{"answer":"verify","wrong_words":N}` |
//! | `damage` | flips one bit, to prove that `verify` notices | `{"answer":"damage"}` |
//! | `launch COUNT` | launches an empty kernel that often | `{"answer":"launch","nanoseconds":EACH}` |
//! | `quit`, or the end of stdin | exits with status 0 | |
//!
//! A malformed command or a failed driver call is answered with `{"answer":"error","message":TEXT}`, and the workload
//! goes on. It finds `libcuda.so.1` in the usual places.

mod data;
mod group;
mod memory;
mod probe;

use std::io::{BufRead, Write};
use std::time::Duration;

use gpunap_driver::{Device, DeviceBuffer, Primary, Process};
use serde_json::{Value, json};

use crate::options::some_size;
use crate::{Doing, MIB, Result};
use data::Data;
pub(crate) use probe::Gpu;

/// Options of `gpunap workload`.
#[derive(clap::Args, Debug)]
pub struct WorkloadArgs {
    /// GPU memory to fill, such as 64M or 32G
    #[arg(long, default_value = "64M", value_parser = some_size)]
    size: u64,
    /// How many buffers to spread it over
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    buffers: u64,
    /// Make each buffer with cuMemCreate, in whole pages, in place of cuMemAlloc
    #[arg(long)]
    mapped: bool,
    /// Fill them with normally distributed bf16 weights in place of random words
    #[arg(long)]
    bf16: bool,
    /// Have the same data as every other workload with this seed
    #[arg(long, conflicts_with = "processes")]
    seed: Option<u64>,
    /// Start this many such workloads, and pass each command on to all
    #[arg(long, value_name = "N", group = "errand", value_parser = clap::value_parser!(u32).range(1..=1024))]
    processes: Option<u32>,
    /// Only describe the GPU and measure its link, as JSON
    #[arg(long, group = "errand")]
    probe: bool,
    /// Only take all GPU memory but this much, until stdin ends
    #[arg(long, value_name = "SIZE", group = "errand", value_parser = some_size)]
    leave: Option<u64>,
    /// Only have the driver lock and checkpoint this process
    #[arg(long, value_name = "PID", group = "errand")]
    checkpoint: Option<i32>,
    /// Only have the driver restore and unlock this process
    #[arg(long, value_name = "PID", group = "errand")]
    restore: Option<i32>,
}

/// Runs the built-in workload.
pub fn workload(args: WorkloadArgs) -> Result<()> {
    if let Some(count) = args.processes {
        let mut options = vec![format!("--size={}B", args.size), format!("--buffers={}", args.buffers)];
        options.extend(args.mapped.then(|| "--mapped".into()));
        options.extend(args.bf16.then(|| "--bf16".into()));
        return group::lead(count, &options);
    }
    gpunap_driver::load(None).doing("no CUDA driver")?;
    gpunap_driver::init().doing("no usable GPU")?;
    if let Some(process) = args.checkpoint.map(Process) {
        process.lock(Duration::from_secs(60)).doing("locking")?;
        return process.checkpoint().inspect_err(|_| _ = process.unlock()).doing("checkpointing");
    }
    if let Some(process) = args.restore.map(Process) {
        return process.restore(&[]).and_then(|()| process.unlock()).doing("restoring");
    }
    let primary = Primary::retain(Device(0)).doing("opening the GPU")?;
    let current = primary.context().enter().doing("opening the GPU")?;
    if args.probe {
        return answer("probe", json!(probe::describe(Device(0), &current)?));
    }
    if let Some(leave) = args.leave {
        let free = || current.free_memory().doing("describing the GPU");
        let size = free()?.saturating_sub(leave) / (2 * MIB) * (2 * MIB);
        let _held = (size > 0).then(|| DeviceBuffer::new(size)).transpose().doing("filling the GPU")?;
        answer("ready", json!({"bytes": size, "free_bytes": free()?}))?;
        return std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop).doing("reading stdin");
    }
    let mut data = Data::new(args.size, args.buffers, args.mapped, args.bf16, args.seed)?;
    answer("ready", json!({"pid": std::process::id(), "bytes": data.bytes(), "buffers": args.buffers}))?;
    for line in std::io::stdin().lock().lines() {
        let line = line.doing("reading stdin")?;
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["quit"] => break,
            [name, ref words @ ..] => match obey(&mut data, name, words) {
                Ok(fields) => answer(name, fields)?,
                Err(message) => answer("error", json!({"message": message}))?,
            },
        }
    }
    Ok(())
}

fn obey(data: &mut Data, name: &str, words: &[&str]) -> Result<Value> {
    Ok(match (name, words) {
        ("dirty", [percent, layout @ ..]) => {
            let percent = percent.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
            let scattered = match layout {
                [] | ["contiguous"] => false,
                ["scattered"] => true,
                _ => return Err("the layout must be 'contiguous' or 'scattered'".into()),
            };
            json!({"bytes": data.dirty(percent.ok_or("the share must be from 0 to 100")?, scattered).doing("writing")?})
        }
        ("verify", []) => json!({"wrong_words": data.verify().doing("verifying")?}),
        ("damage", []) => data.damage().map(|()| json!({})).doing("damaging")?,
        ("launch", [count]) => {
            let count = count.parse().ok().filter(|&count| count > 0).ok_or("the count must be a positive number")?;
            json!({"nanoseconds": data.launch(count).doing("launching")?.as_nanos() as f64 / f64::from(count)})
        }
        _ => return Err(format!("unknown command '{}'", [&[name], words].concat().join(" "))),
    })
}

fn answer(name: &str, fields: Value) -> Result<()> {
    let rest: String =
        fields.as_object().into_iter().flatten().map(|(key, value)| format!(",\"{key}\":{value}")).collect();
    writeln!(std::io::stdout(), "{{\"answer\":\"{name}\"{rest}}}").doing("writing stdout")
}
