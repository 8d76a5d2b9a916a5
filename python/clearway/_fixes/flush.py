"""Puts off `empty_cache` while a device is busy, at the fixes level and with more than one device in use.

PyTorch's allocator frees on every device, each under that device's lock, and a free waits for its device. So the
flush runs only when all are idle: at once if they are, and otherwise from a thread that looks until they are.
"""

import os
import threading
import time
import weakref
from typing import Any

import torch

from clearway._fixes import counters, driver
from clearway._fixes.background import Repeater
from clearway._fixes.errors import warn_once
from clearway._fixes.idleness import Idleness
from clearway._fixes.patching import Function, Patch, PatchSet
from clearway._status import FixStatus

_INTERVAL_SECONDS = 0.01
_NOT_NOW = -1


class DeferredFlush:
    """Stands in for PyTorch's flush, and follows graph captures, during which it must not look at a device.

    Args:
        own_wait_seconds: How long the caller's own device gets to drain, while its peers are idle.
        off_because: If not empty, the fix is not wanted, for this reason.
    """

    name = "empty_cache"

    def __init__(self, own_wait_seconds: float, *, off_because: str) -> None:
        self._own_wait_seconds, self._off_because = own_wait_seconds, off_because
        self._patches = PatchSet(
            self.name,
            Patch("torch._C", "_cuda_emptyCache", self._request),
            Patch("torch._C", "_accelerator_emptyCache", self._request),
            Patch("torch.cuda.graphs", "CUDAGraph.capture_begin", self._begin_capture, ("self",)),
            Patch("torch.cuda.graphs", "CUDAGraph.capture_end", self._end_capture, ("self",)),
            Patch("torch.accelerator.graphs", "Graph.capture_begin", self._begin_capture, ("self",), optional=True),
            Patch("torch.accelerator.graphs", "Graph.capture_end", self._end_capture, ("self",), optional=True),
        )
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # Held for each look and each flush, so that no capture begins during one.
        self._gate = threading.RLock()
        self._capturing: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idleness: Idleness | None = None
        # Guards the two fields after it. It is never held over a driver call.
        self._lock = threading.RLock()
        self._pending = 0
        self._repeater: Repeater | None = None

    def start(self) -> None:
        if not self._off_because:
            # Of the two ways to flush, this one frees the GIL.
            self._flush_freeing_the_gil: Function = getattr(torch._C, "_cuda_emptyCache", lambda: None)
            self._patches.start()

    def stop(self) -> None:
        self._patches.stop()
        if repeater := self._repeater:
            repeater.stop()

    def status(self) -> FixStatus:
        return FixStatus("off", self._off_because) if self._off_because else self._patches.status()

    def _begin_capture(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._gate:
            if self._idleness is not None:
                self._idleness.settle(torch.cuda.current_device())
            result = original(graph, *args, **kwargs)
            self._capturing.add(graph)
            return result

    def _end_capture(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            self._capturing.discard(graph)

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
            obstacle = self._try_flush(own)
            if obstacle == own and self._own_wait_seconds:
                counters.add("waits_made")
            while obstacle == own and time.monotonic() < end:
                time.sleep(1e-3)
                obstacle = self._try_flush(own)
        except driver.DriverError as error:
            warn_once(f"Clearway cannot tell whether the devices are busy, so empty_cache() may wait for them: {error}")
            original()
            return
        if obstacle is not None:
            with self._lock:
                counters.add("flushes_deferred")
                self._pending += 1
                if self._repeater is None:
                    self._repeater = Repeater("clearway-flush", self._retry, _INTERVAL_SECONDS)

    def _try_flush(self, own: int | None) -> int | None:
        """Flush if all is idle, and return `None`. Otherwise return a busy device, a peer for choice, or `_NOT_NOW`.

        `own` is the caller's device, or `None` in the background.
        """
        # Another thread's look is brief. Its flush may not be.
        if not self._gate.acquire(timeout=5e-3):
            return _NOT_NOW
        try:
            if self._capturing:
                return _NOT_NOW
            self._idleness = self._idleness or Idleness(driver.load())
            for device in sorted(driver.devices_in_use(), key=lambda device: device == own):
                if not self._idleness.is_idle(device, patient=own is None):
                    return device
            served = self._pending
            self._flush_freeing_the_gil()
            with self._lock:
                self._pending -= served
                counters.add("flushes_completed", served)
            return None
        finally:
            self._gate.release()

    def _retry(self) -> bool:
        try:
            if self._pending:
                # A new thread starts on device 0, and would create a context there.
                torch.cuda.set_device(driver.devices_in_use()[0])
                self._try_flush(None)
        except (driver.DriverError, RuntimeError) as error:
            self._pending = 0
            warn_once(f"Clearway dropped a deferred empty_cache(), so the memory stays cached: {error}")
        with self._lock:
            if not self._pending:
                self._repeater = None
            return not self._pending
