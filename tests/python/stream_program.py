"""Seeded random programs over streams that are named in every way. Each is correct under PyTorch's allocator.

Every block is stamped, and read back some milliseconds later on the stream that stamped it, long after it was
freed. A word is lost if the memory has reached another stream by then.
"""

import contextlib
import ctypes
import json
import random
import sys

import nullgpu
import torch

MIB = 1 << 20
STEPS, SAMPLES = 150, 16
cuda = ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    assert getattr(cuda, function)(*map(ctypes.c_void_p, arguments)) == 0, function


def foreign_stream():
    made = ctypes.c_void_p()
    call("cuStreamCreate", ctypes.addressof(made), 1)
    return made.value


class Program:
    def __init__(self, seed, trims):
        self.draw, self.trims = random.Random(seed), trims
        own = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        by_handle = [torch.cuda.ExternalStream(stream.cuda_stream) for stream in own[1:]]
        self.streams = [*own, *by_handle, torch.cuda.ExternalStream(foreign_stream())]
        self.unseen = foreign_stream()
        # The handles that must not allocate until the unseen stream has been waited for.
        self.held_back = set()
        self.read = torch.zeros(STEPS, SAMPLES, dtype=torch.uint8).pin_memory()
        self.stamps = {}

    def stamp(self, step, address, size, handle):
        self.stamps[step] = step % 255 + 1
        places = [address + (size - 1) * sample // (SAMPLES - 1) for sample in range(SAMPLES)]
        for place in places:
            call("cuMemsetD8Async", place, self.stamps[step], 1, handle)
        nullgpu.busy(0, handle, self.draw.uniform(0, 12))
        for sample, place in enumerate(places):
            call("cuMemcpyDtoHAsync_v2", self.read[step].data_ptr() + sample, place, 1, handle)

    @contextlib.contextmanager
    def block(self, stream, size, is_raw):
        if is_raw:
            address = torch.cuda.caching_allocator_alloc(size, stream=stream.cuda_stream)
            yield address, None
            torch.cuda.caching_allocator_delete(address)
        else:
            with torch.cuda.stream(stream):
                tensor = torch.empty(size, dtype=torch.uint8, device=0)
            yield tensor.data_ptr(), tensor

    def step(self, step):
        stream, size = self.draw.choice(self.streams), self.draw.choice([4, 8, 16, 24]) * MIB
        use = self.draw.choice(["own", "own", "raw", "recorded", "unseen"])
        other, user = self.draw.choice(self.streams), stream.cuda_stream
        if user in self.held_back:
            call("cuStreamSynchronize", self.unseen)
            self.held_back.clear()
        with self.block(stream, size, use == "raw") as (address, tensor):
            if use in ("recorded", "unseen"):
                # The memory's last owner may still be at work on its own stream.
                stream.synchronize()
            if use == "recorded":
                tensor.record_stream(other)
                user = other.cuda_stream
            if use == "unseen":
                self.held_back.add(user)
                user = self.unseen
            self.stamp(step, address, size, user)
        del tensor
        if self.trims and self.draw.random() < 0.03:
            torch.cuda.empty_cache()

    def lost_words(self):
        for step in range(STEPS):
            self.step(step)
        for handle in [self.unseen, *(stream.cuda_stream for stream in self.streams)]:
            call("cuStreamSynchronize", handle)
        return sum(int((self.read[step] != stamp).sum()) for step, stamp in self.stamps.items())


if __name__ == "__main__":
    lost = [Program(seed, trims="--no-trims" not in sys.argv).lost_words() for seed in range(int(sys.argv[1]))]
    print(json.dumps({"lost": lost, "waits": torch.cuda.memory_stats()["num_alloc_retries"], **nullgpu.counters()}))
