"""Against hj-reachability: as its grid is refined it must approach our solution, and not the naive net."""

import numpy as np
import pytest
import torch

from hjtorch import pde
from hjtorch.nn import ConcaveLaxOleinikHJ, LaxOleinikHJ
from tests.pde.problems import kinetic, net, one_norm, random_net

pytest.importorskip("hj_reachability")

from bench.grid_solver import grid_points, solve_on_grid  # noqa: E402


@torch.no_grad()
def differences(initial, solutions, hamiltonian, dim, sizes, speed):
    """[solution, size]: the largest difference at t = 1/2, over the middle of the grid."""
    result = []
    for size in sizes:
        x = grid_points(dim, size, 3.0).double()
        values = solve_on_grid(initial(x), hamiltonian, 3.0, 0.5, "low", speed)
        middle = (x.abs() <= 1.5).all(-1)
        result.append(
            [(solution(x[middle], 0.5) - values[middle]).abs().max().item() for solution in solutions]
        )
    return np.transpose(result)


def test_huber_shrinks_and_the_naive_net_does_not():
    solutions = pde.solve(one_norm(1), kinetic, convexity="convex"), net([-1, 1], [0, 0], [0.5, 0.5])
    ours, naive = differences(one_norm(1), solutions, lambda p: (p * p).sum(-1) / 2, 1, (101, 1601), 1.0)
    assert ours[1] < min(ours[0] / 3, 0.015)
    assert naive.min() > 0.24


@pytest.mark.parametrize(
    ("dim", "hamiltonian", "convexity", "sizes", "bound"),
    [
        (1, lambda p: (p**3 - p).sum(-1) / 2, "neither", (101, 1601), 0.02),
        (2, lambda p: -(p * p).sum(-1) / 2, "concave", (41, 241), 0.04),
        (2, lambda p: abs(p).sum(-1), "convex", (31, 181), 0.13),
        (3, lambda p: (p * p).sum(-1) / 2 + p[..., 0] * p[..., 1] / 4, "convex", (17, 85), 0.2),
    ],
)
def test_the_difference_shrinks(dim, hamiltonian, convexity, sizes, bound):
    initial = random_net(dim, 8)
    initial.p.data.tanh_()
    initial.gamma.data *= 0.3
    solution = pde.solve(initial, hamiltonian, convexity=convexity)
    ((coarse, fine),) = differences(initial, [solution], hamiltonian, dim, sizes, 1.25)
    assert fine < min(coarse / 2, bound)


def test_the_lax_oleinik_nets():
    def waves(x):
        return (2 * x).sin().sum(-1) / 2

    u = grid_points(1, 4001, 4.0).double()
    first = LaxOleinikHJ.from_parameters(u=u, a=waves(u))
    v = torch.tensor([[-1.0], [1.0]]).double()
    second = ConcaveLaxOleinikHJ.from_parameters(
        v=v, b=torch.zeros(2).double(), initial=lambda x: -kinetic(x)
    )
    for initial, layer, hamiltonian in (
        (waves, first, lambda p: (p * p).sum(-1) / 2),
        (second, second, lambda p: abs(p).sum(-1)),
    ):
        ((coarse, fine),) = differences(initial, [layer], hamiltonian, 1, (101, 1601), 1.0)
        assert fine < min(coarse / 3, 0.01)
