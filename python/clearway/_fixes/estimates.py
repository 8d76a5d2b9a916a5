"""Lets the compiler's estimates of run times fall back from timing to its own models."""

import sys
from typing import Any

from clearway._fixes import timing
from clearway._fixes.autotuners import keep_default
from clearway._fixes.errors import TuningTimeout
from clearway._fixes.patching import Function, Patch, PatchSet

_OVERLAP = "torch._inductor.fx_passes.overlap_scheduling"
_UNTIMED = "a time that was not measured"


def _estimate_for_reordering(original: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        with timing.Decision():
            return original(*args, **kwargs)
    except TuningTimeout as timeout:
        keep_default(timeout)
    return None  # the scheduler then counts operations and bytes


def _estimate_for_overlap(original: Function, node: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        with timing.Decision():
            return original(node, *args, **kwargs)
    except TuningTimeout as timeout:
        if not (model := getattr(sys.modules[_OVERLAP], "estimate_roofline_runtime_ms", None)):
            raise
        keep_default(timeout)
    # With no key this rank would not adopt the median of all ranks, and might order its collectives differently.
    return model(node), _UNTIMED


def _store_for_overlap(original: Function, key: str, *args: Any, **kwargs: Any) -> None:
    if key != _UNTIMED:
        original(key, *args, **kwargs)


def _choose_what_to_recompute(original: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        with timing.Decision():
            return original(*args, **kwargs)
    except TuningTimeout as timeout:
        keep_default(timeout)
    # It starts over, since times and counts of operations cannot be compared.
    with sys.modules["torch._functorch.config"].patch(activation_memory_budget_runtime_estimator="flops"):
        return original(*args, **kwargs)


ESTIMATES = PatchSet(
    "runtime_estimates",
    Patch("torch._functorch.partitioners", "choose_saved_values_set", _choose_what_to_recompute),
    Patch("torch._inductor.scheduler", "maybe_estimate_runtime_benchmark", _estimate_for_reordering, optional=True),
    Patch(_OVERLAP, "benchmark_node_with_cache_key", _estimate_for_overlap, ("n",), optional=True),
    Patch(_OVERLAP, "set_cached_node_time", _store_for_overlap, ("key",), optional=True),
)
