"""Conservation laws and viscous equations against known answers."""

import copy
import math
import pickle

import pytest
import torch

from hjtorch import pde
from hjtorch.nn import LaxOleinikHJ, ViscousHJ
from tests.pde.problems import kinetic, march, tensor

NU = 0.01 / math.pi


def burgers(u):
    return u * u / 2


def buckley_leverett(u):
    return u**2 / (u**2 + (1 - u) ** 2 / 2)


def test_buckley_leverett(device):
    u = pde.riemann(buckley_leverett, 1, 0)
    speed, state = (1 + math.sqrt(3)) / 2, 1 / math.sqrt(3)
    around = tensor([-1, speed - 1e-6, speed + 1e-6]).to(device)
    torch.testing.assert_close(u(3 * around, 3.0).cpu(), tensor([1, state, 0]), atol=1e-5, rtol=0)
    fan = torch.linspace(state + 1e-3, 1, 50, dtype=torch.float64, device=device).requires_grad_()
    (speeds,) = torch.autograd.grad(buckley_leverett(fan).sum(), fan)
    torch.testing.assert_close(u(speeds, 1.0), fan)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_burgers_fan_and_shock(scale):
    x, t = scale * torch.randn(40, 1).double().requires_grad_(), tensor([0, 0.5, 2])
    fan = pde.riemann(burgers, -scale, 2 * scale)(x, t)
    torch.testing.assert_close(fan / scale, (x / t / scale).clamp(-1, 2))
    (slope,) = torch.autograd.grad(fan[:, 2].sum(), x)
    torch.testing.assert_close(slope, 0.5 * ((x > -2 * scale) & (x < 4 * scale)).double())
    shock = pde.riemann(burgers, 2 * scale, -scale)(x, t)
    torch.testing.assert_close(shock / scale, 2 - 3 * (x > scale * t / 2).double())
    assert (pde.riemann(burgers, scale, scale)(x, t) == scale).all()


@pytest.mark.parametrize(
    ("flux", "states", "jumps"),
    [
        (lambda u: u**3 / 2, [1, -1], [0]),
        (lambda u: u**3 / 2, [-1, 1], [0]),
        (lambda u: (4 * u).sin() / 2 + u.abs() / 3, [1, 0.2, -1], [-0.5, 0.3]),
        (burgers, [0.5, 1, -1, 0.3, -0.6, 0], [-1, -0.5, 0, 0.4, 1]),
        (lambda u: u * (1 - u), [0.2, 1, 0, 0.6], [-1, 0, 0.5]),
    ],
)
def test_finite_volumes_converge_to_the_entropy_solution(flux, states, jumps):
    u, errors = pde.entropy_solution(flux, states, jumps), []
    for cells in 400, 1600:
        edges = torch.linspace(-5, 5, cells + 1, dtype=torch.float64)
        start = states[0] * edges + ((edges[:, None] - tensor(jumps)).relu() * tensor(states).diff()).sum(1)
        volumes = march(start, flux, edges, 1.0).diff() / edges.diff()
        errors.append((volumes - u((edges[1:] + edges[:-1]) / 2, 1.0)).abs().mean())
    assert errors[1] < min(0.6 * errors[0], 0.015)


def test_a_step_function_at_the_start():
    u = pde.entropy_solution(burgers, [0, 1, 0.5], [0, 1])
    assert u(tensor([-1, 0.5, 2]), 0.0).tolist() == [0, 1, 0.5]


def test_a_flux_with_an_infinite_slope():
    x = tensor([0.4, 0.6, 5, 100])
    torch.testing.assert_close(
        pde.riemann(torch.sqrt, 1, 0)(x, 1.0), (0.25 / x**2).clamp_max(1), atol=1e-6, rtol=0
    )


def test_a_flux_whose_gradient_is_nan_by_autograd():
    u = pde.riemann(lambda u: torch.where(u > 0, u**1.5, (-u) ** 2.5), -4, 9)
    x = tensor([-10, -1, 0.5, 4]).requires_grad_()
    values = u(x, 1.0)
    exact = torch.where(x > 0, (x / 1.5) ** 2, -((-x / 2.5) ** (2 / 3)))
    torch.testing.assert_close(values, exact, atol=1e-5, rtol=0)
    assert torch.autograd.grad(values.sum(), x)[0].isnan().all()
    assert u(3, 1).item() == pytest.approx(4, abs=1e-5)


def test_fluxes_that_cannot_be_trusted_are_refused():
    with pytest.raises(ValueError, match="bypasses"):
        pde.riemann(lambda u: burgers(u.detach()), 0, 1)
    with pytest.raises(ValueError, match="neither"):
        pde.entropy_solution(lambda u: u**3 + 1e7, [-1, 1, -1], [0, 1])


def test_an_entropy_solution_is_a_module():
    u, x = pde.riemann(burgers, -1, 1), torch.randn(5)
    other = pde.riemann(burgers, 3, 2)
    other.load_state_dict(u.state_dict())
    for twin in other, copy.deepcopy(u), pickle.loads(pickle.dumps(u)).float():
        torch.testing.assert_close(twin(x, 1.0), x.clamp(-1, 1))
    left = tensor(-1.0).requires_grad_()
    assert torch.autograd.grad(pde.riemann(burgers, left, 1)(tensor([-2, -3, 0.5]), 1.0).sum(), left)[0] == 2
    assert u(x[:0], 1.0).shape == (0,)
    assert u(tensor([torch.nan, torch.inf]), 1.0).nan_to_num(7).tolist() == [7, 1]
    with pytest.raises(ValueError, match="T - t"):
        u(x, -1.0)
    with pytest.raises(ValueError, match="neither"):
        pde.entropy_solution(buckley_leverett, [0, 1, 0], [0, 1])


def cosine(x):
    return (math.pi * x[..., 0]).cos() / math.pi


def test_basdevant_steepest_slope():
    u, eps = torch.linspace(-3, 3, 513, dtype=torch.float64)[:, None], 2 * NU
    for solution in LaxOleinikHJ.from_parameters(u=u, a=cosine(u), eps=eps), pde.cole_hopf(cosine, eps=eps):
        assert solution.laplacian(tensor([0.0]), 1.6037 / math.pi).item() == pytest.approx(
            -152.00516, abs=1e-5
        )


def test_three_waves():
    layer = ViscousHJ.from_parameters(
        p=tensor([[-0.1], [-0.5], [-1]]), gamma=tensor([-0.05, -0.25, -0.375]), eps=2 * NU
    )
    x, t = torch.rand(200).double(), torch.rand(200).double()
    exponents = torch.stack(
        [-0.05 * (x - 0.5 + 4.95 * t), -0.25 * (x - 0.5 + 0.75 * t), -0.5 * (x - 0.375)], 1
    )
    torch.testing.assert_close(
        -layer.momentum(x[:, None], t)[:, 0], (exponents / NU).softmax(1) @ tensor([0.1, 0.5, 1])
    )


def test_viscous_burgers_against_quadrature(device):
    x, t = torch.linspace(-1, 1, 33, dtype=torch.float64)[:, None], tensor([0, 1e-6, 0.01, 0.3, 1])
    z = torch.linspace(-40, 40, 2001, dtype=torch.float64)
    feet = x[..., None] + (2 * NU * t).sqrt()[:, None] * z
    weights = (-cosine(feet[..., None]) / (2 * NU) - z**2 / 2).softmax(-1)
    exact = -(weights * (math.pi * feet).sin()).sum(-1)
    u = pde.cole_hopf(cosine, eps=2 * NU).momentum(x[:, None].to(device), t.to(device))[..., 0].cpu()
    assert (u - exact).norm() < 1e-10 * exact.norm()


@pytest.mark.parametrize("dim", [1, 2])
def test_cole_hopf_for_quadratic_data(dim):
    scale = tensor(1.5).requires_grad_()
    solution = pde.cole_hopf(lambda x: scale * kinetic(x), eps=0.2)
    x, t = torch.randn(4, dim).double().requires_grad_(), tensor([0, 0.2, 0.3, 2]).requires_grad_()
    exact = scale * kinetic(x) / (1 + scale * t) + 0.1 * dim * (1 + scale * t).log()
    value = solution(x, t)
    torch.testing.assert_close(value, exact)
    grads = torch.autograd.grad(exact.sum(), (x, t, scale))
    torch.testing.assert_close(torch.autograd.grad(value.sum(), (x, t, scale)), grads)
    torch.testing.assert_close((solution.momentum(x, t), solution.time_derivative(x, t)), grads[:2])


def test_cole_hopf_for_data_with_a_kink_and_steep_slopes():
    solution, x, t, eps = (
        pde.cole_hopf(lambda x: 9 * x.abs(), eps=0.05),
        torch.randn(30, 1).double(),
        0.1,
        0.05,
    )
    sides = torch.cat([x, -x], 1)
    logs = -9 * sides / eps + torch.special.log_ndtr((sides - 9 * t) / math.sqrt(eps * t))
    torch.testing.assert_close(solution(x, t), -eps * logs.logsumexp(1) - 81 * t / 2, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("centre", "t", "eps"), [(1.5, 1.0, 1e-3), (3.0, 100.0, 1.0)])
def test_cole_hopf_finds_a_well_that_is_far_or_narrow(centre, t, eps):
    def well(x):
        return -2 * (-20 * (x - centre).square().sum(-1)).exp()

    u = torch.linspace(-60, 60, 60_001, dtype=torch.float64)[:, None]
    total = ((-well(u) - kinetic(u) / t) / eps).logsumexp(0) - (-kinetic(u) / t / eps).logsumexp(0)
    value = pde.cole_hopf(well, eps=eps)(tensor([0.0]), t)
    torch.testing.assert_close(value, -eps * total, atol=1e-6, rtol=0)


def test_cole_hopf_for_data_that_overflow_far_away():
    shock, x = pde.cole_hopf(lambda x: -0.1 * (x / 0.1).cosh().log(), eps=0.1), torch.randn(9, 1).double()
    torch.testing.assert_close(shock.momentum(x, 1.0), -(x / 0.1).tanh())


def test_cole_hopf_refuses_what_it_cannot_sum():
    with pytest.raises(ValueError, match="diverges"):
        pde.cole_hopf(lambda x: -kinetic(x), eps=0.1)(torch.zeros(1, 1), 2.0)


def one_norm_solution(x, t, eps):
    sides = [
        (t / 2 - s * x) / eps + torch.special.log_ndtr((s * x - t) / math.sqrt(eps * t)) for s in (1, -1)
    ]
    return -eps * torch.logaddexp(*sides).sum(-1)


def test_cole_hopf_for_kinks_in_two_dimensions(device):
    x = tensor([[0, 0], [0.4, -1.3]]).requires_grad_()
    exact = one_norm_solution(x, 1.0, 0.2)
    value = pde.cole_hopf(lambda x: x.abs().sum(-1), eps=0.2)(x.to(device), 1.0).cpu()
    torch.testing.assert_close(value, exact, atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(a.sum(), x) for a in (value, exact)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("width", "depth", "slope"), [(0.05, 4.6, 0.0), (0.04, 9.0, 2.0)])
def test_cole_hopf_finds_a_narrow_well_in_three_dimensions(device, width, depth, slope):
    """In the first case the well and the plain about the point carry like weights. The integral is radial."""
    centre, eps, r = 3 * tensor([0.36, -0.8, 0.48]), 0.01, (torch.arange(60_000).double() + 0.5) * 1e-4

    def well(r):
        return -depth * (-r.square() / (2 * width**2)).exp()

    shells = (r / 3 * 1e-4 / math.sqrt(2 * math.pi * eps)).log() + (-(-6 * r / eps).expm1()).log()
    exact = -eps * (shells - (well(r) + (r - 3) ** 2 / 2) / eps).logsumexp(0) + slope**2 / 2
    solution = pde.cole_hopf(lambda x: well((x - centre).norm(dim=-1)) + slope * x[..., 0], eps=eps)
    torch.testing.assert_close(
        solution(tensor([slope, 0, 0]).to(device), 1.0).cpu(), exact, atol=1e-6, rtol=0
    )


def test_cole_hopf_for_steep_and_for_stiff_data():
    x = torch.randn(4, 2).double()
    torch.testing.assert_close(
        pde.cole_hopf(lambda x: 300 * x[..., 0], eps=0.1)(x, 1.0), 300 * x[:, 0] - 45_000
    )
    torch.testing.assert_close(
        pde.cole_hopf(lambda x: 1e4 * kinetic(x), eps=0.1).momentum(x, 1.0), x / 1.0001
    )


@pytest.mark.parametrize("t", [1e-9, 1e-12, 1e-15])
def test_cole_hopf_keeps_its_derivatives_at_very_early_times(t):
    x = tensor([[0.0], [0.3]])
    laplacian = pde.cole_hopf(cosine, eps=0.1).laplacian(x, t)
    torch.testing.assert_close(laplacian, -(math.pi**2) * cosine(x), atol=1e-6, rtol=0)
