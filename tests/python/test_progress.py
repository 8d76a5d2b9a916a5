"""A long read shows a progress bar on a terminal, and on nothing else."""

import os
import pty
import select
import subprocess
import time

import pytest
from conftest import CLEARWAY, ROOT

SAMPLE = (ROOT / "samples/llama_lora_checkpointed.pickle.gz").read_bytes()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_snapshot_shows_a_bar_only_on_a_terminal(is_terminal: bool) -> None:
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    with subprocess.Popen(
        [CLEARWAY, "replay", "/dev/stdin", "--json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        assert process.stdin
        # More than a pipe holds, so the read has begun when this returns. The pause then makes it a long one.
        process.stdin.write(SAMPLE[: len(SAMPLE) // 2])
        time.sleep(0.5)
        output, _ = process.communicate(SAMPLE[len(SAMPLE) // 2 :], timeout=300)
    assert process.returncode == 0 and output.startswith(b"{")
    shown = os.read(ours, 1 << 16) if select.select([ours], [], [], 5 if is_terminal else 0)[0] else b""
    os.close(ours)
    os.close(theirs)
    assert b"Reading" in shown if is_terminal else shown == b""
