"""Compiles the C++ bridge against the installed PyTorch, once for each build of either."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("bridge")


class BuildError(Exception):
    """The bridge could not be compiled."""


def cache_folder() -> Path:
    if chosen := os.environ.get("CLEARWAY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clearway"


def _cuda_flags(site: Path, major: str) -> list[str]:
    """Where the CUDA headers and runtime are: in the wheels beside PyTorch, or else in a toolkit."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    roots = [site / f"nvidia/cu{major}", site / "nvidia/cuda_runtime", Path(toolkit)]
    root = next((root for root in roots if (root / "include/cuda_runtime_api.h").exists()), None)
    if root is None:
        raise BuildError(
            f"the CUDA headers are in none of {', '.join(map(str, roots))}: set CUDA_HOME to a CUDA {major} toolkit"
        )
    # The runtime's headers include crt/*.h, which among PyTorch's dependencies only Triton ships.
    others = [
        site / "triton/backends/nvidia/include",
        site / "nvidia/cuda_nvcc/include",
        Path(toolkit, "include"),
    ]
    flags = [f"-isystem{root}/include", *(f"-idirafter{folder}" for folder in others)]
    for folder in (root / "lib", root / "lib64"):
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    return [*flags, f"-l:libcudart.so.{major}"]


def _flags() -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pthread"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-lc10_cuda"),
        *_cuda_flags(root.parent, torch.version.cuda.split(".")[0]),
    ]


def build() -> Path:
    """Return the bridge's library, compiling it unless it is cached."""
    import torch

    flags = _flags()
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    inputs = [torch.__version__, torch.version.git_version, flags, [path.read_bytes() for path in sources]]
    library = cache_folder() / f"bridge-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    if library.exists():
        return library

    compiler = shlex.split(os.environ.get("CXX") or "") or [shutil.which("g++") or "c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"the PyTorch bridge needs a C++20 compiler, and {compiler[0]} is missing: install g++, or set CXX"
        )
    staged = library.with_suffix(f".{os.uname().nodename}.{os.getpid()}")
    command = [*compiler, str(SOURCES / "bridge.cpp"), "-o", str(staged), *flags]
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            # The ranks of a job start together, and one compiles for all. Where locks do not work, each does.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
                if result.returncode != 0:
                    errors = [line for line in result.stderr.splitlines() if "error" in line][:5]
                    raise BuildError(
                        f"the bridge does not compile against PyTorch {torch.__version__}:\n"
                        + ("\n".join(errors) or result.stderr[-2000:])
                        + f"\nTo see all of it, run: {shlex.join(command)}"
                    )
                staged.replace(library)
    except OSError as error:
        raise BuildError(f"cannot write to {library.parent} ({error}): set CLEARWAY_CACHE_DIR") from error
    return library
