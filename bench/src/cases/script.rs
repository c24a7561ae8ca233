//! The Python workloads.

use crate::GIB;
use crate::harness::Bench;
use crate::launcher::{Role, Spec};

pub const TRAINER: Script = Script { file: "train.py", args: &["full"], bytes: 14 * GIB };
pub const DEEPSPEED: Script = Script { file: "train.py", args: &["deepspeed"], bytes: 4 * GIB };
pub const VLLM: Script = Script { file: "serve.py", args: &[], bytes: 34 * GIB };
/// With a KV cache for 4,096 tokens, so that several fit on a GPU.
pub const SMALL_VLLM: Script = Script { args: &["--bytes=17179869184"], bytes: 17 * GIB, ..VLLM };

/// A Python workload.
#[derive(Clone, Copy)]
pub struct Script {
    pub file: &'static str,
    pub args: &'static [&'static str],
    /// The GPU memory that it takes, about.
    pub bytes: u64,
}

impl Script {
    pub fn is_vllm(self) -> bool {
        self.file == VLLM.file
    }

    pub fn spec(self, bench: &Bench, role: Role) -> Spec {
        let args = self.args.iter().map(|&arg| arg.into()).collect();
        let bytes = if bench.rig.gpu.simulated { 8 << 20 } else { self.bytes };
        let spec = Spec::script(role, self.file, args, bytes);
        match bench.args.vllm_share {
            _ if !self.is_vllm() || !self.args.is_empty() => spec,
            Some(share) => self.with_share(bench, role, share),
            None => Spec { args: vec![format!("--bytes={bytes}")], ..spec },
        }
    }

    /// vLLM on this share of the GPU.
    pub fn with_share(self, bench: &Bench, role: Role, share: f64) -> Spec {
        let bytes = (bench.rig.gpu.total_bytes as f64 * share) as u64;
        Spec::script(role, self.file, vec![format!("--bytes={bytes}")], bytes)
    }
}
