"""Prints crates/clearway-math/tests/blas/numpy.txt: small products, with the results that NumPy gives."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass
class Case:
    m: int
    n: int
    k: int
    transpose_a: int = 0
    transpose_b: int = 0
    padding: int = 0
    batch: int = 1
    shares_b: bool = False
    alpha: float = 1
    beta: float = 0
    bias: int = 0
    activation: int = 0  # 1 is ReLU, 2 is GELU


def contents(length: int, salt: int) -> Array:
    """What the test fills a buffer with. Every element type holds these values exactly."""
    index = np.arange(length) + salt
    return np.asarray((index * index * 7 + index * 3) % 23 - 11, dtype=np.float64) / 8


def stored(case: Case, rows: int, columns: int, salt: int, shared: bool = False) -> tuple[Array, Array, list[int]]:
    """A buffer, its matrices, and its leading dimension, stride and length."""
    leading = columns + case.padding * salt
    stride = 0 if shared else rows * leading + case.padding
    buffer = contents(max(case.batch - 1, 0) * stride + rows * leading, salt)
    steps = [step * buffer.itemsize for step in (stride, leading, 1)]
    matrices = np.lib.stride_tricks.as_strided(buffer, (case.batch, rows, columns), steps)
    return buffer, matrices, [leading, stride, len(buffer)]


def line(case: Case) -> str:
    m, n, k = case.m, case.n, case.k
    _, a, of_a = stored(case, k, m, 1) if case.transpose_a else stored(case, m, k, 1)
    _, b, of_b = stored(case, n, k, 2, case.shares_b) if case.transpose_b else stored(case, k, n, 2, case.shares_b)
    buffer, c, of_c = stored(case, m, n, 3)
    x = case.alpha * (a.mT if case.transpose_a else a) @ (b.mT if case.transpose_b else b) + case.beta * c
    x += contents(n, 4) * case.bias
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    c[...] = [x, np.maximum(x, 0), gelu][case.activation]
    head = [m, n, k, case.transpose_a, case.transpose_b, case.batch, case.alpha, case.beta, case.bias, case.activation]
    return " ".join(f"{value + 0.0:.13g}" for value in [*head, *of_a, *of_b, *of_c, *buffer])


def cases() -> list[Case]:
    pairs = list(itertools.product([0, 1], repeat=2))
    epilogues = list(itertools.product([0, 1], [0, 1, 2]))
    return [
        *(Case(3, 3, 3, a, b) for a, b in pairs),
        *(Case(3, 5, 7, a, b, padding=1, alpha=-0.5, beta=2) for a, b in pairs),
        *(Case(2, 3, 5, a, b, padding=a, batch=3, shares_b=bool(b), beta=1) for a, b in pairs),
        *(Case(m, n, k, a, 1 - a) for m, n, k in [(1, 1, 1), (1, 5, 3), (5, 1, 3), (3, 2, 1)] for a in (0, 1)),
        *(Case(3, 4, 5, 0, 1, padding=1, beta=0.5, bias=bias, activation=how) for bias, how in epilogues),
        Case(3, 3, 2, 1, 0, batch=2, bias=1, activation=2),
        Case(3, 2, 67, alpha=0.125),
        Case(0, 3, 2),
        Case(3, 0, 2, padding=1, bias=1),
        Case(2, 3, 2, batch=0),
        Case(2, 3, 0),
        Case(3, 2, 0, padding=1, batch=2, beta=2),
        Case(2, 3, 0, beta=1, bias=1, activation=1),
        Case(2, 3, 4, alpha=0, beta=-1),
    ]


if __name__ == "__main__":
    print("# Made by blas_cases.py. Each line: m n k transpose_a transpose_b batch alpha beta bias activation,")
    print("# then the leading dimension, stride and length of A, B and C, then all of C's buffer after the product.")
    print("\n".join(line(case) for case in cases()))
