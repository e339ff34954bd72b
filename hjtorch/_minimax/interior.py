"""Mehrotra's predictor-corrector method in plain torch. csrc/control/interior.h mirrors this file.

The control chooses a plan w, and the target chooses weights q. They meet only through r numbers each: y =
gains w and p = basis^T q. A Newton step therefore solves dy = a - S dp and dp = c + H dy, where S and H are
the r x r products of each player's W with its matrix. With S = L L^T, that takes one more factor, of I + L^T
H L, and its cost is linear in the number of steps and in the number of rows.
"""

from functools import partial

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from hjtorch._inputs.chunks import chunks
from hjtorch._minimax.players import Ball, Box, Player, Polytope, Simplex, factor, total
from hjtorch._minimax.program import Program, Request
from hjtorch._minimax.proof import Certificate
from hjtorch._minimax.sets import Kind

_MOST_ITERATIONS = 100
_MOST_STALLS = 6  # Iterations in which only rounding keeps the gap open.


def solve(program: Program, x: Tensor, left: int, request: Request, offsets: Tensor | None) -> Tensor:
    """The program's table."""
    rank, _, size = program.gains.shape[-3:]
    tables = []
    for rows in chunks(
        x, max(rank, size) * (left * program.motion.controls.faces + len(program.matrix)), iterative=True
    ):
        best = Certificate(program, rows, x, left, request, offsets)
        _iterate(best)
        tables.append(best.table())
    return torch.cat(tables)


def _players(best: Certificate) -> tuple[Player, Player]:
    weights, kind, normals = best.weights[:, None], best.program.kind, best.controls.normals
    kinds = {Kind.BOX: Box, Kind.BALL: Ball}
    control = kinds[best.controls.kind] if normals is None else partial(Polytope, normals=normals)
    if kind == Kind.SIMPLEX:
        return control(best.plan, best.limits), Simplex(weights, best.program.weighted)
    limits = weights.new_ones(1, 2 * weights.shape[2] if kind == Kind.BOX else 1)
    return control(best.plan, best.limits), kinds[kind](weights, limits)


def _iterate(best: Certificate) -> None:
    players = control, target = _players(best)
    rows = best.try_plan(control.point)
    best.try_weights(best.best_weights(rows))
    gradients = best.try_weights(target.point[:, 0]), -rows[:, None]
    if not best.plan.shape[1]:
        return
    # The target's few constraints together weigh as much as the control's many.
    weights = 1.0, max(control.degree / target.degree, 1.0)
    degree = control.degree + weights[1] * target.degree
    gap = total(gradients[0].abs()) + best.upper[:, None, None] + total(gradients[1] * target.point)
    for player, gradient, weight in zip(players, gradients, weights, strict=True):
        player.start(gradient, weight / degree * gap.maximum(best.aim()[:, None, None]))

    stalls = torch.zeros_like(gap)
    for _ in range(_MOST_ITERATIONS):
        complementarity = control.linearise() + target.linearise()
        best.close()
        aim = best.aim()[:, None, None]
        stalls = stalls + (complementarity < aim)
        best.open &= ((complementarity > 0) & (stalls <= _MOST_STALLS)).flatten()
        if not best.open.any():
            break
        newton = _Newton(best, control, target, gradients)
        rest = 1 - 1 / newton.propose(0.0, 0.0).clamp_min(1)
        barrier = (rest**2 * complementarity).maximum(aim / 100) / degree
        fraction = (1 - 0.1 * rest).clamp(0.99, 0.9999)
        share = fraction / newton.propose(barrier, barrier * weights[1]).maximum(fraction)
        control.advance(share)
        target.advance(share)
        best.multipliers = control.multipliers.where(best.open[:, None, None], best.multipliers)
        gradients = best.try_weights(target.point[:, 0]), -best.try_plan(control.point)[:, None]


class _Newton:
    """The Newton system of both players at their present points."""

    def __init__(
        self, best: Certificate, control: Player, target: Player, gradients: tuple[Tensor, Tensor]
    ) -> None:
        self.control, self.target, self.gradients, self.gains = control, target, gradients, best.gains
        gains = best.gains.expand(len(best.plan), -1, -1).transpose(0, 1).unflatten(2, best.plan.shape[1:])
        self.moves = factor(control.weigh(gains).flatten(2).transpose(0, 1) @ best.gains.mT)
        self.mapped = (best.basis @ self.moves).mT
        weighted = target.weigh(self.mapped.transpose(0, 1)[:, :, None])[:, :, 0].transpose(0, 1)
        self.both = factor(weighted @ self.mapped.mT, 1.0)

    def propose(self, control_barrier: Tensor | float, target_barrier: Tensor | float) -> Tensor:
        """Give both players their steps. Returns the reciprocal of the longest feasible share of them."""
        plan_step = -self.control.weigh(self.gradients[0] + self.control.push(control_barrier))
        weight_step = -self.target.weigh(self.gradients[1] + self.target.push(target_barrier))
        alone = solve_triangular(self.moves, (plan_step.flatten(1)[:, None] @ self.gains.mT).mT, upper=False)
        move = torch.cholesky_solve(alone - self.mapped @ weight_step.mT, self.both)
        costate = solve_triangular(self.moves.mT, alone - move, upper=True).mT
        changes = (costate @ self.gains).view_as(plan_step), -move.mT @ self.mapped
        return torch.maximum(
            self.control.propose(plan_step - self.control.weigh(changes[0]), self.gradients[0] + changes[0]),
            self.target.propose(weight_step - self.target.weigh(changes[1]), self.gradients[1] + changes[1]),
        )
