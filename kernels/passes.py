"""The launches that make up each pass. Every function here fills in a problem's schedule and its results."""

import math
from collections.abc import Sequence

import torch
from triton import cdiv

from hjtorch.kernels import backward, forward, plan, winners
from hjtorch.kernels.forward import Doubts
from hjtorch.kernels.plan import Plan, shares
from hjtorch.kernels.problem import NO_DOUBTS, Problem, row_tile
from hjtorch.kernels.schedule import Buffer


def _scan(job: Problem, K: Plan, value: Buffer, extra: Buffer, doubts: Doubts = NO_DOUBTS) -> None:
    """Reduce over the neurons into `value` and `extra`. After a screen, only the doubtful points are done."""
    listed = doubts is not NO_DOUBTS and K.task != "screen"
    tiles = job.groups * cdiv(job.size, K.own)
    busy = cdiv(tiles, 16) if listed else tiles
    # A part must outlast the launch of the kernel that merges it.
    least = (
        256 if K.method == "fma" else max(K.other if job.family == "few" else 256, 2**15 // max(job.n, 32))
    )
    span, count = shares(busy, min(job.wanted(K), 1024 * busy), job.m, K.other, least)
    merged = count > 1 or K.task == "screen"
    if merged and span > 2**24:  # a part's index is kept as a float
        span, count = 2**24, cdiv(job.m, 2**24)
    parts = job.scratch(job.real, job.groups, job.size, count, 3) if merged else Buffer(job.real)
    out = forward.Results(value, extra, parts, job.inputs[5], job.heads, count, span)
    job.add_tiled(forward.scan, tiles * count, (job.points, job.neurons, out, doubts), K, listed)
    if merged:
        rows, most = (32, 32) if count <= 32 else (2, 1024)
        programs = job.groups * cdiv(job.size, rows)
        job.add(forward.merge, programs, (job.points, out, doubts), (K, listed, rows, most), warps=8)


def _screen(job: Problem, value: Buffer, index: Buffer) -> None:
    """Find the winners from the high planes alone, redo the points left in doubt, and rescore in float32."""
    doubts = Doubts(
        count=job.scratch(torch.int32, job.groups, zeroed=True),
        points=job.scratch(torch.int64, job.groups, job.size),
        norms=job.scratch(torch.float32, job.clouds, job.size, 2),
        ceilings=job.scratch(torch.int32, 2, zeroed=True),
    )
    job.split_planes(doubts)
    _scan(job, job.plan("screen", rough=True), value, index, doubts)
    _scan(job, job.plan("argmax", 64), value, index, doubts)  # narrow, to leave registers for the list
    rows, depth = row_tile(job.n)
    arguments = (job.points, job.neurons, index, value, job.heads)
    job.add(winners.rescore, job.groups * cdiv(job.size, rows), arguments, (job.n, job.times, rows, depth))


def max_plus(job: Problem, shape: Sequence[int], indexed: bool, tf32: bool) -> None:
    """The value and, if `indexed`, the index. With `tf32` the high planes are trusted."""
    planes = job.family == "planes" and not job.divided
    value = job.new(job.dtype, shape)
    index = job.new(torch.int64, shape) if indexed else None
    job.results = [value, index]
    if planes and not tf32 and plan.screens(job.size, job.m, job.n):
        _screen(job, value, index or job.scratch(torch.int64, *shape))
    else:
        job.prepare()
        K = job.plan("argmax" if indexed else "max", job.m, rough=planes and tf32)
        _scan(job, K, value, index or Buffer(torch.int64))


def log_sum_exp(job: Problem, shape: Sequence[int], stateful: bool) -> None:
    """The value and, if `stateful`, the state. The sixth operand is eps."""
    job.prepare()
    value = job.new(job.dtype, shape)
    state = job.new(job.real, (*shape, 2)) if stateful else job.scratch(job.real, *shape, 2)
    job.results = [value, state if stateful else None]
    _scan(job, job.plan("lse", job.m), value, state)


def _gradient_shapes(job: Problem) -> list[tuple[int, ...]]:
    points, neurons = (job.clouds, job.size), (job.clouds, job.heads, job.m)
    return [(*points, job.n), (*points, job.times), (*neurons, job.n), (*neurons, job.times), neurons, points]


def max_plus_backward(job: Problem, needs: Sequence[bool]) -> None:
    """Gradients of x, t, p, theta and gamma. The last operands are the value's gradient and the index."""
    # A few neurons may win most points, so small sums are kept in float64, and in several copies.
    room = 2**21 // (job.groups * job.m * (job.n + job.times + 1))
    copies = max(1, min(room // 8, job.size // 4096, 32))
    shapes, targets = _gradient_shapes(job), []
    for i, need in enumerate(needs):
        direct = i >= 2 and not room
        result = job.new(job.real if direct else job.inputs[i].dtype, shapes[i], direct) if need else None
        job.results.append(result)
        summed = need and i >= 2 and room
        targets.append(
            job.scratch(torch.float64, copies, *shapes[i], zeroed=True)
            if summed
            else result or Buffer(job.real)
        )
    rows, depth = row_tile(job.n)
    arguments = (
        job.points,
        job.neurons,
        *job.inputs[5:],
        winners.Routes._make((*targets, copies, job.clouds)),
        job.heads,
    )
    programs = job.clouds * cdiv(job.size, rows) * cdiv(job.n, depth)
    job.add(winners.route, programs, arguments, (job.n, job.times, *needs, rows, depth))
    for result, target, shape in zip(job.results, targets, shapes, strict=False):
        if result and result is not target:
            job.total(target, result, 1, copies, math.prod(shape))


def log_sum_exp_backward(job: Problem, needs: Sequence[bool], store: bool) -> None:
    """Gradients of x, t, p, theta and gamma, and each point's share of that of eps, all in the accumulators'
    dtype. The last operands are eps, the state and the gain."""
    job.prepare(store)
    shapes = _gradient_shapes(job)
    job.results = [
        job.new(job.real, shape) if need else None for shape, need in zip(shapes, needs, strict=True)
    ]
    weights = backward.Weights._make((*job.inputs[5:], job.heads))
    for flipped, chosen in (False, (0, 1, 5)), (True, (2, 3, 4)):
        results = [job.results[i] for i in chosen]
        if not any(results):
            continue
        groups, size, walked = (job.groups, job.m, job.size) if flipped else (job.clouds, job.size, job.m)
        K = job.plan("gradient", 256 if flipped else job.m)
        programs = groups * cdiv(size, K.own) * (cdiv(job.n, K.depth) if results[0] else 1)
        span, count = shares(programs, job.wanted(K), walked, K.other, 256)
        sizes = [math.prod(shapes[i]) // groups for i in chosen]
        sheets = [
            job.scratch(job.real, groups, count, length)
            if result and count > 1
            else result or Buffer(job.real)
            for result, length in zip(results, sizes, strict=True)
        ]
        summands = job.summands(flipped and bool(results[0]))
        arguments = (job.points, job.neurons, *summands, weights, backward.Sums._make((*sheets, count, span)))
        job.add_tiled(backward.gradients, programs * count, arguments, K, flipped, *map(bool, results))
        for result, sheet, length in zip(results, sheets, sizes, strict=True):
            if result and count > 1:
                job.total(sheet, result, groups, count, length)
