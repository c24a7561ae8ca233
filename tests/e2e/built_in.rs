//! The demo, the benchmark and their workload.

use serde_json::Value;

use crate::support::World;

cases! {
    the_demo_verifies_and_quotes_no_simulated_speed: sim;
    the_demo_times_the_driver_alone: gpu;
    the_benchmark_runs_on_the_simulated_driver: sim;
    the_workload_notices_damage: sim;
}

fn the_demo_verifies_and_quotes_no_simulated_speed(world: World) {
    let said = world.gpunap("demo --sim --size 16M").ok();
    assert!(said.contains("simulated driver") && !said.contains("GB/s"), "{said}");
    assert_eq!(said.matches("every word is as it was").count(), 2, "{said}");
}

fn the_demo_times_the_driver_alone(world: World) {
    let said = world.gpunap("demo --size 256M").ok();
    assert!(said.contains("GB/s") && said.contains("The driver alone took"), "{said}");
    assert_eq!(said.matches("every word is as it was").count(), 3, "{said}");
}

fn the_benchmark_runs_on_the_simulated_driver(world: World) {
    let file = world.path("results.json");
    let said = world.gpunap(&format!("bench --sim --size 8M --only random --cycles 2 --json {}", file.display())).ok();
    assert!(said.contains("cuda-checkpoint") && said.contains("no speed"), "{said}");
    let results: Value = std::fs::read_to_string(file).unwrap().parse().unwrap();
    let rows = results["rows"].as_array().unwrap();
    assert!(rows.len() >= 3 && rows.iter().all(|row| row["cycles"].as_array().unwrap().len() == 2), "{results}");
}

fn the_workload_notices_damage(world: World) {
    let job = world.start(world.under(World::binary()).args(["workload", "--size", "8M", "--buffers", "2"]));
    assert!(job.line().contains("ready"));
    job.cycle();
    assert!(job.ask("verify").contains(r#""wrong_words":0"#));
    job.ask("damage");
    job.cycle();
    assert!(job.ask("verify").contains(r#""wrong_words":1"#));
}
