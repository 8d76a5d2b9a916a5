"""Memory never reaches another stream while it is in use, however the program names its streams."""

import json

import pytest
from conftest import CLEARWAY, ROOT, command

REAL = {"NULLGPU_REAL_MEMORY": "1", "NULLGPU_ORDERED_WORK": "1", "NULLGPU_MEMORY_MIB": "64"}


def random_programs(*arguments, **variables):
    output = command(CLEARWAY, "run", ROOT / "tests/python/stream_program.py", *arguments, **REAL | variables)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("context_events", ["1", "0"])
@pytest.mark.parametrize(("mode", "unmap_waits"), [("mapped", "1"), ("mapped", "0"), ("segment", "1")])
def test_random_programs_lose_no_word(mode, unmap_waits, context_events):
    seen = random_programs(
        "3", CLEARWAY_MEMORY_MODE=mode, NULLGPU_UNMAP_WAITS=unmap_waits, CLEARWAY_CONTEXT_EVENTS=context_events
    )
    assert (seen["lost"], seen["misuses"]) == ([0, 0, 0], 0)
    assert seen["waits"] > 0, "no memory had to change streams"


@pytest.mark.parametrize("context_events", ["1", "0"])
def test_the_same_programs_lose_words_once_the_fence_is_removed(context_events):
    seen = random_programs("3", "--no-trims", NULLGPU_BLIND_FENCES="1", CLEARWAY_CONTEXT_EVENTS=context_events)
    assert sum(seen["lost"]) > 0


def test_a_stream_that_is_also_named_by_its_handle_keeps_its_busy_memory(run):
    run(
        """
        stream, other = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            address = block(64 * MIB).data_ptr()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream)):
            assert block(64 * MIB).data_ptr() == address
        nullgpu.busy(0, stream.cuda_stream, FOR_EVER)
        with torch.cuda.stream(other):
            block(64 * MIB)
        assert torch.cuda.memory_reserved() == 128 * MIB
        """,
        CLEARWAY_CONTEXT_EVENTS="0",
    )


def test_external_streams_that_come_and_go_stop_costing_heaps(run):
    run("""
        def reserves_after(count):
            for _ in range(count):
                handle = made_by("cuStreamCreate", 1)
                with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
                    block(4 * MIB)
                driver("cuStreamDestroy_v2", handle)
            return nullgpu.counters()["reserves"]

        block(1)
        assert reserves_after(400) == reserves_after(400) < 400

        streams, kept = [torch.cuda.ExternalStream(made_by("cuStreamCreate", 1)) for _ in range(300)], []
        def reserved_after_a_round():
            for stream in streams:
                with torch.cuda.stream(stream):
                    kept.append(block(512))
            return torch.cuda.memory_reserved()

        assert reserved_after_a_round() == reserved_after_a_round()
    """)


def test_tensors_live_on_the_streams_of_a_green_context(run):
    run("""
        shared = block(32 * MIB)
        handle = made_by("cuGreenCtxStreamCreate", made_by("cuGreenCtxCreate", 0, 0, 1), 1, 0)
        with torch.cuda.stream(green := torch.cuda.ExternalStream(handle)):
            block(4 * MIB)
        shared.record_stream(green)
        nullgpu.busy(0, handle, FOR_EVER)
        address = shared.data_ptr()
        del shared
        assert block(32 * MIB).data_ptr() != address
    """)
