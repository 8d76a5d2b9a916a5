"""Writes NumPy's answers to small problems, which the solvers' tests compare with.

Each line is a routine and its matrices, split by `|`: first the inputs, then the results.
A matrix is its rows, its columns, and its elements column by column.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

OUTPUT = Path(__file__).resolve().parent.parent / "crates/clearway-math/tests/solvers/numpy.txt"


def line(routine: str, *arrays: Any) -> str:
    matrices = [array if array.ndim == 2 else array[:, None] for array in arrays]
    fields = (" ".join(f"{number:.14g}" for number in (*m.shape, *m.ravel("F"))) for m in matrices)
    return " | ".join([routine, *fields])


def cases() -> Iterator[str]:
    generator = np.random.default_rng(5)

    def matrix(rows: int, columns: int) -> Any:
        return generator.integers(-9, 10, (rows, columns)) + 0.5

    for n, columns in [(0, 2), (3, 0), (1, 1), (3, 5), (7, 2)]:
        a, b = matrix(n, n), matrix(n, columns)
        yield line("solve", a, b, np.linalg.solve(a, b))
    for n in [0, 1, 3, 7]:
        # The upper triangle is noise, which NumPy ignores too.
        a = matrix(n, n)
        yield line("eigh", a, *np.linalg.eigh(a))
        a = np.tril(a @ a.T + np.eye(n)) + np.triu(a, 1)
        yield line("cholesky", a, np.linalg.cholesky(a))
    for shape in [(0, 0), (0, 3), (3, 0), (1, 1), (1, 4), (4, 1), (5, 5), (7, 3), (3, 7)]:
        a = matrix(*shape)
        yield line("qr", a, *np.linalg.qr(a))
        yield line("svd", a, *np.linalg.svd(a, full_matrices=False))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    header = f"# Written by solver_cases.py with NumPy {np.__version__}."
    OUTPUT.write_text("\n".join([header, *cases(), ""]))
