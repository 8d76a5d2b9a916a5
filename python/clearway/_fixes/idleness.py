"""Finds out whether a device is idle, without waiting for its work.

A look may invalidate a graph capture on that device. Callers look one at a time, on a thread of the program's.
"""

from typing import Any

import torch

from clearway._fixes import driver
from clearway._fixes.patching import Function, Patch
from clearway._fixes.timing import poll
from clearway._native import cuda_has_fences

# Even on an idle device, a fresh fence takes a moment to pass.
_GRACE_SECONDS = 2e-3


class Idleness:
    """Uses a fence over the device where the driver has one, and otherwise asks the streams that it knows."""

    def __init__(self) -> None:
        # By handle. PyTorch's pool is small, and its streams are never destroyed.
        self._streams: dict[int, Any] = {}

    def patches(self) -> list[Patch]:
        """What must be in place for it to know the program's streams."""
        if not torch.version.hip and cuda_has_fences():
            return []
        return [Patch("torch.cuda.streams", "Stream.__new__", self._note, ("cls",))]

    def _note(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        stream = original(*args, **kwargs)
        # One that is named by its id or handle may be another library's, and be destroyed.
        if not kwargs.keys() & {"stream_id", "stream_ptr"}:
            self._streams[stream.cuda_stream] = stream
        return stream

    def is_idle(self, device: int) -> bool:
        """Whether all work queued before this call has ended. One look is outstanding on a device at most."""
        loaded = driver.load()
        if not loaded.has_passed_fence(device):
            return False
        if loaded.record_fence(device):
            return poll(lambda: loaded.has_passed_fence(device), _GRACE_SECONDS)
        known = [stream for stream in list(self._streams.values()) if stream.device_index == device]
        return all(stream.query() for stream in (torch.cuda.default_stream(device), *known))
