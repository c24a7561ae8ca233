"""A Hugging Face Trainer as users set one up: torch.compile, DataLoader workers, checkpoints and metrics in SQLite.

It works in FOLDER, and leaves there:

    checkpoint-N/   the Trainer's own checkpoints
    losses.txt      a line for each step, with its loss as a hexadecimal float
    metrics.db      a row for each step, in a database that is open throughout
    metrics.txt     what that database holds at the end

It trains at a leisurely pace until the symbolic link END exists, and then at full speed up to the step that is the
link's text. The end of stdin stops it too. It reads no commands, and answers "done" at the end.
"""

import argparse
import faulthandler
import os
import select
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import steer
import train

PAUSE_SECONDS = 0.05
MOST_STEPS = 5000


class Examples(train.Sequences):
    def __len__(self) -> int:
        return 1 << 16

    def __getitem__(self, index: int) -> Any:
        tokens = super().__getitem__(index)
        return {"input_ids": tokens, "labels": tokens}


def recorder(options: argparse.Namespace) -> Any:
    """A callback that keeps the log and the database, and sets the pace."""
    from transformers import TrainerCallback

    class Recorder(TrainerCallback):
        def __init__(self) -> None:
            self.log = open("losses.txt", "w", buffering=1)
            self.database = sqlite3.connect("metrics.db")
            self.database.execute("PRAGMA journal_mode=WAL")
            # No key, so that a step that is entered twice shows.
            self.database.execute("CREATE TABLE metrics (step INTEGER, loss REAL, gradient REAL)")

        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                print(state.global_step, float(logs["loss"]).hex(), file=self.log)
                with self.database:
                    row = (state.global_step, logs["loss"], logs["grad_norm"])
                    self.database.execute("INSERT INTO metrics VALUES (?, ?, ?)", row)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            while not options.end.is_symlink():
                control.should_training_stop = bool(select.select([0], [], [], PAUSE_SECONDS)[0])
                if control.should_training_stop or not options.wait:
                    return
            if state.global_step >= int(os.readlink(options.end)):
                control.should_training_stop = True

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.log.close()
            self.database.close()

    return Recorder()


def dump_metrics() -> None:
    with closing(sqlite3.connect("metrics.db")) as database:
        rows = [*database.execute("PRAGMA integrity_check"), *database.execute("SELECT * FROM metrics")]
    Path("metrics.txt").write_text("".join(f"{row}\n" for row in rows))


def main() -> None:
    parser = steer.parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("end", type=lambda text: Path(text).absolute(), metavar="END")
    parser.add_argument("--save-steps", type=int, default=10, help="steps between the Trainer's checkpoints")
    parser.add_argument("--wait", action="store_true", help="wait for END after the first step")
    options = parser.parse_args()
    sys.stdout = sys.stderr
    faulthandler.enable()
    os.chdir(options.folder)
    # Inductor would choose among kernels by timing, and two processes could then round differently.
    os.environ.update(TORCHINDUCTOR_DETERMINISTIC="1", TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK="0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    steer.deterministic()
    import torch
    from transformers import Trainer, TrainingArguments

    on_cpu = steer.device(options) == "cpu"
    arguments = TrainingArguments(
        output_dir=".",
        use_cpu=on_cpu,
        torch_compile=True,
        dataloader_num_workers=2,
        per_device_train_batch_size=8,
        max_steps=MOST_STEPS,
        learning_rate=1e-3,
        logging_steps=1,
        save_steps=options.save_steps,
        report_to="none",
        disable_tqdm=True,
    )
    # That has turned TF32 on for torch.compile's sake. Full precision shows smaller damage.
    torch.backends.fp32_precision = "none"
    model = train.llama(hidden=128, intermediate=256, layers=1, heads=2, vocabulary=512)
    data: Any = Examples(vocabulary=512, length=64)
    Trainer(model=model, args=arguments, train_dataset=data, callbacks=[recorder(options)]).train()
    dump_metrics()
    steer.say("done", {"versions": steer.versions()})
    steer.leave()


if __name__ == "__main__":
    main()
