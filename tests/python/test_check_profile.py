"""`clearway check` on what this release of PyTorch's profiler really writes."""

import gzip
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from conftest import CLEARWAY

PROGRAM = """
import sys, torch
model = torch.nn.Linear(8, 8)
activities = [torch.profiler.ProfilerActivity.CPU]
with torch.profiler.profile(activities=activities, with_stack=True, record_shapes=True, profile_memory=True) as run:
    model(torch.ones(4, 8)).sum().backward()
run.export_chrome_trace(sys.argv[1])
"""


def check(path: Path) -> Any:
    result = subprocess.run([CLEARWAY, "check", path, "--json"], capture_output=True, timeout=60, check=False)
    assert result.returncode in (0, 1), result.stderr
    return json.loads(result.stdout)


def test_real_profile_of_a_cpu_cannot_tell_and_its_stacks_explain_a_planted_wait(tmp_path: Path) -> None:
    script, path = tmp_path / "train.py", tmp_path / "trace.json.gz"
    script.write_text(PROGRAM)
    subprocess.run([sys.executable, script, path], timeout=600, check=True)
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    report = check(path)
    assert (report["verdict"], report["warnings"]) == ("cannot-tell", [])
    assert report["profiles"]["events"] == len(events)
    assert report["profiles"]["memory_events"] == sum(event.get("name") == "[memory]" for event in events) > 0

    operator = next(event for event in events if event.get("name") == "aten::addmm")
    events.append(operator | {"cat": "cuda_runtime", "name": "cudaDeviceSynchronize", "args": {}})
    path.write_text(json.dumps(events))
    [wait] = check(path)["waits"]
    assert wait["operator"] == "aten::addmm"
    assert "train.py(" in wait["python"]
