"""The value function as a module: derivatives, changes, saving, export, threads and bad input."""

import copy
import io
import math
import multiprocessing
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from hjtorch import convex
from hjtorch.control import reach
from hjtorch.nn import LogSumExpHJ
from tests.control.cases import DOUBLE_INTEGRATOR, INF, SETS, TARGETS, randn, random_system, tensor

A, B = DOUBLE_INTEGRATOR


def docking(**changes):
    problem = {
        "A": A,
        "B": B,
        "controls": convex.Box(-1, 1),
        "target": convex.Ball([0, 0], 0.1),
        "horizon": 1.0,
    }
    return reach(**problem | {"steps": 10} | changes)


def check_derivatives(evaluate, tensors, tolerance=2e-4):
    """Compare each tensor's gradient with a central difference along a random direction."""
    gradients = torch.autograd.grad(evaluate(), tensors)
    for value, gradient in zip(tensors, gradients, strict=True):
        direction, sides = 1e-4 * torch.randn_like(value) * value.isfinite(), []
        for sign in 1, -2, 1:
            value.data += sign * direction
            sides.append(evaluate().item() if len(sides) < 2 else None)
        expected = (sides[0] - sides[1]) / 2e-4
        assert (gradient * direction).sum().item() / 1e-4 == pytest.approx(
            expected, rel=tolerance, abs=tolerance
        )


@pytest.mark.parametrize(
    ("controls", "target", "disturbances"),
    [
        ("box", "ball", None),
        ("ball", "polytope", None),
        ("ellipsoid", "squared 1-norm", None),
        ("polytope", "box", None),
        ("box", "box", "polytope"),
        ("polytope", "ellipsoid", "ball"),
        ("ball", "polytope", "box"),
    ],
)
def test_derivatives_in_everything(controls, target, disturbances, device):
    matrices = [nn.Parameter(a) for a in (*random_system(3, 2), randn(3, 2))]
    game = {"E": matrices[2], "disturbances": SETS[disturbances](2, 0.1)} if disturbances else {}
    V = reach(
        *matrices[:2],
        controls=SETS[controls](2),
        target=TARGETS[target](3),
        horizon=1.0,
        steps=5,
        tolerance=1e-8,
        **game,
    )
    x = (randn(4, 3) * torch.logspace(-1, 0.5, 4)[:, None]).to(device).requires_grad_()
    weights = randn(4).to(device)
    check_derivatives(lambda: V.to(device)(x, 0.1) @ weights, [x, *V.to(device).parameters()])


def test_derivatives_reach_closures_layers_and_tensors_that_share_a_source():
    rate, bound, center = (tensor(a).requires_grad_() for a in (0.7, 0.5, [0.3, -0.2]))
    layer, x = LogSumExpHJ(2, 5, eps=0.3, dtype=torch.float64), 2 * randn(3, 2)

    def value():
        V = docking(A=lambda t: A * (1 + rate * t), controls=convex.Box(-2 * bound, bound), steps=3)
        return V.tube(x).sum()

    check_derivatives(value, [rate, bound])
    for target, tensors in (lambda y: (y - center).abs().sum(-1), [center]), (layer, [layer.p, layer.gamma]):
        V = docking(target=target, steps=3, tolerance=1e-8)
        check_derivatives(lambda V=V: V(x).sum(), tensors, 1e-3)
    V = docking(controls=convex.Box(0.1, INF))
    check_derivatives(lambda: V(x).sum(), [V.controls.lower, V.target.center], 1e-3)


def test_functional_call_and_the_limits_of_autograd():
    V, x, radius = docking(), tensor([[3, 0]]).requires_grad_(), tensor(0.5).requires_grad_()
    value = torch.func.functional_call(V, {"target.radius": radius}, (x,))
    assert value.item() == pytest.approx(V(x).item() - 0.4) and torch.autograd.grad(value, radius)[0] == -1
    (slope,) = torch.autograd.grad(V(x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        slope.square().sum().backward()
    with pytest.raises(NotImplementedError, match="no derivative in t"):
        V(x, torch.tensor(0.5, requires_grad=True))
    with pytest.raises(NotImplementedError, match="torch.func"):
        torch.vmap(V)(x)
    with torch.inference_mode():
        V.horizon = 2.0
        expected = V(x.detach())
    V(x).backward()
    assert torch.equal(torch.compile(V, backend="eager")(x), expected) and V.target.radius.grad == -1


def test_training_finds_the_least_bound_that_reaches():
    bound = nn.Parameter(tensor(1.0))
    V = docking(controls=convex.Ball(torch.zeros(1), bound), target=convex.Norm())
    optimiser = torch.optim.SGD([bound], 1.0)
    for _ in range(25):
        optimiser.zero_grad()
        V(tensor([1, 0])).backward()
        optimiser.param_groups[0]["lr"] = V(tensor([1, 0])).item() / (bound.grad.item() ** 2 + 1e-3)
        optimiser.step()
    assert bound.item() == pytest.approx(4, abs=1e-3)


def test_no_change_leaves_a_stale_result(device):
    x, gain = tensor([3, 1]).to(device), {"value": 1.0}
    V = docking(B=lambda t: B * gain["value"], target=convex.Union(convex.Ball([0, 0], 0.1)), steps=2).to(
        device
    )
    changes = [
        lambda: V.controls.lower.data.mul_(2),
        lambda: setattr(V.target.parts[0].center, "data", tensor([1, 0]).to(device)),
        lambda: V.A.mul_(2),
        lambda: gain.update(value=0.5),
        lambda: V.target.parts.append(convex.Ball([3, 0], 0.1)),
        lambda: setattr(V, "controls", convex.Ball(0, 0.2)),
        lambda: setattr(V, "horizon", 2.0),
        lambda: V.half() and V.A.mul_(2),
        lambda: V.A.data.mul_(2),
    ]
    for change in changes:
        before = V(x)
        change()
        assert V(x) != before and V(x).item() == pytest.approx(copy.deepcopy(V)(x).item())
    V.controls.radius.data.fill_(-1)
    with pytest.raises(ValueError, match="must not be empty"):
        V(x)


GAINS = {"early": 1.0}


class Plant:
    __slots__ = "gain", "state"

    def matrix(self, t):
        return B * (self.gain if t < 0.2 else 1)


def test_a_change_in_a_function_of_t_is_seen_at_whatever_time_it_acts(monkeypatch):
    table, array, plant, x = torch.ones(2), np.ones(2), Plant(), tensor([3, 1])
    plant.gain, plant.state, gain, calls = 1.0, 0, 1.0, []
    settings, net = types.SimpleNamespace(gains=[1.0]), nn.Linear(1, 1)

    def inputs(t):
        calls.append(t)
        early = table[0] * array[0] * gain * GAINS["early"] * settings.gains[0] * net(t[None]).exp()
        return plant.matrix(t) * (early if t < 0.2 else 1)

    def rebind():
        nonlocal gain
        gain = 0.9

    V = docking(B=inputs, steps=1).requires_grad_(False)
    for change in (
        lambda: table.mul_(0.9),
        lambda: array.fill(0.9),
        rebind,
        lambda: monkeypatch.setitem(GAINS, "early", 0.9),
        lambda: settings.gains.insert(0, 0.9),
        lambda: setattr(plant, "gain", 0.9),
        lambda: net.bias.data.sub_(0.1),
    ):
        before = V(x)
        change()
        assert V(x) > before + 1e-4
    assert V(x).item() == pytest.approx(docking(B=inputs, steps=1)(x).item())
    # Neither the function's own log nor an attribute that it does not read causes a new integration.
    plant.state, count = 1, len(calls)
    V.control(x), V.control(x)
    assert len(calls) <= count + 2


def test_a_function_of_t_may_read_the_module_that_holds_the_value():
    class Planner(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains, self.calls = nn.Parameter(tensor([1, 1])), 0
            self.value = docking(B=lambda t: self.inputs(t), steps=2)

        def inputs(self, t):
            self.calls += 1
            return B * self.gains[int(t > 0.5)]

    planner, x = Planner(), tensor([3, 1])
    check_derivatives(lambda: planner.value(x), [planner.gains])
    planner.value.control(x)
    count = planner.calls
    planner.value.control(x)
    assert planner.calls == count + 1


def test_derivatives_reach_a_tensor_that_acts_only_at_some_times():
    early, late = (tensor(1.0).requires_grad_() for _ in range(2))
    V = docking(B=lambda t: B * (early if t < 0.5 else late), steps=1)
    check_derivatives(lambda: V(tensor([3, 1])), [early, late])


def test_matrices_may_be_sparse_or_views_of_arrays():
    x = randn(3, 2)
    for matrices in {"A": A.to_sparse()}, {"B": np.array([[1], [0]])[::-1]}:
        assert torch.equal(docking(**matrices)(x), docking()(x))


def test_saved_value_functions_load_or_name_the_difference():
    V, x = docking(horizon=2.0, steps=np.int64(4), controls=convex.Box(-2, 1)), randn(5, 2)
    other = docking(steps=3)
    other.load_state_dict(V.state_dict())
    torch.save(V, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(other(x), V(x)) and torch.equal(torch.load(file, weights_only=False)(x), V(x))
    with pytest.raises(RuntimeError, match="its B was"):
        docking(B=lambda t: B * t).load_state_dict(docking(B=lambda t: B).state_dict())


def test_the_layer_runs_in_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    V, x = docking(), torch.randn(40, 2)
    torch.onnx.export(V.as_layer(x).eval(), (x,), tmp_path / "layer.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "layer.onnx")
    (values,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(values), V(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_get_the_same_values():
    V, x = docking().requires_grad_(False), randn(3000, 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = V(x)
        with ThreadPoolExecutor(4) as pool:
            torch.testing.assert_close(torch.stack(list(pool.map(V, x[:200]))), expected[:200])
        child = multiprocessing.get_context("fork").Process(
            target=lambda: exit(V(x).tolist() != expected.tolist())
        )
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0


GUSTS = {"E": B, "disturbances": convex.Box(-0.1, 0.1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: docking(A=lambda x, u: x), "Only linear dynamics"),
        (lambda: docking(A=lambda x: torch.stack([x[1], -x[0].sin()])), "Only linear dynamics"),
        (lambda: docking(A=lambda x: -x.sin()), "Only linear dynamics"),
        (lambda: docking(A=object()), "Only linear dynamics"),
        (lambda: docking(A=A.numpy() * 1j), "A must be real"),
        (lambda: docking(A=-1), r"pass \[\[a\]\]"),
        (lambda: docking(A=B), "A must be square"),
        (lambda: docking(B=B.T), "a row for each of the 2 states"),
        (lambda: docking(B=B[:, 0]), r"B\[:, None\]"),
        (lambda: docking(A=A * math.nan), "A must be finite"),
        (lambda: docking(A=lambda t: A / t), "at t = 0 contains NaN"),
        (lambda: docking(A=1e3 * torch.eye(2)), "within float64"),
        (lambda: docking(controls=(-1, 1)), r"convex.Box\(lower, upper\)"),
        (lambda: docking(controls=convex.Ball([0, 0], 1)), "controls must have 1 coordinates"),
        (lambda: docking(controls=convex.Polytope([[1], [-1]], [-1, 0])), "controls must not be empty"),
        (lambda: docking(target=convex.Polytope([[1, 1], [-1, -1]], [-1, 0])), "target must not be empty"),
        (lambda: docking(target=convex.Box(-INF, INF)), "a finite bound"),
        (lambda: docking(target=lambda y: 1 - y.norm(dim=-1)), "target must be convex"),
        (lambda: docking(target=lambda y: y.square().sum()), "Reduce over the last axis"),
        (lambda: docking(target=3), "target must be a function"),
        (lambda: docking(horizon=-1.0), "horizon must be a positive"),
        (lambda: docking(steps=2.5), "steps must be a whole number"),
        (lambda: docking(steps=10**6, **GUSTS), "Use fewer steps"),
        (lambda: docking(E=B), "given together"),
        (lambda: docking(E=B, disturbances=convex.Box(0, INF)), "disturbances must be bounded"),
        (lambda: docking(controls=convex.Box(0, INF), **GUSTS), "controls must be bounded"),
        (lambda: docking()(torch.zeros(3)), r"x must have shape \[..., 2\]"),
        (lambda: docking()([0.0, 0.0]), "x must be a torch tensor"),
        (lambda: docking().control(tensor([0, math.nan])), "x must be finite"),
        (lambda: docking().time_to_reach(tensor([[0, 0], [INF, 0]])), "x must be finite"),
        (lambda: docking()(torch.zeros(2), -0.1), "t = horizon - s"),
        (lambda: docking().tube(torch.zeros(2), math.nan), "t must lie between"),
        (lambda: docking().trajectory(torch.zeros(2), torch.zeros(2)), "one time"),
        (lambda: docking().worst_disturbances(torch.zeros(2)), "no disturbances"),
        (lambda: docking(**GUSTS).control(torch.zeros(2), disturbance=torch.zeros(1)), "measured is False"),
        (lambda: docking(**GUSTS, measured=True).control(torch.zeros(2)), "disturbance is not given"),
        (lambda: docking().as_layer(torch.zeros(0, 2)), "at least one state"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError, ArithmeticError), match=message):
        make()
