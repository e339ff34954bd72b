"""A proposal that draws each coordinate by itself, from the integrand on a line along that axis.

It is nearly exact for data that are a sum over the coordinates, whatever kinks and wells they have.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import chunks
from hjtorch.pde._sampling.cost import Cost

# Each round cuts the worst intervals of each line in four, until the line's error is this small.
_ROUNDS, _WORST, _ERROR = 14, 16, 2e-6
# The first nodes lie at these distances on either side of the centre, in widths of the heat kernel.
_FIRST = [0.3 * math.sinh(k / 3) for k in range(-36, 37)]
MOST_NODES = len(_FIRST) + 3 * _WORST * _ROUNDS
# A cost that is higher, or infinite, counts as this far above the lowest.
_CEILING = 1e30


class Slices(NamedTuple):
    """For each of B points and n axes, a density whose logarithm is linear between G nodes."""

    centre: Tensor  # [B, n], where the lines meet
    nodes: Tensor  # [B, n, G]
    logs: Tensor  # [B, n, G], of the density times sqrt(2 pi)
    cumulative: Tensor  # [B, n, G]
    error: Tensor  # [B], a share of the integral that the nodes may have missed

    @classmethod
    def through(cls, cost: Cost, centre: Tensor, hints: Tensor) -> Self:
        """The lines through `centre` [B, n], with nodes at the coordinates of `hints` [B, W, n] too."""
        new = torch.cat([centre[..., None] + centre.new_tensor(_FIRST), hints.mT], 2)
        nodes, costs = new[..., :0], new[..., :0]
        for _ in range(_ROUNDS + 1):
            nodes, order = torch.cat([nodes, new], 2).sort()
            costs = torch.cat([costs, _on_lines(cost, centre, new)], 2).gather(2, order)
            rises = (costs - costs.amin(2, keepdim=True)).nan_to_num_(_CEILING).clamp_max_(_CEILING)
            masses = _masses(nodes, rises)
            errors = _log_errors(nodes, rises) - masses.sum(2, keepdim=True).log()
            if errors.logsumexp(2).max() < math.log(_ERROR):
                break
            worst = errors.topk(_WORST).indices
            left, right = nodes.gather(2, worst), nodes.gather(2, worst + 1)
            new = torch.cat([left.lerp(right, fraction) for fraction in (0.25, 0.5, 0.75)], 2)
        cumulative = pad(masses.cumsum(2), (1, 0))
        total = cumulative[..., -1:]
        logs = -rises - (total / math.sqrt(2 * math.pi)).log()
        return cls(centre, nodes, logs, cumulative / total, errors.exp().sum((1, 2)))

    @property
    def components(self) -> int:
        return 1

    @property
    def stages(self) -> int:
        return 0

    def log_density(self, offsets: Tensor) -> Tensor:
        """As `Mixture.log_density`."""
        return self._interpolate(self.logs, *_locate(self.nodes, offsets.mT)).sum(1)

    def draw(self, cost: Cost, z: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """As `Mixture.draw`."""
        uniform = torch.special.ndtr(z.T).clamp_(1e-15, 1 - 1e-15)
        index, share = _locate(self.cumulative, uniform.expand(len(cost), -1, -1))
        # Invert the exponential distribution on the interval, from its denser end.
        left, right = self.logs.gather(2, index), self.logs.gather(2, index + 1)
        rising, drop = right > left, (right - left).abs_().clamp_min_(1e-300).neg_()
        fraction = (drop.expm1() * share.where(~rising, 1 - share)).log1p_().div_(drop).clamp_max_(1)
        log_density = torch.maximum(left, right).addcmul_(fraction, drop).sum(1)
        offsets = self._interpolate(self.nodes, index, fraction.where(~rising, 1 - fraction)).mT.contiguous()
        return offsets[:, None], (-cost(offsets) - log_density)[:, None]

    @staticmethod
    def _interpolate(table: Tensor, index: Tensor, fraction: Tensor) -> Tensor:
        return table.gather(2, index).lerp_(table.gather(2, index + 1), fraction)


def _locate(table: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of a rising table [B, n, G] in which each value [B, n, M] lies, and how far along it."""
    index = torch.searchsorted(table, values.contiguous(), right=True).sub_(1).clamp_(0, table.shape[2] - 2)
    return index, (values - table.gather(2, index)).div_(table.diff().gather(2, index))


def _on_lines(cost: Cost, centre: Tensor, nodes: Tensor) -> Tensor:
    """The cost [B, n, G] at the centre, with one coordinate at a time moved to its nodes [B, n, G]."""
    axes, parts = torch.arange(centre.shape[1], device=centre.device), []
    for at in chunks(nodes[0], nodes.numel(), iterative=True):
        offsets = centre[:, None, None].repeat(1, len(axes[at]), nodes.shape[2], 1)
        index = axes[at, None, None].expand(*offsets.shape[:3], 1)
        parts.append(cost.anywhere(offsets.scatter_(3, index, nodes[:, at, :, None])))
    return torch.cat(parts, 1)


def _masses(nodes: Tensor, costs: Tensor) -> Tensor:
    """The integral of exp(-cost) over each interval."""
    drop = costs.diff().abs_().clamp_min_(1e-300).neg_()
    return nodes.diff() * (-torch.minimum(costs[..., 1:], costs[..., :-1])).exp() * (drop.expm1() / drop)


def _log_errors(nodes: Tensor, costs: Tensor) -> Tensor:
    """The log of the most that each interval may weigh, times the squared error of the cost in it, or 1."""
    # Nodes that nearly coincide would give a slope that is rounding error.
    lengths = nodes.diff()
    slopes = pad(costs.diff() / lengths.clamp_min(1e-9), (1, 1), mode="replicate")
    before, own, after = slopes[..., :-2], slopes[..., 1:-1], slopes[..., 2:]
    dip = torch.minimum(-before, after).clamp_min_(0) * lengths
    bend = ((own - before).abs() + (after - own).abs()) * lengths / 16
    return lengths.log() + dip - torch.minimum(costs[..., 1:], costs[..., :-1]) + 2 * bend.clamp_max(1).log()
