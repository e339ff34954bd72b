"""Averaging max-plus nets, for functions that are curved rather than piecewise affine.

On such a function the positions of the kinks are arbitrary, and nets that were fitted to different samples
put them in different places. The mean of those nets has a smaller error than a typical one. It is convex,
so its tangent planes make a max-plus net. Their slopes are means of the nets' slopes, and so respect any
bounds.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._max_plus_descent import winners
from hjtorch.fitting._samples import Net, Samples, randn
from hjtorch.fitting._search import Search
from hjtorch.fitting._smooth_descent import tangent_planes
from hjtorch.functional import max_plus

_MAX_NEURONS = 1024
_POINTS = 8192


def _typical_lead(data: Samples, net: Net) -> float:
    """The median of the winner's score minus the second highest. An eps of this size rounds every kink."""
    leads = map_chunks(lambda z: -(z @ net.neurons.T).topk(2).values.diff(), data.z, width=net.size)
    return float(leads.median()) + 1e-9


def has_sharp_kinks(search: Search, net: Net) -> bool:
    """Whether the function is piecewise affine rather than curved.

    It is if strong smoothing makes the net fit significantly worse, and if the net with the best amount of
    smoothing does not fit significantly better.
    """
    if search.exact(net) or net.size == 1:
        return search.exact(net)
    eps, count = _typical_lead(search.data, net) / 2, search.data.equations
    rounded = replace(search, learn_eps=False).descend(net.neurons, eps, 20, 1e-4)
    # `count` times a gain is a likelihood-ratio statistic. The kinks were placed to suit the noise, which
    # raises that statistic by about 4 for each kink.
    if count * search.gain(rounded, net) < 4 * net.size - 2:
        return False
    # A curved function can pass that test by chance. So either smoothing the net or removing its least useful
    # neuron must also make the fit much worse.
    if count * max(search.gain(rounded, net), search.gain(search.contract(net, net.size - 1), net)) < 80:
        return False
    learned = replace(search, learn_eps=True).descend(rounded.neurons, eps, 10, 1e-4)
    return count * search.gain(net, learned) < 8


def _points(data: Samples, random: torch.Generator) -> Tensor:
    """Where the mean is matched: at the samples, and at points that lie between them and a little beyond."""
    z = data.z[torch.arange(_POINTS, device=data.rows.device) % len(data)]
    others = z[randn(random, z, _POINTS).argsort()]
    moved = z + 0.25 * randn(random, z, _POINTS, 1) * (others - z)
    count = min(len(data), _POINTS // 2)
    return torch.cat([z[:count], moved[count:]])


def average(search: Search, nets: list[Net]) -> Net:
    """A max-plus net that differs from the mean of `nets` by a tenth of their statistical error."""
    data = search.data
    z = _points(data, search.random)
    planes = torch.stack([tangent_planes(z, net) for net in nets]).mean(0)
    values, ranks = (planes * z).sum(1), torch.arange(_POINTS, device=z.device)
    variance = min(net.loss * net.size for net in nets) * data.rank / data.equations
    tolerance = 0.1 * math.sqrt(variance) + 1e-12
    neurons = planes[:1].clone()
    while True:
        below, cell = max_plus(z, neurons, neurons.new_zeros(len(neurons)), return_indices=True)
        errors = values - below
        if len(neurons) == _MAX_NEURONS or not errors.square().mean().sqrt() > tolerance:
            break
        # In the worse half of the cells, add the tangent plane at the point with the largest error.
        order = errors.argsort(descending=True, stable=True)
        first = ranks.new_full((len(neurons),), _POINTS - 1).scatter_reduce(0, cell[order], ranks, "amin")
        worst = order[first.sort().values[: min((len(neurons) + 1) // 2, _MAX_NEURONS - len(neurons))]]
        neurons = torch.cat([neurons, planes[worst[errors[worst] > tolerance / 2]]])
    neurons[:, -1] += errors.mean()  # Tangent planes lie below the function.
    residual = winners(data, neurons)[0]
    return Net(neurons, 0.0, float(data.weights @ residual.square()) / len(data), residual)
