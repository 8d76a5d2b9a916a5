"""Keeps a compiled graph out of PyTorch's caches if it holds a choice that was not timed.

Later runs would otherwise load the default from there, and never time it.
"""

import weakref
from typing import Any

import torch

from clearway._fixes.patching import Function, Patch, PatchSet

# A backward graph is compiled later than its forward graph, under the same tracing context.
_excluded: weakref.WeakSet[Any] = weakref.WeakSet()


def exclude_current_graph() -> None:
    """Exclude the graph that this thread is compiling, if there is one."""
    if (context := torch._guards.TracingContext.try_get()) is not None:
        _excluded.add(context)


def _save(original: Function, *args: Any, **kwargs: Any) -> None:
    if torch._guards.TracingContext.try_get() not in _excluded:
        original(*args, **kwargs)


GRAPH_CACHES = PatchSet(
    "graph_caches",
    Patch("torch._inductor.codecache", "FxGraphCache._save_graph", _save, ("key",)),
    Patch("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache.save", _save, ("key",)),
)
