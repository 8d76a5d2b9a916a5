"""Gives the timing of collectives a deadline, at which it raises `TuningTimeout`.

There is no default. A rank that went on alone would issue other collectives than those that its peers are timing.
"""

from types import FunctionType
from typing import Any

import torch

from clearway._fixes import timing
from clearway._fixes.patching import Function, Patch, PatchSet

# The first collective waits for the rank that compiles most slowly. The default comes to half of NCCL's timeout.
_DEADLINES = 30


class _Torch:
    """`torch`, but with events whose wait can be replaced. `torch.Event` is written in C++."""

    Event = torch.cuda.Event

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _decide(original: Function, *args: Any, **kwargs: Any) -> Any:
    with timing.Decision(has_default=False, deadlines=_DEADLINES), timing.measurement():
        return original(*args, **kwargs)


def _with_polled_events(original: Function, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(original, FunctionType):
        return original(*args, **kwargs)
    names = original.__globals__ | {"torch": _Torch()}
    copy = FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__)
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy(*args, **kwargs)


def _estimate(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _decide(_with_polled_events, original, *args, **kwargs)


_SELECTION = "torch._inductor.select_algorithm"
_ESTIMATION = "torch._inductor.fx_passes.node_runtime_estimation"

COLLECTIVES = PatchSet(
    "collective_tuning",
    Patch(_SELECTION, "AlgorithmSelectorCache.benchmark_collective_choice", _decide, optional=True),
    Patch(_SELECTION, "AlgorithmSelectorCache._run_collective_benchmark", _with_polled_events, optional=True),
    Patch(_ESTIMATION, "_benchmark_collective_with_cuda_events_impl", _estimate, optional=True),
)
