"""A function of the wrong convexity is refused, a right one is not, and only a proof is called one."""

import random

import pytest
import torch
from torch.nn import functional as F

from hjtorch import pde
from hjtorch._inputs.composition import prove_convexity
from hjtorch.nn import ConcaveLaxOleinikHJ, LaxOleinikHJ
from tests.pde.problems import kinetic, net, one_norm, random_net


def direction(dim):
    return F.normalize(torch.randn(dim, dtype=torch.float64), dim=0)


# Each is convex but for one direction w.
FAULTS = {
    "saddle": lambda p, w: kinetic(p) - 0.505 * (p @ w) ** 2,
    "kink": lambda p, w: kinetic(p) - 0.02 * (p @ w - 0.1).abs(),
    "dent": lambda p, w: kinetic(p) + 0.02 * (-(((p @ w - 0.3) / 0.1) ** 2)).exp(),
    "among kinks": lambda p, w: p.abs().sum(-1) - 0.01 * (p @ w) ** 2,
    "at the edge": lambda p, w: kinetic(p) - (p @ w - 1).relu() ** 3,
    "offset": lambda p, w: 1e7 + 1e3 * p[..., 0] + kinetic(p) - 0.55 * (p @ w) ** 2,
}


@pytest.mark.parametrize("dim", [2, 32])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_direction_is_found(device, fault, dim):
    w, initial = direction(dim), random_net(dim, 64).to(device)
    with pytest.raises(ValueError, match="must be convex"):
        pde.solve(initial, lambda p: FAULTS[fault](p, w), convexity="convex")


def test_everything_that_takes_a_function_searches():
    w, initial = direction(24), random_net(24, 60)

    def saddle(p):
        return FAULTS["saddle"](p, w)

    for attempt in [
        lambda: pde.solve(initial, lambda p: -saddle(p), convexity="concave"),
        lambda: pde.chain(initial, [kinetic, saddle], [1.0], convexity="convex"),
        lambda: pde.solves(initial, lambda p: -saddle(p), convexity="concave"),
        lambda: pde.commute(initial, [kinetic, saddle], convexity="convex"),
        lambda: pde.tangent_planes(saddle, initial.p),
        lambda: LaxOleinikHJ(24, 5, lagrangian=saddle),
        lambda: ConcaveLaxOleinikHJ(24, 5, initial=lambda x: -saddle(x)),
    ]:
        with pytest.raises(ValueError, match="must be con"):
            attempt()


def test_a_saddle_is_found_in_thousands_of_dimensions():
    signs = torch.ones(3000).index_fill(0, torch.tensor([77]), -0.1)
    with pytest.raises(ValueError, match="must be convex"):
        LaxOleinikHJ(3000, 4, lagrangian=lambda z: (signs * z * z).sum(-1))


def test_the_function_need_be_convex_only_on_the_hull():
    pde.solve(net(torch.eye(3), torch.zeros(3)), lambda p: (p**3).sum(-1), convexity="convex")
    flat = net([[1, 0], [-1, 0], [0.3, 0]], torch.zeros(3))
    pde.solve(flat, lambda p: p[..., 0] ** 2 - p[..., 1] ** 2, convexity="convex")


ROUGH = {
    "float32 inside": lambda p: p.float().norm(dim=-1),
    "cancelling": lambda p: (1 + (p * 1 * p).sum(-1)).sqrt() - 1,
    "overflowing": lambda p: p.cosh().log().sum(-1),
    "no gradient": lambda p: torch.where(p > 0, p**1.5, (-p) ** 2.5).sum(-1),
    "sorted": lambda p: p.sort(-1).values[..., -2:].sum(-1),
}


@pytest.mark.parametrize("name", ROUGH)
def test_rounding_is_not_taken_for_curvature(name):
    LaxOleinikHJ(5, 4, lagrangian=ROUGH[name])
    pde.solve(net(1e-5 * torch.randn(9, 5), torch.zeros(9)), ROUGH[name], convexity="convex")


def test_only_a_proof_is_called_proved():
    """No search can exclude a small enough dent, so what it passes is not proved."""
    layer = pde.solve(one_norm(2), lambda p: -kinetic(p), convexity="concave").as_layer()
    assert pde.solves(layer, lambda p: -kinetic(p), convexity="concave").proved

    def dented(p):
        return -kinetic(p) - 2 * (1 - 1e9 * (p - 0.3123).norm(dim=-1)).relu()

    verdict = pde.solves(layer, dented, convexity="concave")
    assert verdict.ok and not verdict.proved and "proved" not in str(verdict)
    assert not pde.commute(one_norm(2), [dented, lambda p: -kinetic(p)], convexity="concave").proved


@pytest.mark.parametrize(
    "function",
    [
        kinetic,
        lambda p: 0.5 * (p * p).sum(dim=-1) - p[..., 0] + 3,
        lambda p: (1 + (p**2).sum(-1)).sqrt(),
        lambda p: torch.linalg.norm(p @ torch.ones(3, 2) - 1, dim=-1) ** 3,
        lambda p: p.abs().max(-1).values + p.logsumexp(-1),
        lambda p: torch.maximum(p[:, 0].exp(), (p.norm(1, -1) - 1).relu()),
        torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Softplus()),
    ],
)
def test_the_rules_prove_the_usual_functions(function):
    points = torch.randn(4, 3).double()
    assert prove_convexity(function, points, "f")[:2] == (True, False)
    assert prove_convexity(lambda p: 1 - function(p), points, "f")[:2] == (False, True)


def test_the_rules_prove_nothing_of_what_they_cannot_see():
    def in_place(p):
        q = p * 1
        q[:, :1].mul_(p[:, 1:2])
        return q.sum(-1)

    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda ctx, p: p.sin())

    for function in [
        in_place,
        lambda p: Sine.apply(p).sum(-1),
        lambda p: kinetic(p) if p.sum() > 0 else -kinetic(p),
        lambda p: torch.add(p[:, 0], kinetic(p), alpha=-1),
        lambda p: p.max(-1).indices * 1.0,
        lambda p: torch.as_tensor(p.detach().numpy().prod(-1)),
    ]:
        assert prove_convexity(function, torch.randn(4, 3).double(), "f")[:2] == (False, False)


def random_expression(draw, depth):
    """A function [..., 2] -> [..., 2] from operations that have rules, combined with no regard for them."""
    if depth == 0:
        return lambda p: p
    f, g = random_expression(draw, depth - 1), random_expression(draw, draw.randrange(depth))
    c, k = draw.choice([-2.0, -0.5, 0.5, 1.0]), draw.choice([-2, 0.5, 0.75, 1, 1.5, 2, 3])
    matrix = torch.tensor([[c, 1.0], [draw.choice([-1.0, 1.0]), 2.0]])
    unary = [torch.abs, torch.relu, torch.neg, torch.square, torch.sqrt, F.softplus, lambda a: a * a]
    unary += [
        lambda a: a**k,
        lambda a: c * a,
        lambda a: a / c,
        lambda a: c / a,
        lambda a: c - a,
        lambda a: a + c,
    ]
    unary += [lambda a: a @ matrix, lambda a: a.clamp_min(c), lambda a: (a / 9).exp()]
    reduce = [torch.sum, torch.amax, torch.amin, torch.logsumexp, lambda a, **axis: a.norm(k, **axis)]
    unary += [lambda a, each=each: each(a, dim=-1, keepdim=True).expand(-1, 2) for each in reduce]
    if draw.random() < 0.75:
        outer = draw.choice(unary)
        return lambda p: outer(f(p))
    pair = draw.choice([torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum])
    return lambda p: pair(f(p), g(p))


def test_what_the_rules_prove_is_true():
    draw, proofs = random.Random(0), 0
    a, b = 2 * torch.randn(2, 200, 2).double()
    for _ in range(600):
        expression = random_expression(draw, draw.randint(1, 4))
        facts = prove_convexity(lambda p, f=expression: f(p)[:, 0], a[:3], "f")
        if facts.convex or facts.concave:
            first, middle, last = (expression(p.float())[:, 0].double() for p in (a, (a + b) / 2, b))
            below, slack = (first + last) / 2 - middle, 1e-4 * (1 + first.abs() + last.abs())
            assert not facts.convex or (below >= -slack).all()
            assert not facts.concave or (below <= slack).all()
            proofs += 1
    assert proofs > 150
