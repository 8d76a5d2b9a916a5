"""Makes Clearway PyTorch's GPU allocator, and has PyTorch's answers about its allocator follow."""

import ctypes
import importlib.util
import os
import signal
import sys
import threading
from typing import Any

import torch

from clearway import _bridge, _native
from clearway._fixes.patching import Function, Patch, PatchSet

# These register, export or count a tensor's memory as one plain allocation. On mapped memory they fail, or slow down
# without a word, and some of their guards look only at the environment.
_NEED_PLAIN_MEMORY = (
    *("comfy_aimdo", "lmcache", "mooncake", "nixl", "nixl_cu12", "nixl_cu13"),
    *("sglang", "torch_memory_saver", "ucxx", "vllm"),
)

_custom_allocators: list[Any] = []


def take_over(settings: _native.Settings) -> bool:
    """Return whether it was in time: PyTorch's own allocator must not have started."""
    # The bridge calls the C ABI, which is in the extension module.
    ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL)
    bridge = _bridge.load()
    if bridge.clearway_bridge_install(ctypes.c_bool(any(map(_is_installed, _NEED_PLAIN_MEMORY)))) != 0:
        return False

    def attach_interrupt_handler() -> None:
        bridge.clearway_bridge_expect_interrupt_handler()
        torch._C._cuda_attach_out_of_memory_observer(_on_interrupt)

    torch.cuda._lazy_call(attach_interrupt_handler)
    _patch_pytorch(bridge)
    if not settings.wants_segments:
        # NCCL's registration of captured buffers mishandles mapped ranges.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    return True


def take_the_name_in(settings: str) -> None:
    """Have `get_allocator_backend` give the name that `settings` imply, for a program that checks they took effect."""
    name = "cudaMallocAsync" if "cudaMallocAsync" in settings else "native"
    PatchSet("backend_name", Patch("torch._C", "_cuda_getAllocatorBackend", lambda _: name)).start()


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _patch_pytorch(bridge: ctypes.CDLL) -> None:
    def ask(function: Any, *arguments: bytes) -> str | None:
        function.restype = ctypes.c_char_p
        answer: bytes | None = function(*arguments)
        return None if answer is None else answer.decode()

    def read(original: Function) -> Any:
        return ask(bridge.clearway_bridge_settings_in_force) or original()

    def change(_: Function, settings: str) -> None:
        if refusal := ask(bridge.clearway_bridge_change_settings, settings.encode()):
            raise RuntimeError(refusal)

    PatchSet(
        "allocator",
        Patch("torch._C", "_cuda_memorySnapshot", _signed),
        Patch("torch._C", "_accelerator_getAllocatorSettings", read, since=(2, 12)),
        Patch("torch._C", "_cuda_cudaCachingAllocator_set_allocator_settings", change, before=(2, 10)),
        Patch("torch._C", "_accelerator_setAllocatorSettings", change, since=(2, 10), before=(2, 11)),
        Patch("torch._C", "_cuda_customAllocator", _keep_alive, before=(2, 11)),
    ).start()


def _signed(original: Function, *arguments: Any) -> Any:
    """`clearway replay` must know whose allocator a snapshot shows."""
    return original(*arguments) | {"clearway_format_version": 1}


def _keep_alive(original: Function, *functions: int) -> Any:
    """These releases give a pool a bare pointer to its allocator, and the pool's memory may go back after the pool."""
    _custom_allocators.append(allocator := original(*functions))
    return allocator


def _on_interrupt(*_: int) -> None:
    """End an allocation's wait after Ctrl-C, unless the program handles that and goes on.

    On the main thread, the program's handler runs as this function is entered. Another thread gives up if the main
    one has ended, or may be waiting for it in a backward pass and so cannot hear the signal.
    """
    is_backward = torch._C._current_graph_task_id() != -1
    is_unhandled = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    # A main thread that has ended counts as alive for as long as it joins the workers of a ThreadPoolExecutor.
    has_ended = getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()
    if (is_backward and is_unhandled) or has_ended:
        raise KeyboardInterrupt
