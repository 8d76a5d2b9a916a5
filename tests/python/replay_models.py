"""Gives seeded requests to PyTorch's own allocator and to `clearway replay`, and compares what they reserve.

NULLGPU_MEMORY_MIB=2048 nullgpu/run python tests/python/replay_models.py CLEARWAY FOLDER SEEDS
"""

import collections
import itertools
import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

MIB = 1 << 20
CAPACITY = int(os.environ["NULLGPU_MEMORY_MIB"]) * MIB
POLICIES = {"pytorch": "expandable_segments:False", "pytorch-expandable": "expandable_segments:True"}
SETTINGS = [
    "",
    "max_split_size_mb:40",
    "roundup_power2_divisions:4",
    "max_split_size_mb:24,max_non_split_rounding_mb:64,roundup_power2_divisions:[4:8,16:1,32:2,>:16]",
    "large_segment_size_mb:32",
]
DEFAULTS = "large_segment_size_mb:20,max_non_split_rounding_mb:20"

# A name, with a size and a stream to allocate it, or with a size of 0 to free it.
Request = tuple[int, int, int]


def requests(seed: int, ceiling: int) -> list[Request]:
    """Sizes repeat, so that best fit meets ties. What is live swells and ebbs, and nears the ceiling at the end."""
    rng = random.Random(seed)
    sizes = [int(2 ** rng.uniform(6, 27.5)) for _ in range(60)] + [MIB, MIB + 1, 10 * MIB, 20 * MIB, 40 * MIB]
    live: list[Request] = []
    result = []
    for name in range(1, 2500):
        size = rng.choice(sizes) if rng.random() < 0.7 else int(2 ** rng.uniform(6, 27.5))
        target = ceiling * (0.3 + 0.7 * name / 2500) * (0.4 if name % 400 > 340 else 1)
        while live and (sum(each[1] for each in live) + size > target or rng.random() < 0.3):
            freed, _, stream = live.pop(rng.randrange(len(live)))
            result.append((freed, 0, stream))
        live.append((name, size, int(rng.random() < 0.2)))
        result.append(live[-1])
    return result + [(name, 0, stream) for name, _, stream in live]


def play(steps: list[Request], empties_every: int | None = None) -> dict[str, int | None]:
    """Runs until a request fails, and leaves the allocator empty."""
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.reset_peak_memory_stats()
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    live, failed = {}, None
    for name, size, stream in steps:
        if size == 0:
            torch.cuda.caching_allocator_delete(live.pop(name))
            continue
        if empties_every and name % empties_every == 0:
            torch.cuda.empty_cache()
        try:
            live[name] = torch.cuda.caching_allocator_alloc(size, 0, streams[stream])
        except torch.OutOfMemoryError:
            failed = name
            break
    stats = torch.cuda.memory_stats()
    for address in live.values():
        torch.cuda.caching_allocator_delete(address)
    torch.cuda.empty_cache()
    return {
        "failed": failed,
        "peak": stats["reserved_bytes.all.peak"],
        "reserved": stats["reserved_bytes.all.current"],
        "rounding": stats["allocated_bytes.all.current"] - stats["requested_bytes.all.current"],
        "retries": stats["num_alloc_retries"] - retries,
    }


def replay(path: Path, *options: str) -> Any:
    result = subprocess.run([sys.argv[1], "replay", path, "--json", *options], stdout=subprocess.PIPE, check=False)
    return json.loads(result.stdout)["devices"][0]


def configure(policy: str, settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(DEFAULTS)
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [POLICIES[policy], settings])))


def compare_on_a_full_device(path: Path, seed: int, settings: str, seen: collections.Counter[str]) -> None:
    """The file holds the bare requests, so the models learn nothing from what PyTorch did."""
    steps = requests(seed, CAPACITY * [70, 85, 99][seed % 3] // 100)
    sizes = {name: size for name, size, _ in steps if size}
    events = [
        {"action": "alloc" if size else "free_completed", "addr": name, "size": sizes[name], "stream": stream}
        for name, size, stream in steps
    ]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    models = replay(path, f"--capacity={CAPACITY}", f"--alloc-conf={settings}")["policies"]
    for policy in POLICIES:
        configure(policy, settings)
        real, model = play(steps), models[policy]
        case = (seed, settings, policy, real, model)
        assert model["peak_reserved_bytes"] == real["peak"], case
        assert model.get("fails_at", {}).get("request") == real["failed"], case
        if real["failed"]:
            assert model["breakdown"]["reserved_bytes"] == real["reserved"], case
            assert model["breakdown"]["rounding_bytes"] == real["rounding"], case
        seen[f"{policy} {'failed' if real['failed'] else 'retried' if real['retries'] else 'had room'}"] += 1


def compare_with_a_recording(path: Path, seed: int, settings: str) -> None:
    """The models take their settings from the snapshot, and empty their caches where the program did."""
    for policy in POLICIES:
        configure(policy, settings)
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)
        real = play(requests(seed, CAPACITY // 12), empties_every=100)
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(enabled=None)
        device = replay(path)
        model, recorded = device["policies"][policy], device["recorded_breakdown"]
        case = (seed, settings, policy, real, model, recorded)
        assert real["retries"] == 0, case
        assert model["peak_reserved_bytes"] == device["recorded_peak_reserved_bytes"] == real["peak"], case
        assert model["breakdown"] == recorded, case


def main() -> None:
    torch.cuda.init()
    path, seen = Path(sys.argv[2]) / "snapshot.pickle", collections.Counter[str]()
    for seed, settings in itertools.product(range(int(sys.argv[3])), SETTINGS):
        compare_on_a_full_device(path, seed, settings, seen)
        if seed % 3 == 0:
            compare_with_a_recording(path, seed, settings)
    assert all(seen[f"{policy} {end}"] for policy in POLICIES for end in ["failed", "retried"]), seen
    print("all agree:", dict(seen))


main()
