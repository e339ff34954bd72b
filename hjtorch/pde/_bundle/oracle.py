"""Tangent planes and Hessians of the user's functions, and the bounds that have been found for each point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import recording, value_and_gradient, variable
from hjtorch.pde._hopf.derivatives import energy
from hjtorch.pde._hopf.problem import EPS, Rows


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
    values, slopes = value_and_gradient(function, points)
    for attempt in range(2 + (instead is not None)):
        if not (wrong := ~(values.abs() + slopes.abs().sum(-1) < 1e100)).any():
            break
        wave = torch.arange(1, 1 + points.shape[-1], dtype=points.dtype, device=points.device).sin()
        moved = instead if attempt == 2 else points + (16 * EPS * points.abs() + 1e-100) * wave * 1e4**attempt
        points = torch.where(wrong[..., None], moved, points)  # type: ignore[arg-type]
        values, slopes = value_and_gradient(function, points)
    return points, values, slopes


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
        """Growth that is faster than quadratic does not count, or a steep J would excuse any error."""
        shares = 0.5 ** torch.arange(7, dtype=self.x.dtype, device=self.x.device)
        values = oracle.initial(self.foot[:, None].lerp(self.origin[:, None], shares[:, None]))
        falls = (values - self.reached[:, None]).abs() / shares**2
        steady = (falls[:, :-1] > 0) & (falls[:, :-1] < 100 * falls[:, 1:])
        return falls[:, :-1].where(steady, torch.inf).amin(1).nan_to_num(0, 0)

    def within(self, share: float, tolerance: float | None) -> Tensor:
        """Whether the gap is within rounding, or within half the tolerance or this share of the size."""
        return self.is_below(share * self.size(0.1) if tolerance is None else tolerance / 2)

    def is_below(self, allowed: Tensor | float, roundings: int = 1) -> Tensor:
        """Whether the gap is, apart from rounding. Only that of the point's own terms is excused."""
        terms = self.reached.abs() + self.fall + self.lower.abs()
        terms = terms + (self.momentum.abs() * (self.x.abs() + self.foot.abs())).sum(1)
        excused = self.noise.minimum(1e3 * precision(self.x.shape[1]) * terms)
        return (self.gap() + self.noise - excused - (roundings * excused).clamp_min(allowed)) <= 0
