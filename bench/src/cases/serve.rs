//! Requests through `gpunap serve`: what it adds for a model that is awake, and how soon a parked one answers.

use std::fs;

use serde_json::{Value, json};

use super::{Kind, spread};
use crate::endpoint::{Client, Endpoint};
use crate::harness::Bench;
use crate::launcher::{Role, Spec};
use crate::options::Peer::{Framework, Gpunap, KeepContext};
use crate::report::Row;
use crate::rig::Rig;
use crate::{Doing, MIB, Result};

pub const FRONT: &str = "front.py";
const MODELS: [&str; 3] = ["a", "b", "c"];
const COMPLETIONS: &str = "/v1/completions";

/// Servers of one size.
pub struct Fronts {
    rig: Rig,
    python: String,
    bytes: u64,
    has_vllm: bool,
}

impl Fronts {
    pub fn words(&self, name: &str, port: &str) -> Vec<String> {
        let script = self.rig.path(FRONT).display().to_string();
        let words = [script, format!("--name={name}"), format!("--port={port}"), format!("--bytes={}", self.bytes)];
        words.into_iter().chain((!self.has_vllm).then(|| "--rehearse".into())).collect()
    }

    /// They share a compile cache, which the first fills.
    pub fn prepared(&self, mut command: std::process::Command) -> std::process::Command {
        for variable in ["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"] {
            command.env(
                variable,
                std::env::var_os(variable).unwrap_or_else(|| self.rig.path("cache-0").join(variable).into()),
            );
        }
        command.env("GPUNAP_HOME", self.rig.path("home")).env_remove("GPUNAP_API_KEY");
        command
    }

    /// Starts `gpunap serve`, and returns once the last model is awake.
    fn serve(&self, names: &[&str]) -> Result<Endpoint> {
        let model = |name: &&str| {
            let command = [vec![self.python.clone()], self.words(name, "${PORT}")].concat();
            format!("[models.{name}]\ncommand = {}\n", json!(command))
        };
        let (file, text) = (self.rig.path("models.toml"), names.iter().map(model).collect::<String>());
        fs::write(&file, format!("idle = 'never'\nmax_wait = 'never'\nlogs = '.'\n{text}")).doing(file.display())?;
        let mut serve = Endpoint::start(&self.rig, |port| {
            let mut command = self.prepared(self.rig.gpunap());
            command
                .arg("serve")
                .arg(&file)
                .arg(format!("--listen={port}"))
                .args(self.rig.gpu.simulated.then_some("--sim"));
            command
        })?;
        for name in names {
            let answered = serve.client()?.ask(COMPLETIONS, &json!({"model": name, "prompt": "short"}));
            answered.map_err(|cause| self.with_logs(&cause, &serve, &[name]))?;
        }
        self.await_keeper(&mut serve, names[0]).map(|()| serve)
    }

    /// A failure, and the last that `serve` and these models have printed.
    fn with_logs(&self, cause: &str, serve: &Endpoint, names: &[&str]) -> String {
        let logs = names.iter().filter_map(|name| fs::File::open(self.rig.path(&format!("{name}.log"))).ok());
        let ends = logs.map(|log| crate::command::end_of(&log, 8000 / names.len() as u64));
        [cause.into(), serve.job.stderr()].into_iter().chain(ends).collect::<Vec<_>>().join("\n")
    }

    fn await_keeper(&self, serve: &mut Endpoint, model: &str) -> Result<()> {
        serve.wait("the keeper is idle", |_| {
            let status = self.rig.run(self.prepared(self.rig.gpunap()).args(["status", model, "--json"]))?.json()?;
            Ok(status["keeper"]["preparing"] != true)
        })
    }
}

/// A model's entry under `/v1/models`.
pub fn entry(client: &mut Client, name: &str) -> Result<Value> {
    let mut all = client.ask("/v1/models", &Value::Null)?.1;
    let found = all["data"].as_array_mut().into_iter().flatten().find(|entry| entry["id"] == name);
    found.map(Value::take).ok_or_else(|| format!("{name} is not listed"))
}

/// The seconds for a prompt, whose tokens and cached prefix must be those from before any nap.
pub fn complete(client: &mut Client, model: &Value, prompt: &str) -> Result<f64> {
    let (seconds, answer) = client.ask(COMPLETIONS, &json!({"model": model["id"], "prompt": prompt}))?;
    match &model["expected"][prompt] {
        expected if *expected == answer => Ok(seconds),
        expected => Err(format!("{} answered the {prompt} prompt with {answer}, and not {expected}", model["id"])),
    }
}

/// Reports a row of times to the first token.
pub fn report(bench: &mut Bench, mut row: Row, target: Option<f64>, times: Result<Vec<f64>>) {
    match times.and_then(|times| Ok((spread(times.iter().copied())?, times))) {
        Ok((all, times)) => {
            let within = |target| times.iter().filter(|&&time| time <= target).count();
            let verdict = |target| format!("; {} of {} are within the target of {target} s", within(target), all.count);
            let (median, most, verdict) = (all.median, all.max, target.map(verdict).unwrap_or_default());
            row.speed_notes
                .push(format!("to the first token: a median of {median:.3} s, and at most {most:.3}{verdict}"));
            if !bench.rig.gpu.simulated {
                row.fact("first_token_seconds", times);
            }
        }
        Err(cause) => row.failure = Some(bench.blame(&cause)),
    }
    bench.add(row);
}

pub fn fronts(bench: &Bench, rig: Rig, bytes: u64, has_vllm: bool) -> Fronts {
    // The commands run in another folder.
    let python = &bench.args.python;
    let python =
        if python.components().count() > 1 { std::path::absolute(python).ok() } else { None }.unwrap_or(python.clone());
    Fronts { rig, python: python.display().to_string(), bytes, has_vllm }
}

/// Three vLLMs that each take most of the GPU.
pub struct Wakes;

impl Wakes {
    fn bytes(bench: &Bench) -> u64 {
        let share = bench.args.vllm_share.unwrap_or(0.9);
        if bench.rig.gpu.simulated { 96 * MIB } else { (bench.rig.gpu.total_bytes as f64 * share) as u64 }
    }

    /// The first round is reported apart: a start has had the others leave altogether, and the last was never saved.
    fn turns(bench: &Bench, fronts: &Fronts, serve: &mut Endpoint, row: &mut Row) -> Result<Vec<f64>> {
        let (mut client, mut times) = (serve.client()?, Vec::new());
        for (turn, name) in MODELS.iter().cycle().take(MODELS.len() + 30).enumerate() {
            bench.step(row, format_args!("request {}", turn + 1));
            if turn == MODELS.len() {
                let first = std::mem::take(&mut times).into_iter().map(|time| format!("{time:.3}"));
                row.speed_notes
                    .push(format!("the first round, not counted: {} s", first.collect::<Vec<_>>().join(", ")));
                fronts.await_keeper(serve, name)?;
                client = serve.client()?;
            }
            let model = entry(&mut client, name)?;
            let is_cached = model["expected"]["long"]["cached_tokens"].as_u64() > Some(0);
            if model["state"] == "awake" || fronts.has_vllm && !is_cached {
                return Err(format!("{name} should be parked, with its long prompt cached: {model}"));
            }
            times.push(complete(&mut client, &model, "short")?);
            if !bench.rig.gpu.simulated {
                row.fact("first_token_seconds", &times);
            }
            complete(&mut client, &model, "long")?;
            row.fact("cached_tokens", &model["expected"]["long"]["cached_tokens"]);
        }
        row.notes.push("30 requests had the tokens and the cached prefix from before the first nap".into());
        Ok(times)
    }

    /// The last of the models is parked by hand, with room on the GPU for its wake.
    fn naps(bench: &Bench, fronts: &Fronts, serve: &mut Endpoint, row: &Row, state: &str) -> Result<Vec<f64>> {
        let (name, option) = (MODELS[2], if state == "off_gpu" { "--free-context" } else { "--keep-context" });
        // Turns that have failed may have left it parked.
        serve.client()?.ask(COMPLETIONS, &json!({"model": name, "prompt": "short"}))?;
        let nap = |cycle| {
            bench.step(row, format_args!("cycle {cycle}"));
            fronts.rig.run(fronts.prepared(fronts.rig.gpunap()).args(["suspend", name, option]))?;
            serve.wait("serve has seen the suspend", |it| Ok(entry(&mut it.client()?, name)?["state"] == state))?;
            let mut client = serve.client()?;
            let model = entry(&mut client, name)?;
            complete(&mut client, &model, "short")
                .and_then(|seconds| complete(&mut client, &model, "long").and(Ok(seconds)))
        };
        (1..=bench.args.cycles).map(nap).collect()
    }

    /// A server without gpunap, and the time from its start to its first token.
    fn restart(bench: &Bench, fronts: &Fronts, row: &Row) -> Result<(Endpoint, f64)> {
        bench.start_step(row, "starting a server");
        let server = Endpoint::start(&fronts.rig, |port| {
            let mut command = fronts.prepared(fronts.rig.bare(&fronts.python));
            command.args(fronts.words("alone", &port.to_string())).arg("--sleep-mode");
            command
        })?;
        let mut client = server.client()?;
        entry(&mut client, "alone").and_then(|model| complete(&mut client, &model, "short"))?;
        let seconds = server.job.started.elapsed().as_secs_f64();
        Ok((server, seconds))
    }

    /// Its wakes from vLLM's sleep mode.
    fn sleeps(bench: &Bench, server: &Endpoint, row: &Row) -> Result<Vec<f64>> {
        let mut client = server.client()?;
        let model = entry(&mut client, "alone")?;
        let nap = |cycle| {
            bench.step(row, format_args!("cycle {cycle}"));
            client.ask("/sleep", &json!({}))?;
            Ok(client.ask("/wake_up", &json!({}))?.0 + complete(&mut client, &model, "short")?)
        };
        (1..=bench.args.peer_cycles).map(nap).collect()
    }
}

impl Kind for Wakes {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        Ok(vec![Spec::script(Role::Keeper, FRONT, Vec::new(), Self::bytes(bench))])
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let (bytes, simulated) = (Self::bytes(bench), bench.rig.gpu.simulated);
        let room = (2 * bytes).to_string();
        let rig = if simulated {
            bench.rig.with_own_simulator("tight", &[("GPUNAP_SIM_MEMORY", &room)])
        } else {
            bench.rig.clone()
        };
        let (fronts, new) =
            (fronts(bench, rig, bytes, !simulated), |peer, variant| Row { bytes, ..Row::new(peer, variant) });
        let mut row = new(KeepContext.label(), "three take turns");
        bench.start_step(&row, "starting three servers");
        match fronts.serve(&MODELS) {
            Err(cause) => report(bench, row, None, Err(cause)),
            Ok(mut serve) => {
                let times = Self::turns(bench, &fronts, &mut serve, &mut row);
                report(bench, row, Some(0.6), times.map_err(|cause| fronts.with_logs(&cause, &serve, &MODELS)));
                for (peer, state, target) in [(KeepContext, "context_kept", 0.4), (Gpunap, "off_gpu", 0.5)] {
                    let row = new(peer.label(), "one is parked");
                    let times = Self::naps(bench, &fronts, &mut serve, &row, state);
                    report(bench, row, Some(target), times.map_err(|it| fronts.with_logs(&it, &serve, &MODELS[2..])));
                }
            }
        }
        if !bench.peers(&[Framework], &[]).is_empty() {
            let row = new("restart", "");
            let started = Self::restart(bench, &fronts, &row);
            report(bench, row, None, started.as_ref().map(|(_, seconds)| vec![*seconds]).map_err(String::clone));
            let row = new(Framework.label(), "");
            let times = started.and_then(|(server, _)| Self::sleeps(bench, &server, &row));
            report(bench, row, None, times);
        }
    }
}

/// A small server that is awake. The time is the CPU's, so it counts on the simulated driver too.
pub struct Latency;

impl Latency {
    fn measure(bench: &Bench, row: &mut Row) -> Result<()> {
        bench.start_step(row, "starting a server");
        let serve = fronts(bench, bench.rig.clone(), 8 * MIB, false).serve(&["a"])?;
        let model = entry(&mut serve.client()?, "a")?;
        let (ports, mut times) = ([crate::job::number(&model, "port")? as u16, serve.port], [Vec::new(), Vec::new()]);
        bench.step(row, "requests, directly and through serve in turns");
        for way in [0, 1].repeat(20) {
            let mut client = Client::connect(ports[way], bench.rig.limit)?;
            (0..100).try_for_each(|_| complete(&mut client, &model, "short").map(|it| times[way].push(1e3 * it)))?;
        }
        let [direct, through] = times.map(spread);
        let (direct, through) = (direct?, through?);
        let added = through.median - direct.median;
        row.fact("milliseconds", json!({"direct": direct, "through_serve": through, "added": added}));
        row.notes.push(format!(
            "the median request takes {added:.3} ms longer, {:.3} against {:.3}; the target of 1 ms is {}",
            through.median,
            direct.median,
            if added <= 1.0 { "met" } else { "MISSED" }
        ));
        Ok(())
    }
}

impl Kind for Latency {
    fn specs(&self, _: &Bench) -> Result<Vec<Spec>> {
        Ok(vec![Spec::script(Role::Keeper, FRONT, Vec::new(), 8 * MIB)])
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut row = Row::new(Gpunap.label(), "awake");
        row.failure = Self::measure(bench, &mut row).err().map(|cause| bench.blame(&cause));
        bench.add(row);
    }
}
