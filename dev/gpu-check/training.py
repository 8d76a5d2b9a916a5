"""Trains a small transformer for some steps, and prints its losses, step time and footprint as JSON.

Every kernel is deterministic, so two runs differ only if an allocator let two tensors share memory. The host stays a
step ahead of the device. Each batch is copied in on a second stream and, unless a graph fixes it, has a length of its
own, so that memory is split, merged and crosses streams.

  fp32     plain attention
  bf16     autocast and flash attention, as in all of the rest
  full     on a device that has little more free than the steps need, with evaluations on the second stream
  graph    each step is one CUDA graph, and the cache is emptied between some
  compile  each block goes through torch.compile
  trees    the blocks go through torch.compile with its CUDA graphs
"""

import argparse
import hashlib
import json
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic products need

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WORDS, LAYERS, BATCH, HEADS = 1024, 4, 16, 8
MIB = 1 << 20

Step = Callable[[Any], Any]


def lengths_of(workload: str, longest: int) -> range:
    if workload in ("graph", "trees"):
        return range(longest, longest + 1)
    # The compiler would start again for a short length, and for a multiple of 8.
    return range(longest // 2 + 1, longest, 2) if workload == "compile" else range(longest // 4, longest + 1)


def batches(steps: int, choices: range) -> list[Any]:
    """Runs of consecutive words, which a model can learn to continue."""
    generator = torch.Generator().manual_seed(1)
    lengths = [choices[at] for at in torch.randint(len(choices), (steps,), generator=generator).tolist()]
    return [(torch.randint(WORDS, (BATCH, 1), generator=generator) + torch.arange(n + 1)) % WORDS for n in lengths]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        q, k, v = self.split(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Trainer:
    def __init__(self, workload: str, device: str, width: int) -> None:
        self.workload, self.device = workload, device
        with torch.device(device):
            blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
            self.model = nn.Sequential(nn.Embedding(WORDS, width), blocks, nn.Linear(width, WORDS))
        if workload == "compile":
            for block in blocks:
                block.compile(fullgraph=True, dynamic=True)
        if workload == "trees":
            self.model[1] = torch.compile(blocks, fullgraph=True, mode="reduce-overhead")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, capturable=workload == "graph")

    def loss(self, batch: Any) -> Any:
        is_narrow = self.workload != "fp32"
        with (
            torch.autocast(self.device, torch.bfloat16, enabled=is_narrow, cache_enabled=False),
            sdpa_kernel(SDPBackend.FLASH_ATTENTION if is_narrow else SDPBackend.MATH),
        ):
            return nn.functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def step(self, batch: Any) -> Any:
        self.optimizer.zero_grad()
        if self.workload == "trees":
            torch.compiler.cudagraph_mark_step_begin()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def weights(self) -> str:
        """A digest of them all, which shows a fault too small to reach a loss."""
        sums = [weights.detach().view(torch.int32).sum().item() for weights in self.model.parameters()]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


class Gpu:
    def __init__(self) -> None:
        self.side = torch.cuda.Stream()
        self.free_at_first = self.least_free = torch.cuda.mem_get_info()[0]
        self.last_step = torch.cuda.Event()

    def upload(self, batch: Any) -> Any:
        with torch.cuda.stream(self.side):
            batch = batch.pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side)
        batch.record_stream(torch.cuda.current_stream())
        return batch

    def aside(self, work: Step, batch: Any) -> Any:
        """Run `work` on the second stream, in order with the first."""
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            result = work(batch)
        torch.cuda.current_stream().wait_stream(self.side)
        return result

    def end_step(self) -> None:
        earlier, self.last_step = self.last_step, torch.cuda.current_stream().record_event()
        earlier.synchronize()
        self.least_free = min(self.least_free, torch.cuda.mem_get_info()[0])

    def footprint(self) -> dict[str, Any]:
        return {
            "allocator": torch.cuda.get_allocator_backend(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
            "driver_bytes": self.free_at_first - self.least_free,
        }


def run_steps(step: Step, data: list[Any], gpu: Gpu | None) -> dict[str, Any]:
    losses, seconds = [], []
    for batch in data:
        start = time.perf_counter()
        losses.append(step(gpu.upload(batch) if gpu else batch))
        if gpu:
            gpu.end_step()
        seconds.append(time.perf_counter() - start)
    bits = [loss.item().hex() for loss in losses]
    return {"losses": bits, "step_ms": median(seconds) * 1e3, "later_steps_ms": sum(seconds[1:]) * 1e3}


def run_as_graph(trainer: Trainer, data: list[Any], gpu: Gpu) -> dict[str, Any]:
    held, graph, replays = data[0].cuda(), torch.cuda.CUDAGraph(), iter(range(len(data)))
    for _ in range(3):
        gpu.aside(trainer.step, held)
    trainer.optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = trainer.step(held)

    def replay(batch: Any) -> Any:
        held.copy_(batch)
        graph.replay()
        if next(replays) % 10 == 5:
            # This would take any of the graph's memory that the allocator had let go of.
            torch.cuda.empty_cache()
            torch.full((256 * MIB,), 255, dtype=torch.uint8, device="cuda")
        return loss.clone()

    return run_steps(replay, data, gpu)


def run_on_a_full_device(trainer: Trainer, data: list[Any], gpu: Gpu, spare_the_device: bool) -> dict[str, Any]:
    def step(batch: Any) -> Any:
        loss = trainer.step(batch)
        return loss + gpu.aside(torch.no_grad()(trainer.loss), batch) if batch.size(1) % 4 == 0 else loss

    # A first pass finds the peak, and loads every kernel while the driver still has room for them.
    earlier = run_steps(step, data, gpu)["losses"]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    room = int(1.03 * torch.cuda.max_memory_allocated()) + 64 * MIB - torch.cuda.memory_reserved()
    ballast = torch.empty(
        0 if spare_the_device else max(torch.cuda.mem_get_info()[0] - room, 0), dtype=torch.uint8, device="cuda"
    )

    # The history shows a page that leaves an address. If it did not go back to the driver, it has moved.
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000)
    figures = run_steps(step, data, gpu)
    snapshot, stats = torch.cuda.memory._snapshot(), torch.cuda.memory_stats()
    events = snapshot["device_traces"][0]
    left = sum(event["size"] for event in events if event["action"] in ("segment_unmap", "segment_free"))
    del ballast
    return figures | {
        "losses": earlier + figures["losses"],
        "moved_bytes": max(left - stats["reserved_bytes.all.freed"], 0),
        "has_pages": any(segment["is_expandable"] for segment in snapshot["segments"]),
        "retries": stats["num_alloc_retries"],
        "least_free_bytes": gpu.least_free,
    }


def train(workload: str, device: str, steps: int, width: int, spare_the_device: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    gpu = Gpu() if device == "cuda" else None
    trainer = Trainer(workload, device, width)
    data = batches(steps, lengths_of(workload, width))
    if gpu and workload == "graph":
        figures = run_as_graph(trainer, data, gpu)
    elif gpu and workload == "full":
        figures = run_on_a_full_device(trainer, data, gpu, spare_the_device)
    else:
        figures = run_steps(trainer.step, data, gpu)
    if workload == "trees" and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError("torch.compile made no CUDA graph")
    return figures | {"weights": trainer.weights()} | (gpu.footprint() if gpu else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=("fp32", "bf16", "full", "graph", "compile", "trees"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--spare-the-device", action="store_true", help="take the steps of `full` without filling it")
    print(json.dumps(train(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
