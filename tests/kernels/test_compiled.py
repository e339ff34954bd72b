"""Every tile compiles for real cards, and the GPU scripts run. Each needs a process of its own."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
from hjtorch.kernels import plan  # noqa: E402


def run(*arguments, interpret=False):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("families", ["^halves", "^(?!halves)"], ids=["halves", "others"])
@pytest.mark.parametrize("capability", [90, 86])
def test_every_tile_compiles_within_the_cards_shared_memory(capability, families):
    assert "scan" in run("bench.compiled", "--capability", capability, "--only", families)


@pytest.mark.parametrize("section", plan.tiles())
def test_a_fused_gradient_multiplies_in_the_steps_of_its_forward_pass(section):
    table, card = plan.tiles()[section], plan.Card(section, 1)
    for key, (own, _, depth, *_) in table.items():
        family, task, widest = key.split()
        if task == "gradient" and widest != "inf" and not family.startswith("fma"):
            forward = table[plan.entry(card, family, "lse", int(widest))]
            assert min(depth, forward[2]) >= int(widest) and min(own, forward[0]) >= 64


def test_the_sweep_writes_a_whole_table(tmp_path):
    table = tmp_path / "tiles.json"
    options = "--quick", "--only", "fma (max 4|any 16)", "--table", table, "--output", tmp_path
    run("bench.tune", *options, interpret=not torch.cuda.is_available())
    assert [float(row["ms"]) > 0 for row in csv.DictReader((tmp_path / "tune.csv").open())] == [True, True]
    assert json.loads(table.read_text())["hopper"].keys() == plan.tiles()["hopper"].keys()
