"""Removing the neurons whose loss raises the sum of squares least."""

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.fitting._gauss_newton import softmax
from hjtorch.fitting._max_plus_descent import tangent_errors
from hjtorch.fitting._samples import Samples


def _max_plus_costs(data: Samples, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """How much the sum of squares grows without each neuron, and the partner that takes most of its cell."""
    size = len(neurons)
    growth = neurons.new_zeros(size, size)  # by the winner and the runner-up
    for at in chunks(data.rows, size):
        part = data[at]
        errors = torch.addmm(-part.values[:, None], part.z, neurons.T)
        rankings = [errors]
        if part.gradients is not None:
            rankings.append(-tangent_errors(part.rows, part.gradients, neurons, neurons @ data.to_gradient))
        for ranking in rankings:
            best, first = ranking.max(1, keepdim=True)
            next_best, second = ranking.scatter_(1, first, -torch.inf).max(1, keepdim=True)
            change = next_best.square() - best.square() if ranking is errors else best - next_best
            change = part.weights * change[:, 0] + 1e-30  # Only a neuron that wins nowhere costs exactly 0.
            growth.index_put_((first[:, 0], second[:, 0]), change, accumulate=True)
    return growth.sum(1), growth.abs().argmax(1)


def _smooth_costs(data: Samples, neurons: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The cost of merging each neuron into the one that it overlaps most, that partner, and their merger.

    The merger has either the weighted mean of the two slopes or the partner's slope, whichever costs less.
    """
    data = data[: max(2**21 // len(neurons), 4 * neurons.numel())]
    w = softmax(data.z @ neurons.T, eps)
    mass = data.weights @ w
    overlap = (w.T * data.weights) @ w
    partner = (overlap / overlap.diagonal().sqrt()).fill_diagonal_(-1).argmax(1)
    share = (mass / (mass + mass[partner]))[:, None]
    pair = w + w[:, partner]
    costs, merged = [], []
    for fraction in (share, 0 * share):
        shift = fraction * (neurons - neurons[partner])
        single = (w[:, partner].log() + data.z @ shift.T / eps).clamp_(max=0.7).exp_()
        factor = (data.weights @ pair) / (data.weights @ single)
        shift[:, -1] += eps * factor.log()
        change = eps * (1 - pair + single * factor).clamp_(min=1e-12).log_()
        costs.append(data.weights @ change.square())
        merged.append(neurons[partner] + shift)
    better = costs[0] < costs[1]
    return costs[0].where(better, costs[1]), partner, merged[0].where(better[:, None], merged[1])


def shrink(data: Samples, neurons: Tensor, eps: float, size: int, negligible: float = 0.0) -> Tensor:
    """Remove the cheapest neurons until `size` are left, and any that add under `negligible` to the loss."""
    while len(neurons) > 1:
        if eps:
            costs, partners, merged = _smooth_costs(data, neurons, eps)
        else:
            costs, partners = _max_plus_costs(data, neurons)
        cost, partner = (costs / len(data)).tolist(), partners.tolist()
        surplus = len(neurons) - size
        order = sorted(range(len(neurons)), key=cost.__getitem__)
        cheap = [i for rank, i in enumerate(order[:-1]) if rank < surplus or cost[i] <= negligible]
        # A cost is right only if the partner stays, so a neuron whose partner goes waits for the next pass.
        removed: list[int] = []
        involved: set[int] = set()
        for i in cheap:
            if cost[i] == 0 or not (i in involved or partner[i] in (involved if eps else removed)):
                removed.append(i)
                involved |= {i, partner[i]} if cost[i] else set()
        if eps:
            neurons = neurons.index_copy(0, partners[removed], merged[removed])
        neurons = neurons[sorted(set(order) - set(removed))]
        if len(removed) == len(cheap):
            break
    return neurons
