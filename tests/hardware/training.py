"""Trains a small transformer for some steps, and prints its losses, step time and footprint as JSON.

Every kernel is deterministic, so two runs differ only if an allocator let two tensors share memory. The length of
the batches varies, and each is copied in on a second stream, so that memory is split, merged and crosses streams.
"""

import argparse
import json
import os
import time
from statistics import median
from typing import Any

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic products need

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WORDS, LAYERS, BATCH = 1024, 4, 16


def batches(steps: int, longest: int) -> list[Any]:
    """Runs of consecutive words, which a model can learn to continue."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(longest // 4, longest + 1, (steps,), generator=generator).tolist()
    return [(torch.randint(WORDS, (BATCH, 1), generator=generator) + torch.arange(n + 1)) % WORDS for n in lengths]


class Gpu:
    def __init__(self) -> None:
        self.side = torch.cuda.Stream()
        self.free_at_first = self.least_free = torch.cuda.mem_get_info()[0]

    def upload(self, batch: Any) -> Any:
        with torch.cuda.stream(self.side):
            batch = batch.pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side)
        batch.record_stream(torch.cuda.current_stream())
        return batch

    def look(self) -> None:
        self.least_free = min(self.least_free, torch.cuda.mem_get_info()[0])

    def footprint(self) -> dict[str, Any]:
        return {
            "allocator": torch.cuda.get_allocator_backend(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
            "driver_bytes": self.free_at_first - self.least_free,
        }


def train(device: str, steps: int, width: int) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    gpu = Gpu() if device == "cuda" else None
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, width), *layers, nn.Linear(width, WORDS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    losses, seconds = [], []
    for batch in batches(steps, longest=width):
        start = time.perf_counter()
        batch = gpu.upload(batch) if gpu else batch
        with sdpa_kernel(SDPBackend.MATH):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
        seconds.append(time.perf_counter() - start)
        if gpu:
            gpu.look()
    figures = {"losses": losses, "step_ms": median(seconds) * 1e3, "later_steps_ms": sum(seconds[1:]) * 1e3}
    return figures | (gpu.footprint() if gpu else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--width", type=int, default=512)
    print(json.dumps(train(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
