"""The two moves that leave a local minimum: split a neuron that fits badly, remove one that does little."""

import torch
from torch import Tensor

from hjtorch.fitting._log_sum_exp import softmax
from hjtorch.fitting._max_plus import cell_moments, nearest_tangents, tangent_errors, winners
from hjtorch.fitting._samples import Net, Samples
from hjtorch.functional import max_plus


def randn(random: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu").to(like)


def scatter(data: Samples, size: int, random: torch.Generator) -> Tensor:
    """Least-squares planes on the Voronoi cells of `size` random samples."""
    sites = data.z[randn(random, data.rows, len(data)).topk(size).indices]
    cell = max_plus(data.z, sites, sites.square().sum(1) / 2, return_indices=True)[1]
    moments = cell_moments(data.rows, data.weights, cell, size)
    ridge = 1e-3 * torch.eye(sites.shape[1]).to(sites)
    return torch.linalg.solve_ex(moments[:, :-1, :-1] + ridge, moments[:, :-1, -1])[0]


def _bends(data: Samples, net: Net, cell: Tensor, random: torch.Generator) -> Tensor:
    """For each cell, the affine function of mean 0 and variance 1 along which the residual is most convex."""
    size, d = net.planes.shape
    moments = cell_moments(data.z, data.weights, cell, size)
    mass = moments[:, -1:, -1:].clamp(min=1e-9)
    mean = moments[:, :-1, -1:] / mass
    identity = torch.eye(d - 1).to(mean).expand(size, -1, -1)
    covariance = moments[:, :-1, :-1] / mass - mean * mean.mT
    ridge = 1e-3 * covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-12
    root = torch.linalg.cholesky_ex(covariance + ridge * identity)[0]
    whiten = torch.linalg.solve_triangular(root, torch.cat([identity, -mean], 2), upper=False)

    # Random weights make each attempt on a cell a different one.
    pull = data.weights * net.residual * (1 + 0.5 * randn(random, mean, len(data)))
    curvature = whiten @ cell_moments(data.z, pull, cell, size) @ whiten.mT
    axis = torch.linalg.eigh(curvature.nan_to_num(0, 0, 0))[1][:, :, -1]
    axis = axis * axis.sum(1, keepdim=True).sign()
    return (axis[:, None] @ whiten)[:, 0]


def split(data: Samples, net: Net, count: int, random: torch.Generator) -> Tensor:
    """The planes, with up to `count` of them replaced by the two sides of a hinge fitted to the residual."""
    cell = winners(data, net.planes)[1]
    bends = _bends(data, net, cell, random)
    u = (bends[cell] * data.z).sum(1, keepdim=True)
    knots = torch.linspace(-1.5, 1.5, 5).to(u) + 0.2 * randn(random, u, 1)
    features = torch.cat([torch.ones_like(u), u, (u - knots).clamp_(min=0), net.residual[:, None]], 1)
    moments = cell_moments(features, data.weights, cell, net.size)

    # Regress the residual on each hinge in turn, after taking 1 and u out of both.
    lines = torch.linalg.solve_ex(moments[:, :2, :2] + 1e-9 * torch.eye(2).to(u), moments[:, :2, 2:])[0]
    rest = moments[:, 2:, 2:] - moments[:, 2:, :2] @ lines
    overlap = rest[:, :-1, -1].clamp(min=0)
    heights = overlap / (rest.diagonal(dim1=1, dim2=2)[:, :-1].clamp(min=0) + 1e-3)
    gain, knot = (heights * overlap).nan_to_num(0).max(1)
    gain = (gain + 0.03 * moments[:, -1, -1]) * (gain > 0) * randn(random, u, net.size).mul(0.5).exp()
    chosen = gain.argsort(descending=True, stable=True)[:count]
    chosen = chosen[gain[chosen] > 1e-4 * gain.max()]

    knot, bends = knot[chosen], bends[chosen]
    height = heights[chosen, knot][:, None]
    line = lines[chosen, :, -1] - height * lines[chosen, :, knot]
    one = torch.eye(bends.shape[1]).to(u)[-1]
    left = net.planes[chosen] + line[:, :1] * one + line[:, 1:] * bends
    right = left + height * (bends - knots[knot, None] * one)
    if net.eps:
        # Under a smooth maximum, planes that differ by s add about eps log 2 + s^2 / (8 eps).
        middle, half = (left + right) / 2 - 0.7 * net.eps * one, (right - left) / 2
        half = half * (1 + net.eps / height).sqrt()
        left, right = middle - half, middle + half
    return torch.cat([net.planes.index_copy(0, chosen, left), right])


def add_tangents(data: Samples, net: Net, count: int, random: torch.Generator) -> Tensor:
    """The planes, and the tangent planes at badly fitted samples of up to `count` different cells."""
    assert data.gradients is not None
    errors, cell = nearest_tangents(data, net.planes)
    errors = errors * data.weights * randn(random, errors, len(data)).exp()
    worst = errors.new_zeros(net.size).scatter_reduce(0, cell, errors, "amax")
    chosen = errors.where(errors == worst[cell], 0).argsort(descending=True, stable=True)[
        : min(count, net.size)
    ]
    planes = net.planes[cell[chosen]]
    planes = planes + (data.gradients[chosen] - planes @ data.slopes) @ torch.linalg.pinv(data.slopes)
    planes[:, -1] += data.values[chosen] - (planes * data.z[chosen]).sum(1)
    return torch.cat([net.planes, planes])


def add_faint(data: Samples, net: Net, random: torch.Generator) -> Tensor:
    """The planes of a smooth net, and one more that need win nowhere, which no split would give.

    A faint neuron adds eps * exp((score - prediction) / eps). Of some tilts of the winners at the largest
    residuals, the one is taken whose addition is most like the residual.
    """
    tries = 128
    worst = (data.weights.sqrt() * net.residual).topk(min(8, len(data))).indices.repeat(tries)[:tries]
    anchors, cell = data.z[worst], winners(data[worst], net.planes)[1]
    # Differences of samples stay within the span of the data.
    others = data.z[(randn(random, anchors, tries).abs() * 1e6).long() % len(data)]
    tilts = torch.nn.functional.normalize(anchors - others) * (1.5 + randn(random, anchors, tries, 1)).exp()
    planes = net.planes[cell] + net.eps * tilts

    chosen = net.residual.abs().topk(min(4096, len(data))).indices
    part, residual = data[chosen], net.residual[chosen]
    logs = (part.z @ planes.T - (part.values - residual)[:, None]) / net.eps
    peak = logs.amax(0)
    shapes = (logs - peak).clamp_(min=-30).exp_()
    overlap = (part.weights * residual @ shapes).clamp(min=1e-300)
    heights = overlap / (part.weights @ shapes.square())
    planes[:, -1] += net.eps * ((heights / net.eps).clamp(max=1).log() - peak)
    return torch.cat([net.planes, planes[(heights * overlap).argmax()][None]])


def _max_plus_costs(data: Samples, planes: Tensor) -> tuple[Tensor, Tensor]:
    """How much the sum of squares grows without each neuron, and which neuron takes most of its cell."""
    size = len(planes)
    growth = planes.new_zeros(size, size)
    for part in map(data.__getitem__, data.chunks(size)):
        excess = torch.addmm(-part.values[:, None], part.z, planes.T)
        for merit in [excess] if part.gradients is None else [excess, -tangent_errors(part, planes)]:
            best, first = merit.max(1, keepdim=True)
            next_best, second = merit.scatter_(1, first, -torch.inf).max(1, keepdim=True)
            change = next_best.square() - best.square() if merit is excess else best - next_best
            change = part.weights * change[:, 0] + 1e-30
            growth.index_put_((first[:, 0], second[:, 0]), change, accumulate=True)
    return growth.sum(1), growth.abs().argmax(1)


def _log_sum_exp_costs(data: Samples, planes: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The cost of merging each neuron into the one it overlaps most, that partner, and the merged plane."""
    data = data[: max(2**21 // len(planes), 4 * planes.numel())]
    w = softmax(data.z @ planes.T, eps)
    mass = data.weights @ w
    overlap = (w.T * data.weights) @ w
    partner = (overlap / overlap.diagonal().sqrt()).fill_diagonal_(-1).argmax(1)
    share = (mass / (mass + mass[partner]))[:, None]
    pair = w + w[:, partner]
    costs, merged = [], []
    for fraction in (share, 0 * share):
        shift = fraction * (planes - planes[partner])
        single = (w[:, partner].log() + data.z @ shift.T / eps).clamp_(max=0.7).exp_()
        lift = (data.weights @ pair) / (data.weights @ single)
        shift[:, -1] += eps * lift.log()
        change = eps * (1 - pair + single * lift).clamp_(min=1e-12).log_()
        costs.append(data.weights @ change.square())
        merged.append(planes[partner] + shift)
    better = costs[0] < costs[1]
    return costs[0].where(better, costs[1]), partner, merged[0].where(better[:, None], merged[1])


def shrink(data: Samples, planes: Tensor, eps: float, size: int, negligible: float = 0.0) -> Tensor:
    """Remove the cheapest neurons until `size` are left, and any that add under `negligible` to the loss."""
    while len(planes) > 1:
        if eps:
            costs, partners, merged = _log_sum_exp_costs(data, planes, eps)
        else:
            costs, partners = _max_plus_costs(data, planes)
            merged = planes[partners]
        cost, partner = (costs / len(data)).tolist(), partners.tolist()
        surplus = len(planes) - size
        order = sorted(range(len(planes)), key=cost.__getitem__)
        doomed = [i for rank, i in enumerate(order[:-1]) if rank < surplus or cost[i] <= negligible]
        # A cost holds only while the partner stays, so the others wait for the next pass.
        removed: list[int] = []
        held: set[int] = set()
        for i in doomed:
            if cost[i] == 0 or not (i in held or partner[i] in (held if eps else removed)):
                removed.append(i)
                held |= {i, partner[i]} if cost[i] else set()
        if eps:
            planes = planes.index_copy(0, partners[removed], merged[removed])
        planes = planes[sorted(set(order) - set(removed))]
        if len(removed) == len(doomed):
            break
    return planes
