"""Runs commands against a deadline, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

Command = Sequence[str | Path]


class Failed(Exception):
    """A part of the check did not pass, and why."""


def status_of(
    command: Command,
    deadline: float,
    variables: Mapping[str, str],
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
) -> int:
    """Run a command with more variables, and return its exit status. `deadline` is on the monotonic clock."""
    seconds = deadline - time.monotonic()
    child = subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        raise Failed(
            f"{' '.join(Path(word).name for word in command)} had not ended after {max(seconds, 0):.0f} s. "
            "If the machine is only slow, raise --seconds"
        ) from None
    finally:
        # A process that is stuck inside the driver may not even die, so it is not waited for.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def lines_of(command: Command, deadline: float, variables: Mapping[str, str]) -> list[str]:
    """What a command printed. If it fails, the error has the end of its messages."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        status = status_of(command, deadline, variables, stdout, stderr)
        stdout.seek(0)
        stderr.seek(0)
        if status != 0:
            raise Failed(f"{Path(command[-1]).name} ended with status {status}:\n{stderr.read()[-3000:]}")
        return stdout.read().splitlines()
