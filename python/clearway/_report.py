"""What `clearway run --report` prints at exit."""

import atexit
import os
import sys
from collections.abc import Callable

from clearway import _memory
from clearway._status import Status

LAUNCHED_PROCESS = "_CLEARWAY_LAUNCHED_PROCESS"
"""Holds the id of the process that `clearway run` became."""


def print_at_exit(status: Callable[[], Status]) -> None:
    atexit.unregister(_print)
    atexit.register(_print, status)


def _print(status: Callable[[], Status]) -> None:
    import torch

    used_a_gpu = torch.cuda.is_initialized()  # false in a forked child, too
    # Data loaders and compile workers have nothing to tell.
    if not used_a_gpu and os.environ.get(LAUNCHED_PROCESS) != str(os.getpid()):
        return
    now = status()
    counted = now.counters
    rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    lines = [f"Clearway report (process {os.getpid()}{rank}, {now.level} level)"]
    if not used_a_gpu:
        lines.append("this process used no GPU")
    else:
        lines += _memory.report_lines() if now.level == "full" else _pytorchs_peaks()
    if now.level != "full":
        lines.append(f"flushes: {counted.flushes_deferred} deferred, {counted.flushes_completed} of them completed")
    lines.append(f"waits: {counted.waits_avoided} avoided, {counted.waits_made} made, {counted.timeouts} timed out")
    if now.fallback_reason:
        lines.append(f"fell back: {now.fallback_reason.splitlines()[0]}")
    lines += [f"skipped {name}: {fix.reason}" for name, fix in now.fixes.items() if fix.state == "skipped"]
    # One write, so that the reports of ranks which end together do not mingle.
    sys.stderr.write("\n  ".join(lines) + "\n")
    sys.stderr.flush()


def _pytorchs_peaks() -> list[str]:
    import torch

    lines = []
    for device in range(torch.cuda.device_count()):
        try:
            allocated, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        except RuntimeError:
            return [f"the {torch.cuda.get_allocator_backend()} allocator keeps no statistics"]
        if reserved:
            lines.append(
                f"cuda:{device}: peak {allocated / 2**20:,.1f} MiB allocated, {reserved / 2**20:,.1f} MiB reserved"
            )
        if retries := torch.cuda.memory_stats(device).get("num_alloc_retries"):
            lines.append(f"cuda:{device}: {retries} flushes on a full device, which wait for it under PyTorch's lock")
    return lines
