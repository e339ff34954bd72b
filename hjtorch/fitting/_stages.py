"""The order of work: few samples before all, max-plus before log-sum-exp, small nets before large."""

import math

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._gauss_newton import softmax
from hjtorch.fitting._max_plus_descent import winners
from hjtorch.fitting._regroup import interpolating
from hjtorch.fitting._samples import Net, Samples
from hjtorch.fitting._search import Search
from hjtorch.fitting._smooth_descent import residuals

_SAMPLES_PER_UNKNOWN = 20
_MAX_AUTO_NEURONS = 256


def _gradients(data: Samples, net: Net) -> Tensor:
    momenta = net.neurons @ data.to_gradient
    if not net.eps:
        return momenta[winners(data, net.neurons)[1]]
    return map_chunks(lambda z: softmax(z @ net.neurons.T, net.eps) @ momenta, data.z, width=net.size)


def _weigh_gradients(search: Search, net: Net) -> tuple[Search, Net]:
    """Weigh each column of the gradients against the values by the inverse of its error."""
    for _ in range(3):
        data = search.data
        if data.gradients is None or search.exact(net):
            break
        # Use medians: a sample on the wrong side of a kink has an error that is not due to noise.
        errors = torch.cat([net.residual[:, None], _gradients(data, net) - data.gradients], 1)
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

    `eps` is None for max-plus, and 0 where it is to be learned.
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
        net = search.improve(net, limit, patience if search.gain(net, before) > 0.3 else 1)
    else:
        net = search.descend(start.neurons, start.eps, 5, 1e-2) if start else search.begin(limit)
        search, net = _explore(search, net, limit, eps, patience)
    return _weigh_gradients(search, search.trim(net))


def converge(search: Search, net: Net) -> Net:
    """The last descent, to a much tighter tolerance than the search uses."""
    return search.descend(net.neurons, net.eps, 200, 1e-6 if net.eps else 1e-8)


def choose_size(search: Search, eps: float | None) -> tuple[Net, dict[int, float]]:
    """Grow a net on four fifths of the samples while the rest gain by it. Also gives their loss by size."""
    data = search.data
    held_out, search = data[: len(data) // 5], search.on(data[len(data) // 5 :])
    most = max(1, min(_MAX_AUTO_NEURONS, search.data.equations // (2 * data.rank)))
    losses: dict[int, float] = {}
    best = net = None
    least, limit, misses = math.inf, 1, 0
    while misses < 3 and least > data.rounding_loss:
        # One smooth neuron is an affine function, and leaves eps without a value to start from.
        search, net = solve(search, limit, eps, net if net and net.size > 1 else None, 2)
        loss = float(
            held_out.weights @ residuals(held_out, net.neurons, net.eps).square() / held_out.weights.sum()
        )
        losses[net.size] = min(loss, losses.get(net.size, math.inf))
        best, least, misses = (net, loss, 0) if loss < 0.99 * least else (best, least, misses + 1)
        if limit == most or search.exact(net):
            break
        limit = min(most, max(limit + 1, limit * 3 // 2))
    assert best is not None
    return best, losses
