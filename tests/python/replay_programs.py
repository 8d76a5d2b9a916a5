"""Runs seeded programs with pools, graphs and busy streams, under whichever allocator the process has.

nullgpu/run python replay_programs.py record FOLDER SEED...          # writes FOLDER/SEED.pickle
nullgpu/run clearway run replay_programs.py measure SEED[:ROOM]...   # prints each peak, or null for a failure
"""

import contextlib
import ctypes
import functools
import json
import multiprocessing
import random
import sys
import threading

import nullgpu
import torch

MIB = 1 << 20
CUDA, LIBC = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)


class Program:
    def __init__(self, seed, streams, patience):
        self.rng, self.streams, self.patience = random.Random(seed), streams, patience
        self.kept, self.pools, self.graphs, self.shared = [], [], [], torch.cuda.graph_pool_handle()

    def run(self):
        phases = [self.ordinary, self.busy, self.pool, self.graph, self.graph, self.drop_pool, self.empty_cache]
        for _ in range(12):
            self.rng.choice(phases)()

    def block(self):
        return torch.empty(int(2 ** self.rng.uniform(16, 29)), dtype=torch.uint8, device="cuda")

    def churn(self, count):
        live = []
        for _ in range(count):
            live.append(self.block())
            while live and self.rng.random() < 0.4:
                del live[self.rng.randrange(len(live))]
        return live

    def ordinary(self):
        with torch.cuda.stream(self.rng.choice(self.streams)):
            self.kept = self.kept[-3:] + self.churn(30)[:2]

    def busy(self):
        """One stream's work lasts while two others allocate, and a freed block waits for it."""
        worker, *others = self.rng.sample(self.streams, 3)
        with self.working(worker):
            for stream in others * 2:
                with torch.cuda.stream(stream):
                    self.block().record_stream(worker)
                    self.churn(10)

    @contextlib.contextmanager
    def working(self, stream):
        gate = ctypes.create_string_buffer(64)
        LIBC.sem_init(gate, 0, 0)
        assert CUDA.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), LIBC.sem_wait, gate) == 0
        # On a full device an allocator waits for this work, so it must end by itself too.
        timer = threading.Timer(self.patience, LIBC.sem_post, [gate])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            LIBC.sem_post(gate)
            torch.cuda.synchronize()

    def pool(self):
        self.pools.append(pool := torch.cuda.MemPool())
        with torch.cuda.use_mem_pool(pool):
            self.churn(8)

    def drop_pool(self):
        del self.pools[:1]
        self.empty_cache()

    def graph(self):
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, pool=self.rng.choice([None, self.shared])):
            self.block().zero_()
            self.churn(8)

    def empty_cache(self):
        torch.cuda.empty_cache()


def leave_room(room_bytes):
    """Takes the rest of the device, as another process would."""
    address, rest_bytes = ctypes.c_void_p(), torch.cuda.mem_get_info()[0] - room_bytes
    assert CUDA.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(rest_bytes)) == 0


def record(folder, seed, streams):
    torch.cuda.memory._record_memory_history(stacks="python")
    program = Program(int(seed), streams, patience=600)
    program.run()
    torch.cuda.memory._dump_snapshot(f"{folder}/{seed}.pickle")


def measure(case, streams):
    seed, _, room = case.partition(":")
    if room:
        leave_room(int(room))
    try:
        Program(int(seed), streams, patience=0.2 if room else 600).run()
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_reserved()


def run_alone(function, case):
    """Each program gets a process, since an allocator learns from what it has served."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(with_streams, [function, case])


def with_streams(function, case):
    result = function(case, [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()])
    assert nullgpu.counters()["misuses"] == 0
    return result


if sys.argv[1] == "record":
    for seed in sys.argv[3:]:
        run_alone(functools.partial(record, sys.argv[2]), seed)
else:
    print(json.dumps({case: run_alone(measure, case) for case in sys.argv[2:]}))
