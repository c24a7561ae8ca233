//! Three replicas of a warmed-up vLLM from one store, each to its first token, beside the original's cold start.

use std::path::Path;
use std::time::Instant;

use gpunap_os::process;
use serde_json::Value;

use super::script::SMALL_VLLM;
use super::serve::{FRONT, Fronts, complete, entry, fronts, report};
use super::{Kind, check_criu};
use crate::endpoint::{Client, Endpoint};
use crate::harness::Bench;
use crate::job::number;
use crate::launcher::{Role, Spec};
use crate::options::Peer::Gpunap;
use crate::report::Row;
use crate::rig::Rig;
use crate::storage::folder_in;
use crate::{Doing, MIB, Result};

const NAME: &str = "warm";
const COPIES: u64 = 3;
/// How many times sooner than from a cold start a replica is to give its first token.
const TARGET: f64 = 20.0;

/// A replica, by what `restore` has printed. Dropping this ends it and removes its files.
struct Replica<'a>(&'a Rig, Value);

impl Replica<'_> {
    fn client(&self) -> Result<Client> {
        Client::connect(number(&self.1["ports"][0], "outer")? as u16, self.0.limit)
    }
}

impl Drop for Replica<'_> {
    fn drop(&mut self) {
        // Killing a restored process that is on the GPU can hang the host.
        let pid = number(&self.1, "pid").map(|pid| pid as u32);
        if let Ok(pid) = pid.and_then(|pid| self.0.control("suspend", pid, &[]).map(|_| pid)) {
            process::kill_tree(pid, |_| false);
            let _ = self.1["files"].as_str().map(std::fs::remove_dir_all);
        }
    }
}

pub struct Replicas;

impl Replicas {
    fn bytes(bench: &Bench) -> u64 {
        if bench.rig.gpu.simulated { 16 * MIB } else { 16 << 30 }
    }

    /// Starts the original, saves it and ends it. Returns its port, its entry and the seconds to its first token.
    fn warm_up(bench: &Bench, fronts: &Fronts, store: &Path, row: &Row) -> Result<(u16, Value, f64)> {
        bench.start_step(row, "the cold start");
        let mut original = Endpoint::start(bench.rig, |port| {
            let mut command = fronts.prepared(bench.rig.preloaded(&["--snapshots".into()], &bench.args.python));
            command.args(fronts.words(NAME, &port.to_string()));
            command
        })?;
        // Without root, the port is open a moment before it leads to the server.
        original.wait("it answers", |it| Ok(it.client().and_then(|mut client| entry(&mut client, NAME)).is_ok()))?;
        let mut client = original.client()?;
        let model = entry(&mut client, NAME)?;
        complete(&mut client, &model, "short")?;
        let cold = original.job.started.elapsed().as_secs_f64();
        drop(client);
        bench.step(row, "the snapshot");
        bench.rig.control("snapshot", original.job.pid(), &["--stop".as_ref(), "--to".as_ref(), store.as_ref()])?;
        Ok((original.port, model, cold))
    }

    fn measure(bench: &Bench, row: &mut Row) -> Result<Vec<f64>> {
        let (rig, folder) = (bench.rig, folder_in(&bench.args.stores[0])?);
        let (fronts, store) = (fronts(bench, rig.clone(), row.bytes, !rig.gpu.simulated), folder.path().join("store"));
        let (port, model, cold) = Self::warm_up(bench, &fronts, &store, row)?;
        let (mut replicas, mut times) = (Vec::new(), Vec::new());
        for copy in 1..=COPIES {
            bench.step(row, format_args!("replica {copy}"));
            let (mut command, start) = (fronts.prepared(rig.gpunap()), Instant::now());
            command.arg("restore").arg(&store).args(["--replica", "--detach", "--json", &format!("--port=0:{port}")]);
            let restored = rig.run(&mut command)?;
            let replica = Replica(rig, restored.json()?);
            complete(&mut replica.client()?, &model, "short")?;
            times.push(start.elapsed().as_secs_f64());
            row.speed_notes
                .extend(restored.stderr.lines().filter(|it| it.contains("restored snapshot")).map(Into::into));
            replicas.push(replica);
        }
        replicas.iter().try_for_each(|replica| complete(&mut replica.client()?, &model, "long").map(drop))?;
        row.notes.push(format!("{COPIES} replicas have answered on their own ports with the original's tokens"));
        let sooner = cold / times.iter().copied().fold(0.0, f64::max);
        row.speed_notes.push(format!(
            "the cold start took {cold:.1} s, with no weights to read; the slowest replica was {sooner:.1} times as \
             soon, for a target of {TARGET}"
        ));
        if !rig.gpu.simulated {
            row.fact("cold_start_seconds", cold);
        }
        Ok(times)
    }
}

impl Kind for Replicas {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        check_criu()?;
        std::fs::File::options().write(true).open("/dev/net/tun").doing("needs /dev/net/tun")?;
        let each = if bench.rig.gpu.simulated { Self::bytes(bench) } else { SMALL_VLLM.bytes };
        Ok(vec![Spec::script(Role::Keeper, FRONT, Vec::new(), COPIES * each)])
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut row = Row { bytes: Self::bytes(bench), ..Row::new(Gpunap.label(), "") };
        let times = Self::measure(bench, &mut row);
        report(bench, row, None, times);
    }
}
