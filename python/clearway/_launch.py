"""The last step of `clearway run`: becomes the command, with Clearway set to install itself.

It puts a `sitecustomize` module on the path, so that Python processes which the command starts, such as
`torchrun`'s workers, get Clearway too.
"""

import os
import signal
import sys
from pathlib import Path

BOOT = str(Path(__file__).with_name("_boot"))


def main() -> None:
    command = sys.argv[1:]
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != BOOT] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([BOOT, *others])
    if os.environ.get("CLEARWAY_PYTHON") == sys.executable:
        del os.environ["CLEARWAY_PYTHON"]
    # Python ignores these, and a command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
