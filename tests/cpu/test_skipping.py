"""Pruning and screening give the answers of brute force, and are not used where they would be slower."""

import math

import pytest
import torch

from hjtorch._ops.backends import cpp
from hjtorch.functional import log_sum_exp, max_plus
from tests.layers.oracle import assert_close, check, fused, leaves

POINTS = {"prune": 2100, "screen": 300}
NEURONS = 1100
EPS = {"prune": 2e-3, "screen": 0.1}


@pytest.fixture(params=["prune", "screen"])
def method(request, instruction_set):
    if request.param == "screen" and instruction_set == "baseline":
        pytest.skip("the baseline seldom has a product of bytes")
    return request.param


@pytest.fixture(params=[False, True], ids=["max_plus", "log_sum_exp"])
def eps(request, method):
    return EPS[method] if request.param else None


def layer(method, dim=None, times=0, heads=(), neurons=NEURONS):
    """Arguments that suit the method. For pruning, each neuron wins near its own p."""
    dim = dim or {"prune": 2 - bool(times), "screen": 99}[method]
    x, p = torch.randn(POINTS[method], dim), torch.randn(*heads, neurons, dim)
    gamma = p.square().sum(-1) / 2 if method == "prune" else torch.randn(p.shape[:-1])
    timed = {"t": torch.rand(len(x), times), "theta": torch.randn(*gamma.shape, times) / 10}
    return {"x": x, "p": p, "gamma": gamma} | (timed if times else {})


def results(arguments, eps, methods):
    """The value, then the index or the gradients; and the methods that gave them."""
    with cpp.using(methods=methods) as settings:
        if eps is None:
            return max_plus(**arguments, return_indices=True), settings.methods_used
        inputs = leaves(arguments | {"eps": torch.tensor(eps)})
        value = log_sum_exp(**inputs)
        assert_close(value, fused(**arguments, eps=eps))
        gradients = torch.autograd.grad(value, list(inputs.values()), torch.ones_like(value))
        return (value, *gradients), settings.methods_used


def compare(arguments, eps, method):
    """Compare with the brute force that sums in the same order, max-plus bit for bit. Returns what ran."""
    brute = "tiles" if method == "prune" else "rows"
    found, used = results(arguments, eps, [method, brute])
    expected, _ = results(arguments, eps, [brute])
    for a, b in zip(found, expected, strict=True):
        if eps is None:
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        else:
            assert_close(a, b)
    return used


def near_equal(x, p, gamma):
    """Groups of four neurons that are equal, or differ in their last bits."""
    quarter = len(p) // 4
    for k, change in enumerate([0, 1e-7, 1e-5], 1):
        p[k * quarter : (k + 1) * quarter] = p[:quarter] * (1 + change * torch.randn_like(p[:quarter]))
        gamma[k * quarter : (k + 1) * quarter] = gamma[:quarter]


def exact_ties(x, p, gamma):
    for a in x, p, gamma:
        a.copy_((4 * a).round() / 4)


def scaled_columns(x, p, gamma):
    scale = 10 ** torch.linspace(-4, 4, x.shape[1])
    x *= scale
    p /= scale


def scaled_rows(x, p, gamma):
    x *= 10 ** (torch.rand(len(x), 1) - 0.5)
    p *= 10 ** (-6 * torch.rand(len(p), 1) ** 4)


def outliers(x, p, gamma):
    x[::97, 0] *= 1e6
    x[5], x[6] = 0, 1e-30
    p[::301, -1] *= 1e3
    gamma[::301] += 5e3


def clustered(x, p, gamma):
    x.copy_(x[torch.randint(5, (len(x),))] + 1e-3 * x * (torch.rand(len(x), 1) < 0.5))


def in_order(x, p, gamma):
    x.copy_(x[x[:, 0].argsort()])


def large_bias(x, p, gamma):
    gamma += 1e4


def ignored_neurons(x, p, gamma):
    gamma[:150], gamma[200::7], gamma[201::7] = math.inf, math.inf, torch.finfo(gamma.dtype).max


def wild_points(x, p, gamma):
    x[3, 0], x[40, -1], x[41, 0], x[90] = math.nan, math.inf, -math.inf, 1e30


def full_lanes(x, p, gamma):
    """Products of bytes as large as they can be, of either sign."""
    x.copy_(x.sign())
    p.copy_(p.sign())
    count = min(len(x), len(p)) // 2
    p[:count], p[count : 2 * count] = x[:count], -x[:count]


SKIPPED = [near_equal, exact_ties, scaled_rows, outliers, clustered, in_order, large_bias, ignored_neurons]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("spoil", [*SKIPPED, wild_points, scaled_columns, full_lanes])
def test_awkward_data(spoil, seed, method, eps):
    torch.manual_seed(seed)
    arguments = layer(method, dim=[None, 1 if method == "prune" else 270][seed])
    spoil(**arguments)
    used = compare(arguments, eps, method)
    assert method in used or spoil not in SKIPPED


def test_screen_with_rounding_errors_that_all_point_one_way(instruction_set):
    """The bytes of the winner look like a loser's, and the other way round, by nearly the whole bound."""
    for levels in 63, 127:
        x, p = torch.zeros(300, 64), torch.randn(NEURONS, 64)
        x[:, 1:] = 1
        p[:, 0] = levels
        p[700, 1:], p[20, 1:] = 3.49, 3.51
        gamma = torch.zeros(NEURONS)
        gamma[20] = 63 * 0.02 + 0.01
        with cpp.using() as settings:
            assert max_plus(x, p, gamma, return_indices=True)[1].eq(700).all()
        assert "screen" in settings.methods_used or instruction_set == "baseline"


@pytest.mark.parametrize("count", [20, 600])
def test_many_small_terms_are_not_dropped(count, method):
    """Each is below rounding beside the winner, but together they are not."""
    arguments, eps = layer(method, neurons=4000), EPS[method]
    x, p, gamma = arguments.values()
    p[1 : count + 1], gamma[0] = p[0], -100
    gamma[1 : count + 1] = -100 + 16 * eps
    with cpp.using(methods=[method, "rows"]):
        gamma.requires_grad_()
        log_sum_exp(x, p, gamma, eps=eps).mean().backward()
    assert -gamma.grad[1 : count + 1].sum() == pytest.approx(count * math.exp(-16), abs=1e-6)


@pytest.mark.parametrize("name", ["p", "gamma", "theta"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_wild_neuron(name, value, method):
    arguments = layer(method, times=1)
    arguments[name][777] = value
    compare(arguments, None, method)


def test_all_neurons_ignored(method, eps):
    arguments = layer(method)
    arguments["gamma"][:] = math.inf
    compare(arguments, eps, method)
    assert fused(**arguments, eps=eps).isneginf().all()


@pytest.mark.parametrize(("times", "heads", "threads"), [(1, (), 1), (2, (2,), 3), (0, (3,), 3)])
def test_times_heads_and_threads(times, heads, threads, method, eps, set_threads):
    set_threads(threads)
    arguments = layer(method, times=times, heads=heads)
    arguments["x"] = torch.randn(4 * POINTS[method], arguments["x"].shape[1])
    if times:
        arguments["t"] = torch.rand(len(arguments["x"]), times)
    assert method in compare(arguments, eps, method)


def test_against_float64(method, eps):
    arguments = layer(method, times=1)
    with cpp.using() as settings:
        check(arguments, eps, gradients=eps is None)
    assert settings.methods_used == {method}


@pytest.mark.parametrize("eps", [None, 1e-3])
def test_pruning_in_float64(eps, instruction_set):
    with cpp.using() as settings:
        check({name: a.double() for name, a in layer("prune", neurons=500).items()}, eps)
    assert settings.methods_used == {"prune"}


def test_more_neurons_than_are_screened_at_once(method, eps):
    arguments = layer(method, neurons=17_000 if method == "screen" else 5000)
    near_equal(**arguments)
    assert method in compare(arguments, eps, method)


def test_backward_skips_too_and_survives_a_block_that_fell_back(method):
    arguments = layer(method)
    arguments["x"][140:170] = 0
    arguments["gamma"] *= method == "prune"
    inputs = leaves(arguments)
    with cpp.using() as forward:
        value = log_sum_exp(**inputs, eps=1e-12 if method == "screen" else 1e-3)
    with cpp.using() as backward:
        value.sum().backward()
    assert forward.methods_used == backward.methods_used - {"pairs"} >= {method}
    assert inputs["gamma"].grad.sum() == pytest.approx(-POINTS[method], rel=1e-5)


@pytest.mark.parametrize("reason", ["equal neurons", "large eps"])
def test_stands_aside(reason, method):
    arguments = layer(method)
    if reason == "equal neurons":
        arguments["p"][:], arguments["gamma"][:] = arguments["p"][0].clone(), 0
    with cpp.using() as settings:
        fused(**arguments, eps=10.0 if reason == "large eps" else None)
    assert settings.methods_used == {"tiles"}


def test_nothing_is_remembered(method):
    x, p, gamma = layer(method).values()
    winner = max_plus(x, p, gamma, return_indices=True)[1][0]
    p.data[winner] = -x[0]
    gamma.data[winner] += 10
    assert max_plus(x, p, gamma, return_indices=True)[1][0] == (p @ x[0] - gamma).argmax() != winner


def test_repeatable(method, eps, set_threads):
    set_threads(3)
    arguments = layer(method)
    first, second = (results(arguments, eps, cpp.METHODS)[0] for _ in range(2))
    assert all(map(torch.equal, first, second))
