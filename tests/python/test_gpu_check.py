"""The check for real hardware, on the stand-in driver. clearway-conformance tests the suite that it starts."""

import json
import os
import re
import sys
import time
from itertools import product
from pathlib import Path

import pytest
from conftest import CLEARWAY, ROOT, command

HARDWARE = ROOT / "dev/gpu-check"
TRAINING = str(HARDWARE / "training.py")
sys.path.insert(0, str(HARDWARE))

import machine  # noqa: E402
import parts  # noqa: E402
from children import Children  # noqa: E402
from report import Report  # noqa: E402


def gpu_check(*arguments, suite="true", status=0, **variables):
    return command(sys.executable, HARDWARE / "check.py", "--suite", suite, *arguments, status=status, **variables)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_one_gpu_is_measured_beside_the_stream_ordered_allocator(tmp_path):
    chosen = ["--part", "training", "--part", "ratio", "--part", "convoy", "--against", "cudaMallocAsync"]
    report = gpu_check(*chosen, "--workload", "fp32", "--seconds", "560", NULLGPU_DEVICES="1", OUT=tmp_path)
    for allocator in ("native", "cudaMallocAsync", "clearway"):
        assert re.search(rf"^{allocator} +[\d.]+ ms +\d+ ms +[1-9]\d+ MiB +[1-9]\d+ MiB$", report, re.M), report
    assert len(re.findall(r"^cudaMallocAsync .*thread.* [\d.]+x$", report, re.M)) == 4, report
    assert len(re.findall(r"^\w+ +empty_cache: [\d.]+ ms \| neighbour", report, re.M)) == 2, report
    assert "training  skipped: kernels compute nothing" in report
    assert (tmp_path / "report.txt").read_text() == report
    records = [json.loads(line) for line in (tmp_path / "figures.jsonl").read_text().splitlines()]
    assert [len(record["figures"]["losses"]) for record in records[:3]] == [40] * 3


def test_a_plan_that_misses_the_real_peak_fails():
    assert parts.judge_plan(1040 << 20, 1000 << 20) == "1040 MiB planned, 1000 MiB real"
    assert parts.judge_plan(9600 << 20, 10000 << 20)
    with pytest.raises(parts.Failed, match="9400 MiB planned, 10000 MiB real"):
        parts.judge_plan(9400 << 20, 10000 << 20)


def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_still_runs(tmp_path):
    # What it prints must reach the file while it still runs.
    wait_for_it = f"until grep -q 'so far' {tmp_path}/report.txt; do sleep 0.1; done; touch {tmp_path}/seen"
    suite = script(tmp_path / "suite", f"sleep 600 & echo $! >{tmp_path}/pid; echo so far; {wait_for_it}; wait")
    (tmp_path / "torch.py").write_text("__version__ = '2'\nclass cuda:\n    is_available = bool\n")
    report = gpu_check(
        "--part",
        "suite",
        "--part",
        "ratio",
        "--seconds",
        "6",
        "--out",
        tmp_path,
        suite=suite,
        status=1,
        PYTHONPATH=tmp_path,
    )
    assert "had not ended after" in report and (tmp_path / "seen").exists() and "suite     FAILED" in report
    assert "ratio     skipped: PyTorch 2 finds no GPU" in report
    stat = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat")
    assert not os.path.exists(stat) or stat.read_text().split()[2] == "Z"


def in_one_process(*runs, launcher=(), **variables):
    """Starting PyTorch is most of what a run costs on the stand-in."""
    program = f"import runpy, sys\nfor sys.argv in {runs}: runpy.run_path(sys.argv[0], run_name='__main__')"
    output = command(*launcher, sys.executable, "-c", program, **variables)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")], output


def test_the_losses_repeat_and_one_changed_bit_fails_the_training():
    arguments = [TRAINING, "fp32", "--device", "cpu", "--steps", "8", "--width", "32"]
    (native, ours), _ = in_one_process(arguments, arguments)
    ours["allocator"] = "clearway"

    def judge(ours, native=native, again=native):
        return parts.judge_training(ours, native, lambda: again, computes=True)

    assert "all 8 losses and the weights are the same" in judge(ours)
    changed = ours | {"losses": list(ours["losses"])}
    changed["losses"][5] = (float.fromhex(ours["losses"][5]) * (1 + 2**-23)).hex()
    lost = {"losses": [float("nan").hex()] * 8}
    for arguments, verdict in [
        ((changed,), "(?s)differ at step 5.*Clearway's fault"),
        ((changed, native, changed), "(?s)differ at step 5.*not deterministic"),
        ((ours | {"weights": "0"},), "clearway: weights 0"),
        ((ours | lost, native | lost), "does not learn"),
        ((ours | {"allocator": "native"},), "the allocator was native"),
        ((ours | {"moved_bytes": 0, "has_pages": True},), "no page moved"),
    ]:
        with pytest.raises(parts.Failed, match=verdict):
            judge(*arguments)


def test_the_workloads_and_features_run_under_clearway_and_pages_move_on_the_full_device():
    workloads = [[TRAINING, name, "--steps", "12"] for name in ("full", "bf16", "graph")]
    features = [str(HARDWARE / "features.py"), "edge", "fork"]
    runs, output = in_one_process(*workloads, features, launcher=(CLEARWAY, "run", "--"), NULLGPU_DEVICES="1")
    assert [(run["allocator"], len(run["losses"])) for run in runs] == [("clearway", n) for n in (24, 12, 12)]
    assert runs[0]["moved_bytes"] > 0 and runs[0]["has_pages"] and runs[0]["least_free_bytes"] < 1 << 30
    assert re.search(r"read [1-9]\d* tensors that end", output) and "forked another" in output, output
    assert "nullgpu:" not in output, output


class Scripted(parts.Check):
    """A machine whose kernels compute, and on which the runs that are named in `broken` fail."""

    def __init__(self, *broken):
        pytorch = parts.PyTorch("", is_cuda=True, computes=True, libraries=[])
        super().__init__(Children(Report(None)), [], [], None, list(parts.PEERS), list(parts.WORKLOADS))
        self.found = pytorch
        self.broken = broken

    def under(self, allocator, deadline, script, name, *arguments):
        if (allocator, name) in self.broken:
            raise parts.Failed("it broke", 1)
        sizes = dict.fromkeys(["step_ms", "later_steps_ms", "reserved_bytes", "driver_bytes"], 1)
        return [allocator, json.dumps({"allocator": allocator, "losses": ["0x2", "0x1"], "weights": "", **sizes})]


def test_a_failed_run_costs_no_other_its_verdict_and_is_blamed_on_clearway_only_if_native_works(capsys):
    check = Scripted(("clearway", "bf16"), ("expandable", "full"), *product(["clearway", "native"], ["gds"]))
    with pytest.raises(parts.Failed, match=r"these failed: bf16, full under expandable$"):
        parts.training(check, time.monotonic() + 600)
    report = capsys.readouterr().out
    assert re.findall(r"^ok +(\w+)", report, re.M) == list(parts.WORKLOADS)[1:], report
    assert report.count("times as long as under expandable") == len(parts.WORKLOADS) - 2, report

    parts.features(check, time.monotonic() + 600)
    assert "skipped gds: it fails without Clearway too" in capsys.readouterr().out
    with pytest.raises(parts.Failed, match=r"these failed: gds$"):
        parts.features(Scripted(("clearway", "gds")), time.monotonic() + 600)


def test_the_libraries_of_each_kind_of_wheel_are_found(tmp_path):
    folders = [tmp_path / name / "lib" for name in ("_rocm_sdk_core", "_rocm_sdk_libraries_gfx94X", "nvidia/cu13")]
    for folder in folders:
        folder.mkdir(parents=True)
    assert machine.libraries(tmp_path / "torch") == [*map(str, folders), str(tmp_path / "torch/lib")]


def test_the_packed_check_runs_elsewhere_with_no_rust_and_no_installed_clearway(tmp_path):
    command(ROOT / "scripts/gpu-check", "--pack", tmp_path / "check.tar.gz", GPU_CHECK_TEST_BUILD="1")
    command("tar", "-xzf", "check.tar.gz", cwd=tmp_path)
    bundle = tmp_path / "clearway-gpu-check"
    main = bundle / "packages/clearway/__main__.py"
    main.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{main.read_text()}")
    chosen = ["--part", "suite", "--part", "doctor", "--part", "programs", "bytes_survive"]
    path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/bin", "/bin"])
    report = command(bundle / "gpu-check", *chosen, cwd=tmp_path, PATH=path, NULLGPU_REAL_MEMORY="1")
    assert re.findall(r"^(\w+) +ok \(\d+ s\)$", report, re.M) == ["suite", "doctor", "programs"], report
    assert (tmp_path / "ran").exists() and "1 passed, 0 failed" in report, report
