"""The convex functions against their definitions, and their closed forms against optimality conditions."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from hjtorch import convex

INF = math.inf
N = 5


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


MATRICES = {
    "none": lambda: None,
    "number": lambda: -0.7,
    "diagonal": lambda: randn(N) * torch.tensor([1, 0, 10, 0.1, 1]),
    "square": lambda: randn(N, N),
    "wide": lambda: randn(2, N),
    "tall": lambda: randn(8, N),
}
SETS = {
    "ball": lambda: convex.Ball(randn(N), 0.8),
    "point": lambda: convex.Ball(1.0, 0.0),
    "box": lambda: convex.Box(-randn(N).abs(), randn(N).abs()),
    "flat, unbounded box": lambda: convex.Box([-INF, 0, 1, -INF, -1], [INF, INF, 1, 2, 3]),
    **{
        f"ellipsoid, {name}": lambda make=make: convex.Ellipsoid(randn(N), make())
        for name, make in MATRICES.items()
        if name != "none"
    },
}
NORMS = {
    f"{kind.__name__} {order}, {name}": lambda kind=kind, order=order, make=make: kind(order, matrix=make())
    for kind in (convex.Norm, convex.SquaredNorm)
    for order in (1, 2, INF)
    for name, make in MATRICES.items()
}
FUNCTIONS = SETS | NORMS | {"polytope": lambda: convex.Polytope(randn(9, N), randn(9))}


def test_values_match_the_definitions(device):
    x, c, M, b = randn(3, 4, N), randn(N), randn(7, N), randn(7)
    X, C, A = x.numpy(), c.numpy(), M.numpy()
    ball, box = np.linalg.norm(X - C, axis=-1) - 2, np.maximum(C - 1 - X, X - C - 2).max(-1)
    cases = [
        (convex.Ball(c, 2), ball),
        (convex.Box(c - 1, C + 2), box),
        (convex.Ellipsoid(C.tolist(), M), np.linalg.norm((X - C) @ A.T, axis=-1) - 1),
        (convex.Polytope(A.tolist(), b), (X @ A.T - b.numpy()).max(-1)),
        (convex.Union(convex.Union(convex.Ball(c, 2)), lambda x: x @ c), np.minimum(ball, X @ C)),
    ]
    for order in 1, 2, INF:
        cases.append((convex.Norm(order, matrix=M), np.linalg.norm(X @ A.T, order, axis=-1)))
        cases.append((convex.SquaredNorm(order, matrix=c), np.linalg.norm(X * C, order, axis=-1) ** 2 / 2))
    for function, expected in cases:
        torch.testing.assert_close(function(x.to(device)).cpu(), torch.from_numpy(expected))
        single = function.to(device)(x[0, 0].float().to(device))
        assert (single.shape, single.dtype) == ((), torch.float32)
        assert function(x[:0].to(device)).shape == (0, 4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_subgradients_support_the_graph_at_kinks_too(name):
    f = FUNCTIONS[name]()
    x, y = torch.cat([randn(50, N), randn(50, N).round(), torch.zeros(1, N)]), 3 * randn(200, 1, N)
    with torch.inference_mode():
        assert (f(y) >= f(x) + ((y - x) * f.subgradient(x)).sum(-1) - 1e-9).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_proximal_point_beats_its_neighbours(name, device):
    f, x, step = FUNCTIONS[name](), 3 * randn(60, N).to(device), (2 * randn(60)).exp().to(device)
    x[0], step[1] = 0, 0
    if name == "polytope" or getattr(f, "ord", 2) != 2 and name.endswith(("square", "wide", "tall")):
        assert f.proximal_map(x) is None
        with pytest.raises(NotImplementedError, match="closed form"):
            f.prox(x)
        return
    y = f.prox(x, step)
    # (x - y) / step must be a subgradient at y. Moves along the axes and towards 0 keep to the kinks.
    moves = torch.cat([randn(300, N), torch.eye(N), -torch.eye(N)]).to(device)[:, None]
    for others in y + moves, y + 1e-4 * moves, y * 0.999, y * 1.001:
        assert (step * (f(others) - f(y)) >= ((others - y) * (x - y)).sum(-1) - 1e-9).all()


@pytest.mark.parametrize("name", SETS)
def test_projections_are_in_the_set_and_attain_the_support(name, device):
    f, x = SETS[name](), (randn(200, N) * randn(200, 1).exp()).to(device)
    y = f.project(x)
    assert (f(y) <= 1e-10).all() and torch.allclose(y[f(x) <= 0], x[f(x) <= 0])
    far = f(x) > 1e-2
    normal = (x - y)[far]
    if name.endswith("wide"):  # Remove the rounding along the cylinder's axes.
        normal = normal @ torch.linalg.pinv(f.matrix.to(device)) @ f.matrix.to(device)
    torch.testing.assert_close(f.support(normal), (normal * y[far]).sum(-1))
    assert (f.support(x)[:, None] >= x @ y.T - 1e-9).all()


def test_the_support_of_an_unbounded_set_is_infinite_along_it():
    p = torch.tensor([[1.0, 0], [1, 1], [-1, -1]])
    for cylinder in convex.Ellipsoid(0, [0.5, 0]), convex.Ellipsoid(0, [[0.5, 0]]):
        assert cylinder.support(p).tolist() == [2, INF, INF]
    assert convex.Box([-1, 0], [2, INF]).support(p).tolist() == [2, INF, 1]


@pytest.mark.parametrize("name", [name for name in NORMS if name.startswith("Squared")])
def test_conjugates_attain_fenchels_equality(name):
    f, x = NORMS[name](), randn(40, N)
    p = f.subgradient(x)
    if name.endswith("tall") and f.ord != 2:
        with pytest.raises(NotImplementedError, match="independent"):
            f.conjugate(p)
    else:
        torch.testing.assert_close(f.conjugate(p), (p * x).sum(-1) - f(x))


def test_a_dual_norm_does_not_depend_on_units():
    M, p, units = randn(N, N), randn(9, N), torch.logspace(-10, 10, N, dtype=torch.float64)
    scaled = convex.Norm(matrix=M * units).dual_norm(p * units)
    torch.testing.assert_close(scaled, convex.Norm(matrix=M).dual_norm(p))


def test_derivatives_of_values_proximal_maps_and_projections():
    def results(x, c, d, M, r):
        ellipsoid, box = convex.Ellipsoid(c, M), convex.Box([c[0], -INF, c[2]], c + d.abs())
        functions = [
            ellipsoid,
            box,
            convex.Ball(c, r),
            convex.Norm(matrix=d),
            convex.SquaredNorm(1, matrix=d),
        ]
        functions.append(convex.Norm(INF, matrix=d))
        return torch.cat([*(f(x) + f.prox(x, r).sum(-1) for f in functions), ellipsoid.project(x).flatten()])

    inputs = 3 * randn(4, 3), randn(3), randn(3), randn(3, 3), torch.tensor(0.3, dtype=torch.float64)
    assert torch.autograd.gradcheck(results, [a.requires_grad_() for a in inputs], fast_mode=True)


def test_plain_tensors_are_copied_into_parameters_and_others_are_shared():
    center, radius = torch.zeros(2), nn.Parameter(torch.tensor(1.0))
    ball = convex.Ball(center, radius)
    center += 1
    assert ball.radius is radius and ball.center.requires_grad and not ball.center.any()
    assert convex.Ball(0, 0.1).radius.item() == 0.1


def test_diagonals_stay_vectors():
    x, diagonal = randn(200_000), randn(200_000)
    for order in 1, 2, INF:
        f = convex.Norm(order, matrix=diagonal)
        assert f.dual_norm(x - f.prox(x, 0.5)).item() == pytest.approx(0.5)


def test_saved_functions_load_or_name_the_difference():
    f, x = convex.Union(convex.Norm(INF, matrix=randn(N)), convex.Ball(randn(N), 1)), randn(9, N)
    other = convex.Union(convex.Norm(INF, matrix=randn(N)), convex.Ball(randn(N), 2))
    other.load_state_dict(f.state_dict())
    torch.save(f, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(other(x), f(x)) and torch.equal(torch.load(file, weights_only=False)(x), f(x))
    for different in convex.Norm(1), convex.SquaredNorm(2):
        with pytest.raises(RuntimeError, match="different function"):
            different.load_state_dict(convex.Norm(2).state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: convex.Ball([0, 0], -1), "ball is empty"),
        (lambda: convex.Ball([0, math.nan], 1), "center must be finite"),
        (lambda: convex.Ball([0, 0], [1, 2]), "radius must be a number"),
        (lambda: convex.Ball("origin", 1), "center must be a number, a tensor"),
        (lambda: convex.Box([0, 2], [1, 1]), "coordinate 1: the box is empty"),
        (lambda: convex.Box(INF, INF), "lower must be finite or -inf"),
        (lambda: convex.Box([0, 0], [1, 1, 1]), "upper must end in the same 2"),
        (lambda: convex.Ellipsoid([0, 0], torch.ones(2, 3)), "matrix must end in the same 2"),
        (lambda: convex.Polytope([[1, 0], [1]], [1, 1]), "rectangular"),
        (lambda: convex.Polytope([[1, 0]], [1, 1]), "each of the 1 rows"),
        (lambda: convex.Norm(3), "ord must be 1, 2 or"),
        (lambda: convex.Union(), "at least one part"),
        (lambda: convex.Union([convex.Norm()]), "must be a function"),
        (lambda: convex.Union(convex.Ball([0], 1), convex.Ball([0, 0], 1)), "one dimension"),
        (lambda: convex.Ball([0, 0], 1)(torch.zeros(2, 3)), r"shape \[..., 2\]"),
        (lambda: convex.Norm()([1.0]), "torch tensor"),
        (lambda: convex.Norm().prox(torch.ones(2), -1), "must not be negative"),
        (lambda: convex.Norm().prox(torch.ones(3, 2), torch.ones(3, 1)), "leading shape"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(("k", "dtype"), [(1e4, torch.float32), (1e8, torch.float64), (1e12, torch.float64)])
@pytest.mark.parametrize("units", [[1.0, 1.0], [2.0**-20, 2.0**20]])
def test_dual_norms_when_the_rows_differ_in_scale(k, dtype, units):
    units = torch.tensor(units, dtype=dtype)
    matrix = torch.tensor([[1 / k, 1 / k], [k, -k]], dtype=dtype) * units
    assert convex.Ellipsoid(0.0, matrix).support(units).item() == pytest.approx(k, rel=1e-6)
    for order in 1, 2, INF:
        assert convex.Norm(order, matrix=matrix).dual_norm(units).item() == pytest.approx(k, rel=1e-6)
    # With the short row twice, each copy takes half of p.
    tall = convex.Norm(2, matrix=matrix[[0, 1, 0]])
    assert tall.dual_norm(units).item() == pytest.approx(k / 2**0.5, rel=1e-6)
    wide = convex.Norm(2, matrix=nn.functional.pad(matrix, (0, 1)))
    values = wide.dual_norm(torch.stack([nn.functional.pad(units, (0, 1), value=a) for a in (0, 1)]))
    assert values.tolist() == pytest.approx([k, INF], rel=1e-6)
