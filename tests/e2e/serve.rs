//! `gpunap serve` in front of real jobs, and jobs' names. The scheduler's choices are tested in its crate.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use gpunap_os::process::{self, ProcessId};
use serde_json::{Value, json};

use crate::support::{MIB, PATIENCE, Random, World, eventually, exit, poll, programs, signal};

cases! {
    a_name_stands_for_the_pid: sim;
    models_take_turns_and_term_ends_them: sim;
    one_command_sinks_to_disk_and_comes_back: sim;
    the_next_serve_finds_its_jobs: sim;
    a_serve_that_has_the_driver_loaded_is_no_stranger: sim;
    what_cannot_be_served_is_explained: sim;
    the_command_stands_in_for_a_store_that_fails: sim;
    many_clients_and_random_kills: sim;
    a_crash_starts_from_the_snapshot: criu;
    the_benchmark_s_cases_run: sim;
}

/// The memory of a chatter, of which the GPU holds as many as its `room` says.
const SIZE: u64 = 96;

/// A world with names of its own, and these programs in its folder.
fn prepared(world: World, room: u64) -> World {
    for (name, text) in [source!("chatter.py"), source!("openai_client.py")] {
        std::fs::write(world.path(name), text).unwrap();
    }
    let home = world.path("home");
    world.with("GPUNAP_HOME", home).with("GPUNAP_SIM_MEMORY", ((room * SIZE + 90) * MIB).to_string())
}

fn write_models(world: &World, top: &str, names: &[&str]) {
    let model = |name| format!("[models.{name}]\ncommand = 'python3 -S chatter.py {name} ${{PORT}} {SIZE}'\n");
    std::fs::write(world.path("models.toml"), format!("{top}\n{}", names.iter().map(model).collect::<String>()))
        .unwrap();
}

/// A `gpunap serve`. Dropping it ends it and its jobs.
struct Serve {
    child: Child,
    port: u16,
    world: World,
}

impl Serve {
    fn start(world: &World, words: &str) -> Self {
        let mut command = world.command(&format!("serve --sim --listen 127.0.0.1:0 --logs logs {words}"));
        let notes = std::fs::File::create(world.path("notes")).unwrap();
        let child = command.current_dir(world.path("")).stderr(notes).spawn().unwrap();
        let mut serve = Self { child, port: 0, world: world.clone() };
        let port = poll(PATIENCE, || serve.notes().split_once("http://127.0.0.1:")?.1.split_once(';')?.0.parse().ok());
        serve.port = port.expect("serve does not listen");
        serve
    }

    fn notes(&self) -> String {
        std::fs::read_to_string(self.world.path("notes")).unwrap()
    }

    /// The sum of the metrics whose lines start like this.
    fn metric(&self, start: &str) -> u64 {
        let (text, start) = (http(self.port, "GET /metrics", "").1, format!("gpunap_serve_{start}"));
        let lines = text.lines().filter(|line| line.starts_with(&start));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    fn await_state(&self, model: &str, state: &str) {
        eventually(state, || self.metric(&format!("state{{model=\"{model}\",state=\"{state}\"}}")) == 1);
    }

    fn say(&self, model: &str, prompt: &str) -> String {
        chat(self.port, model, prompt, false).unwrap()
    }

    /// The process of a model's server.
    fn process(&self, model: &str) -> Option<ProcessId> {
        let status: Value = self.world.gpunap(&format!("status --json {model}")).stdout.parse().unwrap();
        ProcessId::of(status["processes"][0]["pid"].as_u64()? as u32)
    }

    fn end(&mut self, number: i32) -> Option<i32> {
        signal(self.child.id(), number);
        poll(PATIENCE, || self.child.try_wait().unwrap())?.code()
    }
}

impl Drop for Serve {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = std::fs::read_dir(self.world.path("logs")).into_iter().flatten().flatten();
            let logs: String = logs.filter_map(|log| std::fs::read_to_string(log.path()).ok()).collect();
            println!("{}{logs:.6000}", self.notes());
        }
        if self.child.try_wait().unwrap().is_none() && self.end(libc::SIGTERM).is_none() {
            process::kill_tree(self.child.id(), |_| false);
        }
    }
}

/// The status and the body. HTTP/1.0 has no chunks.
fn http(port: u16, start: &str, body: &str) -> (u16, String) {
    let (mut stream, mut text) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    stream.set_read_timeout(Some(2 * PATIENCE)).unwrap();
    stream.write_all(format!("{start} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no answer: {text:?}"));
    (head[9..12].parse().unwrap(), body.into())
}

/// The answer's text, or the error's code.
fn chat(port: u16, model: &str, prompt: &str, stream: bool) -> Result<String, String> {
    let request = json!({ "model": model, "messages": [{ "role": "user", "content": prompt }], "stream": stream });
    let (_, body) = http(port, "POST /v1/chat/completions", &request.to_string());
    let text = |part: &str| {
        let part: Value = part.trim_start_matches("data: ").parse().unwrap_or_else(|_| panic!("{body}"));
        let content = part["choices"][0][if stream { "delta" } else { "message" }]["content"].as_str();
        content.map(String::from).ok_or_else(|| part["error"]["code"].as_str().unwrap().to_owned())
    };
    body.split_terminator("\n\n").filter(|part| *part != "data: [DONE]").map(text).collect()
}

fn a_name_stands_for_the_pid(world: World) {
    let world = prepared(world, 1);
    let named = || world.under_with("--name chat", programs::puppet());
    let job = world.start(&mut named()).ready("");
    assert_eq!(world.gpunap("suspend chat --json").json()["pid"], job.pid);
    assert_eq!(world.gpunap("status chat --json").json()["processes"][0]["job"], "chat");
    assert!(world.gpunap("status chat").ok().lines().nth(1).unwrap().ends_with("  chat"));
    for verb in ["resume", "log", "explain", "keeper release"] {
        world.gpunap(&format!("{verb} chat")).ok();
    }
    for verb in ["suspend", "doctor", "switch chat", "snapshot --to x"] {
        world.gpunap(&format!("{verb} other")).refused(exit::NO_JOB, "no job is named other");
    }
    world.run(&mut named()).refused(exit::WRONG_STATE, "named chat already");
    assert_eq!(world.gpunap("run --name 42 -- true").status.code(), Some(exit::USAGE));
    assert!(job.finish().success());
    world.gpunap("status chat").refused(exit::NO_JOB, "no job is named chat");
    world.gpunap("run --sim --name chat -- true").ok();
}

fn models_take_turns_and_term_ends_them(world: World) {
    let (world, names) = (prepared(world, 1), ["a", "b", "c"]);
    write_models(&world, "", &names);
    let mut serve = Serve::start(&world, "models.toml");
    serve.await_state("c", "awake");
    for (count, name) in (1..=3).flat_map(|count| names.map(|name| (count, name))) {
        assert_eq!(chat(serve.port, name, "hi", count == 2), Ok(format!("{name} hi {count}")));
    }
    assert_eq!((serve.metric("wakes_total"), serve.metric("starts_total")), (9, 3));
    assert_eq!(std::fs::read_to_string(world.path("logs/b.log")).unwrap(), "b is loaded\n");
    world.gpunap("suspend c").ok();
    assert_eq!(serve.say("c", "after"), "c after 4");
    let jobs = names.map(|name| serve.process(name).unwrap());
    assert_eq!(serve.end(libc::SIGTERM), Some(0));
    assert!(jobs.iter().all(|job| !job.is_alive()));
}

/// NVML loads the real one.
fn a_serve_that_has_the_driver_loaded_is_no_stranger(world: World) {
    let world = prepared(world, 1);
    write_models(&world, "", &["a"]);
    let serve = Serve::start(&world.clone().with("LD_PRELOAD", World::simulator()), "models.toml");
    assert!(process::maps(serve.child.id()).unwrap().contains("/libcuda.so.1\n"));
    assert_eq!(serve.say("a", "hi"), "a hi 1");
    let status = world.gpunap(&format!("status --json {}", serve.child.id())).json();
    assert_eq!(status["processes"][0]["job"], "a");
}

fn one_command_sinks_to_disk_and_comes_back(world: World) {
    let world = prepared(world, 1);
    let serve = Serve::start(&world, "--idle 50ms --name one -- python3 -S chatter.py own ${PORT} 8");
    assert_eq!(serve.say("whatever", "hi"), "own hi 1");
    serve.await_state("one", "context_kept");
    assert!(http(serve.port, "GET /v1/models", "").1.contains(r#""id":"own""#));
    assert_eq!((http(serve.port, "GET /health", "").0, serve.metric("wakes_total")), (200, 0));
    assert_eq!(serve.say("own", "hi"), "own hi 2");
    drop(serve);

    write_models(&world, "idle = '50ms'\noff_gpu_after = '0s'\ndisk_after = '0s'", &["a"]);
    let serve = Serve::start(&world, "models.toml");
    for count in 1..=2 {
        assert_eq!(serve.say("a", "hi"), format!("a hi {count}"));
        serve.await_state("a", "on_disk");
        assert!(!world.gpu_users().contains(&serve.process("a").unwrap().pid));
    }
    assert_eq!(serve.metric("parks_total{model=\"a\",to=\"off_gpu\"}"), 2);
}

fn the_next_serve_finds_its_jobs(world: World) {
    let world = prepared(world, 1);
    write_models(&world, "", &["a", "gone", "b"]);
    let mut first = Serve::start(&world, "models.toml");
    assert_eq!(["a", "gone", "b"].map(|name| first.say(name, "hi")), ["a hi 1", "gone hi 1", "b hi 1"]);
    let mut twin = world.command("serve --sim --listen 127.0.0.1:0");
    world.run(twin.arg(world.path("models.toml"))).refused(exit::BUSY, "another gpunap serve");
    let jobs = ["a", "gone", "b"].map(|name| first.process(name).unwrap());
    first.end(libc::SIGKILL);
    write_models(&world, "", &["a", "b"]);
    let mut second = Serve::start(&world, "models.toml");
    assert_eq!(["a", "b"].map(|name| second.say(name, "hi")), ["a hi 2", "b hi 2"]);
    assert_eq!(jobs.map(ProcessId::is_alive), [true, false, true]);
    assert_eq!((second.end(libc::SIGINT), jobs.map(ProcessId::is_alive)), (Some(0), [false; 3]));
}

fn what_cannot_be_served_is_explained(world: World) {
    let world = prepared(world, 1);
    let refused = |words: &str, cause| {
        world.run(world.command(words).current_dir(world.path(""))).refused(exit::FAILED, cause);
    };
    write_models(&world, "\nidel = '5m'", &["a"]);
    refused("serve models.toml", "models.toml: line 2: idel: no such key");
    refused("serve -- server --port", "put '${PORT}'");
    refused("serve --listen 0.0.0.0:0 -- server ${PORT}", "needs an API key");
    let file = "[models.lost]\ncommand = 'no-such-server ${PORT}'\n\
        [models.orphan]\ncommand = ['sh', '-c', 'sleep 600 & echo $! > orphan; exit 3; : ${PORT}']";
    std::fs::write(world.path("models.toml"), file).unwrap();
    let serve = Serve::start(&world, "models.toml");
    for (model, cause) in [("lost", "program was not found"), ("orphan", "exited with status 3")] {
        let (status, body) = http(serve.port, "POST /v1/completions", &json!({ "model": model }).to_string());
        assert!(status == 503 && body.contains(cause), "{body}");
    }
    let orphan = std::fs::read_to_string(world.path("orphan")).unwrap();
    assert_eq!(ProcessId::of(orphan.trim().parse().unwrap()), None);
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn the_command_stands_in_for_a_store_that_fails(world: World) {
    let (world, port) = (prepared(world, 1), free_port());
    std::fs::create_dir(world.path("empty")).unwrap();
    let file = format!("[models.a]\nsnapshot = 'empty'\nport = {port}\ncommand = 'python3 -S chatter.py a {port} 8'");
    std::fs::write(world.path("models.toml"), file).unwrap();
    let serve = Serve::start(&world, "models.toml");
    assert_eq!((serve.say("a", "hi"), serve.metric("starts_total")), ("a hi 1".into(), 2));
}

fn many_clients_and_random_kills(world: World) {
    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
    let world = prepared(world, 3);
    write_models(&world, "turn = '200ms'", &NAMES);
    let serve = Serve::start(&world, "models.toml");
    serve.await_state("e", "awake");
    let (port, pid, mut random) = (serve.port, serve.child.id(), Random(20));
    let (right, errors) = (AtomicUsize::new(0), AtomicUsize::new(0));
    // 200 clients go on until a server has been killed and each has had some answers. It returns what is left over.
    let mut round = |round: u64| {
        let is_killed = AtomicBool::new(false);
        let client = |client: u64| {
            let mut random = Random(1 + round * 200 + client);
            for turn in (0..).take_while(|turn| *turn < 3 || *turn < 6 && !is_killed.load(Relaxed)) {
                let (name, prompt) = (NAMES[random.below(5) as usize], format!("{round}/{client}/{turn}"));
                match chat(port, name, &prompt, random.below(2) == 0) {
                    Ok(text) => assert!(text.starts_with(&format!("{name} {prompt} ")), "{name} {prompt}: {text}"),
                    Err(code) => {
                        assert!(["model_crashed", "model_unavailable", "no_gpu_memory"].contains(&&*code), "{code}");
                        errors.fetch_add(1, Relaxed);
                        continue;
                    }
                }
                right.fetch_add(1, Relaxed);
            }
        };
        let victims = [(); 2].map(|()| serve.process(NAMES[random.below(5) as usize]));
        std::thread::scope(|scope| {
            (0..200).for_each(|index| _ = scope.spawn(move || client(index)));
            for victim in victims.into_iter().flatten() {
                let due = right.load(Relaxed) + random.below(100) as usize;
                poll(PATIENCE / 9, || (right.load(Relaxed) >= due).then_some(()));
                process::kill_tree(victim.pid, |_| !victim.is_alive());
            }
            is_killed.store(true, Relaxed);
        });
        NAMES.iter().for_each(|name| eventually("it answers again", || chat(port, name, "", false).is_ok()));
        eventually("no request is left", || serve.metric("in_flight") + serve.metric("waiting") == 0);
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let heap =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok());
        (process::descriptors(pid).len(), heap.unwrap_or(u64::MAX) << 10)
    };
    let (descriptors, memory) = round(0);
    let (_, later_memory) = (1..3).map(&mut round).last().unwrap();
    println!("{right:?} right, {errors:?} errors; {descriptors} descriptors; {memory} bytes, then {later_memory}");
    eventually("no descriptor is left over", || process::descriptors(pid).len() <= descriptors);
    assert!(later_memory < memory + 6 * MIB, "{memory} bytes have become {later_memory}");
    assert!(serve.metric("crashes_total") >= 3 && right.into_inner() > errors.into_inner());
}

fn a_crash_starts_from_the_snapshot(world: World) {
    serve_a_snapshot(world, "store");
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn a_snapshot_in_minio_is_served() {
    let world = World::sim();
    let server = gpunap_minio::Server::start(&world.path("")).unwrap();
    let (site, _relay) = crate::bucket::machine(&world, &server, "cache");
    serve_a_snapshot(site.world, "s3://jobs/a");
}

fn serve_a_snapshot(world: World, store: &str) {
    let world = prepared(world, 1);
    let port = free_port();
    let mut command = world.under_with("--snapshots --name warm", "python3");
    let job = world.start(command.arg("-S").arg(world.path("chatter.py")).args(["a", &port.to_string(), "8"]));
    assert_eq!(job.line(), "a is loaded");
    eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    assert_eq!(chat(port, "a", "warm", false).unwrap(), "a warm 1");
    world.run(world.command("snapshot warm --stop --to").arg(store).current_dir(world.path(""))).ok();
    drop(job);
    std::fs::write(world.path("models.toml"), format!("[models.a]\nsnapshot = '{store}'\nport = {port}")).unwrap();
    let mut serve = Serve::start(&world, "--idle 200ms models.toml");
    assert_eq!(serve.say("a", "hi"), "a hi 2");
    serve.await_state("a", "context_kept");
    assert_eq!(serve.say("a", "hi"), "a hi 3");
    assert_eq!(chat(serve.port, "a", "crash", false), Err("model_crashed".into()));
    assert_eq!(serve.say("a", "hi"), "a hi 2");
    let restored = serve.process("a").unwrap();
    assert_eq!((serve.end(libc::SIGTERM), restored.is_alive()), (Some(0), false));
}

fn the_benchmark_s_cases_run(world: World) {
    let mut command = world.command("bench --sim --only serve-vllm,serve-latency --cycles 1 --peer-cycles 1 --json");
    world.run(command.arg(world.path("results"))).ok();
    let results: Value = std::fs::read_to_string(world.path("results")).unwrap().parse().unwrap();
    let rows = results["rows"].as_array().unwrap();
    assert!(rows.len() == 6 && rows.iter().all(|row| row["status"] == "ok"), "{results}");
}

/// A program that a variable names.
fn tool(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; .ci/run shows how to get its program"))
}

fn openai_client(world: &World, part: &str) -> Command {
    let mut command = world.bare(tool("GPUNAP_TEST_OPENAI_PYTHON"));
    command.arg(world.path("openai_client.py")).arg(part);
    command
}

#[test]
#[ignore = "needs a Python with the packages openai and gguf in GPUNAP_TEST_OPENAI_PYTHON"]
fn openai_s_client_is_served() {
    let world = prepared(World::sim(), 1).with("GPUNAP_API_KEY", "secret");
    write_models(&world, "max_body = '1M'", &["a", "b"]);
    let serve = Serve::start(&world, "models.toml");
    world.run(openai_client(&world, "chatters").arg(format!("http://127.0.0.1:{}/v1", serve.port))).ok();
    assert_eq!(process::variable(serve.process("b").unwrap().pid, "GPUNAP_API_KEY"), None);
}

#[test]
#[ignore = "needs that Python, and llama-server in GPUNAP_TEST_LLAMA_SERVER"]
fn llama_server_is_served() {
    let (world, program) = (prepared(World::sim(), 1), tool("GPUNAP_TEST_LLAMA_SERVER"));
    world.run(openai_client(&world, "model").arg(world.path("tiny.gguf"))).ok();
    let command = format!("\"{program}\" -m tiny.gguf --host 127.0.0.1 --port ${{PORT}} -t 1 -np 1 -c 512");
    let file = format!(
        "[models.chat]\ncommand = '{command} --chat-template chatml --context-shift'\n\
         [models.embed]\ncommand = '{command} --embeddings --pooling mean'"
    );
    std::fs::write(world.path("models.toml"), file).unwrap();
    let serve = Serve::start(&world, "models.toml");
    world.run(openai_client(&world, "llama").arg(format!("http://127.0.0.1:{}/v1", serve.port))).ok();
    assert_eq!((serve.metric("in_flight"), serve.metric("crashes_total")), (0, 0));
}
