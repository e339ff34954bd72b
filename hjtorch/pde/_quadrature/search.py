"""Where the Cole-Hopf integral has its weight: near the points, far up a steep slope, or in a narrow well.

The data are sampled on nested cubes about the points, each wider than the last. A well that lies between the
samples still disturbs those nearest to it, so each such disturbance is followed down to its centre.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d, pad

from hjtorch.pde._quadrature.integrand import Integrand
from hjtorch.pde._quadrature.lattice import NEGLIGIBLE, cube

# The samples along each axis of a cube, in one, two and three dimensions.
_SAMPLES = (1024, 128, 48)
# The half-width of the smallest cube beyond the points, in widths of the heat kernel.
_MARGIN = 10
# Each cube is this many times as wide as the last. The nearer ones are worth more of the samples.
_GROWTH = (2, 2, 2, 2, 3, 4, 6, 8)
# The most disturbances that are followed in each cube, and the most halvings of the step towards each centre.
_FOLLOWED, _HALVINGS = 32, 10


class Findings(NamedTuple):
    """A box that holds all the weight that was found, and the narrow wells in it."""

    low: Tensor  # [n]
    high: Tensor  # [n]
    coarse: bool  # whether the box reaches where the samples are too far apart to be sure of its faces
    wells: Tensor  # [K, n]
    widths: Tensor  # [K], of the part of each well that carries weight


def search(integrand: Integrand, tolerance: float) -> Findings:
    """Also lowers `integrand.lowest` to the cost of the best sample."""
    dim, x, eps = integrand.dim, integrand.x, integrand.eps
    count, margin = _SAMPLES[dim - 1], _MARGIN * integrand.widest
    radii = (float(x.abs().max()) + margin) * x.new_tensor([1, *_GROWTH]).cumprod(0)
    spacings, unit_cube = 2 * radii / count, cube(count, x) - (count - 1) / 2
    nodes = (spacings[:, None, None] * unit_cube).view(-1, dim)
    data = _sample(integrand, nodes).view(len(radii), *[count] * dim)
    # A sample adds nothing where a smaller cube has looked more closely.
    outer = unit_cube.abs().amax(1) > (pad(radii[:-1], (1, 0)) / spacings - 1)[:, None]
    starts = _disturbed(data, outer)
    wells, heights, widths, depths = _follow(integrand, nodes[starts], spacings[starts // count**dim])

    # Between samples the data may be lower than at them, by up to about their second difference.
    slack = _differences(data, 2).div_(2).nan_to_num_(0, 0).clamp_min_(0)
    lower = (data - slack).clamp_min_(data.min()).flatten()
    # Most samples are ruled out by their distance from all of the points.
    integrand.lowest = _sample(integrand, x)
    distance = (unit_cube.norm(dim=1) - 2) * spacings[:, None] - x.norm(dim=1).max()
    least_cost = lower + distance.clamp_min_(0).square_().flatten() / (2 * integrand.latest)
    rows = (outer.flatten() & (least_cost <= integrand.lowest.max() + NEGLIGIBLE * eps)).nonzero()[:, 0]

    nodes, steps = torch.cat([wells, nodes[rows]]), torch.cat([widths, spacings[rows // count**dim]])
    integrand.record(nodes, torch.cat([heights, data.flatten()[rows]]))
    lower = torch.cat([heights - depths, lower[rows]]) - dim * steps.square() / (8 * integrand.earliest)
    # The box holds the points and their margin in any case, so the samples in there need not be weighed.
    low, high, reach = x.amin(0) - margin, x.amax(0) + margin, 2 * steps[:, None]
    heavy = ((nodes - reach < low) | (nodes + reach > high)).any(1)
    heavy[: len(wells)] = True
    heavy = heavy.masked_scatter(heavy, integrand.depth(nodes[heavy], lower[heavy]) < NEGLIGIBLE)
    low = torch.cat([low[None], (nodes - reach)[heavy]]).amin(0)
    high = torch.cat([high[None], (nodes + reach)[heavy]]).amax(0)

    # The weight fills only the bottom of a well that is much deeper than eps. One that is shallow and narrow,
    # as any piece of a kink appears to be, adds too little to need nodes of its own.
    widths = widths * (eps / depths).sqrt().clamp_max(1)
    added = (depths / eps).expm1() * (widths / integrand.narrowest) ** dim
    needed = heavy[: len(wells)] & (added > 10 * tolerance)
    return Findings(
        low, high, bool(torch.maximum(-low, high).max() > radii[1]), wells[needed], widths[needed]
    )


def _sample(integrand: Integrand, nodes: Tensor) -> Tensor:
    """J, with +inf wherever it is not finite: far from the points that is usually an overflow."""
    return integrand.data(nodes).nan_to_num(torch.inf, torch.inf, torch.inf)


def _differences(data: Tensor, order: int) -> Tensor:
    """The sum over the axes of the central differences of cubes [K, k, ..., k], and 0 near their faces."""
    total = torch.zeros_like(data)
    for axis in range(1, data.ndim):
        total.narrow(axis, order // 2, data.shape[axis] - order).add_(data.diff(order, axis))
    return total


def _disturbed(data: Tensor, allowed: Tensor) -> Tensor:
    """The flat indices of `allowed` samples that lie much further below the trend than most in their cube."""
    dips = _differences(data, 4).neg_().nan_to_num_(0, 0, 0).flatten(1)
    some = slice(None, None, dips.shape[1] // 97)
    usual = dips[:, some].abs().quantile(0.75, 1) + 1e-13 * data.flatten(1)[:, some].nan_to_num(
        0, 0
    ).abs().amax(1)
    dips *= allowed
    cubes = (dips.amax(1) > 8 * usual).nonzero()[:, 0]
    if len(cubes) == 0:
        return cubes
    dips, dim = dips[cubes], data.ndim - 1
    grid = dips.view(len(cubes), *[1] * (3 - dim), *data.shape[1:])
    window = [1] * (3 - dim) + [3] * dim
    peaks = dips == max_pool3d(grid[:, None], window, 1, [size // 2 for size in window]).flatten(1)
    sizes, index = (dips * peaks).topk(_FOLLOWED)
    return (index + cubes[:, None] * dips.shape[1])[sizes > 8 * usual[cubes, None]]


def _follow(integrand: Integrand, centres: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The wells near these samples: their centres, J there, their widths, and about how deep they are.

    Each round moves to the neighbour with the largest second difference, which no slope or constant curvature
    can mislead, and halves the step. The fourth difference stays level while the step is wider than a well,
    and then falls quickly.
    """
    if len(centres) == 0:
        return centres, steps, steps, steps
    dim = integrand.dim
    stencil = cube(5, centres) - 2
    inner = (stencil.abs().amax(1) <= 1).nonzero()[:, 0]
    moves = stencil[inner]
    cross = stencil[(stencil != 0).sum(1) <= 1]
    # These weights sum the fourth differences along all axes. A dip at the centre alone gives its depth.
    weights = centres.new_tensor([-1, 4 / (6 * dim), -1 / (6 * dim)])[cross.abs().amax(1).long()]

    def around(offsets: Tensor) -> Tensor:
        return _sample(integrand, (centres[:, None] + steps[:, None, None] * offsets).flatten(0, 1))

    depths, widths = torch.zeros_like(steps), steps
    for _ in range(_HALVINGS):
        bends = _differences(around(stencil).view(-1, *[5] * dim), 2).flatten(1)[:, inner]
        centres = centres + steps[:, None] * moves[bends.nan_to_num(0, 0, 0).argmax(1)]
        dips = (around(cross).view(len(steps), -1) @ weights).nan_to_num(0, 0, 0)
        widths, depths = steps.where(dips > 0.4 * depths, widths), torch.maximum(depths, dips)
        if (dips.abs() < 0.05 * depths).all():
            break
        steps = steps / 2
    return centres, _sample(integrand, centres), widths, depths
