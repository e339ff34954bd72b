"""Gradient descent from many starts at once. Only the gradient's direction counts, however faint it is."""

from collections.abc import Callable

import torch
from torch import Tensor

# The value [b] and gradient [b, n] of the objective, for these rows [b] at offsets [b, n].
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def descend(
    objective: Objective, offsets: Tensor, steps: int, reach: float | None = None
) -> tuple[Tensor, Tensor]:
    """The ends [B, n] of descents from offsets [B, n], and the objective [B] there.

    An objective with a `reach` may be in any units and unbounded, and no coordinate goes beyond that reach.
    Otherwise it is a cost, of which a thousandth does not matter.
    """
    values, slopes = objective(torch.arange(len(offsets), device=offsets.device), offsets)
    offsets, lengths = offsets.clone(), offsets.norm(dim=1).div_(4).clamp_min_(1)
    rows = values.isfinite().nonzero()[:, 0]
    for _ in range(steps):
        rows = rows[slopes[rows].any(1)]
        if len(rows) == 0:
            break
        slope, length, value = slopes[rows], lengths[rows], values[rows]
        direction = slope / slope.abs().amax(1, keepdim=True)
        direction /= direction.norm(dim=1, keepdim=True)
        trial = offsets[rows] - length[:, None] * direction
        new_value, new_slope = objective(rows, trial)
        before, after = (slope * direction).sum(1), (new_slope * direction).sum(1)
        better = (new_value < value) | ((new_value == value) & (after > 0))
        inside = trial.abs().amax(1) < (reach or torch.inf)
        better &= inside
        moved = rows[better]
        offsets[moved], values[moved], slopes[moved] = trial[better], new_value[better], new_slope[better]
        # The secant gives the step that would have reached the minimum along this line.
        secant = (before / (before - after)).where(after < before, 4).nan_to_num_(0)
        next_step = secant * (new_slope.norm(dim=1) / before).nan_to_num_(1)
        lengths[rows] = length * next_step.clamp(0.01, 4).where(better, secant.clamp(0.1, 0.5))
        rows = rows[
            inside & (lengths[rows] > 1e-3) if reach else (before * length > 1e-3) | (lengths[rows] > length)
        ]
    return offsets, values
