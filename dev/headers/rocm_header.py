"""Writes C headers for hipBLAS and hipBLASLt, or with `rccl` for RCCL, into a folder, from AMD's rocm-bindings.

AMD generates those from its own headers. Their Cython declarations have the signatures and the layouts,
and their compiled modules have the values of the enumerations.
"""

import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

# The rest of hipBLAS needs complex and half-precision types, of which the declarations say too little.
HIPBLAS = r"hipblasStatus_t hipblas(?:Lt\w+|Create|Destroy|Set\w+|Gemm\w*Ex)"
RCCL = r"(?:ncclResult_t|const char \*) nccl(?!Param)\w+"
FUNCTIONS = re.compile(rf"cdef ((?:{HIPBLAS}|{RCCL})\(.*\)) (?:no)?except")
BLOCK = re.compile(r"^    (?:ctypedef|cdef) (enum|struct) (\w+):\n((?:        .*\n|\n)+)|^    ctypedef (.*)", re.M)


def declarations(module: ModuleType, cython: str) -> Iterator[str]:
    for kind, name, body, alias in BLOCK.findall(cython):
        if alias:
            yield f"typedef {alias};"
        elif kind == "enum":
            values = getattr(module, name).__members__.items()
            yield f"typedef enum {{ {', '.join(f'{key} = {int(value)}' for key, value in values)} }} {name};"
        elif body.strip() == "pass":
            yield f"typedef struct {name} {name};"
        else:
            fields = [line.strip() for line in body.splitlines() if line.strip() and "#" not in line]
            yield f"typedef struct {{ {' '.join(f'{field};' for field in fields)} }} {name};"
    yield from (f"{function};" for function in FUNCTIONS.findall(cython))


def write(folder: Path, library: str, includes: list[str]) -> None:
    module = importlib.import_module(f"rocm.bindings.{library}")
    cython = Path(str(module.__file__)).with_name(f"cy{library}.pxd").read_text()
    lines = ["#pragma once", *(f"#include <{name}>" for name in includes), *declarations(module, cython)]
    (folder / library).mkdir(exist_ok=True)
    (folder / library / f"{library}.h").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    if sys.argv[2:] == ["rccl"]:
        write(Path(sys.argv[1]), "rccl", ["stdint.h", "hip/hip_runtime_api.h"])
    else:
        write(Path(sys.argv[1]), "hipblas", ["stdint.h", "hip/hip_runtime_api.h", "hip/library_types.h"])
        write(Path(sys.argv[1]), "hipblaslt", ["hipblas/hipblas.h"])
