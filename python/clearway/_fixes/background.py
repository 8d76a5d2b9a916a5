"""A thread that repeats a step until it succeeds, and that is safe at a fork and at exit."""

import atexit
import threading
from collections.abc import Callable

# A step may be inside a driver call that waits for another rank, and exit must not hang on that.
_PATIENCE_SECONDS = 5.0


def try_to_start(thread: threading.Thread) -> bool:
    """Python refuses new threads while it exits, which is when a destructor may empty the cache."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class Repeater:
    """Calls `step` at intervals, from a new thread, until it returns `True`. A forked child has no such thread."""

    def __init__(self, name: str, step: Callable[[], bool], interval_seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(step, interval_seconds), name=name, daemon=True)
        # A daemon thread that returns from a PyTorch call while the interpreter ends aborts the process.
        atexit.register(self.stop)
        try_to_start(self._thread)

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
            self._thread.join(_PATIENCE_SECONDS)
