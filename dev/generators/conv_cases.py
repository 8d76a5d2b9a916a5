"""Prints crates/clearway-math/tests/conv/pytorch.txt: convolutions, with digests of PyTorch's CPU results.

The tensors hold small integers, so every result is an integer that f32 holds exactly. A digest of those
integers then checks every element of a result that is far too large to store.
"""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benches/peer"))
from layers import Conv, resnet18
from numpy.typing import NDArray


def noise(length: int, salt: int) -> NDArray[np.uint64]:
    """The test has the same function."""
    bits = (np.arange(length, dtype=np.uint64) + np.uint64(salt << 32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((bits ^ bits >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9), dtype=np.uint64)


def contents(sizes: Sequence[int], salt: int) -> torch.Tensor:
    values = (noise(math.prod(sizes), salt) >> np.uint64(40)) % np.uint64(5)
    return torch.from_numpy(values.astype(np.float32) - 2).reshape(tuple(sizes))


def digest(result: torch.Tensor) -> str:
    assert torch.equal(result, result.round())
    values = result.flatten().numpy().astype(np.int64).view(np.uint64)
    return f"{int((values * (noise(len(values), 9) | np.uint64(1))).sum()):016x}"


def line(kind: str, conv: Conv) -> str:
    x, w = contents(conv.input, 1), contents(conv.filter, 2)
    y = conv.forward(x, w)
    dy = contents(y.shape, 3)
    digests = [digest(result) for result in (y, conv.backward(x, w, dy, 0), conv.backward(x, w, dy, 1))]
    return " ".join([kind, *map(str, conv.numbers()), *digests])


def random_convs(rng: random.Random, count: int, most_channels: int, most_side: int) -> Iterator[Conv]:
    def pair(*choices: int) -> tuple[int, int]:
        return rng.choice(choices), rng.choice(choices)

    while count:
        channels, filters, groups = rng.randint(1, most_channels), rng.randint(1, most_channels), 1
        taps, stride, dilation = pair(1, 1, 2, 3, 4, 5), pair(1, 1, 2, 3, 4), pair(1, 1, 2, 3)
        if count % 4 == 0:  # What Winograd's algorithm takes.
            taps, stride, dilation = (3, 3), (1, 1), (1, 1)
        elif count % 8 == 1:  # Depthwise.
            channels, filters, groups = 1, 1, channels + 1
        elif count % 4 == 2:
            channels, filters, groups = channels // 3 + 1, filters // 3 + 1, rng.randint(2, 4)
        sides, padding = pair(*range(1, most_side + 1)), pair(0, 0, 1, 1, 2, 3, 5)
        if all(sides[axis] + 2 * padding[axis] > (taps[axis] - 1) * dilation[axis] for axis in (0, 1)):
            count -= 1
            sizes = (rng.randint(1, 3), channels * groups, *sides), (filters * groups, channels, *taps)
            yield Conv(*sizes, stride, padding, dilation, groups)


if __name__ == "__main__":
    print(f"# Made by conv_cases.py with PyTorch {torch.__version__.split('+')[0]}. Each line: a set, the")
    print("# input's sizes, the filter's, stride, padding, dilation, groups, and a digest of each pass's result.")
    generator = random.Random(1)
    sets = {
        "resnet": resnet18(1),
        "small": list(random_convs(generator, 48, 7, 9)),
        "large": list(random_convs(generator, 48, 140, 30)),
    }
    print("\n".join(line(kind, conv) for kind, convs in sets.items() for conv in convs))
