import pytest
import torch

from hjtorch.optim import _cg, _kronecker
from hjtorch.optim._cg import conjugate_gradients
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Space


def positive_definite(n, condition):
    q = torch.linalg.qr(torch.randn(n, n, dtype=torch.float64)).Q
    return q * torch.logspace(0, -condition, n, dtype=torch.float64) @ q.T


def solve(a, b, **options):
    ranks = Ranks(None, Space([{"params": [b], "lr": 1}]))
    return conjugate_gradients(a.mv, b, ranks, **{"tolerance": 1e-9, "cap": 1000} | options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("remember", [False, True])
def test_solves_the_system(seed, remember):
    torch.manual_seed(seed)
    a, b = positive_definite(30, 4), torch.randn(30, dtype=torch.float64)
    solution = solve(a, b, remember=remember, first=torch.randn_like(b) if remember else None)
    torch.testing.assert_close(solution.step, torch.linalg.solve(a, b))
    assert solution.exit == "tolerance"
    assert (solution.iterations <= 31) == remember


def test_still_solves_when_the_directions_do_not_fit(monkeypatch):
    monkeypatch.setattr(_cg, "BASIS_ELEMENTS", 4 * 30)
    a, b = positive_definite(30, 1), torch.randn(30, dtype=torch.float64)
    solution = solve(a, b, first=torch.randn_like(b))
    torch.testing.assert_close(solution.step, torch.linalg.solve(a, b))
    assert len(solution.directions) == 4


def test_negative_curvature_exits_downhill():
    a, b = torch.diag(torch.tensor([3.0, 1.0, -1.0])), torch.ones(3)
    solution = solve(a, b)
    assert solution.exit == "negative curvature"
    assert solution.step @ a @ solution.step / 2 < b @ solution.step


def test_a_shifted_solution_is_the_minimiser_within_the_same_directions():
    a, b = positive_definite(30, 1), torch.randn(30, dtype=torch.float64)
    first = solve(a, b, cap=6, precondition=positive_definite(30, 2).mv)
    shifted, matrix, basis = _cg.shifted(first, b, 0.7), a + 0.7 * torch.eye(30).double(), first.directions
    torch.testing.assert_close(shifted.step, torch.linalg.solve(basis @ matrix @ basis.T, basis @ b) @ basis)
    torch.testing.assert_close(shifted.images, shifted.directions @ matrix)
    torch.testing.assert_close(shifted.images @ shifted.directions.T, torch.eye(6).double())


def test_probing_learns_a_kronecker_product():
    a = torch.kron(positive_definite(8, 2), positive_definite(12, 2))
    space = Space([{"params": [torch.zeros(8, 12, dtype=torch.float64, requires_grad=True)], "lr": 1}])
    states, b = [{}], torch.randn(96, dtype=torch.float64)
    for seed in range(5):
        states = _kronecker.probe(a.mv, space, states, seed)
    learnt = solve(
        a,
        b,
        precondition=_kronecker.inverse(space, states, [-1], 0.0, torch.ones_like(b)),
        tolerance=1e-3,
        remember=False,
    )
    assert learnt.iterations < solve(a, b, tolerance=1e-3, remember=False).iterations / 4


def test_recycled_directions_give_the_lbfgs_matrix():
    a, eye = positive_definite(12, 3), torch.eye(12, dtype=torch.float64)
    directions, expected = torch.randn(7, 12, dtype=torch.float64), 3 * eye
    for s, y in zip(directions, directions @ a, strict=True):
        left = eye - s.outer(y) / (s @ y)
        expected = left @ expected @ left.T + s.outer(s) / (s @ y)
    inverse = _cg.recycle(directions, directions @ a, lambda v: 3 * v)
    torch.testing.assert_close(torch.stack([inverse(v) for v in eye]), expected)
