"""Forks jobs of two ranks for `test_watch.py`, which asks by a line of input, and finds lines by their comments."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import nullgpu
import torch
import torch.distributed as dist

FOR_EVER = 600


def wait_until_the_other_is_stuck():
    signs = (f"in {Path.cwd().name}", "in all_reduce", '"stuck":true')
    while True:
        with contextlib.suppress(FileNotFoundError):
            if any(all(sign in dump.read_text() for sign in signs) for dump in Path().glob("*/*.json")):
                return
        time.sleep(0.02)


def cycle(rank, first, second):
    if rank == 0:
        work = dist.all_reduce(torch.ones(4), group=first, async_op=True)
        work.wait()  # waits for first
    dist.broadcast(torch.ones(4), 0, group=second)  # waits for second
    dist.all_reduce(torch.ones(4), group=first)


def busy(rank, first, second):
    if rank == 1:
        if os.fork() == 0:
            os.close(1)  # so that the test sees the end of the output, if this program fails
            time.sleep(FOR_EVER)
        while True:
            time.sleep(0.01)  # polls
    dist.all_reduce(torch.ones(4))  # waits for the busy rank


def device(rank, first, second):
    def step():
        nullgpu.busy(0, 0, FOR_EVER * 1000)
        torch.cuda.synchronize()  # waits for the device

    if rank == 0:
        torch.cuda.init()
        (worker := threading.Thread(target=step)).start()
        worker.join()
    dist.barrier()  # waits for the device's rank


def launch(rank, first, second):
    if rank == 0:
        dist.all_reduce(torch.ones(4), group=first, async_op=True)
        # Like a first launch behind a collective's kernel: native code that blocks, under a name that does not say so.
        kernel = ctypes.CDLL(None).sleep
        kernel(FOR_EVER)  # blocks unasked
    dist.all_reduce(torch.ones(4), group=second)  # waits for the launch


def gil(rank, first, second):
    if rank == 1:
        wait_until_the_other_is_stuck()
        ctypes.PyDLL(None).sleep(FOR_EVER)  # keeps the GIL
    dist.all_reduce(torch.ones(4))  # waits for the GIL's rank


def slow(rank, first, second):
    if rank == 1:
        wait_until_the_other_is_stuck()
    dist.all_reduce(torch.ones(4))
    dist.barrier()
    return dist.barrier(async_op=True)


def failure(rank, first, second):
    if rank == 1:
        wait_until_the_other_is_stuck()
        os._exit(0)
    try:
        dist.all_reduce(torch.ones(4))  # gives up
    except RuntimeError:
        return


def loop(rank, first, second):
    kernel = ctypes.CDLL(None).usleep
    torch.cuda.init()
    for _ in range(300):
        kernel(5000)  # loops


def disk(rank, first, second):
    # Nobody reads this pipe, so writing the dump blocks, as it does on a file server that has hung.
    os.makedirs("clearway-dumps", exist_ok=True)
    os.mkfifo(f"clearway-dumps/clearway-watch-{os.uname().nodename}-{os.getpid()}.json.{os.getpid()}-0.tmp")
    torch.cuda.init()
    kernel = ctypes.CDLL(None).sleep
    kernel(4)
    os._exit(0)


def garbled(rank, first, second):
    # A frame that is freed while it is read cannot be had at will. So this one points nowhere while it keeps the GIL.
    code, libc = sys._getframe().f_code, ctypes.PyDLL(None)
    words = (ctypes.c_size_t * (type(code).__basicsize__ // 8)).from_address(id(code))
    name = id(code.co_filename)
    at = list(words).index(name)
    dump = f"clearway-dumps/clearway-watch-{os.uname().nodename}-{os.getpid()}.json".encode()
    children = []
    signal.signal(signal.SIGCHLD, lambda *_: children.append(1))
    sys.setswitchinterval(FOR_EVER)
    time.sleep(0.5)  # so that no thread still asks for the GIL at the earlier interval
    words[at] = 8
    for _ in range(6000):
        if libc.access(dump, os.F_OK) == 0:
            break
        libc.usleep(10_000)
    words[at] = name
    sys.setswitchinterval(0.005)
    assert os.path.exists(dump) and not children


def be_a_rank(name, rank):
    if name in ("loop", "disk", "garbled"):
        return globals()[name](rank, None, None)
    store = f"file://{Path('store').absolute()}"
    dist.init_process_group("gloo", store, timedelta(seconds=FOR_EVER), world_size=2, rank=rank)
    groups = dist.new_group(), dist.new_group()
    dist.all_reduce(torch.ones(1))
    globals()[name](rank, *groups)


def fork(name, rank):
    if pid := os.fork():
        return pid
    status = 0
    try:
        be_a_rank(name, rank)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


root, ranks = Path.cwd(), []
for request in map(str.strip, sys.stdin):
    if request in ("kill", "join"):
        for pid in ranks:
            if request == "kill":
                os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == 0 or request == "kill"
    else:
        (root / request).mkdir()
        os.chdir(root / request)
        ranks = [fork(request, rank) for rank in range(2)]
    print("done", flush=True)
