"""The saddle-point problem that both backends solve, and the table in which they return their results."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hjtorch._minimax.sets import Kind, UnitSet

# A table has a row for each point. After these columns come the costate [n], which is the gradient in the end
# point, the momentum [n] and the controls [left, k] in the order of time. With no step left, there is one
# control. A program's own table goes on with the plan [left, size], the weights [m] and the multipliers of
# the limits [left, faces]. `allowed` is the gap that the tolerance allows.
UPPER, LOWER, ALLOWED, INDEX, COSTATE = range(5)


class Request(NamedTuple):
    """What is wanted of a solver.

    The gap may be `tolerance` times the larger of the value's size and the problem's. A solver aims for less.
    """

    tolerance: float
    width: int = COSTATE  # How many columns of the table.
    cutoff: Tensor | None = None  # [B]. Stop once the lower bound is above this.
    sign_only: bool = False  # The solver may stop once the upper bound is at most 0.
    shift: Tensor | None = None  # [B, n], added to the end point.

    def at(self, rows: Any) -> "Request":
        """The request for some of the points."""
        return Request(*(a[rows] if isinstance(a, Tensor) else a for a in self))  # type: ignore[arg-type]


class Solvable(Protocol):
    """A `Program`, or a problem that is solved by a sequence of them. x is [B, n] in float64."""

    def solve(self, x: Tensor, left: int, request: Request) -> Tensor:
        """The table, with `left` steps to go."""

    def lagrangian(self, x: Tensor, left: int, tolerance: float) -> Tensor:
        """[B] numbers whose first derivatives, in x and in this problem's tensors, are those of its value."""


class Motion(NamedTuple):
    """The end point, transition[left] x + drift[left] + sum of effects[:, j] w_j over j < left.

    Steps are counted back from the horizon, so that one motion serves every time. The heights of w_j in the
    set of controls must be at most limits[left, j], which lie in (0, 1].
    """

    transition: Tensor  # [N + 1, n, n]
    drift: Tensor  # [N + 1, n]
    effects: Tensor  # [n, N, size]
    limits: Tensor  # [N + 1, N, faces], or [1, N, faces] for all times.
    controls: UnitSet
    growth: Tensor  # [N + 1]: the factor, at least 1, by which unstable modes grow.

    def limits_at(self, left: int) -> Tensor:
        return self.limits[left if len(self.limits) > 1 else 0, :left]

    def end_point(self, x: Tensor, plan: Tensor) -> Tensor:
        """x [B, n] and plan [B, left, size] -> [B, n]."""
        left = plan.shape[1]
        moved = plan.flatten(1) @ self.effects[:, :left].flatten(1).T.to(x)
        return x @ self.transition[left].T.to(x) + self.drift[left].to(x) + moved

    def penalty(self, plan: Tensor, multipliers: Tensor) -> Tensor:
        """The limits' term in the Lagrangian, [B]."""
        heights = self.controls.to(plan.device).heights(plan)
        return (multipliers * (heights - self.limits_at(plan.shape[1]).to(plan))).sum((1, 2))

    def controls_of(self, plan: Tensor) -> Tensor:
        """The table's columns of controls."""
        plan = plan.flip(1) if plan.shape[1] else plan.new_zeros(len(plan), 1, self.controls.size)
        return (self.controls.center.to(plan) + plan @ self.controls.axes.T.to(plan)).flatten(1)


class Solution(NamedTuple):
    """The rest of a program's table."""

    lower: Tensor
    upper: Tensor
    plan: Tensor
    weights: Tensor
    multipliers: Tensor


@dataclass(eq=False)
class Program:
    """min over plans w, max over weights q, of <q, matrix (end point) + offset[left]> + constant[left].

    The weights lie in the unit set of `kind`. If only the first `weighted` belong to a simplex, the others
    are free, each at the cost of half its square. Its tensors are float64, and on the CPU.
    """

    motion: Motion
    kind: Kind
    matrix: Tensor  # [m, n]
    offset: Tensor  # [N + 1, m]
    constant: Tensor  # [N + 1]
    size: float  # The target's.
    squared: bool
    # matrix @ effects = basis @ gains. With a leading axis, both are each point's own, for values near 1.
    basis: Tensor  # [m, r]
    gains: Tensor  # [r, N, size]
    weighted: int
    packed: dict[tuple[int, int], Any] = field(default_factory=dict, init=False)  # The C++ backend's copies.

    @cached_property
    @torch.no_grad()
    def scalars(self) -> Tensor:
        """For each time, `Scalar` of csrc/control/program.h, [N + 1, 4 + n].

        These are the constant, the target's size, a share, the reach of the controls and the magnitudes. The
        terms of a value sum to at most reach + <magnitudes, |x|>, which bounds its rounding. The tolerance is
        relative to the target's size, clamped between that share of the sum and all of it. The share is a
        thousandth, or less where unstable modes have enlarged the sum by more than that.
        """
        magnitudes = self.matrix.abs().amax(0) @ self.motion.transition.abs()
        reach = torch.ones_like(self.constant)
        if self.basis.ndim == 2:
            steps = self.basis.abs().amax(0) @ self.gains.abs().sum(2)
            reach = torch.nn.functional.pad(steps.cumsum(0), (1, 0))
        numbers = (
            self.constant,
            torch.full_like(reach, self.size),
            1 / self.motion.growth.clamp_min(1000),
            reach,
        )
        return torch.cat([torch.stack(numbers, 1), magnitudes], 1)

    def solve(self, x: Tensor, left: int, request: Request) -> Tensor:
        offsets = None if request.shift is None else request.shift @ self.matrix.T.to(x)
        return self._table(x, left, request, offsets)

    def solution(self, x: Tensor, left: int, tolerance: float, offsets: Tensor | None = None) -> Solution:
        """The plan, the weights and the multipliers. `offsets` [B, m] are added to the offset."""
        controls = self.motion.controls
        first = COSTATE + 2 * x.shape[1] + max(left, 1) * len(controls.center)
        sizes = [left * controls.size, len(self.matrix), left * controls.faces]
        table = self._table(x.detach(), left, Request(tolerance, first + sum(sizes)), offsets)
        plan, weights, multipliers = table[:, first:].split(sizes, 1)
        plan, multipliers = (
            plan.view(len(x), left, controls.size),
            multipliers.view(len(x), left, controls.faces),
        )
        return Solution(table[:, LOWER], table[:, UPPER], plan, weights, multipliers)

    def lagrangian(self, x: Tensor, left: int, tolerance: float) -> Tensor:
        best = self.solution(x, left, tolerance)
        rows = self.motion.end_point(x, best.plan) @ self.matrix.T.to(x) + self.offset[left].to(x)
        value = (best.weights * rows).sum(1) + self.constant[left].to(x)
        value = value + self.motion.penalty(best.plan, best.multipliers)
        return value * (2 * best.upper).sqrt() if self.squared else value

    @torch.no_grad()
    def _table(self, x: Tensor, left: int, request: Request, offsets: Tensor | None) -> Tensor:
        from hjtorch._minimax import cpp, interior

        return (cpp if cpp.serves(x) else interior).solve(self, x, left, request, offsets)


@torch.no_grad()
def principal_axes(matrix: Tensor, effects: Tensor) -> Tensor:
    """An orthonormal basis [m, r] that spans the matrix, sorted by how far the controls move along each axis.

    An unstable mode then has a coordinate of its own, and does not drown the others in Newton's equations.
    """
    span = torch.linalg.qr(matrix).Q
    return span @ torch.linalg.svd(torch.linalg.qr((span.T @ matrix @ effects.flatten(1)).T, "r").R).Vh.T
