"""The check for real hardware, on the stand-in driver. clearway-conformance tests the suite that it starts."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from conftest import ROOT, command

HARDWARE = ROOT / "tests/hardware"
sys.path.insert(0, str(HARDWARE))

import parts  # noqa: E402


def gpu_check(*arguments, suite="true", status=0, **variables):
    return command(sys.executable, HARDWARE / "check.py", "--suite", suite, *arguments, status=status, **variables)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_one_gpu_is_measured_beside_the_stream_ordered_allocator():
    chosen = ["--part", "training", "--part", "ratio", "--part", "convoy", "--against", "cudaMallocAsync"]
    report = gpu_check(*chosen, "--seconds", "560", NULLGPU_DEVICES="1")
    for allocator in ("native", "cudaMallocAsync", "clearway"):
        assert re.search(rf"^{allocator} +[\d.]+ ms +\d+ ms +[1-9]\d+ MiB +[1-9]\d+ MiB$", report, re.M), report
    assert len(re.findall(r"^cudaMallocAsync .*thread.* [\d.]+x$", report, re.M)) == 4, report
    assert len(re.findall(r"^\w+ +empty_cache: [\d.]+ ms \| neighbour", report, re.M)) == 2, report
    assert "training  skipped: kernels compute nothing" in report


def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_still_runs(tmp_path):
    suite = script(tmp_path / "suite", f"sleep 600 & echo $! >{tmp_path}/pid; wait")
    (tmp_path / "torch.py").write_text("__version__ = '2'\nclass cuda:\n    is_available = bool\n")
    report = gpu_check(
        "--part", "suite", "--part", "ratio", "--seconds", "8", suite=suite, status=1, PYTHONPATH=tmp_path
    )
    assert "suite had not ended after" in report and "suite     FAILED" in report
    assert "ratio     skipped: PyTorch 2 finds no GPU" in report
    stat = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat")
    assert not os.path.exists(stat) or stat.read_text().split()[2] == "Z"


def test_the_losses_repeat_and_one_changed_bit_fails_the_training():
    arguments = [HARDWARE / "training.py", "--device", "cpu", "--steps", "8", "--width", "32"]
    twice = (
        "import runpy, sys; sys.argv = sys.argv[1:]\nfor _ in 1, 2: runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    output = command(sys.executable, "-c", twice, *arguments)
    native, ours = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    runs = {"native": native, "clearway": ours | {"allocator": "clearway"}}
    parts.judge_training(runs, computes=True)

    ours["losses"][5] = (float.fromhex(ours["losses"][5]) * (1 + 2**-23)).hex()
    with pytest.raises(parts.Failed, match="differ at step 5"):
        parts.judge_training(runs, computes=True)
    native["losses"] = ours["losses"][:] = [float("nan").hex()] * 8
    with pytest.raises(parts.Failed, match="does not learn"):
        parts.judge_training(runs, computes=True)
    with pytest.raises(parts.Failed, match="the allocator was native"):
        parts.judge_training(runs | {"clearway": {"allocator": "native"}}, computes=True)


def test_the_packed_check_runs_elsewhere_with_no_rust_and_no_installed_clearway(tmp_path):
    command(ROOT / "scripts/gpu-check", "--pack", tmp_path / "check.tar.gz")
    command("tar", "-xzf", "check.tar.gz", cwd=tmp_path)
    bundle = tmp_path / "clearway-gpu-check"
    main = bundle / "packages/clearway/__main__.py"
    main.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{main.read_text()}")
    chosen = ["--part", "suite", "--part", "doctor", "--part", "programs", "bytes_survive"]
    path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/bin", "/bin"])
    report = command(bundle / "gpu-check", *chosen, cwd=tmp_path, PATH=path, NULLGPU_REAL_MEMORY="1")
    assert re.findall(r"^(\w+) +ok \(\d+ s\)$", report, re.M) == ["suite", "doctor", "programs"], report
    assert (tmp_path / "ran").exists() and "1 passed, 0 failed" in report, report
