//! Every way into the driver leads through gpunap.

use std::collections::BTreeSet;
use std::path::Path;

use crate::support::{MIB, World, number, programs};

const TABLE: &str = include_str!("../../interpose/src/route/table.rs");

cases! {
    a_linked_program_is_caught: sim, gpu;
    a_program_that_loads_the_driver_is_caught: sim, gpu;
    a_cudarc_program_is_caught: sim, gpu;
    the_static_runtime_is_caught: gpu;
    the_shared_runtime_is_caught: gpu;
    other_libraries_may_be_absent_or_there_twice: sim;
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

/// cudarc shares no declaration with gpunap or its test programs. The program is this case, run again under gpunap.
fn a_cudarc_program_is_caught(world: World) {
    if std::env::var_os("GPUNAP_TEST_CUDARC").is_some() {
        return use_cudarc().unwrap();
    }
    let mut command = world.under(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
    if !world.is_gpu {
        // It tries this name first, under which it might find a real driver.
        std::os::unix::fs::symlink(World::simulator(), world.path("libcuda.so")).unwrap();
        command.env("LD_LIBRARY_PATH", world.path(""));
    }
    let job = world.start(command.env("GPUNAP_TEST_CUDARC", "1"));
    job.lines_until_ready();
    assert_eq!(number(&job.cycle(), "tracked_bytes"), 4 * MIB);
    assert_eq!(job.ask("check"), "ok");
    assert!(job.finish().success());
}

fn use_cudarc() -> Result<(), Box<dyn std::error::Error>> {
    let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let words: Vec<u32> = (0..MIB as u32).collect();
    // SAFETY: the allocation has room for the words, and is written before it is read.
    let mut tracked = unsafe { stream.upgrade_device_ptr(cudarc::driver::result::malloc_sync(4 << 20)?, words.len()) };
    stream.memcpy_htod(&words, &mut tracked)?;
    let pooled = stream.clone_htod(&words)?;
    println!("\nready");
    std::io::stdin().read_line(&mut String::new())?;
    let copies = [stream.clone_dtoh(&tracked)?, stream.clone_dtoh(&pooled)?];
    stream.synchronize()?;
    println!("{}", if copies.iter().all(|copy| *copy == words) { "ok" } else { "damaged" });
    Ok(())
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

fn other_libraries_may_be_absent_or_there_twice(world: World) {
    let cards = ["-Wl,-soname,one", "-Wl,-soname,two"].map(|name| programs::card(&[name]));
    world.run(world.under(programs::linked(source!("prober.c"), &[])).args(cards)).ok();
}

fn the_table_covers_cuda_13(world: World) {
    expect_in_table(&world, entry_points(include_str!("../data/libcuda-13.0-exports.txt")));
}

fn the_table_covers_this_driver(world: World) {
    let driver = world.clone().without_keeper().puppet("").status()["driver"]["path"].take();
    expect_in_table(&world, exports(&world, Path::new(driver.as_str().unwrap())));
}

/// PyPI's nvidia-cuda-runtime has the header.
#[test]
#[ignore = "needs GPUNAP_TEST_CUDA_H, the path of the newest cuda.h"]
fn the_table_covers_the_header() {
    let header = std::env::var_os("GPUNAP_TEST_CUDA_H").expect("GPUNAP_TEST_CUDA_H names no cuda.h");
    let world = World::sim();
    let modes = ["-DPLAIN", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM", "-D__CUDA_API_VERSION_INTERNAL"];
    let text = modes.map(|mode| world.run(world.bare("cc").args(["-E", "-P", "-xc", mode]).arg(&header)).ok()).concat();
    let text = text.replace("inline CUresult ", "");
    let declared = text.split("CUresult ").filter_map(|rest| rest.split(';').next()?.split_once('('));
    let calls: Vec<_> = declared.map(|(name, rest)| (name.trim(), rest)).filter(|it| it.0.starts_with("cu")).collect();
    expect_in_table(&world, calls.iter().map(|(name, _)| name.to_string()).collect());
    let class = |name| TABLE.split(';').find(|row| entry_points(row).contains(name)).map_or("", str::trim);
    for (name, parameters) in calls {
        let kind = match name {
            _ if parameters.contains("CUmemGenericAllocationHandle") => "Hook(",
            _ if name.starts_with("cuStreamBegin") => "Hook(capture::begin",
            _ if name.starts_with("cuStreamEnd") => "Hook(capture::end",
            // These write to an array or to the host.
            _ if ["toA", "AtoH", "DtoH"].iter().any(|part| name.contains(part)) => continue,
            _ if name.starts_with("cuMemset") || name.starts_with("cuMemcpy") || name.contains("Cpy") => "Writ",
            _ => continue,
        };
        assert!(class(name).starts_with(kind), "{name} should be of the class {kind}...");
    }
}

/// Every name must be either exported by the preload or declared harmless.
fn expect_in_table(world: &World, names: BTreeSet<String>) {
    let harmless = entry_points(TABLE.split_once("HARMLESS: &str =").unwrap().1.split('"').nth(1).unwrap());
    let hooked = exports(world, World::preload());
    assert!(names.contains("cuInit") && names.len() > 100, "that is no list of exports: {names:?}");
    assert_eq!(hooked.intersection(&harmless).collect::<Vec<_>>(), [""; 0], "both hooked and harmless");
    let missing: Vec<_> = names.iter().filter(|name| !hooked.contains(*name) && !harmless.contains(*name)).collect();
    assert_eq!(missing, [""; 0], "interpose/src/route/table.rs lacks these");
}

fn exports(world: &World, library: &Path) -> BTreeSet<String> {
    entry_points(&world.run(world.bare("nm").args(["-D", "--defined-only"]).arg(library)).ok())
}

fn entry_points(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| c.is_whitespace() || c == '@');
    words.filter(|word| matches!(word.as_bytes(), [b'c', b'u', b'A'..=b'Z', ..])).map(String::from).collect()
}
