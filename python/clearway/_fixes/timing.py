"""Makes timing code wait for its own stream, and start only once that stream has drained.

PyTorch and Triton still do the timing. Within `stream_only()`, their waits for the device become waits for an
event on the current stream. That stream may itself be stuck behind a collective, so `admit()` first polls it up to
a deadline. It does so once for each `Decision`, which is thus timed wholly or not at all.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from clearway._fixes import counters
from clearway._fixes.errors import TuningTimeout, warn_once
from clearway._fixes.patching import Function, Patch, PatchSet

deadline_seconds = 0.0
"""`CLEARWAY_TUNING_WAIT`, as of the installation."""


class _Thread(threading.local):
    decision: "Decision | None" = None
    stream_only = False

    def __init__(self) -> None:
        # By device and stream, the event at which a wait last expired.
        self.stuck: dict[tuple[int, int], Any] = {}


_thread = _Thread()


class Decision:
    """The scope of one choice made by timing.

    Args:
        has_default: Whoever opens it catches `TuningTimeout`, and carries on with a default.
        abandonable: Its work touches nothing of the program's, so it may also be given up part of the way through.
    """

    def __init__(self, *, has_default: bool = True, abandonable: bool = False) -> None:
        self.has_default, self.abandonable = has_default, abandonable

    def __enter__(self) -> None:
        self._outer = _thread.decision
        # Code that is being timed may tune in turn. The work ahead of it is then the timing's own.
        self.admitted: bool = self._outer is not None and self._outer.admitted
        _thread.decision = self

    def __exit__(self, *exception: object) -> None:
        _thread.decision = self._outer


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Ask until the answer is yes or the time is up, with the GIL free in between."""
    end, pause = time.monotonic() + seconds, 50e-6
    while not is_done():
        left = end - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 2, 2e-3)
    return True


def _drains(stream: Any) -> bool:
    key = stream.device_index, stream.cuda_stream
    # A step has many kernels to tune, and one stuck collective should cost them one deadline in all.
    if key in _thread.stuck and not _thread.stuck[key].query():
        return False
    _thread.stuck.pop(key, None)
    event = stream.record_event()
    if poll(event.query, deadline_seconds):
        return True
    _thread.stuck[key] = event
    return False


def _describe_expiry(stream: Any) -> str:
    return (
        f"earlier work on stream {stream.cuda_stream:#x} of cuda:{stream.device_index} has not ended within "
        f"{deadline_seconds:g} s, and may be waiting for another rank"
    )


def _give_up(cause: str) -> TuningTimeout:
    counters.add("timeouts")
    return TuningTimeout(
        f"nothing was timed, since {cause}. Let that work end first, or raise CLEARWAY_TUNING_WAIT to wait longer"
    )


def _called_by_the_compiler() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        is_compiler = module.startswith(("torch._inductor.", "torch._functorch.", "triton.runtime."))
        if is_compiler and module not in ("torch._inductor.runtime.benchmarking", "torch._inductor.utils"):
            return True
        frame = frame.f_back
    return False


def admit() -> None:
    """Return once the current stream has drained, unless the decision in hand is being timed already.

    Raises:
        TuningTimeout: It did not drain by the deadline.
    """
    decision = _thread.decision
    if decision is None or decision.admitted:
        return
    if torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        if torch.cuda.is_current_stream_capturing():
            # Tuning that was given up during a graph's warm-up comes up again during its capture.
            if decision.has_default:
                raise _give_up("the stream is being captured into a graph")
        elif not stream.query():
            counters.add("waits_made")
            if not _drains(stream):
                if decision.has_default or not _called_by_the_compiler():
                    raise _give_up(_describe_expiry(stream))
                # An exception would fail a compilation that PyTorch alone might have finished.
                warn_once(f"Clearway waits on, since this timing has no default: {_describe_expiry(stream)}")
                poll(stream.record_event().query, math.inf)
    decision.admitted = True


@contextlib.contextmanager
def stream_only(wanted: bool = True) -> Iterator[None]:
    """Within it, this thread's waits for the device are waits for its current stream."""
    before, _thread.stream_only = _thread.stream_only, wanted
    try:
        yield
    finally:
        _thread.stream_only = before


@contextlib.contextmanager
def measurement() -> Iterator[None]:
    """The scope of one benchmark, which is a decision of its own if it is part of none."""
    with contextlib.nullcontext() if _thread.decision else Decision(has_default=False):
        admit()
        with stream_only():
            yield


def _synchronize(original: Function) -> None:
    if not _thread.stream_only:
        original()
        return
    counters.add("waits_avoided")
    stream = torch.cuda.current_stream()
    if _thread.decision is None or not _thread.decision.abandonable:
        stream.record_event().synchronize()
    elif not _drains(stream):
        raise _give_up(_describe_expiry(stream))


def _flush(original: Function) -> None:
    # Timing through a CUDA graph empties the caches first, and a free waits for the device.
    if not _thread.stream_only:
        original()


# These lie under `torch.cuda.synchronize` and its like, which others have bound at import and Dynamo knows by identity.
STREAM_WAITS = PatchSet(
    "stream_waits",
    Patch("torch._C", "_cuda_synchronize", _synchronize),
    Patch("torch._C", "_cuda_emptyCache", _flush),
    Patch("torch._C", "_host_emptyCache", _flush, optional=True),
)
