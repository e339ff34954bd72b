"""The table that `RiccatiHJ.integrated` gives: its values, its export, and that it is never out of date."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.riccati.problems import TURN, eye, tracker

METHODS = ["value", "momentum", "control", "time_derivative", "active"]


def tolerances(dtype):
    return {"atol": 2e-5, "rtol": 2e-5} if dtype == torch.float32 else {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_answers_as_the_net_does(device, dtype):
    net = tracker().to(device, dtype).requires_grad_(False)
    table, x = net.integrated(), 2 * torch.randn(6, 2, dtype=dtype, device=device)
    t = torch.tensor([0, 0.3, 1, 1.5, 1.99, 2], dtype=dtype, device=device)
    for name in METHODS:
        expected = getattr(net, name)(x, t)
        for method in getattr(table, name), getattr(copy.deepcopy(table).to(dtype), name):
            assert_close(method(x, t), expected, **tolerances(dtype))
            for k in range(6):
                assert_close(method(x[k], t[k].item()), expected[k], **tolerances(dtype))
                assert_close(method(x[k, None], t[k]), expected[k, None], **tolerances(dtype))
    assert_close(net.integrated("control")(x, t), table.control(x, t))
    with pytest.raises(ValueError, match="output must be one of"):
        net.integrated("u")


def test_derivatives_in_x_and_t():
    with torch.inference_mode():
        table = tracker().integrated()
    x, t = torch.randn(5, 2), 2 * torch.rand(5)
    expected = table.momentum(x, t), table.time_derivative(x, t)
    assert_close(torch.vmap(torch.func.grad(table, (0, 1)))(x, t), expected)
    point, time = x[0].requires_grad_(), t[0].requires_grad_()
    assert_close(torch.autograd.grad(table(point, time), (point, time)), (expected[0][0], expected[1][0]))
    with torch.autograd.forward_ad.dual_level():
        value = table(torch.autograd.forward_ad.make_dual(x[0], x[1]), t[0].item())
        assert_close(torch.autograd.forward_ad.unpack_dual(value).tangent, expected[0][0] @ x[1])


@pytest.mark.parametrize("output, strict", [("time_derivative", False), ("control", True)])
def test_export_uses_only_torchs_operators(output, strict):
    model, batch = tracker().integrated(output), {0: torch.export.Dim("batch")}
    program = torch.export.export(
        model, (torch.randn(5, 2), torch.rand(5)), dynamic_shapes=(batch, batch), strict=strict
    )
    assert "hjtorch" not in " ".join(str(node.target) for node in program.graph.nodes)
    for points in 1, 2, 37:
        x, t = torch.randn(points, 2), 2 * torch.rand(points)
        assert_close(program.module()(x, t), model(x, t))
    assert program.module()(torch.randn(2, 2), torch.tensor([-1.0, 3.0])).isnan().all()


def test_onnx_gives_the_controller_in_float32():
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = tracker().integrated("control").float().eval()
    x, t = torch.randn(5, 2).float(), torch.tensor(0.0).float()
    program = torch.onnx.export(model, (x, t), dynamic_shapes=({0: "batch"}, None), verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for points, t in zip([1, 2, 37], torch.tensor([0, 0.7, 2]).float(), strict=True):
        x = torch.randn(points, 2).float()
        (control,) = session.run(None, {"x": x.numpy(), "t": t.numpy()})
        assert_close(torch.from_numpy(control), model(x, t), **tolerances(torch.float32))


def test_the_net_itself_names_what_exports_and_still_compiles():
    net, x = tracker(), torch.randn(3, 2)
    with pytest.raises(NotImplementedError, match=r"net.integrated\(\)"):
        torch.export.export(net, (x,))
    assert_close(torch.compile(net, backend="eager")(x, 0.5), net(x, 0.5))


@pytest.mark.parametrize(
    "change",
    [
        lambda net, closed: net.a.data.add_(1),
        lambda net, closed: setattr(net.b, "data", net.b.data + 1),
        lambda net, closed: net.C.numpy().fill(1),
        lambda net, closed: setattr(net, "A", None),
        lambda net, closed: setattr(net, "horizon", 3.0),
        lambda net, closed: net.load_state_dict(net.state_dict() | {"b": -net.b}),
        lambda net, closed: closed.mul_(2),
    ],
)
def test_it_refuses_to_answer_once_its_net_has_changed(change):
    closed, x = TURN.clone(), torch.randn(2)
    net = tracker(A=lambda t: closed * t, B=eye(2), R=None, reference=None)
    table = net.integrated()
    before, snapshot = table(x), copy.deepcopy(table)
    change(net, closed)
    for stale in table, pickle.loads(pickle.dumps(table)):
        with pytest.raises(RuntimeError, match="has changed"):
            stale(x)
    assert snapshot(x) == before
    table.load_state_dict(snapshot.state_dict())
    assert table(x) == before


def test_compiling_and_exporting_see_a_change_too():
    net, x, t = tracker(), torch.randn(3, 2), torch.rand(3)
    table = net.integrated()
    compiled = torch.compile(table, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, t), table(x, t))
    net.a.data += 1
    for run in compiled, lambda *example: torch.export.export(table, example):
        with pytest.raises(RuntimeError, match="has changed"):
            run(x, t)
