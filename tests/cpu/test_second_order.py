"""Second derivatives of log-sum-exp on each method, and in each way of sharing it among threads."""

import math
import random

import pytest
import torch
from torch.func import grad, jvp

from hjtorch._ops.backends import cpp
from hjtorch._ops.layer import evaluate
from tests.cpu.test_extension import before_a_guard_page
from tests.layers.oracle import assert_close, fused, leaves, problem, scores

pytestmark = [
    pytest.mark.usefixtures("instruction_set"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
]


def plain(eps, **arguments):
    """Without logsumexp, whose own forward derivatives are not reliable."""
    s = scores(**arguments)
    top = s.detach().amax(-1)
    return top + eps * ((s - top[..., None]) / eps).exp().sum(-1).log()


def changes(layer, arguments, direction, gain, wanted):
    """How the value and the wanted gradients change along a direction, which may leave out some inputs."""

    def at(moved):
        def loss(some):
            value = layer(**arguments | moved | some)
            return (value * gain).sum(), value

        gradients, value = grad(loss, has_aux=True)({name: (arguments | moved)[name] for name in wanted})
        return gradients | {"value": value}

    return jvp(at, ({name: arguments[name] for name in direction},), (direction,))[1]


def laplacian(x, p, gamma, eps, t=None, theta=None):
    return evaluate("laplacian", x, p, gamma, t, theta, eps)


def variance(eps, **arguments):
    w, p = (scores(**arguments) / eps).softmax(-1), arguments["p"]
    w = w if p.ndim == 2 else w.transpose(0, 1)
    squares = torch.cdist(w @ p, p, compute_mode="donot_use_mm_for_euclid_dist").square()
    return (w * squares).sum(-1).t() / eps


def exact(tensors):
    return {name: a.double() for name, a in tensors.items()}


def check(arguments, eps, methods, draw=None, slack=1):
    """Compare every second derivative with float64, and return the methods that computed them."""
    arguments = arguments | {"eps": arguments["x"].new_tensor(eps)}
    moving, wanted = (
        draw.sample([*arguments], draw.randint(1, len(arguments))) if draw else arguments for _ in "12"
    )
    direction = {
        name: arguments[name].square().mean().sqrt() * torch.randn_like(arguments[name]) for name in moving
    }
    gain = torch.randn_like(fused(**arguments))
    with cpp.using(methods=methods) as settings:
        found = changes(fused, arguments, direction, gain, wanted)
        found["laplacian"] = laplacian(**arguments)
    expected = changes(plain, exact(arguments), exact(direction), gain.double(), wanted)
    expected["laplacian"] = variance(**exact(arguments))
    for name, result in found.items():
        scale = slack * expected[name].abs().max().clamp(min=1).item()
        assert_close(result / scale, expected[name] / scale, name=name)
    return settings.methods_used


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("method", ["tiles", "rows", "columns"])
def test_random_shapes_and_parts_of_the_direction(method, dtype):
    draw, tops = random.Random(0), (300, 700, 60 if method == "columns" else 300)
    for _ in range(16):
        points, neurons, dim = (round(math.exp(draw.uniform(0, math.log(top)))) for top in tops)
        heads, time = draw.choice([None, None, 2, 7]), draw.choice([None, "each", 3])
        arguments = problem(points, neurons, dim, heads=heads, time=time, dtype=dtype)
        assert check(arguments, 0.5, [method], draw) == {method}


@pytest.mark.parametrize(
    ("shape", "heads", "method"),
    [
        ((1500, 70, 9), None, "tiles"),
        ((20, 15_000, 3), None, "tiles"),
        ((20, 1000, 40), 2, "tiles"),
        ((70, 3, 40), 100, "tiles"),
        ((2, 9000, 9), None, "rows"),
        ((1, 1500, 33), 6, "rows"),
        ((3, 9000, 5), None, "columns"),
        ((40, 20, 600), None, "tiles"),
        ((5, 3, 13_001), 3, "wide"),
    ],
    ids=str,
)
def test_work_shared_among_threads(shape, heads, method, set_threads):
    set_threads(3)
    assert check(problem(*shape, heads=heads, time="each"), 0.5, [method]) == {method}


def skipping(method, neurons, heads=None, dtype=torch.float32):
    """Arguments and an eps at which the method can skip most neurons."""
    if method == "screen" and cpp.instruction_sets()[cpp._settings.instruction_set] == "baseline":
        pytest.skip("the baseline seldom has a product of bytes")
    points, dim = {"prune": (1500, 1), "screen": (150, 131), "pairs": (150, 43)}[method]
    arguments = problem(points, neurons, dim, heads=heads, time="each", dtype=dtype)
    if method == "prune":
        arguments["gamma"] = arguments["p"].square().sum(-1) / 2
        arguments["theta"] /= 10
    return arguments, (0.002 if method == "prune" else 0.03) / (1 if dtype is torch.float32 else 2)


@pytest.mark.parametrize(
    ("method", "neurons", "heads", "dtype"),
    [
        ("prune", 700, None, torch.float32),
        ("prune", 400, 2, torch.float64),
        ("screen", 4000, 2, torch.float32),
        ("screen", 8500, None, torch.float32),
        ("pairs", 300, 2, torch.float32),
        ("pairs", 2500, None, torch.float64),
    ],
    ids=str,
)
def test_methods_that_skip_neurons(method, neurons, heads, dtype):
    """A score's rounding error is divided by eps in each weight, so the tolerance grows as 1 / eps."""
    arguments, eps = skipping(method, neurons, heads, dtype)
    for draw in None, random.Random(1):
        assert method in check(arguments, eps, [method, "tiles"], draw, slack=0.05 / eps)


@pytest.mark.parametrize("method", ["tiles", "rows", "columns", "prune", "screen", "pairs"])
def test_at_tiny_eps_they_are_those_of_max_plus(method):
    """A mean that was off by one bit would be divided by eps."""
    arguments, _ = skipping(method if method in ("prune", "screen") else "pairs", 5000)
    direction = {name: torch.randn_like(a) for name, a in arguments.items()}
    with cpp.using(methods=[method] + ["tiles"] * (method == "pairs")) as settings:
        lead = scores(**exact(arguments)).topk(2).values.diff().abs()[:, 0]
        gain = (lead > 1e-5).float()
        found = changes(fused, arguments | {"eps": 1e-12}, direction, gain, arguments)
    assert method in settings.methods_used
    expected = changes(fused, arguments, direction, gain, arguments)
    found["value"], expected["value"] = found["value"] * gain, expected["value"] * gain
    for name, result in found.items():
        assert_close(result, expected[name], name=name)


@pytest.mark.parametrize("methods", [["tiles"], ["tiles", "pairs"], ["rows"]], ids="+".join)
def test_nan_stays_in_its_point_and_an_ignored_head_adds_nothing(methods):
    arguments = problem(150, 200, 40, heads=2, time="each")
    arguments["x"][7, 0], arguments["gamma"][0], arguments["gamma"][1, :60] = math.nan, math.inf, math.inf
    direction = {name: torch.randn_like(a) for name, a in arguments.items()}
    gain = torch.tensor([math.inf, 1]).expand(150, 2)
    with cpp.using(methods=methods):
        found = changes(fused, arguments | {"eps": 0.03}, direction, gain, ["x"])
        found["laplacian"] = laplacian(**arguments, eps=0.03)
    for name, result in found.items():
        assert result.isfinite().all(1).logical_not().nonzero().tolist() == [[7]], name
    assert not found["value"][8:, 0].any() and not found["laplacian"][8:, 0].any()


@pytest.mark.parametrize("method", ["tiles", "rows"])
def test_the_laplacian_does_not_cancel_when_an_outlier_wins_narrowly(method):
    x, p, gamma = problem(20, 20_000, 2).values()
    p += 1000
    p[0] += 100
    arguments = {"x": x.abs() * 1e-4, "p": p, "gamma": 0 * gamma}
    with cpp.using(methods=[method]):
        found = laplacian(**arguments, eps=1.0)
    torch.testing.assert_close(found.double(), variance(**exact(arguments), eps=1.0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (37, 93, 35), (3001, 301, 1), (3, 3, 9001)])
def test_nothing_is_read_past_an_array(shape):
    arguments = problem(*shape, time="each")
    guarded = leaves({name: before_a_guard_page(a) for name, a in arguments.items()})
    results = []
    for inputs, place in (guarded, before_a_guard_page), (leaves(arguments), torch.clone):
        value, tensors = fused(**inputs, eps=0.003), [*inputs.values()]
        gradients = torch.autograd.grad(value, tensors, place(torch.ones_like(value)), create_graph=True)
        second = torch.autograd.grad(gradients, tensors, [place(a.detach().cos()) for a in tensors])
        results.append([*second, laplacian(**inputs, eps=0.003)])
    assert all(map(torch.equal, *results))
