"""Lower bounds on a game, from disturbances that are fixed in advance.

Against a fixed sequence of disturbances the problem is convex, and no control, whatever it knows, does better
than its value. The sequence that pushes hardest along that problem's costate gives a value at least as high,
so repeating the two steps climbs to a local maximum. Where the game is convex, that is its value.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._minimax.program import ALLOWED, COSTATE, LOWER, UPPER, Request
from hjtorch._minimax.search import Alternatives
from hjtorch.control._problem import Moment

_MOST_ROUNDS = 20


class Opponent(NamedTuple):
    lower: Tensor  # [B]
    momentum: Tensor  # [B, n]. For a convex target, the bound holds at all states with this slope.
    disturbances: Tensor  # [B, left, l], in the order of time.


def strongest(moment: Moment, x: Tensor, tolerance: float, part: int | None = None) -> Opponent:
    """The best sequence that is found for each x [B, n], against one part of the target or all."""
    schedule, left, dim = moment.schedule, moment.left, x.shape[1]
    assert schedule.game is not None
    parts = range(len(schedule.nominal)) if part is None else [part]
    nominal = Alternatives([(schedule.nominal[each], left) for each in parts])
    guaranteed = [problem for each in parts for problem in schedule.guaranteed[each]]
    unit, effects = schedule.game.disturbances.to(x.device), schedule.game.disturbance_effects[:left].to(x)
    request = Request(tolerance, COSTATE + 2 * dim)
    # Inside the target the costate is 0. These sequences push furthest along each axis of the state.
    axes = torch.eye(dim).to(x)[effects.abs().sum((0, 2)) > 0]

    def search(x: Tensor) -> tuple[Tensor, ...]:
        tables = torch.stack([problem.solve(x, left, request) for problem in guaranteed], 1)
        ceiling = (tables[..., UPPER] - tables[..., ALLOWED]).amin(1)
        best = x.new_full((len(x), request.width), -torch.inf)
        sequences = x.new_zeros(len(x), left, unit.size)

        def climb(rows: Tensor, costates: Tensor, rounds: int) -> None:
            """Try costates [b, s, n] for these points, and go on from the best while that gains."""
            for _ in range(rounds):
                trials = unit.maximiser(torch.einsum("bsn,jnl->bsjl", costates, effects))
                shift = torch.einsum("bsjl,jnl->bsn", trials, effects).flatten(0, 1)
                points = x[rows].repeat_interleave(costates.shape[1], 0)
                table = nominal.bounds(points, request._replace(shift=shift)).unflatten(0, costates.shape[:2])
                winner = torch.arange(len(rows), device=x.device), table[..., LOWER].argmax(1)
                table, trials = table[winner], trials[winner]
                gain = table[:, LOWER] - best[rows, LOWER]
                best[rows[gain > 0]], sequences[rows[gain > 0]] = table[gain > 0], trials[gain > 0]
                going = (gain > 100 * table[:, ALLOWED]) & (table[:, LOWER] < ceiling[rows])
                rows, costates = rows[going], table[going, None, COSTATE : COSTATE + dim]
                if not len(rows):
                    break

        rows = torch.arange(len(x), device=x.device)
        climb(rows, tables[..., COSTATE : COSTATE + dim], _MOST_ROUNDS)
        if len(axes) and len(rows := rows[best[:, LOWER] < ceiling]):
            climb(rows, torch.cat([axes, -axes]).expand(len(rows), -1, -1), _MOST_ROUNDS)
        return best[:, LOWER], best[:, COSTATE + dim :], unit.center + sequences.flip(1) @ unit.axes.T

    return Opponent(
        *map_chunks(search, x, width=(2 * dim + len(guaranteed)) * (left * unit.size + dim), iterative=True)
    )
