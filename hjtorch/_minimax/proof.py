"""The bounds that any plan and any weights prove. csrc/control/problem.h mirrors this file."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._minimax.players import EPS
from hjtorch._minimax.program import COSTATE, Program, Request
from hjtorch._minimax.sets import Kind

_TARGET_ORDER = {Kind.BOX: 1, Kind.BALL: 2}


class Certificate:
    """The best plans [B, left, size] and weights [B, m] that have been seen, and their bounds [B].

    The bounds are on the saddle-point problem's value, before the constant is added and the sum is squared.
    """

    def __init__(
        self, program: Program, rows: slice, x: Tensor, left: int, request: Request, offsets: Tensor | None
    ) -> None:
        motion, scalars = program.motion, program.scalars[left].to(x)
        self.program = program
        self.controls, self.limits = motion.controls.to(x.device), motion.limits_at(left).to(x)
        own = rows if program.basis.ndim == 3 else slice(None)
        self.basis, self.gains = program.basis[own].to(x), program.gains[own][..., :left, :].flatten(-2).to(x)
        x, offsets, self.request = x[rows], None if offsets is None else offsets[rows], request.at(rows)
        self.matrix, self.transition = program.matrix.to(x), motion.transition[left].to(x)
        free_end = x @ self.transition.T + motion.drift[left].to(x)
        self.start = free_end @ self.matrix.T + program.offset[left].to(x)
        self.start = self.start if offsets is None else self.start + offsets
        self.constant, size, share, reach = scalars[:4]
        terms = reach + x.abs() @ scalars[4:]
        self.rounding, self.size = 4 * EPS * terms, torch.maximum(terms.minimum(size), share * terms)

        self.plan, self.weights = x.new_zeros(len(x), left, self.controls.size), torch.zeros_like(self.start)
        self.multipliers = x.new_zeros(len(x), left, self.controls.faces)
        self.upper = torch.full_like(terms, torch.inf)
        self.lower = -self.upper if program.kind == Kind.SIMPLEX else torch.zeros_like(terms)
        self.open = terms.isfinite()  # The other points keep what they have.

    def try_plan(self, plan: Tensor) -> Tensor:
        """Keep the plan where it is feasible and better. Returns the target's rows at its end, [B, m]."""
        rows = self.start + (plan.flatten(1)[:, None] @ self.gains.mT @ self.basis.mT)[:, 0]
        if self.program.kind == Kind.SIMPLEX:
            value = rows[:, : self.program.weighted].amax(1) + self._squares(rows) / 2
        else:
            value = vector_norm(rows, _TARGET_ORDER[self.program.kind], dim=1)
        feasible = (self.controls.heights(plan) <= self.limits + 64 * EPS).flatten(1).all(1)
        better = self.open & feasible & (value < self.upper)
        self.upper, self.plan = value.where(better, self.upper), plan.where(better[:, None, None], self.plan)
        return rows

    def try_weights(self, weights: Tensor) -> Tensor:
        """Keep the weights, scaled to the boundary of their set, where they are better.

        Returns the gradient in the plan, [B, left, size], for the weights as given.
        """
        if self.program.kind == Kind.SIMPLEX:
            gauge = weights[:, : self.program.weighted].sum(1)
        else:
            gauge = vector_norm(weights, torch.inf if self.program.kind == Kind.BOX else 2, dim=1)
        gradient = (weights[:, None] @ self.basis @ self.gains).view_as(self.plan)
        value = ((weights * self.start).sum(1) - self._support(gradient)) / gauge
        weights = weights / gauge[:, None]
        value = value - self._squares(weights) / 2 if self.program.kind == Kind.SIMPLEX else value
        better = self.open & (value > self.lower)
        self.lower, self.weights = (
            value.where(better, self.lower),
            weights.where(better[:, None], self.weights),
        )
        return gradient

    def best_weights(self, rows: Tensor) -> Tensor:
        """Weights that attain the target's value at these rows, up to a factor."""
        if self.program.kind != Kind.SIMPLEX:
            return rows.sign() if self.program.kind == Kind.BOX else rows
        return torch.zeros_like(rows).scatter(1, rows[:, : self.program.weighted].argmax(1, keepdim=True), 1)

    def aim(self) -> Tensor:
        """The gap that the method aims for: a hundredth or less of the one allowed."""
        scale = (self.upper + self.constant).abs().maximum(self.size / 100)
        return (self.request.tolerance / 100 * scale).maximum(2 * self.rounding)

    def close(self) -> None:
        """Close the points that have what was requested."""
        self.open = self.open & (self.upper - self.lower > self.aim())
        if self.request.cutoff is not None:
            self.open &= self._to_target(self.lower - self.rounding) <= self.request.cutoff
        if self.request.sign_only:
            self.open &= self._to_target(self.upper + self.rounding) > 0

    def table(self) -> Tensor:
        upper = self.upper + self.rounding
        allowed = self.request.tolerance * (self.upper + self.constant).abs().maximum(self.size)
        upper, lower, near = map(self._to_target, (upper, self.lower - self.rounding, upper - allowed))
        parts = [torch.stack([upper, lower.minimum(upper), upper - near, torch.zeros_like(upper)], 1)]
        if self.request.width > COSTATE:
            costate = self.weights @ self.matrix
            costate = costate * (self.upper + self.constant)[:, None] if self.program.squared else costate
            parts += [costate, costate @ self.transition, self.program.motion.controls_of(self.plan)]
            parts += [self.plan.flatten(1), self.weights, self.multipliers.flatten(1)]
        return torch.cat(parts, 1)[:, : self.request.width]

    def _to_target(self, value: Tensor) -> Tensor:
        value = value + self.constant
        return value.relu().square() / 2 if self.program.squared else value

    def _squares(self, a: Tensor) -> Tensor:
        return a[:, self.program.weighted :].square().sum(1)

    def _support(self, gradient: Tensor) -> Tensor:
        """At least the most by which a feasible plan can lower <gradient, plan> below 0."""
        normals = self.controls.normals
        if normals is None:
            return (self.limits * self.controls.heights(-gradient).relu()).sum((1, 2))
        if self.controls.vertices is not None:
            return self.controls.support(-gradient).sum(1)
        # No point of the polytope is longer than it has faces.
        multipliers = self.multipliers.relu()
        unbalanced = vector_norm(gradient + multipliers @ normals, dim=2).sum(1)
        return (self.limits * multipliers).sum((1, 2)) + len(normals) * unbalanced
