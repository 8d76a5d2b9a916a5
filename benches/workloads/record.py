"""Record PyTorch's allocation history for real models on the null GPU.

Each workload runs twice in a fresh process: under the native allocator, whose
history is kept, and under expandable segments.

    nullgpu/run python record.py --out FOLDER [WORKLOAD...]
"""

import argparse
import gzip
import hashlib
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nullgpu
import torch
import torchvision
import transformers
from torch import Tensor, nn

Workload = Callable[[random.Random], None]
WORKLOADS: dict[str, Workload] = {}
ALLOCATORS = {"native": "expandable_segments:False", "expandable": "expandable_segments:True"}


def workload(function: Workload) -> Workload:
    WORKLOADS[function.__name__] = function
    return function


def build(model_class: Callable[..., nn.Module], *args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Any:
    """Construct a model without storage, then allocate each weight once, as loading a checkpoint does."""
    with torch.device("meta"):
        model = model_class(*args, **kwargs)
    return nn.Module.to(model, dtype).to_empty(device="cuda")


def length(rng: random.Random, median: int, longest: int, multiple: int = 1) -> int:
    """Draw a sequence length from a log-normal distribution."""
    drawn = min(longest, max(8, int(median * rng.lognormvariate(0, 0.6))))
    return -(-drawn // multiple) * multiple


def tokens(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long).cuda()


def autocast() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16)


def update(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def decode(model: Any, batch: int, prompt: int, new_tokens: int) -> None:
    """Prefill, then decode greedily with a KV cache that grows by concatenation."""
    ids, cache = tokens(batch, prompt), None
    for _ in range(new_tokens):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits[:, -1].float().argmax(-1, keepdim=True), output.past_key_values


@workload
def gpt2_variable_length(rng: random.Random) -> None:
    """GPT-2 medium, mixed precision, AdamW; batches of 8 padded to their longest sequence."""
    config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False)
    model = build(transformers.GPT2LMHeadModel, config).train()
    model.tie_weights()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(24):
        ids = tokens(8, max(length(rng, 250, 1024) for _ in range(8)))
        with autocast():
            loss = model(ids, labels=ids).loss
        loss.backward()
        update(model, optimizer)


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device="cuda")
        self.up = nn.Linear(rank, base.out_features, bias=False, device="cuda")

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 2.0


@workload
def llama_lora_checkpointed(rng: random.Random) -> None:
    """Llama 3 8B frozen in bf16, rank-16 adapters, gradient checkpointing, 2 micro-batches a step."""
    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192, use_cache=False
    )
    model = build(transformers.LlamaForCausalLM, config, dtype=torch.bfloat16).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj, 16)
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj, 16)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for _ in range(7):
        for _ in range(2):
            ids = tokens(4, max(length(rng, 700, 4096, multiple=8) for _ in range(4)))
            with autocast():
                loss = model(ids, labels=ids).loss
            loss.backward()
        update(model, optimizer)


@workload
def bert_dynamic_padding(rng: random.Random) -> None:
    """BERT base classification, batches of 32 padded dynamically, with evaluation at batch 128."""
    model = build(transformers.BertForSequenceClassification, transformers.BertConfig())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of(batch: int) -> Tensor:
        shape = batch, max(length(rng, 60, 512) for _ in range(batch))
        with autocast():
            return model(tokens(*shape), attention_mask=tokens(*shape), labels=tokens(batch)).loss

    for _ in range(3):
        model.train()
        for _ in range(18):
            loss_of(32).backward()
            update(model, optimizer)
        model.eval()
        with torch.no_grad():
            for _ in range(4):
                loss_of(128).item()


@workload
def llama_decode(rng: random.Random) -> None:
    """Llama 3.2 1B in bf16 serving five batches, each with a KV cache that grows by one token a step."""
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=2048, num_hidden_layers=16, intermediate_size=8192, num_key_value_heads=8,
        max_position_embeddings=8192,
    )  # fmt: skip
    model = build(transformers.LlamaForCausalLM, config, dtype=torch.bfloat16).eval()
    for batch in (16, 48, 8, 64, 32):
        decode(model, batch, prompt=length(rng, 700, 4096), new_tokens=rng.randint(24, 48))


@workload
def diffusion_resolutions(rng: random.Random) -> None:
    """Stable Diffusion 1.5 UNet and VAE decoder in fp16, at changing resolutions and batch sizes."""
    import diffusers

    unet = build(diffusers.UNet2DConditionModel, cross_attention_dim=768, dtype=torch.float16).eval()
    vae = build(
        diffusers.AutoencoderKL, dtype=torch.float16, block_out_channels=(128, 256, 512, 512), layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
    ).eval()  # fmt: skip
    with torch.no_grad():
        for _ in range(14):
            batch = rng.choice((1, 1, 2, 4))
            height, width = (rng.randrange(512, 1025, 64) // 8 for _ in range(2))
            latents = torch.randn(batch, 4, height, width, device="cuda", dtype=torch.float16)
            text = torch.randn(2 * batch, 77, 768, device="cuda", dtype=torch.float16)
            for timestep in (999, 749, 499, 249):
                plain, guided = unet(torch.cat([latents] * 2), timestep, text).sample.chunk(2)
                latents = latents - 0.25 * (plain + 7.5 * (guided - plain))
            vae.decode(latents / 0.18215).sample.clamp(-1, 1).cpu()


class Experts(nn.Module):
    """Mixtral's loop over experts. The device computes no routing, so the counts are drawn on the host."""

    def __init__(self, config: Any, rng: random.Random) -> None:
        super().__init__()
        hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        self.gate_up = nn.ModuleList(nn.Linear(hidden, 2 * inner, bias=False) for _ in range(count))
        self.down = nn.ModuleList(nn.Linear(inner, hidden, bias=False) for _ in range(count))
        self.rng = rng

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        shares = [self.rng.gammavariate(3, 1) for _ in self.down]
        counts = [min(len(x), int(chosen.numel() * share / sum(shares))) for share in shares]
        order = chosen.flatten().argsort()[: sum(counts)]
        output = torch.zeros_like(x)
        for slots, gate_up, down in zip(order.split(counts), self.gate_up, self.down, strict=False):
            rows = slots // chosen.shape[1]
            gate, up = gate_up(x.index_select(0, rows)).chunk(2, dim=-1)
            result = down(nn.functional.silu(gate) * up) * weights.flatten().index_select(0, slots)[:, None]
            output.index_add_(0, rows, result.to(output.dtype))
        return output


@workload
def moe_varying_experts(rng: random.Random) -> None:
    """An 8-layer Mixtral (8 experts, top 2) trained in bf16 on fixed-size batches; tokens per expert vary."""
    config = transformers.MixtralConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16, use_cache=False
    )

    def make() -> nn.Module:
        model = transformers.MixtralForCausalLM(config)
        for layer in model.model.layers:
            layer.mlp.experts = Experts(config, rng)
        return model

    model = build(make, dtype=torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(24):
        ids = tokens(8, 2048)
        model(ids, labels=ids).loss.backward()
        update(model, optimizer)


@workload
def vit_prefetch_streams(rng: random.Random) -> None:
    """ViT-L/16 training on three streams: input prefetch, compute and gradient exchange, with record_stream."""
    model = build(torchvision.models.vit_l_16).train()
    optimizer = torch.optim.AdamW(model.parameters())
    compute, copy, exchange = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    staging = torch.empty(96, 3, 224, 224, dtype=torch.uint8, pin_memory=True)

    def prefetch() -> Tensor:
        with torch.cuda.stream(copy):
            return staging[: rng.choice((64, 80, 96))].cuda(non_blocking=True).float().div_(255)

    def compress(parameter: Tensor) -> None:
        """The allocations of a bf16 gradient all-reduce, without the collective."""
        exchange.wait_stream(compute)
        with torch.cuda.stream(exchange):
            reduced = parameter.grad.bfloat16()
        parameter.grad.record_stream(exchange)
        compute.wait_stream(exchange)
        parameter.grad.copy_(reduced)
        reduced.record_stream(compute)

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(compress)
    upcoming = prefetch()
    for _ in range(20):
        # The device is slower than the host, so cross-stream frees complete only after the step.
        nullgpu.busy(0, compute.cuda_stream, 1200)
        compute.wait_stream(copy)
        images = upcoming
        images.record_stream(compute)
        upcoming = prefetch()
        with autocast():
            loss = nn.functional.cross_entropy(model(images), torch.zeros(len(images), dtype=torch.long, device="cuda"))
        loss.backward()
        update(model, optimizer)
        loss.item()


def summarize(trace: list[dict[str, Any]]) -> dict[str, Any]:
    """Replay a history, failing if it frees anything that it did not allocate."""
    live: dict[int, int] = {}
    requested = peak = 0
    # The digest ignores order within a run of frees: autocast clears its cache in hash order.
    requests, freed = hashlib.sha256(), []
    for index, event in enumerate(e for e in trace if e["action"] in ("alloc", "free_requested")):
        if event["action"] == "alloc":
            live[event["addr"]] = index
            requested += event["size"]
            peak = max(peak, requested)
            requests.update(f"{sorted(freed)}{event['size']}".encode())
            freed.clear()
        else:
            freed.append(live.pop(event["addr"]))
            requested -= event["size"]
    return {
        "events": len(trace),
        "actions": dict(Counter(event["action"] for event in trace)),
        "streams": len({event["stream"] for event in trace if event["action"] == "alloc"}),
        "peak_live_bytes": peak,
        "requests_sha256": requests.hexdigest()[:16],
    }


def prepare() -> None:
    nullgpu.disable_cudnn()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    # This check reads device values, and zeros would make every batch look packed.
    transformers.masking_utils.find_packed_sequence_indices = lambda _: None


def measure(name: str, keep: Path | None) -> dict[str, Any]:
    """Run one workload in this process, which must not have used CUDA yet."""
    prepare()
    torch.cuda.memory._record_memory_history(context=None, stacks="python")
    WORKLOADS[name](random.Random(name))
    with tempfile.NamedTemporaryFile() as file:
        torch.cuda.memory._dump_snapshot(file.name)
        snapshot = file.read()
    if keep:
        keep.write_bytes(gzip.compress(snapshot, compresslevel=6, mtime=0))

    stats, driver = torch.cuda.memory_stats(), nullgpu.counters()
    result = summarize(pickle.loads(snapshot)["device_traces"][0])
    assert result["actions"]["alloc"] == stats["allocation.all.allocated"], "incomplete history"
    assert driver["peak_bytes_in_use"] == stats["reserved_bytes.all.peak"] and not driver["misuses"]
    return result | {
        "peak_requested_bytes": stats["requested_bytes.all.peak"],
        "peak_allocated_bytes": stats["allocated_bytes.all.peak"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
        "alloc_retries": stats["num_alloc_retries"],
        "driver": driver,
    }


def table(results: dict[str, Any]) -> str:
    rows = [
        "| Workload | Events | Allocations | Peak requested, MiB | Peak reserved, native | Peak reserved, expandable "
        "| Native: malloc / free | Expandable: create+map / set-access / unmap |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, result in results.items():
        native, expandable = result["native"], result["expandable"]
        requested = native["peak_requested_bytes"]
        reserved = " | ".join(
            f"{run['peak_reserved_bytes'] / 2**20:,.0f} ({run['peak_reserved_bytes'] / requested:.2f}x)"
            for run in (native, expandable)
        )
        plain, mapped = native["driver"], expandable["driver"]
        rows.append(
            f"| `{name}` | {native['events']:,} | {native['actions']['alloc']:,} | {requested / 2**20:,.0f} "
            f"| {reserved} | {plain['allocs']} / {plain['frees']} "
            f"| {mapped['maps']} / {mapped['set_accesses']} / {mapped['unmaps']} |"
        )
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--out", type=Path, help="folder for the histories and results.json")
    parser.add_argument("--here", action="store_true", help="run in this process, with the allocator it has")
    parser.add_argument("--no-history", action="store_true", help="with --here: print only the driver's counters")
    args = parser.parse_args()
    names = args.workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if args.here:
        if len(names) != 1:
            parser.error("--here takes one workload")
        if args.no_history:
            prepare()
            WORKLOADS[names[0]](random.Random(names[0]))
            print(json.dumps(nullgpu.counters()))
        else:
            print(json.dumps(measure(names[0], args.out and args.out / f"{names[0]}.pickle.gz")))
        return
    if not args.out:
        parser.error("--out is required")

    args.out.mkdir(parents=True, exist_ok=True)
    index = args.out / "results.json"
    results = json.loads(index.read_text()) if index.exists() else {}
    for name in names:
        results[name] = {}
        for allocator, setting in ALLOCATORS.items():
            keep = ["--out", str(args.out)] if allocator == "native" else []
            output = subprocess.check_output(
                [sys.executable, __file__, "--here", name, *keep],
                env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting},
            )
            results[name][allocator] = json.loads(output.splitlines()[-1])
        if len({run["requests_sha256"] for run in results[name].values()}) != 1:
            print(f"{name}: the two runs made different requests", file=sys.stderr)
        index.write_text(json.dumps(results, indent=1) + "\n")
    print(table({name: results[name] for name in WORKLOADS if name in results}))


if __name__ == "__main__":
    main()
