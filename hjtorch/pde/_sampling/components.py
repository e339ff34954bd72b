"""The Gaussians of each point's mixture: one for each convex part of the data, or for each well."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hjtorch._inputs.composition import prove_convexity
from hjtorch._inputs.functions import Function
from hjtorch.convex import ConvexFunction, Union
from hjtorch.pde._sampling.cost import Cost, half_square, select
from hjtorch.pde._sampling.gaussians import Gaussians, fit, isotropic, weigh
from hjtorch.pde._sampling.normals import Normals, random
from hjtorch.pde._sampling.wells import Wells

# A Gaussian is left out if it holds less than this share of the integral.
_NEGLIGIBLE = 1e-6
# The bottom of a well is fitted with a heat kernel that is this many times narrower.
_NARROWER = 5


def convex_parts(initial: Function, points: Tensor) -> list[Function] | None:
    """Functions that are proved convex, and whose minimum is the data. Each has just one well."""
    parts: list[Function] = list(initial.parts) if isinstance(initial, Union) else [initial]
    for part in parts:
        if not (isinstance(part, ConvexFunction) or prove_convexity(part, points, "initial").convex):
            return None
    return parts


def heat_kernel(cost: Cost) -> Gaussians:
    return isotropic(torch.zeros_like(cost.x), torch.ones_like(cost.width))


def fit_parts(cost: Cost, parts: Sequence[Function], normals: Normals) -> tuple[Gaussians, Tensor]:
    """Gaussians [B, W], and for each the visits that `merged` needs: no part was found by chance."""
    fits = [fit(replace(cost, initial=part), heat_kernel(cost), normals) for part in parts]
    gaussians = _side_by_side(fits, len(cost))
    return gaussians, torch.full_like(gaussians.spread, 2, dtype=torch.long)


def fit_wells(cost: Cost, wells: Wells, normals: Normals) -> tuple[Gaussians, Tensor]:
    """Gaussians [B, 1 + 2 W] that start from the heat kernel and from the wells, and the visits to each."""
    each, bottoms = cost.repeated(wells.costs.shape[1]), wells.offsets.flatten(0, 1)
    start = isotropic(bottoms, _widths(each, bottoms, normals))
    fitted = fit(each, start, normals)

    # A fit may leave a shallow well and spread over its surroundings, so that a sample at the bottom would be
    # heavy. Such a well gets a second Gaussian, which is fitted with so small an eps that it stays.
    log_weight = fitted.half_distance(bottoms[:, None])[:, 0] + fitted.log_volume - wells.costs.flatten()
    narrow = start._replace(mean=bottoms.clone(), log_mass=torch.full_like(log_weight, -torch.inf))
    if len(rows := (log_weight > fitted.log_mass + 1).nonzero()[:, 0]):
        sharper = replace(each[rows], eps=cost.eps / _NARROWER**2, width=each.width[rows] / _NARROWER)
        low = fit(
            sharper, select(start, rows)._replace(mean=bottoms[rows] * _NARROWER), normals, expand=False
        )
        for kept, new in zip(
            narrow, weigh(each[rows], low._replace(mean=low.mean / _NARROWER), normals), strict=True
        ):
            kept[rows] = new
    visits = torch.cat([torch.full_like(wells.visits[:, :1], 2), wells.visits, wells.visits + 1], 1)
    return _side_by_side([fit(cost, heat_kernel(cost), normals), fitted, narrow], len(cost)), visits


def merged(gaussians: Gaussians, visits: Tensor) -> tuple[Gaussians, Tensor, Tensor]:
    """The Gaussians [B, W] with those that are distinct and matter first, heaviest first.

    Also returns their number [B], and the share [B] of the integral that may lie outside them.
    """
    dim, points = gaussians.mean.shape[2], torch.arange(len(visits), device=visits.device)[:, None]
    order = gaussians.log_mass.argsort(dim=1, descending=True, stable=True)
    gaussians, visits = select(gaussians, (points, order)), visits.gather(1, order)
    # The lower bound on a Gaussian's mass is further from the truth, the more its weights vary.
    most = (gaussians.log_mass + gaussians.spread.clamp_max(2 * dim) - gaussians.log_mass[:, :1]).exp()
    keep = ~(most < _NEGLIGIBLE)
    left_out = most.where(~keep, 0).sum(1)
    for index in keep[:, :-1].any(0).nonzero()[:, 0].tolist():
        own = select(gaussians, (slice(None), index))
        unlike = (
            own.half_distance(gaussians.mean) + (gaussians.log_volume - own.log_volume[:, None]) ** 2 / dim
        )
        same = keep & keep[:, index, None] & (unlike < 0.3 + 0.1 * own.spread[:, None].clamp_max(dim))
        same[:, : index + 1] = False
        visits[:, index] += (visits * same).sum(1)
        keep &= ~same
    # The wells that no descent found hold about as much as those that only one did (Good, 1953).
    once = (gaussians.log_mass.where(keep, -torch.inf).softmax(1) * (visits == 1)).sum(1)
    order = keep.long().argsort(dim=1, descending=True, stable=True)
    return select(gaussians, (points, order)), keep.sum(1), 4 * once + left_out


def _widths(cost: Cost, bottoms: Tensor, normals: Normals) -> Tensor:
    """The widths [B] of round Gaussians that stay inside the wells at offsets [B, n]."""
    dim, halvings = bottoms.shape[1], torch.arange(32, device=bottoms.device)
    widths, z = 0.5 ** halvings.double(), random((2, dim), normals.generator("fits"))
    z = torch.cat([z, -z]) * (dim / 2 / half_square(z).mean()).sqrt()
    rises = cost.anywhere(bottoms[:, None, None] + widths[:, None, None] * z).mean(2)
    rises -= cost.anywhere(bottoms)[:, None]
    # The cost rises by n / 2 over the right width. A shallow well ends where the rise stops growing.
    too_wide = (rises > 0.51 * dim) | ((rises < 1.5 * rises.roll(-1, 1)) & (rises > 1))
    return widths[(too_wide * (halvings + 1)).amax(1).clamp_max(31)]


def _side_by_side(parts: list[Gaussians], points: int) -> Gaussians:
    """Gaussians [B * W_k], joined into [B, W]."""
    if any(part.scale.shape[1] > 1 for part in parts):
        parts = [part.dense() for part in parts]
    columns = zip(*parts, strict=True)
    return Gaussians(*(torch.cat([a.unflatten(0, (points, -1)) for a in column], 1) for column in columns))
