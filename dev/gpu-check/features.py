"""Tries one thing that other software does with an allocator's memory or beside its threads.

It prints the allocator's name, and then what it finds. A last line that starts with `skipped: ` says what is missing.
"""

import importlib
import importlib.util
import os
import sys
import tempfile
import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import layer_norm, scaled_dot_product_attention

MIB = 1 << 20


class Skipped(Exception):
    """What this machine lacks."""


def expect(got: Any, expected: Any) -> None:
    if (torch.ones(1).cuda() + 1).item() != 2:
        raise Skipped("it ran, but kernels compute nothing on this device")
    torch.testing.assert_close(got, expected)


def full(value: float, size: int = 16 * MIB) -> Any:
    """Floats enough for several pages."""
    return torch.full((size,), float(value), device="cuda")


def edge() -> None:
    """Kernels that read past the end of a tensor fault where no address after it is mapped."""
    streams = iter([torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(8)])
    at_the_edge = 0

    def last(tensor: Any) -> Any:
        nonlocal at_the_edge
        with torch.cuda.stream(next(streams)):
            block = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        end, segments = block.data_ptr() + block.numel(), torch.cuda.memory_snapshot()
        at_the_edge += not any(0 <= end - each["address"] < each["total_size"] for each in segments)
        return block[-tensor.nbytes :].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def attend(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=True)

    # Each has a multiple of 512 bytes, like a block, and sides that fill no tile.
    work: list[tuple[Any, list[tuple[int, ...]]]] = [
        (torch.matmul, [(333, 256), (256, 77)]),
        (torch.nn.functional.linear, [(333, 256), (77, 256)]),
        (attend, [(1, 4, 77, 64)] * 3),
        (lambda x: layer_norm(x, [77]), [(256, 77)]),
        (lambda x: x.softmax(1), [(256, 77)]),
        (lambda x: x.sum(0), [(256, 77)]),
    ]
    got, expected = [], []
    for function, shapes in work:
        inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        expected.append(function(*inputs))
        got.append(function(*map(last, inputs)))
    torch.cuda.synchronize()
    print(f"{len(work)} kernels read {at_the_edge} tensors that end where the mapped addresses do")
    assert at_the_edge, "no tensor was at an edge"
    expect(got, expected)


def fork() -> None:
    """The allocator first meets a stream while that is capturing."""
    x, graph, origin, branch = full(1), torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    (x + 1).mul(2)  # which loads the kernels
    with torch.cuda.graph(graph, stream=origin):
        branch.wait_stream(origin)
        with torch.cuda.stream(branch):
            y = x + 1
        origin.wait_stream(branch)
        z = y * 2
    x.fill_(3)
    graph.replay()
    print("a capture began on one new stream and forked another")
    expect(z, full(8))


def green() -> None:
    try:
        context = importlib.import_module("torch.cuda.green_contexts").GreenContext.create(num_sms=16, device_id=0)
        stream = context.Stream()
    except Exception as error:  # PyTorch, its bindings and the driver each have a way to lack them
        raise Skipped(f"no green context's stream can be made: {error!r:.200}") from None
    with torch.cuda.stream(stream):
        x = full(0) + 1  # which loads the kernels, so that nothing below waits
        torch.cuda._sleep(200_000_000)
        y = x + 1
        del x
    # This stream would overwrite x too early if a fence missed the green one.
    others = [full(7) for _ in range(4)]
    torch.cuda.current_stream().wait_stream(stream)
    print("its stream allocates")
    context.set_context()
    z = full(2) + 1
    torch.cuda.empty_cache()
    context.pop_context()
    torch.cuda.synchronize()
    print("so does its current context")
    expect([y, z, *others], [full(2), full(3), *[full(7)] * 4])


def conditional() -> None:
    if not hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node"):
        raise Skipped(f"PyTorch {torch.__version__} has no conditional graph nodes")
    x, taken, graph = full(1), torch.ones((), dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    x.copy_(x * 1 + 0)  # which loads the kernels
    with torch.cuda.graph(graph):
        graph.begin_capture_to_if_node(taken)
        x.copy_(x * 2)
        graph.end_capture_to_conditional_node()
        x.copy_(torch.cat([x, x])[: len(x)] + 1)  # a miss, after the inner capture has ended
    for choice in True, False, True:
        taken.fill_(choice)
        graph.replay()
    print("a graph allocated inside an if node and after it")
    expect(x, full(9))


def cupy() -> None:
    """Its captures are unknown to PyTorch. A release falls due in each, and another stream misses the cache."""
    if importlib.util.find_spec("cupy") is None:
        raise Skipped("CuPy is not installed")
    import clearway

    cp, is_ours = importlib.import_module("cupy"), torch.cuda.get_allocator_backend() == "clearway"
    theirs, other, rounds, faults = cp.cuda.Stream(non_blocking=True), torch.cuda.Stream(), 40, []
    with theirs:
        count = cp.zeros(4)
        count += 1  # which compiles the kernel
    theirs.synchronize()
    for turn in range(rounds):
        cached = [full(0) for _ in range(4)]
        del cached
        torch.cuda._sleep(turn * 500_000)
        (clearway.trim if is_ours else torch.cuda.empty_cache)()
        with theirs:
            theirs.begin_capture()
            try:
                count += 1
                time.sleep(0.02)
                with torch.cuda.stream(other):
                    torch.empty((turn + 2) * 8 * MIB, dtype=torch.uint8, device="cuda")
            except Exception as error:
                faults.append(f"in a capture: {error!r:.300}")
            try:
                theirs.end_capture().launch(theirs)
            except Exception as error:
                faults.append(f"at a capture's end: {error!r:.300}")
        theirs.synchronize()
    print(f"{len(faults)} faults in {rounds} captures")
    assert not faults, sorted(set(faults))
    assert not is_ours or clearway.trim(wait=5).pending_bytes == 0, "the cache is no longer released"
    assert count.get().tolist() == [rounds + 1] * 4


def add_one(tensor: Any) -> None:
    tensor += 1
    torch.cuda.synchronize()


def sharing() -> None:
    x = full(1)
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(x,))
    child.start()
    child.join()
    assert child.exitcode == 0, f"the receiver ended with status {child.exitcode}"
    print("another process wrote to a tensor of several pages")
    expect(x, full(2))


def gds() -> None:
    """Whether cuFile takes a buffer that is made of several pages."""
    if not hasattr(torch._C, "_gds_register_buffer") or not getattr(torch._C, "_has_gds", True):
        raise Skipped(f"PyTorch {torch.__version__} has no torch.cuda.gds")
    expect(full(1), full(1))  # cuFile needs a real driver
    print(f"the nvidia-fs module is {'loaded' if os.path.exists('/proc/driver/nvidia-fs') else 'absent'}")
    source = torch.randn(24 * MIB, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # cuFile writes its log there
        for is_registered in False, True:
            target = torch.zeros_like(source)
            torch.cuda.synchronize()
            for tensor in [source, target] * is_registered:
                torch.cuda.gds.gds_register_buffer(tensor.untyped_storage())
            file = torch.cuda.gds.GdsFile(f"{folder}/{is_registered}", os.O_CREAT | os.O_RDWR)
            file.save_storage(source.untyped_storage())
            file.load_storage(target.untyped_storage())
            expect(target, source)
            print(f"96 MiB went to a file and back, {'registered' if is_registered else 'unregistered'}")
        for tensor in source, target:
            torch.cuda.gds.gds_deregister_buffer(tensor.untyped_storage())
        del file
        os.chdir("/")


def main() -> None:
    torch.ones(1, device="cuda")
    print(torch.cuda.get_allocator_backend())
    features = {feature.__name__: feature for feature in (edge, fork, green, conditional, cupy, sharing, gds)}
    for name in sys.argv[1:]:
        try:
            features[name]()
        except Skipped as reason:
            print(f"skipped: {reason}")


if __name__ == "__main__":
    main()
