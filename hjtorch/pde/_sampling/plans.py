"""Choosing the proposal for each point: the cheapest whose trial weights are even."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.pde._sampling.components import convex_parts, fit_parts, fit_wells, heat_kernel, merged
from hjtorch.pde._sampling.cost import LEAST_WIDTH, Cost, select
from hjtorch.pde._sampling.gaussians import Gaussians, scale_size
from hjtorch.pde._sampling.mixture import LEAPFROGS, Mixture
from hjtorch.pde._sampling.normals import Normals
from hjtorch.pde._sampling.trials import HEAVIEST_TAIL, TRIALS, Proposal, covers, try_out, try_slices
from hjtorch.pde._sampling.wells import Wells, against_a_jump, find_wells

# The limit, for one point, on the number of samples times the `sample_work` of each.
MOST_WORK = 2**29
# The descents for each point, and their number if a well was then visited only once.
_STARTS, _MORE_STARTS = 64, 512
# Below this Pareto index, the weights need no wider Gaussian to cover their tail.
_LIGHT_TAIL = 0.15
_CROWDED = (
    "the weight of the Cole-Hopf integral must lie in few enough wells to find them all, but new ones still "
    f"appear after {_MORE_STARTS} descents. Pass a larger eps, or an earlier time."
)
_JUMP = (
    "initial must be continuous where the Cole-Hopf integral has its weight, unless samples of the heat "
    "kernel reach that place, but it jumps there. Replace the jump by a steep slope, or pass a larger eps."
)


class Plan(NamedTuple):
    """How to sample for some of the points, of which there may be none."""

    rows: Tensor  # [B]
    proposal: Proposal
    level: Tensor  # [B], about the log of the integral
    missing: Tensor  # [B], the share of the integral that may lie where the proposal does not reach

    def where(self, mask: Tensor) -> "Plan":
        return Plan(self.rows[mask], select(self.proposal, mask), self.level[mask], self.missing[mask])


def plans(cost: Cost, normals: Normals, hints: Tensor) -> Iterator[Plan]:
    """Plans that cover each point once. `hints` [K, n] are wells of the data that are already known."""
    parts, points = convex_parts(cost.initial, cost.x[:2]), torch.arange(len(cost), device=cost.x.device)
    if parts is None:
        yield from _searched(cost, points, normals, hints, _STARTS)
        return
    for rows in _in_chunks(points, len(parts) * scale_size(cost.x.shape[1])):
        yield from _mixtures(cost, rows, *merged(*fit_parts(cost[rows], parts, normals)), normals)


def sample_work(dim: int, components: int, stages: int) -> float:
    """What one sample counts towards MOST_WORK. Its weight needs the density of every Gaussian."""
    return max(dim, LEAST_WIDTH) * (1 + (components - 1) / 4) * (1 + LEAPFROGS * stages)


def _in_chunks(indices: Tensor, width: int) -> list[Tensor]:
    return [indices[at] for at in chunks(indices, width, iterative=True) if len(indices)]


def _by_size(sizes: Tensor, mask: Tensor, width: int) -> Iterator[tuple[int, Tensor]]:
    """Each size, with the indices in the mask that have it, in chunks of size * width numbers an index."""
    for size in sizes[mask].unique().tolist():
        for indices in _in_chunks((mask & (sizes == size)).nonzero()[:, 0], size * width):
            yield size, indices


def _searched(cost: Cost, points: Tensor, normals: Normals, hints: Tensor, starts: int) -> Iterator[Plan]:
    """Plans for data that may have several wells."""
    dim = cost.x.shape[1]
    for rows in _in_chunks(points, 2 * (2 * starts + len(hints)) * max(dim, LEAST_WIDTH)):
        wells = find_wells(cost[rows], starts, hints, normals.generator("wells"))
        counts, left = (wells.visits > 0).sum(1).clamp_min(1), torch.ones_like(rows, dtype=torch.bool)
        jumps = against_a_jump(cost[rows], wells)
        if starts < _MORE_STARTS:
            several = ((counts > 1) | jumps).nonzero()[:, 0]
            for at, slices, trial in try_slices(
                cost[rows], several, wells.offsets[:, 0], wells.offsets, normals
            ):
                good = (trial.variance < 0.05) & covers(slices, trial, select(wells, at), 1)
                yield Plan(rows[at], slices, trial.level, slices.error).where(good)
                left[at[good]] = False
            rare = (wells.visits == 1).any(1)
            yield from _searched(cost, rows[left & rare], normals, hints, _MORE_STARTS)
            left &= ~rare

        if (jumps := jumps & left).any():
            yield _or_refuse(
                cost, *_from_heat_kernel(cost, rows[jumps], select(wells, jumps), normals), _JUMP
            )
        for count, at in _by_size(counts, left & ~jumps, 3 * scale_size(dim) + 128 * dim):
            own, found = rows[at], select(wells, (at, slice(count)))
            gaussians, sizes, missing = merged(*fit_wells(cost[own], found, normals))
            if (crowded := missing > 0.01).any():
                plain = _from_heat_kernel(cost, own[crowded], select(found, crowded), normals)
                yield _or_refuse(cost, *plain, _CROWDED)
            yield from _mixtures(cost, own, gaussians, sizes * ~crowded, missing, normals, found)


def _from_heat_kernel(cost: Cost, rows: Tensor, wells: Wells, normals: Normals) -> tuple[Plan, Tensor]:
    """A plan with plain samples of the heat kernel, and whether [B] they reach all of the wells."""
    mixture = Mixture.of(select(heat_kernel(cost[rows]), (slice(None), None)))
    trial = try_out(cost[rows], mixture, normals)
    good = covers(mixture, trial, wells, 7) & (trial.tail < 1)
    return Plan(rows, mixture, trial.level, torch.zeros_like(trial.level)), good


def _or_refuse(cost: Cost, plan: Plan, good: Tensor, reason: str) -> Plan:
    if not good.all():
        raise cost[plan.rows[~good]].refusal(reason)
    return plan


def _mixtures(
    cost: Cost,
    rows: Tensor,
    gaussians: Gaussians,
    sizes: Tensor,
    missing: Tensor,
    normals: Normals,
    wells: Wells | None = None,
) -> Iterator[Plan]:
    """Plans from the first `sizes` [B] of each point's Gaussians. Points with none are skipped.

    The proposals are tried from the most accurate to the most robust.
    """
    for size, at in _by_size(sizes, sizes > 0, 2 * TRIALS):
        own, mixture = cost[rows[at]], Mixture.of(select(gaussians, (at, slice(size))))
        trial, left = try_out(own, mixture, normals), torch.ones_like(at, dtype=torch.bool)
        uneven = (~(trial.variance < 0.01) & (size == 1)).nonzero()[:, 0]
        for some, slices, other in try_slices(own, uneven, mixture.centre, mixture.mean[:, :0], normals):
            good = (other.variance < trial.variance[some].nan_to_num(1) / 4) & (other.tail < _LIGHT_TAIL)
            yield Plan(rows[at[some]], slices, other.level, slices.error + missing[at[some]]).where(good)
            left[some[good]] = False
        good = left & (trial.tail < _LIGHT_TAIL)
        yield Plan(rows[at], mixture, trial.level, missing[at]).where(good)
        left &= ~good

        if len(some := left.nonzero()[:, 0]):
            wide = select(mixture, some).widened()
            trial = try_out(own[some], wide, normals, copies=2)
            good = trial.tail < HEAVIEST_TAIL
            yield Plan(rows[at[some]], wide, trial.level, missing[at[some]]).where(good)
            left[some[good]] = False
        if wells is not None and len(some := left.nonzero()[:, 0]):
            plain, good = _from_heat_kernel(cost, rows[at[some]], select(wells, at[some]), normals)
            yield plain.where(good)
            left[some[good]] = False
        if left.any():
            yield from _annealed(cost, rows[at[left]], select(mixture, left), missing[at[left]], normals)


def _annealed(
    cost: Cost, rows: Tensor, mixture: Mixture, missing: Tensor, normals: Normals
) -> Iterator[Plan]:
    """Plans with ever slower annealing."""
    most = MOST_WORK / (TRIALS * mixture.components * sample_work(cost.x.shape[1], mixture.components, 1))
    stages, needed = 4, torch.zeros_like(missing)
    while len(rows):
        if stages > most or (stages > 100 and needed.max() > 3 * most):
            raise cost[rows[needed.argmax(), None]].refusal(
                "the samples of the Cole-Hopf integral must have even weights, but a few carry nearly all of "
                "it: initial is too rough or steep for this eps and dimension. Pass a larger eps."
            )
        proposal = mixture._replace(steps=missing.new_empty(len(rows), mixture.components, stages))
        trial = try_out(cost[rows], proposal, normals)
        left = ~(trial.tail < HEAVIEST_TAIL)
        yield Plan(rows, proposal, trial.level, missing).where(~left)
        rows, mixture, missing = rows[left], select(mixture, left), missing[left]
        # The variance of the log weights falls as 1 / stages, once there are a few dozen.
        needed = ((trial.tail[left] / HEAVIEST_TAIL).square() * stages).nan_to_num(torch.inf)
        stages *= 3
