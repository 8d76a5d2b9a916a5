"""Turns off the flush of every device's cache with which PyTorch ends a convolution algorithm search."""

from typing import Any

import torch

from clearway._fixes import driver
from clearway._fixes.background import Repeater
from clearway._fixes.patching import Function, Patch, PatchSet, skip
from clearway._status import FixStatus

_NEEDED = ("_cuda_get_conv_benchmark_empty_cache", "_cudnn_set_conv_benchmark_empty_cache", "_cuda_hasPrimaryContext")

# PyTorch announces neither a search nor the first use of a device by a bare tensor, so a thread has to look.
_INTERVAL_SECONDS = 0.1


class ConvolutionFlush:
    """With `always` unset, it acts only once a second device is in use: the flush does one device some good."""

    name = "convolution_flush"

    def __init__(self, *, always: bool) -> None:
        self._always = always
        self._status = FixStatus("off", "uninstalled")
        self._turned_off = False
        self._watcher: Repeater | None = None
        self._hooks = PatchSet(
            self.name,
            Patch("torch._C", "_cuda_setDevice", self._choose_device),
            Patch("torch.nn.modules.module", "Module._apply", self._move_module, ("self",)),
        )

    def start(self) -> None:
        if missing := next((name for name in _NEEDED if not hasattr(torch._C, name)), None):
            self._status = skip(self.name, f"there is no torch._C.{missing}")
            return
        self._status = FixStatus("waiting", "no more than one device is in use")
        if not self._look() and not self._always:
            torch.cuda._lazy_call(self._watch)

    def stop(self) -> None:
        self._status = FixStatus("off", "uninstalled")
        self._hooks.stop()
        if self._watcher is not None:
            self._watcher.stop()
        if self._turned_off:
            self._turned_off = False
            torch._C._cudnn_set_conv_benchmark_empty_cache(True)

    def status(self) -> FixStatus:
        self._look()
        return self._status

    def _watch(self) -> None:
        if self._status.state != "off" and torch.cuda.device_count() > 1:
            self._hooks.start()
            self._watcher = Repeater("clearway-devices", self._look, _INTERVAL_SECONDS)

    def _choose_device(self, original: Function, device: int) -> None:
        original(device)
        self._look(device)

    def _move_module(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        moved = original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            self._look()
        return moved

    def _look(self, *chosen: int) -> bool:
        """Turn the flush off if it is time to. Return whether there is nothing left to do."""
        if self._turned_off or self._status.state in ("off", "skipped"):
            return True
        if self._always or len({*driver.devices_in_use(), *chosen}) > 1:
            self._status = FixStatus("active")
            # If it is off already, that may be Inductor, which turns it on again after recording a graph.
            if torch._C._cuda_get_conv_benchmark_empty_cache():
                torch._C._cudnn_set_conv_benchmark_empty_cache(False)
                self._turned_off = True
        return self._turned_off
