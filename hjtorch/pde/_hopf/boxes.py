"""Values of a convex solution at many points in few dimensions, from one solve for each box of a lattice.

Hopf's maximiser at the centre of a box is a neuron, whose score is a lower bound everywhere. S less that
score is convex, so in the box it is largest at a corner. Where upper bounds at the corners show it to be
within the tolerance, the neuron is used for every point of the box.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._hopf.problem import dot
from hjtorch.pde._neurons import live_parameters

# (points [B, n], tolerance) -> their values, gaps and momenta, [B, 2 + n]
Solver = Callable[[Tensor, float], Tensor]

# A lattice is used only if there are this many points for each solve that it needs.
_POINTS_PER_SOLVE = 6
# The boxes along each axis of the first lattice, and the fewest points for which any is tried.
_FIRST, _FEWEST_POINTS = 4, 2**14


def by_boxes(solve: Solver, x: Tensor, layer: MaxPlusHJ, tolerance: float, *, gap: bool) -> Tensor | None:
    """S at x [B, n], or its `gap`, with NaN where a point needs its own solve. None if boxes are slower."""
    count, dim = x.shape
    finest = int((count / (2 * _POINTS_PER_SOLVE)) ** (1 / dim)) - 1
    if count < _FEWEST_POINTS or finest < _FIRST:
        return None
    low, high = _bounds(x)
    width = (high - low).clamp_min(1e-100)
    extent = live_parameters(layer, "initial")[0].abs().amax(0)
    if not tolerance >= 1e-3 * float(width @ extent) / finest**2:
        return None

    sides = _FIRST
    while True:
        slopes, offsets, gaps = _lattice(solve, low, width, sides, tolerance)
        # Gaps shrink with the square of a box's side.
        typical = float(gaps.kthvalue(math.ceil(0.99 * len(gaps))).values)
        wanted = math.ceil(1.2 * sides * math.sqrt(max(typical, 0) / tolerance))
        left_over = count * float((gaps > tolerance).double().mean())
        if typical <= tolerance or sides == finest or wanted > 2 * finest or left_over < 2 * wanted**dim:
            break
        sides = min(wanted, finest)
    slopes, offsets = (0 * slopes, gaps) if gap else (slopes, offsets)
    offsets = offsets.where(gaps <= tolerance, torch.nan)

    values = offsets.new_empty(count)
    strides = low.new_tensor([sides**axis for axis in reversed(range(dim))])
    # These are repeated for a whole chunk, since broadcasting along a short last axis is much slower.
    size = min(count, budget(low) // (2 * dim))
    origin, scale = low.repeat(size, 1), (sides / width).repeat(size, 1)
    for points, out in zip(x.split(size), values.split(size), strict=True):
        points = points.double()
        cell = (points - origin[: len(out)]).mul_(scale[: len(out)]).floor_().clamp_(0, sides - 1)
        box = (cell @ strides).long()
        torch.add(dot(slopes.index_select(0, box), points), offsets.index_select(0, box), out=out)
    return values


def _bounds(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest of each coordinate. Rows are first grouped, to make the inner axis long."""
    whole = len(x) // 64 * 64
    wide = x[:whole].reshape(whole // 64, -1)
    extremes = torch.cat([wide.amin(0).view(64, -1), wide.amax(0).view(64, -1), x[whole:]]).double()
    return extremes.amin(0), extremes.amax(0)


def _lattice(
    solve: Solver, low: Tensor, width: Tensor, sides: int, tolerance: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of the sides^n boxes, its neuron's slope and offset, and the largest gap at its corners."""
    dim = len(low)
    ticks = torch.linspace(0, 1, 2 * sides + 1, dtype=low.dtype, device=low.device)
    corners, centres = (torch.cartesian_prod(*[at] * dim).view(-1, dim) for at in (ticks[::2], ticks[1::2]))
    points = low + width * torch.cat([corners, centres])
    best = solve(points, tolerance / 8)
    upper = best[: len(corners), :2].sum(1).view([sides + 1] * dim)
    values, slopes = best[len(corners) :, 0], best[len(corners) :, 2:].contiguous()

    gaps = torch.full_like(values, -torch.inf)
    for corner in itertools.product((0, 1), repeat=dim):
        score = torch.addmv(values, slopes, (low.new_tensor(corner) - 0.5) * width / sides)
        gaps = torch.maximum(gaps, upper[tuple(slice(at, at + sides) for at in corner)].flatten() - score)
    return slopes, values - dot(slopes, points[len(corners) :]), gaps
