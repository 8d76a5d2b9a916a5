"""Makes Clearway PyTorch's CUDA allocator."""

import ctypes
import os
import threading
import warnings

from clearway import _bridge, _native


class InstallError(RuntimeError):
    """Clearway could not be installed. PyTorch keeps its own allocator."""


_lock = threading.RLock()


def install(*, allocator: bool = True) -> None:
    """Make Clearway PyTorch's CUDA allocator. Call it before CUDA starts; a second call does nothing.

    The first use with a PyTorch build compiles a small C++ bridge, which takes some seconds and is then
    cached. With a PyTorch that has no GPU support there is nothing to replace, and it only warns.

    Raises:
        InstallError: CUDA has started already, a `CLEARWAY_*` variable is wrong, or the bridge does not build.
    """
    if not allocator:
        raise InstallError("Clearway cannot run beside PyTorch's own allocator yet: leave out allocator=False")
    import torch

    if torch.version.hip:
        raise InstallError("Clearway has no bridge for PyTorch on ROCm yet: run without it")
    if not torch.version.cuda:
        warnings.warn(f"PyTorch {torch.__version__} has no GPU support, so Clearway does nothing", stacklevel=2)
        return
    with _lock:
        try:
            settings = _native.settings()
            library = _bridge.build()
            # The bridge calls the C ABI, which is in the extension module.
            ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL)
            bridge = ctypes.CDLL(str(library))
        except (ValueError, OSError, _bridge.BuildError) as error:
            raise InstallError(str(error)) from error
        if bridge.clearway_bridge_install() != 0:
            raise InstallError(
                "PyTorch has started CUDA already, with its own allocator: call clearway.install() before "
                "anything uses a GPU, or start the program with `clearway run`"
            )
        if settings["CLEARWAY_MEMORY_MODE"] != "segment":
            # NCCL's registration of captured buffers mishandles mapped ranges.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
