"""Random programs give the same figures and errors under Clearway as under PyTorch's own allocator."""

import functools
import json
import sys
from pathlib import Path

import pytest
from conftest import CLEARWAY, command

PROGRAM = Path(__file__).with_name("random_program.py")


@functools.cache
def steps(*launcher, **variables):
    output = command(*launcher, PROGRAM, PYTHONWARNINGS="ignore", **variables)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("mode", ["mapped", "segment"])
def test_streams_graphs_and_pools_agree_on_requested_bytes_counts_and_exceptions(mode):
    native = steps(sys.executable)
    for index, (ours, theirs) in enumerate(zip(steps(CLEARWAY, "run", CLEARWAY_MEMORY_MODE=mode), native, strict=True)):
        assert ours == theirs, f"at step {index}"
    assert {step["raised"] for step in native} == {None, "OutOfMemoryError", "RuntimeError"}
