"""Sparse lattices: only the cells that carry weight are kept, and parts that do not touch are split off."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A node is left out if its weight is below exp(-NEGLIGIBLE) times that of the heaviest, for every point.
NEGLIGIBLE = 38
# A lattice in more parts than this stays whole, since each part costs a call of its own.
_MOST_PARTS = 8


def cube(count: int, like: Tensor) -> Tensor:
    """The integer points [count^n, n] of a cube, with n and the dtype from `like` [..., n]."""
    return box([count] * like.shape[-1], like)


def box(counts: list[int], like: Tensor) -> Tensor:
    """The integer points of a box with `counts` points along its axes, the last axis changing fastest."""
    axes = [torch.arange(count, dtype=like.dtype, device=like.device) for count in counts]
    return torch.cartesian_prod(*axes).view(-1, len(axes))


@dataclass
class Lattice:
    """Cubic cells, each with a node at its middle. Cell k spans [k, k + 1) * spacing from `corner`."""

    corner: Tensor  # [n]
    spacing: float
    cells: Tensor  # [m, n], whole numbers in float64
    whole: bool = False  # whether the cells fill a box

    @classmethod
    def covering(cls, low: Tensor, high: Tensor, spacing: float) -> Self:
        return cls(low, spacing, box(((high - low) / spacing).ceil().long().tolist(), low), whole=True)

    def __len__(self) -> int:
        return len(self.cells)

    def nodes(self) -> Tensor:
        return torch.add(self.corner + self.spacing / 2, self.cells, alpha=self.spacing)

    def finer(self, ratio: float) -> "Lattice":
        """The lattice that is `ratio` times finer, and has its nodes in these cells."""
        spacing = self.spacing / ratio
        if self.whole:
            return self.covering(self.corner, self.corner + (self.cells[-1] + 1) * self.spacing, spacing)
        cells = self.cells
        for axis in range(cells.shape[1]):
            first, stop = ((cells[:, axis] + side).mul_(ratio).sub_(0.5).ceil_() for side in (0, 1))
            counts = (stop - first).long()
            parent = torch.repeat_interleave(counts)
            cells = cells.index_select(0, parent)
            cells[:, axis] = (stop - counts.cumsum(0))[parent] + torch.arange(
                len(parent), device=cells.device
            )
        return Lattice(self.corner, spacing, cells)

    def holding(self, places: Tensor) -> Tensor:
        """For each of the places [K, n], the index of its cell, or -1."""
        found = [
            (self.cells == cell).all(1).nonzero()[:, 0]
            for cell in ((places - self.corner) / self.spacing).floor()
        ]
        return torch.tensor(
            [int(rows[0]) if len(rows) else -1 for rows in found], dtype=torch.long, device=places.device
        )

    def neighbours(self) -> Tensor:
        """The indices [2, n, m] of the cells before and after each along every axis, or else its own."""
        cells = self.cells - self.cells.amin(0)
        sizes = (cells.amax(0) + 2).long().tolist()
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        keys, order = (cells.long() * torch.tensor(strides, device=cells.device)).sum(1).sort()
        result = torch.arange(len(keys), device=keys.device).repeat(2, len(sizes), 1)
        for axis, stride in enumerate(strides):
            at = torch.searchsorted(keys, keys + stride).clamp_max_(len(keys) - 1)
            pairs = (keys[at] == keys + stride).nonzero()[:, 0]
            before, after = order[pairs], order[at[pairs]]
            result[0, axis, after], result[1, axis, before] = before, after
        return result


def connected_parts(keep: Tensor, neighbours: Tensor) -> list[Tensor]:
    """The indices of the cells in the mask `keep`, in sets that share no face."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    rows = keep.nonzero()[:, 0]
    after = neighbours[1][:, rows]
    after = (keep.cumsum(0) - 1)[after.where(keep[after], rows)].T.flatten().cpu()
    starts = torch.arange(len(rows) + 1, device="cpu") * len(neighbours[1])
    graph = csr_array((torch.ones_like(after).numpy(), after.numpy(), starts.numpy()), shape=(len(rows),) * 2)
    count, labels = connected_components(graph, directed=False)
    if not 1 < count <= _MOST_PARTS:
        return [rows] if count else []
    return [rows[torch.as_tensor(labels == label, device=rows.device)] for label in range(count)]
