"""Prints a C header of hipSOLVER's real-valued dense routines, from AMD's `rocm-bindings` packages.

No package carries hipsolver.h itself. These hold its prototypes as Cython, and its constants compiled.
"""

import argparse
import importlib
import re
import sys
from pathlib import Path

ENUMS = {
    "hipsolver": ["hipsolverStatus_t", "hipsolverEigMode_t"],
    "hipblas": ["hipblasOperation_t", "hipblasFillMode_t"],
}
ROUTINES = "Create|Destroy|SetStream|[SD](?:getrf|getrs|potrf|geqrf|orgqr|syevd|gesvd)(?:_bufferSize)?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where pip has installed rocm-bindings-libraries")
    folder = parser.parse_args().folder
    sys.path.insert(0, str(folder))
    print("typedef void *hipsolverHandle_t;\ntypedef struct ihipStream_t *hipStream_t;")
    for module, names in ENUMS.items():
        for name in names:
            members = getattr(importlib.import_module(f"rocm.bindings.{module}"), name)
            print(f"typedef enum {{ {', '.join(f'{member.name} = {member.value}' for member in members)} }} {name};")
    declarations = (folder / "rocm/bindings/cyhipsolver.pxd").read_text()
    for prototype in re.findall(rf"^cdef (\w+ hipsolver(?:{ROUTINES})\(.*\)) except", declarations, re.MULTILINE):
        print(f"{prototype};")


if __name__ == "__main__":
    main()
