"""robust=True: telling a cluster of outliers, such as a faulty batch, from a steep part of the function.

Both are groups of neighbouring samples that miss a net on the same side, so a comparison of each sample with
its neighbours cannot tell them apart. A cluster belongs to the function if a larger convex net fits both it
and the good samples. Otherwise its samples are outliers.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._reweighting import noise_deviation, robust_neurons, weighted_residuals
from hjtorch.fitting._samples import Samples
from hjtorch.fitting._search import Search

_NEIGHBOURS = 8
_MAX_CLUSTERS = 8  # Each one that is tested costs a fit.
_GROSS = 8  # standard deviations of the noise


class Verdicts(NamedTuple):
    """Masks of the samples whose clusters were tested, and a net that fits the explained ones too."""

    explained: Tensor
    unexplained: Tensor
    neurons: Tensor


def _nearest(z: Tensor, among: Tensor, count: int) -> Tensor:
    """[len(z), count]: the indices of the nearest points of `among`."""
    return map_chunks(lambda z: torch.cdist(z, among).topk(count, largest=False).indices, z, width=len(among))


def _clusters(data: Samples, residual: Tensor, suspect: Tensor, least: int) -> list[Tensor]:
    """The indices of each large group of neighbouring suspects whose residuals have the same sign."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = suspect.nonzero()[:, 0]
    near = _nearest(data.z[rows], data.z, min(_NEIGHBOURS, len(data)))
    linked = suspect[near] & (residual[near] * residual[rows, None] > 0)
    ends = torch.stack([rows[:, None].expand_as(near)[linked], near[linked]]).cpu().numpy()
    graph = coo_array(([True] * ends.shape[1], ends), shape=(len(data), len(data)))
    labels = torch.from_numpy(connected_components(graph, directed=False)[1]).to(rows)[rows]
    clusters = []
    for label in labels.bincount().argsort(descending=True, stable=True)[:_MAX_CLUSTERS]:
        members = labels == label
        if members.sum() < least:
            break
        # If some neighbours miss the net widely on the other side, the noise is just large there.
        around = residual[near[members].unique()] / residual[rows[members]].median()
        if not around[around < 0].square().mean().sqrt() > 0.2:
            clusters.append(rows[members])
    return clusters


def _explain(search: Search, neurons: Tensor, good: Tensor, cluster: Tensor, noise: float) -> Tensor | None:
    """A larger net that fits the `good` samples and `cluster` with little more squared error, or None."""
    residual = weighted_residuals(search.data, neurons)
    missed = float(residual[cluster].square().sum())
    # Each sample of the cluster may add the square of 4 standard deviations. A net follows a steep rise only
    # roughly, so a cluster above the net may instead keep 2% of its squared error.
    allowed = max(len(cluster) * (4 * noise) ** 2, 0.02 * missed * bool(residual[cluster[0]] > 0))
    target = float(residual[good].square().sum()) + allowed

    # The descent damps its steps by the loss, which keeps a narrow cell from getting a steep slope. Here such
    # a slope is wanted, so the values are scaled down until the loss is small.
    data = search.data[good.index_fill(0, cluster, True)]
    scale = 50 * max(1.0, missed / len(data)) ** 0.5
    rows = torch.column_stack([data.z, data.values / scale])
    search = search.on(replace(data, rows=rows, bounds=None if data.bounds is None else data.bounds / scale))
    net = search.descend(neurons / scale, 0.0, 15, 1e-2)
    for _ in range(6):
        if net.loss * len(data) * scale**2 >= target:
            net = search.expand(net, 2 + net.size // 4)
    return net.neurons * scale if net.loss * len(data) * scale**2 < target else None


def judge_clusters(search: Search, neurons: Tensor, suspect: Tensor, least: int) -> Verdicts:
    """Test each cluster of at least `least` suspects. `neurons` fit the samples that are not suspect."""
    data, explained, unexplained = search.data, torch.zeros_like(suspect), torch.zeros_like(suspect)
    if suspect.sum() >= least:
        noise = noise_deviation(data, neurons)
        for cluster in _clusters(data, weighted_residuals(data, neurons), suspect, least):
            larger = _explain(search, neurons, ~suspect | explained, cluster, noise)
            (unexplained if larger is None else explained)[cluster] = True
            neurons = neurons if larger is None else larger
    return Verdicts(explained, unexplained, neurons)


def _central_neurons(search: Search, influence: Tensor) -> Tensor:
    """A net that neither a cluster nor outlying points can move, though it may miss a steep rise.

    It is grown without the outermost 15% of the points, and with the same tolerance for every sample.
    """
    data = search.data
    distances = (data.z - data.z.median(0).values).norm(dim=1)
    central = distances <= distances.quantile(0.85)
    part = data[central]
    neurons = robust_neurons(
        search.on(part),
        influence[central],
        lambda neurons: weighted_residuals(part, neurons) / (3 * noise_deviation(part, neurons)),
    )
    for _ in range(2):  # Let the net follow the outer samples that are close to it.
        close = weighted_residuals(data, neurons).abs() < _GROSS * noise_deviation(data, neurons)
        neurons = search.on(data[close]).descend(neurons, 0.0, 10, 1e-2).neurons
    return neurons


def clustered_outliers(search: Search, influence: Tensor, data: Samples) -> tuple[Tensor, Tensor]:
    """Two masks of `data`: the clusters of outliers, and the other unexplained samples far below the net.

    The search's samples are the first of `data`, and `influence` multiplies their weights.
    """
    part = search.data
    neurons = _central_neurons(search, influence)
    residual = weighted_residuals(data, neurons)
    gross = residual.abs() >= _GROSS * noise_deviation(part, neurons)
    examined = gross[: len(part)]
    if not examined.any():
        return torch.zeros_like(gross), gross & (residual < 0)
    verdicts = judge_clusters(search, neurons, examined, least=2)
    # A sample that the search does not have shares the verdict on the nearest one that was examined.
    nearest = examined.nonzero()[:, 0][_nearest(data.z[gross], part.z[examined], 1)[:, 0]]
    explained, unexplained = (gross.masked_scatter(gross, mask[nearest]) for mask in verdicts[:2])
    return unexplained, gross & (residual < 0) & ~explained
