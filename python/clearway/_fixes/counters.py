"""Counts what the fixes do. A forked child starts from zero."""

import collections
import os
import threading
from typing import Literal

from clearway._status import Counters

Name = Literal["flushes_deferred", "flushes_completed", "waits_avoided", "waits_made", "timeouts"]

_lock = threading.RLock()
_counts: collections.Counter[str] = collections.Counter()


def add(name: Name, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def read() -> Counters:
    with _lock:
        return Counters(**_counts)


def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _counts.clear()


os.register_at_fork(after_in_child=_reset)
