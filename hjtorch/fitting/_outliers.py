"""robust=True: finding the samples whose values are gross outliers.

A max-plus net is grown by iteratively reweighted least squares, in which a sample loses its weight as its
residual nears a tolerance. Those that exceed the tolerance at the end are the outliers. The net grows as
large as the samples support, so that a user's small `neurons` does not make good samples look wrong.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._arguments import Inputs
from hjtorch.fitting._max_plus_descent import winners
from hjtorch.fitting._regroup import interpolating
from hjtorch.fitting._samples import Net, Samples, standardise
from hjtorch.fitting._search import Search
from hjtorch.fitting._stages import growing_sizes, solve

_TOLERANCE = 4 * 1.4826  # Four standard deviations of normal noise, in medians of its absolute value.
_NEIGHBOURS = 15


def _extremeness(columns: Tensor) -> Tensor:
    """[N]: each row's largest distance from a column's median, over 5 typical distances. At least 1."""
    distances = (columns - columns.median(0).values).abs()
    typical = distances.where(distances > 0, torch.nan).nanmedian(0).values
    return (distances / (5 * typical)).nan_to_num(0).amax(1).clamp(min=1)


class _Tolerances:
    """How far a good sample may be from a net, judging by the net's residuals on `reference`."""

    def __init__(self, reference: Samples, neurons: Tensor) -> None:
        # A neuron that wins so few samples may be there only to fit an outlier.
        kept = ~interpolating(reference, neurons)
        self.neurons = neurons[kept] if kept.any() else neurons
        residual, cell = winners(reference, self.neurons)
        # Fitting makes the residuals smaller than the noise, by about this factor.
        shrinkage = math.sqrt(max(0.25, 1 - 1.5 * len(self.neurons) * reference.rank / len(reference)))
        self.z, self.scaled = reference.z, residual * reference.weights.sqrt() * (_TOLERANCE / shrinkage)
        self.overall = self.scaled.abs().median() + 10 * math.sqrt(reference.rounding_loss) + 1e-4
        slopes = self.neurons[cell, :-1]
        self.slope_spread = (slopes - slopes.mean(0)).norm(dim=1).mean()

    def overall_excess(self, data: Samples) -> Tensor:
        """[N]: each residual over the tolerance for the typical noise, with its sign."""
        return winners(data, self.neurons)[0] * data.weights.sqrt() / self.overall

    def excess(self, data: Samples, kink: float = 0.3) -> Tensor:
        """[N]: each residual over its own tolerance, which allows for what is near the sample.

        The function may have a kink beyond the nearest samples, where its slope rises by `kink` times
        `slope_spread`.
        """

        def local(z: Tensor, excess: Tensor, weights: Tensor) -> Tensor:
            count = min(_NEIGHBOURS, len(self.z))
            near = torch.cdist(z, self.z).topk(count, largest=False).indices
            # Where the noise or the net's error is large, the neighbours' residuals are large too. If they
            # are all far below the net, no convex function explains them, so they are not believed.
            upper_quartile = self.scaled[near].sort(1).values[:, 3 * count // 4]
            noise = self.scaled[near].abs().median(1).values.minimum(upper_quartile.maximum(5 * self.overall))
            noise = noise.maximum(self.overall)

            # The net's error grows with the distance by which a sample lies beyond all its neighbours.
            offsets = z[:, None] - self.z[near[:, 1:]]
            outwards = torch.nn.functional.normalize(offsets.mean(1))
            beyond = (offsets @ outwards[..., None]).amin((1, 2)).clamp(min=0)
            relative = beyond / (offsets.norm(dim=2).mean(1) + 1e-12).clamp(max=1)
            above = 2 * noise * relative + kink * self.slope_spread * (beyond + 0.05) * weights.sqrt()
            below = noise * relative.clamp(max=3)
            return excess.abs() * self.overall / (noise + above.where(excess > 0, below))

        excess = self.overall_excess(data)
        large = (excess.abs() > 0.4).nonzero()[:, 0]
        found = map_chunks(local, data.z[large], excess[large], data.weights[large], width=len(self.z))
        return excess.abs().index_copy(0, large, found)


def _robust_neurons(search: Search, influence: Tensor) -> Tensor:
    """Grow a net until two sizes in a row gain no more than on noise. `influence` [N] scales the weights."""
    data = search.data

    def reweighted(neurons: Tensor, rounds: int) -> tuple[Search, Net]:
        for _ in range(rounds):
            weights = data.weights * influence / (1 + (1.5 * _Tolerances(data, neurons).excess(data)) ** 4)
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


def find_outliers(inputs: Inputs, seed: int, report: Callable[[Net, float], None]) -> Tensor:
    """A mask of the outliers among `inputs`. It does not look at their gradients."""
    if len(inputs.values) <= 2 * (inputs.columns.shape[1] + 1):  # Too few to tell one from the others.
        return torch.zeros_like(inputs.values, dtype=torch.bool)
    # Extreme values must not set the coordinates or the first net, and extreme points must not tilt any net.
    extremeness = _extremeness(inputs.columns)
    weights = inputs.weights / (extremeness * _extremeness(inputs.values[:, None])) ** 4
    random = torch.Generator().manual_seed(seed)
    data, coordinates, order = standardise(inputs._replace(weights=weights, gradients=None), False, random)
    data = replace(data, weights=(inputs.weights / inputs.weights.mean())[order])
    part, extremeness = data[: max(4096, 400 * data.rank)], extremeness[order]
    search = Search(part, random, lambda net: report(net, coordinates.unit), learn_eps=False)
    neurons = _robust_neurons(search, extremeness[: len(part)] ** -4)

    tolerances = _Tolerances(part, neurons)
    sizes = tolerances.overall_excess(data).abs()
    suspect = (tolerances.excess(data) > 1) | ((extremeness > 2) & (sizes > 5))
    # A high value at the edge of the samples may be a steep rise of the function, so measure the suspects
    # again and allow for one. If many still fail, the others are outliers too, unless they are much smaller.
    excess = suspect * _Tolerances(part[~suspect[: len(part)]], neurons).excess(data, kink=4)
    outliers = excess > 2
    if len(clear := sizes[excess > 1]) >= max(3, len(data) / 100):
        outliers = (excess > 1) | (suspect & (sizes > clear.kthvalue(1 + len(clear) // 5).values / 2))
    return torch.empty_like(outliers).index_copy(0, order, outliers)
