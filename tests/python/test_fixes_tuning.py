"""Inductor's and Triton's timing waits for its own stream alone, and only up to a deadline."""

import textwrap

import pytest

# `stuck()` holds up a stream until its block ends. A call that waited for that stream would time the test out.
TOOLS = """
import clearway, contextlib, ctypes, faulthandler, os, pathlib, warnings
faulthandler.dump_traceback_later(300, exit=True)

@contextlib.contextmanager
def stuck(stream):
    libc, cuda, gate = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(64)
    libc.sem_init(gate, 0, 0)
    assert cuda.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate) == 0
    try:
        yield
    finally:
        libc.sem_post(gate)
        stream.synchronize()

def device_waits():
    counted = nullgpu.counters()
    return counted["device_syncs"] + counted["implicit_syncs"]

def files(*patterns):
    root = pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    found = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
    return {path: path.read_bytes() for path in found}

def one_millisecond():
    nullgpu.busy(0, torch.cuda.current_stream().cuda_stream, 1)

def no_fix_is_skipped():
    return all(fix.state != "skipped" for fix in clearway.status().fixes.values())
"""


@pytest.fixture
def tune(run, tmp_path):
    def tune(program, fixes_only="1"):
        return run(
            TOOLS + textwrap.dedent(program),
            CLEARWAY_FIXES_ONLY=fixes_only,
            CLEARWAY_TUNING_WAIT="300ms",
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "inductor"),
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )

    return tune


@pytest.mark.parametrize("fixes_only", ["0", "1"], ids=["full", "fixes"])
def test_benchmarks_wait_for_their_own_stream_alone_and_launch_nothing_after_the_deadline(tune, fixes_only):
    tune(
        """
        import triton.testing
        from torch._inductor.runtime.benchmarking import TritonBenchmarker, benchmarker

        own, other = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.set_stream(own)

        # Stock PyTorch waits for the other stream, even through names that were bound under the fixes.
        bound = benchmarker.benchmark_gpu, triton.testing.do_bench
        clearway.uninstall_fixes()
        for benchmark in bound:
            nullgpu.busy(0, other.cuda_stream, 500)
            benchmark(one_millisecond)
            assert other.query()
        assert clearway.status().counters == clearway.Counters()
        clearway.install()

        # The waits of the code under test are still for the device.
        launched = []
        def waits_itself():
            launched.append(one_millisecond())
            torch.cuda.synchronize()

        nullgpu.reset_counters()
        benchmarker.benchmark_gpu(waits_itself)
        assert device_waits() == len(launched)

        nullgpu.reset_counters()
        nullgpu.busy(0, other.cuda_stream, FOR_EVER)
        do_bench = lambda timed: triton.testing.do_bench(fn=timed, return_mode="median")
        for benchmark in (benchmarker.benchmark_gpu, TritonBenchmarker().benchmark_gpu, do_bench):
            assert benchmark(one_millisecond) == pytest.approx(1, abs=0.1)
            nullgpu.busy(0, own.cuda_stream, 150)
            assert benchmark(one_millisecond) == pytest.approx(1, abs=0.1)
        if hasattr(benchmarker, "benchmark_gpu_with_cuda_graph"):
            benchmarker.benchmark_gpu_with_cuda_graph(block(1).zero_)
        assert device_waits() == 0 and clearway.status().counters.waits_avoided >= 20

        launched.clear()
        nullgpu.busy(0, own.cuda_stream, FOR_EVER)
        for benchmark in (benchmarker.benchmark_gpu, do_bench, triton.testing.do_bench_cudagraph):
            with pytest.raises(clearway.TuningTimeout, match="within 0.3 s.*CLEARWAY_TUNING_WAIT"):
                benchmark(waits_itself)
        assert not launched and clearway.status().counters.timeouts == 3 and no_fix_is_skipped()
        """,
        fixes_only,
    )


def test_padding_is_decided_on_a_private_stream_and_a_timeout_leaves_the_caches_unchanged(tune):
    tune(
        """
        from torch._dynamo.utils import counters
        from torch._inductor.fx_passes import pad_mm

        CACHES = "cache/**/*", "aotautograd/**/*", "fxgraph/**/*"
        a = torch.empty(4096, 4095, dtype=torch.bfloat16, device="cuda")
        b = torch.empty(4095, 4093, dtype=torch.bfloat16, device="cuda")
        pool = [torch.cuda.Stream() for _ in range(32)]
        streams, real_pad_mm = [], pad_mm.pad_mm

        def product():
            torch._dynamo.reset()
            return torch.compile(lambda a, b: a @ b)(a, b)

        # The unpadded product has been timed by now, and its time is ready to be stored.
        with contextlib.ExitStack() as held, pytest.warns(RuntimeWarning, match="keep its default"):
            def pad_and_get_stuck(first, *args, **kwargs):
                if type(first) is torch.Tensor and not streams:
                    streams.append(torch.cuda.current_stream())
                    held.enter_context(stuck(streams[0]))
                return real_pad_mm(first, *args, **kwargs)

            pad_mm.pad_mm = pad_and_get_stuck
            assert product().shape == (4096, 4093)
        assert clearway.status().counters.timeouts == 1 and not files(*CACHES), files(*CACHES).keys()
        assert streams[0].cuda_stream not in [0, *(stream.cuda_stream for stream in pool)]

        for stream in (torch.cuda.current_stream(), *pool):
            nullgpu.busy(0, stream.cuda_stream, FOR_EVER)
        product()
        assert counters["inductor"]["pad_mm_bench"] == 1 and device_waits() == 0
        assert b"base mm time" in b"".join(files("cache/**/*").values()) and files("aotautograd/**/*")
        assert torch._inductor.config.shape_padding and no_fix_is_skipped()
        """,
        fixes_only="0",
    )


def test_autotuners_run_their_default_after_a_timeout_cache_nothing_and_tune_later(tune):
    tune(
        """
        import triton, triton.language as tl
        from torch._dynamo.utils import counters

        warnings.filterwarnings("ignore", "Clearway let an autotuner")
        own = torch.cuda.Stream()
        torch.cuda.set_stream(own)
        x = torch.empty(1 << 20, device="cuda")
        timeouts = lambda: clearway.status().counters.timeouts

        launches = []
        note = lambda arguments: launches.append(arguments["BLOCK"])
        sizes = [triton.Config({"BLOCK": size}, pre_hook=note) for size in (3, 64, 128)]

        @triton.autotune(sizes, key=[])
        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            tl.static_assert(BLOCK != 3)
            tl.store(out + tl.arange(0, BLOCK), 1.0)

        with stuck(own):
            fill[(1,)](x)
        assert launches == [3, 64] and not fill.cache and timeouts() == 1
        fill[(1,)](x)
        assert 128 in launches and fill.cache

        # A process's first compilation copies a constant to the device, and so waits for the current stream.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.compile(lambda x: x.t() @ x)(x.view(-1, 8))
        pointwise = torch.compile(lambda x: x.sin() + 1, options={"coordinate_descent_tuning": True})
        with stuck(own):
            pointwise(x)
            pointwise(x)
        assert timeouts() == 3 and not files("**/*.best_config")
        assert not counters["inductor"]["benchmarking.InductorBenchmarker.benchmark_gpu"]
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pointwise(x)
        waits = device_waits()
        pointwise(x)
        assert timeouts() == 4 and files("**/*.best_config") and device_waits() == waits

        rows = torch.empty(2048, 2048, device="cuda")
        either = torch.compile(lambda x: x.softmax(1), options={"triton.multi_kernel": 1})
        with stuck(own):
            either(rows)
        assert timeouts() > 4 and not files("**/*.picked_kernel")
        either(rows)
        assert files("**/*.picked_kernel") and device_waits() == waits

        square = torch.empty(64, 64, dtype=torch.float16, device="cuda")
        options = {"max_autotune": True, "test_configs.max_mm_configs": 1}
        CACHES = "cache/**/*", "aotautograd/**/*", "fxgraph/**/*", "**/*.kernel_perf"
        before = files(*CACHES), timeouts()
        with stuck(own):
            torch.compile(lambda a: (a @ a).relu(), options=options)(square)
        assert files(*CACHES) == before[0] and timeouts() > before[1]
        nullgpu.busy(0, torch.cuda.Stream().cuda_stream, FOR_EVER)
        torch._dynamo.reset()
        torch.compile(lambda a: (a @ a).relu(), options=options)(square)
        assert files("cache/**/*") and device_waits() == waits and no_fix_is_skipped()

        # Under a frame that Dynamo skips, it still compiles the others. It must leave Clearway's alone.
        flush = torch.compiler.disable(lambda: torch.cuda.empty_cache(), recursive=False)
        block(1, device=1)
        torch.compile(lambda x: flush() or x + 1, backend="eager")(x)
        assert clearway.status().counters.flushes_deferred == 1
        seen = torch._dynamo.convert_frame.input_codes.seen
        assert not any(code() and os.path.dirname(clearway.__file__) in code().co_filename for code in seen)
        """
    )
