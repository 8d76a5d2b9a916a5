"""What `clearway.status()` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Level = Literal["full", "fixes", "none"]


@dataclass(frozen=True)
class FixStatus:
    """The state of one fix.

    Attributes:
        state: `active`; `waiting` for a module to be imported or a second device to be used; `skipped`, since
            this PyTorch or Triton is not as the fix expects; or `off`.
        reason: Why it is not active.
    """

    state: Literal["active", "waiting", "skipped", "off"]
    reason: str | None = None


@dataclass(frozen=True)
class Counters:
    """What the fixes have done in this process.

    Attributes:
        flushes_deferred: Calls of `empty_cache` that were put off, at the fixes level.
        flushes_completed: Those of them that have since been carried out.
        waits_avoided: Waits for a whole device, during timing, that became waits for one stream.
        waits_made: Times that a tuner or a flush found earlier work in its way, and waited for it.
        timeouts: Times that a tuner gave up.
    """

    flushes_deferred: int = 0
    flushes_completed: int = 0
    waits_avoided: int = 0
    waits_made: int = 0
    timeouts: int = 0


@dataclass(frozen=True)
class Status:
    """What Clearway is doing in this process.

    Attributes:
        level: `full` if Clearway is the allocator, `fixes` if it runs beside PyTorch's, and otherwise `none`.
        fallback_reason: Why the level is lower than the one asked for, if it is.
        fixes: Each fix's state, by name. It is empty until the fixes have been installed.
        counters: What the fixes have done.
    """

    level: Level
    fallback_reason: str | None
    fixes: Mapping[str, FixStatus]
    counters: Counters
