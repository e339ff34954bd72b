"""The least of several problems, or the first that is at most 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.points import describe
from hjtorch._minimax import cpp
from hjtorch._minimax.program import ALLOWED, INDEX, LOWER, UPPER, Program, Request, Solvable


class Alternatives:
    """Problems with the same states and controls, each with the number of steps that it has left."""

    def __init__(self, problems: Sequence[tuple[Solvable, int]]) -> None:
        self.problems = problems
        programs: Any = problems if all(isinstance(problem, Program) for problem, _ in problems) else None
        self.packed = cpp.Packed(programs) if programs and cpp.lanes else None

    def least(self, x: Tensor, request: Request) -> Tensor:
        """`bounds`, or an error if they do not meet."""
        best = self.bounds(x, request)
        _require(x, best, _closed(best), request.tolerance)
        return best

    def bounds(self, x: Tensor, request: Request) -> Tensor:
        """The table of the least problem at each x [B, n], in float64, with a lower bound on all of them."""
        if self.packed and x.is_cpu and request.shift is None:
            return self._run(self.packed, x, request, False)
        best, lowest_allows = x.new_full((len(x), request.width), torch.inf), x.new_zeros(len(x))
        for index, (problem, left) in reversed(list(enumerate(self.problems))):
            cutoff = best[:, UPPER] - best[:, ALLOWED].nan_to_num(0, 0) / 100
            table = problem.solve(x, left, request._replace(cutoff=cutoff))
            table[:, INDEX], lower = index, best[:, LOWER].minimum(table[:, LOWER])
            lowest_allows = table[:, ALLOWED].where(table[:, LOWER] < best[:, LOWER], lowest_allows)
            best = table.where((table[:, UPPER] < best[:, UPPER])[:, None], best)
            best[:, LOWER] = lower
        # The winner may be exact and allow no gap, while the lower bound comes from a larger problem.
        best[:, ALLOWED] = best[:, ALLOWED].maximum(lowest_allows)
        return best

    def earliest(self, x: Tensor, tolerance: float) -> Tensor:
        """The index [B] of the first problem that is at most 0, to the tolerance, or else their number."""
        request = Request(tolerance, sign_only=True)
        if self.packed and x.is_cpu:
            best = self._run(self.packed, x, request, True)
            _require(x, best, ~best[:, ALLOWED].isnan(), tolerance)
            return best[:, INDEX].long()
        first = torch.full_like(x[:, 0], len(self.problems), dtype=torch.long)
        rows = torch.arange(len(x), device=x.device)
        for index, (problem, left) in enumerate(self.problems):
            table = problem.solve(x[rows], left, request._replace(cutoff=x.new_zeros(len(rows))))
            missed = table[:, LOWER] > 0
            _require(x[rows], table, missed | (table[:, UPPER] <= 0) | _closed(table), tolerance)
            first[rows[~missed]] = index
            if not len(rows := rows[missed]):
                break
        return first

    @staticmethod
    def _run(packed: cpp.Packed, x: Tensor, request: Request, earliest: bool) -> Tensor:
        table = x.new_empty(len(x), request.width)
        packed.run(x.contiguous(), table, len(x), 0, request.width, request.tolerance, earliest)
        return table


def _closed(table: Tensor) -> Tensor:
    upper = table[:, UPPER]
    return (upper < torch.inf) & (upper <= table[:, LOWER] + table[:, ALLOWED])


def _require(x: Tensor, table: Tensor, solved: Tensor, tolerance: float) -> None:
    if not solved.all():
        row = int((~solved).nonzero()[0])
        raise ArithmeticError(
            f"The bounds on the value must meet to the tolerance {tolerance:g}, but at {describe(x[row])} "
            f"they are {table[row, LOWER]:.9g} and {table[row, UPPER]:.9g}. This happens where an unstable "
            "system grows by more than float64 can cancel. Shorten the horizon, or raise the tolerance."
        )
