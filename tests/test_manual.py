"""Everything that the manual shows runs: its Python blocks, the docstrings' examples and the examples."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("[a-z]*.py"))
DOCUMENTED = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "hjtorch").rglob("*.py"))
    if b">>>" in path.read_bytes()
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dtype = torch.get_default_dtype()
    yield
    torch.set_default_dtype(dtype)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!\w+:|#)([^)#]+)", text)]
    named = [
        ROOT / path
        for path in re.findall(r"`((?:tests|bench|examples|csrc|kernels|hjtorch)/[\w/]+\.\w+)`", text)
    ]
    scripts = [ROOT / "bench" / f"{name}.py" for name in re.findall(r"-m bench\.(\w+)", text)]
    assert [
        path for path in links + named + scripts if not path.exists() and "results" not in path.parts
    ] == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstrings_run(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_examples_draw_their_pictures(example, monkeypatch):
    if "sklearn" in example.read_text():
        pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", [example.name, "--quick"])
    monkeypatch.syspath_prepend(example.parent)
    runpy.run_path(str(example), run_name="__main__")
    assert Path(f"{example.stem}.png").read_bytes().startswith(b"\x89PNG")
