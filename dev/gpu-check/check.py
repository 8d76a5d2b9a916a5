"""Checks Clearway on this machine's GPUs, and measures it beside PyTorch's allocators.

Exit status: 0 nothing failed, 1 something did, 2 bad usage or no GPU.
"""

import argparse
import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import parts
from children import Children, Failed, deadlines
from report import Report

# Each part and its share of the time, the most telling first.
PARTS = {
    "probes": (parts.probes, 65),
    "training": (parts.training, 230),
    "features": (parts.features, 40),
    "suite": (parts.suite, 65),
    "doctor": (parts.doctor, 15),
    "programs": (parts.programs, 30),
    "ratio": (parts.ratio, 35),
    "convoy": (parts.convoy, 45),
    "launches": (parts.launches, 40),
    "plan": (parts.plan, 40),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--suite", required=True, help=argparse.SUPPRESS)
    vendors = parser.add_mutually_exclusive_group()
    for vendor in ("cuda", "hip"):
        vendors.add_argument(f"--{vendor}", dest="vendor", action="store_const", const=vendor, help="take this vendor")
    parser.add_argument("--part", action="append", choices=PARTS, help="run only this part; may be repeated")
    parser.add_argument("--against", action="append", choices=parts.PEERS, help="compare only with this allocator")
    parser.add_argument("--workload", action="append", choices=parts.WORKLOADS, help="train only in this way")
    parser.add_argument("--plan-gpu", default="h100", metavar="NAME", help="this card, as `clearway plan` names it")
    parser.add_argument("--seconds", type=int, default=590, help="end within this time (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default=os.environ.get("OUT") or None, help="also write to this folder (default: $OUT)"
    )
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the cases and probes that are named so")
    return parser.parse_args()


def run(options: argparse.Namespace, children: Children, outcomes: dict[str, str]) -> None:
    end, say = time.monotonic() + options.seconds, children.report.say
    names = [name for name in PARTS if name in (options.part or (["suite"] if options.words else PARTS))]
    check = parts.Check(
        children,
        suite=[options.suite, *([f"--{options.vendor}"] if options.vendor else [])],
        words=options.words,
        vendor=options.vendor,
        peers=options.against or list(parts.PEERS),
        workloads=options.workload or list(parts.WORKLOADS),
        plan_gpu=options.plan_gpu,
    )
    if names[0] == "probes" and "training" in names:
        check.compile_meanwhile(end)
    for name, deadline in deadlines({name: PARTS[name][1] for name in names}, end):
        say(f"\n== {name}")
        start = time.monotonic()
        try:
            PARTS[name][0](check, deadline)
            outcome = "ok"
        except parts.NoGpu:
            raise
        except parts.Skipped as reason:
            outcome = f"skipped: {reason}"
        except Exception as failure:  # even a fault of the check's own must not cost the later parts
            say(str(failure) if isinstance(failure, Failed) else traceback.format_exc())
            outcome = "FAILED"
        outcomes[name] = f"{outcome} ({time.monotonic() - start:.0f} s)"
        say(f"-- {name}: {outcomes[name]}")
    if check.is_pytorch_broken:
        outcomes["pytorch"] = "FAILED"


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running children are ended too
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a child's core dump could take minutes
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        os.environ.pop(name, None)
    try:
        report = Report(options.out)
    except OSError as error:
        print(
            f"gpu-check: cannot write to {options.out} ({error.strerror}). Give --out another folder", file=sys.stderr
        )
        sys.exit(2)
    children = Children(report)
    outcomes: dict[str, str] = {}
    try:
        run(options, children, outcomes)
    except parts.NoGpu:
        sys.exit(2)
    finally:
        children.end_all()
        report.say("".join(f"\n{name:10}{outcome}" for name, outcome in outcomes.items()))
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
