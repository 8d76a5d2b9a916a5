"""The one file that a watched process writes. `clearway::hang_dump` defines its fields."""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from clearway import _native
from clearway._watch import job
from clearway._watch.waits import Wait

# Functions of `torch.distributed` that leave no collective in gloo's recorder.
_UNRECORDED = re.compile("send|recv|group|monitored")


class DumpFile:
    def __init__(self, folder: Path) -> None:
        self._started_ns = time.time_ns()
        self.path = folder / f"clearway-watch-{os.uname().nodename.replace('/', '_')}-{os.getpid()}.json"
        self._stall: dict[str, Any] | None = None
        self._ended_stall: dict[str, Any] | None = None

    @property
    def shows_stall(self) -> bool:
        return self._stall is not None

    def _header(self) -> dict[str, Any]:
        rank = job.rank()
        return {
            "started_ns": self._started_ns,
            "ranks": [rank[0]] if rank else [],
            "world_size": rank[1] if rank else None,
            "groups": job.groups(),
        }

    def header(self) -> bytes:
        """The fields that say which process this is."""
        return _encoded(self._header())

    def write(self, waits: list[Wait], seconds: float) -> None:
        stuck = next((wait for wait in waits if wait.stuck), None)
        reason = f"thread {stuck.thread} stood in {stuck.what}" if stuck else "the rank issued no collective"
        reason += f" for {seconds:g} s"
        recorders = job.recorders(entries=True)
        dump: dict[str, Any] = self._header() | {
            "time_ns": time.time_ns(),
            "reason": reason,
            "waits": [_describe(wait, recorders) for wait in waits],
            "flight_recorders": recorders,
        }
        self._replace(dump)
        self._stall = dump if stuck else None
        if stuck:
            who = f"rank {dump['ranks'][0]}" if dump["ranks"] else f"process {os.getpid()}"
            line = f"clearway: in {who}, {reason}. To see why, run: clearway check {self.path.parent}\n"
            # The stuck thread may hold the lock of `sys.stderr`.
            with contextlib.suppress(OSError):
                os.write(2, line.encode(sys.getfilesystemencoding(), "replace"))

    def adopt(self) -> None:
        """Take over the dump that was written while another thread kept the GIL."""
        with contextlib.suppress(OSError, ValueError):
            self._stall = json.loads(self.path.read_bytes())

    def withdraw(self) -> None:
        """The process has gone on. What stays is a record of its last stall, if it has had one."""
        if self._stall is not None:
            self._ended_stall = self._stall | {"resumed": True, "flight_recorders": {}}
            self._stall = None
        with contextlib.suppress(OSError):
            if self._ended_stall is None:
                self.path.unlink()
            else:
                self._replace(self._ended_stall)

    def _replace(self, dump: dict[str, Any]) -> None:
        _native.write_hang_dump(str(self.path), _encoded(dump))


def _encoded(fields: dict[str, Any]) -> bytes:
    """A path in a stack may not be UTF-8."""
    return json.dumps(fields, ensure_ascii=False).encode(errors="replace")


def _describe(wait: Wait, recorders: dict[str, Any]) -> dict[str, Any]:
    return {
        "thread": wait.thread,
        "kind": wait.kind,
        "what": wait.what,
        "waited_ns": round(wait.seconds * 1e9),
        "stuck": wait.stuck,
        "stack": wait.stack,
        "behind": _behind(wait, recorders),
    }


def _behind(wait: Wait, recorders: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The collectives that a thread waits for, or `None` if it may be any that are pending."""
    if not wait.stuck:
        return []
    if wait.kind in ("device", "stream", "event", "memory"):
        # What the host runs holds up no device.
        return None if recorders.keys() - {job.HOST_BACKEND} else []
    if wait.function and not _UNRECORDED.search(wait.function) and recorders.keys() == {job.HOST_BACKEND}:
        entries = recorders[job.HOST_BACKEND].get("entries", [])
        last = next((entry for entry in reversed(entries) if entry.get("thread_id") == str(wait.ident)), None)
        if last and not last.get("retired"):
            return [{"group": last["process_group"][0], "sequence": last["collective_seq_id"]}]
    return None
