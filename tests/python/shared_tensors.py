"""Sends tensors to a spawned child, and checks that both see one memory.

Kernels compute nothing on the stand-in, so every write and read is a copy with the host.
"""

import time

import nullgpu
import torch
import torch.multiprocessing as mp

COUNT = 10_000_000  # several pages
PATIENCE = 120
ROUNDS = 50


def values(first, count=COUNT):
    return torch.arange(first, first + count, dtype=torch.int32)


def answer(pipe):
    assert pipe.poll(PATIENCE), "the other process did not answer"
    return pipe.recv()


def child(pipe):
    large, *small = answer(pipe)
    assert torch.equal(large.cpu(), values(0)) and [tensor.cpu().item() for tensor in small] == [7, 8]
    assert torch.cuda.memory_reserved() == 0
    large.copy_(values(1))
    torch.cuda.synchronize()
    pipe.send("written")
    answer(pipe)
    assert torch.equal(large.cpu(), values(2))
    del large, small
    deadline = time.monotonic() + PATIENCE
    while nullgpu.counters()["live_imports"]:
        assert time.monotonic() < deadline
        time.sleep(0.001)

    # A consumer that queues each step before the last has ended is never idle, and must still let go.
    stream, last = torch.cuda.Stream(), torch.cuda.Event()
    for _ in range(ROUNDS):
        nullgpu.busy(0, stream.cuda_stream, 50)
        step = stream.record_event()
        pipe.send("next")
        answer(pipe)
        assert nullgpu.counters()["live_imports"] <= 34
        last.synchronize()
        last = step
    torch.cuda.synchronize()
    assert nullgpu.counters()["misuses"] == 0


def main():
    context = mp.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=child, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    earlier, large = values(5, 1_000_000).cuda(), values(0).cuda()
    pipe.send([large, values(7, 1).cuda(), values(8, 1).cuda()])
    answer(pipe)
    assert torch.equal(large.cpu(), values(1))
    large.copy_(values(2))
    torch.cuda.synchronize()
    pipe.send("written")
    for _ in range(ROUNDS):
        answer(pipe)
        pipe.send(values(0, 1).cuda())
    process.join(PATIENCE)
    assert process.exitcode == 0 and torch.equal(earlier.cpu(), values(5, 1_000_000))

    # Exported pages may not move, so on a full device they are released to make room.
    del earlier, large
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
    assert nullgpu.counters()["misuses"] == 0
    print("shared under", torch.cuda.get_allocator_backend())


if __name__ == "__main__":
    main()
