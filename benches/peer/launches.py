"""How long a thread's kernel launches stall, on a device that is never idle, while another thread lets go of memory.

NVIDIA's driver blocks every launch on a device for as long as a free waits for that device. One thread here keeps
200 ms of work queued on a stream of its own. The main thread does one of the things below, and then watches for 1 s.

    nullgpu/run python benches/peer/launches.py
    nullgpu/run clearway run benches/peer/launches.py

The last line gives, as JSON, the milliseconds that each took, and the launching thread's longest stall.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from device_work import KeepBusy, way_to_keep_busy

MIB, LEAD_MS = 1 << 20, 200
Action = Callable[[], object]


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def missing_the_cache() -> Action:
    return lambda: all(block(size * 64 * MIB).numel() for size in range(1, 17))


def dropping_a_graph() -> Action:
    graphs = [torch.cuda.CUDAGraph()]
    block(1).zero_()  # which loads the kernel
    with torch.cuda.graph(graphs[0]):
        [block(32 * MIB).zero_() for _ in range(16)]
    return graphs.clear


def dropping_a_pool() -> Action:
    pools = [torch.cuda.MemPool()]
    with torch.cuda.use_mem_pool(pools[0]):
        [block(32 * MIB) for _ in range(16)]
    return pools.clear


def pinning_rising_sizes() -> Action:
    return lambda: all(torch.empty(n * MIB, dtype=torch.uint8, pin_memory=True).numel() for n in range(18, 33, 4))


def emptying_the_cache() -> Action:
    [block(128 * MIB) for _ in range(16)]
    return torch.cuda.empty_cache


def changing_streams_when_full() -> Action:
    with torch.cuda.stream(torch.cuda.Stream()):
        [block(128 * MIB) for _ in range(16)]
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 64 * MIB) / total)
    return lambda: block(1024 * MIB)


CASES = [
    missing_the_cache,
    dropping_a_graph,
    dropping_a_pool,
    pinning_rising_sizes,
    emptying_the_cache,
    changing_streams_when_full,
]


def launch_until(done: threading.Event, keep_busy: KeepBusy) -> float:
    """The longest that a turn was late, in milliseconds, waiting for the GIL included."""
    pause, busy_until, longest = 0.005, 0.0, 0.0
    with torch.cuda.stream(torch.cuda.Stream()):
        while not done.is_set():
            start = time.perf_counter()
            work = LEAD_MS / 1e3 - max(busy_until - start, 0)
            keep_busy(work * 1e3)
            busy_until = max(busy_until, time.perf_counter()) + work
            time.sleep(pause)
            longest = max(longest, time.perf_counter() - start - pause)
    return longest * 1e3


def measure(action: Action, keep_busy: KeepBusy) -> dict[str, float]:
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        stall = pool.submit(launch_until, done, keep_busy)
        try:
            time.sleep(0.1)
            start = time.perf_counter()
            action()
            took = time.perf_counter() - start
            time.sleep(1)
        finally:
            done.set()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return {"call": round(took * 1e3, 1), "stall": round(stall.result(), 1)}


def main() -> None:
    keep_busy, figures = way_to_keep_busy(0), {}
    for case in CASES:
        name = case.__name__.replace("_", " ")
        figures[name] = measure(case(), keep_busy)
        print("{:28}{call:9.1f} ms, and launches stall for {stall:7.1f} ms".format(name, **figures[name]))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
