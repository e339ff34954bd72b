"""Each brute-force method, and each way of sharing it among threads, against the float64 oracle."""

import math
import random

import pytest
import torch

from hjtorch._ops.backends import cpp
from hjtorch.functional import log_sum_exp, max_plus
from tests.layers.oracle import assert_close, check, fused, leaves, problem

pytestmark = pytest.mark.usefixtures("instruction_set")
DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["tiles", "rows", "columns"])
def test_random_shapes(method, dtype, eps):
    draw, tops = random.Random(0), (300, 500, 60 if method == "columns" else 600)
    for _ in range(25):
        points, neurons, dim = (round(math.exp(draw.uniform(0, math.log(top)))) for top in tops)
        heads, time = draw.choice([None, None, 2, 7]), draw.choice([None, "single", "each", 3])
        with cpp.using(methods=[method]) as settings:
            check(problem(points, neurons, dim, heads=heads, time=time, dtype=dtype), eps)
        assert settings.methods_used == {method}


@pytest.mark.parametrize(
    ("shape", "heads", "method"),
    [
        ((1500, 70, 9), None, "tiles"),
        ((20, 6000, 9), None, "tiles"),
        ((20, 3000, 40), 2, "tiles"),
        ((70, 3, 40), 200, "tiles"),
        ((2, 20_000, 9), None, "rows"),
        ((1, 3000, 33), 6, "rows"),
        ((3, 20_000, 5), None, "columns"),
        ((60, 20, 1100), None, "tiles"),
        ((100, 20, 1100), None, "rows"),
        ((5, 3, 13_001), 3, "wide"),
        ((50, 2, 13_001), None, "wide"),
    ],
    ids=str,
)
def test_work_shared_among_threads(shape, heads, method, eps, set_threads):
    set_threads(3)
    with cpp.using(methods=[method]) as settings:
        check(problem(*shape, heads=heads, time="each"), eps)
    assert settings.methods_used == {method}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("times", [0, 2])
@pytest.mark.parametrize("neurons", [100, 577, 1003])
def test_tiles_find_the_first_winner_wherever_it_is_in_its_group(neurons, times, dtype, set_threads):
    """Small whole numbers give exact scores and many ties. The last neuron wins the third point."""
    set_threads(1)
    shapes = (203, 5), (neurons, 5), (neurons,), (203, times), (neurons, times)
    x, p, gamma, t, theta = (torch.randint(-2, 3, shape).to(dtype) for shape in shapes)
    x[1], x[2], p[-1] = math.nan, 2, 5
    with cpp.using(methods=["tiles"]):
        value, index = max_plus(x, p, gamma, return_indices=True, **{"t": t, "theta": theta} if times else {})
    expected = (x @ p.T - t @ theta.T - gamma).max(1)
    assert value[1].isnan() and 0 <= index[1] < neurons and index[2] == neurons - 1
    assert value[2:].equal(expected.values[2:]) and index[2:].equal(expected.indices[2:])


@pytest.mark.parametrize("points", [1, 20])
def test_merging_threads_keeps_the_rules(points, set_threads):
    set_threads(3)
    x, p, gamma = problem(points, 30_000, 4).values()
    gamma[:12_000] = math.inf
    p[[15_000, 29_000]], gamma[[15_000, 29_000]] = 0, -100
    assert max_plus(x, p, gamma, return_indices=True)[1].eq(15_000).all()
    assert_close(log_sum_exp(x, p, gamma, eps=1.0), torch.full((points,), 100 + math.log(2)))
    gamma[25_000] = math.nan
    assert max_plus(x, p, gamma).isnan().all() and log_sum_exp(x, p, gamma, eps=1.0).isnan().all()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("tiles", "rows"),
        ("rows", "tiles"),
        ("columns", "tiles"),
        ("tiles", "columns"),
        ("wide", "rows"),
        ("tiles", "wide"),
    ],
)
def test_backward_repeats_the_forward_arithmetic_whichever_method_it_prefers(first, second):
    """At this eps a score that is off by one bit would give a weight of 0 or infinity."""
    arguments = leaves(problem(40, 30, 9000 if "wide" in (first, second) else 50, time="each"))
    with cpp.using(methods=[first]):
        value = fused(**arguments, eps=1e-12)
    with cpp.using(methods=[second]):
        value.sum().backward()
    winners = max_plus(**arguments, return_indices=True)[1]
    assert_close(arguments["x"].grad, arguments["p"][winners])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-7), (torch.float64, 1e-15)])
def test_exponential_and_logarithm_are_accurate(dtype, tolerance):
    x = torch.linspace(-20, 0, 5001, dtype=dtype)[:, None].requires_grad_()
    value = log_sum_exp(x, x.new_tensor([[0], [1]]), x.new_zeros(2), eps=1.0)
    value.sum().backward()
    exact = x.detach().double()[:, 0]
    assert (value - exact.exp().log1p()).abs().max() < tolerance
    assert ((x.grad[:, 0] / exact.sigmoid() - 1) / (1 - exact)).abs().max() < tolerance


def test_long_sums_do_not_drift(eps):
    """Adding 0.1 a million times in float32 is off by 1%."""
    count = 1_000_000
    p, gamma = torch.ones(1, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
    fused(torch.ones(count, 1), p, gamma, eps=eps).backward(torch.full((count,), 0.1))
    assert_close(torch.cat([p.grad[0], -gamma.grad]), torch.full((2,), count / 10))
    gamma = torch.full((count,), math.log(10))
    gamma[0] = 0
    value = log_sum_exp(torch.zeros(16, 1), torch.zeros(count, 1), gamma, eps=1.0)
    assert (value - math.log(1 + (count - 1) / 10)).abs().max() < 5e-6


@pytest.mark.parametrize("method", ["tiles", "rows", "columns", "screen"])
def test_gradients_of_a_neuron_that_many_points_share_do_not_drift(method, instruction_set):
    if method == "screen" and instruction_set == "baseline":
        pytest.skip("the baseline seldom has a product of bytes")
    torch.manual_seed(0)
    x, t = torch.ones(20_000, 60), torch.ones(20_000)
    # With fewer neurons, the cost model for AVX-512 without VNNI would not choose the screen.
    p = torch.randn(1200 if method == "screen" else 3, 60)
    p[1] = 6
    neurons = leaves({"p": p, "theta": torch.zeros(len(p)), "gamma": torch.zeros(len(p))})
    with cpp.using(methods=[method]) as settings:
        log_sum_exp(x, t=t, eps=0.01, **neurons).mean().backward()
    assert settings.methods_used == {method}
    for name, a in neurons.items():
        expected = torch.zeros_like(a)
        expected[1] = 1 if name == "p" else -1
        assert_close(a.grad, expected, name=name)
