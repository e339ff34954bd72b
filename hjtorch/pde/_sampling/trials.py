"""Judging a proposal by trial samples, which do not enter the result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.pde._sampling.cost import Cost, select
from hjtorch.pde._sampling.gaussians import MOST_DIMENSIONS
from hjtorch.pde._sampling.mixture import Mixture
from hjtorch.pde._sampling.normals import Normals, random
from hjtorch.pde._sampling.slices import MOST_NODES, Slices
from hjtorch.pde._sampling.wells import Wells

Proposal = Mixture | Slices

TRIALS, _ANNEALED_TRIALS = 1024, 256
# The weights have a variance only if the Pareto index of their tail is below 1/2.
HEAVIEST_TAIL = 0.4


class Trial(NamedTuple):
    level: Tensor  # [B], about the log of the integral
    variance: Tensor  # [B], of the weights, relative to their mean
    tail: Tensor  # [B], the Pareto index of their tail


def try_out(cost: Cost, proposal: Proposal, normals: Normals, copies: int = 1) -> Trial:
    """Also tunes the steps of annealing. A widened mixture holds two `copies` of each well's Gaussian."""
    dim, count = cost.x.shape[1], _ANNEALED_TRIALS if proposal.stages else TRIALS
    parts = []
    for at in chunks(cost.x, proposal.components * count * dim):
        own, generator = select(proposal, at), normals.generator("trials")
        if proposal.stages:
            parts.append(own.draw(cost[at], random((count, dim), generator), generator, tune=True)[1])
        else:
            blocks = chunks(cost.x.new_empty(count), proposal.components * dim, iterative=True)
            samples = (random((len(range(count)[block]), dim), generator) for block in blocks)
            parts.append(torch.cat([own.draw(cost[at], z, generator)[1] for z in samples], 2))
    log_weights = torch.cat(torch.cat(parts).chunk(copies, 1), 2)
    level = log_weights.logsumexp((1, 2)) - math.log(count)
    log_weights -= level[:, None, None]
    # A well whose weights are very uneven may hold far more than they show, so each is also judged alone.
    tails = _tail(log_weights)
    tails = tails.nan_to_num_(0).masked_fill(log_weights.amax(2) + 10 * tails < -5, 0).amax(1)
    tail = torch.maximum(_tail(log_weights.flatten(1)), tails - HEAVIEST_TAIL)
    return Trial(level, log_weights.exp().var(2).sum(1), tail)


def try_slices(
    cost: Cost, indices: Tensor, centre: Tensor, hints: Tensor, normals: Normals
) -> Iterator[tuple[Tensor, Slices, Trial]]:
    """For chunks of these indices: the chunk, its `Slices.through` the centre, and their trial."""
    dim = cost.x.shape[1]
    if len(indices) == 0 or dim > MOST_DIMENSIONS:
        return
    indices = indices[_nearly_a_sum(cost[indices], centre[indices], normals)]
    for chunk in chunks(indices, dim * MOST_NODES, iterative=True) if len(indices) else ():
        at = indices[chunk]
        slices = Slices.through(cost[at], centre[at], hints[at])
        trial = try_out(cost[at], slices, normals)
        yield at, slices, trial._replace(variance=trial.variance.where(slices.error < 0.01, torch.inf))


def _nearly_a_sum(cost: Cost, centre: Tensor, normals: Normals) -> Tensor:
    """Whether [B] two places keep the sum of their costs when they exchange some of their coordinates.

    Otherwise there may be weight where slices draw no samples, as beside a wall that crosses the axes.
    """
    first, second, signs = random((3, 96, centre.shape[1]), normals.generator("trials"))
    scales = torch.logspace(-2, 0.6, len(first)).to(centre)
    z = torch.stack([first, second, first.where(signs > 0, second), second.where(signs > 0, first)])
    parts = []
    for at in chunks(centre, z.numel()):
        costs = cost[at](centre[at, None, None] + scales[:, None] * z)
        before, after = costs[:, :2].sum(1), costs[:, 2:].sum(1)
        parts.append(
            (
                ((before - after).abs() <= 0.1 + scales**2 / 2 + 1e-9 * before.abs().nan_to_num(0, 0))
                | (before == after)
            ).all(1)
        )
    return torch.cat(parts)


def covers(proposal: Proposal, trial: Trial, wells: Wells, limit: float) -> Tensor:
    """Whether a sample at the bottom of any well would have at most exp(limit) times the mean weight.

    The limit is looser for higher wells, where the nodes of slices are far apart.
    """
    log_weights = -wells.costs - proposal.log_density(wells.offsets) - trial.level[:, None]
    return (log_weights <= limit + 0.2 * (wells.costs - wells.costs[:, :1])).all(1)


def _tail(log_weights: Tensor) -> Tensor:
    """Hill's estimate of the Pareto index, from the 32 largest weights along the last axis."""
    top = log_weights.topk(33).values
    return top[..., :-1].mean(-1) - top[..., -1]
