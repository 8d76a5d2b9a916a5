"""The parts of the check. Each reports what it measured, and raises `Failed` or `Skipped` unless it passed."""

import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from children import Children, Failed, deadlines

ROOT = Path(__file__).resolve().parents[2]

# PyTorch's allocators, and the value of PYTORCH_CUDA_ALLOC_CONF for each.
PEERS = {"native": "", "expandable": "expandable_segments:True", "cudaMallocAsync": "backend:cudaMallocAsync"}

# The workloads of `training.py` and their shares of the time, the most telling first.
WORKLOADS = {"bf16": 4, "full": 3, "graph": 3, "compile": 6, "fp32": 3, "trees": 5}

FEATURES = ("edge", "fork", "green", "cupy", "conditional", "sharing", "gds")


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


@dataclass
class Check:
    children: Children
    suite: list[str]
    """The command that runs the probes and the conformance suite."""
    words: Sequence[str]
    vendor: str | None
    peers: Sequence[str]
    workloads: Sequence[str]
    plan_gpu: str = "h100"
    found: PyTorch | str | None = None
    is_pytorch_broken: bool = False

    def say(self, text: str) -> None:
        self.children.report.say(text)

    def compile_meanwhile(self, deadline: float) -> None:
        """The bridge takes a while to compile, and no GPU. A failure shows again where the bridge is needed."""

        def build() -> None:
            with contextlib.suppress(Failed):
                self.children.run([sys.executable, "-c", "import clearway._bridge as b; b.build()"], deadline, {})

        threading.Thread(target=build, daemon=True).start()

    def pytorch(self, deadline: float) -> PyTorch | str:
        """Or why there is none that can use a GPU. After a timeout, the next part looks again."""
        if self.found is None:
            try:
                found = json.loads(self.under("native", deadline, "dev/gpu-check/machine.py")[-1])
            except Failed as failure:
                if failure.status is None:
                    raise
                self.say(str(failure))
                found, self.is_pytorch_broken = "PyTorch does not work", True
            self.found = found if isinstance(found, str) else PyTorch(**found)
            self.say(self.found if isinstance(self.found, str) else self.found.summary)
        return self.found

    def needs_pytorch(self, deadline: float) -> PyTorch:
        if isinstance(pytorch := self.pytorch(deadline), str):
            raise Skipped(pytorch)
        return pytorch

    def libraries(self, deadline: float) -> dict[str, str]:
        """Many machines have the vendor's libraries only in PyTorch's wheels. They need kernels that compute."""
        try:
            pytorch = self.pytorch((time.monotonic() + deadline) / 2)
        except Failed as failure:
            self.say(str(failure))
            self.found, self.is_pytorch_broken = "PyTorch does not start", True
            return {}
        if isinstance(pytorch, str) or not pytorch.computes:
            return {}
        folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), *pytorch.libraries]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}

    def allocators(self, deadline: float) -> list[str]:
        is_cuda = self.needs_pytorch(deadline).is_cuda
        return ["clearway", *(peer for peer in self.peers if is_cuda or peer != "cudaMallocAsync")]

    def under(self, allocator: str, deadline: float, script: str, *arguments: str) -> list[str]:
        launcher = ["-m", "clearway", "run"] if allocator == "clearway" else []
        variables = {"PYTORCH_CUDA_ALLOC_CONF": setting} if (setting := PEERS.get(allocator)) else {}
        try:
            return self.children.run([sys.executable, *launcher, ROOT / script, *arguments], deadline, variables)
        except Failed as failure:
            raise Failed(f"under {allocator}, {failure}", failure.status) from None

    def figures(self, allocator: str, deadline: float, script: str, *arguments: str) -> Any:
        """The last JSON object that a run printed. A library may print after it."""
        lines = [line for line in self.under(allocator, deadline, script, *arguments) if line.startswith("{")]
        figures = json.loads(lines[-1])
        self.children.report.record(script=script, arguments=arguments, under=allocator, figures=figures)
        return figures


class Tally:
    """The steps of one part. One that fails is reported at once, and does not cost the others."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.passed: list[str] = []
        self.failed: list[str] = []
        self.reasons: list[str] = []

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        try:
            yield
            self.passed.append(name)
        except Skipped as reason:
            self.say(f"skipped {name}: {reason}")
            self.reasons.append(str(reason))
        except Exception as failure:
            self.fail(name, str(failure) if isinstance(failure, Failed) else repr(failure))

    def fail(self, name: str, why: str) -> None:
        self.say(f"FAILED  {name}: {why}")
        self.failed.append(name)

    def conclude(self) -> None:
        if self.failed:
            raise Failed(f"these failed: {', '.join(self.failed)}")
        if not self.passed:
            raise Skipped("; ".join(dict.fromkeys(self.reasons)))


def run_suite(check: Check, deadline: float, arguments: Sequence[str], variables: dict[str, str]) -> None:
    try:
        check.children.run([*check.suite, *arguments], deadline, variables, echo=True)
    except Failed as failure:
        # If PyTorch has a GPU, the fault is the suite's, and the other parts can still run.
        if failure.status == 2 and (check.words or isinstance(check.pytorch(deadline), str)):
            raise NoGpu from None
        raise Failed("see the cases marked FAILED or HUNG") if failure.status == 1 else failure from None


def probes(check: Check, deadline: float) -> None:
    # PyTorch is slow to start, and only ROCm has its driver's library in a wheel.
    is_rocm = check.vendor == "hip" or (check.vendor is None and os.path.exists("/dev/kfd"))
    run_suite(check, deadline, ["probe_"], check.libraries(deadline) if is_rocm else {})


def suite(check: Check, deadline: float) -> None:
    run_suite(check, deadline, check.words or ["--no-probes"], check.libraries(deadline))


def doctor(check: Check, deadline: float) -> None:
    variables = check.libraries(deadline) | ({"CLEARWAY_BACKEND": check.vendor} if check.vendor else {})
    check.children.run([sys.executable, "-m", "clearway", "doctor"], deadline, variables, echo=True)


def difference(theirs: Sequence[str], ours: Sequence[str]) -> str | None:
    for step, (native, clearway) in enumerate(zip_longest(theirs, ours)):
        if native != clearway:
            return f"differ at step {step}:\n  native:   {native}\n  clearway: {clearway}"
    return None


def programs(check: Check, deadline: float) -> None:
    check.needs_pytorch(deadline)
    theirs, ours = (check.under(who, deadline, "tests/python/random_program.py") for who in ("native", "clearway"))
    if where := difference(theirs, ours):
        raise Failed(f"the statistics and errors of random programs {where}")
    check.say(f"The statistics and errors of random programs are the same in all {len(ours)} steps")


def judge_training(ours: Any, native: Any, native_again: Callable[[], Any], computes: bool) -> str:
    """The verdict on a workload that passes."""
    if (allocator := ours["allocator"]) != "clearway":
        raise Failed(f"under `clearway run` the allocator was {allocator}. `clearway doctor` says why")
    if not computes:
        raise Skipped("kernels compute nothing on this device, so the losses prove nothing")
    losses = [float.fromhex(loss) for loss in native["losses"]]
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise Failed(f"the model does not learn under PyTorch's own allocator: its losses are {losses}")

    def bits(run: Any) -> list[str]:
        return [*run["losses"], f"weights {run['weights']}"]

    if where := difference(bits(native), bits(ours)):
        try:
            repeats = bits(native_again()) == bits(native)
        except Failed as failure:
            raise Failed(f"the losses {where}\nA second native run would tell why, but {failure}") from None
        if repeats:
            raise Failed(f"the losses {where}\nPyTorch's allocator repeats its own, so this is Clearway's fault")
        raise Failed(f"the losses {where}\nTwo native runs differ too, so the workload is not deterministic here")
    if ours.get("moved_bytes") == 0:
        if not ours["has_pages"]:
            raise Skipped("the losses are the same, but Clearway runs in segment mode here, where no page moves")
        raise Failed("the losses are the same, but no page moved, so they prove nothing about moves")
    return f"all {len(losses)} losses and the weights are the same, bit for bit, with and without Clearway"


def train_one(check: Check, workload: str, deadline: float, tally: Tally) -> None:
    def run(allocator: str) -> Any:
        # The reference must not run out of memory.
        room = ["--spare-the-device"] if (allocator, workload) == ("native", "full") else []
        run = check.figures(allocator, deadline, "dev/gpu-check/training.py", workload, *room)
        times = f"{run['step_ms']:11.2f} ms{run['later_steps_ms']:13.0f} ms"
        check.say(f"{allocator:16}{times}{run['reserved_bytes'] >> 20:12} MiB{run['driver_bytes'] >> 20:12} MiB")
        if "moved_bytes" in run:
            moved, free = run["moved_bytes"] >> 20, run["least_free_bytes"] >> 20
            check.say(f"{'':16}{moved} MiB moved, {run['retries']} retries, and at the least {free} MiB free")
        return run

    check.say(f"\n{workload:16}{'median step':>14}{'all but first':>16}{'peak reserved':>16}{'by the driver':>16}")
    ours = None
    with tally.step(workload):
        # Clearway goes first, so that the compiler tunes under it. The others then take its choices from the cache.
        try:
            ours = run("clearway")
        except Failed as failure:
            check.say(str(failure))
            run("native")
            raise Failed("it runs under PyTorch's allocator, and not under Clearway") from None
        computes = check.needs_pytorch(deadline).computes
        check.say(f"ok      {workload}: {judge_training(ours, run('native'), lambda: run('native'), computes)}")
    for peer in check.allocators(deadline):
        if ours and (peer == "expandable" or (peer, workload) == ("cudaMallocAsync", "fp32")):
            try:
                check.say(f"A step takes {ours['step_ms'] / run(peer)['step_ms']:.3f} times as long as under {peer}")
            except Failed as failure:
                tally.fail(f"{workload} under {peer}", str(failure))


def training(check: Check, deadline: float) -> None:
    check.needs_pytorch(deadline)
    tally = Tally(check.say)
    for workload, end in deadlines({name: WORKLOADS[name] for name in check.workloads}, deadline):
        train_one(check, workload, end, tally)
    tally.conclude()


def try_feature(check: Check, name: str, deadline: float) -> str:
    """What it found. A failure counts only if PyTorch's own allocator does better."""
    try:
        lines = check.under("clearway", (2 * deadline + time.monotonic()) / 3, "dev/gpu-check/features.py", name)
    except Failed as failure:
        check.say(f"{name} {failure}")
        try:
            check.under("native", deadline, "dev/gpu-check/features.py", name)
        except Failed as natively:
            if natively.status is None:
                raise
            check.say(f"{name} {natively}")
            raise Skipped("it fails without Clearway too") from None
        raise Failed("it works under PyTorch's allocator, and not under Clearway") from None
    if "clearway" not in lines:
        raise Failed("under `clearway run` the allocator was not Clearway. `clearway doctor` says why")
    if reasons := [line.removeprefix("skipped: ") for line in lines if line.startswith("skipped: ")]:
        raise Skipped(reasons[0])
    return "; ".join(line for line in lines if line != "clearway")


def features(check: Check, deadline: float) -> None:
    check.needs_pytorch(deadline)
    tally = Tally(check.say)

    def attempt(name: str) -> None:
        with tally.step(name):
            check.say(f"ok      {name}: {try_feature(check, name, deadline)}")

    with ThreadPoolExecutor(len(FEATURES)) as pool:
        try:
            list(pool.map(attempt, FEATURES))
        except KeyboardInterrupt:
            check.children.end_all()  # or the pool would wait for them
            raise
    tally.conclude()


def ratio(check: Check, deadline: float) -> None:
    if not check.needs_pytorch(deadline).is_cuda:
        raise Skipped("its timing loop is written for CUDA")
    check.say("How many times faster Clearway frees and allocates")
    tally = Tally(check.say)
    for peer in check.peers:
        with tally.step(peer):
            for case, times in check.figures(
                peer, deadline, "benches/peer/ratio.py", "clearway", "--turns", "5"
            ).items():
                check.say(f"{peer:16}{case:30}{times:6.1f}x")
    tally.conclude()


def convoy(check: Check, deadline: float) -> None:
    allocators, tally = check.allocators(deadline), Tally(check.say)
    check.say("The longest stall of each thread, while one empties the cache beside a device that is busy for 2 s")
    for allocator in allocators:
        with tally.step(allocator):
            stalls = check.figures(allocator, deadline, "benches/peer/convoy.py", "--runs", "1")
            check.say(f"{allocator:16}" + " | ".join(f"{who}: {ms:.1f} ms" for who, ms in stalls.items()))
    tally.conclude()


def launches(check: Check, deadline: float) -> None:
    allocators, tally = check.allocators(deadline), Tally(check.say)
    check.say("How long a call takes, and the longest that it stalls another thread's launches on the same device")
    for allocator in (name for name in allocators if name != "cudaMallocAsync"):
        with tally.step(allocator):
            for case, ms in check.figures(allocator, deadline, "benches/peer/launches.py").items():
                check.say(f"{allocator:16}{case:30}{ms['call']:9.1f} ms{ms['stall']:9.1f} ms")
    tally.conclude()


def judge_plan(planned: int, real: int) -> str:
    figures = f"{planned >> 20} MiB planned, {real >> 20} MiB real"
    if abs(planned - real) > max(real // 20, 64 << 20):
        raise Failed(f"{figures}: they differ by more than 5% and 64 MiB")
    return figures


def plan(check: Check, deadline: float) -> None:
    pytorch = check.needs_pytorch(deadline)
    if not (pytorch.is_cuda and pytorch.computes):
        raise Skipped("it needs an NVIDIA GPU that computes")
    tally = Tally(check.say)

    def compare(workload: str) -> None:
        job = [str(ROOT / "dev/gpu-check/training.py"), workload, "--steps", "6"]
        with tally.step(workload):
            real = check.figures("native", deadline, "dev/gpu-check/peaks.py", *job)
            command = [sys.executable, "-m", "clearway", "plan", "--json", "--gpu", check.plan_gpu, *job]
            lines = check.children.run(command, deadline, {})
            planned = json.JSONDecoder().raw_decode("\n".join(lines[lines.index("{") :]))[0]
            for peak, size in real.items():
                check.say(f"ok      {workload} {peak}: {judge_plan(planned[peak], size)}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(compare, ["bf16", "fp32", "graph"]))
    tally.conclude()
