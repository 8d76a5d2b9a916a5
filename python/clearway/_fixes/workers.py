"""Brings a timeout in one of Inductor's tuning processes or threads back to the decision that asked for the timing.

Inductor would store it as an infinite time for that candidate, and wait without end for a pipelined result. A process
that passes Inductor's own limit is left to Inductor, which drops that one candidate: it is the kernel that hangs.
"""

import sys
from concurrent import futures
from typing import Any

from clearway._fixes import timing
from clearway._fixes.autotuners import default_template, keep_default
from clearway._fixes.errors import TuningTimeout
from clearway._fixes.patching import Function, Patch, PatchSet


def _limit_seconds() -> float:
    """Inductor's own limit for one result. It has room for starting a process, which the deadline has not."""
    return float(sys.modules["torch._inductor.config"].max_autotune_subproc_result_timeout_seconds)


def _no_answer() -> BaseException:
    return timing.give_up(
        f"a tuning process gave no result within Inductor's limit of {_limit_seconds():g} s. "
        "To see what holds it up, turn off autotune_in_subproc and pipeline_max_autotune_gemm"
    )


def _time_candidate(original: Function, *args: Any, **kwargs: Any) -> Any:
    with timing.Decision(), timing.stream_only():
        return original(*args, **kwargs)


def _receive(original: Function, process: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(process, *args, **kwargs)
    except TuningTimeout as timeout:
        if not timing.is_deciding():
            raise
        # Its stream is stuck. The next request starts another process.
        process.kill()
        raise timing.give_up(f"in a tuning process, {timeout}") from None


def _collect(original: Function, cls: Any, choices: Any, inputs_key: str) -> Any:
    jobs = cls.choice_hash_to_future
    keys = [key for choice in choices if (key := cls.get_choice_hash(choice, inputs_key)) in jobs]
    try:
        with timing.Decision():
            # One worker serves all jobs in turn, so any job's end is progress.
            while unfinished := [job for job in list(jobs.values()) if not job.done()]:
                if all(jobs[key].done() for key in keys):
                    break
                if not futures.wait(unfinished, _limit_seconds(), futures.FIRST_COMPLETED).done:
                    raise _no_answer()
            return original(cls, choices, inputs_key)
    except TuningTimeout as timeout:
        keep_default(timeout)
    for key in keys:
        if key in jobs and jobs[key].done() and isinstance(jobs[key].exception(), TuningTimeout):
            del jobs[key]
    return default_template(choices)


def _patch(path: str, replacement: Function, *parameters: str, optional: bool = False) -> Patch:
    return Patch("torch._inductor.autotune_process", path, replacement, parameters, optional)


WORKERS = PatchSet(
    "subprocess_tuning",
    _patch("TuningProcessPool.target", _time_candidate, "self"),
    _patch("TuningProcess.get", _receive, "self"),
    _patch("TuningThreadPool.target", _time_candidate, "self", optional=True),
    _patch("run_autotune_in_subprocess", _time_candidate, optional=True),
    _patch("AsyncAutotuner.get_results", _collect, "cls", "choices", "inputs_key", optional=True),
)
