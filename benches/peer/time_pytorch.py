"""Times PyTorch's CPU convolution for clearway-math's benchmark, which takes turns with it.

Each line of input is a pass (0 to 2), 1 for channels last, a number of threads, a number of runs, and the
convolution's numbers. The answer is the seconds of the fastest run.
"""

import functools
import sys
import timeit
from collections.abc import Callable

import torch
from layers import Conv


@functools.lru_cache(maxsize=1)
def prepared(conv: Conv, which: int, is_channels_last: bool) -> Callable[[], torch.Tensor]:
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    x, w = ((torch.rand(sizes) - 0.5).contiguous(memory_format=layout) for sizes in (conv.input, conv.filter))
    dy = conv.forward(x, w)
    return functools.partial(conv.backward, x, w, dy, which - 1) if which else functools.partial(conv.forward, x, w)


if __name__ == "__main__":
    print(f"PyTorch {torch.__version__.split('+')[0]}", flush=True)
    for request in sys.stdin:
        which, is_channels_last, threads, runs, *numbers = map(int, request.split())
        torch.set_num_threads(threads)
        run = prepared(Conv.of(numbers), which, bool(is_channels_last))
        print(min(timeit.repeat(run, number=1, repeat=runs)), flush=True)
