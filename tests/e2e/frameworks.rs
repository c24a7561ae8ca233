//! Python frameworks at work across a cycle.

use crate::support::{MIB, World, number};

cases! {
    jax: gpu;
    cupy: gpu;
    triton: gpu;
    torch_profiler: gpu;
    torch_profiler_between_traces: gpu;
    torch_graphs_on_expandable_segments: gpu;
    torch_graphs_on_stream_ordered_pools: gpu;
    torch_multiprocessing: gpu;
}

fn jax(world: World) {
    interrupt(&world.with("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.01"), "jax", 1);
}

fn cupy(world: World) {
    interrupt(&world, "cupy", 1);
}

fn triton(world: World) {
    interrupt(&world, "triton", 1);
}

fn torch_profiler(world: World) {
    interrupt(&world, "profiler", 1);
}

fn torch_profiler_between_traces(world: World) {
    interrupt(&world, "traces", 1);
}

fn torch_graphs_on_expandable_segments(world: World) {
    interrupt(&world.with("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"), "graphs", 1);
}

fn torch_graphs_on_stream_ordered_pools(world: World) {
    interrupt(&world.with("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"), "graphs", 1);
}

fn torch_multiprocessing(world: World) {
    interrupt(&world, "multiprocessing", 2);
}

fn interrupt(world: &World, name: &str, processes: usize) {
    let (file, text) = source!("frameworks.py");
    std::fs::write(world.path(file), text).unwrap();
    let job = world.start(world.under("python3").arg(world.path(file)).arg(name).env("PYTHONFAULTHANDLER", "1"));
    job.lines_until_ready();
    let status = job.status();
    assert!(number(&status, "tracked_bytes") + number(&status, "driver_bytes") >= 32 * MIB, "{status}");
    let report = job.suspend("--timeout 20s");
    assert_eq!(report["processes"].as_array().unwrap().len(), processes);
    let is_profiled = ["profiler", "traces"].contains(&name);
    assert_eq!(report["context_stays"], is_profiled);
    assert_eq!(world.gpu_users().contains(&job.pid), is_profiled);
    if is_profiled {
        assert!(job.status()["needs"][0]["stack_bytes"].as_u64() > Some(0), "a resume needs room for the stacks");
    }
    job.resume("--check");
    assert_eq!(job.ask("end"), "ok");
    assert!(job.finish().success());
}
