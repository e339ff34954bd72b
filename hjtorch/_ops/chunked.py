"""Running a formula of `formulas.py`, or any derivative of one, on chunks of points, to bound its memory."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import CPU_CACHE, MEMORY_BUDGET
from hjtorch._ops import formulas
from hjtorch._ops.inputs import PER_POINT, Inputs, Sizes, accumulator
from hjtorch._precision import full_precision

# The most scores in a chunk, at four bytes each.
CPU_CHUNK = CPU_CACHE // 4
GPU_CHUNK = MEMORY_BUDGET // 4


class Program(NamedTuple):
    """A formula, with the kinds of its tensors and results as `Sizes.layout` takes them (None if absent)."""

    formula: Callable[..., Sequence[Any]]  # Takes the inputs, then the other tensors.
    kinds: Sequence[Any]
    result_kinds: Sequence[Any]
    width: Callable[[int, int], int] | None = None  # Numbers held for a point and head, from m and n; or m.


def where(flags: Sequence[bool], kinds: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([kind if flag else None for kind, flag in zip(kinds, flags, strict=True)])


def step(name: str, flags: Sequence[bool]) -> str:
    """One part of a program's name."""
    return f"{name} {''.join(['01'[flag] for flag in flags])}"


@cache
def program(name: str) -> Program:
    """The program of this name. Programs have names so that a compiled graph can hold them.

    A name is a formula, then a step for each derivative taken of it. In "hessian_product 1010100/reverse
    10000000000000", the first flags choose the formula's results, and the last the tensors to differentiate.
    """
    earlier, _, last = name.rpartition("/")
    word, _, digits = last.partition(" ")
    flags, names = [digit == "1" for digit in digits], Inputs._fields
    if word == "laplacian":
        return Program(formulas.laplacian, names, ["value"], max)
    if word == "winners_change":
        return Program(formulas.winners_change, (*names, "value", *names), ["value"], formulas.winners_width)
    if word == "hessian_product":
        kinds: Sequence[Any] = *names, "value", "state", *names
        return Program(partial(formulas.hessian_product, flags), kinds, where(flags, (*names, "value")))
    formula, kinds, result_kinds, width = program(earlier)
    if word == "reverse":
        return Program(partial(_reverse, formula, flags), (*kinds, *result_kinds), where(flags, kinds), width)
    return Program(partial(_forward, formula, flags), (*kinds, *compress(kinds, flags)), result_kinds, width)


def lay_out(tensors: Sequence[Any], kinds: Sequence[Any], sizes: Sizes) -> list[Any]:
    """The tensors with every axis present, as the formulas take them."""
    pairs = zip(tensors, kinds, strict=True)
    return [a.reshape(sizes.layout(kind)) if isinstance(a, Tensor) else a for a, kind in pairs]


def run(program: Program, sizes: Sizes, inputs: Inputs, *more: Any) -> list[Any]:
    """The program's results, computed in float32 or better, in the shapes and dtypes of their kinds."""
    x, device = inputs.x, inputs.x.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    no_autocast = torch.autocast(device, enabled=False) if autocast else nullcontext()
    with torch.no_grad(), full_precision(), no_autocast:
        results = _run_chunks(program, sizes, lay_out((*inputs, *more), program.kinds, sizes))
        for k, kind in enumerate(program.result_kinds):
            if kind:
                like, result = x if kind == "value" else getattr(inputs, kind), results[k]
                if like.itemsize < 4 and result.is_floating_point():
                    result = result.to(like.dtype)
                # Detached, because autograd would not let the caller change a view in place.
                results[k] = result.contiguous().view(sizes.shape if kind == "value" else like.shape).detach()
    return results


def _run_chunks(program: Program, sizes: Sizes, tensors: Sequence[Any]) -> list[Any]:
    x, (batches, points, heads, neurons, dim, *_) = tensors[0], sizes
    budget, wide = CPU_CHUNK if x.is_cpu else GPU_CHUNK, accumulator(x.dtype)
    width = program.width(neurons, dim) if program.width else neurons
    # A chunk has at least so many points that reading p does not take longer than the rest of its work.
    rows = min(points, max(budget // (heads * width), min(neurons * dim // width, 128)))
    group = max(1, budget // (rows * heads * width))

    def cut(a: Any, *slices: slice) -> Any:
        if not isinstance(a, Tensor):
            return a
        a = a[slices] if slices else a
        a = a.detach() if a.requires_grad else a
        return a if a.dtype is wide or a.dtype is torch.int64 else a.to(wide)

    def compute(chunk: list[Any]) -> list[Any]:
        return list(program.formula(Inputs(*chunk[:6]), *chunk[6:]))

    if rows == points and group >= batches:
        return compute([cut(a) for a in tensors])
    results: list[Any] = []
    for first in range(0, batches, group):
        c = slice(first, first + group)
        shared = [None if k in PER_POINT else cut(a, c) for k, a in zip(program.kinds, tensors, strict=True)]
        for start in range(0, points, rows):
            b, sources = slice(start, start + rows), zip(program.kinds, tensors, shared, strict=True)
            parts = compute([cut(a, c, b) if kind in PER_POINT else whole for kind, a, whole in sources])
            results = results or [
                kind and (part.new_empty if kind in PER_POINT else part.new_zeros)(sizes.layout(kind))
                for kind, part in zip(program.result_kinds, parts, strict=True)
            ]
            for kind, result, part in zip(program.result_kinds, results, parts, strict=True):
                if kind in PER_POINT:
                    result[c, b].copy_(part)
                elif kind:
                    result[c].add_(part)
    return results


def _record(formula: Callable, flags: Sequence[bool], tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The formula's results, and the flagged tensors as nodes of their own in its graph."""
    tensors = [
        (a.view_as(a) if a.requires_grad else a.detach().requires_grad_()) if flag else a
        for a, flag in zip(tensors, flags, strict=False)
    ]
    return formula(Inputs(*tensors[:6]), *tensors[6:]), list(where(flags, tensors))


def _gradients(
    results: Sequence[Any], sources: Sequence[Any], grads: Sequence[Any], again: bool
) -> list[Any]:
    """torch.autograd.grad, where any entry may be None. With `again`, it is recorded."""
    pairs = [(a, g) for a, g in zip(results, grads, strict=True) if g is not None and a.requires_grad]
    if not pairs:
        return [a if a is None else torch.zeros_like(a) for a in sources]
    (results, grads), present = zip(*pairs, strict=True), [a for a in sources if a is not None]
    found = iter(torch.autograd.grad(results, present, grads, create_graph=again, materialize_grads=True))
    return [a if a is None else next(found) for a in sources]


def _reverse(formula: Callable, flags: Sequence[bool], inputs: Inputs, *more: Any) -> list[Any]:
    """The gradients of the flagged tensors. After the formula's own tensors come those of its results."""
    tensors, again = inputs + more, torch.is_grad_enabled()
    with torch.inference_mode(False):  # Inside a registered operator, enable_grad alone would not record.
        return _gradients(*_record(formula, flags, tensors), tensors[len(flags) :], again)


def _forward(formula: Callable, flags: Sequence[bool], inputs: Inputs, *more: Any) -> list[Any]:
    """The tangents of the results. After the formula's own tensors come the tangents of the flagged ones.

    This transposes the reverse derivative, because forward mode cannot be nested inside the caller's.
    """
    tensors, again = inputs + more, torch.is_grad_enabled()
    with torch.inference_mode(False):
        results, sources = _record(formula, flags, tensors)
        grads = [a if a is None else torch.zeros_like(a, requires_grad=True) for a in results]
        gradients = _gradients(results, list(compress(sources, flags)), grads, True)
        return _gradients(gradients, grads, tensors[len(flags) :], again)
