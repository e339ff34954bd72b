"""Which residual each row of a batch belongs to, found by experiment.

One backward pass gives the Jacobian's rows for a set of residuals if no row of a batch feeds two of them. The
residuals are split into such *colours*: one for a scalar equation, three for a system of three. Multiplying a
residual's seed by a power of two multiplies its rows' gradients by exactly that, which shows whose they are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._centring import with_biases
from hjtorch.optim._graph import Edge, pull_back
from hjtorch.optim._space import Space, Vectors
from hjtorch.optim._uses import Use, Uses

MAX_COLOURS = 32  # for one block
MAX_STRIDE = 12  # between residuals of one colour that are not simply a column of their block
PADDING = 8  # bounds a table's size, relative to the rows that it lists


class Colour(NamedTuple):
    block: int  # which output of the model its residuals are in
    residuals: Tensor  # their indices in that block, flattened
    uses: list[Use]
    tables: list[Tensor]  # for each use, [residuals, k]: the rows that belong to each, padded with −1
    derived: list[tuple[int, Tensor]]
    width: int


class Layout(NamedTuple):
    colours: list[Colour]
    loose: list[int]  # the parameters whose columns come from forward derivatives, one column at a time


def gradients_at(
    uses: list[Use], edges: list[Edge], root: Edge, seed: Tensor
) -> list[tuple[Tensor, Tensor | None]]:
    """Each use's `rows`, from one backward pass."""
    gradients = pull_back([root], [edges[use.result] for use in uses], [seed])
    return [use.rows(edges, g) for use, g in zip(uses, gradients, strict=True) if g is not None]


class _Colouring:
    def __init__(self, edges: list[Edge], root: Edge, block: Vectors, uses: list[Use]) -> None:
        self.edges, self.root, self.block, self.uses = edges, root, block, uses
        self.weights = block.random(2)

    def gradients(self, residuals: Tensor, factors: Tensor | float) -> list[Tensor]:
        seed = torch.zeros_like(self.weights).index_copy_(0, residuals, self.weights[residuals] * factors)
        return [own for own, _ in gradients_at(self.uses, self.edges, self.root, self.block.split(seed)[0])]

    def tables(self, residuals: Tensor) -> list[Tensor] | None:
        """The tables of these residuals, or None if they cannot be one colour."""
        plain, count = self.gradients(residuals, 1.0), len(residuals)
        largest = [own.abs().max(1, keepdim=True) for own in plain]
        used = [top.values[:, 0] > torch.finfo(top.values.dtype).tiny ** 0.5 for top in largest]
        owners = [torch.zeros_like(mask, dtype=torch.long) for mask in used]
        for shift in range(
            0, (count - 1).bit_length(), 5
        ):  # Each pass reads five bits of the owner's number.
            digits = torch.arange(count, device=residuals.device) >> shift & 31
            tagged = self.gradients(residuals, (1 - 2 * (digits & 1)) * (1 << (digits >> 1)))
            for own, other, top, mask, owner in zip(plain, tagged, largest, used, owners, strict=True):
                ratio = (other.gather(1, top.indices) / own.gather(1, top.indices)).where(mask[:, None], 1)
                exponent = ratio.abs().log2().round().clamp(0, 15)
                error = (other / (ratio.sign() * exponent.exp2()) - own).abs().amax(1)
                if not (error <= self.block.epsilon**0.5 * top.values[:, 0]).logical_or(~mask).all():
                    return None
                owner += (2 * exponent.long() + (ratio < 0))[:, 0] << shift
        tables = [_table(owner, mask, count) for owner, mask in zip(owners, used, strict=True)]
        return None if any(table is None for table in tables) else tables  # type: ignore[return-value]

    def next_colour(self, left: Tensor, columns: int) -> tuple[Tensor, list[Tensor]]:
        """Residuals at equal distances from the first that is left, as many as can share a colour."""
        for stride in 1, columns, *range(2, MAX_STRIDE + 1):
            if self.tables(left[::stride][:8]) is not None:
                break
        candidates = left[::stride]
        low, high, count, best = 0, len(candidates), len(candidates), None
        while low < high:
            if (tables := self.tables(candidates[:count])) is None:
                high = count - 1
            else:
                low, best = count, tables
            count = (low + high + 1) // 2
        return candidates[:low], best or []


def _table(owners: Tensor, used: Tensor, count: int) -> Tensor | None:
    rows = used.nonzero()[:, 0]
    owners, order = owners[rows].sort(stable=True)
    sizes = owners.bincount(minlength=count)
    if len(sizes) > count or count * (most := int(sizes.max())) > PADDING * (len(rows) + count):
        return None
    table = rows.new_full((count, most), -1)
    table[owners, torch.arange(len(rows), device=rows.device) - (sizes.cumsum(0) - sizes)[owners]] = rows[
        order
    ]
    return table


def loose_layout(space: Space) -> Layout:
    return Layout([], list(range(len(space.params))))


def find_layout(
    edges: list[Edge], cuts: list[Edge], outputs: Vectors, space: Space, loose: set[int]
) -> Layout:
    """How to get the Jacobian of `cuts`. The parameters in `loose` are left to forward derivatives."""
    if not (trained := [i for i in range(len(space.params)) if i not in loose]):
        return loose_layout(space)
    blocks = [Vectors([example]) for example in outputs.examples]
    found = [Uses(edges, cut, block, space, trained) for cut, block in zip(cuts, blocks, strict=True)]
    if unsupported := set().union(*(uses.unsupported for uses in found)):
        return find_layout(edges, cuts, outputs, space, loose | unsupported)
    colours: list[Colour] = []
    for i, (cut, block) in enumerate(zip(cuts, blocks, strict=True)):
        uses, left = found[i], torch.arange(block.size, device=block.device)
        if not uses.found:
            colours.append(Colour(i, left, [], [], [], space.size))
            continue
        colouring = _Colouring(edges, cut, block, uses.found)
        uses.found = with_biases(uses.found, colouring.gradients(left, 1.0), space.sizes)
        for count in range(MAX_COLOURS):
            columns = block.shapes[0][-1] - count if len(block.shapes[0]) > 1 else 1
            residuals, tables = colouring.next_colour(left, max(1, columns))
            if not tables or len(residuals) * MAX_COLOURS**2 < len(left):
                break
            kept = [k for k, table in enumerate(tables) if table.numel()]
            parts = [uses.found[k] for k in kept], [tables[k] for k in kept]
            colours.append(Colour(i, residuals, *parts, uses.derived, uses.width))
            if not len(left := left[~torch.isin(left, residuals)]):
                break
        if len(left):
            return loose_layout(space)
    return Layout(colours, sorted(loose))
