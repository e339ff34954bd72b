"""Ways to add neurons where a net fits badly. Each returns the old neurons followed by the new ones."""

import torch
from torch import Tensor

from hjtorch.fitting._max_plus_descent import cell_moments, nearest_tangents, winners
from hjtorch.fitting._samples import Net, Samples, identity, randn
from hjtorch.functional import max_plus


def from_random_partition(data: Samples, size: int, random: torch.Generator) -> Tensor:
    """The first neurons: least-squares fits on the Voronoi cells of `size` random samples."""
    centres = data.z[randn(random, data.rows, len(data)).topk(size).indices]
    cell = max_plus(data.z, centres, centres.square().sum(1) / 2, return_indices=True)[1]
    moments = cell_moments(data.rows, data.weights, cell, size)
    ridge = 1e-3 * identity(centres.shape[1], centres)
    return torch.linalg.solve_ex(moments[:, :-1, :-1] + ridge, moments[:, :-1, -1])[0]


def _convex_directions(data: Samples, net: Net, cell: Tensor, random: torch.Generator) -> Tensor:
    """For each cell, the affine function of mean 0 and variance 1 along which the residual is most convex."""
    size, d = net.neurons.shape
    moments = cell_moments(data.z, data.weights, cell, size)
    mass = moments[:, -1:, -1:].clamp(min=1e-9)
    mean = moments[:, :-1, -1:] / mass
    eye = identity(d - 1, mean).expand(size, -1, -1)
    covariance = moments[:, :-1, :-1] / mass - mean * mean.mT
    ridge = 1e-3 * covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-12
    root = torch.linalg.cholesky_ex(covariance + ridge * eye)[0]
    whiten = torch.linalg.solve_triangular(root, torch.cat([eye, -mean], 2), upper=False)

    # The random factor makes a second attempt on the same cell try another direction.
    weights = data.weights * net.residual * (1 + 0.5 * randn(random, mean, len(data)))
    curvature = whiten @ cell_moments(data.z, weights, cell, size) @ whiten.mT
    axis = torch.linalg.eigh(curvature.nan_to_num(0, 0, 0))[1][:, :, -1]
    axis = axis * axis.sum(1, keepdim=True).sign()
    return (axis[:, None] @ whiten)[:, 0]


def split(data: Samples, net: Net, count: int, random: torch.Generator) -> Tensor:
    """Replace up to `count` neurons by the two sides of a hinge that is fitted to the residual on their cell.

    A hinge is max(0, u - knot), for the cell's most convex direction u and one of five knots.
    """
    cell = winners(data, net.neurons)[1]
    directions = _convex_directions(data, net, cell, random)
    u = (directions[cell] * data.z).sum(1, keepdim=True)
    knots = torch.linspace(-1.5, 1.5, 5, dtype=u.dtype, device=u.device) + 0.2 * randn(random, u, 1)
    features = torch.cat([torch.ones_like(u), u, (u - knots).clamp_(min=0), net.residual[:, None]], 1)
    moments = cell_moments(features, data.weights, cell, net.size)

    # Regress the residual on each hinge in turn, after taking 1 and u out of both.
    # The ridge keeps a narrow cell from fitting noise with a slope that gives huge errors beyond the samples.
    ridge = 0.1 * net.loss * directions[:, :-1].square().sum(1, keepdim=True)
    moments[:, 1:2, 1] += ridge
    lines = torch.linalg.solve_ex(moments[:, :2, :2] + 1e-9 * identity(2, u), moments[:, :2, 2:])[0]
    rest = moments[:, 2:, 2:] - moments[:, 2:, :2] @ lines
    overlap = rest[:, :-1, -1].clamp(min=0)
    heights = overlap / (rest.diagonal(dim1=1, dim2=2)[:, :-1].clamp(min=0) + 1e-3 + ridge)
    gain, knot = (heights * overlap).nan_to_num(0).max(1)
    gain = (gain + 0.03 * moments[:, -1, -1]) * (gain > 0) * randn(random, u, net.size).mul(0.5).exp()
    chosen = gain.argsort(descending=True, stable=True)[:count]
    chosen = chosen[gain[chosen] > 1e-4 * gain.max()]

    knot, directions = knot[chosen], directions[chosen]
    height = heights[chosen, knot][:, None]
    line = lines[chosen, :, -1] - height * lines[chosen, :, knot]
    constant = identity(directions.shape[1], u)[-1]
    left = net.neurons[chosen] + line[:, :1] * constant + line[:, 1:] * directions
    right = left + height * (directions - knots[knot, None] * constant)
    if net.eps:
        # The smooth maximum of two scores that differ by s is about their mean + eps log 2 + s^2 / (8 eps).
        middle, half = (left + right) / 2 - 0.7 * net.eps * constant, (right - left) / 2
        half = half * (1 + net.eps / height).sqrt()
        left, right = middle - half, middle + half
    return torch.cat([net.neurons.index_copy(0, chosen, left), right])


def add_tangent_planes(data: Samples, net: Net, count: int, random: torch.Generator) -> Tensor:
    """Add the tangent planes at badly fitted samples of up to `count` different cells."""
    assert data.gradients is not None
    errors, cell = nearest_tangents(data, net.neurons)
    errors = errors * data.weights * randn(random, errors, len(data)).exp()
    worst = errors.new_zeros(net.size).scatter_reduce(0, cell, errors, "amax")
    order = errors.where(errors == worst[cell], 0).argsort(descending=True, stable=True)
    chosen = order[: min(count, net.size)]
    new = net.neurons[cell[chosen]]
    new = new + (data.gradients[chosen] - new @ data.to_gradient) @ torch.linalg.pinv(data.to_gradient)
    new[:, -1] += data.values[chosen] - (new * data.z[chosen]).sum(1)
    return torch.cat([net.neurons, new])


def add_low_neuron(data: Samples, net: Net, random: torch.Generator) -> Tensor:
    """Add to a smooth net one neuron that may win nowhere. No split gives such a neuron.

    It adds about eps * exp((score - prediction) / eps) to the prediction. The candidates are the winners at
    the largest residuals, with random changes of slope. The one that best explains the residual is taken.
    """
    tries = 128
    worst = (data.weights.sqrt() * net.residual).topk(min(8, len(data))).indices.repeat(tries)[:tries]
    points, cell = data.z[worst], winners(data[worst], net.neurons)[1]
    # Differences of samples stay within the span of the data.
    others = data.z[(randn(random, points, tries).abs() * 1e6).long() % len(data)]
    tilts = torch.nn.functional.normalize(points - others) * (1.5 + randn(random, points, tries, 1)).exp()
    candidates = net.neurons[cell] + net.eps * tilts

    chosen = net.residual.abs().topk(min(4096, len(data))).indices
    part, residual = data[chosen], net.residual[chosen]
    logs = (part.z @ candidates.T - (part.values - residual)[:, None]) / net.eps
    peak = logs.amax(0)
    shapes = (logs - peak).clamp_(min=-30).exp_()
    overlap = (part.weights * residual @ shapes).clamp(min=1e-300)
    heights = overlap / (part.weights @ shapes.square())
    candidates[:, -1] += net.eps * ((heights / net.eps).clamp(max=1).log() - peak)
    return torch.cat([net.neurons, candidates[(heights * overlap).argmax(0, keepdim=True)]])
