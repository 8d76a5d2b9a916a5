"""How the fixes tell the user of trouble."""

import os
import warnings
import zlib

_WARNED = "_CLEARWAY_WARNED"
_given: set[str] = set()


class TuningTimeout(TimeoutError):
    """A benchmark gave up, since work on its stream outlasted `CLEARWAY_TUNING_WAIT`.

    PyTorch's and Triton's autotuners keep their default instead, so only a direct call of a benchmark raises it,
    and the timing of a collective.
    """


def warn_once(message: str) -> None:
    """Warn, unless this process has. Only a message's first line counts, so details go on later ones."""
    if (digest := _digest(message)) not in _given:
        _given.add(digest)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_once_per_job(message: str) -> None:
    """Warn about the installation, unless this process or one that started it has. Each worker would repeat it."""
    inherited = os.environ.get(_WARNED, "").split()
    if (digest := _digest(message)) not in inherited:
        os.environ[_WARNED] = " ".join([*inherited, digest])
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _digest(message: str) -> str:
    return f"{zlib.crc32(message.splitlines()[0].encode(errors='replace')):08x}"
