"""`python -m gpunap` becomes the command that belongs to this package, whether or not that is on PATH."""

import os
import signal
import sys

from . import _command
from ._errors import Error

# Python ignores these, and a job would inherit that.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    command = _command.find()
    os.execvpe(command, [command, *sys.argv[1:]], _command.environment())
except (Error, OSError) as error:
    sys.exit(f"gpunap: cannot run the command: {error}")
