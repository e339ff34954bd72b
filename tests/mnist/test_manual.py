"""The `hjtorch mnist` commands that the manual shows run, on a small data set."""

import re
import shlex
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "mnist.md"


@pytest.mark.parametrize("options", re.findall(r"^hjtorch mnist(.*)$", PAGE.read_text(), re.M))
def test_command(options, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brief = [] if "least-squares" in options else ["--epochs", 1, "--width", 8]
    report = command(*shlex.split(options, comments=True), *brief, "--report", tmp_path / "report.json")
    assert 0 <= report["test_accuracy"] <= 1
