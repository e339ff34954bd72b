"""Tangent planes and Hessians of the user's functions, and the bounds that have been found for each point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import recording, value_and_gradient, variable
from hjtorch.pde._hopf.derivatives import energy
from hjtorch.pde._hopf.flow import RELATIVE_TOLERANCE
from hjtorch.pde._hopf.problem import EPS, Rows

# How far a point without a gradient moves: a share of each coordinate, and at least a length. The longer ones
# are for the tips of p-norms, whose powers underflow.
_NUDGES = (16 * EPS, 1e-100), (1e5 * EPS, 1e-50), (1e5 * EPS, 1e-25), (1e5 * EPS, 1e-12)


@dataclass
class Oracle:
    """J and t H at points [B, K, n], as [B, K]. `stand_ins` replaces tensors that they use, by their id."""

    function: Function
    hamiltonians: Sequence[Function]
    stand_ins: Mapping[int, Tensor] | None = None

    def initial(self, y: Tensor) -> Tensor:
        return call(self.function, y.flatten(0, 1), "initial", self.stand_ins).view(y.shape[:2])

    def energy(self, p: Tensor, times: Tensor) -> Tensor:
        times = times.repeat_interleave(p.shape[1], 0) if p.shape[1] > 1 else times
        return energy(self.hamiltonians, p.flatten(0, 1), times, self.stand_ins).view(p.shape[:2])

    def both(self, points: Tensor, times: Tensor) -> Tensor:
        """[B, 2, K, n] -> [B, 2, K]: J at the first of each two, and t H at the second."""
        y, p = points.unbind(1)
        return torch.stack([self.initial(y), self.energy(p, times)], 1)


def tangents(
    function: Function, points: Tensor, instead: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Points [..., n], and the function's values and gradients there.

    A point without a gradient, such as the tip of sqrt(|p|^2), moves by a rounding error. One at which the
    function overflows is replaced by `instead`, or else keeps its NaN.
    """

    def fails(values: Tensor, slopes: Tensor) -> Tensor:
        return ~(values.abs() + slopes.abs().sum(-1) < 1e100)

    values, slopes = value_and_gradient(function, points)
    if not (wrong := fails(values, slopes)).any():
        return points, values, slopes
    wave = torch.arange(1, 1 + points.shape[-1], dtype=points.dtype, device=points.device).sin()
    for share, least in _NUDGES:
        # A power that has only just left underflow is coarsely rounded, so a shorter move must work too.
        shorter, moved = (points + (share * points.abs() + a) * wave for a in (least**1.06, least))
        mended = wrong & ~fails(*value_and_gradient(function, shorter.where(wrong[..., None], points)))
        points, wrong = moved.where(mended[..., None], points), wrong & ~mended
        if not wrong.any():
            break
    points = points if instead is None else instead.where(wrong[..., None], points)
    return points, *value_and_gradient(function, points)


def hessians(function: Function, points: Tensor) -> Tensor:
    """At points [..., n], as [..., n, n]. Autograd leaves out kinks. It is 0 where there is none."""
    with recording():
        copies = variable(points[..., None, :].repeat_interleave(points.shape[-1], -2))
        try:
            (slopes,) = torch.autograd.grad(function(copies).sum(), copies, create_graph=True)
            (rows,) = torch.autograd.grad(slopes.diagonal(0, -2, -1).sum(), copies, materialize_grads=True)
        except RuntimeError:  # The function is affine, or has an operation with no second derivative.
            return torch.zeros_like(copies)
    return (rows + rows.mT).nan_to_num_(0, 0, 0) / 2


def growth(function: Function, start: Tensor, base: Tensor, end: Tensor) -> Tensor:
    """How much a function changes from start [B, n], where it is base [B], to end [B, n].

    Growth that is faster than quadratic does not count, or a steep function would excuse any error.
    """
    halves = 0.5 ** torch.arange(32, dtype=start.dtype, device=start.device)[:, None]
    shares, start, base, end = halves[:7], start[:, None], base[:, None], end[:, None]
    changes = function(start.lerp(end, shares)) - base
    # The distance to a set is flat inside it. Its growth is measured from a place where it has begun.
    if (flat := (changes[:, 1] <= 0) & (changes[:, 0] > 0)).any():
        places = end[flat].lerp(start[flat], halves)
        heights = function(places)
        first = (heights > base[flat]).byte().argmax(1, keepdim=True)
        begun = places.take_along_dim(first[..., None], 1)
        changes[flat] = function(begun.lerp(end[flat], shares)) - heights.gather(1, first)
    sizes = changes.abs() / shares.T**2
    steady = (sizes[:, :-1] > 0) & (sizes[:, :-1] < 100 * sizes[:, 1:])
    return sizes[:, :-1].where(steady, torch.inf).amin(1).nan_to_num(0, 0)


def precision(dim: int) -> float:
    """The rounding of a sum over the coordinates, as a share of the sizes of its terms."""
    return EPS * (8 + dim / 8)


@dataclass
class Bounds(Rows):
    """What is known of each point. The size of its problem is its action and the fall of J along its path."""

    rows: Tensor  # [B], the indices of these points
    x: Tensor  # [B, n]
    times: Tensor  # [B, N]
    origin: Tensor  # [B, n], x less the drift, if H has a known one
    fall: Tensor  # [B], of J from there to the foot
    least_size: Tensor  # [B], for a point at the minimum of J, where the other sizes are 0
    lower: Tensor  # [B]
    upper: Tensor  # [B]
    noise: Tensor  # [B], the rounding of those two
    momentum: Tensor  # [B, n], which gives the lower bound
    foot: Tensor  # [B, n], which gives the upper bound
    reached: Tensor  # [B], J there

    def gap(self) -> Tensor:
        return (self.upper - self.lower).abs().nan_to_num(torch.inf, torch.inf)

    def size(self, share_of_fall: float = 1.0) -> Tensor:
        action = (self.momentum * (self.origin - self.foot)).sum(1).abs()
        return action + share_of_fall * (self.fall + self.least_size)

    def measured_fall(self, oracle: Oracle) -> Tensor:
        return growth(oracle.initial, self.foot, self.reached, self.origin)

    def measured_rise(self, oracle: Oracle) -> Tensor:
        """Of J about the foot, over moves that a kink of H at 0 allows."""
        _, _, moves = tangents(
            partial(oracle.energy, times=self.times), 1e-100 * self._waves().expand(len(self), -1, -1)
        )
        foot, reached = (a.repeat_interleave(moves.shape[1], 0) for a in (self.foot, self.reached))
        return growth(oracle.initial, foot, reached, foot - moves.flatten(0, 1)).view(len(self), -1).amax(1)

    def proof(self) -> tuple[Tensor, Tensor]:
        """The points [B, 2, K, n] at which the bounds use J and t H, and their weights [B, 2, K]."""
        points = torch.stack([self.foot, self.momentum], 1)[:, :, None]
        return points, torch.ones_like(points[..., 0])

    def measured_rounding(self, oracle: Oracle) -> Tensor:
        """How much J and t H change with the last bits of the points that prove the bounds.

        That shows terms that cancel inside the functions, as those of x^T Q x do where Q is singular.
        """
        points, weights = self.proof()
        values = torch.stack([oracle.both(points * (1 + 4 * EPS * a), self.times) for a in self._waves()])
        return 4 * (weights * (values.amax(0) - values.amin(0)).nan_to_num(0, 0)).sum((1, 2))

    def _waves(self) -> Tensor:
        """Six irregular directions, [6, n]."""
        return torch.arange(1, 1 + 6 * self.x.shape[1]).to(self.x).square().sin().view(6, -1)

    def allowed(self, tolerance: float | None) -> Tensor:
        """The largest gap that can be accepted, apart from rounding."""
        if tolerance is None:
            return RELATIVE_TOLERANCE * self.size() + self.least_size / 100
        return torch.full_like(self.fall, tolerance)

    def within(self, share: float, tolerance: float | None) -> Tensor:
        """Whether the gap is within rounding, or within half the tolerance or this share of the size."""
        return self.is_below(share * self.size(0.1) if tolerance is None else tolerance / 2)

    def is_below(self, allowed: Tensor | float, roundings: int = 1) -> Tensor:
        """Whether the gap is, apart from rounding. Only that of the point's own terms is excused."""
        terms = self.reached.abs() + self.fall + self.lower.abs()
        terms = terms + (self.momentum.abs() * (self.x.abs() + self.foot.abs())).sum(1)
        excused = self.noise.minimum(1e3 * precision(self.x.shape[1]) * terms)
        return (self.gap() + self.noise - excused - (roundings * excused).clamp_min(allowed)) <= 0
