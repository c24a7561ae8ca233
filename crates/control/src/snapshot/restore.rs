//! Restoring a snapshot.
//!
//! CRIU brings the processes back detached while this command fills their GPU memory. They get it only when every byte
//! has passed its checksum.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use gpunap_criu::{Criu, Pid, Restored};
use gpunap_driver::Device;
use gpunap_os::descriptors::RaisedLimit;
use gpunap_os::process::ProcessId;
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Attach, Driver, MemoryRequirement, Phase};
use gpunap_protocol::{Bytes, Kind, Result};
use gpunap_store::{Snapshot, Store};

use super::load::{Filled, fill};
use super::metadata::{Library, Metadata};
use super::stores::{criu_failure, store_failure, with_work_folder};
use super::watchdog::RestoreWatchdog;
use crate::group::Group;
use crate::host::Host;
use crate::job::DEFAULT_TIMEOUT;
use crate::report::{phase, phases_line};
use crate::room::{self, Claim, Gpus};
use crate::{detached, neighbours, notice};

/// What to restore, and where.
#[derive(Default)]
pub struct Options {
    /// This snapshot and no other.
    pub snapshot: Option<u64>,
    /// Pairs of recorded and present GPU UUIDs.
    pub device_map: Vec<(String, String)>,
    /// The most host memory that a new keeper prepares ahead of need.
    pub keeper_budget: Option<u64>,
}

/// Restores the newest snapshot that is whole, and says which. The job runs as a child of this thread. It is
/// ended if this process dies before it has dropped `watchdog`.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn restore(
    host: &Arc<dyn Host>,
    criu: &Criu,
    store: &Store,
    options: &Options,
    watchdog: &RestoreWatchdog,
) -> Result<Restored> {
    let started = Instant::now();
    let _limit = RaisedLimit::raise();
    let ids = options.snapshot.map_or_else(|| store.ids().map_err(store_failure), |id| Ok(vec![id]))?;
    let mut last = Kind::NoJob.because(format_args!("{} holds no snapshot", store.path().display()));
    for (older, &id) in ids.iter().enumerate().rev() {
        // SAFETY: the caller vouches for the environment.
        let attempt = |snapshot| unsafe { attempt(host, criu, &snapshot, options, watchdog, started) };
        match store.snapshot(id).map_err(store_failure).and_then(attempt) {
            Ok((restored, how)) => {
                restored.notes().iter().for_each(|note| host.note(note));
                host.note(&format_args!(
                    "restored snapshot {id} from {} as process {}{how}",
                    store.path().display(),
                    restored.root()
                ));
                return Ok(restored);
            }
            Err(failure) if failure.kind != Kind::Damaged => {
                return Err(failure.during(format_args!("cannot restore snapshot {id}")));
            }
            Err(failure) if older > 0 => host.note(&failure.and("trying the one before")),
            Err(failure) => last = failure,
        }
    }
    Err(last)
}

/// Returns the job, and the end of a line that says how long it took.
unsafe fn attempt(
    host: &Arc<dyn Host>,
    criu: &Criu,
    snapshot: &Snapshot,
    options: &Options,
    watchdog: &RestoreWatchdog,
    started: Instant,
) -> Result<(Restored, String)> {
    let metadata = Metadata::parse(snapshot.metadata())?;
    if let Some(damage) = snapshot.quick_check().map_err(store_failure)?.into_iter().next() {
        return Err(Kind::Damaged.because(damage));
    }
    if let Some(driver) = metadata.driver.as_ref().filter(|driver| driver.simulated) {
        // The restored processes keep their settings, and have to find the same simulated devices as we do.
        // SAFETY: the caller vouches for the environment.
        unsafe { room::adopt_environment(driver) };
    }
    let (files, device_map) = std::thread::scope(|scope| {
        let files = scope.spawn(|| snapshot.verified_files_dir().map_err(store_failure));
        let device_map = check(host, &metadata, &options.device_map);
        (joined(files), device_map)
    });
    let ((device_map, _claim), files) = (device_map?, files?);
    let mut phases = vec![phase("check", started)];

    let moved = |gpu| device_map.iter().find(|(old, _)| old == gpu).map_or(gpu, |(_, new)| new.as_str());
    let gpus = metadata.processes.iter().flat_map(|it| &it.needs).map(|need| moved(&need.gpu).to_owned()).collect();
    let driver = metadata.driver.clone().unwrap_or_default();
    let _held = neighbours::hold(&driver, &gpus, &BTreeSet::new(), DEFAULT_TIMEOUT)?;
    let _notice = notice::hold_memory_of(None)?;
    let loading = Instant::now();
    let (restored, filled) = std::thread::scope(|scope| {
        let filled =
            scope.spawn(|| fill(snapshot, &metadata, moved).map(|filled| (filled, phase("GPU data", loading))));
        let restored = with_work_folder(|work| {
            watchdog.watch(work);
            let restored = criu.restore(&files, work, &metadata.tree).map_err(criu_failure)?;
            watchdog.hold(restored.processes().iter().map(|process| process.pid as u32));
            Ok(restored)
        });
        phases.push(phase("CRIU", loading));
        restored.iter().for_each(|restored| super::mailbox::tell_restored(restored.root() as u32));
        (restored, joined(filled))
    });
    let mut restored = restored?;
    let handed = filled.and_then(|(filled, loaded)| {
        phases.push(loaded);
        hand_over(&**host, &restored, &metadata, &filled, &device_map, options, &mut phases).map(|()| filled.transfer)
    });
    let transfer = handed.inspect_err(|_| _ = restored.kill())?;
    let how = match &metadata.driver {
        Some(Driver { simulated: false, .. }) => {
            let (seconds, rate) =
                (started.elapsed().as_secs_f64(), transfer.moved_bytes as f64 / transfer.seconds.max(1e-9) / 1e9);
            format!(
                " in {seconds:.2} s: read {} at {rate:.1} GB/s ({})",
                Bytes(transfer.moved_bytes),
                phases_line(&phases)
            )
        }
        _ => String::new(),
    };
    Ok((restored, how))
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error")))
}

/// Checks the libraries, the driver, the GPUs and their free memory. Returns the GPUs to move between, and the claim on their room.
fn check(
    host: &Arc<dyn Host>,
    metadata: &Metadata,
    given: &[(String, String)],
) -> Result<(Vec<(String, String)>, Claim)> {
    metadata.processes.iter().try_for_each(|process| process.hello.check())?;
    let refuse = |reason: String| Err(Kind::Unsupported.because(reason));
    // A new machine may not have this gpunap's own libraries in place yet.
    let _ = host.preload();
    for Library { path, hash } in &metadata.libraries {
        if !Library::at(path.clone()).is_ok_and(|found| found.hash == *hash) {
            return refuse(format!(
                "the job's library {path} is missing or differs; run `gpunap lib-path` of the gpunap that started the job, with the same GPUNAP_HOME"
            ));
        }
    }
    let Some(driver) = &metadata.driver else { return Ok(Default::default()) };
    room::load_driver(&**host, driver.simulated)?;
    let version = gpunap_driver::version()?;
    if version != driver.version || !Path::new(&driver.path).exists() {
        return refuse(format!(
            "it needs the driver that it was taken with: {} for CUDA {} (this machine has CUDA {version})",
            driver.path, driver.version
        ));
    }
    let needs: Vec<&MemoryRequirement> = metadata.processes.iter().flat_map(|process| &process.needs).collect();
    let present = Device::all()?
        .into_iter()
        .map(|device| Ok((device.uuid()?.to_string(), device.name()?)))
        .collect::<Result<Vec<_>>>()?;
    let device_map = match_gpus(&needs.iter().map(|need| (&*need.gpu, &*need.model)).collect(), &present, given)?;
    let moved = |need: &&MemoryRequirement| MemoryRequirement {
        gpu: device_map.iter().find(|(old, _)| *old == need.gpu).map_or(&need.gpu, |(_, new)| new).clone(),
        ..(*need).clone()
    };
    let gpus = Gpus { host: host.clone(), driver: Driver { environment: Driver::own_environment(), ..driver.clone() } };
    let claim = gpus.secure(&needs.iter().map(moved).collect::<Vec<_>>(), DEFAULT_TIMEOUT)?;
    let stays = device_map.iter().all(|(old, new)| old == new) && given.is_empty();
    Ok((if stays { Vec::new() } else { device_map }, claim))
}

/// Gives each recorded GPU a present one of the same model: the one that `given` names, else itself, else the first free.
fn match_gpus(
    recorded: &BTreeMap<&str, &str>,
    present: &[(String, String)],
    given: &[(String, String)],
) -> Result<Vec<(String, String)>> {
    let refuse = |reason: String| Err(Kind::Unsupported.because(reason));
    // The driver's map may have to name GPUs that the job saw and did not use.
    if !given.is_empty() && !given.iter().any(|(old, _)| recorded.contains_key(&**old)) {
        let used = recorded.keys().copied().collect::<Vec<_>>().join(", ");
        return refuse(format!("--device-map replaces none of the GPUs that the job ran on ({used})"));
    }
    for (number, (old, new)) in given.iter().enumerate() {
        if let Some((other, _)) = given[..number].iter().find(|pair| pair.0 == *old || pair.1 == *new) {
            return refuse(format!("--device-map names {} twice on one side", if other == old { old } else { new }));
        }
    }
    let mut pairs = given.to_vec();
    let is_taken = |pairs: &[(String, String)], gpu: &str| pairs.iter().any(|(_, new)| new == gpu);
    for own_first in [true, false] {
        for (&gpu, &model) in recorded {
            let fits = |(uuid, name): &&(String, String)| {
                !is_taken(&pairs, uuid) && if own_first { uuid == gpu } else { name == model }
            };
            let found = present.iter().find(fits).filter(|_| pairs.iter().all(|(old, _)| old != gpu));
            pairs.extend(found.map(|(uuid, _)| (gpu.to_owned(), uuid.clone())));
        }
    }
    for (&gpu, &model) in recorded {
        let new = pairs.iter().find(|(old, _)| old == gpu).map(|(_, new)| new);
        let reason = match new.map(|new| (new, present.iter().find(|(uuid, _)| uuid == new))) {
            Some((_, Some((_, name)))) if name == model => continue,
            Some((new, Some((_, name)))) => format!("it ran on an {model}, and {new} is an {name}"),
            Some((new, None)) => format!("{new} is not visible here; `nvidia-smi -L` lists the GPUs"),
            None => format!("it needs an {model} in place of {gpu}, and none is visible here"),
        };
        return refuse(reason);
    }
    Ok(pairs)
}

/// Gives the restored processes their memory, and lets them run.
fn hand_over(
    host: &dyn Host,
    restored: &Restored,
    metadata: &Metadata,
    filled: &Filled,
    device_map: &[(String, String)],
    options: &Options,
    phases: &mut Vec<Phase>,
) -> Result<()> {
    let started = Instant::now();
    let wanted = metadata.driver.as_ref().filter(|_| metadata.processes.iter().any(|process| process.has_keeper));
    let here = |driver: &Driver| Driver { environment: Driver::own_environment(), ..driver.clone() };
    let keeper = wanted.and_then(|driver| crate::keeper::attach(host, &here(driver), options.keeper_budget).ok());
    let members = in_parallel(
        metadata.processes.iter().zip(&filled.descriptors).collect(),
        usize::MAX,
        |(process, descriptors)| {
            let life = restored.pid_of(process.pid as Pid).and_then(|pid| ProcessId::of(pid as u32));
            let life =
                life.ok_or_else(|| Kind::Failed.because(format_args!("process {} did not come back", process.pid)))?;
            let member = detached::wake(life, process.wake_pipe, DEFAULT_TIMEOUT)?;
            let keeper = keeper.clone().filter(|_| process.has_keeper);
            let request = Attach {
                generation: process.generation,
                restored: true,
                room_checked: true,
                device_map: device_map.to_vec(),
                keeper,
                ..Attach::default()
            };
            detached::attach(&member, request, descriptors).map(|_| member)
        },
    );
    Group { root: restored.root() as u32, members: members.into_iter().collect::<Result<_>>()? }.unpause()?;
    phases.push(phase("driver restore", started));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(list: &[(&str, &str)]) -> Vec<(String, String)> {
        list.iter().map(|&(a, b)| (a.into(), b.into())).collect()
    }

    #[test]
    fn a_gpu_keeps_its_place_and_a_missing_one_takes_a_free_twin() {
        let recorded = BTreeMap::from([("a", "H100"), ("b", "H100")]);
        let present = pairs(&[("b", "H100"), ("x", "A100"), ("y", "H100")]);
        assert_eq!(match_gpus(&recorded, &present, &[]), Ok(pairs(&[("b", "b"), ("a", "y")])));
        assert_eq!(match_gpus(&recorded, &present, &pairs(&[("a", "b")])), Ok(pairs(&[("a", "b"), ("b", "y")])));
    }

    #[test]
    fn another_model_or_a_missing_gpu_is_refused() {
        let recorded = BTreeMap::from([("a", "H100")]);
        let refusal = |given| match_gpus(&recorded, &pairs(&[("x", "A100")]), &pairs(given)).unwrap_err().message;
        assert!(refusal(&[]).contains("needs an H100"));
        assert!(refusal(&[("a", "x")]).contains("x is an A100"));
        assert!(refusal(&[("a", "z")]).contains("z is not visible"));
    }
}
