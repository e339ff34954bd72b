"""Values and first derivatives on every backend, against the float64 oracle."""

import random

import pytest
import torch

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.layers.oracle import assert_close, check, dense, fused, leaves, problem


def test_with_no_time(backend, eps, any_sizes):
    check(problem(*any_sizes, device=backend.device), eps)


@pytest.mark.parametrize("heads, time", [(None, "single"), (2, "each"), (3, 2)])
def test_heads_and_times(backend, eps, regime, sizes, heads, time):
    if backend.name == "triton" and regime in ("split", "long") and time == 2:
        pytest.skip("each number of times costs Triton a compilation")
    check(problem(*sizes, heads=heads, time=time, device=backend.device), eps)


def test_gradient_of_eps(backend, sizes):
    arguments = problem(*sizes, heads=2, time="each", device=backend.device)
    check(arguments, torch.tensor(0.3, device=backend.device))


@pytest.mark.parametrize("regime", ["narrow", "wide", "long"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes(backend, eps, regime, sizes, dtype):
    if backend.interpreted and dtype == torch.bfloat16 and regime != "narrow":
        pytest.skip("Triton's interpreter cannot multiply bfloat16 matrices")
    for time in ["each"] if backend.name == "triton" else ["single", "each"]:
        check(problem(*sizes, time=time, device=backend.device, dtype=dtype), eps)


def test_sums_of_16_bit_gradients_accumulate_in_float32(backend, eps):
    arguments = leaves(problem(2100, 1, 3, device=backend.device, dtype=torch.float16))
    fused(**arguments, eps=eps).sum().backward()
    assert arguments["gamma"].grad.item() == -2100  # In float16, 2048 + 1 is 2048.


def test_a_single_time_is_folded_in_float32(backend, eps):
    x, p, gamma, theta = (
        torch.tensor(a, device=backend.device, dtype=torch.bfloat16)
        for a in ([[1.0, 0, 0]], [[256.0, 0, 0]], [256.0], [1.0])
    )
    assert fused(x, p, gamma, 0.25, theta, eps).item() == -0.25


@pytest.mark.parametrize("dim", range(1, 18))
def test_padding_never_wins(backend, eps, dim):
    if backend.name == "triton" and dim not in (1, 3, 16, 17):
        pytest.skip("each of these dimensions costs Triton a compilation")
    for points, neurons in (1, 1), (9, 5), (33, 19):
        arguments = problem(points, neurons, dim, device=backend.device)
        arguments["gamma"] += 8
        assert dense(**arguments, eps=eps).max() < 0
        check(arguments, eps)


@pytest.mark.parametrize(
    "shape", [(2500, 700, 1), (4100, 1030, 2), (1100, 1500, 8), (530, 1100, 64), (140, 600, 300)], ids=str
)
@pytest.mark.parametrize("eps", [None, 0.02, 1.0])
def test_many_tiles(backend, eps, shape):
    if backend.interpreted:
        pytest.skip("too slow in the interpreter")
    arguments = problem(*shape, device=backend.device)
    check(arguments, eps)
    arguments["gamma"] = arguments["p"].square().sum(-1) / 2  # Now every neuron wins somewhere.
    check(arguments, eps)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(backend, eps, seed):
    if backend.name == "triton" and seed > 0:
        pytest.skip("each shape costs Triton a compilation")
    pick = random.Random(seed).choice
    sizes = pick([1, 2, 31, 65, 130]), pick([1, 7, 33, 129]), pick([1, 3, 8, 33, 64])
    check(problem(*sizes, heads=pick([None, 1, 5]), time=pick([None, "each"]), device=backend.device), eps)


def test_few_neurons_with_many_heads(backend, eps):
    check(problem(9, 2, 3, heads=3 if backend.interpreted else 35, device=backend.device), eps)


@pytest.mark.parametrize("layout", ["sliced", "transposed", "expanded"])
def test_any_strides(backend, eps, sizes, layout):
    def rearranged(a):
        if layout == "expanded":
            return a[:1].expand_as(a)
        if layout == "transposed":
            return a.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([a + 1, a], -1)[..., 1]

    arguments = problem(*sizes, heads=2, time="each", device=backend.device)
    check({name: rearranged(a) for name, a in arguments.items()}, eps)


@pytest.mark.parametrize("name", ["x", "t", "p", "theta", "gamma"])
def test_one_gradient_alone_from_a_sum(backend, eps, regime, sizes, name):
    if backend.name == "triton" and (regime in ("split", "long") or name not in ("x", "gamma")):
        pytest.skip("each choice of gradients costs Triton a compilation")
    arguments = problem(*sizes, time="each", device=backend.device)
    exact = leaves(arguments, exact=True)
    arguments[name].requires_grad_()
    fused(**arguments, eps=eps).sum().backward()
    dense(**exact, eps=eps).sum().backward()
    assert_close(arguments[name].grad, exact[name].grad)


@pytest.mark.parametrize(
    "leading, times",
    [((), ()), ((), (4,)), ((2, 5), (5,)), ((2, 5), (2, 1)), ((5,), (3, 1)), ((5,), (1, 1))],
    ids=str,
)
def test_t_broadcasts_with_the_points(backend, eps, leading, times):
    arguments = problem(1, 6, 3, heads=2, time="each", device=backend.device)
    arguments["x"] = torch.randn(*leading, 3, device=backend.device)
    arguments["t"] = torch.rand(times, device=backend.device)
    check(arguments, eps)


@pytest.mark.parametrize("time", ["single", 2])
@pytest.mark.parametrize("t", [0.0, 0.7, 2])
def test_t_as_a_number(backend, eps, time, t):
    check(problem(5, 6, 3, time=time, device=backend.device) | {"t": t}, eps)


@pytest.mark.parametrize("leading", [(0,), (3, 0), ()], ids=str)
@pytest.mark.parametrize("heads", [None, 2])
def test_no_points_and_no_batch_axis(backend, eps, leading, heads):
    arguments = problem(1, 6, 3, heads=heads, time="each", device=backend.device)
    arguments["x"] = torch.randn(*leading, 3, device=backend.device)
    arguments["t"] = torch.rand(leading, device=backend.device)
    check(arguments, eps)


@pytest.mark.parametrize("regime", ["narrow", "wide", "long"])
@pytest.mark.parametrize("batched", [("x", "p", "gamma", "t", "theta"), ("p",), ("gamma", "t")], ids="-".join)
def test_batches_through_vmap(backend, eps, sizes, batched):
    batches = [problem(*sizes, heads=2, time="each", device=backend.device) for _ in range(3)]
    stacked = {
        k: torch.stack([batch[k] for batch in batches]) if k in batched else a for k, a in batches[0].items()
    }
    dims = {k: 0 if k in batched else None for k in stacked}
    if eps is not None:
        stacked["eps"], dims["eps"] = torch.tensor([0.3, 0.5, 1.0], device=backend.device), 0
    ours, exact = leaves(stacked), leaves(stacked, exact=True)
    value = torch.vmap(lambda a: fused(**a), (dims,))(ours)
    expected = torch.vmap(lambda a: dense(**a), (dims,))(exact)
    assert_close(value, expected)
    value.square().sum().backward()
    expected.square().sum().backward()
    for name in ours:
        assert_close(ours[name].grad, exact[name].grad, name=name)


@pytest.mark.parametrize("regime", ["narrow", "wide"])
@pytest.mark.parametrize("heads, time", [(None, "single"), (2, "each"), (3, 2)])
def test_momentum_and_time_derivative(backend, eps, sizes, heads, time):
    arguments = problem(*sizes, heads=heads, time=time, device=backend.device)
    exact = leaves(arguments, exact=True)
    x, t = arguments.pop("x"), arguments.pop("t")
    layer = (
        LogSumExpHJ.from_parameters(**arguments, eps=eps) if eps else MaxPlusHJ.from_parameters(**arguments)
    )
    if time == "single":
        exact["t"] = exact["t"].expand(len(x))
    columns = dense(**exact, eps=eps).view(len(x), -1).unbind(1)
    for actual, name in (layer.momentum(x, t), "x"), (layer.time_derivative(x, t), "t"):
        slopes = [torch.autograd.grad(column.sum(), exact[name], retain_graph=True)[0] for column in columns]
        assert_close(actual, torch.stack(slopes, 1) if heads else slopes[0], name=name)
