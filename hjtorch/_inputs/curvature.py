"""A search for the points and directions at which a function curves downwards the most.

Random chords miss one wrong direction among many. So at each of a few points the search takes the lowest
eigenvector of the Hessian, moves the point to where the curvature along that vector is lower, and repeats.
Hessians come from differences of gradients, so the function needs no second derivative.
"""

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, map_chunks
from hjtorch._inputs.functions import Function
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.regions import Region

# Up to this rank the whole Hessian is formed. Beyond it, Lanczos' method takes this many steps.
_DENSE_RANK, _LANCZOS_STEPS = 1024, 96
# The step between two gradients, as a share of how far a point can move within the region.
# A longer one would often cross a kink.
_DIFFERENCE = 1e-4
_LINE_POINTS = 12


def worst_chords(function: Function, region: Region, rounds: int) -> tuple[Tensor, Tensor]:
    """The ends [K, n] of short chords along the lowest curvature that each round found."""
    columns = region.rank if region.rank <= _DENSE_RANK else _LANCZOS_STEPS
    count = budget(region.like, iterative=True) // (8 * columns * max(region.dim, region.rank))
    points, room = region.inner_points(min(max(count, 2), 32))
    starts, ends = [], []
    for round_ in range(rounds):
        step = room * region.step(_lowest_direction(function, region, points, room))[0]
        starts.append(points - step)
        ends.append(points + step)
        if round_ + 1 == rounds or (moved := _move(function, region, points, room, step)) is None:
            break
        points = moved
    return torch.cat(starts), torch.cat(ends)


def _gradients(function: Function, points: Tensor) -> Tensor:
    """The gradients at points [..., n], with 0 where there is none."""

    def gradient(points: Tensor) -> Tensor:
        return value_and_gradient(function, points)[1]

    flat = points.flatten(0, -2)
    return map_chunks(gradient, flat, width=flat.shape[1], iterative=True).nan_to_num(0, 0, 0).view_as(points)


def _lowest_direction(function: Function, region: Region, points: Tensor, room: Tensor) -> Tensor:
    """At each point, the unit direction [K, rank] of the lowest curvature."""
    here = _gradients(function, points)[:, None]

    def hessian_times(directions: Tensor) -> Tensor:
        """[K or 1, k, rank] -> [K, k, rank], up to a positive factor for each point."""
        step, length = region.step(directions)
        there = _gradients(function, points[:, None].addcmul(room[:, None], step, value=_DIFFERENCE))
        return (region.slopes(there - here) / length).nan_to_num_(0, 0, 0)

    if region.rank <= _DENSE_RANK:
        basis = torch.eye(region.rank, dtype=points.dtype, device=points.device)[None]
        hessian = hessian_times(basis)
    else:
        basis = points.new_zeros(len(points), _LANCZOS_STEPS, region.rank)
        products, new = torch.zeros_like(basis), region.normal(len(points), 1, region.rank)
        for k in range(_LANCZOS_STEPS):
            new = _unit(new) + 1e-9 * _unit(region.normal(*new.shape))  # A product may add no new direction.
            for _ in range(2):
                new = _unit(new - new @ basis[:, :k].mT @ basis[:, :k])
            basis[:, k : k + 1] = new
            products[:, k : k + 1] = new = hessian_times(new)
        hessian = products @ basis.mT
    hessian = _unit(hessian.flatten(1)).view_as(hessian)
    return (torch.linalg.eigh(hessian + hessian.mT).eigenvectors[:, None, :, 0] @ basis)[:, 0]


def _unit(vectors: Tensor) -> Tensor:
    vectors = vectors / vectors.abs().amax(-1, keepdim=True).clamp_min(1e-300)  # so that no square overflows
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp_min(1e-300)


def _move(function: Function, region: Region, points: Tensor, room: Tensor, step: Tensor) -> Tensor | None:
    """Points with a lower second difference along `step`, or None if none is found.

    Each is sought on two lines: down the gradient of the second difference, and in a random direction.
    """
    before, here, after = _gradients(function, torch.stack([points - step, points, points + step]))
    slopes = torch.stack([region.slopes(before + after - 2 * here), region.normal(len(points), region.rank)])
    targets = region.downhill(points, room, slopes)
    shares = torch.linspace(0, 1, _LINE_POINTS, dtype=points.dtype, device=points.device)

    def second_difference(shares: Tensor) -> Tensor:
        middle = points.lerp(targets, shares[:, None, None, None])
        values = function(torch.stack([middle - step, middle, middle + step]).view(-1, region.dim))
        before, here, after = values.view(3, *middle.shape[:-1])
        return (before + after - 2 * here).nan_to_num(torch.inf, torch.inf, torch.inf)

    differences = map_chunks(second_difference, shares, width=3 * targets.numel(), iterative=True).flatten(
        0, 1
    )
    lowest, place = differences.min(0)
    if not (lowest < differences[0] - 1e-3 * differences[0].abs()).any():
        return None
    every = torch.arange(len(points), device=points.device)
    return points.lerp(targets[place % 2, every], shares[place // 2, None])
