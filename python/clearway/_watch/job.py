"""What `torch.distributed` knows of this process. Nothing here starts CUDA or waits for another rank."""

import contextlib
import json
import sys
from typing import Any, NamedTuple

import torch

from clearway._fixes import driver

HOST_BACKEND = "gloo"

_has_joined = False


class Counters(NamedTuple):
    """The flight recorders' counts for each group."""

    issued: tuple[object, ...] = ()
    completed: tuple[object, ...] = ()


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def rank() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    group = getattr(_world(), "default_pg", None)
    return None if group is None else (group.rank(), group.size())


def group_names() -> tuple[str, ...]:
    return tuple(getattr(_world(), "pg_names", {}).values())


def groups() -> list[dict[str, object]]:
    """The groups that this rank belongs to, with their members."""
    names, members = (dict(getattr(_world(), table, {})) for table in ("pg_names", "pg_group_ranks"))
    return [{"name": name, "members": list(members[group])} for group, name in names.items() if group in members]


def recorders(*, entries: bool) -> dict[str, Any]:
    """Each backend's flight recorder, without its stacks, which take seconds to resolve."""
    global _has_joined
    _has_joined = _has_joined or rank() is not None
    # A recorder reads its settings when it is first used, and the program may have yet to set them.
    if not _has_joined:
        return {}
    # NCCL's recorder queries its entries' events, which must not invalidate another thread's capture.
    if entries and torch.cuda.is_initialized():
        return driver.load().relaxed(lambda: _read_recorders(entries))
    return _read_recorders(entries)


def _read_recorders(entries: bool) -> dict[str, Any]:
    library = getattr(torch._C, "_distributed_c10d", None)
    texts = {}
    if hasattr(library, "_dump_nccl_trace_json"):
        texts["ProcessGroupNCCL"] = torch._C._distributed_c10d._dump_nccl_trace_json(entries)
    if dump := getattr(library, "_dump_fr_trace_json", None):
        texts[HOST_BACKEND] = dump(entries)
        configs = list(getattr(_world(), "pg_backend_config", {}).values())
        for backend in {part.rpartition(":")[2] for config in configs for part in config.split(",")} - {HOST_BACKEND}:
            # Older releases have no recorder for each backend.
            with contextlib.suppress(TypeError):
                texts[backend] = dump(entries, backend=backend)
    read = {backend: json.loads(text.decode(errors="replace")) for backend, text in sorted(texts.items())}
    return {backend: recorder for backend, recorder in read.items() if recorder.get("pg_status")}


def counters() -> Counters:
    every = [status for recorder in recorders(entries=False).values() for status in recorder["pg_status"].values()]
    return Counters(*(tuple(one.get(f"last_{key}_collective") for one in every) for key in ("enqueued", "completed")))
