//! The benchmark, the demo and their built-in workload.

/// Options of `gpunap bench`.
#[derive(clap::Args, Debug)]
pub struct BenchArgs {}

/// Options of `gpunap demo`.
#[derive(clap::Args, Debug)]
pub struct DemoArgs {}

/// Options of `gpunap workload`.
#[derive(clap::Args, Debug)]
pub struct WorkloadArgs {}

/// Runs the benchmark.
pub fn bench(_: BenchArgs) -> Result<(), String> {
    Err("the benchmark is not written yet".into())
}

/// Runs the demo.
pub fn demo(_: DemoArgs) -> Result<(), String> {
    Err("the demo is not written yet".into())
}

/// Runs the built-in workload.
pub fn workload(_: WorkloadArgs) -> Result<(), String> {
    Err("the workload is not written yet".into())
}
