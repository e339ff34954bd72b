"""robust=True: finding the samples whose values are gross outliers.

Clusters of outliers are removed first. Then a max-plus net is grown on the remaining samples by reweighted
least squares, in which each sample has a tolerance that depends on its neighbours. Those that exceed their
tolerance at the end are outliers too, unless they form a cluster that a larger net explains. The net grows as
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
from hjtorch.fitting._outlier_clusters import clustered_outliers, judge_clusters
from hjtorch.fitting._regroup import interpolating
from hjtorch.fitting._reweighting import (
    deviation_per_median,
    noise_deviation,
    robust_neurons,
    weighted_residuals,
)
from hjtorch.fitting._samples import Net, Samples, standardise
from hjtorch.fitting._search import Search

_DEVIATIONS = 4  # The tolerance is this many standard deviations of the noise.
_NEIGHBOURS = 15
_STEEP_KINK = 4  # the largest `kink` of `_Tolerances.excess` that a single sample is taken to show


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
        # `scaled` is the tolerance that each residual would imply if it were the median, with its sign.
        factor = _DEVIATIONS * deviation_per_median(reference, self.neurons)
        self.z, self.scaled = reference.z, residual * reference.weights.sqrt() * factor
        self.overall = _DEVIATIONS * noise_deviation(reference, self.neurons)
        slopes = self.neurons[cell, :-1]
        self.slope_spread = (slopes - slopes.mean(0)).norm(dim=1).mean()

    def overall_excess(self, data: Samples) -> Tensor:
        """[N]: each residual over the tolerance for the typical noise, with its sign."""
        return weighted_residuals(data, self.neurons) / self.overall

    def excess(self, data: Samples, kink: float = 0.3) -> Tensor:
        """[N]: each residual over its own tolerance, which allows for what is near the sample.

        The function may have a kink beyond the nearest samples, where its slope rises by `kink` times
        `slope_spread`.
        """

        def local(z: Tensor, excess: Tensor, weights: Tensor) -> Tensor:
            count = min(_NEIGHBOURS, len(self.z))
            near = torch.cdist(z, self.z).topk(count, largest=False).indices
            # Where the noise or the net's error is large, the neighbours' residuals are large too, so their
            # median size sets the tolerance. But if most neighbours lie far below the net, they are likely to
            # be outliers themselves. So the tolerance may exceed 5 times the overall one only as far as a
            # quarter of the neighbours lie above the net.
            upper_quartile = self.scaled[near].sort(1).values[:, 3 * count // 4]
            noise = (
                self.scaled[near].abs().median(1).values.minimum(upper_quartile.clamp(min=5 * self.overall))
            )
            noise = noise.clamp(min=self.overall)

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


def _scattered_outliers(
    data: Samples, rows: Tensor, neurons: Tensor, extremeness: Tensor, clustered: Tensor
) -> Tensor:
    """The mask `clustered`, plus the other outliers of `data`. `neurons` were fitted to data[rows]."""
    part = data[rows]
    tolerances = _Tolerances(part, neurons)
    sizes = tolerances.overall_excess(data).abs()
    suspect = (tolerances.excess(data) > 1) | ((extremeness > 2) & (sizes > 5))
    # A high value at the edge of the samples may be a steep rise of the function. So the suspects are
    # measured again, with a wider tolerance that allows for such a rise.
    excess = suspect * _Tolerances(part[~suspect[rows]], neurons).excess(data, kink=_STEEP_KINK)
    excess[clustered] = math.inf
    failed = sizes[excess > 1]
    if len(failed) < max(3, len(data) / 100):  # The table may be clean, so mark only the clearest cases.
        return excess > 2
    # The table has outliers, so every suspect beyond the wider tolerance is marked. A suspect within it is
    # marked too if its residual is as large as theirs: more than half of their 20th percentile.
    return (excess > 1) | (suspect & (sizes > failed.kthvalue(1 + len(failed) // 5).values / 2))


def _without_steep_parts(search: Search, neurons: Tensor, data: Samples, outliers: Tensor) -> Tensor:
    """`outliers`, without the clusters that a larger net explains and the samples that then fit that net."""
    part = search.data
    for _ in range(3):  # A larger net can bring the next samples of a steep rise within reach.
        verdicts = judge_clusters(search, neurons, outliers[: len(part)], least=3)
        if not verdicts.explained.any():
            break
        outliers, neurons = outliers.clone(), verdicts.neurons
        outliers[: len(part)] &= ~verdicts.explained
        outliers &= _Tolerances(part[~outliers[: len(part)]], neurons).excess(data, kink=_STEEP_KINK) > 1
    return outliers


def find_outliers(inputs: Inputs, seed: int, report: Callable[[Net, float], None]) -> Tensor:
    """A mask of the outliers among `inputs`. It does not look at their gradients."""
    # With at most two samples for each unknown of an affine function, any one of them could be the wrong one.
    if len(inputs.values) <= 2 * (inputs.columns.shape[1] + 1):
        return torch.zeros_like(inputs.values, dtype=torch.bool)
    # Extreme values must not set the coordinates or the first net, and extreme points must not tilt any net.
    extremeness = _extremeness(inputs.columns)
    weights = inputs.weights / (extremeness * _extremeness(inputs.values[:, None])) ** 4
    random = torch.Generator().manual_seed(seed)
    data, coordinates, order = standardise(inputs._replace(weights=weights, gradients=None), False, random)
    data = replace(data, weights=(inputs.weights / inputs.weights.mean())[order])
    count, extremeness = max(4096, 400 * data.rank), extremeness[order]
    search = Search(data[:count], random, lambda net: report(net, coordinates.unit), learn_eps=False)

    influence = extremeness[:count] ** -4
    clustered, low = clustered_outliers(search, influence, data)
    # A convex function cannot bend down, so the samples far below the first net must not move the second.
    rows = (~clustered[:count]).nonzero()[:, 0]
    part, influence = data[rows], (influence * ~low[:count])[rows]
    neurons = robust_neurons(search.on(part), influence, lambda each: _Tolerances(part, each).excess(part))
    outliers = _scattered_outliers(data, rows, neurons, extremeness, clustered)
    outliers = clustered | _without_steep_parts(search, neurons, data, outliers)
    return torch.empty_like(outliers).index_copy(0, order, outliers)
