"""Clearway as PyTorch's GPU allocator.

Run a program under it with `clearway run train.py`, or call `clearway.install()` before CUDA starts.

The names in `__all__` are supported, and the modules beneath are internal. The classes that these functions return
are for reading: they may gain fields, so their constructors are not supported.
"""

from clearway._fixes.errors import TuningTimeout
from clearway._install import InstallError, install, status, uninstall_fixes
from clearway._memory import Budget, Tracker, Trimmed, Usage, budget, scope, track, trim
from clearway._native import VERSION as __version__
from clearway._status import Counters, FixStatus, Status

__all__ = [
    "Budget",
    "Counters",
    "FixStatus",
    "InstallError",
    "Status",
    "Tracker",
    "Trimmed",
    "TuningTimeout",
    "Usage",
    "__version__",
    "budget",
    "install",
    "scope",
    "status",
    "track",
    "trim",
    "uninstall_fixes",
]
