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
DEVICE_CHUNK = 5 * 2**20


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums over values of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def with_tensor_eps(tensors: Sequence[Any]) -> list[Any]:
    """The same arguments with eps as a tensor, which is how a registered operator takes it."""
    x = tensors[0]
    return [
        x.new_full(x.shape[:1], a, dtype=accumulator(x.dtype)) if type(a) is float else a for a in tensors
    ]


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
    function: Callable[..., Sequence[Tensor]],
    inputs: str,
    outputs: str,
    tensors: Sequence[Any],
    width: Callable[[int, int], int] | None = None,
) -> list[Tensor]:
    """Apply `function` to chunks of clouds and points in float32 or better, and join its results.

    `width(m, n)` is how many numbers the function holds for a point and a head, if that is not m.
    """
    x, p = tensors[0], tensors[2]
    (clouds, points, dim), (_, heads, neurons, _) = x.shape, p.shape
    budget, held = CPU_CHUNK if x.is_cpu else DEVICE_CHUNK, width(neurons, dim) if width else neurons
    # With fewer rows than the second number, reading p would cost more than the chunk does.
    rows = min(points, max(budget // (heads * held), min(neurons * dim // held, 128)))
    group = max(1, budget // (rows * heads * held))
    wide = accumulator(x.dtype)

    def widen(a: Any) -> Any:
        return a.to(wide) if isinstance(a, Tensor) and a.dtype not in (wide, torch.int64) else a

    def cut(a: Any, *where: slice) -> Any:
        return widen(a[where]) if isinstance(a, Tensor) else a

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
                parts = function(*(cut(a, c, b) if k in PER_POINT else whole for k, a, whole in chunk))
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
    if tensors[0].itemsize >= 4:
        return list(results)
    return [result.to(template(kind, tensors)[1]) for kind, result in zip(kinds, results, strict=True)]
