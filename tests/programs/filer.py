"""Does random work on files in its working folder: `filer.py SEED ORDER [STEPS]`.

The link ORDER says `run`, `hold` or `end`. With STEPS it makes that many, as an undisturbed run. Names are given and
taken only while a file is open, since a restore brings back nothing else.
"""

import contextlib
import mmap
import os
import random
import shutil
import sqlite3
import sys
import time
from pathlib import Path

MODES = ["delete", "truncate", "persist", "memory", "off", "wal"]
MAPPED = 1 << 16
dice = random.Random(int(sys.argv[1]))


class Slot:
    """One open file after another, each with a folder to itself. All their paths begin with `name`."""

    def __init__(self, name: str) -> None:
        self.name, self.generation = name, 0
        self.begin()

    def begin(self) -> None:
        self.generation += 1
        self.folder, self.file = Path(f"{self.name}-{self.generation}"), "draft"
        access = dice.choice([os.O_WRONLY, os.O_RDWR, os.O_RDWR])
        while True:
            with contextlib.suppress(FileNotFoundError):
                self.folder.mkdir(exist_ok=True)
                self.fd = os.open(self.folder / self.file, access | os.O_CREAT | os.O_TRUNC)
                break
        os.write(self.fd, dice.randbytes(dice.choice([MAPPED, 16 * MAPPED])))
        self.memory = mmap.mmap(self.fd, MAPPED) if access == os.O_RDWR else None

    def work(self) -> None:
        data, size = dice.randbytes(dice.randrange(1, 3000)), os.fstat(self.fd).st_size
        kind = dice.choices(["write", "overwrite", "cut", "map", "rename", "link", "end"], [40, 30, 5, 20, 3, 1, 1])[0]
        if kind == "write":
            os.write(self.fd, data)
        elif kind == "overwrite":
            os.pwrite(self.fd, data, dice.randrange(size))
        elif kind == "cut":
            os.ftruncate(self.fd, max(MAPPED, size - len(data)))
        elif kind == "map" and self.memory:
            start = dice.randrange(MAPPED - len(data))
            self.memory[start : start + len(data)] = data
        elif kind == "rename":
            old, self.file = self.file, dice.choice(["draft", "other", "third"])
            os.replace(self.folder / old, self.folder / self.file)
        elif kind == "link":
            with contextlib.suppress(FileExistsError):
                os.link(self.folder / self.file, f"{self.name}-backup-{self.generation}")
        elif kind == "end":
            self.end(dice.choice(["file", "folder", "delete"]))
            self.begin()

    def end(self, how: str) -> None:
        finished = Path(f"{self.name}-finished-{how}-{self.generation}")
        if how == "folder":
            os.replace(self.folder / self.file, self.folder / "result")
            while self.folder.exists():
                shutil.rmtree(finished, ignore_errors=True)
                # After a restore between these two steps, the folder is there again.
                with contextlib.suppress(OSError):
                    self.folder.rename(finished)
        elif how == "file":
            os.replace(self.folder / self.file, finished)
        else:
            os.unlink(self.folder / self.file)
        if self.memory:
            self.memory.close()
        os.close(self.fd)


class Database:
    """A database whose transactions last for several steps, and outgrow its cache."""

    def __init__(self, mode: str) -> None:
        self.name = f"db-{mode}"
        self.db = sqlite3.connect(self.name)
        self.db.executescript(
            f"pragma journal_mode={mode}; pragma cache_size=2; pragma synchronous=off; pragma wal_autocheckpoint=20;"
            "create table t (key integer primary key, value)"
        )

    def work(self) -> None:
        key = dice.randrange(50)
        self.db.execute("replace into t values (?, ?)", [key, dice.randbytes(dice.randrange(9000))])
        self.db.execute("delete from t where key = ?", [dice.randrange(200)])
        if key % 3 == 0:
            self.db.commit()

    def end(self, how: str) -> None:
        self.db.commit()
        self.db.close()
        with contextlib.closing(sqlite3.connect(self.name)) as db:
            lines = [*db.execute("pragma integrity_check").fetchone(), *db.iterdump()]
        Path(f"{self.name}-finished").write_text("\n".join(lines))


def hold(busy: str) -> None:
    """Waits while it is told to, and says what it has changed since it last looked."""
    if os.readlink(sys.argv[2]) == "hold":
        print("holding", busy, flush=True)
        while os.readlink(sys.argv[2]) == "hold":
            time.sleep(0.01)


def main() -> None:
    workers: list[Slot | Database] = [*map(Slot, ["a", "b", "c", "e"]), *map(Database, MODES)]
    limit, steps = int(sys.argv[3]) if len(sys.argv) > 3 else None, 0
    print("ready", flush=True)
    while steps != limit and (limit is not None or os.readlink(sys.argv[2]) != "end"):
        worker = dice.choice(workers)
        worker.work()
        steps += 1
        if limit is None:
            hold(worker.name)
            if steps % 20 == 0:
                time.sleep(0.008)
            hold("nothing")
    for worker in workers:
        worker.end("file")
    print("steps", steps, flush=True)


if __name__ == "__main__":
    main()
