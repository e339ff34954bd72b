"""The Jacobian of a model's outputs as a matrix, whole or sketched.

The residuals are numbered colour by colour, and residual i is added to row i mod `height`. With a row for
each residual this is the Jacobian itself. With fewer rows and random signs it is a CountSketch of it.
"""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from hjtorch.optim._centring import Moments
from hjtorch.optim._curvature import Linearisation
from hjtorch.optim._factor import CHUNK_ELEMENTS
from hjtorch.optim._graph import Edge, map_rows, pull_back
from hjtorch.optim._layout import Colour, Layout, gradients_at
from hjtorch.optim._space import Space, Vectors, wide

HIDDEN_PER_OUTPUT = 64  # a guess at the size of a model's inner tensors


def _fold(x: Tensor, offset: int, height: int, padding: int = 0) -> tuple[Tensor, int]:
    """x as [rows, residuals in each row, ...], and the first of those rows, if x[0] is residual `offset`."""
    first = offset % height
    if first + len(x) <= height:
        return x[:, None], first
    x = F.pad(x, (0, 0) * (x.dim() - 1) + (first, -(first + len(x)) % height), value=padding)
    return x.unflatten(0, (-1, height)).transpose(0, 1), 0


class Rows:
    """Where one closure's residuals lie in a matrix with `height` rows: from residual number `offset` on."""

    def __init__(self, layout: Layout, outputs: Vectors, offset: int, height: int) -> None:
        self.layout, self.offset, self.height = layout, offset, height
        starts = [sum(outputs.sizes[:block]) for block in range(len(outputs.sizes))]
        order = [starts[c.block] + c.residuals.to(outputs.device) for c in layout.colours]
        self.order = torch.cat(order) if order else None

    def add(self, values: Tensor, target: Tensor) -> Tensor:
        """Add values [residuals, ...] to their rows of `target`."""
        values = values.to(target.device)
        values = values if self.order is None else values[self.order.to(values.device)]
        if len(values) == self.height and not self.offset:
            return target.add_(values)
        folded, first = _fold(values, self.offset, self.height)
        target[first : first + len(folded)] += folded.sum(1)
        return target

    def spread(self, vector: Tensor, outputs: Vectors) -> Tensor:
        """The transpose of `add`: each residual gets its row's entry."""
        rows = torch.arange(self.offset, self.offset + outputs.size, device=vector.device) % self.height
        values = vector[rows].to(outputs.device, outputs.dtype)
        return values if self.order is None else torch.empty_like(values).index_copy_(0, self.order, values)


def add_jacobian(
    matrix: Tensor,
    rows: Rows,
    edges: list[Edge],
    linearisation: Linearisation,
    weights: Tensor,
    moments: Moments,
) -> None:
    """Add the gradient of weights[i] · output[i] to the row of `matrix` that output i belongs to."""
    space, cuts, outputs = linearisation.space, linearisation.head.cuts, linearisation.head.outputs
    offset, seeds = rows.offset, outputs.views(weights)
    for colour in rows.layout.colours:
        if colour.uses:
            block, seed = Vectors([outputs.examples[colour.block]]), seeds[colour.block].flatten()
            if len(colour.residuals) < block.size:
                residuals = colour.residuals.to(seed.device)
                seed = torch.zeros_like(seed).index_copy_(0, residuals, seed[residuals])
            parts = gradients_at(colour.uses, edges, cuts[colour.block], block.split(seed)[0])
            _add_colour(matrix, colour, parts, offset, edges, space)
            moments.add(colour.uses, parts)
        offset += len(colour.residuals)
    if rows.layout.loose:
        _add_columns(matrix, rows, linearisation, weights)


def _add_colour(
    matrix: Tensor,
    colour: Colour,
    parts: list[tuple[Tensor, Tensor | None]],
    offset: int,
    edges: list[Edge],
    space: Space,
) -> None:
    """The uses of one weight are summed by one batched product, for a chunk of rows at a time."""
    groups, gathered = defaultdict(list), 0
    for use, table, (own, other) in zip(colour.uses, colour.tables, parts, strict=True):
        if len(own) != use.batch:  # Checked here, because an index out of range would stop a GPU.
            raise IndexError("The layout was found for a batch of another size.")
        table, first = _fold(table, offset, len(matrix), padding=-1)
        table, own = table.flatten(1), F.pad(own, (0, 0, 0, 1))  # Row −1 is now zero.
        factors = [own] if other is None else [other, own] if use.transposed else [own, other]
        key = (use.start, use.columns.shape, len(factors)) if use.start is not None else id(use)
        groups[key].append((use, table, factors))
        gathered += table.shape[1] * max(x.shape[1] for x in factors)
    height, chunk = len(table), max(1, CHUNK_ELEMENTS // max(colour.width, gathered))
    for top in range(0, height, chunk):
        some = slice(top, min(top + chunk, height))
        target = matrix[first + some.start : first + some.stop]
        local = matrix.new_zeros(len(target), colour.width) if colour.derived else target
        for group in groups.values():
            use, _, factors = group[0]
            a, *b = (wide(torch.cat([x[k][t[some]] for _, t, x in group], 1)) for k in range(len(factors)))
            values = (a.mT @ b[0] if b else a.sum(1)).flatten(1).to(matrix.device)
            if use.start is None:
                local.index_add_(1, use.columns.flatten().to(matrix.device), values)
            else:
                local[:, use.start : use.start + values.shape[1]] += values
        if colour.derived:
            target += local[:, : space.size] + _through_derived(local[:, space.size :], colour, edges, space)


def _through_derived(rows: Tensor, colour: Colour, edges: list[Edge], space: Space) -> Tensor:
    """Gradients by the derived weights, turned into gradients by the parameters."""
    places = [edges[position] for position, _ in colour.derived]
    derived = Vectors([example for _, example in colour.derived])

    def pull(row: Tensor) -> Tensor:
        return space.join(pull_back(places, space.params, derived.split(row)))

    return wide(map_rows(pull, rows, len(rows)))


def _add_columns(matrix: Tensor, rows: Rows, linearisation: Linearisation, weights: Tensor) -> None:
    """The backward pass is linear in its seed, so its derivative by the seed gives the Jacobian's columns."""
    space, outputs, seeds = linearisation.space, linearisation.head.outputs, linearisation.seeds
    params, everything = [space.params[i] for i in rows.layout.loose], not rows.layout.colours
    loose, pulled = space if everything else Vectors(params), linearisation.pulled
    if not (everything and pulled and linearisation.recorded):
        pulled = pull_back(linearisation.head.cuts, params, seeds, graph=True)

    def column(tangent: Tensor) -> Tensor:
        return outputs.join(pull_back(pulled, seeds, loose.split(tangent)))

    eye = torch.eye(loose.size, dtype=loose.dtype, device=loose.device)
    chunk = max(1, CHUNK_ELEMENTS // (outputs.size * HIDDEN_PER_OUTPUT))
    for first in range(0, loose.size, chunk):
        columns = wide(map_rows(column, eye[first : first + chunk], chunk) * weights).T
        if everything:
            rows.add(columns, matrix[:, first : first + chunk])
        else:
            views = space.views(torch.arange(space.size, device=matrix.device))
            numbers = torch.cat([views[i].flatten() for i in rows.layout.loose])[first : first + chunk]
            matrix.index_add_(1, numbers, rows.add(columns, matrix.new_zeros(len(matrix), len(numbers))))
