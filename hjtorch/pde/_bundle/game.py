"""The saddle point of two bundles of tangent planes, by Mehrotra's predictor-corrector method.

Each function is modelled about its centre as max_i (heights_i + <slopes_i, d>) + <d, curvature d> / 2. The
slopes are measured from those that the centres call for, so the saddle point has shifts d and weights a with

    a_J slopes_J + curvature_J d_J = d_H,    a_H slopes_H + curvature_H d_H = -d_J.

Every tensor has the two functions on its second axis, and heights are in units of the point's present gap.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The method stops at this share of the gap, or after this many steps.
_ACCURACY, _MOST_STEPS = 0.03, 50


class Saddle(NamedTuple):
    weights: Tensor  # [B, 2, K]
    shifts: Tensor  # [B, 2, n]
    stiffness: Tensor  # [B, 2, n, n], the curvature of each model, with that of its barrier
    factors: tuple[Tensor, Tensor]  # of the last Newton system

    def scatter(self, noise: Tensor) -> Tensor:
        """From normal noise [2, n, k], changes of the shifts [B, 2, k, n] that cost about the gap each."""
        forces = (cholesky(self.stiffness) @ noise).flatten(1, 2)
        changes = torch.linalg.lu_solve(*self.factors, forces).view(-1, *noise.shape).mT
        return changes.nan_to_num(0, 0, 0) / noise.shape[1] ** 0.5


def cholesky(matrices: Tensor) -> Tensor:
    """A root of matrices that may be singular."""
    return torch.linalg.cholesky_ex(matrices + (1e-10 * matrices.diagonal(0, -2, -1) + 1e-30).diag_embed()).L


def saddle_point(heights: Tensor, slopes: Tensor, curvature: Tensor, shifts: Tensor) -> Saddle:
    """For heights [B, 2, K], slopes [B, 2, K, n] and curvature [B, 2, n, n], from shifts [B, 2, n]."""
    count, _, planes, dim = slopes.shape
    heights = heights + (slopes @ shifts[..., None])[..., 0]
    # A start that is too near the boundary takes only short steps.
    slacks = (
        heights.amax(2, keepdim=True) - heights + 3 + slopes.square().mean((1, 2, 3), keepdim=True)[..., 0]
    )
    weights = 1 / slacks / (1 / slacks).sum(2, keepdim=True)
    signs, infeasible = slopes.new_tensor([[-1.0], [1.0]]), slopes.new_ones(count, 1, 1)
    matrix = torch.kron(slopes.new_tensor([[0.0, -1], [1, 0]]), torch.eye(dim).to(slopes)).repeat(count, 1, 1)
    for step in range(_MOST_STEPS + 1):
        ratios = weights / slacks
        total = ratios.sum(2, keepdim=True)
        centred = slopes - (ratios / total)[:, :, None] @ slopes
        stiffness = centred.mT @ (ratios[..., None] * centred) + curvature
        matrix[:, :dim, :dim], matrix[:, dim:, dim:] = stiffness.unbind(1)
        factors = torch.linalg.lu_factor_ex(matrix)[:2]
        gap = (weights * slacks).sum((1, 2), keepdim=True)
        going = (gap > _ACCURACY) | (infeasible > 1e-6)
        if step == _MOST_STEPS or not going.any():
            break
        rest = (curvature @ shifts[..., None])[..., 0] + signs * shifts.flip(1)
        system = _System(slopes, centred, ratios, total, rest, factors, weights, slacks)
        _, to_weights, to_slacks, length = system.solve(torch.zeros_like(weights))
        length = length.clamp_max(1)
        reached = (weights.addcmul(length, to_weights) * slacks.addcmul(length, to_slacks)).sum(
            (1, 2), keepdim=True
        )
        barrier = (gap * (reached / gap).clamp_max(1) ** 2).clamp_min(_ACCURACY / 2) / (2 * planes)
        to_shifts, to_weights, to_slacks, length = system.solve(
            (barrier - length * to_weights * to_slacks) / slacks
        )
        length = (0.9 * length).clamp_max(1)
        going &= length.isfinite()
        weights, slacks, shifts = (
            a.addcmul(length, change).where(going, a)
            for a, change in ((weights, to_weights), (slacks, to_slacks), (shifts, to_shifts))
        )
        infeasible = infeasible * (1 - length).where(going, 0)
    return Saddle(weights / weights.sum(2, keepdim=True), shifts, stiffness, factors)


class _System(NamedTuple):
    """Newton's equations, with the weights and the slacks eliminated."""

    slopes: Tensor
    centred: Tensor
    ratios: Tensor
    total: Tensor
    rest: Tensor
    factors: tuple[Tensor, Tensor]
    weights: Tensor
    slacks: Tensor

    def solve(self, aim: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The changes towards weights * slacks = aim * slacks, and the length at which one of those is 0."""
        lift = (aim.sum(2, keepdim=True) - 1) / self.total
        aim = aim - self.ratios * lift
        residual = (aim[:, :, None] @ self.slopes)[:, :, 0] + self.rest
        to_shifts = torch.linalg.lu_solve(*self.factors, -residual.flatten(1)[..., None]).reshape_as(residual)
        rises = (to_shifts[:, :, None] @ self.centred.mT)[:, :, 0]
        to_weights, to_slacks = aim + self.ratios * rises - self.weights, lift - rises
        fall = torch.minimum(to_weights / self.weights, to_slacks / self.slacks).amin((1, 2), keepdim=True)
        return to_shifts, to_weights, to_slacks, 1 / (-fall).clamp_min(1e-9)
