"""Two gloo ranks on loopback."""

import os
import subprocess
import sys

import pytest
import torch

from hjtorch.optim import _preconditioning
from tests.optim import ranks
from tests.optim.problems import assert_identical


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, "-m", "tests.optim.ranks", str(rank), folder] for rank in range(2)]
    processes = [subprocess.Popen(command, cwd=pytestconfig.rootpath, env=env) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("setup", ranks.SETUPS, ids=str)
def test_two_ranks_equal_one_process(results, setup, monkeypatch):
    monkeypatch.setattr(_preconditioning, "SLOW_SOLVE", ranks.SLOW_SOLVE)
    assert_identical(results[0][setup], results[1][setup])
    torch.testing.assert_close(results[0][setup], ranks.iterates(*setup), rtol=1e-8, atol=1e-8)


def test_two_ranks_precondition_as_one_process_does(results, monkeypatch):
    monkeypatch.setattr(_preconditioning, "SLOW_SOLVE", ranks.SLOW_SOLVE)
    alone = [ranks.preconditioned(norm) for norm in (False, True)]
    assert_identical(results[0]["preconditioned"], results[1]["preconditioned"])
    torch.testing.assert_close(results[0]["preconditioned"], alone, rtol=1e-8, atol=1e-8)


def test_two_ranks_collect_batches_as_one_process_does(results):
    history = ranks.collecting()
    assert any(collected for _, collected in history)
    assert_identical(results[0]["collecting"], results[1]["collecting"])
    torch.testing.assert_close(results[0]["collecting"], history, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("fault", ranks.FAULTS, ids=str)
def test_a_fault_on_one_rank_undoes_the_step_on_both(results, fault):
    messages = ["not finite"] * 2 if fault[1] == "nan" else ["another rank", "bad batch"]
    for result, message in zip(results, messages, strict=True):
        told, stayed, next_status = result[fault]
        assert message in told and stayed and next_status == "ok"


def test_distributed_data_parallel_is_redirected(results):
    assert "process_group=" in results[0]["wrapped"]
