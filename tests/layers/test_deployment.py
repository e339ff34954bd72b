"""Export to torch.export and ONNX, and training with DistributedDataParallel."""

import sys

import pytest
import torch
from torch import distributed, nn

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from tests.layers.oracle import assert_close


class Everything(nn.Module):
    """Each layer, each method and each way of giving the time."""

    def __init__(self):
        super().__init__()
        self.sharp = MaxPlusHJ(3, 6, heads=2, times=2)
        self.smooth = LogSumExpHJ(3, 6, eps=0.2, learn_eps=True)
        self.viscous = ViscousHJ(2, 6, eps=0.01)
        with torch.no_grad():
            self.smooth.gamma[0] = torch.inf

    def forward(self, x, t):
        return (
            self.viscous(self.sharp(x, 0.5), t),
            self.sharp.active(x, torch.stack([t, 1 - t], -1)),
            self.sharp.momentum(x),
            self.sharp.time_derivative(x),
            self.smooth(x, t[0]),
            self.smooth.momentum(x, t),
            self.smooth.time_derivative(x, 0.5),
            self.smooth.laplacian(x, t),
        )


def inputs(points):
    return torch.randn(points, 3), torch.rand(points)


def assert_same(run, model):
    for points in 1, 2, 37:
        arguments = inputs(points)
        for actual, expected in zip(run(*arguments), model(*arguments), strict=True):
            assert_close(torch.as_tensor(actual), expected, torch.float32)


def dynamic_batch():
    return ({0: torch.export.Dim("batch")},) * 2


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_emits_only_torch_operators(strict):
    model = Everything()
    program = torch.export.export(model, inputs(5), dynamic_shapes=dynamic_batch(), strict=strict)
    assert not any("hjtorch" in str(node.target) for node in program.graph.nodes)
    assert_same(program.module(), model)


def test_an_exported_layer_stays_finite_at_tiny_eps_and_shows_nan():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.smooth, self.sharp = LogSumExpHJ(3, 6, eps=1e-36), MaxPlusHJ(3, 6)

        def forward(self, x):
            return self.smooth(x), self.smooth.momentum(x), self.sharp.momentum(x)

    model, x = Both(), 1e5 * torch.randn(5, 3)
    x[0, 0] = torch.nan
    for actual, expected in zip(torch.export.export(model, (x,)).module()(x), model(x), strict=True):
        assert_close(actual, expected)


def test_onnx_runtime(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model, path = Everything().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, inputs(5), path, dynamic_shapes=dynamic_batch())
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_same(lambda x, t: session.run(None, {"x": x.numpy(), "t": t.numpy()}), model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed torch.jit.trace")
def test_jit_trace():
    model = Everything().requires_grad_(False)
    assert_same(torch.jit.trace(model, inputs(5)), model)


def train_on_half(rank, store):
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(
        MaxPlusHJ(3, 4, heads=5),
        LogSumExpHJ(5, 4, heads=2, eps=0.3, learn_eps=True),
        ViscousHJ(2, 4, eps=0.3),
    )
    parallel = nn.parallel.DistributedDataParallel(model)
    for x in torch.randn(2, 10, 3):  # A second step fails if the first left a parameter unused.
        model.zero_grad()
        expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        parallel(x.chunk(2)[rank]).square().mean().backward()
        for parameter, grad in zip(model.parameters(), expected, strict=True):
            assert_close(parameter.grad, grad)
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_on_half, (tmp_path / "store",), nprocs=2)
