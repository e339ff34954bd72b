"""`solve` on pairs of norms and sets, against closed forms and Clarabel."""

import itertools
import math
import random
from fractions import Fraction

import pytest
import torch
from torch.linalg import vector_norm

from bench.hopf_problems import darbon_osher, points
from hjtorch import convex, pde
from hjtorch.pde._norms import cpp
from hjtorch.pde._routes import Route
from tests.pde.problems import random_pair

ORDERS = 1, 2, math.inf
DUAL = {1: math.inf, 2: 2, math.inf: 1}
pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def no_general_method(monkeypatch):
    """A general method would hide a failure of the ones under test."""
    monkeypatch.delattr(Route, "_flow")


@pytest.fixture(params=["best", "baseline", None] if cpp.available() else [None])
def build(request, monkeypatch):
    monkeypatch.setattr(cpp, "build", request.param)


def clarabel(initial, hamiltonian, x, t):
    """Its values, with NaN where it does not converge."""
    pytest.importorskip("clarabel")
    from bench.conic import Program

    program, values = Program(initial, hamiltonian, x.shape[1], accuracy=1e-8), []
    for point, time in zip(x, t.tolist(), strict=True):
        value = program(point.numpy(), time) if time else initial(point).item()
        values.append(value if not time or str(program.solver.get_info().status) == "Solved" else math.nan)
    return torch.tensor(values)


def awkward_points(dim):
    """With ties between coordinates, t = 0, and the minimum of a norm."""
    x, t = 3 * torch.randn(12, dim), 10 ** (3 * torch.rand(12) - 2)
    x[6:], t[6::2] = x[6:].round(), t[6::2].ceil()
    x[-1], x[-2], t[1] = 0, 1, 0
    return x, t


@pytest.mark.skipif(not cpp.available(), reason="full matrices need the extension")
@pytest.mark.parametrize("dim", [4, 8, 12, 16])
def test_darbon_and_oshers_pairs(dim, device):
    x, t = points(8, dim)
    for (initial, plain), (hamiltonian, plain_h) in itertools.product(*map(dict.values, darbon_osher(dim))):
        exact = clarabel(initial, hamiltonian, x, t).to(device)
        known, read = (pde.solve(*a, convexity="convex") for a in ((initial, hamiltonian), (plain, plain_h)))
        for solution in known, read:
            value, gap = (method(x.to(device), t.to(device)) for method in (solution, solution.gap))
            assert (value - exact).nan_to_num().abs().max() <= 1e-6 * value.max() and exact.isnan().sum() < 3
            assert gap.max() <= 1e-12 * value.max()


@pytest.mark.skipif(not cpp.available(), reason="full matrices need the extension")
@pytest.mark.parametrize("seed", range(6))
def test_any_pair_with_any_matrices(seed):
    compared = 0
    for each in range(25):
        rng = random.Random(100 * seed + each)
        x, t = awkward_points(rng.choice([1, 2, 3, 5, 8]))
        initial, hamiltonian = random_pair(rng, x.shape[1], degenerate=True)
        solution = pde.solve(initial, hamiltonian, convexity="convex").requires_grad_(False)
        value, exact = solution(x, t), clarabel(initial, hamiltonian, x, t)
        size = 1 + value.abs() + initial(x).abs()
        assert ((value - exact).nan_to_num().abs() <= 1e-6 * size).all()
        assert (solution.gap(x, t) <= 1e-9 * size).all()
        p, foot, rate = solution.momentum(x, t), solution.foot(x, t), solution.time_derivative(x, t)
        assert torch.allclose(rate, -hamiltonian(p))
        assert ((initial(foot) + (p * (x - foot)).sum(1) + t * rate - value).abs() <= 1e-8 * size).all()
        compared += int(exact.isfinite().sum())
    assert compared > 250


@pytest.mark.parametrize("seed", range(12))
def test_diagonal_matrices_on_every_backend(seed, build, device):
    rng = random.Random(seed)
    for _ in range(3):
        x, t = awkward_points(rng.choice([1, 3, 6]))
        initial, hamiltonian = random_pair(rng, x.shape[1], degenerate=True, diagonal=True)
        exact = clarabel(initial, hamiltonian, x, t)
        value = (
            pde.solve(initial, hamiltonian, convexity="convex").to(device)(x.to(device), t.to(device)).cpu()
        )
        assert torch.allclose(value, exact.where(exact.isfinite(), value), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(5))
def test_the_gap_covers_the_error_in_exact_arithmetic(seed, dtype, build):
    """A box under H = |M p|_1, and a quadratic, have rational solutions. The units and offsets vary."""
    rng = random.Random(seed)
    length, duration = 10.0 ** rng.randint(-8, 8), 10.0 ** rng.randint(-8, 8)
    offset, speeds = length * rng.choice([0, 1e3, 1e6]), (torch.rand(4) + 0.1) * length / duration
    x, t = awkward_points(4)
    x, t = (offset + length * x).to(dtype), duration * t
    lower, upper, scales = offset - length, offset + length, torch.rand(4) / length

    def box(x, t):
        half = (Fraction(upper) - Fraction(lower)) / 2
        return max(max(abs(a - Fraction(lower) - half) - t * v, 0) for a, v in zip(x, exact(speeds))) - half  # noqa: B905

    def quadratic(x, t):
        terms = zip(x, exact(speeds), exact(scales), strict=True)
        return sum((m * max(abs(a) - t * v, 0)) ** 2 for a, v, m in terms) / 2

    def exact(tensor):
        return [*map(Fraction, tensor.tolist())]

    for initial, formula in (convex.Box(lower, upper), box), (convex.SquaredNorm(matrix=scales), quadratic):
        solution = pde.solve(initial, convex.Norm(1, matrix=speeds), convexity="convex")
        values, gaps = solution(x, t), solution.gap(x, t)
        for point, time, value, gap in zip(x, exact(t), exact(values), exact(gaps), strict=True):
            assert abs(value - formula(exact(point), time)) <= gap
        assert gaps.max() <= 1e-6 * values.abs().max()


@pytest.mark.parametrize(("first", "second"), [*itertools.product(ORDERS, ORDERS)])
def test_many_dimensions_need_no_square_matrix(first, second):
    """Along the diagonal, every pair of norms has one closed form."""
    dim = 200_000
    x = torch.full((dim,), 2.0, requires_grad=True)
    solution = pde.solve(convex.SquaredNorm(first), convex.Norm(second), convexity="convex")
    value = solution(x, dim ** (1 / DUAL[second]))
    value.backward()
    assert math.isclose(value.item(), dim ** (2 / first) / 2, rel_tol=1e-9)
    assert math.isclose(x.grad.sum().item(), dim ** (2 / first), rel_tol=1e-9)


def test_the_front_of_a_ball_in_twelve_dimensions(build, device):
    x = torch.randn(200, 12, device=device)
    front = pde.solve(convex.Ball(torch.zeros(12), 1.0), convex.Norm(2), convexity="convex").to(device)
    assert torch.allclose(front(x, 2.0), (x.norm(dim=1) - 2).relu() - 1, atol=1e-13)


@pytest.mark.parametrize(("first", "second"), [(2, 2), (math.inf, 2), (1, 2), (2, 1), (1, math.inf)])
def test_a_concave_norm_takes_the_farthest_foot(first, second, device):
    angles = torch.linspace(0, 2 * math.pi, 8001, device=device)
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    controls = circle / vector_norm(circle, DUAL[second], 1, True)
    matrix = torch.randn(2, 2) if first != 1 and second == 2 else torch.randn(2)
    initial, (x, t) = convex.Norm(first, matrix=matrix).to(device), (a.to(device) for a in awkward_points(2))
    solution = pde.solve(initial, lambda p: -vector_norm(p, second, -1), convexity="concave")
    exact = initial(x[:, None] + t[:, None, None] * controls).amax(1)
    assert torch.allclose(solution(x, t), exact, rtol=1e-6) and solution.gap(x, t).max() < 1e-11


@pytest.mark.skipif(not cpp.available(), reason="Only the extension pivots.")
def test_a_point_that_starts_from_the_last_answer_gets_its_own():
    polytope = convex.Polytope(torch.randn(60, 5), torch.randn(60))
    solution = pde.solve(polytope, convex.SquaredNorm(), convexity="convex").requires_grad_(False)
    x, t = torch.randn(300, 5), torch.tensor([100.0, 30, 100, 10, 0, 1e4]).repeat(50)
    x[7] = math.nan
    alone = torch.stack([solution.momentum(*each) for each in zip(x, t.tolist(), strict=True)])
    assert torch.allclose(solution.momentum(x, t), alone, rtol=0, atol=1e-11, equal_nan=True)
    assert solution.gap(x, t).nan_to_num().max() < 1e-9


@pytest.mark.skipif(not cpp.available(), reason="Only the extension takes full matrices.")
def test_gains_that_are_factored_in_blocks():
    a, x = torch.randn(20_001) / 100, torch.randn(3, 20_001)
    slab = convex.Polytope(torch.stack([a, -a]), torch.zeros(2))  # |<a, x>|, whose solution is Huber's
    values, reach = pde.solve(slab, convex.SquaredNorm(), convexity="convex")(x, 0.5), 0.5 * a @ a
    height = (x @ a).abs()
    assert torch.allclose(values, (height**2 / (2 * reach)).where(height < reach, height - reach / 2))
    assert torch.equal(slab.A[0], a)


def test_a_call_sees_every_change_of_the_parameters():
    ball, speed, x = convex.Ball([0.0, 0.0], 1.0), convex.Norm(matrix=1.0), torch.tensor([3.0, 4.0])
    solution = pde.solve(ball, speed, convexity="convex")
    with torch.no_grad():
        assert math.isclose(solution(x, 1.0), 3)
        ball.radius.data += 1
        assert math.isclose(solution(x, 1.0), 2)
        speed.matrix.data += 0.5
        assert math.isclose(solution(x, 1), 1.5) and solution(x.float(), 1.0).dtype == torch.float32
        assert solution.foot(x.expand(2, 3, 2), 1.0).shape == (2, 3, 2)
        assert solution(torch.tensor([[math.nan, 0], [math.inf, 0], [3, 4]]), 1.0).isnan().tolist() == [
            1,
            1,
            0,
        ]
        ball.center[0] = math.nan
        with pytest.raises(ValueError, match="initial must have finite parameters"):
            solution(x, 1.0)
