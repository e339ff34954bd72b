"""Controls from an unbounded set, by solving over ever larger bounded parts of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hjtorch._minimax.program import ALLOWED, LOWER, UPPER, Request, Solvable

_FACTOR = 100.0  # From one radius to the next.
_MOST_RADII = 6


@dataclass(eq=False)
class Unbounded:
    """The value is convex in the radius at which the set is cut. It is accepted once the next does no better.

    So the lower bound is proved for controls a hundred times as large as those that the upper bound allows.
    """

    cut_at: Callable[[float], Solvable]
    distance: Callable[[Tensor, int], Tensor]  # A first radius [B], from x and the steps left.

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
        """The table, and the logarithm of each point's radius."""
        request = request._replace(cutoff=None)
        distance = self.distance(x, left).detach()
        levels = (distance.where(distance > 0, 1).log() / x.new_tensor(_FACTOR).log()).ceil()

        def solve(rows: Tensor, levels: Tensor) -> Tensor:
            table = x.new_empty(len(rows), request.width)
            for level in levels.unique().tolist():
                same = levels == level
                table[same] = self.cut_at(_FACTOR**level).solve(x[rows[same]], left, request.at(rows[same]))
            return table

        rows = torch.arange(len(x), device=x.device)
        best = last = solve(rows, levels)
        for _ in range(_MOST_RADII):
            larger = solve(rows, levels[rows] + 1)
            best[rows, LOWER] = larger[:, LOWER].minimum(best[rows, UPPER])
            gains = (larger[:, LOWER] < last[:, UPPER] - last[:, ALLOWED] / 2) & (
                larger[:, UPPER] < last[:, UPPER]
            )
            gains &= ~(last[:, UPPER] <= 0) if request.sign_only else True
            # A value that falls in proportion to the radius has no lower bound. It keeps its first good plan.
            falling = (last[:, UPPER] < 0) & (larger[:, UPPER] < 0.9 * _FACTOR * last[:, UPPER])
            best[rows[gains & ~falling]] = larger[gains & ~falling]
            rows, last, falling = rows[gains], larger[gains], falling[gains]
            if not len(rows):
                break
            levels[rows] += 1
        best[rows, LOWER] = -torch.inf
        best[rows[falling], UPPER] = -torch.inf
        return best, levels
