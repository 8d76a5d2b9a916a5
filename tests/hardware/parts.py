"""The parts of the check. Each prints what it measured, and raises `Failed` or `Skipped` unless it passed."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from children import Failed, lines_of, status_of

ROOT = Path(__file__).resolve().parents[2]

# PyTorch's allocators, and the value of PYTORCH_CUDA_ALLOC_CONF for each.
PEERS = {"native": "", "expandable": "expandable_segments:True", "cudaMallocAsync": "backend:cudaMallocAsync"}


class Skipped(Exception):
    """A part of the check does not apply to this machine, and why."""


class NoGpu(Exception):
    """The suite could not start, and has said why."""


@dataclass(frozen=True)
class PyTorch:
    """What `machine.py` found."""

    summary: str
    is_cuda: bool
    computes: bool
    libraries: list[str]


@dataclass(frozen=True)
class Check:
    suite: list[str]
    """The command that runs the conformance suite."""
    vendor: str | None
    peers: Sequence[str]
    pytorch: PyTorch | str
    """Or why there is none that can use a GPU."""

    def needs_pytorch(self) -> PyTorch:
        if isinstance(self.pytorch, str):
            raise Skipped(self.pytorch)
        return self.pytorch

    def libraries(self) -> dict[str, str]:
        """Many machines have the vendor's libraries only in PyTorch's wheels. They need kernels that compute."""
        if isinstance(self.pytorch, str) or not self.pytorch.computes:
            return {}
        folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), *self.pytorch.libraries]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}

    def allocators(self) -> list[str]:
        is_cuda = self.needs_pytorch().is_cuda
        return ["clearway", *(peer for peer in self.peers if is_cuda or peer != "cudaMallocAsync")]


def under(allocator: str, deadline: float, script: str, *arguments: str) -> list[str]:
    launcher = ["-m", "clearway", "run"] if allocator == "clearway" else []
    variables = {"PYTORCH_CUDA_ALLOC_CONF": setting} if (setting := PEERS.get(allocator)) else {}
    return lines_of([sys.executable, *launcher, ROOT / script, *arguments], deadline, variables)


def each_under(allocators: Sequence[str], deadline: float, script: str, *arguments: str) -> Iterator[tuple[str, Any]]:
    """The JSON on the last line of each run. One that fails does not cost the others their figures."""
    failures = []
    for allocator in allocators:
        try:
            yield allocator, json.loads(under(allocator, deadline, script, *arguments)[-1])
        except Failed as failure:
            failures.append(f"under {allocator}, {failure}")
    if failures:
        raise Failed("\n".join(failures))


def suite(check: Check, deadline: float) -> None:
    status = status_of(check.suite, deadline, check.libraries())
    if status == 2:
        raise NoGpu
    if status != 0:
        raise Failed("see the cases marked FAILED or HUNG")


def doctor(check: Check, deadline: float) -> None:
    variables = check.libraries() | ({"CLEARWAY_BACKEND": check.vendor} if check.vendor else {})
    if status := status_of([sys.executable, "-m", "clearway", "doctor"], deadline, variables):
        raise Failed(f"it ended with status {status}")


def require_same(what: str, theirs: Sequence[str], ours: Sequence[str]) -> None:
    for step, (native, clearway) in enumerate(zip_longest(theirs, ours)):
        if native != clearway:
            raise Failed(f"the {what} differ at step {step}:\n  native:   {native}\n  clearway: {clearway}")
    print(f"The {what} are the same in all {len(ours)} steps, with and without Clearway")


def programs(check: Check, deadline: float) -> None:
    check.needs_pytorch()
    theirs, ours = (under(who, deadline, "tests/python/random_program.py") for who in ("native", "clearway"))
    require_same("statistics and errors of random programs", theirs, ours)


def judge_training(runs: dict[str, Any], computes: bool) -> None:
    if (allocator := runs["clearway"]["allocator"]) != "clearway":
        raise Failed(f"under `clearway run` the allocator was {allocator}. `clearway doctor` says why")
    if not computes:
        raise Skipped("kernels compute nothing on this device, so the losses prove nothing")
    losses = [float.fromhex(loss) for loss in runs["native"]["losses"]]
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise Failed(f"the model does not learn under PyTorch's own allocator: its losses are {losses}")
    require_same("bits of the losses", runs["native"]["losses"], runs["clearway"]["losses"])


def training(check: Check, deadline: float) -> None:
    runs = {}
    print(f"{'':16}{'median step':>14}{'all but first':>16}{'peak reserved':>16}{'by the driver':>16}")

    def measure(allocators: Sequence[str]) -> None:
        for allocator, run in each_under(allocators, deadline, "tests/hardware/training.py"):
            runs[allocator] = run
            times = f"{run['step_ms']:11.2f} ms{run['later_steps_ms']:13.0f} ms"
            print(f"{allocator:16}{times}{run['reserved_bytes'] >> 20:12} MiB{run['driver_bytes'] >> 20:12} MiB")

    # The verdict needs only these two, so another that fails or hangs must not cost it.
    others = [allocator for allocator in check.allocators() if allocator not in ("native", "clearway")]
    measure(["native", "clearway"])
    try:
        judge_training(runs, check.needs_pytorch().computes)
    except Skipped:
        measure(others)
        raise
    measure(others)


def ratio(check: Check, deadline: float) -> None:
    if not check.needs_pytorch().is_cuda:
        raise Skipped("its timing loop is written for CUDA")
    print("How many times faster Clearway frees and allocates")
    for peer, ratios in each_under(check.peers, deadline, "benches/peer/ratio.py", "clearway", "--turns", "5"):
        for case, times in ratios.items():
            print(f"{peer:16}{case:30}{times:6.1f}x")


def convoy(check: Check, deadline: float) -> None:
    print("The longest stall of each thread, while one empties the cache beside a device that is busy for 2 s")
    for allocator, stalls in each_under(check.allocators(), deadline, "benches/peer/convoy.py", "--runs", "1"):
        print(f"{allocator:16}" + " | ".join(f"{who}: {ms:.1f} ms" for who, ms in stalls.items()))
