"""Growing a max-plus net by iteratively reweighted least squares, so that outliers do not move it."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hjtorch.fitting._max_plus_descent import winners
from hjtorch.fitting._samples import Net, Samples
from hjtorch.fitting._search import Search
from hjtorch.fitting._stages import growing_sizes, solve


def deviation_per_median(data: Samples, neurons: Tensor) -> float:
    """The standard deviation of normal noise, divided by the median size of the residuals of a fitted net.

    Each fitted unknown makes the residuals a little smaller than the noise.
    """
    return 1.4826 / math.sqrt(max(0.25, 1 - 1.5 * len(neurons) * data.rank / len(data)))


def weighted_residuals(data: Samples, neurons: Tensor) -> Tensor:
    """[N]: value minus prediction, scaled so that the noise has the same variance in every sample."""
    return winners(data, neurons)[0] * data.weights.sqrt()


def noise_deviation(data: Samples, neurons: Tensor) -> float:
    """The standard deviation of the noise, estimated from the median residual. It is never quite 0."""
    median = float(weighted_residuals(data, neurons).abs().median())
    return median * deviation_per_median(data, neurons) + 2.5 * math.sqrt(data.rounding_loss) + 2.5e-5


def robust_neurons(search: Search, influence: Tensor, excess: Callable[[Tensor], Tensor]) -> Tensor:
    """Grow a net until two sizes in a row gain no more than they could on noise.

    `influence` [N] multiplies the weights. `excess(neurons)` [N] is each residual divided by its tolerance,
    and a sample loses most of its weight as that ratio nears 1.
    """
    data = search.data

    def reweighted(neurons: Tensor, rounds: int) -> tuple[Search, Net]:
        for _ in range(rounds):
            weights = data.weights * influence / (1 + (1.5 * excess(neurons)) ** 4)
            weighted = search.on(replace(data, weights=weights / weights.mean()))
            net = weighted.descend(neurons, 0.0, 5, 1e-3)
            neurons = net.neurons
        return weighted, net

    weighted, net = reweighted(torch.zeros_like(data.z[:1]), 5)
    best, failures = net, 0
    for size in growing_sizes(min(128, len(data) // (3 * data.rank)))[1:]:
        larger = solve(weighted, size, None, net, patience=0)[1]
        significant = weighted.gain(net, larger) > weighted.noise_gain * max(1, larger.size - net.size) / 2
        weighted, net = reweighted(larger.neurons, 2)
        best, failures = (net, 0) if significant else (best, failures + 1)
        if failures == 2:
            break
    return reweighted(best.neurons, 3)[1].neurons
