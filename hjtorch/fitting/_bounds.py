"""Least squares with bounds on the unknowns, for many small problems at once."""

import torch
from torch import Tensor


def restrict(matrix: Tensor, free: Tensor) -> Tensor:
    """`matrix` [..., d, d], with the identity's rows and columns for the unknowns that are not `free`."""
    return matrix * (free[..., None] & free[..., None, :]) + torch.diag_embed(~free)


def bounded_solve(matrix: Tensor, right: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The s that minimises s^T matrix s / 2 - s^T right, with lower <= s <= upper.

    `matrix` [m, d, d] is positive definite, the others are [m, d], and s = 0 must be within the bounds. This
    is the primal active-set method. It moves towards the minimum over the free unknowns, and fixes any that
    reaches a bound. At that minimum, it frees those that the gradient would move off their bounds.
    """
    step, descent = torch.zeros_like(right), right
    free = ((lower < 0) | (right > 0)) & ((upper > 0) | (right < 0))
    noise = 1e-12 * right.abs().amax(1, keepdim=True)
    for _ in range(10 + 4 * right.shape[1]):  # Every iteration descends, so stopping early is safe.
        direction = torch.linalg.solve_ex(restrict(matrix, free), (descent * free)[..., None])[0][..., 0]
        bound = upper.where(direction > 0, lower)
        room = ((bound - step) / direction).where(direction != 0, torch.inf)
        length = room.amin(1, keepdim=True).clamp(max=1)
        blocked = room <= length
        step = bound.where(blocked, step + length * direction)
        descent = right - (matrix @ step[..., None])[..., 0]
        inwards = ((descent > noise) & (step < upper)) | ((descent < -noise) & (step > lower))
        changed = blocked | (inwards & ~free & (length == 1))
        if not changed.any():
            break
        free = free ^ changed
    return step


def nearest_within(matrix: Tensor, points: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The points within the bounds that are nearest to `points` [m, d], in the norms of `matrix`."""
    start = points.clamp(lower, upper)
    right = (matrix @ (points - start)[..., None])[..., 0]
    return (start + bounded_solve(matrix, right, lower - start, upper - start)).clamp(lower, upper)
