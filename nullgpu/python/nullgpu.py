"""The null GPU's counters and time model, for programs started by `run`."""

import ctypes
import os

_lib = ctypes.CDLL("libamdhip64.so.7" if os.environ.get("NULLGPU_VENDOR") == "hip" else "libcuda.so.1")
_lib.nullgpu_counter.argtypes = [ctypes.c_int, ctypes.c_char_p]
_lib.nullgpu_counter.restype = ctypes.c_uint64
_lib.nullgpu_counter_names.restype = ctypes.c_char_p
_lib.nullgpu_busy.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_double]


def counters(device: int = -1) -> dict[str, int]:
    """Return one device's counters, or by default their sums over all devices."""
    names = _lib.nullgpu_counter_names().split()
    values = {name.decode(): _lib.nullgpu_counter(device, name) for name in names}
    if values["allocs"] == 2**64 - 1:
        raise ValueError(f"no device {device}")
    return values


def reset_counters() -> None:
    """Zero the call counts and lower each peak to the bytes now in use."""
    _lib.nullgpu_reset_counters()


def busy(device: int, stream: int, milliseconds: float) -> None:
    """Queue work on a raw stream handle; 0 is the device's default stream."""
    if status := _lib.nullgpu_busy(device, stream, milliseconds):
        raise ValueError(f"nullgpu_busy failed with CUDA error {status}")


def fail(device: int, status: int = 700) -> None:
    """Fail a device for good with a CUDA status, by default an illegal address."""
    if refusal := _lib.nullgpu_fail(device, status):
        raise ValueError(f"nullgpu_fail failed with CUDA error {refusal}")


def disable_cudnn() -> None:
    """Keep PyTorch away from cuDNN, which cannot run on the null GPU."""
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
