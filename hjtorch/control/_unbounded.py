"""Controls from an unbounded set, by solving over ever larger bounded parts of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hjtorch._minimax.program import ALLOWED, LOWER, UPPER, Request, Solvable

_FACTOR = 100.0  # From one radius to the next.
_MOST_RADII = 7  # After the first. Beyond these, rounding is as large as the distance to the target.
# An effect below this share of the controls' strongest one may be the rounding of an effect of 0.
_LEAST_EFFECT = 1e-13


@dataclass(eq=False)
class Unbounded:
    """Tries every radius that float64 can resolve, unless one reaches the target's least value first.

    A radius that gains nothing does not end the search, since a state that the controls move only weakly
    needs a far larger one. The lower bound is that of the radius after the best.
    """

    cut_at: Callable[[float], Solvable]
    distance: Callable[[Tensor, int], Tensor]  # A first radius [B], from x and the steps left.
    floor: float  # The target is nowhere below this, which may be -infinity.

    def solve(self, x: Tensor, left: int, request: Request) -> Tensor:
        return self._search(x, left, request)[0]

    def lagrangian(self, x: Tensor, left: int, tolerance: float) -> Tensor:
        levels, values = self._search(x.detach(), left, Request(tolerance))[1], torch.zeros_like(x[:, 0])
        for level in levels.unique().tolist():
            rows = levels == level
            values = values.index_put(
                (rows,), self.cut_at(_FACTOR**level).lagrangian(x[rows], left, tolerance)
            )
        return values

    def _search(self, x: Tensor, left: int, request: Request) -> tuple[Tensor, Tensor]:
        """The table, and each point's level: the logarithm of its best radius."""
        request = request._replace(cutoff=None)
        distance = self.distance(x, left).detach()
        first = (distance.where(distance > 0, 1).log() / x.new_tensor(_FACTOR).log()).ceil()

        def solve(rows: Tensor, levels: Tensor) -> Tensor:
            table = x.new_empty(len(rows), request.width)
            for level in levels.unique().tolist():
                same = levels == level
                table[same] = self.cut_at(_FACTOR**level).solve(x[rows[same]], left, request.at(rows[same]))
            return table

        rows = torch.arange(len(x), device=x.device)
        best, best_levels = solve(rows, first), first.clone()
        best[:, LOWER] = self.floor
        previous, least_gain = best[:, UPPER].clone(), best[:, ALLOWED] / 2
        falling = torch.zeros_like(previous, dtype=torch.bool)
        for increase in range(1, _MOST_RADII + 1):
            upper = best[rows, UPPER]
            settled = (upper <= self.floor + least_gain[rows] / 10) | (upper <= 0) & request.sign_only
            if not len(rows := rows[~settled]):
                break
            upper, levels = upper[~settled], first[rows] + increase
            larger, follows_best = solve(rows, levels), best_levels[rows] == levels - 1
            best[rows, LOWER] = larger[:, LOWER].where(follows_best, best[rows, LOWER])
            # The allowed gap is the tolerance times at least a thousandth of the controls' range.
            rounding = _LEAST_EFFECT * 1000 / request.tolerance * larger[:, ALLOWED]
            gains = larger[:, UPPER] < upper - least_gain[rows] - rounding.where(~follows_best, 0)
            # A value that falls in proportion to the radius has no lower bound. It keeps its first good plan.
            falling[rows] = (previous[rows] < 0) & (larger[:, UPPER] < 0.9 * _FACTOR * previous[rows])
            previous[rows], larger[:, LOWER] = larger[:, UPPER], self.floor
            better = gains & ~falling[rows]
            best[rows[better]], best_levels[rows[better]] = larger[better], levels[better]
        best[falling & (self.floor == -torch.inf), UPPER] = -torch.inf
        best[:, LOWER] = best[:, LOWER].clamp_min(self.floor).minimum(best[:, UPPER])
        return best, best_levels
