"""`solve` on plain convex functions, smooth layers and unions, with derivatives and errors."""

import copy
import io
import math
import random
from contextlib import suppress

import pytest
import torch
from torch.nn.utils import prune

from bench.hopf_problems import darbon_osher, hide, points
from hjtorch import convex, nn, pde
from hjtorch._inputs.norm_forms import recognise
from hjtorch.pde._norms import cpp, forms
from tests.pde.problems import huber, kinetic, random_pair

pytestmark = pytest.mark.usefixtures("float64")


def one_norm(x):
    return x.abs().sum(-1)


def solve(initial, hamiltonian, **options):
    return pde.solve(initial, hamiltonian, convexity="convex", **options)


@pytest.mark.parametrize(
    ("dim", "first", "second", "hidden"),
    [
        (16, "max-norm", "2-norm", False),
        (16, "max-norm", "max-norm", False),
        (8, "1-norm", "1-norm", True),
        (8, "diagonal", "max-norm", True),
        (40, "diagonal", "A", True),
        (100, "diagonal", "1-norm", False),
    ],
)
def test_functions_of_unknown_form_match_the_modules(dim, first, second, hidden, device):
    (data, hamiltonians), (x, t) = darbon_osher(dim), (a.to(device) for a in points(5, dim))
    (initial, plain), (hamiltonian, plain_h) = data[first], hamiltonians[second]
    x[0], t[1], x[2] = 0, 0, x[2].round()
    known, solution = solve(initial, hamiltonian), solve(hide(plain), hide(plain_h) if hidden else plain_h)
    exact, gap = known(x, t), solution.gap(x, t)
    assert ((solution(x, t) - exact).abs() <= gap + known.gap(x, t)).all() and gap.max() <= 1e-6 * exact.max()


@pytest.mark.parametrize("seed", range(4))
def test_the_gap_covers_the_error_in_any_units(seed):
    rng = random.Random(seed)
    length, height, duration = (10.0 ** rng.randint(-6, 6) for _ in range(3))
    offset, level = length * rng.choice([0, 1000]), height * rng.choice([0, 1000])
    solution = solve(
        hide(lambda x: height * one_norm((x - offset) / length) + level),
        hide(lambda p: kinetic(p * length / height) * height / duration),
    )
    x, t = 2 * torch.randn(6, 3), torch.rand(6) + 0.1
    x[0], x[1, 0], t[2] = 0, 0, 0
    x, t = offset + length * x, duration * t
    exact = level + height * huber((x - offset) / length, t[:, None] / duration)
    gap = solution.gap(x, t)
    assert ((solution(x, t) - exact).abs() <= gap).all() and gap.max() < 1e-6 * height


@pytest.mark.parametrize("seed", range(4))
def test_full_matrices_without_the_extension(seed, monkeypatch):
    pair, x = random_pair(random.Random(seed), 3), 3 * torch.randn(4, 3)
    exact = solve(*pair)(x, 0.5)
    monkeypatch.setattr(cpp, "build", None)
    assert torch.allclose(solve(*pair)(x, 0.5), exact, atol=1e-6)


def test_a_hook_that_changes_a_set_counts():
    ellipsoid, x = convex.Ellipsoid(0.0, torch.ones(2)), torch.tensor([3.0, 4.0])
    solution = solve(prune.identity(ellipsoid, "matrix"), convex.Norm(2))
    assert solution(x, 1.0).item() == pytest.approx(3)
    ellipsoid.matrix_orig.data *= 2
    assert solution(x, 1.0).item() == pytest.approx(7)


def test_the_bundles_go_on_after_a_good_first_stage():
    x = 20 * torch.rand(16, 16, generator=(generator := torch.Generator().manual_seed(0))) - 10
    t = 10 * torch.rand(16, generator=generator)
    x, t = x[t > 9], t[t > 9]  # Most coordinates can reach 0, so the foot is far from unique.
    solution = solve(hide(lambda x: x.abs().amax(-1) ** 2 / 2), one_norm)
    assert torch.allclose(solution(x, t), (x.abs().amax(1) - t).relu() ** 2 / 2, atol=1e-5)


@pytest.mark.parametrize(("power", "x"), [(2, [0.0, 0.0]), (4, [-1.3e-3, -2e-4]), (4, [2e-3, 1e-3])])
def test_a_kinked_hamiltonian_at_and_near_the_minimum(power, x):
    velocities = torch.tensor([[0.1, 0.7], [0.2, -0.4], [-0.3, -0.3]])  # Their mean is 0, but for rounding.
    solution = solve(lambda x: x.pow(power).sum(-1), lambda p: (p @ velocities.T).amax(-1))
    x = torch.tensor(x)
    assert solution(x, 1.0).abs() <= solution.gap(x, 1.0) < 1e-12


@pytest.mark.parametrize("power", [3.2, 4, 8, 20])
def test_the_tip_of_a_p_norm_whose_powers_underflow(power):
    def norm(x, power=power):
        return x.abs().pow(power).sum(-1) ** (1 / power)

    solution, x = solve(norm, lambda p: norm(p, power / (power - 1))), torch.tensor([[0.0, 0.0], [3.0, 1.0]])
    error, gap = (solution(x, 1.0) - (norm(x) - 1).relu()).abs(), solution.gap(x, 1.0)
    assert (error <= gap).all() and gap.max() < 1e-6


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_feet_inside_a_set_whose_distance_is_the_data(scale):
    velocities = torch.tensor([[2.0, 0.7], [0.2, -1.4], [-0.6, 0.5], [1.5, 2.0]])
    solution = solve(lambda x: (x.norm(dim=-1) - scale).relu(), lambda p: (p @ velocities.T).amax(-1))
    x = scale * torch.cat([torch.randn(12, 2) / 2, torch.tensor([[0.6, 0.8], [1.1, 0.0]])])
    gap = solution.gap(x, 5 * scale)
    assert (solution(x, 5 * scale).abs() <= gap).all() and gap.max() < 1e-8 * scale


def test_the_gap_covers_terms_that_cancel_inside_the_data():
    row = torch.tensor([3.0, -7.0, 11.0])
    square = row.outer(row)  # Far along its null space, the form is small and its terms are not.
    x = torch.randn(20, 3) + 1e4 * torch.tensor([1.0, 2.0, 1.0])
    solution = solve(lambda x: (x @ square * x).sum(-1), lambda p: p.norm(dim=-1))
    exact = ((x @ row).abs() - 0.1 * row.norm()).relu() ** 2
    assert ((solution(x, 0.1) - exact).abs() <= solution.gap(x, 0.1)).all()
    # At a late time the foot is near, but the planes that prove it touch far away.
    solution, x = solve(solution.initial, lambda p: one_norm(p) + kinetic(p)), torch.randn(20, 3)
    assert (solution(x, 1e3).abs() <= solution.gap(x, 1e3)).all()


@pytest.mark.parametrize("order", [1, math.inf])
def test_derivatives_of_the_momentum_under_a_kinked_squared_norm(order):
    weights, x, t = torch.tensor([0.5, 1.0, 3.0]), 2 * torch.randn(30, 3), torch.rand(30) + 0.2
    quadratic, derivatives = convex.SquaredNorm(matrix=weights), []
    for initial in quadratic, hide(quadratic):
        inputs = x.clone().requires_grad_(), t.clone().requires_grad_()
        momentum = solve(initial, convex.SquaredNorm(order)).momentum(*inputs)
        derivatives.append(torch.column_stack(torch.autograd.grad((momentum @ weights).sum(), inputs)))
    assert torch.allclose(*derivatives, atol=1e-3)


def test_steep_data_do_not_loosen_the_tolerance():
    """J is e^23 and then e^58 at x, and the solution is below 2,000. The second point may be refused."""

    def check(foot):
        value = solve(lambda x: x.exp().sum(-1), kinetic)(foot + foot.exp(), 1.0)
        assert torch.allclose(value, foot.exp().sum() + kinetic(foot.exp()), rtol=1e-6)

    check(torch.tensor([3.0, 1.0]))
    with suppress(ArithmeticError):
        check(torch.tensor([4.0, 1.0]))


def test_a_smooth_layer(device):
    """With H = |p|^2 / 2 the foot solves y + t grad J(y) = x, which can be run forwards."""
    layer = nn.LogSumExpHJ.from_parameters(p=torch.randn(9, 4), gamma=torch.randn(9), eps=0.5).to(device)
    feet, solution = torch.randn(7, 4, device=device), solve(layer, kinetic)
    p = layer.momentum(feet).detach()
    value = solution(feet + 2 * p, 2.0)
    assert torch.allclose(value, layer(feet) + 2 * kinetic(p), atol=1e-10)
    assert torch.allclose(solution.foot(feet + 2 * p, 2.0), feet, atol=1e-5)
    found, exact = (torch.autograd.grad(a.sum(), layer.gamma)[0] for a in (value, layer(feet)))
    assert torch.allclose(found, exact, atol=1e-5)


def test_a_union_follows_its_nearest_part(device):
    centres, x = 3 * torch.randn(3, 5, device=device), 4 * torch.randn(20, 5, device=device)
    parts = [convex.Ball(centres[0], 1.0), convex.Ball(centres[1], 1.0)]
    union = convex.Union(*parts, hide(lambda x: (x - centres[2]).norm(dim=-1) - 1))
    solution, (distance, nearest) = solve(union, convex.Norm()).to(device), torch.cdist(x, centres).min(1)
    assert ((solution(x, 0.5) - (distance - 1.5)).abs() <= solution.gap(x, 0.5) + 1e-14).all()
    assert solution.gap(x, 0.5).max() < 1e-9
    assert torch.allclose(solution.momentum(x, 0.5), (x - centres[nearest]) / distance[:, None])
    solution(x, 0.5).sum().backward()
    assert parts[0].radius.grad == -(nearest == 0).sum()


def test_several_times_and_a_concave_norm_from_a_plain_function():
    x = 3 * torch.randn(4, 2)
    both = solve(one_norm, [kinetic, one_norm])(x, torch.tensor([2.0, 0.5]))
    assert torch.allclose(both, huber((x.abs() - 0.5).relu(), 2.0), atol=1e-6)
    growing = pde.solve(lambda x: x.cosh().sum(-1), lambda p: -one_norm(p), convexity="concave")
    assert torch.allclose(growing(x, 0.5), (x.abs() + 0.5).cosh().sum(-1))


def check_derivatives(solution, x, t, step, tolerance):
    """Against central differences, along one random direction in x, t and every parameter."""
    inputs = [x.requires_grad_(), t.requires_grad_(), *solution.parameters()]
    directions = [torch.randn_like(a) for a in inputs]

    def along(output, **options):
        grads = torch.autograd.grad(output, inputs, materialize_grads=True, **options)
        return sum((a * b).sum() for a, b in zip(grads, directions, strict=True))

    def outputs():
        # Where J is at its minimum the foot is not unique, but J there is.
        p, foot = solution.momentum(x, t), solution.foot(x, t)
        value, rate = solution(x, t).sum(), solution.time_derivative(x, t).sum()
        return value, (p * weights).sum(), rate, (foot * p).sum(), along(value, create_graph=True)

    def moved(step):
        saved = [a.detach().clone() for a in inputs]
        for a, direction in zip(inputs, directions, strict=True):
            a.data += step * direction
        result = torch.stack(outputs()).detach()
        for a, before in zip(inputs, saved, strict=True):
            a.data.copy_(before)
        return result

    weights = torch.randn_like(x)
    exact = (moved(step) - moved(-step)) / (2 * step)
    found = torch.stack([along(output, retain_graph=True) for output in outputs()])
    assert torch.allclose(found, exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_derivatives_of_a_pair_of_norms(seed, device):
    pair = random_pair(random.Random(seed), 3, diagonal=seed % 3 == 0 or not cpp.available())
    x, t = 3 * torch.randn(4, 3, device=device), torch.rand(4, device=device) + 0.1
    check_derivatives(solve(*pair).to(device), x, t, 1e-4, 1e-3)


class Quartic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(2) + 0.5)

    def forward(self, x):
        return (self.weights * (x**2 + x**4 / 20)).sum(-1)


@pytest.mark.parametrize("hamiltonian", [Quartic, lambda: convex.Norm(1, matrix=[1.0, 2.0])])
def test_derivatives_of_plain_functions(hamiltonian, device):
    x, t = 2 * torch.randn(3, 2, device=device), torch.rand(3, device=device) + 0.1
    check_derivatives(solve(Quartic(), hamiltonian()).to(device), x, t, 1e-4, 1e-2)


def test_derivatives_where_a_plain_function_has_a_kink():
    scale, x = torch.tensor(1.0, requires_grad=True), torch.tensor([0.5, 3.0], requires_grad=True)
    solution = solve(hide(lambda x: scale * one_norm(x)), kinetic)
    first, in_scale = torch.autograd.grad(solution(x, 1.0), (x, scale), create_graph=True)
    assert torch.allclose(first, torch.tensor([0.5, 1.0]), atol=1e-3) and abs(in_scale - 2) < 1e-3
    assert torch.allclose(torch.autograd.grad(first.sum(), x)[0], torch.tensor([1.0, 0.0]), atol=1e-2)


def test_a_form_that_is_read_has_the_values_of_its_function():
    a, c, w, x = torch.randn(4, 3), torch.randn(3), torch.rand(3), torch.randn(9, 3)
    square, linear = a.T @ a, torch.nn.Linear(3, 2)
    known = [
        lambda x: 2 - (c - x).norm(dim=-1) * 3,
        lambda x: ((x - c) @ a.T - 1).amax(-1) / 2,
        lambda x: (x @ a.T).max(-1).values + x @ c,
        lambda x: (x.abs() * w).sum(-1) ** 2 - x[..., 0],
        lambda x: ((d := x - c) @ square * d).sum(-1).sqrt() - 1,
        lambda x: 0.5 * (linear(2 * x + 1) ** 2).sum(dim=-1),
        lambda x: -x[:, 1:].square().sum(1),
        lambda x: (1 - x).abs().amax(-1) + 2 * (x - c).sum(-1),
        lambda x: torch.rsub(c, x).amax(-1),
        lambda x: torch.rsub(x, c).amax(-1),
        lambda x: ((x - c.to(x)) * x.new_tensor([1, 2, 3])).norm(dim=-1),
        lambda x: ((x - 1) @ square * (x - 1)).sum(-1),
        lambda x: ((x[..., 0] - 1) ** 2 + 3 * (x - c)[..., 1].square() + x[..., 2] ** 2).sqrt() - 1,
        lambda x: 1 - x[:, 0].abs() + x[:, 1] - 2 * one_norm(linear(x - 2)),
        lambda x: torch.maximum(x[..., 0].abs(), 2 * (x + c)[..., 1:].abs().amax(-1)) - 1,
    ]

    def reuses_its_centre(x):
        centre = c.clone()
        shifted = x - centre
        centre *= 2
        return shifted.norm(dim=-1)

    others = [
        reuses_its_centre,
        lambda x: x[:, 0].abs() - x[:, 1].abs(),
        lambda x: x[:, 0].abs() + x[:, 1] ** 2,
        lambda x: x[:, 0].abs() + x[:, 1:].norm(dim=-1),
        lambda x: x[:, 0] ** 2 + one_norm(x[:, 1:]) ** 2,
        lambda x: torch.maximum(x[:, 0].abs() - 1, x[:, 1].abs()),
        lambda x: torch.maximum(-x[:, 0].abs(), -x[:, 1].abs()),
        lambda x: torch.maximum(x[:, 0].abs(), x[:, 1:].amax(-1)),
        lambda x: x.max(-1).indices * 1.0,
        lambda x: c.to(x).norm() * x.to(c.dtype).norm(dim=-1),
        lambda x: (1 + x.square().sum(-1)).sqrt(),
        lambda x: x.norm(dim=-1) + one_norm(x),
        lambda x: x.norm(p=3, dim=-1),
        lambda x: (x.norm(dim=-1) - 1) ** 2,
        lambda x: x.abs().amax(-1) if x.abs().max() < 1 else one_norm(x),
        lambda x: x.clone().add_(1).norm(dim=-1),
        lambda x: (x * x * c.new_tensor([1, -1, 1])).sum(-1),
    ]
    for function in known:
        form = forms.written_out(recognise(function, 3, x.device, "f"), 3, x.device)
        level = forms.level(form, forms.times(form.matrix, x - form.center))[:, 0]
        assert torch.allclose(form.sign * forms.phi(form, level) - form.radius + x @ form.slope, function(x))
    assert [recognise(function, 3, x.device, "f") for function in others] == [None] * len(others)


@pytest.mark.parametrize(
    "initial", [convex.Ball([0.0, 1.0], 1.0), Quartic(), convex.Union(convex.Box(0, 1), one_norm)]
)
def test_saving_copying_and_modes(initial):
    solution, x = solve(initial, convex.Norm()), 3 * torch.randn(2, 3, 2)
    with torch.inference_mode():
        value = solution(x, 1.0)
    torch.save(solution, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.load_state_dict(solution.state_dict())
    for other in loaded, copy.deepcopy(solution), torch.compile(solution, backend="eager"):
        assert torch.equal(other(x, 1.0), value)
    assert solution(x[:0], 1.0).shape == (0, 3) and solution.foot(x[0, :0], 1.0).shape == (0, 2)
    if not isinstance(initial, convex.Union):
        layer = solution.as_layer(x, 1.0)
        assert (
            torch.allclose(layer(x, 1.0), value) and (layer(x + 1, 2.0) <= solution(x + 1, 2.0) + 1e-6).all()
        )
    with torch.no_grad(), pytest.raises(NotImplementedError, match="as_layer"):
        torch.export.export(solution, (x, 1.0))


@pytest.mark.parametrize("dim", [2, 5, 300])
@pytest.mark.parametrize(
    "build",
    [
        lambda f: solve(f, kinetic),
        lambda f: solve(convex.Norm(), f),
        lambda f: solve(convex.Union(convex.Ball(0, 1), f), kinetic),
        lambda f: pde.cole_hopf(f, eps=0.1),
    ],
)
def test_a_state_dict_tells_functions_of_one_dimension_apart(build, dim):
    first, again, second = (build(lambda x, a=a: kinetic(x @ (a * torch.eye(dim)))) for a in (1, 1, 2))
    again.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="a different function"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("initial", "hamiltonian", "convexity", "error", "message"),
    [
        (lambda x: x.cos().sum(-1), kinetic, "convex", ValueError, "initial must be convex.*convex.Union"),
        (lambda x: -one_norm(x), kinetic, "convex", ValueError, "initial must be convex"),
        (convex.Norm(), lambda p: -kinetic(p), "convex", ValueError, "hamiltonian must be convex"),
        (convex.Norm(), convex.Norm(), "concave", ValueError, "It has one for polyhedral data"),
        (Quartic(), lambda p: -kinetic(p), "concave", ValueError, "It has one for polyhedral data"),
        (convex.Norm(), kinetic, "neither", ValueError, "needs one dimension"),
        (convex.Union(convex.Norm()), lambda p: -kinetic(p), "concave", ValueError, "if initial is a union"),
        (convex.Ball([0.0] * 3, 1), kinetic, "convex", ValueError, r"x must have shape \[..., 3\]"),
        (convex.Ball([0.0] * 3, 1), convex.Norm(matrix=[1.0] * 2), "convex", ValueError, "one dimension"),
        (convex.SquaredNorm(), lambda p: -kinetic(p), "concave", ValueError, "t must be below 1"),
        (lambda x: x.square(), kinetic, "convex", ValueError, "initial must map"),
        (lambda x: kinetic(x.detach()), kinetic, "convex", ValueError, "bypasses autograd"),
        (lambda x: kinetic(x) * math.nan, kinetic, "convex", ValueError, "initial must"),
        (lambda x: kinetic(x - x.mean(0)), kinetic, "convex", ValueError, "must depend on each point alone"),
        (convex.Norm(), convex.Norm, "convex", TypeError, "is the class Norm"),
        (torch.ones(2), kinetic, "convex", TypeError, "initial must be a function"),
    ],
)
def test_what_is_not_supported_is_refused(initial, hamiltonian, convexity, error, message):
    with pytest.raises(error, match=message):
        pde.solve(initial, hamiltonian, convexity=convexity)(torch.randn(4, 2), 2.0)
