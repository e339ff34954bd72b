"""The seven shapes of tensor that occur in a layer's derivatives, and a loop over chunks of points.

A string of these letters describes a function's inputs or outputs. The sizes are those of `backend.py`.

    x [C, B, n]   t [C, B, N]   p [C, H, m, n]   h (theta) [C, H, m, N]   g (gamma) [C, H, m]   e (eps) [C]
    v (values, and whatever else is held per point and head) [C, B, H, ...]

Each function takes x, t, p, theta and gamma first. An output of kind x, t or v belongs to one point; any
other is a sum over the points.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

INPUTS = "xtphge"
PER_POINT = "xtv"

# Scores in a chunk. A CPU wants them in its cache; a GPU wants enough work to hide each launch.
CPU_CHUNK = 2**18
DEVICE_CHUNK = 2**21


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums over values of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def select(kinds: str, needs: Sequence[bool]) -> str:
    return "".join(compress(kinds, needs))


def spread(results: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Any, ...]:
    """One entry for each of `needs`: the next result where it is set, and None elsewhere."""
    remaining = iter(results)
    return tuple([next(remaining) if need else None for need in needs])


def template(kind: str, tensors: Sequence[Any]) -> tuple[Sequence[int], torch.dtype]:
    """The shape and dtype of an output of this kind."""
    if kind == "v":
        x, p = tensors[0], tensors[2]
        return (*x.shape[:2], p.shape[1]), x.dtype
    like = tensors[INPUTS.index(kind)]
    return like.shape, like.dtype


def sweep(
    function: Callable[..., Sequence[Tensor]], inputs: str, outputs: str, tensors: Sequence[Any]
) -> list[Tensor]:
    """Apply `function` to chunks of clouds and points in float32 or better, and join its results."""
    x, p = tensors[0], tensors[2]
    (clouds, points, dim), (_, heads, neurons, _) = x.shape, p.shape
    budget = CPU_CHUNK if x.is_cpu else DEVICE_CHUNK
    # With fewer rows than this, reading p would cost more than the scores do.
    rows = min(points, max(budget // (heads * neurons), min(dim, 128)))
    group = max(1, budget // (rows * heads * neurons))
    wide = accumulator(x.dtype)

    def widen(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or tensor.dtype is wide else tensor.to(wide)

    def cut(tensor: Tensor | None, *where: slice) -> Tensor | None:
        return None if tensor is None else widen(tensor[where])

    results: list[Tensor] = []
    autocast = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if autocast else nullcontext():
        if rows == points and group >= clouds:
            return [part.contiguous() for part in function(*map(widen, tensors))]
        for first in range(0, clouds, group):
            c = slice(first, first + group)
            shared = [None if k in PER_POINT else cut(a, c) for k, a in zip(inputs, tensors, strict=True)]
            for start in range(0, points, rows):
                b = slice(start, start + rows)
                chunk = zip(inputs, tensors, shared, strict=True)
                parts = function(*(cut(a, c, b) if k in PER_POINT else held for k, a, held in chunk))
                if not results:
                    results = [
                        part.new_empty(clouds, points, *part.shape[2:])
                        if kind in PER_POINT
                        else part.new_zeros(clouds, *part.shape[1:])
                        for kind, part in zip(outputs, parts, strict=True)
                    ]
                for kind, result, part in zip(outputs, results, parts, strict=True):
                    if kind in PER_POINT:
                        result[c, b].copy_(part)
                    else:
                        result[c].add_(part)
    return results


def narrow(results: Sequence[Tensor], kinds: str, tensors: Sequence[Any]) -> list[Tensor]:
    """The results of `sweep` in the dtypes of their kinds."""
    return [result.to(template(kind, tensors)[1]) for kind, result in zip(kinds, results, strict=True)]
