"""`clearway run --watch`: a thread that writes a dump when the process stands still. See `docs/guide/hangs.md`.

It replaces nothing in PyTorch. It looks at the other threads' frames and at the flight recorder's counters.
"""

import atexit
import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Hashable
from pathlib import Path

from clearway import _native
from clearway._fixes.background import Repeater
from clearway._fixes.errors import warn_once
from clearway._watch import job, waits
from clearway._watch.dump import DumpFile

_LOOKS = 10
_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.01, 1.0
# Loading a library keeps the GIL for a while, and a loaded machine may not schedule the watching thread.
_LEAST_GIL_SECONDS = 2.0

_watch: "_Watch | None" = None


def start(seconds: float) -> None:
    """Watch this process from now on. A second call does nothing."""
    global _watch
    if _watch is None:
        _watch = _Watch(seconds)
        os.register_at_fork(after_in_child=_start_in_child)


def _start_in_child() -> None:
    global _watch
    # A child of a rank, such as a data loader, inherits the rank's groups and is not that rank.
    if _watch is not None and job.rank() is None:
        _watch = _Watch(_watch.seconds)


class _Watch:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._file = DumpFile(Path(os.environ.get("CLEARWAY_DUMP_DIR") or "clearway-dumps").absolute())
        self._pid = os.getpid()
        self._tick = min(max(seconds / _LOOKS, _SHORTEST_TICK_SECONDS), _LONGEST_TICK_SECONDS)
        # Times are by this clock, which leaves out the time for which the process was suspended.
        self._now, self._looked_at = 0.0, time.monotonic()
        self._places: dict[int, tuple[tuple[int, int, int], float]] = {}
        self._counters, self._issued_at = job.Counters(), 0.0
        self._identity: Hashable = None
        # What the dump in the file shows, when it was written, and when the process last stood still.
        self._dumped: tuple[Hashable, job.Counters] | None = None
        self._dumped_at = self._stood_at = 0.0
        self._gil = self._watch_the_gil()
        self._identify()
        # Exit handlers run last first, so the threads have stopped by then.
        atexit.register(self._end)
        # The beats need the GIL and nothing else. A look may block in a write while other threads run on,
        # and their frames must not be read then without the GIL.
        Repeater("clearway-beat", self._beat, self._tick)
        Repeater("clearway-watch", self._step, self._tick)

    def _watch_the_gil(self) -> _native.GilWatch:
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        number = signal.SIGRTMAX - 3
        faulthandler.register(number, self._stacks)
        ticks = round(max(self.seconds, _LEAST_GIL_SECONDS) / self._tick)
        return _native.GilWatch(self._tick, ticks, number, f"/proc/self/fd/{self._stacks.fileno()}")

    def _identify(self) -> None:
        if (identity := (job.rank(), job.group_names())) != self._identity:
            self._identity, self._issued_at = identity, self._now
            self._gil.identify(str(self._file.path), self._file.header())

    def _beat(self) -> bool:
        self._gil.beat()
        return False

    def _step(self) -> bool:
        try:
            self._look()
        except OSError as error:
            warn_once(f"Clearway cannot write its dump ({error}): set CLEARWAY_DUMP_DIR to another folder")
        except Exception as error:
            self._gil.stop()
            warn_once(f"Clearway has stopped watching process {self._pid}, which goes on: {error!r}")
            return True
        return False

    def _look(self) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._now += min(self._looked_at - before, 3 * self._tick)
        self._identify()
        if self._gil.take_dumped():
            self._file.adopt()
            self._dumped, self._stood_at = ("GIL", self._counters), self._now
        counters = job.counters()
        has_issued, self._counters = counters.issued != self._counters.issued, counters
        if has_issued:
            self._issued_at = self._now

        threads = self._threads(has_issued)
        stuck = frozenset((wait.ident, self._places[wait.ident]) for wait in threads if wait.stuck)
        # The rank that everyone waits for is often in no wait at all. Its dump is needed most.
        is_silent = job.rank() is not None and self._now - self._issued_at >= self.seconds
        if stuck or is_silent:
            self._stood_at = self._now
            if self._is_news(stuck):
                self._dumped, self._dumped_at = (stuck, counters), self._now
                self._file.write(threads, self.seconds)
        elif self._dumped and self._now - self._stood_at >= self.seconds:
            self._dumped = None
            self._file.withdraw()

    def _is_news(self, stuck: frozenset[Hashable]) -> bool:
        if self._dumped is None:
            return True
        if stuck:
            return (stuck, self._counters) != self._dumped
        if self._file.shows_stall:
            # A wait that has ended, with no collective since, may have ended in an error. Its dump stays.
            return self._has_issued_since_dump()
        return self._now - self._dumped_at >= self.seconds

    def _has_issued_since_dump(self) -> bool:
        return self._dumped is not None and self._dumped[1].issued != self._counters.issued

    def _threads(self, has_issued: bool) -> list[waits.Wait]:
        """The main thread, and any other that is stuck. No frame is kept, since that would keep its tensors."""
        main, main_has_run = threading.main_thread().ident, _native.main_thread_has_run()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        found, places = [], {}
        for ident, frame in sys._current_frames().items():
            name = names.get(ident, f"{ident:#x}")
            if name.startswith("clearway-"):
                continue
            place = (id(frame), id(frame.f_code), frame.f_lasti)
            earlier, since = self._places.get(ident, (None, 0.0))
            if place != earlier or (main_has_run if ident == main else has_issued):
                since = self._now
            places[ident] = (place, since)
            is_late = self._now - since >= self.seconds
            if is_late or (ident == main and self._now - self._issued_at >= self.seconds):
                wait = waits.describe(frame, ident, name, self._now - since, is_late=is_late, is_main=ident == main)
                found += [wait] if wait.stuck or ident == main else []
        self._places = places
        # `backward()` and the like say less than the wait of the thread that they wait for.
        return sorted(found, key=lambda wait: wait.kind in ("library", "unknown"))

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        self._gil.stop()
        if self._gil.take_dumped():
            self._file.adopt()
        if hasattr(sys, "last_value"):
            return  # an exception ended the program
        self._counters = job.counters()
        if not (self._file.shows_stall and self._counters.issued) or self._has_issued_since_dump():
            self._file.withdraw()
