"""The order of work: few samples before all, max-plus before log-sum-exp, small nets before large."""

import math

import torch
from torch import Tensor

from hjtorch.fitting._log_sum_exp import residuals, softmax
from hjtorch.fitting._max_plus import winners
from hjtorch.fitting._rare import thin
from hjtorch.fitting._samples import Net, Samples
from hjtorch.fitting._search import Search

_SAMPLES_PER_UNKNOWN = 20
_MAX_AUTO_NEURONS = 256


def _gradients(data: Samples, net: Net) -> Tensor:
    slopes = net.planes @ data.slopes
    if not net.eps:
        return slopes[winners(data, net.planes)[1]]
    return torch.cat(
        [softmax(data.z[part] @ net.planes.T, net.eps) @ slopes for part in data.chunks(net.size)]
    )


def _balance(search: Search, net: Net) -> tuple[Search, Net]:
    """Weigh each column of the gradients against the values by the inverse of its error."""
    for _ in range(3):
        data = search.data
        if data.gradients is None or search.exact(net):
            break
        # Medians, since a sample on the wrong side of a kink has an error that says nothing about the noise.
        errors = torch.cat([net.residual[:, None], _gradients(data, net) - data.gradients], 1)
        errors *= data.weights[:, None].sqrt()
        noise = errors.abs().median(0).values + 0.05 * errors.abs().mean(0) + math.sqrt(data.floor)
        emphasis = (data.emphasis * noise[0] / noise[1:]).clamp(1e-4, 1e2)
        search = search.on(data.with_emphasis(emphasis))
        net = search.descend(net.planes, net.eps, 15, 2e-3)
    return search, net


def _explore(search: Search, net: Net, limit: int, eps: float | None, patience: int) -> tuple[Search, Net]:
    """Grow and improve `net`, and make it smooth if it is not yet and `eps` asks for that."""
    search, net = _balance(search, search.grow(net, limit))
    if eps is not None and not net.eps:
        net = search.improve(net, limit, 1)
        if search.exact(net):
            net = search.trim(net)
        eps = eps or (1e-10 if search.exact(net) else min(5 * math.sqrt(net.loss), 0.5))
        search, net = _balance(search, search.descend(net.planes, eps, 60, 2e-3))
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
        few = search.on(data[: max(rows, len(data) // 50)], rough=True)
        coarse, net = solve(few, limit, eps, start, min(patience, 2))
        search = search.on(data.with_emphasis(coarse.data.emphasis))
        before, net = net, search.descend(net.planes, net.eps, 15, 2e-3)
        if search.exact(net) and not thin(coarse.data, net.planes).any():
            return search, net
        # Unless the new samples show something that the few did not, the search is all but over.
        net = search.improve(net, limit, patience if search.gain(net, before) > 0.3 else 1)
    else:
        net = search.descend(start.planes, start.eps, 5, 1e-2) if start else search.begin(limit)
        search, net = _explore(search, net, limit, eps, patience)
    return _balance(search, search.trim(net))


def polish(search: Search, net: Net) -> Net:
    """Converge. For max-plus, whose loss has a small minimum behind every sample, smooth those away first."""
    if net.loss < 1e-4 * search.data.floor:
        return net
    if not net.eps and not search.exact(net) and net.size > 1:
        net = min(
            net, search.anneal(net.planes, min(0.8, 2.5 * math.sqrt(net.loss))), key=lambda net: net.loss
        )
    return search.descend(net.planes, net.eps, 200, 1e-6 if net.eps else 1e-8)


def choose_size(search: Search, eps: float | None) -> tuple[Net, dict[int, float]]:
    """Grow a net on four fifths of the samples while the rest gain by it. Also gives their loss by size."""
    data = search.data
    held_out, search = data[: len(data) // 5], search.on(data[len(data) // 5 :])
    most = max(1, min(_MAX_AUTO_NEURONS, search.data.equations // (2 * data.rank)))
    losses: dict[int, float] = {}
    best = net = None
    least, limit, misses = math.inf, 1, 0
    while misses < 3 and least > data.floor:
        # One smooth neuron is an affine function, and leaves eps without a value to start from.
        search, net = solve(search, limit, eps, net if net and net.size > 1 else None, 2)
        loss = float(
            held_out.weights @ residuals(held_out, net.planes, net.eps).square() / held_out.weights.sum()
        )
        losses[net.size] = min(loss, losses.get(net.size, math.inf))
        best, least, misses = (net, loss, 0) if loss < 0.99 * least else (best, least, misses + 1)
        if limit == most or search.exact(net):
            break
        limit = min(most, max(limit + 1, limit * 3 // 2))
    assert best is not None
    return best, losses
