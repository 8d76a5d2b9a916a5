"""The driver that PyTorch uses, for the few calls that PyTorch does not offer."""

import functools

import torch

from clearway._native import Driver


@functools.cache
def load() -> Driver:
    """It has PyTorch start the driver first."""
    torch.cuda.init()
    return Driver(is_hip=bool(torch.version.hip))


def devices_in_use() -> list[int]:
    """The devices on which this process has a context. Asking creates none."""
    if not torch.cuda.is_initialized():
        return []
    return [device for device in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(device)]
