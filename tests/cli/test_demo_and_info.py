import re
import sys
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread

import hjtorch
from hjtorch.cli import demo, main


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(demo, "POINTS", 200)
    monkeypatch.setattr(demo, "PIXELS", 60)


def test_the_demo_matches_its_closed_form_and_draws(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    x = torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu")
    assert re.search(rf"Backend +{hjtorch.backend_for(x)}", out) and "plain torch" in out
    assert float(re.search(r"Error +(\S+),", out)[1]) < 1e-6
    assert imread(tmp_path / "hjtorch-demo.png")[..., :3].std() > 0.1


def test_the_demo_fails_on_a_wrong_answer(small, tmp_path, monkeypatch, capsys):
    forward = hjtorch.nn.MaxPlusHJ.forward
    monkeypatch.setattr(hjtorch.nn.MaxPlusHJ, "forward", lambda *args: forward(*args) + 0.01)
    assert main(["demo", "--output", str(tmp_path / "demo.png")]) == 1
    assert "error must be under" in capsys.readouterr().err


def test_the_demo_names_a_path_that_it_cannot_write(small, tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path / "missing" / "demo.png")]) == 1
    assert "missing" in capsys.readouterr().err


def test_info_gives_the_backend_and_the_versions(capsys):
    assert main(["info"]) == 0
    rows = dict(re.split(r" {2,}", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (rows["hjtorch"], rows["torch"]) == (hjtorch.__version__, torch.__version__)
    assert rows["cpu backend"].startswith(hjtorch.backend_for(torch.empty(1)))
    assert rows["instruction set"]


def test_info_reads_a_triton_whose_distribution_has_another_name(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.7.0+rocm"))
    assert main(["info"]) == 0 and re.search(r"triton +3.7.0\+rocm", capsys.readouterr().out)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["info"]) == 0 and re.search("triton +not installed", capsys.readouterr().out)
