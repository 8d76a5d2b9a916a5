"""Emptying the cache at the fixes level, and the flush after a convolution search."""

import sys
import textwrap

import pytest
from conftest import CLEARWAY, PRELUDE, command

TOOLS = """
import clearway, os

def until(is_done):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        time.sleep(0.01)

def cache_on(*devices):
    for device in devices:
        block(64 * MIB, device)

counted = lambda: clearway.status().counters
cached = lambda: nullgpu.counters()["bytes_in_use"]
flushes_after_a_search = torch._C._cuda_get_conv_benchmark_empty_cache
"""


@pytest.fixture
def fixed(run):
    return lambda program, **variables: run(TOOLS + textwrap.dedent(program), CLEARWAY_FIXES_ONLY="1", **variables)


@pytest.mark.parametrize("hidden", ["", "cuCtxRecordEvent"], ids=["fence", "old driver"])
def test_a_flush_is_put_off_while_any_stream_of_a_peer_is_busy_and_then_runs_unasked(fixed, hidden):
    fixed(
        """
        torch.cuda.set_device(1)
        for number, stream in enumerate([0, torch.cuda.Stream(2).cuda_stream], 1):
            cache_on(1, 2)
            nullgpu.busy(2, stream, 1000)
            (torch.cuda if stream else torch.accelerator).empty_cache()
            assert counted().flushes_deferred == number and nullgpu.counters()["frees"] == 2 * (number - 1)
            cache_on(1, 2)
            assert torch.cuda.memory_reserved(2) == 64 * MIB
            end = time.monotonic() + 60
            while counted().flushes_completed < number:  # with no pause, so that the GIL is hard to get
                assert time.monotonic() < end
            assert cached() == 0

        # A capture would not survive a look at its device, nor a flush.
        cache_on(1, 2)
        nullgpu.busy(2, 0, 600)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            kept = block(1, 1).zero_()
            looks = nullgpu.counters()
            time.sleep(0.9)
            assert nullgpu.counters()["event_records"] == looks["event_records"] and counted().flushes_completed == 2
        until(lambda: counted().flushes_completed == 3)

        nullgpu.busy(2, 0, FOR_EVER)
        torch.cuda.empty_cache()
        assert not torch._C._cuda_hasPrimaryContext(0)
        """,
        NULLGPU_DEVICES="3",
        NULLGPU_HIDE=hidden,
        NULLGPU_REAL_GRAPHS="1",
    )


def test_one_device_sees_no_change_and_a_second_ends_the_flush_after_a_search(fixed):
    fixed(
        """
        cache_on(0)
        nullgpu.busy(0, 0, 1300)
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters() and nullgpu.counters()["event_records"] == 0
        assert flushes_after_a_search() and clearway.status().fixes["convolution_flush"].state == "waiting"

        cache_on(0, 1)
        until(lambda: not flushes_after_a_search())
        # The caller's own device gets a while to drain, so that the memory is usually back on return.
        nullgpu.busy(0, 0, 400)
        torch.cuda.empty_cache()
        assert cached() == 0 and counted() == clearway.Counters(waits_made=1)

        nullgpu.busy(0, 0, FOR_EVER)
        torch.cuda.empty_cache()
        assert counted().flushes_deferred == 1
        clearway.uninstall_fixes()
        assert flushes_after_a_search() and not any("clearway" in thread.name for thread in threading.enumerate())
        """,
    )


@pytest.mark.parametrize("hidden", ["", "cuCtxRecordEvent"], ids=["fence", "old driver"])
def test_a_process_may_fork_and_exit_while_a_flush_is_put_off(tmp_path, hidden):
    program = """
        cache_on(0, 1)
        nullgpu.busy(1, 0, FOR_EVER)
        torch.cuda.empty_cache()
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


def test_a_busy_stream_is_seen_through_hip():
    program = """if True:
        import nullgpu, sys, types
        # There is no ROCm build of PyTorch here, and these calls use nothing of it.
        sys.modules["torch"] = types.ModuleType("torch")
        from clearway._fixes import driver, idleness

        hip = driver.Hip("libamdhip64.so.7")
        devices = idleness.Idleness(hip)
        nullgpu.busy(1, hip.create_stream(1), 1000)
        assert devices.is_idle(0, patient=True) and not devices.is_idle(1, patient=False)
        devices.settle(1)
        assert devices.is_idle(1, patient=True) and nullgpu.counters()["misuses"] == 0
    """
    command(sys.executable, "-c", program, NULLGPU_VENDOR="hip")
