"""A job for the tests: runs the code in its argument, then evaluates each expression put in the file `ask`.

Questions and answers travel through closed files, so the job holds nothing but what its code opened.
"""

import os
import sys
import time
import traceback
from pathlib import Path


def main() -> None:
    names: dict[str, object] = {}
    exec("import os, signal, socket, subprocess, sys, threading, time\n" + sys.argv[1], names)  # noqa: S102
    home = Path(os.environ["JOB_HOME"])
    ask, draft, answer = home / "ask", home / "draft", home / "answer"
    while True:
        if not ask.exists():
            time.sleep(0.005)
            continue
        question = ask.read_text()
        ask.unlink()
        try:
            draft.write_text(str(eval(question, names)))
        except Exception:  # noqa: BLE001 (the test gets the traceback as its answer)
            draft.write_text(traceback.format_exc())
        draft.rename(answer)


if __name__ == "__main__":
    main()
