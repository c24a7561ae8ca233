//! Every way into the driver leads through gpunap.

use std::collections::BTreeSet;
use std::path::Path;

use crate::support::{MIB, World, number, programs};

cases! {
    a_linked_program_is_caught: sim, gpu;
    a_program_that_loads_the_driver_is_caught: sim, gpu;
    the_static_runtime_is_caught: gpu;
    the_shared_runtime_is_caught: gpu;
    the_table_covers_cuda_13: sim;
    the_table_covers_this_driver: sim, gpu;
}

fn a_linked_program_is_caught(world: World) {
    catch(&world, &programs::linked(source!("ways.c"), &["-DLINKED"]), 8);
}

fn a_program_that_loads_the_driver_is_caught(world: World) {
    catch(&world, &programs::c(source!("ways.c"), &[]), 5);
}

fn catch(world: &World, program: &Path, ways: u64) {
    let job = world.start(&mut world.under(program));
    let lines = job.lines_until_ready();
    assert!(lines.iter().all(|line| line.ends_with(": libgpunap.so libgpunap.so libgpunap.so")), "{lines:#?}");
    assert_eq!(number(&job.cycle(), "tracked_bytes"), ways * 4 * MIB);
    assert_eq!(job.ask("check"), "ok");
}

fn the_static_runtime_is_caught(world: World) {
    catch_runtime(&world, &["-cudart=static", "--default-stream=per-thread"]);
}

fn the_shared_runtime_is_caught(world: World) {
    let nvcc = std::fs::canonicalize(world.run(world.bare("sh").args(["-c", "command -v nvcc"])).ok().trim()).unwrap();
    let toolkit = nvcc.ancestors().nth(2).unwrap().display();
    catch_runtime(&world, &["-cudart=shared", &format!("-Xlinker=-rpath={toolkit}/lib64:{toolkit}/lib")]);
}

fn catch_runtime(world: &World, options: &[&str]) {
    let program = programs::build("nvcc", source!("runtime.cu"), options);
    let (plain, job) = (world.begin(&mut world.plain(&program)), world.start(&mut world.under(&program)));
    let mut lines = job.lines_until_ready();
    assert_eq!(number(&job.cycle(), "tracked_bytes"), 16 * MIB);
    lines.extend(["ready".into(), job.ask("check")]);
    assert_eq!(lines.last().unwrap(), "0 wrong, errors 0 0");
    assert_eq!(lines, plain.finish().ok().lines().collect::<Vec<_>>());
}

fn the_table_covers_cuda_13(world: World) {
    expect_in_table(&world, entry_points(include_str!("../data/libcuda-13.0-exports.txt")));
}

fn the_table_covers_this_driver(world: World) {
    let driver = world.clone().without_keeper().puppet("").status()["driver"]["path"].take();
    expect_in_table(&world, exports(&world, Path::new(driver.as_str().unwrap())));
}

/// Every name must be either exported by the preload or declared harmless.
fn expect_in_table(world: &World, names: BTreeSet<String>) {
    let table = include_str!("../../interpose/src/table.rs");
    let harmless = entry_points(table.split_once("HARMLESS: &str =").unwrap().1.split('"').nth(1).unwrap());
    let hooked = exports(world, World::preload());
    assert!(names.contains("cuInit") && names.len() > 100, "that is no list of exports: {names:?}");
    assert_eq!(hooked.intersection(&harmless).collect::<Vec<_>>(), [""; 0], "both hooked and harmless");
    let missing: Vec<_> = names.iter().filter(|name| !hooked.contains(*name) && !harmless.contains(*name)).collect();
    assert_eq!(missing, [""; 0], "interpose/src/table.rs lacks these");
}

fn exports(world: &World, library: &Path) -> BTreeSet<String> {
    entry_points(&world.run(world.bare("nm").args(["-D", "--defined-only"]).arg(library)).ok())
}

fn entry_points(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| c.is_whitespace() || c == '@');
    words.filter(|word| matches!(word.as_bytes(), [b'c', b'u', b'A'..=b'Z', ..])).map(String::from).collect()
}
