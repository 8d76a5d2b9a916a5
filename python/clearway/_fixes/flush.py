"""Puts off `empty_cache` while a device is busy, at the fixes level and with more than one device in use.

PyTorch's allocator frees on every device that has a cache, under that device's lock, and a free waits for its device.
So the flush runs only when those are idle. A look at a device or a free would invalidate a capture that Clearway cannot
see, so both happen only within calls of the program's that wait for that device or flush it anyway.
"""

import os
import threading
import time
import weakref
from itertools import filterfalse
from typing import Any

import torch

from clearway._fixes import counters, driver, timing
from clearway._fixes.errors import warn_once
from clearway._fixes.idleness import Idleness
from clearway._fixes.patching import Function, Patch, PatchSet
from clearway._native import DriverError
from clearway._status import FixStatus

_NOT_NOW = -1
# The longest gap between the calls of a thread that synchronizes several devices in turn.
_IN_TURN_SECONDS = 0.05
# A flush of idle devices that takes longer is taken to have waited.
_SLOW_FLUSH_SECONDS = 1.0


class _Thread(threading.local):
    synchronized: frozenset[int] = frozenset()
    synchronized_at = 0.0


def _devices_with_cache() -> list[int]:
    """The devices on which a flush may free something."""

    def has_cache(device: int) -> bool:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, *kept = (stats[f"{of}_bytes"]["all"]["current"] for of in ("reserved", "allocated", "inactive_split"))
        return bool(reserved > sum(kept))

    is_native = torch.cuda.get_allocator_backend() == "native"
    return [device for device in driver.devices_in_use() if not is_native or has_cache(device)]


class DeferredFlush:
    """Stands in for PyTorch's flush, and follows graph captures, during which it must not look at a device.

    Args:
        own_wait_seconds: How long the caller's own device gets to drain, while its peers are idle.
        off_because: If not empty, the fix is not wanted, for this reason.
    """

    name = "empty_cache"

    def __init__(self, own_wait_seconds: float, *, off_because: str) -> None:
        self._own_wait_seconds, self._off_because = own_wait_seconds, off_because
        self._idleness = Idleness()
        self._thread = _Thread()
        self._patches = PatchSet(
            self.name,
            Patch("torch._C", "_cuda_emptyCache", self._request),
            Patch("torch._C", "_accelerator_emptyCache", self._request, since=(2, 9)),
            Patch("torch._C", "_cuda_synchronize", self._synchronize),
            Patch("torch._C", "_accelerator_synchronizeDevice", self._synchronize, optional=True),
            Patch("torch.cuda.graphs", "CUDAGraph.capture_begin", self._begin_capture, ("self",)),
            Patch("torch.cuda.graphs", "CUDAGraph.capture_end", self._end_capture, ("self",)),
            Patch("torch.accelerator.graphs", "Graph.capture_begin", self._begin_capture, ("self",), optional=True),
            Patch("torch.accelerator.graphs", "Graph.capture_end", self._end_capture, ("self",), optional=True),
            *([] if off_because else self._idleness.patches()),
        )
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # Held for each look and each flush, so that no capture begins during one.
        self._gate = threading.RLock()
        self._capturing: weakref.WeakSet[Any] = weakref.WeakSet()
        # Guards the field after it. It is never held over a driver call.
        self._lock = threading.RLock()
        self._pending = 0

    def start(self) -> None:
        if not self._off_because:
            # Of the two ways to flush, this one frees the GIL.
            self._flush_freeing_the_gil: Function = getattr(torch._C, "_cuda_emptyCache", lambda: None)
            self._patches.start()

    def stop(self) -> None:
        self._patches.stop()

    def status(self) -> FixStatus:
        return FixStatus("off", self._off_because) if self._off_because else self._patches.status()

    def _request(self, original: Function) -> None:
        if len(driver.devices_in_use()) <= 1:
            original()
            return
        own, end = torch.cuda.current_device(), time.monotonic() + self._own_wait_seconds
        try:
            # A capture that began in C++ shows only here.
            if torch._C._cuda_hasPrimaryContext(own) and torch.cuda.is_current_stream_capturing():
                original()
                return
            held_up_by = self._try_flush(own)
            if held_up_by == own and self._own_wait_seconds:
                counters.add("waits_made")
            while held_up_by == own and time.monotonic() < end:
                time.sleep(1e-3)
                held_up_by = self._try_flush(own)
            # It waits for the caller's own device alone, as with one device in use. A peer can get a cache meanwhile,
            # so the long wait comes before the flush, and then it looks again.
            if held_up_by == own and self._own_wait_seconds and _devices_with_cache() == [own]:
                torch.cuda.synchronize(own)
                held_up_by = self._try_flush(own)
                if held_up_by == own and _devices_with_cache() == [own]:
                    self._flush()
                    return
        except DriverError as error:
            warn_once(f"Clearway cannot tell whether the devices are busy, so empty_cache() may wait for them: {error}")
            original()
            return
        if held_up_by is not None:
            with self._lock:
                counters.add("flushes_deferred")
                self._pending += 1
            cause = "another thread captures or flushes" if held_up_by == _NOT_NOW else f"cuda:{held_up_by} is busy"
            warn_once(
                "Clearway put off an empty_cache(), since PyTorch can only flush all devices together.\n"
                f"Now {cause}. Other libraries and processes get the memory once empty_cache() is called with all "
                "devices idle. Without --fixes-only, each device gives its memory back by itself."
            )

    def _synchronize(self, original: Function, *device: int) -> None:
        began = time.monotonic()
        original(*device)
        if not self._pending:
            return
        own, thread = device[0] if device else torch.cuda.current_device(), self._thread
        in_turn = began - thread.synchronized_at < _IN_TURN_SECONDS
        thread.synchronized = (thread.synchronized if in_turn else frozenset()) | {own}
        try:
            self._try_flush(own, within=thread.synchronized)
        except DriverError as error:
            self._pending = 0
            warn_once(f"Clearway dropped a deferred empty_cache(), so the memory stays cached: {error}")
        thread.synchronized_at = time.monotonic()

    def _begin_capture(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._gate:
            # Timing through a graph must not wait for a device.
            if self._pending and not timing.is_stream_only() and not torch.cuda.is_current_stream_capturing():
                self._make_room(torch.cuda.current_device())
            result = original(graph, *args, **kwargs)
            self._capturing.add(graph)
            return result

    def _end_capture(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            self._capturing.discard(graph)

    def _make_room(self, own: int) -> None:
        """During a capture PyTorch frees nothing, so the capture's device must have had its flush before."""
        if own not in _devices_with_cache():
            return
        if self._capturing:
            warn_once("Clearway cannot flush while another thread captures, so this capture may find less memory free")
        elif (busy := self._try_flush(own)) is not None:
            counters.add("waits_made")
            warn_once(
                "Clearway lets a capture wait for a busy device, as PyTorch alone does.\n"
                f"It may need the memory of an empty_cache() that was put off, and that waits for cuda:{busy}. "
                "Without --fixes-only, it would not wait."
            )
            self._flush()

    def _try_flush(self, own: int, within: frozenset[int] | None = None) -> int | None:
        """Flush if that will not wait, and return `None`. Or return a busy device, a peer for choice, or `_NOT_NOW`.

        With `within`, no other devices than those may be touched.
        """
        # Another thread's look is brief. Its flush may not be.
        if not self._gate.acquire(timeout=5e-3):
            return _NOT_NOW
        try:
            if self._capturing:
                return _NOT_NOW
            devices = _devices_with_cache()
            if within is not None and not within.issuperset(devices):
                return _NOT_NOW
            peers_first = sorted(devices, key=lambda device: device == own)
            busy = driver.load().relaxed(lambda: next(filterfalse(self._idleness.is_idle, peers_first), None))
            if busy is not None:
                return busy
            began = time.monotonic()
            driver.load().relaxed(self._flush)
        finally:
            self._gate.release()
        if (seconds := time.monotonic() - began) > _SLOW_FLUSH_SECONDS:
            counters.add("waits_made")
            warn_once(
                "Clearway found the devices idle, but PyTorch's flush still waited, with its allocator locked.\n"
                f"It took {seconds:.1f} s: work was queued just before it, or on a stream that Clearway cannot see. "
                "Without --fixes-only, no free waits under a lock."
            )
        return None

    def _flush(self) -> None:
        served = self._pending
        self._flush_freeing_the_gil()
        with self._lock:
            self._pending -= served
            counters.add("flushes_completed", served)
