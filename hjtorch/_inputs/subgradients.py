"""True subgradients of a convex function that the rules of composition have not proved.

Exactly on a kink, autograd chooses a slope for each operation by itself, and their sum need not be a
subgradient: for relu(x) + min(x, 0) / 2 it gives 0 at x = 0. Grids and round numbers often lie on kinks. So
the gradient is taken a rounding error away.
"""

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function

_SHARE = 16 * torch.finfo(torch.float64).eps  # of each coordinate
_LEAST = 1e-100  # for a coordinate that is 0
_HALVINGS = 8  # of the range of exponents in which a longer move is sought


def off_kinks(function: Function, points: Tensor) -> Tensor:
    """The function's values [B] at float64 points [B, n], with the derivatives that it has next to them."""
    if not (points.requires_grad and torch.is_grad_enabled()):
        return function(points)
    with torch.no_grad():
        wave = torch.arange(1, 1 + points.shape[1], dtype=points.dtype, device=points.device).sin()
        wave, sizes = wave + wave.sign(), points.abs()
        move = wave * (_SHARE * sizes).clamp_min(_LEAST)
        # The move should not cross a kink, so it goes to the side that is straighter.
        line = function(torch.cat([points + k * move for k in range(-2, 3)])).view(5, -1)
        behind, _, ahead = line.diff(n=2, dim=0).abs()
        exact, move = line[2], move.where((ahead <= behind)[:, None], -move)
        # Inside the function, the move may be lost beside a larger term, as that of x = 0 is in x - 1.
        lost = (sizes <= 1e-8 * sizes.amax(1, keepdim=True)) | (line == exact).all(0)[:, None]
        if len(rows := lost.any(1).nonzero()[:, 0]):
            move[rows] += _least_seen(function, points[rows], exact[rows], _LEAST * wave * lost[rows])
    # A move may still end exactly on a kink. Then its gradient differs from those of the two others.
    moved = torch.cat([points + k * move for k in (1, 2, 3)])
    if not (values := function(moved).view(3, -1)).requires_grad:
        return exact
    (slopes,) = torch.autograd.grad(values.sum(), moved, retain_graph=True, materialize_grads=True)
    first, second = slopes.view(3, *points.shape).diff(dim=0).abs().sum(2)
    near = values[2].where(first > 4 * second, values[0])
    return near + (exact - near.detach()).nan_to_num(0, 0, 0)


def _least_seen(function: Function, points: Tensor, values: Tensor, move: Tensor) -> Tensor:
    """A multiple of each move that the function's rounding only just lets through, or 0 where it is flat."""

    def both_ways(exponents: Tensor) -> Tensor:
        step = move * 2 ** exponents[:, None]
        return function(torch.cat([points + step, points - step])).view(2, -1)

    exponents, seen = torch.zeros_like(values), torch.zeros_like(values)
    rounded = (both_ways(exponents) == values).all(0)
    # The first change may come at once, if the point lies where rounding switches. So more are sought.
    for _ in range(3):
        if not rounded.any():
            break
        for width in (2**k for k in range(_HALVINGS, 0, -1)):
            exponents += width * (both_ways(exponents + width) == values).all(0)
        # At the end of a flat part the values change smoothly. Rounding changes them in steps.
        found = both_ways(exponents := exponents + 2)
        steps = [(both_ways(exponents + a) == found).all(0) for a in (0.01, -0.01)]
        rounded &= (steps[0] | steps[1]) & (found != values).any(0) & found.isfinite().all(0)
        seen, values = (2**exponents).where(rounded, seen), found
    return move * seen[:, None]
