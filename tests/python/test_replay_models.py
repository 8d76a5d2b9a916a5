"""The models in `clearway replay` do what PyTorch's real allocator does, under its settings and on a full device."""

import sys
from pathlib import Path

from conftest import CLEARWAY, command


def test_models_retrace_the_real_allocator(tmp_path: Path) -> None:
    program = Path(__file__).with_name("replay_models.py")
    output = command(sys.executable, program, CLEARWAY, tmp_path, "3", NULLGPU_MEMORY_MIB="2048")
    assert "all agree" in output
