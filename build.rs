//! Builds the preloaded library and the simulated driver, for the command to carry.
//!
//! Cargo neither runs nor installs anything but binaries, and a binary cannot depend on a cdylib. So this runs a
//! second Cargo, in a target folder of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["interpose", "shadow/src", "sim", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    for name in ["chunk", "driver", "engine", "kernels", "os", "protocol"] {
        println!("cargo::rerun-if-changed=crates/{name}");
    }
    let (profile, target) = (env::var("PROFILE")?, env::var("TARGET")?);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // OUT_DIR is PROFILE/build/PACKAGE-HASH/out. One folder for all hashes lets clippy, test and build share the work.
    let shared = out.ancestors().nth(3).filter(|folder| folder.ends_with(&profile));
    let folder = shared.unwrap_or(&out).join("carried");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "-p", "gpunap-interpose", "-p", "gpunap-sim", "--target", &target, "--target-dir"])
        .arg(&folder);
    cargo.args((profile == "release").then_some("--release")).env_remove("RUSTC_WORKSPACE_WRAPPER");
    if !cargo.stdout(std::io::stderr()).status()?.success() {
        return Err("building the libraries failed".into());
    }
    for (name, built) in [("PRELOAD", "libgpunap_preload.so"), ("SIM", "libcuda_sim.so")] {
        let bytes = std::fs::read(folder.join(&target).join(&profile).join(built))?;
        println!("cargo::rustc-env=GPUNAP_{name}_HASH={:032x}", xxhash_rust::xxh3::xxh3_128(&bytes));
        std::fs::write(out.join(built), bytes)?;
    }
    Ok(())
}
