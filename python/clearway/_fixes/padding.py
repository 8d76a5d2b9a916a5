"""Runs Inductor's matrix-padding decision on a stream of its own.

The decision makes its own operands, so unlike other tuning it needs nothing from the caller's stream.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from clearway._fixes import driver, timing
from clearway._fixes.autotuners import keep_default
from clearway._fixes.errors import TuningTimeout, warn_once
from clearway._fixes.patching import Function, Patch, PatchSet
from clearway._native import DriverError


class _Thread(threading.local):
    held_writes: list[Callable[[], object]] | None = None


_thread = _Thread()


@functools.cache
def _private_stream(device: int) -> Any:
    # `torch.cuda.Stream()` hands out the same 32 streams in turn, so one of those may carry a collective.
    try:
        return torch.cuda.ExternalStream(driver.load().create_stream(device), device=device)
    except DriverError as error:
        warn_once(f"Clearway times padding on a stream from PyTorch's pool, which others may share: {error}")
        return torch.cuda.Stream(device)


def _decide(original: Function, match: Any, mat1: Any, *args: Any, **kwargs: Any) -> Any:
    # Fake tensors let a program compile for a GPU that the machine lacks.
    if mat1.device.type != "cuda" or not torch.cuda.is_available():
        return original(match, mat1, *args, **kwargs)
    device = torch.cuda.current_device() if mat1.device.index is None else mat1.device.index
    writes: list[Callable[[], object]] = []
    _thread.held_writes = writes
    try:
        with torch.cuda.device(device), torch.cuda.stream(_private_stream(device)), timing.Decision():
            should_pad = original(match, mat1, *args, **kwargs)
    except TuningTimeout as timeout:
        keep_default(timeout)
        return False
    finally:
        _thread.held_writes = None
    for write in writes:
        write()
    return should_pad


def _store_unpadded_time(original: Function, *args: Any, **kwargs: Any) -> None:
    # It is stored between the two timings, and the second may yet be given up.
    if _thread.held_writes is None:
        original(*args, **kwargs)
    else:
        _thread.held_writes.append(functools.partial(original, *args, **kwargs))


PADDING = PatchSet(
    "padding",
    Patch("torch._inductor.fx_passes.pad_mm", "_should_pad", _decide, ("match", "mat1"), since=(2, 11)),
    Patch("torch._inductor.fx_passes.pad_mm", "_should_pad_bench", _decide, ("match", "mat1"), before=(2, 11)),
    Patch("torch._inductor.fx_passes.pad_mm", "set_cached_base_mm_benchmark_time", _store_unpadded_time, ("key",)),
)
