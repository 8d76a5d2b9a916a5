"""PyTorch's own tools read the snapshots that Clearway writes, and find the allocator's figures in them."""

import base64
import pickle
import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from conftest import ROOT
from torch.cuda import _memory_viz as viz

MIB = 1 << 20
FEW_EVENTS = 6


@pytest.fixture(scope="session")
def example():
    """The example's program. With the scripts' own arguments, cargo has built all that it needs already."""
    build = 'source dev/features.sh; cargo build "${WORKSPACE[@]}" --example write_snapshot --message-format json'
    result = subprocess.run(["bash", "-c", build], cwd=ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.search(r'"executable":"([^"]*/write_snapshot)"', result.stdout)[1]


@pytest.fixture(
    scope="module",
    params=[("mapped", 1000), ("mapped", FEW_EVENTS), ("segment", 1000), ("segment", FEW_EVENTS)],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def written(request, example, tmp_path_factory):
    """The example's snapshot, and the figures that it printed."""
    mode, max_events = request.param
    path = tmp_path_factory.mktemp("snapshot") / "snapshot.pickle"
    result = subprocess.run(
        ["env", f"CLEARWAY_MEMORY_MODE={mode}", example, path, str(max_events)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    figures = {name: int(value) for name, value in map(str.split, result.stdout.splitlines())}
    data = pickle.loads(path.read_bytes())
    return SimpleNamespace(data=data, mode=mode, is_bounded=max_events == FEW_EVENTS, **figures)


def test_segments_add_up_to_the_allocators_figures(written):
    assert written.data["clearway_format_version"] == 1
    segments = written.data["segments"]
    totals = [sum(segment[key] for segment in segments) for key in ("requested_size", "allocated_size", "total_size")]
    assert totals == [written.requested_bytes, written.allocated_bytes, written.reserved_bytes]
    assert sum(segment["active_size"] for segment in segments) == written.allocated_bytes + 3 * MIB
    kinds = {(segment["segment_type"], segment["is_expandable"], segment["segment_pool_id"]) for segment in segments}
    assert kinds == {(size, written.mode == "mapped", (0, 0)) for size in ("small", "large")}


def test_stats_show_what_is_reserved_and_allocated(written):
    summary = viz.segsum(written.data)
    assert f"total_reserved: {viz.Bytes(written.reserved_bytes)}\n" in summary
    assert f"total_allocated: {viz.Bytes(32 * MIB + 1000)}\n" in summary


@pytest.mark.parametrize("view", [viz.segments, viz.memory])
def test_flame_graphs_split_every_byte_by_state_category_and_scope(written, view):
    sizes = Counter()
    # PyTorch's default would download a script to draw these lines.
    for line in view(written.data, format_flamegraph=str).splitlines():
        stack, size = line.rsplit(" ", 1)
        sizes[re.sub(r"(stream|seg)_\d+;", "", stack)] += int(size)
    assert sum(sizes.values()) == written.reserved_bytes
    assert sizes["active_allocated;<category>:0:buffer;<scope>:0:weights"] == 32 * MIB + 1000
    assert sizes["active_pending_free;<category>:0:buffer"] == 3 * MIB


def test_trace_lists_the_events_that_were_kept(written):
    text = viz.trace(written.data)
    assert re.search(r"= \w+\[\d+:3\.0MiB\]\ndel \w+ # 3\.0MiB\nTOTAL", text), text
    if written.is_bounded:
        assert f"\n{FEW_EVENTS} entries\n" in text
    else:
        assert re.search(r"raise OutOfMemoryError # 1\.0GiB requested, [\d.]+MiB free", text), text
        assert ("segment_unmap" if written.mode == "mapped" else "cudaFree") in text


@pytest.mark.parametrize("plot", [viz.trace_plot, viz.segment_plot])
def test_plots_carry_the_whole_snapshot(written, plot):
    embedded = re.search(r'"base64": "([^"]+)"', plot(written.data))[1]
    assert pickle.loads(base64.b64decode(embedded)) == written.data


def test_events_undone_from_the_segments_give_back_only_memory_that_is_there(written):
    """The segment plot runs in a browser, where it steps back through the events like this."""
    page = 2 * MIB
    segments, (events,) = written.data["segments"], written.data["device_traces"]
    held = {at for each in segments for at in range(each["address"], each["address"] + each["total_size"], page)}
    peak = len(held)
    for event in reversed(events):
        if event["action"] == "oom":
            continue
        pages = set(range(event["addr"] // page * page, event["addr"] + event["size"], page))
        if event["action"] in ("segment_free", "segment_unmap"):
            assert not pages & held, event
            held |= pages
        else:
            assert pages <= held, event
            if event["action"] in ("segment_alloc", "segment_map"):
                held -= pages
        peak = max(peak, len(held))
    assert written.is_bounded or (held, peak * page) == (set(), written.peak_reserved_bytes)
    assert [event["time_us"] for event in events] == sorted(event["time_us"] for event in events)
