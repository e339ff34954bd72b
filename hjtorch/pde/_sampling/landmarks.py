"""Starts for the search for wells, on the way to where the argument of a switch is least or greatest."""

from functools import partial

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.functions import call
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.switches import Switches
from hjtorch.pde._sampling.cost import Cost
from hjtorch.pde._sampling.descent import descend

# The most entries of the switches' arguments that are followed, and the most steps along each.
_MOST_ENTRIES, _STEPS = 2048, 30
# The cost is sampled at this many places on the line from a point to a landmark.
_ON_A_LINE = 64


def landmarks(cost: Cost, start: Tensor, reach: float) -> tuple[Tensor, bool]:
    """The ends [K, n] of descents from the first point's offset `start`, and if every entry was followed."""
    first = cost[:1]
    switches = Switches(partial(call, cost.initial, name="initial"), first.x + first.width * start)
    sizes = switches.sizes
    if not sum(sizes):
        return cost.x[:0], True
    # Each switch gets an equal share of the entries, if they are too many.
    most = max(sizes) if sum(sizes) <= _MOST_ENTRIES else max(1, _MOST_ENTRIES // len(sizes))
    entries = switches.entries(most)

    def signed(rows: Tensor, places: Tensor) -> Tensor:
        """Each entry has two rows: one for its least value, and one for its greatest."""
        return switches.values(places, entries[rows // 2]) * (1 - rows % 2 * 2)

    def objective(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        parts = []
        for at in chunks(rows, max(sum(sizes), len(start)), iterative=True):
            parts.append(value_and_gradient(partial(signed, rows[at]), first.x + first.width * offsets[at]))
        values, slopes = map(torch.cat, zip(*parts, strict=True))
        return values.nan_to_num(torch.inf), slopes.nan_to_num(0, 0, 0)

    ends = descend(objective, start.expand(2 * len(entries), -1), _STEPS, reach)[0]
    return first.x + first.width * ends, most == max(sizes)


def towards(cost: Cost, places: Tensor, count: int) -> Tensor:
    """Up to `count` offsets for each point on its lines to places [K, n]: the lowest beyond a rise."""
    parts = []
    exponents = torch.linspace(-1, 0, _ON_A_LINE, dtype=places.dtype, device=places.device)
    for at in chunks(places, cost.x.numel() * _ON_A_LINE, iterative=True):
        ends = (places[at] - cost.x[:, None]) / cost.width[:, None, None]
        fractions = (2 * ends.norm(dim=2, keepdim=True)).clamp_min(2) ** exponents
        costs = cost.anywhere(fractions[..., None] * ends[:, :, None])
        # The cost has risen and then fallen.
        beyond = ((costs > costs.cummin(2).values) | costs.isinf()).cumsum(2).bool()[..., :-1] & (
            costs.diff() < 0
        )
        lowest, index = costs[..., 1:].where(beyond | ~beyond.any(2, keepdim=True), torch.inf).min(2)
        parts.append((fractions.gather(2, index[..., None] + 1) * ends, lowest, beyond.any(2)))
    offsets, lowest, hidden = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    order = (lowest.argsort(1).argsort(1) - len(places) * hidden).argsort(1)[:, :count]
    return offsets.take_along_dim(order[..., None], 1)
