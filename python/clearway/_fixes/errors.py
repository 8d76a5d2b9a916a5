"""How the fixes tell the user of trouble."""

import os
import warnings
import zlib

_WARNED = "_CLEARWAY_WARNED"


class TuningTimeout(TimeoutError):
    """A benchmark gave up, since earlier work on its stream outlasted `CLEARWAY_TUNING_WAIT`.

    PyTorch's and Triton's autotuners keep their default instead, so only a direct call of a benchmark raises it.
    """


def warn_once(message: str) -> None:
    """Warn, unless this process or one that started it has. Workers would otherwise each repeat it."""
    # Later lines may hold what differs between processes, such as the name of a temporary file.
    digest = f"{zlib.crc32(message.splitlines()[0].encode(errors='replace')):08x}"
    given = os.environ.get(_WARNED, "").split()
    if digest not in given:
        os.environ[_WARNED] = " ".join([*given, digest])
        warnings.warn(message, RuntimeWarning, stacklevel=3)
