"""Chooses the level, and makes Clearway PyTorch's CUDA allocator at the full one."""

import threading

from clearway import _bridge, _fixes, _native
from clearway._fixes import counters
from clearway._fixes.errors import warn_once_per_job
from clearway._status import Level, Status

_TOO_LATE = (
    "PyTorch has started CUDA already, with its own allocator: call clearway.install() before anything uses a GPU, "
    "or start the program with `clearway run`. To keep that allocator, call clearway.install(allocator=False)"
)


class InstallError(RuntimeError):
    """Clearway could not be installed. PyTorch is left as it was."""


_lock = threading.RLock()
_is_allocator = False
_fallback_reason: str | None = None


def install(*, allocator: bool = True) -> None:
    """Make Clearway PyTorch's CUDA allocator, and remove PyTorch's known waits. A second call does nothing.

    Call it before CUDA starts. Unless the package carries its small C++ bridge for this build of PyTorch, the first
    use compiles that, which takes some seconds. Where the bridge cannot be had, it warns and installs the fixes
    alone. With a PyTorch that has no GPU support, it warns and does nothing. `status()` tells which happened.

    Args:
        allocator: With `False`, or under `clearway run --fixes-only`, PyTorch keeps its allocator and only the
            fixes are installed. That needs no compiler, and may be done at any time.

    Raises:
        InstallError: CUDA has started already, or a `CLEARWAY_*` variable is wrong.
    """
    global _is_allocator, _fallback_reason
    import torch

    from clearway import _allocator, _report

    try:
        settings = _native.Settings()
    except ValueError as error:
        raise InstallError(str(error)) from error
    if settings.watch:
        from clearway import _watch

        _watch.start(settings.watch)
    if not (torch.version.cuda or torch.version.hip):
        _fallback_reason = f"PyTorch {torch.__version__} has no GPU support"
        if not settings.watch:
            warn_once_per_job(f"{_fallback_reason}, so Clearway does nothing")
        return
    with _lock:
        if allocator and not settings.fixes_only and not _is_allocator and _fallback_reason is None:
            try:
                if torch.cuda.is_initialized() or not _allocator.take_over(settings):
                    raise InstallError(_TOO_LATE)
                _is_allocator = True
            except (_bridge.BuildError, OSError) as error:
                _fallback_reason = str(error)
                warn_once_per_job(
                    "Clearway runs at the fixes level, with PyTorch's own allocator (--fixes-only or "
                    f"allocator=False chooses that without this warning). The cause: {error}"
                )
        _fixes.enable(settings, full=_is_allocator)
        if settings.report:
            _report.print_at_exit(status)


def uninstall_fixes() -> None:
    """Put back what the fixes replaced in PyTorch and Triton. `install()` applies them again.

    A flush that is still put off is dropped. If Clearway is the allocator it stays so, since tensors live in it.
    """
    with _lock:
        _fixes.disable()


def status() -> Status:
    """Return the level in force, each fix's state, and what the fixes have done. It never waits for a device."""
    level: Level = "full" if _is_allocator else "fixes" if _fixes.is_enabled() else "none"
    return Status(level, _fallback_reason, _fixes.states(), counters.read())
