//! The programs of `tests/programs`, which this binary carries and builds when they are first needed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use super::World;

/// A file of `tests/programs`: its name and text.
pub type Source = (&'static str, &'static str);

/// The [`Source`] of that name.
macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/", $name)))
    };
}

const HEADERS: [Source; 2] = [source!("driver.h"), ("gpunap.h", include_str!("../../../include/gpunap.h"))];

/// Where what is built stays from run to run: beside this binary.
pub fn cache() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("e2e-cache")
}

/// `puppet.c`.
pub fn puppet() -> PathBuf {
    linked(source!("puppet.c"), &[])
}

/// `card.c`, with these options for the linker.
pub fn card(options: &[&str]) -> PathBuf {
    linked(source!("card.c"), &[&["-shared"], options].concat())
}

/// A C program that links to `libcuda.so.1`. The simulated driver serves to link it, and it runs on either.
pub fn linked(source: Source, options: &[&str]) -> PathBuf {
    c(source, &[options, &[World::simulator().to_str().unwrap()]].concat())
}

/// A C program or library.
pub fn c(source: Source, options: &[&str]) -> PathBuf {
    build("cc", source, &[&["-O1", "-Wall", "-fPIC", "-pthread"], options, &["-ldl"]].concat())
}

/// Compiles a program, unless that has been done.
pub fn build(compiler: &str, source: Source, options: &[&str]) -> PathBuf {
    static BUILDS: Mutex<Vec<(u64, Arc<OnceLock<()>>)>> = Mutex::new(Vec::new());
    let mut hasher = DefaultHasher::new();
    (compiler, source, options, HEADERS).hash(&mut hasher);
    let key = hasher.finish();
    let program = cache().join(format!("{key:016x}")).join(Path::new(source.0).with_extension(""));
    let once = {
        let mut builds = BUILDS.lock().unwrap();
        let known = builds.iter().find(|(known, _)| *known == key).map(|(_, once)| once.clone());
        known.unwrap_or_else(|| {
            builds.push((key, Arc::default()));
            builds[builds.len() - 1].1.clone()
        })
    };
    once.get_or_init(|| {
        if !program.exists() {
            compile(compiler, source, options, &program);
        }
    });
    program
}

fn compile(compiler: &str, source: Source, options: &[&str], program: &Path) {
    let folder = program.parent().unwrap();
    std::fs::create_dir_all(folder).unwrap();
    // Another run may be building the same.
    let work = tempfile::tempdir_in(folder).unwrap();
    for (name, text) in HEADERS.into_iter().chain([source]) {
        std::fs::write(work.path().join(name), text).unwrap();
    }
    let output = Command::new(compiler).current_dir(&work).args([source.0, "-o", "built"]).args(options).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}"));
    assert!(output.status.success(), "{compiler} {}:\n{}", source.0, String::from_utf8_lossy(&output.stderr));
    std::fs::rename(work.path().join("built"), program).unwrap();
}
