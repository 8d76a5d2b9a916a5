"""Tells from a thread's Python frames what it waits for."""

import ast
import itertools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from clearway._watch import job

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CLEARWAY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MAX_SOURCE_CHARACTERS = 80

# PyTorch's functions that wait, by file and name.
_FUNCTIONS = {
    ("cuda/__init__.py", "synchronize"): ("device", "torch.cuda.synchronize()"),
    ("accelerator/__init__.py", "synchronize"): ("device", "torch.accelerator.synchronize()"),
    ("cuda/memory.py", "empty_cache"): ("memory", "torch.cuda.empty_cache()"),
    ("autograd/graph.py", "_engine_run_backward"): ("library", "backward()"),
}
_DISTRIBUTED = ("distributed/distributed_c10d.py", "distributed/rendezvous.py")
# A method that is written in C++ has no frame, so it is known by the text of its call.
_HOST_READS = {"item", "tolist", "cpu", "nonzero", "synchronize"}
_WORK_WAITS = {"wait", "wait_all", "wait_tensor"}
_IDLE_CALLS = re.compile(r"with|sleep|input|pause|poll|acquire|accept|recv\w*|read\w*|get|waitpid|system")


@dataclass(frozen=True)
class Wait:
    """Where a thread stands.

    Attributes:
        kind: As in the dump.
        function: The function of `torch.distributed` that the program called, if that is where it stands.
        stuck: It has stood there for too long, in what may be a wait for a device or for other ranks.
    """

    ident: int
    thread: str
    kind: str
    what: str
    function: str | None
    seconds: float
    stuck: bool
    stack: list[str]


def describe(frame: FrameType, ident: int, thread: str, seconds: float, *, is_late: bool, is_main: bool) -> Wait:
    frames = list(traceback.walk_stack(frame))
    # The fixes put frames of their own below PyTorch's.
    frames = [(one, line) for one, line in frames if not one.f_code.co_filename.startswith(_CLEARWAY)] or frames
    frame = frames[0][0]
    file, source = _in_pytorch(frame), _source(frame)
    function = None
    takes_part = job.rank() is not None or torch.cuda.is_initialized()
    if known := _FUNCTIONS.get((file, frame.f_code.co_name)):
        kind, what = known
    elif file in _DISTRIBUTED:
        function = [one for one, _ in frames if _in_pytorch(one) in _DISTRIBUTED][-1].f_code.co_name
        kind, what, takes_part = "collective", f"torch.distributed.{function}()", True
    elif file == "cuda/streams.py" and frame.f_code.co_name == "synchronize":
        is_event = getattr(frame.f_code, "co_qualname", "").startswith("Event")
        kind, what = ("event", "Event.synchronize()") if is_event else ("stream", "Stream.synchronize()")
    else:
        kind, what = "unknown", f"`{source[:_MAX_SOURCE_CHARACTERS]}`" if source else f"{frame.f_code.co_name}()"
        path, called = frame.f_code.co_filename, _called(source)
        if (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path) or _IDLE_CALLS.fullmatch(called):
            takes_part = False
        elif called in _HOST_READS and torch.cuda.is_initialized():
            kind = "stream"
        elif called in _WORK_WAITS and job.rank() is not None:
            kind = "collective"
    # Any launch may block, but other threads stand in unknown calls for good reasons.
    stuck = is_late and takes_part and (is_main or kind != "unknown")
    stack = [f"{one.f_code.co_filename}:{line} in {one.f_code.co_name}" for one, line in reversed(frames)]
    return Wait(ident, thread, kind, what, function, seconds, stuck, stack)


def _in_pytorch(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    return path.removeprefix(_TORCH) if path.startswith(_TORCH) else ""


def _called(source: str) -> str:
    """The name of the outermost function in `source`, or `with` where that may be taking a lock."""
    if source.startswith("with "):
        return "with"
    try:
        functions = [node.func for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return ""
    return getattr(functions[0], "attr", getattr(functions[0], "id", "")) if functions else ""


def _source(frame: FrameType) -> str:
    """The expression that the frame is at or, before Python 3.11, its line."""
    path = frame.f_code.co_filename
    positions: Iterable[Any] = getattr(frame.f_code, "co_positions", tuple)()
    position: Any = next(itertools.islice(positions, max(frame.f_lasti, 0) // 2, None), (None,))
    if None in position:
        return linecache.getline(path, frame.f_lineno or 0).partition("  #")[0].strip()
    first, last, start, end = position
    lines = [linecache.getline(path, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return " ".join(b"".join(lines).decode(errors="replace").split())
