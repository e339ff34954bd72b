"""Two gloo ranks on the loopback interface, against one process on the joined batches."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hjtorch.mnist import load, load_model, train
from tests.mnist.ranks import RUNS, gradients


@pytest.fixture(scope="module")
def output(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *torchrun.split(), "-m", "tests.mnist.ranks", folder, path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment)
    return path


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_distributed_data_parallel_averages_the_gradients(output):
    torch.testing.assert_close(torch.load(output / "rank1.pt")["gradients"], gradients())


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_train_as_one_process_does(output, folder, name):
    (first, report), (second, _) = (torch.load(output / f"rank{rank}.pt")[name] for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, load_model(output / f"{name}.pt").state_dict(), rtol=0, atol=0)
    alone = train(load(folder), RUNS[name])
    torch.testing.assert_close(first, alone.model.state_dict(), rtol=0, atol=1e-8)
    assert (report["processes"], report["test_accuracy"]) == (2, alone.report["test_accuracy"])
