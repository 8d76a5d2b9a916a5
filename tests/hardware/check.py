"""Checks Clearway on this machine's GPUs, and measures it beside PyTorch's allocators.

Exit status: 0 nothing failed, 1 something did, 2 bad usage or no GPU.
"""

import argparse
import io
import json
import os
import signal
import sys
import time
from pathlib import Path

import parts
from children import Failed, lines_of

# Each part, and its share of the time. What one does not use goes to the next.
PARTS = {
    "suite": (parts.suite, 170),
    "doctor": (parts.doctor, 20),
    "training": (parts.training, 90),
    "programs": (parts.programs, 70),
    "ratio": (parts.ratio, 60),
    "convoy": (parts.convoy, 60),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--suite", required=True, help=argparse.SUPPRESS)
    vendors = parser.add_mutually_exclusive_group()
    for vendor in ("cuda", "hip"):
        vendors.add_argument(f"--{vendor}", dest="vendor", action="store_const", const=vendor, help="take this vendor")
    parser.add_argument("--part", action="append", choices=PARTS, help="run only this part; may be repeated")
    parser.add_argument("--against", action="append", choices=parts.PEERS, help="compare only with this allocator")
    parser.add_argument("--seconds", type=int, default=470, help="end within this time (default: %(default)s)")
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the suite's cases that are named so")
    return parser.parse_args()


def find_pytorch(deadline: float) -> parts.PyTorch | str:
    found = json.loads(lines_of([sys.executable, Path(__file__).with_name("machine.py")], deadline, {})[-1])
    return found if isinstance(found, str) else parts.PyTorch(**found)


def run(options: argparse.Namespace) -> dict[str, str]:
    end = time.monotonic() + options.seconds
    names = [name for name in PARTS if name in (options.part or (["suite"] if options.words else PARTS))]
    outcomes = {}
    try:
        pytorch = find_pytorch(end - options.seconds * 0.75)
    except Failed as failure:
        print(failure)
        pytorch, outcomes["pytorch"] = "PyTorch does not work", "FAILED"
    print(pytorch if isinstance(pytorch, str) else pytorch.summary)
    suite = [options.suite, *([f"--{options.vendor}"] if options.vendor else []), *options.words]
    check = parts.Check(suite, options.vendor, options.against or list(parts.PEERS), pytorch)
    for index, name in enumerate(names):
        part, share = PARTS[name]
        print(f"\n== {name}")
        start = time.monotonic()
        try:
            part(check, start + (end - start) * share / sum(PARTS[later][1] for later in names[index:]))
            outcome = "ok"
        except parts.Skipped as reason:
            outcome = f"skipped: {reason}"
        except Failed as failure:
            print(failure)
            outcome = "FAILED"
        outcomes[name] = f"{outcome} ({time.monotonic() - start:.0f} s)"
    return outcomes


def main() -> None:
    options = parse()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the children write to it too
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running child is ended too
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        os.environ.pop(name, None)
    try:
        outcomes = run(options)
    except parts.NoGpu:
        sys.exit(2)
    print()
    for name, outcome in outcomes.items():
        print(f"{name:10}{outcome}")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
