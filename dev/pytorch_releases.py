"""The releases of PyTorch on the package index, and their headers, for the scripts that build or test against them."""

import fcntl
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "clearway/pytorch"
BRIDGE = runpy.run_path(str(ROOT / "python/clearway/_bridge.py"))
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

CUDA_12_HEADERS = "nvidia-cuda-runtime-cu12==12.8.90"
CUDA_13_HEADERS = "nvidia-cuda-runtime==13.0.*"
# The first release with builds for CUDA 13.
OLDEST_ON_CUDA_13 = (2, 9)

HIPIFY = """
import sys
sys.path.insert(0, "torch/utils")
from hipify.hipify_python import hipify
hipify(sys.argv[1], output_directory=sys.argv[1], includes=[sys.argv[1] + "/c10/cuda/*"], show_progress=False)
"""


def fail(message: str) -> NoReturn:
    print(f"{Path(sys.argv[0]).name}: {message}", file=sys.stderr)
    sys.exit(2)


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    """Run a step that prepares a check, and return its output."""
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        fail(f"`{' '.join(map(str, command))}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def releases() -> list[str]:
    """Every release from the oldest that is supported, in order."""
    listed = re.search(r"Available versions: (.*)", run(*PIP, "index", "versions", "torch"))
    versions = sorted(listed[1].split(", ") if listed else [], key=BRIDGE["numbers"])
    versions = [version for version in versions if BRIDGE["numbers"](version) >= BRIDGE["OLDEST"]]
    if not versions:
        fail(f"the package index has no supported PyTorch for {sys.executable}. Use Python 3.10 or later on Linux")
    return versions


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def unpack(requirement: str, site: Path, wanted: str, *options: str) -> None:
    """Download wheels, and keep only the files whose paths match `wanted`."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        run(*PIP, "download", "--no-cache-dir", "--only-binary=:all:", "--dest", folder, *options, requirement)
        for path in Path(folder).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(site, [name for name in wheel.namelist() if re.match(wanted, name)])


def pinned(site: Path, package: str) -> str:
    """The versions of a dependency that the wheel in `site` accepts, such as `==3.6.0`."""
    metadata = next(site.glob("torch-*.dist-info/METADATA"))
    found = re.search(rf"^Requires-Dist: {package}(?:\[.*?\])?([=~<>][^;\n]+)", metadata.read_text(), re.MULTILINE)
    return found[1] if found else fail(f"{metadata} asks for no {package}. Use an index with Linux CUDA wheels")


def headers(version: str) -> Path:
    """A folder laid out like site-packages, with the headers of PyTorch and of its dependencies."""
    site = CACHE / f"headers-{version}"
    with locked(site):
        if not (site / ".complete").exists():
            shutil.rmtree(site, ignore_errors=True)
            wanted = r"torch/(include/(?!ATen/ops/)|utils/hipify/|version\.py)|torch-.*/METADATA"
            unpack(f"torch=={version}", site, wanted, "--no-deps")
            unpack(f"triton{pinned(site, 'triton')}", site, r"triton/backends/\w+/include/", "--no-deps")
            for runtime in (CUDA_12_HEADERS, CUDA_13_HEADERS):
                unpack(runtime, site, r"nvidia/\w+/include/")
            run(sys.executable, "-c", HIPIFY, site / "torch/include", cwd=site)
            (site / ".complete").touch()
    return site


def cuda_builds(version: str) -> list[Any]:
    """A release's builds for each major version of CUDA, as far as its headers go."""
    root = headers(version) / "torch"
    commit = runpy.run_path(str(root / "version.py"))["git_version"]
    runtimes = ("12.8", "13.0") if BRIDGE["numbers"](version) >= OLDEST_ON_CUDA_13 else ("12.8",)
    return [BRIDGE["Wheel"](root, version, runtime, commit=commit) for runtime in runtimes]


@contextmanager
def built_package() -> Iterator[Path]:
    """Clearway's wheel."""
    with tempfile.TemporaryDirectory() as folder:
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        yield next(Path(folder).glob("*.whl"))


def environment(version: str, *packages: str | Path) -> tuple[Path, dict[str, str]]:
    """A Python with this PyTorch, the tests' pinned packages and these, and the variables to run it with."""
    pins = (ROOT / "tests/python/requirements.txt").read_text().split()
    if f"torch=={version}" not in pins:
        # Each torchvision belongs to one PyTorch, and pip finds which.
        pins = [pin for pin in pins if not pin.startswith("torch")] + [f"torch=={version}", "torchvision"]
    folder = CACHE / f"env-{minor(version)}"
    python, mark = folder / "bin/python", folder / "requirements.txt"
    with locked(folder):
        if not mark.exists() or mark.read_text().split() != pins:
            run(sys.executable, "-m", "venv", folder)
            run(python, "-m", "pip", "install", "--no-compile", "--no-cache-dir", *pins)
            mark.write_text("\n".join(pins) + "\n")
        run(python, "-m", "pip", "install", "--force-reinstall", *packages)
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    }
    return python, variables | {"PATH": f"{python.parent}:{os.environ['PATH']}", BRIDGE["TRY_NEWER"]: "1"}
