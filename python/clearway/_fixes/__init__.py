"""Removes PyTorch's and Triton's known waits for a whole device. `docs/reference/fixes.md` describes each fix.

This module, `counters` and `errors` load without PyTorch. The others import it, but never Inductor or Triton.
"""

from types import MappingProxyType
from typing import Protocol

from clearway._native import Settings
from clearway._status import FixStatus


class Fix(Protocol):
    name: str

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def status(self) -> FixStatus: ...


_fixes: list[Fix] = []
_enabled_at_full: bool | None = None


def enable(settings: Settings, *, full: bool) -> None:
    global _fixes, _enabled_at_full
    if _enabled_at_full is full:
        return
    disable()
    from clearway._fixes import (
        autotuners,
        benchmarks,
        collectives,
        convolution,
        estimates,
        flush,
        graph_caches,
        padding,
        timing,
        workers,
    )

    timing.deadline_seconds = settings.tuning_wait
    if full:
        no_deferral = "Clearway's allocator defers releases itself"
    else:
        no_deferral = "" if settings.context_events else "CLEARWAY_CONTEXT_EVENTS is 0"
    own_wait = 1.0 if settings.empty_cache_wait is None else settings.empty_cache_wait
    # Where two replace the same function, the later one is called first.
    _fixes = [
        convolution.ConvolutionFlush(always=full),
        flush.DeferredFlush(own_wait, off_because=no_deferral),
        timing.STREAM_WAITS,
        benchmarks.INDUCTOR,
        autotuners.KERNELS,
        autotuners.TEMPLATES,
        workers.WORKERS,
        collectives.COLLECTIVES,
        estimates.ESTIMATES,
        padding.PADDING,
        graph_caches.GRAPH_CACHES,
        benchmarks.TRITON,
    ]
    _enabled_at_full = full
    for fix in _fixes:
        fix.start()


def disable() -> None:
    global _enabled_at_full
    _enabled_at_full = None
    for fix in reversed(_fixes):
        fix.stop()


def is_enabled() -> bool:
    return _enabled_at_full is not None


def states() -> MappingProxyType[str, FixStatus]:
    return MappingProxyType({fix.name: fix.status() for fix in _fixes})
