"""Finds out whether a device is idle on all its streams, without waiting for its work.

Neither way of looking is allowed during a graph capture on that device. Callers look one at a time.
"""

import contextlib
import threading

from clearway._fixes import driver
from clearway._fixes.background import try_to_start
from clearway._fixes.timing import poll

# Even on an idle device, a fresh fence takes a moment to pass.
_GRACE_SECONDS = 2e-3
# A waiting thread needs the GIL several times to report, and a busy interpreter hands it over every 5 ms.
_PATIENT_GRACE_SECONDS = 0.1


class Idleness:
    """Uses a fence over the device where the driver has one, and otherwise lets a thread wait for the device."""

    def __init__(self, loaded: driver.Driver) -> None:
        self._driver = loaded
        self._fenced: set[int] = set()
        self._waiters: dict[int, threading.Thread] = {}

    def is_idle(self, device: int, *, patient: bool) -> bool:
        """Whether all work queued before this call has ended. One look is outstanding on a device at most."""
        if device in self._waiters and self._waiters[device].is_alive():
            return False
        if isinstance(cuda := self._driver, driver.Cuda):
            if device in self._fenced and not cuda.has_passed_fence(device):
                return False
            if cuda.record_fence(device):
                self._fenced.add(device)
                return poll(lambda: cuda.has_passed_fence(device), _GRACE_SECONDS)
        calling = threading.Event()
        waiter = threading.Thread(target=self._wait, args=(device, calling), name="clearway-wait", daemon=True)
        if not try_to_start(waiter):
            return False
        self._waiters[device] = waiter
        calling.wait()
        waiter.join(_PATIENT_GRACE_SECONDS if patient else _GRACE_SECONDS)
        return not waiter.is_alive()

    def settle(self, device: int) -> None:
        """Return once no thread of ours waits for the device, which a capture on it could not survive."""
        if waiter := self._waiters.get(device):
            waiter.join()

    def _wait(self, device: int, calling: threading.Event) -> None:
        try:
            # A device that has failed is idle, and the program's next call on it reports the failure.
            with contextlib.suppress(driver.DriverError):
                self._driver.synchronize(device, calling.set)
        finally:
            calling.set()
