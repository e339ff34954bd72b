"""The memory budget for temporary tensors, and the loop that keeps to it by taking the points in chunks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hjtorch._torch_private import exporting

# The most bytes in one temporary tensor. On a GPU, that is enough work to hide the cost of a launch.
MEMORY_BUDGET = 20 * 2**20
# A single pass over the points on a CPU is fastest in smaller chunks, which stay in its cache.
CPU_CACHE = 2**20


def budget(like: Tensor, *, iterative: bool = False) -> int:
    """How many numbers a temporary tensor may hold, on the device of `like` and in its dtype or float32.

    An `iterative` method pays Python's cost for each chunk in every iteration, so it takes the whole budget
    on a CPU too.
    """
    return (CPU_CACHE if like.is_cpu and not iterative else MEMORY_BUDGET) // max(like.itemsize, 4)


def chunks(rows: Tensor, width: int, *, iterative: bool = False) -> list[slice]:
    """Slices of `rows` that fit the budget if each row needs `width` numbers. There is at least one."""
    size = max(1, budget(rows, iterative=iterative) // max(width, 1))
    return [slice(start, start + size) for start in range(0, max(len(rows), 1), size)]


def map_chunks(
    function: Callable[..., Any], rows: Tensor, *others: Tensor, width: int, iterative: bool = False
) -> Any:
    """function(rows, *others), computed chunk by chunk. It returns a tensor or a tuple, row for row.

    Each of `others` has as many rows as `rows`, or has one row that all chunks share.
    """
    # An exported graph has no loop, so that it can take any number of points.
    if exporting() or rows.shape[0] * width <= budget(rows, iterative=iterative):
        return function(rows, *others)
    slices = chunks(rows, width, iterative=iterative)
    parts = [function(rows[at], *(a if len(a) == 1 else a[at] for a in others)) for at in slices]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))
