"""Layers, Hamiltonians and exact solutions that the tests share."""

import itertools

import torch

from hjtorch import convex
from hjtorch.nn import MaxPlusHJ


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def net(p, gamma, theta=None):
    p = tensor(p)
    theta = None if theta is None else tensor(theta)
    return MaxPlusHJ.from_parameters(p=p.reshape(len(p), -1), gamma=tensor(gamma), theta=theta)


def random_net(dim, neurons):
    return net(torch.randn(neurons, dim), torch.randn(neurons), torch.randn(neurons))


def one_norm(dim):
    """J(x) = |x|_1."""
    return net(list(itertools.product([-1, 1], repeat=dim)), torch.zeros(2**dim))


def kinetic(p):
    return p.square().sum(-1) / 2


def huber(x, t):
    """The solution for J = |x|_1 and H = |p|^2 / 2."""
    return torch.where(x.abs() < t, x.square() / (2 * t), x.abs() - t / 2).sum(-1)


def march(values, hamiltonian, grid, time, speed=2.5):
    """The monotone Lax-Friedrichs scheme for |H'| <= speed, which converges to the viscosity solution.

    Differences of its values are the finite-volume scheme of that name for the conservation law.
    """
    spacing = float(grid[1] - grid[0])
    steps = int(time * speed / spacing) + 1
    for _ in range(steps):
        slopes = values.diff() / spacing
        left, right = torch.cat([slopes[:1], slopes]), torch.cat([slopes, slopes[-1:]])
        rate = hamiltonian((left + right)[:, None] / 2).reshape(-1) - speed * (right - left) / 2
        values = values - time / steps * rate
    return values


def random_pair(rng, dim, degenerate=False, diagonal=False):
    """Modules for initial data and a Hamiltonian. `degenerate` ones have zeros, ties and low ranks."""

    def matrix(kinds):
        kind = rng.choice([kind for kind in kinds if degenerate or kind not in ("zero", "integer", "low")])
        if kind in ("diagonal", "zero"):
            return torch.randn(dim) * (torch.arange(dim) >= (kind == "zero" and dim > 1))
        if kind == "integer":
            return torch.randint(-1, 2, (dim + 1, dim)).double()
        if kind == "low":
            return torch.randn(dim, 1 + dim // 3) @ torch.randn(1 + dim // 3, dim)
        return torch.randn({"square": dim, "wide": (dim + 1) // 2, "tall": 2 * dim}[kind], dim)

    def norm():
        return rng.choice([convex.Norm, convex.SquaredNorm])(
            rng.choice([1, 2, torch.inf]), matrix=matrix(kinds)
        )

    def box():
        lower = torch.randn(dim).round() if degenerate else torch.randn(dim)
        upper = lower + (2 * torch.rand(dim).round() if degenerate else torch.rand(dim))
        return convex.Box(lower.masked_fill(torch.arange(dim) == rng.randint(1, 3), -torch.inf), upper)

    def polytope():
        faces = matrix(full)
        return convex.Polytope(faces, torch.randn(len(faces)))

    full = ["square", "wide", "tall", "integer", "low"]
    kinds = ["diagonal", "zero"] + full * (not diagonal)
    sets = [
        box,
        lambda: convex.Ball(torch.randn(dim), 1.0),
        lambda: convex.Ellipsoid(torch.randn(dim), matrix(kinds)),
    ]
    return rng.choice([norm] * 4 + sets + [polytope] * (not diagonal))(), norm()
