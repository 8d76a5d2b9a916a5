"""Runs commands against a deadline, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from report import Report

Command = Sequence[str | Path]

MOST_MESSAGE_BYTES = 256 << 10


class Failed(Exception):
    """A part of the check did not pass, and why. `status` is that of the process which failed, if it ended."""

    def __init__(self, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.status = status


def deadlines(shares: Mapping[str, float], end: float) -> Iterator[tuple[str, float]]:
    """Each task with its deadline on the monotonic clock, which is fixed when the task's turn has come.

    What one does not use goes to the later ones. It may overrun its share, but leaves them half of theirs.
    """
    later = sum(shares.values())
    for name, share in shares.items():
        now = time.monotonic()
        fair = (end - now) * share / later
        later -= share
        yield name, now + min(2 * fair, (end - now + fair) / 2)


def text_of(file: IO[bytes], offset: int = 0) -> bytes:
    """It leaves the file's position alone, since the child writes there."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, offset)


class Children:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.groups: set[int] = set()

    def end(self, group: int) -> None:
        # A process that is stuck inside the driver may not even die, so it is not waited for.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        self.groups.discard(group)

    def end_all(self) -> None:
        for group in list(self.groups):
            self.end(group)

    def run(self, command: Command, deadline: float, variables: Mapping[str, str], echo: bool = False) -> list[str]:
        """Run a command with more variables, and return its lines. With `echo` they go to the report as they come.

        If it fails, the error has the end of what it wrote.
        """
        name, seconds = " ".join(Path(word).name for word in command), deadline - time.monotonic()
        if seconds <= 0:
            raise Failed(f"no time was left for {name}. Raise --seconds")
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            child = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stdout if echo else stderr,
                start_new_session=True,
            )
            self.groups.add(child.pid)
            try:
                status = self._follow(child, deadline, stdout if echo else None)
            finally:
                self.end(child.pid)
            output = text_of(stdout).decode(errors="replace")
            messages = text_of(stderr)[-MOST_MESSAGE_BYTES:].decode(errors="replace")
        self.report.keep_messages(" ".join([*(f"{key}={value}" for key, value in variables.items()), name]), messages)
        if status == 0:
            return output.splitlines()
        fate = f"ended with status {status}"
        if status is None:
            fate = f"had not ended after {seconds:.0f} s. If the machine is only slow, raise --seconds"
        messages = messages.partition("\nExtension modules: ")[0]  # Python's long list, after a crash's stacks
        raise Failed(f"{name} {fate}\n{'' if echo else output[-500:]}{messages[-2000:]}".strip(), status)

    def _follow(self, child: "subprocess.Popen[bytes]", deadline: float, echoed: IO[bytes] | None) -> int | None:
        offset = 0
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            if echoed and (text := text_of(echoed, offset)):
                offset += len(text)
                self.report.say(text.decode(errors="replace"), end="")
            if child.returncode is not None:
                return child.returncode
            if time.monotonic() >= deadline:
                child.send_signal(signal.SIGABRT)  # at which Python prints every thread's stack
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
                return None
