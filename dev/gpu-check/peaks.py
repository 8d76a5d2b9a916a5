"""Runs a script in an empty folder, and then prints as JSON what `clearway plan` would have to predict of it."""

import json
import os
import runpy
import sys
import tempfile

import torch

del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    runpy.run_path(sys.argv[0], run_name="__main__")
    os.chdir("/")
peaks = {
    "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
    "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
}
print("\n" + json.dumps(peaks))
