"""Searching for the wells of the cost, by descending from random places at every distance from the point."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.pde._sampling.cost import Cost, half_square
from hjtorch.pde._sampling.descent import descend
from hjtorch.pde._sampling.landmarks import landmarks, towards
from hjtorch.pde._sampling.normals import random

_MOST_WELLS = 32
# The starts lie up to this many widths of the heat kernel from the point, in each coordinate, and a descent
# on anything but the cost goes up to the second number.
_FARTHEST, _REACH = 1e3, 1e6
# The most steps down the data alone, and then down the cost.
_STEPS_ON_DATA, _STEPS = 24, 60
# Two places lie in different wells if the cost between them rises this far above the chord.
_BARRIER = 1.0


class Wells(NamedTuple):
    """The lowest place found in each well, lowest first. Each point's list is padded with its first."""

    offsets: Tensor  # [B, W, n]
    costs: Tensor  # [B, W]
    visits: Tensor  # [B, W], how many descents ended in each, and 0 for the padding


def find_wells(cost: Cost, starts: int, hints: Tensor, generator: torch.Generator) -> Wells:
    """Descend from this many random starts, and from places `hints` [K, n]. At most _MOST_WELLS are kept."""
    dim, half = cost.x.shape[1], starts // 2

    def down(offsets: Tensor, kernel: bool) -> tuple[Tensor, Tensor]:
        each = cost.repeated(offsets.shape[1])
        ends, values = descend(
            lambda rows, offsets: each[rows].with_gradient(offsets, kernel),
            offsets.flatten(0, 1),
            *((_STEPS,) if kernel else (_STEPS_ON_DATA, _REACH)),
        )
        return ends.view_as(offsets), values.view(len(cost), -1)

    distances = torch.logspace(0, math.log10(_FARTHEST), half).to(cost.x)[:, None]
    scattered = (distances * random((half, dim), generator)).repeat(len(cost), 1, 1)
    places, complete = landmarks(cost, scattered[0, 0], _REACH)
    scattered[:, 0] = 0
    # The heat kernel hides the faint slope towards a distant well, so half of the starts first ignore it.
    lured = down(-scattered, kernel=False)[0]
    # Data often have a well at the origin.
    known = (torch.cat([hints.new_zeros(1, dim), hints]) - cost.x[:, None]) / cost.width[:, None, None]
    guided = towards(cost, places, starts) if len(places) else known[:, :0]
    offsets, costs = down(torch.cat([scattered, lured, known, guided], 1), kernel=True)
    # A well that was not found by chance counts as visited twice.
    votes = torch.ones_like(costs[0], dtype=torch.long)
    votes[2 * half + 1 : None if complete else 2 * half + known.shape[1]] = 2

    diverges = costs.amin(1) - cost.anywhere(scattered[:, 0]).nan_to_num(posinf=0) < -1e17
    if diverges.any():
        raise cost[diverges].refusal(
            "the Cole-Hopf integral must converge, but diverges: far away, initial falls as fast as "
            "-|x|^2 / (2 t). Evaluate it at earlier times."
        )
    return _distinct(cost, offsets, costs, votes)


def against_a_jump(cost: Cost, wells: Wells) -> Tensor:
    """Whether [B] a descent that matters was stopped by a jump of the data, which no gradient shows."""
    near, slopes = wells.offsets, cost.with_gradient(wells.offsets)[1]
    far = near - torch.nn.functional.normalize(slopes, dim=2) / 2
    low, high = cost.anywhere(near), cost.anywhere(far)
    # Such a descent may have ended far from the lowest place along the jump.
    matters = wells.costs - half_square(near) / 2 < wells.costs[:, :1] + 20
    for _ in range(30):
        if not (jumps := (matters & (high - low > 1)).any(1)).any():
            break
        middle = (near + far) / 2
        between = cost.anywhere(middle)
        first = between - low > (high - between).nan_to_num(0, torch.inf)
        near, far = near.where(first[..., None], middle), middle.where(first[..., None], far)
        low, high = low.where(first, between), between.where(first, high)
    return jumps


def _distinct(cost: Cost, offsets: Tensor, costs: Tensor, votes: Tensor) -> Wells:
    """The lowest end that is left takes all those from which the cost is convex on the way to it."""
    points = torch.arange(len(cost), device=offsets.device)
    fractions = offsets.new_tensor([0.03, 0.2, 0.5, 0.8, 0.97])
    left = costs.isfinite()
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    while not found or (left.any() and len(found) < _MOST_WELLS):
        lowest = costs.where(left | ~left.any(1, keepdim=True), torch.inf).argmin(1)
        well, bottom = offsets[points, lowest], costs[points, lowest]
        point, end = left.nonzero().unbind(1)
        visits = torch.zeros_like(lowest)
        if len(point):
            between = well[point, None].lerp(offsets[point, end, None], fractions[:, None])
            chord = bottom[point, None].lerp(costs[point, end, None], fractions)
            same = (cost[point].anywhere(between) <= chord + _BARRIER + 1e-12 * chord.abs()).all(1)
            left[point[same], end[same]] = False
            visits.index_add_(0, point[same], votes[end[same]])
        # If wells are left over, the last counts as seen once, which shows that some are missing.
        found.append(
            (well, bottom, visits.where(~left.any(1), 1) if len(found) == _MOST_WELLS - 1 else visits)
        )
    return Wells(*(torch.stack(column, 1) for column in zip(*found, strict=True)))
