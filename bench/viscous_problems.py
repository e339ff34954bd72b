"""Initial data whose viscous solution is known in any dimension, from a formula or an integral on a line.

Each problem takes the dimension and eps. Its exact solution takes one point [n] and a time [], in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy import stats
from torch.special import log_ndtr

from hjtorch import convex


class Problem(NamedTuple):
    initial: Callable
    exact: Callable


def rotation(dim, seed=0):
    matrix = torch.randn(dim, dim, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.linalg.qr(matrix)[0]


def midpoints(low, high, count):
    """Nodes, and the log of their spacing."""
    step = float(high - low) / count
    return float(low) + step * (torch.arange(count, dtype=torch.float64) + 0.5), math.log(step)


def rotated(problem, dim):
    axes = rotation(dim)
    return Problem(lambda y: problem.initial(y @ axes.to(y)), lambda x, t: problem.exact(x @ axes, t))


def summed(term, eps):
    """A sum over the coordinates, whose solution is such a sum too."""

    def exact(x, t):
        y, log_step = midpoints(-12, 12, 24_000)
        logs = (-(term(y) + (x[:, None] - y) ** 2 / (2 * t)) / eps).logsumexp(1)
        return -eps * (logs + log_step - (2 * math.pi * eps * t).log() / 2).sum()

    return Problem(lambda y: term(y).sum(-1), exact)


def radial(profile, eps):
    """A function of |y|, whose square is noncentral chi-squared under the heat kernel. It has no graph."""

    def exact(x, t):
        variance, distance = eps * t.item(), x.norm().item()
        r, log_step = midpoints(0, distance + variance**0.5 * (len(x) ** 0.5 + 12), 8000)
        logs = torch.tensor(stats.ncx2.logpdf(r**2 / variance, len(x), distance**2 / variance))
        return -eps * ((logs + (2 * r / variance).log() - profile(r) / eps).logsumexp(0) + log_step)

    return Problem(lambda y: profile(y.norm(dim=-1)), exact)


def han_jentzen_e(dim, eps):
    return radial(lambda r: 2 * ((1 + r * r) / 2).log(), eps)._replace(
        initial=lambda y: 2 * ((1 + y.square().sum(-1)) / 2).log()
    )


def ball(dim, eps):
    return radial(lambda r: r - 1, eps)._replace(initial=convex.Ball(0.0, 1.0))


def ring(dim, eps):
    return radial(lambda r: (r - 2) ** 2, eps)


def one_norm(dim, eps):
    def exact(x, t):
        sides = [(t / 2 - s * x) / eps + log_ndtr((s * x - t) / (eps * t).sqrt()) for s in (1, -1)]
        return -eps * torch.logaddexp(*sides).sum()

    return Problem(lambda y: y.abs().sum(-1), exact)


def rotated_one_norm(dim, eps):
    return rotated(one_norm(dim, eps), dim)


def max_norm(dim, eps):
    def exact(x, t):
        """E exp(-|y| / eps) is the integral over r of exp(-r / eps) P(|y| < r) / eps."""
        r, log_step = midpoints(0, (x.abs().max() + 10 * (eps * t).sqrt()).item() + 30 * eps, 20_000)
        high, low = (log_ndtr((s * r[:, None] - x.abs()) / (eps * t).sqrt()) for s in (1, -1))
        inside = (high + (-(low - high).expm1()).log()).sum(1)
        return -eps * ((inside - r / eps).logsumexp(0) + log_step - math.log(eps))

    return Problem(lambda y: y.abs().amax(-1), exact)


def quadratic(dim, eps, centre=0.0, seed=0, condition=1e6):
    half = math.log10(condition) / 4
    root = rotation(dim, seed) * torch.logspace(-half, half, dim, dtype=torch.float64)
    centre = torch.as_tensor(centre, dtype=torch.float64)

    def exact(x, t):
        spread, offset = torch.eye(dim).double() + t * root.T @ root, (x - centre) @ root
        return (offset @ torch.linalg.solve(spread, offset) + eps * spread.logdet()) / 2

    return Problem(lambda y: ((y - centre.to(y)) @ root.to(y)).square().sum(-1) / 2, exact)


def four_wells(dim, eps):
    """A soft minimum of quadratics, which carry equal weights at the origin at t = 1."""
    centres = torch.randn(4, dim, generator=torch.Generator().manual_seed(5), dtype=torch.float64)
    wells = [quadratic(dim, eps, centre, k, 4.0 ** (k + 1)) for k, centre in enumerate(centres)]
    levels = torch.stack([well.exact(0 * centres[0], centres.new_tensor(1.0)) for well in wells])

    def soft_minimum(values):
        values = torch.stack(values, -1)
        return -eps * ((levels.to(values) - values) / eps).logsumexp(-1)

    return Problem(
        lambda y: soft_minimum([well.initial(y) for well in wells]),
        lambda x, t: soft_minimum([well.exact(x, t) for well in wells]),
    )


def cosines(dim, eps):
    return summed(lambda y: (2 * y).cos(), eps)


def rotated_cosines(dim, eps):
    return rotated(cosines(dim, eps), dim)
