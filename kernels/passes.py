"""The launches that make up each pass. Every function here fills in a call's schedule and its results."""

import math
from collections.abc import Sequence

import torch
from triton import cdiv

from hjtorch.kernels import backward, forward, plan, winners
from hjtorch.kernels.call import NO_SCREEN, Call, row_tile
from hjtorch.kernels.forward import Screen
from hjtorch.kernels.plan import Plan, cut
from hjtorch.kernels.schedule import Buffer


def _scan(call: Call, K: Plan, value: Buffer, extra: Buffer, screen: Screen = NO_SCREEN) -> None:
    """Reduce over the neurons into `value` and `extra`. After a screen, only the unproved points are done."""
    unproved = screen is not NO_SCREEN and K.task != "screen"
    tiles = call.groups * cdiv(call.size, K.own)
    active = cdiv(tiles, 16) if unproved else tiles
    # A part must take longer than the launch of the kernel that merges it.
    least = (
        256 if K.method == "fma" else max(K.other if call.family == "few" else 256, 2**15 // max(call.n, 32))
    )
    span, count = cut(active, min(call.slots(K), 1024 * active), call.m, K.other, least)
    merged = count > 1 or K.task == "screen"
    if merged and span > 2**24:  # An index within a part is kept as a float32.
        span, count = 2**24, cdiv(call.m, 2**24)
    parts = call.scratch(call.real, call.groups, call.size, count, 3) if merged else Buffer(call.real)
    out = forward.Results(value, extra, parts, call.inputs[5], call.heads, count, span)
    call.add_tiled(forward.scan, tiles * count, (call.points, call.neurons, out, screen), K, unproved)
    if merged:
        rows, most = (32, 32) if count <= 32 else (2, 1024)
        programs = call.groups * cdiv(call.size, rows)
        call.add(forward.merge, programs, (call.points, out, screen), (K, unproved, rows, most), warps=8)


def _screen(call: Call, value: Buffer, index: Buffer) -> None:
    """Find the winners from the high halves alone, redo the unproved points, and rescore in float32."""
    screen = Screen(
        count=call.scratch(torch.int32, call.groups, zeroed=True),
        points=call.scratch(torch.int64, call.groups, call.size),
        norms=call.scratch(torch.float32, call.batches, call.size, 2),
        largest_norms=call.scratch(torch.int32, 2, zeroed=True),
    )
    call.split_halves(screen)
    _scan(call, call.plan("screen", tf32=True), value, index, screen)
    # A narrow tile leaves registers for the numbers of the unproved points.
    _scan(call, call.plan("argmax", 64), value, index, screen)
    rows, depth = row_tile(call.n)
    arguments = (call.points, call.neurons, index, value, call.heads)
    call.add(
        winners.rescore, call.groups * cdiv(call.size, rows), arguments, (call.n, call.times, rows, depth)
    )


def max_plus(call: Call, shape: Sequence[int], indexed: bool, tf32: bool) -> None:
    """The value and, if `indexed`, the index. With `tf32` the high halves are trusted."""
    split = call.family == "halves" and not call.divided
    value = call.new(call.dtype, shape)
    index = call.new(torch.int64, shape) if indexed else None
    call.results = [value, index]
    if split and not tf32 and plan.screens(call.size, call.m, call.n):
        _screen(call, value, index or call.scratch(torch.int64, *shape))
    else:
        call.prepare()
        K = call.plan("argmax" if indexed else "max", call.m, tf32=split and tf32)
        _scan(call, K, value, index or Buffer(torch.int64))


def log_sum_exp(call: Call, shape: Sequence[int], stateful: bool) -> None:
    """The value and, if `stateful`, the state. The sixth operand is eps."""
    call.prepare()
    value = call.new(call.dtype, shape)
    state = call.new(call.real, (*shape, 2)) if stateful else call.scratch(call.real, *shape, 2)
    call.results = [value, state if stateful else None]
    _scan(call, call.plan("lse", call.m), value, state)


def _gradient_shapes(call: Call) -> list[tuple[int, ...]]:
    points, neurons = (call.batches, call.size), (call.batches, call.heads, call.m)
    return [
        (*points, call.n),
        (*points, call.times),
        (*neurons, call.n),
        (*neurons, call.times),
        neurons,
        points,
    ]


def max_plus_backward(call: Call, needs: Sequence[bool]) -> None:
    """Gradients of x, t, p, theta and gamma. The last operands are the value's gradient and the index."""
    # A few neurons may win most points, so small sums are kept in float64, and in several copies.
    room = 2**21 // (call.groups * call.m * (call.n + call.times + 1))
    copies = max(1, min(room // 8, call.size // 4096, 32))
    shapes, targets = _gradient_shapes(call), []
    for i, need in enumerate(needs):
        direct = i >= 2 and not room
        result = call.new(call.real if direct else call.inputs[i].dtype, shapes[i], direct) if need else None
        call.results.append(result)
        summed = need and i >= 2 and room
        targets.append(
            call.scratch(torch.float64, copies, *shapes[i], zeroed=True)
            if summed
            else result or Buffer(call.real)
        )
    rows, depth = row_tile(call.n)
    arguments = (
        call.points,
        call.neurons,
        *call.inputs[5:],
        winners.Gradients._make((*targets, copies, call.batches)),
        call.heads,
    )
    programs = call.batches * cdiv(call.size, rows) * cdiv(call.n, depth)
    call.add(winners.gradients, programs, arguments, (call.n, call.times, *needs, rows, depth))
    for result, target, shape in zip(call.results, targets, shapes, strict=False):
        if result and result is not target:
            call.total(target, result, 1, copies, math.prod(shape))


def log_sum_exp_backward(call: Call, needs: Sequence[bool], store: bool) -> None:
    """Gradients of x, t, p, theta and gamma, and each point's share of that of eps, all in the accumulators'
    dtype. The last operands are eps, the state and the gain."""
    call.prepare(store)
    shapes = _gradient_shapes(call)
    call.results = [
        call.new(call.real, shape) if need else None for shape, need in zip(shapes, needs, strict=True)
    ]
    weights = backward.Weights._make((*call.inputs[5:], call.heads))
    for flipped, chosen in (False, (0, 1, 5)), (True, (2, 3, 4)):
        results = [call.results[i] for i in chosen]
        if not any(results):
            continue
        groups, size, other_size = (
            (call.groups, call.m, call.size) if flipped else (call.batches, call.size, call.m)
        )
        K = call.plan("gradient", 256 if flipped else call.m)
        programs = groups * cdiv(size, K.own) * (cdiv(call.n, K.depth) if results[0] else 1)
        span, count = cut(programs, call.slots(K), other_size, K.other, 256)
        sizes = [math.prod(shapes[i]) // groups for i in chosen]
        sheets = [
            call.scratch(call.real, groups, count, length)
            if result and count > 1
            else result or Buffer(call.real)
            for result, length in zip(results, sizes, strict=True)
        ]
        summands = call.summands(flipped and bool(results[0]))
        arguments = (
            call.points,
            call.neurons,
            *summands,
            weights,
            backward.Sums._make((*sheets, count, span)),
        )
        call.add_tiled(backward.gradients, programs * count, arguments, K, flipped, *map(bool, results))
        for result, sheet, length in zip(results, sheets, sizes, strict=True):
            if result and count > 1:
                call.total(sheet, result, groups, count, length)
