"""DeepSpeed ZeRO-2 training that survives a crash, with no code that saves or loads a model.

    gpunap run --to ckpt --restart 3 -- python deepspeed_train.py --crash-at 25

The steps between the snapshot and the crash are printed twice, with the same losses.
"""

import argparse
import os

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gpunap
from gpunap.torch import skip_free_blocks

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--snapshot-every", type=int, default=20, metavar="STEPS")
parser.add_argument("--crash-at", type=int, metavar="STEP", help="crash after this step, unless already restored")
parser.add_argument("--width", type=int, default=1024, help="the random model's hidden size, a multiple of 64")
options = parser.parse_args()

# One rank, with no launcher.
alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
# NCCL would listen at this machine's address, which a restore on another machine does not find.
loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
os.environ.update(alone | loopback | dict(os.environ))
# Deterministic kernels only serve to show that the losses repeat.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.backends.cuda.enable_cudnn_sdp(False)
torch.manual_seed(0)
shape = {
    "hidden_size": options.width,
    "intermediate_size": 3 * options.width,
    "num_attention_heads": options.width // 64,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=4, use_cache=False, **shape))
zero = {"stage": 2, "reduce_bucket_size": 16 * options.width**2}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-4),
    config={"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": zero},
)

restored = False
for step in range(1, options.steps + 1):
    tokens = torch.randint(4096, (4, 128)).to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item()!r}", flush=True)
    if step == options.crash_at and not restored:
        os._exit(1)
    if step % options.snapshot_every == 0:
        with skip_free_blocks():
            outcome = gpunap.snapshot_self()
        restored |= outcome.restored
        print(f"{'restored to' if outcome.restored else 'saved'} step {step}", flush=True)
torch.distributed.destroy_process_group()
