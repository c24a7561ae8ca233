//! The same program must get the same answers with and without the preload.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::support::{Outcome, World, programs};

cases! {
    addresses_frees_pitches_and_mappings: sim, gpu;
    graph_captures: sim, gpu;
    contexts_and_peer_access: sim, gpu;
    peer_access_between_devices: sim;
    running_out_of_memory: sim, alone;
    a_faulted_context: sim;
    fork_exec_and_exit: sim, gpu;
    another_preload_before_ours: sim;
    another_preload_after_ours: sim;
    a_cycle_beside_another_preload: sim, gpu;
}

fn addresses_frees_pitches_and_mappings(world: World) {
    compare(world, "memory");
}

fn graph_captures(world: World) {
    compare(world, "captures");
}

fn contexts_and_peer_access(world: World) {
    compare(world, "contexts");
}

fn peer_access_between_devices(world: World) {
    compare(world.with("GPUNAP_SIM_DEVICES", "2"), "contexts");
}

fn running_out_of_memory(world: World) {
    compare(world.with("GPUNAP_SIM_MEMORY", "100000000"), "exhaustion");
}

fn a_faulted_context(world: World) {
    compare(world, "fault");
}

fn fork_exec_and_exit(world: World) {
    compare(world, "processes");
}

fn compare(world: World, topics: &str) {
    compare_answers(world, source!("answers.c"), topics);
}

/// Runs a program with and without the preload, and returns the answers, on which the two runs must agree.
pub fn compare_answers(world: World, program: programs::Source, topics: &str) -> String {
    let (program, world) = (programs::linked(program, &[]), world.without_keeper());
    let plain = world.run(world.plain(&program).arg(topics));
    let under = world.run(world.under(&program).arg(topics));
    println!("The driver's own answers:\n{}", plain.stdout);
    expect_same(&plain, &under);
    assert_eq!(under.stderr, plain.stderr);
    plain.stdout
}

/// Lists every answer that differs.
fn expect_same(plain: &Outcome, under: &Outcome) {
    let mut answers: BTreeMap<&str, [Vec<&str>; 2]> = BTreeMap::new();
    for (side, outcome) in [plain, under].into_iter().enumerate() {
        for (question, answer) in outcome.stdout.lines().filter_map(|line| line.rsplit_once(": ")) {
            answers.entry(question).or_default()[side].push(answer);
        }
    }
    let differences = answers.iter().filter(|(_, [plain, under])| plain != under);
    let list: String = differences
        .map(|(question, [plain, under])| format!("differs: {question}: driver {plain:?}, gpunap {under:?}\n"))
        .collect();
    let ends = [plain, under].map(|outcome| format!("{} {}", outcome.status, outcome.stderr));
    assert!(list.is_empty() && plain.status.success() && under.status.success(), "they ended with {ends:?}\n{list}");
    assert!(answers.len() > 5, "{plain}");
}

/// The outcomes with the other preload alone, and with ours at `place` in the list.
fn beside_neighbour(world: &World, neighbour: &Path, place: usize) -> [Outcome; 2] {
    let program = programs::linked(source!("answers.c"), &[]);
    let mut both = vec![neighbour];
    both.insert(place, World::preload());
    let outcomes = [vec![neighbour], both].map(|preloads| {
        world.run(world.plain(&program).arg("processes").env("LD_PRELOAD", std::env::join_paths(preloads).unwrap()))
    });
    expect_same(&outcomes[0], &outcomes[1]);
    outcomes
}

fn neighbour() -> PathBuf {
    programs::c(source!("neighbour.c"), &["-shared"])
}

/// That one, and `sim/neighbour`, which is made with redhook and which Cargo has put beside this binary.
fn neighbours() -> [PathBuf; 2] {
    [neighbour(), std::env::current_exe().unwrap().with_file_name("libgpunap_neighbour.so")]
}

fn another_preload_before_ours(world: World) {
    for neighbour in neighbours() {
        let [alone, both] = beside_neighbour(&world, &neighbour, 1);
        assert!(alone.stderr.contains("neighbour: cuMemAlloc"), "{alone}");
        assert_eq!(both.stderr, alone.stderr);
    }
}

/// It sees every call but the allocations that gpunap makes itself.
fn another_preload_after_ours(world: World) {
    for neighbour in neighbours() {
        let [_, both] = beside_neighbour(&world, &neighbour, 0);
        assert_eq!(both.stderr.matches("neighbour: cuMemcpyHtoD 4\n").count(), 1, "{both}");
    }
}

fn a_cycle_beside_another_preload(world: World) {
    let job = world.start(world.under(programs::puppet()).env("LD_PRELOAD", neighbour())).ready("alloc 0 4M");
    assert_eq!(job.cycle()["tracked_bytes"], 4 << 20);
    job.verify();
}
