"""A thread that repeats a step until it succeeds, and that is safe at a fork and at exit.

No step may record an event, wait for a device or free its memory: that would invalidate another library's capture.
"""

import atexit
import contextlib
import threading
from collections.abc import Callable

# A step may be inside a write to a file server that has hung, and exit must not hang on that.
_JOIN_SECONDS = 5.0


class Repeater:
    """Calls `step` at intervals, from a new thread, until it returns `True`. A forked child has no such thread."""

    def __init__(self, name: str, step: Callable[[], bool], interval_seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(step, interval_seconds), name=name, daemon=True)
        # A daemon thread that returns from a PyTorch call while the interpreter ends aborts the process.
        atexit.register(self.stop)
        # Python refuses new threads while it exits.
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def _run(self, step: Callable[[], bool], interval_seconds: float) -> None:
        try:
            while not self._stopped.wait(interval_seconds) and not step():
                pass
        finally:
            # The list of exit handlers must not change under the one that is running.
            if not self._stopped.is_set():
                atexit.unregister(self.stop)

    def stop(self) -> None:
        if self._thread.is_alive():
            self._stopped.set()
            self._thread.join(_JOIN_SECONDS)
