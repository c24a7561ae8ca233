//! The demo, the benchmark and their workload.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{MIB, World, eventually, exit, number, signal};

cases! {
    the_demo_verifies_and_quotes_no_simulated_speed: sim;
    the_demo_times_the_driver_alone: gpu;
    the_benchmark_runs_on_the_simulated_driver: sim;
    the_benchmark_gives_the_ratio_of_weights: sim, gpu;
    the_stencil_survives_cycles_and_its_launches_are_proved: sim;
    jobs_are_switched_whether_or_not_they_fit_together: sim;
    first_suspends_and_shared_weights_are_measured: sim;
    the_cost_is_measured_on_processes_of_every_kind: sim;
    a_hang_names_its_step_and_leaves_the_results_so_far: sim;
    an_interrupted_benchmark_leaves_only_its_results: criu;
    the_async_checkpoint_is_timed_on_a_later_call_too: criu;
    another_binary_is_measured_beside_this_one: sim;
    ranks_are_left_alone_unless_doctor_rules_a_driver_restore_out: sim;
    growth_is_given_as_ratios: sim;
    coordination_is_given_as_ratios: sim;
    the_workload_notices_damage: sim;
}

fn bench_words(world: &World, options: &str) -> String {
    format!("bench --sim --json {} {options}", world.path("results.json").display())
}

fn results(world: &World) -> Value {
    std::fs::read_to_string(world.path("results.json")).map_or(Value::Null, |text| text.parse().unwrap())
}

/// The rows of a benchmark in which all pass.
fn passed_rows(world: &World, options: &str) -> Vec<Value> {
    world.gpunap(&bench_words(world, options)).ok();
    let results = results(world);
    let rows = results["rows"].as_array().unwrap();
    assert!(rows.iter().all(|row| row["status"] == "ok") && results["unfinished"].is_null(), "{results}");
    rows.clone()
}

/// The option for an interpreter whose every script only answers, and runs `before_answer` on `$name`.
fn fake_python(world: &World, before_answer: &str) -> String {
    let script = format!(
        r#"#!/bin/sh
echo '{{"answer":"ready"}}'
while read -r name rest; do
    {before_answer}
    printf '{{"answer":"%s","result":[1],"seconds":1}}\n' "$name"
done
"#
    );
    let path = world.path("python");
    write_program(&path, &script);
    format!("--python {}", path.display())
}

fn write_program(path: &Path, script: &str) {
    std::fs::write(path, script).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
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

fn the_benchmark_gives_the_ratio_of_weights(world: World) {
    let words = bench_words(&world, "--only bf16 --size 16M --cycles 2");
    world.gpunap(&if world.is_gpu { words.replace(" --sim", "") } else { words }).ok();
    let results = results(&world);
    let shares = results["rows"].as_array().unwrap().iter().map(|row| row["facts"]["link_share_of_non_zero"].as_f64());
    assert!(shares.map(|share| (0.69..0.71).contains(&share.unwrap())).eq([true; 2]), "{results}");
}

fn the_stencil_survives_cycles_and_its_launches_are_proved(world: World) {
    let rows = passed_rows(&world, "--only stencil --peers gpunap --cycles 2");
    let [row] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!(row["cycles"].as_array().unwrap().len(), 2);
    let explained = &row["facts"]["explain"]["processes"][0];
    let (kernels, last) = (&explained["kernels"], &explained["last_checkpoint"]);
    assert!(number(kernels, "launches") > 2 && kernels["proved"] == kernels["launches"], "{explained}");
    assert!(number(last, "changed_bytes") > MIB && last["missed_bytes"] == 0, "{last}");
}

fn jobs_are_switched_whether_or_not_they_fit_together(world: World) {
    let rows = passed_rows(&world, "--only switch,switch-tight --size 32M");
    assert_eq!(rows.iter().map(|row| &row["variant"]).collect::<Vec<_>>(), ["suspend, resume", "at once"].repeat(2));
    for turn in rows.iter().flat_map(|row| [&row["cycles"][0], &row["cycles"][1]]) {
        assert!(["out", "back"].iter().all(|way| number(&turn[way], "moved_bytes") >= 32 * MIB), "{turn}");
        assert_ne!(turn["out"]["pid"], turn["back"]["pid"]);
    }
    assert_eq!(rows[1]["cycles"][0]["out"]["overlapped"], true);
    assert!(number(&rows[3]["facts"], "free_beside_one_job_bytes") < 32 * MIB);
}

fn first_suspends_and_shared_weights_are_measured(world: World) {
    let rows = passed_rows(&world, "--only first,shared --size 16M");
    assert_eq!([0, 1].map(|row| rows[row]["cycles"][0]["out"]["keeper"] == true), [false, true]);
    assert!(rows[2]["facts"]["second_share_of_first"].as_f64().is_some_and(|share| share < 0.5), "{}", rows[2]);
}

fn the_cost_is_measured_on_processes_of_every_kind(world: World) {
    let rows = passed_rows(&world, "--only launch --copies 2 --rounds 2 --pairs 8");
    let processes = rows[0]["facts"]["processes"].as_array().unwrap();
    for (kind, mode) in [("plain", None), ("control", None), ("verified", Some("verified")), ("scan", Some("scan"))] {
        let own = processes.iter().filter(|process| process["kind"] == kind);
        assert_eq!(own.map(|process| process["dirty"]["mode"].as_str()).collect::<Vec<_>>(), [mode; 2], "{kind}");
    }
    let muted = processes.iter().filter(|process| process["dirty"]["tier"] == "unknown");
    assert_eq!(muted.map(|process| &process["kind"]).collect::<Vec<_>>(), ["verified"]);
    let text = rows[0].to_string();
    assert!(!text.contains("seconds") && !text.contains("ratio"), "a simulated speed: {text}");
}

fn a_hang_names_its_step_and_leaves_the_results_so_far(world: World) {
    let python = fake_python(&world, "read -r never");
    let options = format!("--only random,trainer --peers cuda-checkpoint --size 8M --timeout 10 {python}");
    let running = world.begin(&mut world.command(&bench_words(&world, &options)));
    let mut so_far = Value::Null;
    eventually("the run says where it is", || {
        so_far = results(&world);
        so_far["unfinished"]["step"] == "the undisturbed run"
    });
    assert!(so_far["unfinished"]["case"] == "trainer" && so_far["rows"][0]["status"] == "ok", "{so_far}");
    let outcome = running.finish();
    let steps = ["random, cuda-checkpoint: cycle 2\n", "trainer: the undisturbed run\n"];
    assert!(steps.iter().all(|step| outcome.stderr.contains(step)), "{outcome}");
    assert_eq!(outcome.status.code(), Some(exit::FAILED));
    let failure = results(&world)["rows"][1]["failure"].to_string();
    assert!(failure.contains("the undisturbed run: the workload did not answer 'work' in time"), "{failure}");
}

fn an_interrupted_benchmark_leaves_only_its_results(world: World) {
    let (folder, named) = (world.path("folder"), world.path("pid"));
    std::fs::create_dir(&folder).unwrap();
    let python = fake_python(&world, &format!("[ $name = save ] && echo $$ >{} && exec sleep 100", named.display()));
    let options = format!("--only snapshot,random --peers framework --stores {} {python}", folder.display());
    for number in [libc::SIGINT, libc::SIGTERM] {
        let running = world.begin(world.command(&bench_words(&world, &options)).env("TMPDIR", &folder));
        let pid = || std::fs::read_to_string(&named).ok()?.trim().parse().ok();
        eventually("the workload hangs", || pid().is_some());
        let workload = gpunap_os::process::ProcessId::of(pid().unwrap()).unwrap();
        assert_eq!(folder.read_dir().unwrap().count(), 2, "the scratch folder and a store");
        signal(running.pid(), number);
        assert_eq!(running.finish().status.signal(), Some(number));
        assert!(!workload.is_alive() && folder.read_dir().unwrap().count() == 0);
        let results = results(&world);
        assert!(results["unfinished"]["step"] == "call 1 of 2" && results["rows"] == json!([]), "{results}");
        std::fs::remove_file(&named).unwrap();
    }
}

fn the_async_checkpoint_is_timed_on_a_later_call_too(world: World) {
    let (python, store) = (fake_python(&world, ""), world.path(""));
    let options = format!("--peers framework,tuned --cycles 1 --peer-cycles 1 --stores {} {python}", store.display());
    let rows = passed_rows(&world, &format!("--only snapshot {options}"));
    let calls = rows.iter().map(|row| (row["peer"].as_str().unwrap(), row["cycles"].as_array().unwrap().len()));
    assert_eq!(calls.collect::<Vec<_>>(), [("torch.save", 1), ("PyTorch async", 2), ("PyTorch async tuned", 2)]);
}

fn another_binary_is_measured_beside_this_one(world: World) {
    let (other, calls) = (world.path("other"), world.path("calls"));
    let script = format!("#!/bin/sh\necho $1 >>{}\nexec {} \"$@\"\n", calls.display(), World::binary().display());
    write_program(&other, &script);
    let rows = passed_rows(
        &world,
        &format!("--only random --size 8M --peers gpunap --cycles 2 --baseline {}", other.display()),
    );
    assert_eq!(rows.iter().map(|row| &row["peer"]).collect::<Vec<_>>(), ["gpunap", "baseline"]);
    let calls = std::fs::read_to_string(calls).unwrap();
    assert_eq!(["run", "suspend", "resume"].map(|verb| calls.lines().filter(|&it| it == verb).count()), [1, 2, 2]);
    world.gpunap("bench --sim --only random --baseline absent").refused(exit::FAILED, "--baseline absent");
}

fn ranks_are_left_alone_unless_doctor_rules_a_driver_restore_out(world: World) {
    // A real job, but of one process and without NCCL, whose plain suspend would take the driver's checkpoint.
    let python = world.path("python");
    let answers = r#"while read -r line; do echo '{"answer":"busy"}' >&3; [ "$line" = stop ] && break; done"#;
    let workload = format!("{} workload --size 2M", World::binary().display());
    write_program(&python, &format!("#!/bin/sh\nexec 3>&1\n{answers} | {workload}\n"));
    let outcome =
        world.gpunap(&bench_words(&world, &format!("--only ranks --timeout 20 --python {}", python.display())));
    assert_eq!(outcome.status.code(), Some(exit::FAILED));
    for row in &results(&world)["rows"].as_array().unwrap()[..3] {
        let failure = row["failure"].as_str().unwrap();
        assert!(failure.contains("does not rule out") && failure.contains(r#""keeps_context":false"#), "{row}");
        assert_eq!(row["cycles"], json!([]));
    }
}

fn growth_is_given_as_ratios(world: World) {
    let rows = passed_rows(&world, "--only scale --size 2M --peers in-process --cycles 2");
    let counts: Vec<_> = rows.iter().map(|row| &row["facts"]["counts"]).collect();
    assert_eq!(counts, [&json!([125, 1250]), &json!([1, 4])]);
    assert!(rows.iter().all(|row| row["facts"]["growth"]["host_memory"].as_f64() > Some(1.0)), "{rows:?}");
}

fn coordination_is_given_as_ratios(world: World) {
    let rows = passed_rows(&world, "--only nodes --size 5M --cycles 1");
    let growth = rows[0]["facts"]["growth"].as_array().unwrap();
    assert_eq!(growth.iter().map(|it| &it["nodes"]).collect::<Vec<_>>(), [5]);
    assert!(growth.iter().all(|it| it["suspend"].as_f64() > Some(0.0)), "{growth:?}");
}

fn the_workload_notices_damage(world: World) {
    for (options, wrong) in [("--buffers=2", 1), ("--mapped", 1), ("--processes=2", 2)] {
        let job = world.start(world.under(World::binary()).args(["workload", "--size", "8M", options]));
        assert!(job.line().contains("ready"));
        job.cycle();
        assert!(job.ask("verify").contains(r#""wrong_words":0"#));
        job.ask("damage");
        job.cycle();
        assert!(job.ask("verify").contains(&format!(r#""wrong_words":{wrong}"#)), "{options}");
    }
}
