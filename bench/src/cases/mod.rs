//! The cases.

mod bucket;
mod cost;
mod framework;
mod idle;
mod nodes;
mod random;
mod ranks;
mod reference;
mod replicas;
mod scale;
mod script;
mod serve;
mod server;
mod snapshot;
mod supervised;
mod switch;
mod tiers;

use gpunap_criu::Criu;
use gpunap_protocol::Bytes;

use crate::harness::Bench;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer;
use crate::report::Row;
use crate::stats::Spread;
use crate::{Doing, GIB, Result};
use cost::Cost;
use framework::Framework;
use script::{DEEPSPEED, SMALL_VLLM, Script, TRAINER, VLLM};
use switch::Switch;

pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    /// Whether it runs when none is named.
    pub usual: bool,
    pub kind: Box<dyn Kind>,
}

/// A way of measuring.
pub trait Kind {
    /// The workloads that [`Self::run`] will take, in order, or why the case cannot run here.
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>>;

    /// Whether it needs the GPU to itself. It then starts its workloads itself, and takes none.
    fn is_alone(&self) -> bool {
        false
    }

    fn run(&self, bench: &mut Bench);
}

impl Case {
    /// Its workloads, or why it is skipped.
    pub fn plan(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let specs = self.kind.specs(bench)?;
        let gpu = &bench.rig.gpu;
        let named = bench.args.only.iter().any(|name| name == self.name);
        for spec in &specs {
            if gpu.simulated && spec.script.is_some() && (!named || spec.script == Some(VLLM.file)) {
                return Err("needs a GPU".into());
            }
            if spec.bytes > gpu.free_bytes {
                return Err(format!(
                    "needs {} of GPU memory, and {} is free",
                    Bytes(spec.bytes),
                    Bytes(gpu.free_bytes)
                ));
            }
        }
        if specs.is_empty() { Err("none of the chosen peers takes part".into()) } else { Ok(specs) }
    }
}

pub fn all() -> Vec<Case> {
    fn usual(name: &'static str, about: &'static str, kind: impl Kind + 'static) -> Case {
        Case { name, about, usual: true, kind: Box::new(kind) }
    }
    fn extra(name: &'static str, about: &'static str, kind: impl Kind + 'static) -> Case {
        Case { usual: false, ..usual(name, about, kind) }
    }
    let script = |file, args, gib| Framework(Script { file, args, bytes: gib * GIB });
    let random = |buffers, parts| random::Random { buffers, parts, bf16: false };
    let weights = |buffers| random::Random { buffers, parts: &[32], bf16: true };
    vec![
        usual("random", "random data in one buffer, all changed between cycles", random(1, &[32])),
        usual("random-1600", "the same in 1,600 buffers", random(1600, &[32])),
        usual("bf16", "bf16 weights in one buffer, all changed between cycles", weights(1)),
        usual("sweep", "0 to 100% changed, contiguous and scattered; the cost of fingerprints", random::Sweep),
        usual("first", "a first suspend straight after the allocation, with and without a keeper", tiers::First),
        usual("launch", "the time that the preload adds to a kernel launch", Cost(None)),
        usual("trainer", "a PyTorch trainer, suspended in mid-step", Framework(TRAINER)),
        usual(
            "trainer-expandable",
            "the same with expandable segments",
            script("train.py", &["full", "--expandable"], 14),
        ),
        usual("lora", "LoRA training of the same model", script("train.py", &["lora"], 8)),
        usual("deepspeed", "DeepSpeed ZeRO-2", Framework(DEEPSPEED)),
        usual("vllm", "vLLM on an 8 B model, with five requests between cycles", Framework(VLLM)),
        extra("sizes", "random data of 3, 10, 20 and 30 GiB, in proportion to --size", random(1, &[3, 10, 20, 30])),
        extra("bf16-1600", "bf16 weights in 1,600 buffers", weights(1600)),
        extra("random-64", "random data of twice --size", random(1, &[64])),
        extra("shared", "the host memory of two suspended jobs with the same weights", tiers::Shared::Weights),
        extra("shared-vllm", "the same for two vLLMs", tiers::Shared::Servers),
        extra("disk", "bf16 weights to the last of --stores and back, beside the disk's own rate", tiers::Disk),
        extra("cost-trainer", "the time that the preload adds to the trainer's steps", Cost(Some(TRAINER))),
        extra("cost-deepspeed", "the same for DeepSpeed", Cost(Some(DEEPSPEED))),
        extra("cost-vllm", "the same for vLLM's decoding", Cost(Some(SMALL_VLLM))),
        extra("switch", "`gpunap switch` against a suspend and a resume, all data changed", Switch::Roomy),
        extra("switch-tight", "the same where the two jobs do not fit together", Switch::Tight),
        extra("switch-vllm", "the same for two vLLMs on 90% of the GPU: serving, and all changed", Switch::Servers),
        extra("vllm-90", "an idle vLLM on 90% of the GPU, to its first token, beside its sleep mode", server::Server),
        extra("vllm-sleep", "vLLM's sleep mode under the preload, beside a cycle and around one", server::Sleeper),
        extra("serve-vllm", "three vLLMs on 90% of the GPU behind `gpunap serve`, to the first token", serve::Wakes),
        extra("serve-latency", "the time that `gpunap serve` adds to an awake model's requests", serve::Latency),
        extra("inference", "generation with Transformers", script("infer.py", &[], 8)),
        extra("vision", "ResNet-50 training", script("train.py", &["vision"], 8)),
        extra("stencil", "a seven-point stencil on doubles, with kernels of its own", script("stencil.py", &[], 8)),
        extra(
            "snapshot",
            "the trainer's stall and restore for each of --stores, beside CRIU and PyTorch",
            snapshot::Stall,
        ),
        extra(
            "crash-trainer",
            "a trainer with two DataLoader workers, killed after three snapshots",
            snapshot::Crash(Script { args: &["full", "--workers=2"], ..TRAINER }),
        ),
        extra("crash-deepspeed", "DeepSpeed, killed after three snapshots", snapshot::Crash(DEEPSPEED)),
        extra("crash-vllm", "a warmed-up vLLM, restored from a snapshot, beside its cold start", snapshot::WarmStart),
        extra(
            "crash-supervised",
            "a Hugging Face Trainer under `run --every`, killed three times",
            supervised::Supervised,
        ),
        extra("s3", "upload and download of --size and of a quarter, beside rclone; starts minio", bucket::Bucket),
        extra(
            "replicas",
            "three replicas of a warmed-up vLLM from one store, beside its cold start",
            replicas::Replicas,
        ),
        extra("ranks", "two ranks on one GPU: DDP, FSDP and ZeRO-3 over NCCL, and DDP over gloo", ranks::Ranks),
        extra("scale", "how cost grows with ten times the buffers or processes; needs --sim", scale::Scale),
        extra("nodes", "how coordination grows from 2 to 20 nodes; needs --sim", nodes::Nodes),
    ]
}

/// The roles that serve `peers`, each once.
fn roles(peers: &[Peer]) -> Vec<Role> {
    let mut roles: Vec<Role> = peers.iter().map(|&peer| peer.into()).collect();
    roles.dedup();
    roles
}

/// Takes a workload for each role in turn, and has `measure` fill in a row for each of its peers.
fn each_peer(
    bench: &mut Bench,
    peers: &[Peer],
    variant: &str,
    measure: impl Fn(&Bench, &mut Subject, Peer, &mut Row) -> Result<()>,
) {
    for role in roles(peers) {
        let mut subject = bench.take(role);
        for &peer in peers.iter().filter(|&&peer| Role::from(peer) == role) {
            bench.row(Row::new(peer.label(), variant), &mut subject, |bench, subject, row| {
                measure(bench, subject, peer, row)
            });
        }
    }
}

/// Fails unless CRIU works here.
fn check_criu() -> Result<()> {
    Criu::find().and_then(|criu| criu.check()).map(drop).doing("needs CRIU")
}

fn spread(samples: impl IntoIterator<Item = f64>) -> Result<Spread> {
    Spread::of(samples).ok_or_else(|| "nothing was measured".into())
}

/// The other workload of a comparison, or why it is missing.
fn partner(subject: &mut Result<Subject>) -> Result<&mut Subject> {
    subject.as_mut().map_err(|cause| format!("the other workload: {cause}"))
}
