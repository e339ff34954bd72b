"""The test problems of Darbon and Osher (2016)."""

import math

import torch
from torch import Tensor

from hjtorch import convex


def darbon_osher(dim: int) -> tuple[dict, dict]:
    """Their initial data and their Hamiltonians, each as a module and as a plain function."""
    d = torch.linspace(1, 2, dim, dtype=torch.float64)
    a = torch.eye(dim, dtype=torch.float64) + 1
    data = {
        "1-norm": (convex.SquaredNorm(1), lambda x: x.abs().sum(-1) ** 2 / 2),
        "2-norm": (convex.SquaredNorm(2), lambda x: x.square().sum(-1) / 2),
        "max-norm": (convex.SquaredNorm(math.inf), lambda x: x.abs().amax(-1) ** 2 / 2),
        "diagonal": (convex.SquaredNorm(matrix=d.rsqrt()), lambda x: (x * x / d).sum(-1) / 2),
    }
    hamiltonians = {
        "1-norm": (convex.Norm(1), lambda p: p.abs().sum(-1)),
        "2-norm": (convex.Norm(2), lambda p: p.norm(dim=-1)),
        "max-norm": (convex.Norm(math.inf), lambda p: p.abs().amax(-1)),
        "D": (convex.Norm(matrix=d.sqrt()), lambda p: (p * d * p).sum(-1).sqrt()),
        "A": (convex.Norm(matrix=torch.linalg.cholesky(a).T), lambda p: (p @ a * p).sum(-1).sqrt()),
    }
    return data, hamiltonians


def points(count: int, dim: int) -> tuple[Tensor, Tensor]:
    return 20 * torch.rand(count, dim, dtype=torch.float64) - 10, 10 * torch.rand(count, dtype=torch.float64)


def hide(function):
    """The same function behind a copy, so that `solve` cannot read a norm out of its operations."""
    return lambda x: function(torch.cat([x], -1))
