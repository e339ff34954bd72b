"""`solve` for convex Hamiltonians, against closed forms, linear programs and a primal certificate."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from hjtorch import pde
from hjtorch.nn import MaxPlusHJ
from tests.pde.problems import huber, kinetic, net, one_norm, random_net, tensor


def weighted(p):
    return (p.square() * torch.logspace(-2, 2, p.shape[-1])).sum(-1) / 2


def weighted_lagrangian(v):
    return (v.square() / torch.logspace(-2, 2, v.shape[-1])).sum(-1) / 2


def ball(order):
    return lambda v: (v.norm(order, dim=-1) > 1 + 1e-6) * 1e30


# Each with its conjugate.
HAMILTONIANS = {
    "quadratic": (kinetic, kinetic),
    "anisotropic": (weighted, weighted_lagrangian),
    "quartic": (lambda p: kinetic(p) ** 2, lambda v: 0.75 * v.norm(dim=-1) ** (4 / 3)),
    "two-norm": (lambda p: p.square().sum(-1).sqrt(), ball(2)),
    "one-norm": (lambda p: p.abs().sum(-1), ball(torch.inf)),
    "max-norm": (lambda p: p.abs().amax(-1), ball(1)),
    "elastic": (lambda p: p.abs().sum(-1) + kinetic(p), lambda v: kinetic((v.abs() - 1).relu())),
}


def awkward_net(kind):
    p, gamma = torch.randn(12, 3).double(), torch.randn(12).double()
    return {
        "more neurons": lambda: random_net(5, 40),
        "more dimensions": lambda: random_net(30, 6),
        "duplicates": lambda: net(p.repeat(2, 1), gamma.repeat(2)),
        "lattice": lambda: net(p.round(), gamma.round()),
        "flat in a plane": lambda: net(p[:, :2] @ torch.randn(2, 4).double(), 0 * gamma),
    }[kind]()


@pytest.mark.parametrize("name", HAMILTONIANS)
@pytest.mark.parametrize(
    "kind", ["more neurons", "more dimensions", "duplicates", "lattice", "flat in a plane"]
)
@torch.no_grad()
def test_hopf_meets_lax_oleinik(name, kind):
    """Any momentum gives a lower bound and any foot an upper one. Both are recomputed here."""
    (hamiltonian, lagrangian), initial = HAMILTONIANS[name], awkward_net(kind)
    x, t = torch.randn(12, initial.dim).double(), torch.logspace(-3, 3, 12).double()
    solution = pde.solve(initial, hamiltonian, convexity="convex")
    value, p, u = solution(x, t), solution.momentum(x, t), solution.foot(x, t)
    lower = (p * x).sum(1) - pde.conjugate(initial, p) - t * hamiltonian(p)
    upper = initial(u) + t * lagrangian((x - u) / t[:, None])
    torch.testing.assert_close(lower, value, atol=1e-6, rtol=0)
    torch.testing.assert_close(upper, value, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("t", [1e-9, 0.7, 1e9])
def test_huber(device, dtype, t):
    solution = pde.solve(one_norm(3), kinetic, convexity="convex").to(device, dtype)
    x = ((4 * torch.randn(6, 50, 3)).round() * min(t, 1) / 4).to(device, dtype)
    torch.testing.assert_close(solution(x, t), huber(x, t), atol=1e-6, rtol=1e-6 * (dtype == torch.float32))
    torch.testing.assert_close(solution.momentum(x, t), (x / t).clamp(-1, 1), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        solution.time_derivative(x, t), -kinetic((x / t).clamp(-1, 1)), atol=1e-5, rtol=0
    )
    assert (solution.gap(x, t) <= 1e-6).all()


def test_one_norm_against_a_linear_program(device):
    initial, x, t = random_net(8, 60), torch.randn(6, 8).double(), 0.8
    p, eye = initial.p.detach().numpy(), np.eye(8)
    bounds = {"A_ub": np.block([[p.T, -eye], [-p.T, -eye]]), "b_ub": np.zeros(16)}
    simplex = {"A_eq": [[1] * 60 + [0] * 8], "b_eq": [1]}
    scores = (x @ initial.p.T - initial.gamma).detach().numpy()
    exact = [-linprog([*-row, *[t] * 8], **bounds, **simplex).fun for row in scores]
    solution = pde.solve(initial, HAMILTONIANS["one-norm"][0], convexity="convex").to(device)
    torch.testing.assert_close(solution(x.to(device), t).cpu(), tensor(exact), atol=1e-10, rtol=0)


def test_a_million_dimensions():
    direction = torch.randn(10**6) / 1e3
    initial = MaxPlusHJ.from_parameters(p=torch.stack([direction, -direction]), gamma=torch.zeros(2))
    x = torch.randn(3, 10**6)
    exact = huber(x.double() @ direction.double()[:, None], 2 * direction.double().square().sum())
    torch.testing.assert_close(pde.solve(initial, kinetic, convexity="convex")(x, 2.0), exact.float())


@pytest.mark.parametrize("tolerance", [1e-6, 1e-2])
@torch.no_grad()
def test_large_batches_keep_the_tolerance(device, tolerance):
    """They start from pilot points, and at a loose tolerance share solves over boxes."""
    solution = pde.solve(one_norm(2), kinetic, convexity="convex", tolerance=tolerance).to(device)
    x = torch.randn(20_001, 2, dtype=torch.float64, device=device)
    for t in 0.5, torch.rand_like(x[:, :1]):
        error = huber(x, t) - solution(x, t if isinstance(t, float) else t[:, 0])
        assert -1e-12 < error.min() <= error.max() <= tolerance


def test_a_gradient_that_is_infinite_on_the_boundary():
    """The entropy turns the maximum into the log-sum-exp."""
    solution = pde.solve(net(torch.eye(4), torch.zeros(4)), lambda p: p.xlogy(p).sum(-1), convexity="convex")
    x = torch.randn(20, 4).double()
    torch.testing.assert_close(solution(x, 0.7), 0.7 * (x / 0.7).logsumexp(1), atol=1e-6, rtol=0)


def test_a_hamiltonian_that_is_flat_in_some_directions():
    x = torch.randn(50, 3).double()
    solution = pde.solve(one_norm(3), lambda p: p[..., 0] ** 2 / 2 + p[..., 1], convexity="convex")
    torch.testing.assert_close(solution(x, 1.0), huber(x[:, :1], 1.0) + (x[:, 1] - 1).abs() + x[:, 2].abs())


@pytest.mark.parametrize(
    ("name", "dim", "convexity"),
    [
        ("quartic", 2, "convex"),
        ("quadratic", 5, "convex"),
        ("one-norm", 2, "convex"),
        ("elastic", 2, "convex"),
        ("quadratic", 1, "neither"),
        ("one-norm", 1, "neither"),
    ],
)
def test_two_derivatives_in_everything(name, dim, convexity):
    """Against differences along a random direction in x, t, the neurons, and a shift that moves H's kinks."""
    initial, shift = random_net(dim, 4), (torch.randn(dim).double() / 9).requires_grad_()
    solution = pde.solve(
        initial, lambda p: HAMILTONIANS[name][0](p - shift), convexity=convexity, tolerance=1e-10
    )
    x, t = torch.randn(8, dim).double().requires_grad_(), (3 * torch.rand(8) + 1).double().requires_grad_()
    inputs = [x, t, initial.p, initial.gamma, shift]
    direction = [torch.randn_like(a) for a in inputs]

    def along(output):
        grads = torch.autograd.grad(output.sum(), inputs, create_graph=True, materialize_grads=True)
        return sum((grad * d).sum() for grad, d in zip(grads, direction, strict=True))

    def outputs(step):
        for a, d in zip(inputs, direction, strict=True):
            a.data += step * d
        value = solution(x, t)
        return [value.sum(), along(value), solution.momentum(x, t).sum(), solution.foot(x, t).sum()]

    derivatives = torch.stack([along(output) for output in outputs(0)])
    ahead, behind = torch.stack(outputs(1e-4)), torch.stack(outputs(-2e-4))
    torch.testing.assert_close(derivatives, (ahead - behind) / 2e-4, atol=5e-3, rtol=2e-3)


def test_a_third_derivative():
    """For J = |x| and H = p^4 / 4 the momentum in the fan is the cube root of x / t."""
    x = tensor([[0.3]]).requires_grad_()
    derivative = pde.solve(one_norm(1), lambda p: p[..., 0] ** 4 / 4, convexity="convex", tolerance=1e-12)(
        x, 1.0
    )
    for _ in range(3):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
    assert derivative.item() == pytest.approx(-2 / 9 * 0.3 ** (-5 / 3))


def test_a_gap_that_cannot_be_closed_is_an_error():
    def coarse(p):
        return kinetic(p + (p.float().double() - p).detach())

    solution = pde.solve(random_net(2, 6), coarse, convexity="convex", tolerance=1e-14)
    with pytest.raises(ArithmeticError, match="larger tolerance"):
        solution(torch.randn(4, 2).double(), 10.0)


def test_weights_that_were_swapped_out_before_backward_are_an_error():
    hamiltonian = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Softplus())
    solution = pde.solve(one_norm(2), hamiltonian, convexity="convex")
    swapped = {name: 2 * value for name, value in solution.named_parameters()}
    value = torch.func.functional_call(solution, swapped, (torch.zeros(2).double(), 1.0))
    with pytest.raises(RuntimeError, match="same tensors"):
        value.backward()


@torch.no_grad()
def test_nearly_parallel_planes_at_a_late_time():
    """Soft thresholding gives the answer for J = |x|_1; the turn keeps the kinks off the axes."""
    turn = torch.linalg.qr(torch.randn(3, 3).double()).Q
    initial = net(one_norm(3).p @ turn, torch.zeros(8))
    solution = pde.solve(initial, lambda p: HAMILTONIANS["elastic"][0](p @ turn.T), convexity="convex")
    x, t = 1e6 * torch.randn(8, 3).double(), 1e6
    torch.testing.assert_close(solution(x @ turn, t), huber((x.abs() - t).relu(), t), atol=1e-5, rtol=0)
