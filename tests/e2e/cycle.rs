//! Off the GPU and back.

use gpunap_simctl::{Fault, used_bytes};

use crate::support::{MIB, PATIENCE, World, eventually, number};

cases! {
    leaves_the_gpu_and_comes_back_exactly: sim_both, gpu_both;
    other_threads_wait_at_the_gate: sim_both, gpu_both;
    mapped_memory_keeps_its_handles: sim_both, gpu_both;
    stream_ordered_pools_come_back: sim_both, gpu;
    many_buffers_come_back: sim, gpu;
    a_process_without_buffers_comes_back: sim_both;
    several_devices_come_back: sim_both;
    status_answers_in_mid_copy: sim_both;
    reports_are_readable: sim;
    a_full_gpu_is_no_obstacle: sim_both, alone_both;
    exclusive_mode_needs_no_keeper: sim;
}

fn leaves_the_gpu_and_comes_back_exactly(world: World) {
    let job = world.puppet("alloc 0 8M; alloc 1 3145729; alloc 2 1000; record 0; replay 0; launch 1; launch 2");
    let (status, stack) = (job.status(), job.obey("stack 2048"));
    assert_eq!((number(&status, "tracked_bytes"), number(&status, "driver_bytes")), (12 * MIB, 1000));
    assert!(job.is_on_gpu());

    let report = job.suspend("");
    assert_eq!((number(&report, "tracked_bytes"), &report["keeper"]), (12 * MIB, &world.has_keeper.into()));
    assert!(!job.is_on_gpu());
    assert_eq!(job.state(), "suspended");
    if world.has_keeper {
        job.gpunap("keeper release").ok();
    }
    if !world.is_gpu {
        eventually("the device is empty", || used_bytes(&world.devices(), 0).unwrap() == 0);
    }
    // It asks for the old addresses while it is away.
    job.send("verify");

    assert_eq!(job.resume("")["keeper"], world.has_keeper);
    assert_eq!(job.line(), "ok");
    assert!(job.is_on_gpu());
    assert_eq!((job.state(), job.obey("stack")), ("running".into(), stack));
    job.obey("replay 0; launch 1; verify; free 0; alloc 0 6M");
    job.cycle();
    job.verify();
    assert!(job.finish().success());
}

fn other_threads_wait_at_the_gate(world: World) {
    let job = world.puppet("alloc 0 4M; churn 4");
    for _ in 0..if world.is_gpu { 2 } else { 4 } {
        job.make_progress();
        job.suspend("");
        // A thread may count the round whose last call it had made.
        let at_most = job.rounds() + 1;
        assert!(!job.is_on_gpu());
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(job.rounds() <= at_most);
        job.resume("");
    }
    job.make_progress();
    job.obey("calm; verify");
}

fn mapped_memory_keeps_its_handles(world: World) {
    let job = world.puppet("vmm 0 4M; vmm 1 2M; vmm 2 6M; unmap 1");
    let report = job.cycle();
    assert_eq!((number(&report, "tracked_bytes"), number(&report, "moved_bytes")), (12 * MIB, 12 * MIB));
    job.obey("handle 0; handle 1; map 1; unmap 2; launch 0; verify");
    job.cycle();
    job.obey("map 2; handle 2; verify; free 0; free 1; free 2");
    assert_eq!(number(&job.status(), "tracked_bytes"), 0);
}

fn stream_ordered_pools_come_back(world: World) {
    let job = world.puppet("pool 0 6M; pool 1 1000; pool 2 4M; alloc 3 2M; free 2; launch 0");
    let status = job.status();
    let counted = number(&status, "tracked_bytes") + number(&status, "driver_bytes");
    assert_eq!(counted, 8 * MIB + 1000, "{status}");
    job.suspend("");
    assert!(!job.is_on_gpu());
    job.resume("");
    job.obey("verify; free 0; pool 2 5M; launch 2");
    job.cycle();
    job.obey("verify; free 1; free 2");
    assert_eq!(number(&job.status(), "driver_bytes"), 0);
}

/// More than one message has room for descriptors. On a GPU, also more than the soft limit on open files allows: the
/// simulated driver needs a descriptor of its own for each.
fn many_buffers_come_back(world: World) {
    let count = if world.is_gpu { 250 } else { 70 };
    let mut shell = world.under("sh");
    shell.args(["-c", "ulimit -Sn 240; exec $0"]).arg(crate::support::programs::puppet());
    let job = world.start(&mut shell).ready("");
    (0..count).for_each(|buffer| _ = job.obey(format!("alloc {buffer} {}", MIB + 1 + buffer)));
    assert_eq!(job.cycle()["keeper"], true);
    job.obey("flip 69 7 1");
    job.cycle();
    job.verify();
}

fn a_process_without_buffers_comes_back(world: World) {
    let job = world.puppet("");
    assert_eq!(number(&job.suspend(""), "tracked_bytes"), 0);
    assert!(!job.is_on_gpu());
    job.resume("");
    job.obey("alloc 0 2M; verify");
}

fn several_devices_come_back(world: World) {
    let world = world.with("GPUNAP_SIM_DEVICES", "3");
    let job = world.puppet("alloc 0 2M; device 2; alloc 1 16M; vmm 2 8M; launch 1; device 1; alloc 3 100");
    assert_eq!(number(&job.suspend(""), "moved_bytes"), 26 * MIB);
    assert!(!job.is_on_gpu());
    job.resume("--check");
    job.obey("verify; handle 2");
    let used = [0, 1, 2].map(|device| used_bytes(&world.devices(), device).unwrap());
    assert_eq!(used[2] - used[0], 22 * MIB, "a buffer has changed its device: {used:?}");
}

fn status_answers_in_mid_copy(world: World) {
    let job = world.puppet("alloc 0 8M");
    let copier = if world.has_keeper { job.keeper() } else { job.pid };
    for (verb, state) in [("suspend", "suspending"), ("resume", "resuming")] {
        let stuck = Fault::hang().call("cuLaunchKernel").arm(copier).unwrap();
        let command = world.begin(&mut world.command(&format!("{verb} --check {}", job.pid)));
        assert!(stuck.wait(PATIENCE).is_some());
        let status = job.status();
        assert_eq!((&status["state"], number(&status, "tracked_bytes")), (&state.into(), 8 * MIB));
        drop(stuck);
        command.finish().ok();
    }
    job.verify();
}

fn reports_are_readable(world: World) {
    let job = world.puppet("alloc 0 8M; alloc 1 2048");
    let said = job.gpunap("suspend").ok();
    assert!(
        said.contains("moved 8.0 MiB of 8.0 MiB") && said.contains("simulated") && !said.contains("GB/s"),
        "{said}"
    );
    let table = job.gpunap("status").ok();
    let row = table.lines().nth(1).unwrap().split_whitespace().take(9).collect::<Vec<_>>().join(" ");
    assert_eq!(row, format!("{} puppet suspended 8.0 MiB 0 B 2.0 KiB", job.pid));
    assert!(table.contains("HOST MEMORY HELD"), "{table}");
    let phases = job.resume("")["phases"].to_string();
    assert!(phases.contains("driver restore"), "{phases}");
}

fn a_full_gpu_is_no_obstacle(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    let job = world.puppet("alloc 0 8M");
    if world.has_keeper {
        job.keeper();
    }
    let free: u64 = job.obey("hog").parse().unwrap();
    // A real driver reports some memory as free that it will not give out.
    assert!(free < if world.is_gpu { 32 * MIB } else { MIB }, "{free} bytes are still free");
    for _ in 0..2 {
        job.suspend("");
        job.resume("--check");
        job.obey("verify; flip 0 5 1");
    }
}

fn exclusive_mode_needs_no_keeper(world: World) {
    let job = world.with("GPUNAP_SIM_EXCLUSIVE", "1").puppet("alloc 0 4M");
    assert_eq!(job.cycle()["keeper"], false);
    job.verify();
}
