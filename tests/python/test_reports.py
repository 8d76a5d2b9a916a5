"""The `--html` reports in headless Chromium, on local files and with no network.

With REPORT_SCREENSHOTS naming a folder, each test leaves a picture of its page there.
"""

import json
import os
import pickle
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from conftest import CLEARWAY, ROOT
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

MIB = 1 << 20
MARKUP = "</script><img src=x onerror=window.ran=1><!--<script>\x1b[2J\u202e"
SPELLED_OUT = "</script><img src=x onerror=window.ran=1><!--<script>\\u{1b}[2J\\u{202e}"

Record = dict[str, Any]
Show = Callable[..., Page]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH: scripts/test installs it"
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def show(browser: Browser, tmp_path: Path, request: pytest.FixtureRequest) -> Iterator[Show]:
    """Runs a command and opens its report. The page must ask for nothing but itself, and raise no error."""
    page = browser.new_page(viewport={"width": 1240, "height": 900}, offline=True)
    report = tmp_path / "report.html"
    asked: set[str] = set()
    errors: list[str] = []
    page.on("request", lambda each: asked.add(each.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)

    def show(*arguments: str | Path) -> Page:
        result = subprocess.run([CLEARWAY, *arguments, "--html", report], capture_output=True, timeout=300, check=False)
        assert result.returncode in (0, 1) and not result.stderr, result.stderr
        page.goto(report.as_uri())
        settle(page)
        assert not errors
        if folder := os.environ.get("REPORT_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        return page

    yield show
    assert not re.search("NaN|undefined|Infinity|null", page.inner_text("body"))
    page.close()
    assert (errors, asked) == ([], {report.as_uri()})


def settle(page: Page) -> None:
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def point(plot: Locator, value: float, margin: int, y: float) -> None:
    """Moves the mouse to a value on the axis of a plot, which begins after `margin` pixels."""
    plot.scroll_into_view_if_needed()
    box, (low, high) = plot.bounding_box(), span(plot)
    assert box
    plot.page.mouse.move(box["x"] + margin + (value - low) / (high - low) * (box["width"] - margin - 2), box["y"] + y)


def span(plot: Locator) -> tuple[float, float]:
    settle(plot.page)
    return float(plot.get_attribute("data-from") or "nan"), float(plot.get_attribute("data-to") or "nan")


def tip(page: Page) -> str:
    return " ".join(page.inner_text("#tip").split())


def painted(plot: Locator, tone: str, rows: int | None = None) -> int:
    """How many pixels of a plot, or of its top rows, have a colour of the theme."""
    script = """(canvas, [tone, rows]) => {
      const wanted = colour(tone).match(/\\d+/g).map(Number);
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, rows ?? canvas.height);
      let found = 0;
      for (let at = 0; at < data.length; at += 4) found += wanted.every((part, i) => Math.abs(part - data[at + i]) < 4);
      return found;
    }"""
    return int(plot.evaluate(script, [tone, rows]))


def event(action: str, address: int, size: int, file: str | None = None) -> Record:
    record: Record = {"action": action, "addr": address, "size": size, "stream": 0}
    return record | {"frames": [{"filename": file, "line": 7, "name": "step"}]} if file else record


def write_snapshot(path: Path, *devices: list[Record]) -> Path:
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": list(devices)}))
    return path


def fragmenting(file: str) -> list[Record]:
    """10 MiB in a segment of 100 MiB keep that from serving, or making room for, the 110 MiB that follow."""
    far = 1 << 30
    events = [
        event("segment_alloc", 0, 100 * MIB),
        event("alloc", 0, 100 * MIB),
        event("free_completed", 0, 100 * MIB),
        event("alloc", 0, 10 * MIB),
        event("segment_alloc", far, 110 * MIB),
        event("alloc", far, 110 * MIB, file),
        event("free_completed", far, 110 * MIB),
        event("free_completed", 0, 10 * MIB),
        event("segment_free", 0, 100 * MIB),
        event("segment_free", far, 110 * MIB),
    ]
    return [each | {"time_us": 1_700_000_000_000_000 + 1000 * at**2} for at, each in enumerate(events)]


def write_profile(path: Path, rank: int, world_size: int, operator: str, first_us: int = 0) -> None:
    """Each step of 100 ms has a collective, and a sync under `operator` that waits 40 ms for it."""
    events: list[Record] = []
    for step in range(8):
        start = first_us + 100_000 * step
        host = {"ph": "X", "pid": 100 + rank, "tid": 1, "args": {"correlation": step}}
        where = {"device": 0, "stream": 20, "correlation": step, "Process Group Name": "0"}
        device = {"ph": "X", "pid": 0, "tid": 20, "args": where | {"Collective name": "allreduce"}}
        events += [
            host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": start, "dur": 10},
            device | {"cat": "kernel", "name": "ncclDevKernel_Generic", "ts": start + 20, "dur": 49_970},
            host | {"cat": "cpu_op", "name": operator, "ts": start + 9_000, "dur": 42_000, "args": {}},
            host | {"cat": "cuda_runtime", "name": "cudaDeviceSynchronize", "ts": start + 10_000, "dur": 40_000},
        ]
        events[-1]["args"] = {}
    path.write_text(json.dumps({"distributedInfo": {"rank": rank, "world_size": world_size}, "traceEvents": events}))


def write_dump(folder: Path, rank: int, world_size: int, issued: dict[str, int], frame: str | None = None) -> None:
    """Every rank is in every group, and has finished one collective of each. `frame` stands in a device sync."""
    members = list(range(world_size))
    wait = {"thread": "main", "rank": rank, "kind": "device", "what": "torch.cuda.synchronize()", "stack": [frame]}
    dump = {
        "format": "clearway-hang-dump",
        "version": 1,
        "pid": 100 + rank,
        "ranks": [rank],
        "world_size": world_size,
        "groups": [
            {"name": name, "members": members, "rank": rank, "enqueued": count, "completed": 1}
            for name, count in issued.items()
        ],
        "collectives": [
            {"group": name, "rank": rank, "sequence": count, "operation": "all_reduce"}
            for name, count in issued.items()
            if count > 1
        ],
        "waits": [wait] if frame else [],
    }
    (folder / f"dump-{rank}.json").write_text(json.dumps(dump))


def test_sample_shows_every_policy_and_zooms_by_mouse_and_keyboard(show: Show) -> None:
    page = show("replay", ROOT / "samples/llama_lora_checkpointed.pickle.gz")
    cards = " ".join(page.inner_text(".cards").split())
    assert re.search(r"requested 38.54 GiB.*Recorded 74.97 GiB.*PyTorch 74.97 GiB.*Expandable 42.34 GiB", cards)
    plot = page.get_by_label("Memory over time")
    assert all(painted(plot, tone) > 300 for tone in ["orange", "violet", "green"])
    page.get_by_role("button", name="Clearway").click()
    assert painted(plot, "green") == 0

    point(plot, 100_000, 64, 100)
    page.mouse.down()
    point(plot, 150_000, 64, 100)
    page.mouse.up()
    assert span(plot) == pytest.approx((100_000, 150_000), abs=600)
    plot.press("+")
    assert span(plot) == pytest.approx((112_500, 137_500), abs=600)
    plot.dblclick()
    assert span(plot) == (0, 293_514)


def test_pointer_gives_the_figures_of_an_instant_and_of_a_block(show: Show, tmp_path: Path) -> None:
    page = show("replay", write_snapshot(tmp_path / "run.pickle", fragmenting("train.py")))
    memory, address_map = page.get_by_label("Memory over time"), page.get_by_label("Address map")
    figures = "After 6 events, at 25.00 ms Requested 120.00 MiB Recorded 210.00 MiB PyTorch 210.00 MiB Expandable 120"
    point(memory, 6.5, 64, 100)
    assert tip(page).startswith(figures)
    page.get_by_label("Horizontal axis").select_option("By time")
    point(memory, 30e6, 64, 100)
    assert tip(page).startswith(figures)

    point(address_map, 50 * MIB, 90, 15)
    assert tip(page).startswith("Recorded Fragmentation 90.00 MiB Segment 100.00 MiB Address 0xa00000")
    point(address_map, 150 * MIB, 90, 60)
    assert re.fullmatch(r"PyTorch In use 110.00 MiB .* train.py:7 in step", tip(page))
    in_use = painted(address_map, "blue")
    page.get_by_role("row", name="train.py:7").hover()
    assert painted(address_map, "blue") / in_use == pytest.approx(10 / 120, abs=0.01)


def test_page_opens_on_the_device_that_does_not_fit(show: Show, tmp_path: Path) -> None:
    small = [event("alloc", 0, 8), event("free_completed", 0, 8)]
    page = show("replay", write_snapshot(tmp_path / "run.pickle", small, fragmenting("a.py")), "--capacity", "160MiB")
    expect(page.locator(".card", has_text="Does not fit")).to_contain_text("PyTorch")
    page.get_by_label("Device", exact=True).select_option("Device 0")
    expect(page.get_by_text("Fits 160.00 MiB")).to_have_count(3)


def test_snapshot_without_history_or_memory_still_has_a_page(show: Show, tmp_path: Path) -> None:
    expect(show("replay", write_snapshot(tmp_path / "empty")).get_by_text("no segments and no events")).to_be_visible()
    block = {"size": MIB, "requested_size": MIB, "state": "active_allocated"}
    segment = {"device": 0, "address": 1 << 63, "total_size": 2 * MIB, "stream": 0, "blocks": [block]}
    (tmp_path / "final").write_bytes(pickle.dumps([segment]))
    page = show("replay", tmp_path / "final")
    point(page.get_by_label("Address map"), 1.5 * MIB, 90, 15)
    assert "Fragmentation 1.00 MiB Segment 2.00 MiB Address 0x8000000000100000" in tip(page)


def test_million_events_lose_no_spike_and_redraw_with_work_bounded_by_the_pixels(show: Show, tmp_path: Path) -> None:
    """A fifth of the requests are live at the peak, so the address map is crowded too."""
    sizes = [1000 + 512 * (at % 7) for at in range(100_000)]
    kept = [event("alloc", at + 1, size) for at, size in enumerate(sizes)]
    churn = [event("alloc", 0, 3000), event("free_completed", 0, 3000)] * 200_000
    peak, spike = ([event("alloc", 0, mib * MIB), event("free_completed", 0, mib * MIB)] for mib in [1024, 1000])
    frees = [each | {"action": "free_completed"} for each in kept]
    events = [*kept, *churn, *peak, *churn[:50_000], *spike, *churn[50_000:], *frees]
    page = show("replay", write_snapshot(tmp_path / "long.pickle", events))
    assert (tmp_path / "report.html").stat().st_size < 10 * len(events)
    assert page.locator("*").count() < 1000

    memory = page.get_by_label("Memory over time")
    for name in ["Recorded", "PyTorch", "Expandable", "Clearway"]:
        page.get_by_role("button", name=name).click()
    assert 150 < painted(memory, "grey", rows=200) < 1000, "two spikes, and nothing else, reach this high"
    count_strokes = """(canvas) => {
      const context = canvas.getContext("2d");
      let strokes = 0;
      context.fillRect = context.lineTo = () => strokes++;
      canvas.dispatchEvent(new Event("repaint"));
      return strokes;
    }"""
    for plot in [memory, page.get_by_label("Address map")]:
        assert 1000 < plot.evaluate(count_strokes) < 20_000


def test_stalls_lie_on_the_lane_of_their_rank(show: Show, tmp_path: Path) -> None:
    (job := tmp_path / "job").mkdir()
    for rank in range(18):
        write_profile(job / f"trace-{rank}.json", rank, 18, f"aten::op{rank}")
    page = show("check", job)
    plot = page.get_by_label("Stalls by rank")
    assert painted(plot, "red") > 10_000 and painted(plot, "blue") > 10_000
    point(plot, 130e6, 100, 34 * 2 + 10)
    assert re.fullmatch(r"rank 2 Device-wide sync 40.00 ms .*aten::op2 At 110.00 ms, .*", tip(page))
    point(plot, 130e6, 100, 34 * 2 + 26)
    assert tip(page).startswith("rank 2 Collective 49.97 ms")
    page.get_by_label("Ranks", exact=True).select_option(index=1)
    point(plot, 130e6, 100, 34 + 10)
    assert "aten::op17" in tip(page)


def test_profiles_of_different_days_each_start_at_zero(show: Show, tmp_path: Path) -> None:
    for rank in range(2):
        write_profile(tmp_path / f"trace-{rank}.json", rank, 2, "aten::item", first_us=rank * 10**11)
    plot = show("check", tmp_path).get_by_label("Stalls by rank")
    point(plot, 130e6, 100, 34 + 10)
    assert re.fullmatch(r"rank 1 .* At 110.00 ms, .*", tip(plot.page))


def test_wait_graph_draws_a_cycle_with_its_host_waits(show: Show, tmp_path: Path) -> None:
    write_dump(tmp_path, 0, 2, {"data": 2, "model": 1}, "tune.py:12 in time_product")
    write_dump(tmp_path, 1, 2, {"data": 1, "model": 2}, "train.py:40 in step")
    page = show("check", tmp_path)
    assert page.locator(".graph .edge").all_text_contents() == ["all_reduce 2group data", "all_reduce 2group model"]
    page.locator(".graph .box", has_text="rank 0").hover()
    assert "torch.cuda.synchronize()" in tip(page) and tip(page).endswith("tune.py:12 in time_product")


def test_wait_graph_of_many_ranks_has_a_box_for_each_position(show: Show, tmp_path: Path) -> None:
    for rank in range(256):
        write_dump(tmp_path, rank, 256, {"data": 1 if rank == 9 else 2})
    boxes = show("check", tmp_path).locator(".graph .box .title")
    assert sorted(boxes.all_text_contents()) == ["rank 9", "ranks 0\u20138, 10\u2013255"]


def test_text_from_the_input_stays_text(show: Show, tmp_path: Path) -> None:
    (job := tmp_path / "<img src=x onerror=window.ran=1>").mkdir()
    for rank in range(2):
        write_profile(job / f"trace-{rank}.json", rank, 2, MARKUP)
        write_dump(job, rank, 2, {MARKUP: 1 + rank}, MARKUP)
    snapshot = write_snapshot(tmp_path / "<img src=y>", fragmenting(MARKUP + ".py"))
    for arguments, mark in [(("replay", snapshot), "canvas"), (("check", job), "canvas, .graph .box")]:
        page = show(*arguments)
        assert SPELLED_OUT in page.inner_text("main") and page.inner_text("h1") == arguments[1].name
        for each in page.locator(mark).all():
            each.hover()
            assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
