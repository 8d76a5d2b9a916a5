"""Clearway as PyTorch's GPU allocator.

Run a program under it with `clearway run train.py`, or call `clearway.install()` before CUDA starts.
"""

from clearway._fixes.errors import TuningTimeout
from clearway._install import InstallError, install, status, uninstall_fixes
from clearway._native import VERSION as __version__
from clearway._status import Counters, FixStatus, Status

__all__ = [
    "Counters",
    "FixStatus",
    "InstallError",
    "Status",
    "TuningTimeout",
    "__version__",
    "install",
    "status",
    "uninstall_fixes",
]
