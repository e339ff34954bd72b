"""Recovering a max-plus neuron that wins few samples.

The search tends to fit its samples with several neurons, each of which interpolates some of them. The descent
cannot merge those, because a sample moves only its winner.
"""

import math

import torch
from torch import Tensor

from hjtorch.fitting._max_plus_descent import cell_moments, descend, winners
from hjtorch.fitting._samples import Net, Samples, identity, randn


def interpolating(data: Samples, neurons: Tensor) -> Tensor:
    """A mask of the neurons that win hardly more samples than they have unknowns."""
    return winners(data, neurons)[1].bincount(minlength=len(neurons)) <= data.rank + 1


def _fit_clusters(data: Samples, size: int, start: Tensor, random: torch.Generator) -> Tensor:
    """`size` neurons, from least squares on k-means clusters. Undetermined coefficients stay at `start`."""
    d = len(start)
    centres = data.z[randn(random, start, len(data)).argsort()[:size]]
    for _ in range(4):
        cell = torch.cdist(data.z, centres).argmin(1)
        moments = cell_moments(data.rows, data.weights, cell, size)
        centres = moments[:, d - 1, :d] / moments[:, d - 1, d - 1 : d].clamp(min=1e-9)
    gram = moments[:, :d, :d] + 1e-9 * identity(d, start)
    return descend(data, torch.linalg.solve_ex(gram, moments[:, :d, d] + 1e-9 * start)[0], 8, 1e-2).neurons


def regroup(data: Samples, net: Net, limit: int, random: torch.Generator) -> Tensor | None:
    """Replace the `interpolating` neurons by as few as fit their samples. None if there are none."""
    replaced = interpolating(data, net.neurons)
    kept = net.neurons[~replaced]
    if not 0 < len(kept) < min(limit, net.size):
        return None
    noise = max(net.loss, data.rounding_loss)
    missed = data[winners(data, kept)[0] > 10 * math.sqrt(noise)]
    start, least, best = net.neurons[replaced].mean(0), math.inf, kept
    for size in range(1, min(limit - len(kept), net.size - len(kept), len(missed), 8) + 1):
        for _ in range(1 if size == 1 else 3):
            neurons = torch.cat([kept, _fit_clusters(missed, size, start, random)])
            loss = float(data.weights @ winners(data, neurons)[0].square()) / len(data)
            if loss < least:
                least, best = loss, neurons
            if loss <= 10 * noise:
                return best
    return best
