"""Whole jobs under PyTorch's two allocators and Clearway's, as the Markdown tables of docs/internals/benchmarks.md.

    nullgpu/run python benches/peer/jobs.py FOLDER_OF_RECORDINGS [--steps N] [--tables NAME...]

Each run is a process of its own, in which the requests come from C++.
"""

import argparse
import ctypes
import gzip
import json
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean, median, quantiles

import bench
import peer_build
from synthetic import JOBS, MIB

ALLOCATORS = {"native": "Native", "expandable": "Expandable", "clearway": "Clearway"}
# Microseconds on an H100. A mapping includes setting its access, and a plain allocation counts as one page.
PRICES = {"creates": 19, "maps": 68, "unmaps": 38, "releases": 35, "allocs": 87, "frees": 73}
TURNS = 5

# The size, or 0 for a free; the slot; and the stream.
Request = tuple[int, int, int]
Figures = dict[str, float]


class Driver:
    """Makes requests of the installed allocator, and keeps their times."""

    def __init__(self, allocator: str) -> None:
        bench.install(allocator)
        import nullgpu
        import torch

        torch.empty(0, device="cuda")
        torch.cuda.Stream()
        self.peer, self.counters, self.stats = peer_build.load("peer_alloc"), nullgpu.counters, torch.cuda.memory_stats
        self.peer.peer_replay.restype = ctypes.c_size_t
        self.misses: list[float] = []
        self.nanoseconds = 0.0

    def play(self, requests: list[Request]) -> bool:
        flat = (ctypes.c_uint64 * (3 * len(requests)))(*(number for request in requests for number in request))
        times = (ctypes.c_double * len(requests))()
        played = self.peer.peer_replay(flat, ctypes.c_size_t(len(requests)), times)
        self.misses += [time for time in times if time > 0]
        self.nanoseconds += sum(map(abs, times))
        return bool(played == len(requests))

    def driver_microseconds(self) -> float:
        counters = self.counters(0)
        return float(sum(price * counters[name] for name, price in PRICES.items()))

    def footprint(self) -> float:
        return float(self.counters(0)["peak_bytes_in_use"] / self.stats(0)["requested_bytes.all.peak"])


def requests_of(recording: Path) -> Iterator[Request]:
    streams: dict[int, int] = {}
    with gzip.open(recording) as file:
        events = pickle.load(file)["device_traces"][0]
    for event in events:
        if event["action"] in ("alloc", "free_completed"):
            size = event["size"] if event["action"] == "alloc" else 0
            yield size, event["addr"], streams.setdefault(event["stream"], len(streams))


def run_recording(driver: Driver, recording: Path) -> Figures:
    if not driver.play(list(requests_of(recording))):
        return {}
    return {
        "waits": driver.stats(0)["num_alloc_retries"],
        "own_ms": driver.nanoseconds / 1e6,
        "driver_ms": driver.driver_microseconds() / 1e3,
        "median_us": median(driver.misses) / 1e3,
        "tail_us": quantiles(driver.misses, n=100)[98] / 1e3,
    }


def run_job(driver: Driver, name: str, steps: int) -> Figures:
    import nullgpu

    requests: list[Request] = []
    slots: list[int] = list(range(4096))

    class Tensor:
        def __init__(self, size: int) -> None:
            self.slot = slots.pop()
            requests.append((size, self.slot, 0))

        def __del__(self) -> None:
            requests.append((0, self.slot, 0))
            slots.append(self.slot)

    nullgpu.busy(0, 0, 3_600_000)
    job, before_last_quarter = JOBS[name](Tensor, random.Random(0)), 0.0
    for step in range(steps):
        if step == steps - steps // 4:
            before_last_quarter = driver.driver_microseconds()
        next(job)
        if not driver.play(requests):
            return {}
        requests.clear()
    late = (driver.driver_microseconds() - before_last_quarter) / (steps // 4)
    return {"footprint": driver.footprint(), "late_us": late}


def measure(allocator: str, what: str | Path, steps: int = 0, capacity_mib: int = 81920) -> Figures:
    """It is empty if the run was out of memory."""
    command = [sys.executable, __file__, str(what), "--child", allocator, "--steps", str(steps)]
    env = os.environ | {"NULLGPU_MEMORY_MIB": str(capacity_mib)}
    figures: Figures = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    return figures


def table(first: str, groups: list[str], rows: Iterable[list[str]], columns: Iterable[str] = ALLOCATORS) -> None:
    header = [first, *(ALLOCATORS[name] + group for group in groups for name in columns)]
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def name_of(recording: Path) -> str:
    return f"`{recording.name.removesuffix('.pickle.gz')}`"


def full_devices(recordings: list[Path]) -> None:
    rows, ratios = [], []
    for recording in recordings:
        command = ["clearway", "replay", str(recording), "--fit", "--json"]
        [device] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["devices"]
        requested = device["peak_requested_bytes"]
        fits = {name: policy["fit"]["capacity_bytes"] / requested for name, policy in device["policies"].items()}
        ratios.append([fits[name] for name in ("pytorch", "pytorch-expandable", "clearway")])
        runs = [measure(name, recording, capacity_mib=int(1.03 * requested / MIB)) for name in ALLOCATORS]
        waits = [f"{run['waits']:.0f}" if run else "out of memory" for run in runs]
        rows.append([name_of(recording), *(f"{ratio:.3f}" for ratio in ratios[-1]), *waits])
    rows.append(["Geometric mean", *(f"{geometric_mean(each):.3f}" for each in zip(*ratios, strict=True)), "", "", ""])
    table("Recording", [", fits", ", waits"], rows)


def long_runs(steps: int) -> None:
    def row(job: str) -> list[str]:
        runs = [measure(name, job, steps) for name in ALLOCATORS]
        forms = {"footprint": ".3f", "late_us": ".1f"}
        return [job, *(f"{run[key]:{form}}" if run else "out of memory" for key, form in forms.items() for run in runs)]

    table("Job", [", reserved", ", µs a step"], map(row, JOBS))


def costs(recordings: list[Path]) -> None:
    medians = {}
    for recording in recordings:
        turns = [{name: measure(name, recording) for name in ALLOCATORS} for _ in range(TURNS)]
        medians[name_of(recording)] = {
            (name, key): median(turn[name][key] for turn in turns) for name in ALLOCATORS for key in turns[0][name]
        }

    def rows(keys: list[str], names: Iterable[str], form: str) -> Iterator[list[str]]:
        for recording, figures in medians.items():
            yield [recording, *(f"{figures[name, key]:{form}}" for key in keys for name in names)]

    table("Recording", [", own ms", ", driver ms"], rows(["own_ms", "driver_ms"], ALLOCATORS, ".0f"))
    mapping = ["expandable", "clearway"]
    table("Recording", [", median µs", ", 99th"], rows(["median_us", "tail_us"], mapping, ".1f"), mapping)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--steps", type=int, default=100_000, help="of each long run")
    parser.add_argument("--tables", nargs="+", choices=("full", "long", "cost"), default=("full", "long", "cost"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        driver, what = Driver(options.child), options.recordings
        figures = run_job(driver, str(what), options.steps) if options.steps else run_recording(driver, what)
        print(json.dumps(figures), flush=True)
        # The device is still busy.
        os._exit(0)
    recordings = sorted(options.recordings.glob("*.pickle.gz"))
    if not recordings:
        parser.error(f"{options.recordings} has no *.pickle.gz file")
    if "full" in options.tables:
        full_devices(recordings)
    if "long" in options.tables:
        long_runs(options.steps)
    if "cost" in options.tables:
        costs(recordings)


if __name__ == "__main__":
    main()
