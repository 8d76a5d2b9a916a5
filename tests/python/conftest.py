"""Each test runs a program in a process of its own, on the real CUDA build of PyTorch and the stand-in driver."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CLEARWAY = str(Path(sys.executable).with_name("clearway"))

PRELUDE = """
import ctypes, threading, time, nullgpu, pytest, torch
MIB, GIB = 1 << 20, 1 << 30
FOR_EVER = 3_600_000  # milliseconds of work: a call that waited for it would time the test out

def block(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")

def driver(function, *arguments):
    "Calls the driver as another library would. Integers are handles."
    widened = [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*widened) == 0, function

def made_by(function, *arguments):
    made = ctypes.c_void_p()
    driver(function, ctypes.byref(made), *arguments)
    return made.value

def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)
"""

EPILOGUE = """
assert nullgpu.counters()["misuses"] == 0
"""


def command(*arguments, status=0, cwd=None, **variables):
    """Run a command on the stand-in driver, check its exit status, and return what it wrote."""
    result = subprocess.run(
        [ROOT / "tests/nullgpu/run", *arguments],
        env=os.environ | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def run(tmp_path):
    """Run a program under `clearway run`."""

    def run(program, **variables):
        script = tmp_path / "program.py"
        script.write_text(PRELUDE + textwrap.dedent(program) + EPILOGUE)
        return command(CLEARWAY, "run", script, **variables)

    return run
