//! `gpunap demo`: a short, narrated trip off the GPU and back.

use std::path::Path;
use std::time::Duration;

use gpunap_protocol::Bytes;

use crate::cycle::{cycle, verify};
use crate::launcher::{Launcher, Role, Spec, Subject};
use crate::options::{Peer, some_size};
use crate::report::{Cycle, Row};
use crate::rig::Rig;
use crate::{GIB, MIB, Result, say};

/// Options of `gpunap demo`.
#[derive(clap::Args, Debug)]
pub struct DemoArgs {
    /// GPU memory to fill [default: 8G or half of what is free, and 64M on the simulated driver]
    #[arg(long, value_parser = some_size)]
    size: Option<u64>,
    /// Use the simulated driver even if there is a GPU
    #[arg(long)]
    sim: bool,
}

/// Runs the demo.
pub fn demo(args: DemoArgs) -> Result<()> {
    crate::interrupt::deferring(|| run(args))
}

fn run(args: DemoArgs) -> Result<()> {
    let rig = find_gpu(args.sim)?;
    let real = !rig.gpu.simulated;
    let host = gpunap_os::memory::available();
    let fitting = (8 * GIB).min(rig.gpu.free_bytes / 2).min(host / 3) / (64 * MIB) * (64 * MIB);
    let size = args.size.unwrap_or(if real { fitting.max(64 * MIB) } else { 64 * MIB });
    let mut launcher = Launcher::new(&rig, Path::new(""), Vec::new(), false);
    let mut start = |case, role| {
        launcher.plan(case, vec![Spec::random(role, size, 1)]);
        launcher.take(case, role)
    };

    let mut subject = start(0, Role::Keeper)?;
    let pid = subject.job.pid();
    say(format_args!("\nProcess {pid}, started by `gpunap run`, has filled {} with random data.", Bytes(size)));
    let ours = trip(&rig, &mut subject, Peer::Gpunap)?;
    subject.job.ask("dirty 10 scattered")?;
    say("\nIt changes a tenth of that, here and there. Only what has changed needs saving again.");
    trip(&rig, &mut subject, Peer::Gpunap)?;
    subject.job.quit()?;
    drop(subject);

    if real {
        say("\nThe same data without gpunap, by the driver's own checkpoint:");
        let theirs = trip(&rig, &mut start(1, Role::Plain)?, Peer::CudaCheckpoint)?;
        let back = theirs.back_seconds.zip(ours.back_seconds).map_or(f64::NAN, |(theirs, ours)| theirs / ours);
        let out = theirs.out_seconds / ours.out_seconds;
        say(format_args!(
            "\nThe driver alone took {out:.1}x as long as gpunap's first suspend, and {back:.1}x to resume."
        ));
    }
    say(format_args!(
        "\nNext: {}gpunap run -- YOUR COMMAND, then gpunap suspend PID.",
        if real { "" } else { "on a GPU, " }
    ));
    Ok(())
}

fn find_gpu(simulated: bool) -> Result<Rig> {
    const LIMIT: Duration = Duration::from_secs(120);
    if !simulated {
        match Rig::new(false, LIMIT) {
            Ok(rig) if rig.gpu.simulated => {}
            Ok(rig) => {
                let link = rig.gpu.to_host_gb_per_s.unwrap_or(f64::NAN);
                say(format_args!("{}, whose link carries {link:.0} GB/s.", rig.gpu.name));
                return Ok(rig);
            }
            Err(cause) => {
                let cause = cause.rsplit_once("gpunap: ").map_or(&*cause, |(_, cause)| cause);
                say(format_args!("No GPU to use ({cause})."));
            }
        }
    }
    say("This runs the real gpunap on a simulated driver. It checks the data, and says nothing about speed.");
    Rig::new(true, LIMIT)
}

/// Makes a cycle, checks the data and tells the story.
fn trip(rig: &Rig, subject: &mut Subject, peer: Peer) -> Result<Cycle> {
    let mut row = Row { warm: true, ..Row::default() };
    cycle(rig, subject, peer, &[], &mut row)?;
    let done = row.cycles.pop().ok_or("no cycle was made")?;
    let steps = [
        ("suspend", "off the GPU", Some(done.out_seconds), &done.out, "saved"),
        ("resume", "running again", done.back_seconds, &done.back, "loaded"),
    ];
    for (name, state, seconds, report, verb) in steps {
        let time = seconds.filter(|_| !rig.gpu.simulated).map(|seconds| format!(" in {seconds:.2} s"));
        let moved = report["moved_bytes"].as_u64().map(|bytes| format!(", {} {verb}", Bytes(bytes)));
        say(format_args!("  {name:<8} {state}{}{}", time.unwrap_or_default(), moved.unwrap_or_default()));
    }
    verify(&mut subject.job)?;
    say("  verify   every word is as it was");
    Ok(done)
}
