"""Neurons that win too few samples for the descent to find them."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hjtorch.fitting._log_sum_exp import residuals
from hjtorch.fitting._max_plus import cell_moments, descend, winners
from hjtorch.fitting._moves import randn, shrink
from hjtorch.fitting._samples import Net, Samples


def thin(data: Samples, planes: Tensor) -> Tensor:
    """A mask of the neurons that win hardly more samples than any plane could interpolate."""
    return winners(data, planes)[1].bincount(minlength=len(planes)) <= data.rank + 1


def _share(residual: Tensor, eps: float) -> Tensor:
    """The part of a smooth net's sum of exponentials that is missing where it falls short by `residual`."""
    return -(-residual / eps).expm1()


def _scores(data: Samples, residual: Tensor, eps: float) -> Samples:
    """The samples, with the score that one more neuron needs to make up `residual` in place of the value."""
    if not eps:
        return data
    scores = data.values + eps * _share(residual, eps).log()
    return replace(data, rows=torch.column_stack([data.z, scores]), gradients=None)


def _gentlest(data: Samples, own: Samples, solid: Tensor, otherwise: Tensor) -> Tensor:
    """The plane over the samples `own` and under all of `data` that is nearest to the `solid` ones there.

    This least-distance problem is dual to non-negative least squares (Lawson and Hanson).
    """
    from scipy.optimize import nnls

    start = solid[winners(own, solid)[1]].mean(0)
    rows = torch.cat([data.rows, -own.rows])
    room = rows[:, -1] - rows[:, :-1] @ start + math.sqrt(data.floor) / 2
    system = -torch.column_stack([rows[:, :-1], room]).T.cpu().numpy()
    target = np.eye(len(system))[-1]
    miss = system @ nnls(system, target)[0] - target
    return start - torch.from_numpy(miss[:-1] / miss[-1]).to(start) if miss[-1] < -1e-6 else otherwise


def regroup(data: Samples, net: Net, limit: int, random: torch.Generator) -> Tensor | None:
    """Replace the neurons that merely interpolate a few samples by as few planes as will fit those samples.

    A neuron that rarely wins tends to be patched by several such planes. None of them grows, because a sample
    pulls only on its winner. None is returned if there is nothing to replace.
    """
    if net.eps:
        # Of two copies of a smooth neuron one wins nowhere, yet it is no patch: it carries half the weight.
        net = net._replace(planes=shrink(data, net.planes, net.eps, net.size, 10 * net.loss))
    patches = thin(data, net.planes)
    solid = net.planes[~patches]
    if not 0 < len(solid) < min(limit, net.size):
        return None
    residual = residuals(data, solid, net.eps)
    doubt = math.sqrt(100 * max(net.loss, data.floor))
    if net.eps:
        # A missing neuron only lowers the net, so any excess measures the errors of the others.
        doubt = max(doubt, -2 * float(residual.min()))
    missed = residual > doubt
    if not missed.any():
        return solid
    pool, lower = (_scores(data[missed], residual[missed] - slack, net.eps) for slack in (0, doubt))
    upper = _scores(data, residual.clamp(min=0) + doubt, net.eps)
    if net.eps:
        pool.weights.mul_(_share(residual[missed], net.eps).square())
    # A smooth neuron also shows in samples that it nearly wins, but too faintly to fix its plane.
    few = 3 * data.rank if net.eps else data.rank
    start, d = net.planes[patches].mean(0), net.planes.shape[1]
    least, best = torch.inf, None
    for size in range(1, min(limit - len(solid), net.size - len(solid), len(pool), 8) + 1):
        for _ in range(1 if size == 1 else 3):
            centres = pool.z[randn(random, start, len(pool)).argsort()[:size]]
            for _ in range(4):
                cell = torch.cdist(pool.z, centres).argmin(1)
                moments = cell_moments(pool.rows, pool.weights, cell, size)
                centres = moments[:, d - 1, :d] / moments[:, d - 1, d - 1 : d].clamp(min=1e-9)
            gram = moments[:, :d, :d] + 1e-9 * torch.eye(d).to(start)
            planes = torch.linalg.solve_ex(gram, moments[:, :d, d] + 1e-9 * start)[0]
            planes = descend(pool, planes, 8, 1e-2).planes
            cell = winners(pool, planes)[1]
            for i in range(size):
                if 0 < len(own := lower[cell == i]) <= few:
                    planes[i] = _gentlest(upper, own, solid, planes[i])
            planes = torch.cat([solid, planes])
            loss = float(data.weights @ residuals(data, planes, net.eps).square()) / len(data)
            if loss < least:
                least, best = loss, planes
            if loss <= 10 * max(net.loss, data.floor):
                return best
    return best
