"""Systems, sets and targets to test on, and answers that owe nothing to hjtorch.control."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch

from hjtorch import convex

INF = math.inf


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


DOUBLE_INTEGRATOR = tensor([[0, 1], [0, 0]]), tensor([[0], [1]])
PENDULUM = tensor([[0, 1, 0, 0], [25, 0, 0, 0], [0, 0, 0, 1], [-1, 0, 0, 0]]), tensor([[0], [10], [0], [1]])


def random_system(n, k):
    return randn(n, n) / n**0.5, randn(n, k) / k**0.5


def random_polytope(n, size=1.0):
    normals = torch.cat([randn(2 * n + 1, n), -torch.eye(n), torch.ones(1, n)])
    normals = normals / normals.norm(dim=1, keepdim=True)
    return convex.Polytope(normals, size * (0.5 + torch.rand(len(normals)) + normals @ randn(n) / 4))


SETS = {
    "box": lambda n, size=1.0: convex.Box(-size * randn(n).exp(), size * torch.rand(n).double()),
    "ball": lambda n, size=1.0: convex.Ball(size * randn(n) / 4, size),
    "ellipsoid": lambda n, size=1.0: convex.Ellipsoid(size * randn(n) / 4, randn(n + 2, n) / size / n**0.5),
    "polytope": random_polytope,
}
TARGETS = {name: lambda n, make=make: make(n, 0.3) for name, make in SETS.items()} | {
    "1-norm": lambda n: convex.Norm(1, matrix=randn(n + 1, n)),
    "max-norm": lambda n: convex.Norm(INF, matrix=randn(n)),
    "quadratic": lambda n: convex.SquaredNorm(),
    "squared 1-norm": lambda n: convex.SquaredNorm(1),
    "cylinder": lambda n: convex.Ellipsoid(randn(n), randn((n + 1) // 2, n)),
    "half-space": lambda n: convex.Polytope(randn(1, n), randn(1)),
    "slab": lambda n: convex.Box([0.5] + [-INF] * (n - 1), [0.5] + [INF] * (n - 2) + [0][: n - 1]),
}


def one_step(A, B, length):
    """The matrices of the state and of the held input, by scipy."""
    n, k = B.shape
    generator = np.zeros((n + k, n + k))
    generator[:n] = torch.cat([A, B], 1).detach().numpy()
    step = torch.from_numpy(scipy.linalg.expm(generator * length))
    return step[:n, :n], step[:n, n:]


def simulate(A, B, length, x, inputs):
    """The end point under inputs [..., S, k]."""
    own, held = one_step(A, B, length)
    for u in inputs.unbind(-2):
        x = x @ own.T + u @ held.T
    return x


def expression(function, y):
    """A function of `convex` in cvxpy, of the columns of y."""
    cp = pytest.importorskip("cvxpy")
    part = {name: a.detach().numpy() for name, a in function.state_dict().items()}
    column = lambda name: np.broadcast_to(part[name], y.shape[0])[:, None]  # noqa: E731
    matrix = part.get("matrix", 1.0)
    matrix = matrix if np.ndim(matrix) == 2 else np.eye(y.shape[0]) * matrix
    if isinstance(function, convex.Ball | convex.Ellipsoid):
        return cp.norm(matrix @ (y - column("center")), 2, axis=0) - part.get("radius", 1)
    if isinstance(function, convex.Polytope):
        return cp.max(part["A"] @ y - part["b"][:, None], axis=0)
    if isinstance(function, convex.Box):
        normals, bounds = np.vstack([matrix, -matrix]), np.vstack([column("upper"), -column("lower")])
        finite = np.isfinite(bounds[:, 0])
        return cp.max(normals[finite] @ y - bounds[finite], axis=0)
    return cp.norm(matrix @ y, function.ord, axis=0)


def clarabel_values(A, B, controls, target, horizon, steps, x):
    """The value at each x [count, n]."""
    cp = pytest.importorskip("cvxpy")
    own, held = (a.numpy() for a in one_step(A, B, horizon / steps))
    effects = np.hstack([np.linalg.matrix_power(own, j) @ held for j in range(steps)])
    u, values = cp.Variable((B.shape[1], steps)), []
    for start in x.numpy() @ np.linalg.matrix_power(own, steps).T:
        end = cp.reshape(start + effects @ cp.vec(u, order="F"), (-1, 1), order="F")
        problem = cp.Problem(cp.Minimize(cp.sum(expression(target, end))), [expression(controls, u) <= 0])
        values.append(problem.solve("CLARABEL", tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9))
    values = tensor(values)
    return values.square() / 2 if isinstance(target, convex.SquaredNorm) else values
