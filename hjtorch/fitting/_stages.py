"""The order of work: few samples before all, max-plus before log-sum-exp, small nets before large."""

import math

import torch

from hjtorch.fitting._regroup import interpolating
from hjtorch.fitting._samples import Net
from hjtorch.fitting._search import Search
from hjtorch.fitting._smooth_descent import tangent_planes

_SAMPLES_PER_UNKNOWN = 20


def _weigh_gradients(search: Search, net: Net) -> tuple[Search, Net]:
    """Weigh each column of the gradients against the values by the inverse of its error."""
    for _ in range(3):
        data = search.data
        if data.gradients is None or search.exact(net):
            break
        # Use medians: a sample on the wrong side of a kink has an error that is not due to noise.
        gradients = tangent_planes(data.z, net) @ data.to_gradient
        errors = torch.cat([net.residual[:, None], gradients - data.gradients], 1)
        errors *= data.weights[:, None].sqrt()
        noise = errors.abs().median(0).values + 0.05 * errors.abs().mean(0) + math.sqrt(data.rounding_loss)
        scale = (data.gradient_scale * noise[0] / noise[1:]).clamp(1e-4, 1e2)
        search = search.on(data.with_gradient_scale(scale))
        net = search.descend(net.neurons, net.eps, 15, 2e-3)
    return search, net


def _explore(search: Search, net: Net, limit: int, eps: float | None, patience: int) -> tuple[Search, Net]:
    """Grow and improve `net`, and make it smooth if it is not yet and `eps` asks for that."""
    search, net = _weigh_gradients(search, search.grow(net, limit))
    if eps is not None and not net.eps:
        net = search.improve(net, limit, 1)
        if search.exact(net):
            net = search.trim(net)
        eps = eps or (1e-10 if search.exact(net) else min(5 * math.sqrt(net.loss), 0.5))
        search, net = _weigh_gradients(search, search.descend(net.neurons, eps, 60, 2e-3))
    return search, search.improve(net, limit, patience)


def solve(
    search: Search, limit: int, eps: float | None, start: Net | None, patience: int
) -> tuple[Search, Net]:
    """The best net found of at most `limit` neurons, and the search with the weights that it ended on.

    `eps` is None for max-plus, and 0 where it is to be learned. `patience` is that of `Search.improve`. With
    a patience of 0 the net is only grown: no neuron is exchanged, and only those that gain nothing go.
    """
    data = search.data
    rows = max(400, _SAMPLES_PER_UNKNOWN * limit * data.rank)
    if len(data) > 2 * rows:
        few = search.on(data[: max(rows, len(data) // 50)], preliminary=True)
        coarse, net = solve(few, limit, eps, start, min(patience, 2))
        search = search.on(data.with_gradient_scale(coarse.data.gradient_scale))
        before, net = net, search.descend(net.neurons, net.eps, 15, 2e-3)
        if search.exact(net) and not interpolating(coarse.data, net.neurons).any():
            return search, net
        # Search again at length only if the other samples fit much worse than those that were searched on.
        net = search.improve(net, limit, patience if search.gain(net, before) > 0.3 else min(patience, 1))
    else:
        net = search.descend(start.neurons, start.eps, 5, 1e-2) if start else search.begin(limit)
        search, net = _explore(search, net, limit, eps, patience)
    # Growing stops when a step gains under 1%. That is close enough if noise alone could gain more, except
    # for the smallest nets, which decide whether the function is affine.
    rough = not net.eps and limit > 4 and search.noise_gain > 0.01
    net = search.trim(net) if patience else search.contract(net, limit, rough)
    return _weigh_gradients(search, net)


def growing_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 9, ... and last `most`."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(most, max(sizes[-1] + 1, sizes[-1] * 3 // 2)))
    return sizes


def converge(search: Search, net: Net) -> Net:
    """The last descent, to a much tighter tolerance than the search uses."""
    return search.descend(net.neurons, net.eps, 200, 1e-6 if net.eps else 1e-8)
