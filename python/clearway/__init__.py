"""Clearway as PyTorch's GPU allocator.

Run a program under it with `clearway run train.py`, or call `clearway.install()` before CUDA starts.
"""

from clearway._install import InstallError, install
from clearway._native import VERSION as __version__

__all__ = ["InstallError", "__version__", "install"]
