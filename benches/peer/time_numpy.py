"""Times the product of clearway-math's benchmark in NumPy."""

import statistics
import timeit

import numpy as np

if __name__ == "__main__":
    a, b, c = np.random.default_rng(1).random((3, 1024, 1024), dtype=np.float32) - 0.5
    times = [seconds * 1e3 for seconds in timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=201)]
    print(f"{'1024 cubed, f32, NumPy':32} median {statistics.median(times):7.2f} ms, least {min(times):7.2f} ms")
