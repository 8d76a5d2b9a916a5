"""Each test runs a program in a process of its own, on the real CUDA build of PyTorch and the stand-in driver."""

import importlib.metadata
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from clearway._bridge import numbers

pytest_plugins = ["pages", "planning"]

ROOT = Path(__file__).resolve().parents[2]
CLEARWAY = str(Path(sys.executable).with_name("clearway"))
TORCH = numbers(importlib.metadata.version("torch"))[:2]


def since(release, reason):
    """Marks a test of what earlier releases of PyTorch lack."""
    return pytest.mark.skipif(release > TORCH, reason=f"this PyTorch has no {reason}")


PRELUDE = """
import contextlib, ctypes, threading, time, nullgpu, pytest, torch
accelerator = torch.accelerator if torch.__version__ >= "2.9" else torch.cuda
MIB, GIB = 1 << 20, 1 << 30
FOR_EVER = 3_600_000  # milliseconds of work: a call that waited for it would time the test out
refusals = 0  # calls of the program's own that it expects the driver to refuse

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

@contextlib.contextmanager
def stuck(stream):
    "Holds up a stream until its block ends. A call that waited for that stream would time the test out."
    libc, cuda, gate = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(64)
    libc.sem_init(gate, 0, 0)
    assert cuda.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate) == 0
    try:
        yield
    finally:
        libc.sem_post(gate)
        stream.synchronize()

def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)
"""

EPILOGUE = """
assert nullgpu.counters()["misuses"] == refusals
"""


def command(*arguments, status=0, cwd=None, **variables):
    """Run a command on the stand-in driver, check its exit status, and return what it wrote."""
    result = subprocess.run(
        [ROOT / "nullgpu/run", *arguments],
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
