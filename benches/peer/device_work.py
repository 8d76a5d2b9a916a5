"""Queues work of a known length, on a GPU or on the stand-in driver."""

import importlib
import time
from collections.abc import Callable

import torch

KeepBusy = Callable[[float], object]


def way_to_keep_busy(device: int) -> KeepBusy:
    """A function that queues so many milliseconds of work on the device's current stream.

    That is a spinning kernel, or the stand-in driver's own model of work, since its kernels take no time.
    """

    def spin(cycles: float) -> None:
        with torch.cuda.device(device):
            torch.cuda._sleep(round(cycles))

    cycles, timings = 100_000_000, []
    for _ in range(3):
        start = time.perf_counter()
        spin(cycles)
        torch.cuda.synchronize(device)
        timings.append((time.perf_counter() - start) * 1e3)
    if min(timings) < 10:  # which would take a clock of 10 GHz
        busy = importlib.import_module("nullgpu").busy
        return lambda ms: busy(device, torch.cuda.current_stream(device).cuda_stream, ms)
    return lambda ms: spin(cycles * ms / min(timings))
