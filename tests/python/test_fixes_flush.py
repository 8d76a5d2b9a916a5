"""Emptying the cache at the fixes level, and the flush after a convolution search."""

import sys
import textwrap

import pytest
from conftest import CLEARWAY, PRELUDE, command

TOOLS = """
import clearway, contextlib, ctypes, faulthandler, os, warnings
faulthandler.dump_traceback_later(300, exit=True)
libc, cuda = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")

def cache_on(*devices):
    for device in devices:
        block(64 * MIB, device)

@contextlib.contextmanager
def held(stream):
    gate = ctypes.create_string_buffer(64)
    libc.sem_init(gate, 0, 0)
    with torch.cuda.device(stream.device):
        torch.cuda.mem_get_info()  # which makes the device's context current
        assert cuda.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate) == 0
    try:
        yield lambda: libc.sem_post(gate)
    finally:
        libc.sem_post(gate)
        stream.synchronize()

counted = lambda: clearway.status().counters
cached = lambda: nullgpu.counters()["bytes_in_use"]
flushes_after_a_search = torch._C._cuda_get_conv_benchmark_empty_cache
"""

DRIVERS = pytest.mark.parametrize("hidden", ["", "cuCtxRecordEvent"], ids=["fence", "old driver"])


@pytest.fixture
def fixed(run):
    return lambda program, **variables: run(TOOLS + textwrap.dedent(program), CLEARWAY_FIXES_ONLY="1", **variables)


@DRIVERS
def test_a_flush_that_is_put_off_breaks_no_capture_and_runs_within_a_later_call_of_the_program(fixed, hidden):
    fixed(
        """
        torch.cuda.set_device(1)
        side, foreign = torch.cuda.Stream(2), ctypes.c_void_p(torch.cuda.Stream(1).cuda_stream)

        @contextlib.contextmanager
        def another_librarys_capture():
            assert cuda.cuStreamBeginCapture_v2(foreign, 0) == 0
            yield
            assert nullgpu.counters()["invalidated_captures"] == 0
            assert cuda.cuStreamEndCapture(foreign, ctypes.byref(ctypes.c_void_p())) == 0

        def put_off(stream, module=torch.cuda):
            frees, deferred = nullgpu.counters()["frees"], counted().flushes_deferred
            with held(stream):
                module.empty_cache()
                assert counted().flushes_deferred == deferred + 1 and nullgpu.counters()["frees"] == frees
                assert torch.cuda.memory_reserved(2) == 64 * MIB

        # Nothing happens unasked, nor when another device is synchronized.
        cache_on(1, 2)
        with held(side) as release, warnings.catch_warnings(record=True) as said:
            torch.cuda.empty_cache()
            with another_librarys_capture():
                release()
                time.sleep(0.5)
                torch.cuda.synchronize(2)
        assert cached() == 128 * MIB and "cuda:2 is busy" in str(said[0].message)
        assert not any(thread.name.startswith("clearway") for thread in threading.enumerate())
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters(flushes_deferred=1, flushes_completed=1)

        cache_on(1, 2)
        put_off(torch.cuda.default_stream(2), accelerator)
        eventually(lambda: [torch.cuda.synchronize(device) for device in (1, 2)] and cached() == 0)

        # A device with no cache is not touched, and the frees on the other one leave its capture whole.
        cache_on(2)
        put_off(side)
        with another_librarys_capture():
            torch.accelerator.synchronize(2)
        assert cached() == 0 and counted().flushes_completed == 3

        # Nor is such a device in the way.
        cache_on(1)
        nullgpu.busy(2, 0, FOR_EVER)
        torch.cuda.empty_cache()
        assert cached() == 0 and not torch._C._cuda_hasPrimaryContext(0)
        """,
        NULLGPU_DEVICES="3",
        NULLGPU_HIDE=hidden,
        NULLGPU_REAL_GRAPHS="1",
    )


@DRIVERS
def test_a_capture_gets_the_memory_of_a_flush_that_was_put_off_and_otherwise_waits_for_no_device(fixed, hidden):
    fixed(
        """
        def capture(size):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                kept = block(size).zero_()
                graph.capture_end()

        block(700 * MIB, 0), cache_on(1)
        with held(torch.cuda.default_stream(1)) as release, pytest.warns(RuntimeWarning, match="lets a capture wait"):
            torch.cuda.empty_cache()
            threading.Thread(target=lambda: eventually(lambda: counted().waits_made) or release(), daemon=True).start()
            capture(700 * MIB)
        assert counted().flushes_completed == 1

        torch.cuda.empty_cache()
        cache_on(1)
        nullgpu.busy(0, torch.cuda.Stream(0).cuda_stream, FOR_EVER)
        nullgpu.busy(1, 0, FOR_EVER)
        torch.cuda.empty_cache()
        capture(MIB)
        assert counted().flushes_deferred == 2
        """,
        NULLGPU_HIDE=hidden,
        NULLGPU_MEMORY_MIB="1024",
        NULLGPU_REAL_GRAPHS="1",
    )


def test_a_flush_that_waits_under_pytorchs_lock_says_so(fixed):
    output = fixed(
        """
        cache_on(0, 1)
        unseen = ctypes.c_void_p()
        torch.cuda.set_device(1)
        assert cuda.cuStreamCreateWithPriority(ctypes.byref(unseen), 1, 0) == 0
        nullgpu.reset_counters()
        stream = torch.cuda.ExternalStream(unseen.value)
        with held(stream) as release, pytest.warns(RuntimeWarning, match="still waited"):
            has_begun = lambda: nullgpu.counters()["frees"]
            threading.Thread(target=lambda: eventually(has_begun) or time.sleep(1.1) or release(), daemon=True).start()
            torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters(waits_made=1)

        block(600 * MIB, 1), block(1, 1)
        block(700 * MIB, 1)
        clearway._report._print(clearway.status)
        """,
        NULLGPU_HIDE="cuCtxRecordEvent",
        NULLGPU_MEMORY_MIB="1024",
    )
    assert "cuda:1: 1 flushes on a full device" in output


def test_one_device_sees_no_change_and_a_second_ends_the_flush_after_a_search(fixed):
    fixed(
        """
        cache_on(0)
        nullgpu.busy(0, 0, 1300)
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters() and nullgpu.counters()["event_records"] == 0
        torch.cuda.set_device(0), torch.nn.Conv2d(1, 1, 1).cuda()
        assert flushes_after_a_search() and clearway.status().fixes["convolution_flush"].state == "waiting"

        cache_on(0, 1)
        eventually(lambda: not flushes_after_a_search())
        # The caller's own device gets a while to drain, so that the memory is usually back on return.
        nullgpu.busy(0, 0, 400)
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters(waits_made=1)

        # However long it takes, if no other device has a cache.
        cache_on(0)
        nullgpu.busy(0, 0, 1500)
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters(waits_made=2)

        cache_on(0, 1)
        nullgpu.busy(0, 0, FOR_EVER)
        torch.cuda.empty_cache()
        assert counted().flushes_deferred == 1
        clearway.uninstall_fixes()
        assert flushes_after_a_search() and not any("clearway" in thread.name for thread in threading.enumerate())
        """,
    )


@pytest.mark.parametrize("use", ["torch.cuda.set_device(1)", "torch.nn.Conv2d(1, 1, 1).to('cuda:1')"])
def test_the_flush_after_a_search_is_off_as_soon_as_a_second_device_is_chosen_or_has_a_module(fixed, use):
    fixed(
        f"""
        clearway._fixes.convolution._INTERVAL_SECONDS = 3600  # the thread that looks for it comes too late
        cache_on(0)
        assert flushes_after_a_search()
        {use}
        assert not flushes_after_a_search()
        """
    )


@DRIVERS
def test_a_process_may_fork_and_exit_while_a_flush_is_put_off(tmp_path, hidden):
    program = """
        cache_on(0, 1)
        nullgpu.busy(1, 0, FOR_EVER)
        torch.cuda.empty_cache()
        faulthandler.cancel_dump_traceback_later()  # a child would wait for its thread at exit
        if os.fork() == 0:
            torch.cuda.empty_cache()
            clearway.uninstall_fixes()
            raise SystemExit(counted().flushes_deferred)
        assert os.wait()[1] == 0
        raise SystemExit(7)
    """
    (tmp_path / "job.py").write_text(PRELUDE + TOOLS + textwrap.dedent(program))
    output = command(CLEARWAY, "run", "--fixes-only", "--report", tmp_path / "job.py", status=7, NULLGPU_HIDE=hidden)
    assert output.count("Clearway report") == 1 and "flushes: 1 deferred, 0 of them completed" in output
    assert "cuda:1: peak 64.0 MiB allocated, 64.0 MiB reserved" in output


def test_streams_and_capture_modes_go_through_hip():
    program = """if True:
        import ctypes, nullgpu
        from clearway._native import Driver

        hip, library = Driver(is_hip=True), ctypes.CDLL("libamdhip64.so.7")
        capturing, other = (ctypes.c_void_p(hip.create_stream(device)) for device in (0, 1))
        nullgpu.busy(1, other.value, 3_600_000)
        assert library.hipStreamBeginCapture(capturing, 0) == 0
        assert hip.relaxed(lambda: library.hipStreamQuery(other)) == 600
        assert nullgpu.counters()["misuses"] == 0
        assert library.hipStreamQuery(other) == 900
    """
    command(sys.executable, "-c", program, NULLGPU_VENDOR="hip", NULLGPU_REAL_GRAPHS="1")
