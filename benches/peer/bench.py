"""Time allocate+free pairs from C++, through whichever allocator PyTorch has installed.

    nullgpu/run python benches/peer/bench.py native expandable pluggable subclass

To time another allocator, install it and call `report`.
"""

import argparse
import ctypes
import importlib
import os
import subprocess
import sys
from collections import defaultdict
from itertools import product
from statistics import median

import peer_build

ALLOCATORS = ("native", "expandable", "pluggable", "subclass", "clearway")
PATTERNS = ("4 KiB", "mixed")
# (threads, devices)
LAYOUTS = {"1 thread": (1, 1), "2 threads, 1 device": (2, 1), "2 threads, 2 devices": (2, 2)}


def install(allocator: str) -> None:
    if allocator == "clearway":
        importlib.import_module("clearway").install()
        return
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
    import torch

    if allocator == "pluggable":
        path = str(peer_build.build("toy_pluggable"))
        plugin = torch.cuda.memory.CUDAPluggableAllocator(path, "toy_alloc", "toy_free")
        torch.cuda.memory.change_current_allocator(plugin)
    elif allocator == "subclass" and peer_build.load("toy_subclass").toy_install():
        raise RuntimeError("CUDA is already initialized")


def report(label: str, pairs: int = 8192, rounds: int = 10, passes: int = 8) -> None:
    """Print nanoseconds per pair, as each thread sees it: the best round, then the median one.

    Each case is measured in several passes, spread over the run, so that a noisy spell cannot cover it.
    """
    import torch

    torch.cuda.init()
    apis = {"allocator": peer_build.load("peer_alloc"), "at::empty": peer_build.load("peer_aten")}
    figures: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    for _, api, pattern, layout in product(range(passes), apis, PATTERNS, LAYOUTS):
        out = (ctypes.c_double * rounds)()
        apis[api].peer_time_pairs(pattern == "mixed", *LAYOUTS[layout], ctypes.c_size_t(pairs), rounds, out)
        figures[api, pattern, layout] += out
        torch.cuda.empty_cache()
    for api, pattern in product(apis, PATTERNS):
        runs = {layout: figures[api, pattern, layout] for layout in LAYOUTS}
        cells = [f"{layout}: {min(run):5.0f} ({median(run):5.0f})" for layout, run in runs.items()]
        print(f"{label:10} {api} {pattern} | " + " | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocators", nargs="+", choices=ALLOCATORS)
    allocators = parser.parse_args().allocators
    if len(allocators) == 1:
        install(allocators[0])
        report(allocators[0])
        return
    for allocator in allocators:  # an allocator can be chosen only once in a process
        subprocess.run([sys.executable, __file__, allocator], check=True)
    get_device = peer_build.load("peer_alloc").peer_time_get_device
    get_device.restype = ctypes.c_double
    print(f"cudaGetDevice: {get_device():.1f} ns")


if __name__ == "__main__":
    main()
