"""Records the sample.  nullgpu/run python samples/record.py"""

import gzip
import pickle
import random
import runpy
import sysconfig
from pathlib import Path
from typing import Any

import torch

NAME = "llama_lora_checkpointed"
ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {sysconfig.get_path("purelib"): "site-packages", sysconfig.get_path("stdlib"): "/lib/python", str(ROOT): "."}

Frame = dict[str, Any]


def portable(frame: Frame) -> Frame | None:
    """A Python frame without this machine's folders, or an autograd node. The rest of C++ says little."""
    if frame["name"].startswith("torch::autograd::generated::"):
        return {"filename": "??", "line": 0, "name": frame["name"].partition("(")[0]}
    for folder, stand_in in FOLDERS.items():
        if frame["filename"].startswith(folder) and frame["filename"].endswith(".py"):
            return frame | {"filename": frame["filename"].replace(folder, stand_in, 1).removeprefix("./")}
    return None


def main() -> None:
    workloads = runpy.run_path(str(ROOT / "benches/workloads/record.py"))
    workloads["prepare"]()
    torch.cuda.memory._record_memory_history(context="alloc", stacks="all")
    workloads["WORKLOADS"][NAME](random.Random(NAME))
    snapshot = torch.cuda.memory._snapshot()

    # Equal stacks and frames become one object, which a pickle holds once.
    stacks: dict[tuple[int, ...], list[Frame]] = {}
    frames: dict[int, Frame | None] = {}
    segments = snapshot["segments"]
    for record in [*segments, *(block for each in segments for block in each["blocks"]), *snapshot["device_traces"][0]]:
        key = tuple(map(id, record["frames"]))
        if key not in stacks:
            kept = (frames.setdefault(id(frame), portable(frame)) for frame in record["frames"])
            stacks[key] = [frame for frame in kept if frame]
        record["frames"] = stacks[key]
    (ROOT / f"samples/{NAME}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(snapshot), mtime=0))


main()
