//! Whether this machine has what a snapshot needs: its libraries, its driver, and GPUs of its models.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpunap_driver::Device;
use gpunap_protocol::job::{Driver, MemoryRequirement};
use gpunap_protocol::{Kind, Result, socket};
use gpunap_store::Snapshot;

use super::metadata::{Library, Metadata};
use super::stores::store_failure;
use crate::host::Host;
use crate::job::DEFAULT_TIMEOUT;
use crate::room::{self, Claim, Gpus, Shortage};

/// Where a job is to go.
#[derive(Default)]
pub struct Placement {
    /// Pairs of recorded and present GPUs. Empty if the job stays on its own.
    pub device_map: Vec<(String, String)>,
    /// What it needs of the present GPUs, unless it has not begun to use CUDA.
    needs: Option<(Gpus, Vec<MemoryRequirement>)>,
}

impl Placement {
    /// The GPU that replaces a recorded one.
    pub fn moved<'a>(&'a self, gpu: &'a str) -> &'a str {
        self.device_map.iter().find(|(old, _)| old == gpu).map_or(gpu, |(_, new)| new)
    }

    /// Claims the GPU memory.
    pub fn claim(&self) -> Result<Claim> {
        self.needs.as_ref().map_or(Ok(Claim::default()), |(gpus, needs)| gpus.secure(needs, DEFAULT_TIMEOUT))
    }

    /// Only looks whether the GPU memory is free.
    pub fn check(&self) -> Result<()> {
        let checked = self.needs.as_ref().map_or(Ok(()), |(gpus, needs)| gpus.check(needs, None));
        checked.map_err(|(Shortage::Full(failure) | Shortage::Claimed(failure))| failure)
    }
}

/// A snapshot's metadata, unless damage shows without reading its data. This process then has the job's simulated
/// machine, since restored processes keep their settings. Which of its devices are visible stays the caller's choice.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn open(snapshot: &Snapshot) -> Result<Metadata> {
    let metadata = Metadata::parse(snapshot.metadata())?;
    if let Some(damage) = snapshot.quick_check().map_err(store_failure)?.into_iter().next() {
        return Err(Kind::Damaged.because(damage));
    }
    if let Some(driver) = metadata.driver.as_ref().filter(|driver| driver.simulated) {
        let of_simulator = |(name, _): &(String, String)| name.starts_with("GPUNAP_SIM_");
        let own = Driver::own_environment().into_iter().filter(|variable| !of_simulator(variable));
        let environment = driver.environment.iter().filter(|it| of_simulator(it)).cloned().chain(own).collect();
        // SAFETY: the caller vouches for the environment.
        unsafe { room::adopt_environment(&Driver { environment, ..driver.clone() }) };
    }
    Ok(metadata)
}

/// The folder that stands for a simulated driver's devices, which all jobs on them must share.
pub fn simulated_devices(driver: &Driver) -> Option<PathBuf> {
    let default = format!("/tmp/gpunap-sim-{}", socket::user());
    driver.simulated.then(|| if driver.machine().is_empty() { &default } else { driver.machine() }.into())
}

/// The folder of this gpunap's libraries, in which those of a job can go too.
pub fn library_folder(host: &dyn Host) -> Option<PathBuf> {
    host.preload().ok()?.ancestors().nth(2)?.canonicalize().ok()
}

/// Checks the libraries that the snapshot does not hold and the driver, and chooses the GPUs. `given` are the user's pairs.
pub fn place(host: &Arc<dyn Host>, metadata: &Metadata, given: &[(String, String)]) -> Result<Placement> {
    metadata.processes.iter().try_for_each(|process| process.hello.check())?;
    let refuse = |reason: String| Err(Kind::Unsupported.because(reason));
    // A new machine may not have this gpunap's own libraries in place yet.
    let _ = host.preload();
    for Library { path, hash } in &metadata.libraries {
        if !metadata.tree.holds(path.as_ref()) && !Library::at(path.clone()).is_ok_and(|found| found.hash == *hash) {
            return refuse(format!(
                "the job's library {path} is missing or differs; run `gpunap lib-path` of the gpunap that started the job, with the same GPUNAP_HOME"
            ));
        }
    }
    let Some(driver) = &metadata.driver else { return Ok(Default::default()) };
    room::load_driver(&**host, driver.simulated)?;
    let version = gpunap_driver::version()?;
    // The snapshot holds a simulated driver.
    let is_carried = driver.simulated && driver.path.ends_with("/libcuda.so.1");
    if version != driver.version || !is_carried && !Path::new(&driver.path).exists() {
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
    let needs = Some((gpus, needs.iter().map(moved).collect()));
    let stays = device_map.iter().all(|(old, new)| old == new) && given.is_empty();
    Ok(Placement { device_map: if stays { Vec::new() } else { device_map }, needs })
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
