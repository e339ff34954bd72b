"""Points exactly on the kinks of functions that the rules do not prove, and wells behind a switch."""

from functools import partial

import pytest
import torch

from hjtorch import control, convex, pde
from hjtorch.nn import MaxPlusHJ

F64 = torch.float64
solve = partial(pde.solve, convexity="convex")


def box_distance(x, centre=0.0, half=1.0):
    q = (x - centre).abs() - half
    return q.relu().norm(dim=-1) + q.amax(-1).clamp(max=0)


def pinball(x):
    return (x.relu() + x.clamp(max=0) / 2).sum(-1)


@pytest.mark.parametrize("centre", [0.0, 1.0, 1.25])
@pytest.mark.parametrize("unit", [1.0, 2.0**-30, 2.0**30])
def test_a_front_moves_on_a_grid_through_its_faces(centre, unit):
    x = unit * torch.cartesian_prod(*[torch.arange(-1, 2.1, 0.25, dtype=F64)] * 2)
    solution, t = solve(lambda x: box_distance(x, unit * centre, unit), convex.Norm(2)), 0.25 * unit
    low, high = torch.zeros_like(x[:, :1]), torch.full_like(x[:, :1], unit)
    for _ in range(60):  # the half-width of the smallest box that lies within t
        half = (low + high) / 2
        within = box_distance(x, unit * centre, half)[:, None] <= t
        low, high = low.where(within, half), half.where(within, high)
    outside = box_distance(x, unit * centre, unit) - t
    exact, gap = outside.where(outside > 0, high[:, 0] - unit), solution.gap(x, t)
    assert ((solution(x, t) - exact).abs() <= gap + 1e-15 * unit).all() and gap.max() < 1e-5 * unit


def test_kinks_of_the_data_and_of_the_hamiltonian_at_the_origin():
    def kinetic(p):
        return p.square().sum(-1) / 2

    def speeds(p):
        return (2 * p.relu() - (-p).relu()).sum(-1)

    x = torch.zeros(1, 1, dtype=F64)
    assert solve(pinball, kinetic)(x, 1.0).item() == pytest.approx(-0.125)
    assert solve(kinetic, speeds)(x, 1.0).item() == pytest.approx(0.5)
    p, gamma = torch.tensor([[-1.0], [0], [1]], dtype=F64), torch.tensor([0, -0.1, 0], dtype=F64)
    assert solve(MaxPlusHJ.from_parameters(p=p, gamma=gamma), speeds)(x, 1.0).item() == pytest.approx(1)


def test_tangent_planes_on_a_kink_lie_below_the_function():
    x = torch.linspace(-3, 3, 25, dtype=F64)[:, None]
    assert (pde.tangent_planes(pinball, torch.tensor([[0.0], [1]], dtype=F64))(x) <= pinball(x) + 1e-14).all()


def test_a_control_leaves_the_face_of_its_target():
    eye, x = torch.eye(2, dtype=F64), torch.tensor([[1, 0.125], [0.25, -1]], dtype=F64)
    result = control.reach(0 * eye, eye, controls=convex.Ball(0.0, 1.0), target=box_distance, horizon=0.5)
    assert result(x).tolist() == pytest.approx([-0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("n", [3, 10, 40])
@pytest.mark.parametrize("kind", ["truncated", "two balls", "where"])
def test_a_well_behind_a_switch_is_found(n, kind):
    c = torch.nn.functional.normalize(torch.randn(n, dtype=F64), dim=0) * 10
    initial = {
        "truncated": lambda x: ((x - c).norm(dim=-1) - 1).clamp(max=3),
        "two balls": lambda x: torch.minimum(x.norm(dim=-1) - 1, 3 * (x - c).norm(dim=-1) - 3),
        "where": lambda x: torch.where((x - c).square().sum(-1).neg() > -4, -5, x.norm(dim=-1)),
    }[kind]
    with pytest.raises(ValueError, match="must be convex"):
        solve(initial, convex.Norm(2))(torch.randn(1, n, dtype=F64) / 5, 15.0)


def test_a_function_of_the_sum_of_the_coordinates():
    x = torch.full((1, 4), 1.0, dtype=F64)
    value = solve(lambda x: x.sum(-1).cosh(), convex.Norm(2))(x, 1.0)
    assert value.item() == pytest.approx(torch.tensor(2.0).cosh().item())
