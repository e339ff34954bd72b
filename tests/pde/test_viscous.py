"""`cole_hopf` beyond the reach of lattices: its results and their error estimates, against exact answers."""

import math

import pytest
import torch

from bench import viscous_problems as problems
from hjtorch import convex, pde
from tests.pde.problems import kinetic, tensor

ONE = tensor(1.0)


def check(problem, x, eps, bound, quantity="value", t=ONE, **options):
    """The estimate covers the true error at each point, and is itself at most `bound`."""
    result, error = pde.cole_hopf(problem.initial, eps=eps, **options).estimate(x, t.item(), quantity)
    assert result.device == error.device == x.device and result.dtype == error.dtype == x.dtype
    exact = torch.stack([exact_quantity(problem, point, t, eps, quantity) for point in x.cpu().double()])
    assert ((result.cpu() - exact).abs() <= error.cpu()).all()
    assert error.max() <= bound


def exact_quantity(problem, x, t, eps, quantity):
    if quantity == "value":
        return problem.exact(x, t)
    momentum, rate = torch.autograd.functional.jacobian(problem.exact, (x, t))
    laplacian = (2 * rate + momentum.square().sum()) / eps
    return {"momentum": momentum, "time_derivative": rate, "laplacian": laplacian}[quantity]


def test_han_jentzen_and_e(device):
    problem, x = problems.han_jentzen_e(100, 2.0), tensor([[0] * 100, [1] * 100])
    published = torch.stack([problem.exact(point, ONE) for point in x]) / 2
    torch.testing.assert_close(published, tensor([4.590, 4.996]), atol=5e-4, rtol=0)
    for seed in range(2):
        check(problem, x.to(device), 2.0, 2e-3, seed=seed)  # The published values are S / 2.


@pytest.mark.parametrize(
    ("name", "dim", "eps", "bound"),
    [
        ("quadratic", 20, 1e-6, 1e-7),
        ("one_norm", 40, 0.01, 1e-4),
        ("rotated_one_norm", 6, 0.1, 1e-2),
        ("max_norm", 12, 0.1, 1e-2),
        ("ball", 300, 0.01, 1e-3),
        ("ring", 8, 0.3, 1e-2),
        ("cosines", 16, 0.1, 1e-3),
        ("rotated_cosines", 5, 1.0, 2e-2),
    ],
)
def test_the_estimate_covers_the_error(device, name, dim, eps, bound):
    check(getattr(problems, name)(dim, eps), torch.randn(2, dim).double().to(device), eps, bound)


@pytest.mark.parametrize("eps", [1.0, 1e-4])
def test_wells_of_equal_weight_are_all_found(device, eps):
    check(problems.four_wells(10, eps), torch.zeros(1, 10).double().to(device), eps, 0.1 * eps)


@pytest.mark.parametrize(
    "profile",
    [
        lambda r: -6 * (-200 * r * r).exp(),
        lambda r: -6 * (1 - r * r).relu_(),
        lambda r: (6 * r * r).clamp(max=6),
        lambda r: torch.where(r < 1, 6 * r * r, 6.0),
        lambda r: 6 * (40 * (r - 0.5)).sigmoid(),
    ],
)
def test_a_well_is_found_where_the_data_around_it_are_flat(device, profile):
    well, centre = problems.radial(profile, 0.01), 2 * problems.rotation(10)[0]
    moved = problems.Problem(lambda y: well.initial(y - centre.to(y)), lambda x, t: well.exact(x - centre, t))
    check(moved, torch.zeros(2, 10).double().to(device), 0.01, 2e-3)


@pytest.mark.parametrize(
    ("profile", "eps"), [(lambda s: 0.55 * (20 - 20 * s).clamp(0, 1), 0.01), (lambda s: 30 * s.relu(), 0.1)]
)
def test_a_steep_slope_that_crosses_the_axes(profile, eps):
    line, normal = problems.summed(profile, eps), problems.rotation(8)[:, :1]
    problem = problems.Problem(lambda y: line.initial(y @ normal), lambda x, t: line.exact(x @ normal, t))
    check(problem, torch.zeros(1, 8).double(), eps, 5e-3)


@pytest.mark.parametrize("height", [1.0, math.inf])
def test_a_jump_is_sampled_or_refused(device, height):
    normal = problems.rotation(8)[0].to(device)

    def step(y):
        return torch.where(y @ normal < 1, height, 0.0)

    beyond = math.erfc(0.5**0.5) / 2
    value, error = pde.cole_hopf(step, eps=1.0).estimate(0 * normal, 1.0)
    assert abs(value + math.log(beyond + (1 - beyond) * math.exp(-height))) <= error < 0.03
    with pytest.raises(ValueError, match="must be continuous"):
        pde.cole_hopf(step, eps=0.01)(0 * normal, 1.0)


def test_a_union_keeps_both_parts():
    """Midway between two distant balls, each gives half of the integral."""
    eps, x = 0.05, torch.eye(12).double()[0] * 3
    union = convex.Union(convex.Ball(x, 1.0), convex.Ball(-x, 1.0))
    value, error = pde.cole_hopf(union, eps=eps).estimate(0 * x, 1.0)
    assert abs(value - problems.ball(12, eps).exact(x, ONE) + eps * math.log(2)) <= error < 0.1 * eps


@pytest.mark.parametrize("quantity", ["momentum", "time_derivative", "laplacian"])
@pytest.mark.parametrize("t", [1.0, 1e-6])
def test_derivatives(device, quantity, t):
    x = torch.randn(2, 6).double().to(device)
    check(problems.one_norm(6, 0.3), x, 0.3, 0.1, quantity, tensor(t))
    check(problems.quadratic(6, 0.3, condition=10), x, 0.3, 0.1, quantity, tensor(t))


def test_autograd_in_the_point_the_time_and_the_data(device):
    """The solution from c |x|_1 is c times that from |x|_1, at the time c t and with eps / c."""
    inputs = torch.randn(5).double(), tensor(0.7), tensor(1.5)
    expected = torch.autograd.functional.jacobian(
        lambda x, t, c: c * problems.one_norm(5, 0.4 / c).exact(x, c * t), inputs
    )
    x, t, c = (each.to(device).requires_grad_() for each in inputs)
    value = pde.cole_hopf(lambda y: c * y.abs().sum(-1), eps=0.4)(x, t)
    gradients = torch.autograd.grad(value, (x, t, c), create_graph=True)
    torch.testing.assert_close(gradients, expected, atol=5e-3, rtol=0, check_device=False)
    second = torch.autograd.grad(gradients[0][0], x)[0]
    hessian = torch.autograd.functional.hessian(
        lambda x: 1.5 * problems.one_norm(5, 0.4 / 1.5).exact(x, tensor(1.05)), inputs[0].detach()
    )
    torch.testing.assert_close(second.cpu(), hessian[0], atol=2e-2, rtol=0)


@pytest.mark.parametrize(("value", "length"), [(1e-9, 1e5), (1e12, 1e-7)])
def test_other_units_and_origins(value, length):
    problem, x = problems.four_wells(5, 0.1), 0.02 * torch.randn(5).double()
    solution = pde.cole_hopf(lambda y: value * (problem.initial(y / length - 50) + 1e4), eps=0.1 * value)
    result, error = solution.estimate(length * (x + 50), length**2 / value)
    assert abs(result / value - 1e4 - problem.exact(x, ONE)) <= error / value < 1e-2


def test_the_estimate_includes_rounding_to_float32():
    check(problems.quadratic(8, 0.1), torch.randn(3, 8), 0.1, 1e-5)


def test_kinks_in_three_dimensions():
    check(problems.one_norm(3, 0.01), tensor([[0.3, -1.4, 0.2]]), 0.01, 1e-5)


def test_samples_take_over_where_lattices_run_out_of_nodes(device, monkeypatch):
    monkeypatch.setattr("hjtorch.pde._quadrature.refinement._MOST_NODES", 2**16)
    check(problems.max_norm(3, 0.3), torch.randn(3, 3).double().to(device), 0.3, 2e-3)


def test_shapes_and_special_points():
    solution, x = pde.cole_hopf(kinetic, eps=0.2), torch.randn(3, 1, 5).double()
    x[2, 0, 1], t = torch.nan, tensor([0, 2])
    value, error = solution.estimate(x, t)
    torch.testing.assert_close(value, kinetic(x) / (1 + t) + 0.5 * (1 + t).log(), equal_nan=True)
    assert error[:2].max() < 1e-9 and error[2].isnan().all()
    assert [each.shape for each in solution.estimate(x[:0], 1.0, "momentum")] == [(0, 1, 5)] * 2


def test_results_depend_on_the_seed_alone():
    x, state = torch.randn(6).double(), torch.get_rng_state()
    first, other = (pde.cole_hopf(problems.ring(6, 1.0).initial, eps=1.0, seed=seed) for seed in (7, 8))
    value = first(x, 1.0)
    assert torch.equal(state, torch.get_rng_state())
    assert value != other(x, 1.0)
    other.load_state_dict(first.state_dict())
    assert value == other(x, 1.0)


def test_a_smaller_tolerance_is_met():
    check(problems.max_norm(5, 0.5), torch.randn(1, 5).double(), 0.5, 2e-4, tolerance=1e-4)


def test_refusals():
    x = torch.zeros(10)
    with pytest.raises(ValueError, match="must reach a tolerance of 1e-09, but reaches only"):
        pde.cole_hopf(problems.max_norm(10, 1.0).initial, eps=1.0, tolerance=1e-9)(x, 1.0)
    with pytest.raises(ValueError, match="diverges"):
        pde.cole_hopf(lambda y: -kinetic(y), eps=0.1)(x, 2.0)
    with pytest.raises(ValueError, match="few enough wells"):
        pde.cole_hopf(problems.rotated_cosines(10, 1e-3).initial, eps=1e-3)(x, 1.0)
    with pytest.raises(ValueError, match="defined on all of space"):
        pde.cole_hopf(lambda y: (y + 1).sqrt().sum(-1), eps=1.0)(x, 1.0)
    with pytest.raises(ValueError, match="quantity must be one of"):
        pde.cole_hopf(kinetic, eps=1.0).estimate(x, 1.0, "gradient")
    with pytest.raises(ValueError, match="seed must be"):
        pde.cole_hopf(kinetic, eps=1.0, seed=0.5)
