"""The manual's examples run, and what it points at exists. `dev/manual` runs its Rust examples."""

import itertools
import json
import os
import re
import subprocess
from collections import defaultdict

import pytest
from conftest import CLEARWAY, ROOT, TORCH, command
from markdown_it import MarkdownIt

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md"), ROOT / "samples/README.md"])
PARSED = {page: MarkdownIt("commonmark").enable("table").parse(page.read_text()) for page in PAGES}
TOP_FOLDERS = "benches|crates|dev|docs|nullgpu|python|samples|scripts|tests"


def blocks(language):
    return [(page, it.content) for page in PAGES for it in PARSED[page] if it.type == "fence" and it.info == language]


def inline(kind):
    return [(page, it) for page in PAGES for token in PARSED[page] for it in token.children or [] if it.type == kind]


def anchors(page):
    titles = (text.content for start, text in itertools.pairwise(PARSED[page]) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, it.attrs["href"]) for page, it in inline("link_open")]
    links += [(page, it.attrs["src"]) for page, it in inline("image")]
    broken, reached = [], {ROOT / "README.md", ROOT / "samples/README.md"}
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not link.startswith("https://") and (not target.exists() or (anchor and anchor not in anchors(target))):
            broken.append(f"{page.name}: {link}")
        if page == ROOT / "README.md":
            reached.add(target)
    assert broken == []
    assert set(PAGES) - reached == set()


def test_every_path_that_is_named_exists():
    texts = [*blocks("sh"), *((page, it.content) for page, it in inline("code_inline"))]
    named = {path for _, text in texts for path in re.findall(rf"(?<![\w/.-])(?:{TOP_FOLDERS})/[\w/.*-]*[\w*]", text)}
    assert len(named) > 40
    assert [path for path in named if not any(ROOT.glob(path))] == []


def test_every_option_that_a_command_is_given_exists():
    options = defaultdict(set)
    for _, text in blocks("sh"):
        for name, words in re.findall(r"\bclearway (run|plan|replay|check|doctor|tune)\b(.*)", text):
            options[name].update(re.findall(r"--[\w-]+", re.split(r" -- |\.py|#", words)[0]))
    assert len(options) == 6
    for name, given in options.items():
        assert given <= set(re.findall(r"--[\w-]+", command(CLEARWAY, name, "--help"))), name


def test_every_setting_is_in_the_reference():
    report = json.loads(command(CLEARWAY, "doctor", "--json", CLEARWAY_BACKEND="host"))
    listed = set(re.findall(r"`(CLEARWAY_\w+)`", (ROOT / "docs/reference/settings.md").read_text()))
    assert {setting["name"] for setting in report["settings"]} - listed == set()


def test_every_page_with_rust_is_a_doctest():
    included = (ROOT / "dev/manual/lib.rs").read_text()
    assert [page for page, _ in blocks("rust") if str(page.relative_to(ROOT)) not in included] == []


@pytest.mark.parametrize("page", sorted({page for page, _ in blocks("python")}), ids=lambda page: page.stem)
def test_the_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(text for where, text in blocks("python") if where == page))
    # NVIDIA's profiling library cannot attach to the stand-in.
    devices = {"NULLGPU_DEVICES": "0"} if "torch.profiler" in page.read_text() else {}
    command(CLEARWAY, "run", "example.py", cwd=tmp_path, **devices)


def sessions():
    """What each series of commands is shown to print. Two pages may show one series."""
    shown = defaultdict(list)
    for _, text in blocks("console"):
        steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
        shown[tuple(line for line, _ in steps)].append([output for _, output in steps])
    return [pytest.param(lines, outputs, id=lines[-1]) for lines, outputs in shown.items()]


@pytest.mark.skipif(TORCH != (2, 16), reason="the manual shows the figures of the pinned PyTorch")
@pytest.mark.parametrize(("lines", "shown"), sessions())
def test_a_session_prints_what_is_shown(lines, shown, tmp_path):
    """`...` stands for any text, and lines may break elsewhere."""
    for folder in ("samples", "crates"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = os.pathsep.join([os.path.dirname(CLEARWAY), os.environ["PATH"]])
    for line, outputs in zip(lines, zip(*shown, strict=True), strict=True):
        printed = subprocess.run(
            [ROOT / "nullgpu/run", "sh", "-c", f"{line} 2>&1"],
            env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "NULLGPU_DISTINCT_HANDLES": "1"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            text=True,
            timeout=600,
            check=False,
        ).stdout
        for output in outputs:
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in output.split("..."))
            assert re.fullmatch(pattern, " ".join(printed.split())), printed
