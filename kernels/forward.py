"""The maximum and the log-sum-exp over neurons.

Beyond its products, a score costs one max. Its index costs one select more: a program keeps the tile in which
each point peaked, and searches only that one, at the end. Log-sum-exp adds an exp2 and its scaling.
Of equal scores the lowest index wins, since only a strictly larger tile replaces the kept one.

When there are too few points to fill the card, programs share the neurons and `merge` joins their parts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hjtorch.kernels.scores import (
    INF,
    Side,
    fetch,
    larger,
    largest,
    own_tile,
    part_range,
    per_other,
    per_own,
    read_eps,
    score,
)


class Results(NamedTuple):
    value: Any  # [C, B, H]
    extra: Any  # The index, or the state of log-sum-exp.
    parts: Any  # [group, point, part, 3]: the top score, then its index or the mass, then the runner-up.
    eps: Any
    heads: Any
    count: Any  # Of parts.
    span: Any  # The neurons in a part.


class Screen(NamedTuple):
    """What bounds the error of a screening pass, and the points whose winner it could not prove."""

    count: Any  # [group]: how many points are unproved.
    points: Any  # [group, point]: their numbers.
    norms: Any  # [point, 2]: the length of each point, and of its float16 rounding error.
    largest_norms: Any  # [2]: the largest such lengths among the neurons.


@triton.jit
def _select_points(
    screen: Screen,
    group: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    rows: tl.constexpr,
    unproved: tl.constexpr,
) -> tl.tuple:
    """A tile of all the points or of the unproved ones: their numbers, which exist, and whether any does."""
    at = first + tl.arange(0, rows)
    if unproved:
        count = tl.load(screen.count + group)
        return tl.load(screen.points + group * size + at, at < count, other=0), at < count, first < count
    else:
        return at, at < size, first < size


@triton.jit
def _shift(top: tl.tensor) -> tl.tensor:
    return tl.where(top == -INF, 0, top)


@triton.jit
def _first(hit: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Where `hit` first holds along the axis, or 0."""
    size: tl.constexpr = hit.shape[axis]
    return tl.min(tl.where(hit, tl.expand_dims(tl.arange(0, size), 1 - axis), size), axis) % size


@triton.jit
def _finish(
    out: Results,
    group: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    top: tl.tensor,
    extra: tl.tensor,
    K: tl.constexpr,
) -> None:
    batch = group // out.heads
    where = (batch * size + at) * out.heads + group % out.heads
    if K.task == "lse":
        eps, _ = read_eps(out.eps, batch, K)
        mass = tl.where(extra == 0, 1, extra)  # If every neuron is ignored, each weight is exp(-inf) / 1.
        tl.store(out.extra + 2 * where, _shift(top), live)
        tl.store(out.extra + 2 * where + 1, mass, live)
        top += eps * tl.log(tl.where(top == INF, 1, mass))
    elif K.task != "max":
        tl.store(out.extra + where, extra, live)
    tl.store(out.value + where, top, live)


@triton.jit
def scan(
    points: Side, neurons: Side, out: Results, screen: Screen, K: tl.constexpr, unproved: tl.constexpr
) -> None:
    """Reduce one part of one head's neurons for a tile of points."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(points.size, K.own)
    part, head = program % out.count, program // out.count % out.heads
    tile, batch = program // out.count // out.heads % tiles, program // out.count // out.heads // tiles
    group = batch * out.heads + head
    at, live, wanted = _select_points(screen, group, tile * K.own, points.size, K.own, unproved)
    if unproved and not wanted:
        return
    own = own_tile(points, batch, 0, at, live, K, False)
    offsets = tl.arange(0, K.other)
    start, ragged, end = part_range(neurons, part, out.span, K, True)

    top = tl.full((K.own,), -INF, K.real)
    second, mass, peak = top, tl.zeros_like(top), tl.zeros((K.own,), start.dtype) + start
    kept, _ = tl.broadcast(per_own(top, K), per_other(offsets, K))
    if K.task == "lse":
        _, rate = read_eps(out.eps, batch, K)
    for masked in tl.static_range(0 if K.unmasked else 1, 2):
        for first in tl.range(
            ragged if masked else start,
            end if masked else ragged,
            K.other,
            num_stages=1 if masked and K.unmasked else None,
        ):
            other = fetch(neurons, batch, head, first, offsets, offsets < end - first, K, True, masked)
            s = score(own, other, points, neurons, group, K, False)
            if masked and K.method == "fma":
                s = tl.where(per_other(other.live, K), s, -INF)
            best = largest(s, K.axis)
            if K.task == "lse":
                shift = _shift(larger(top, best))
                mass = mass * tl.exp2((top - shift) * rate) + tl.sum(
                    tl.exp2((s - per_own(shift, K)) * rate), K.axis
                )
            elif K.task != "max":
                kept = tl.where(per_own(best > top, K), s, kept)
                peak = tl.where(best > top, first, peak)
                if K.task == "screen":
                    second = tl.maximum(second, tl.minimum(top, best))
            top = larger(top, best)

    extra = mass
    if K.task == "argmax" or K.task == "screen":
        slot = _first(kept == per_own(top, K), K.axis)
        extra = peak - start + slot
        if K.task == "screen":
            second = tl.maximum(
                second, tl.max(tl.where(per_other(offsets, K) == per_own(slot, K), -INF, kept), K.axis)
            )
    if out.count == 1 and K.task != "screen":
        _finish(out, group, at, live, points.size, top, extra, K)
    else:
        record = out.parts + ((group * points.size + at) * out.count + part) * 3
        tl.store(record, top, live)
        if K.task != "max":
            tl.store(record + 1, extra.to(K.real), live)
        if K.task == "screen":
            tl.store(record + 2, second, live)


@triton.jit
def _list_unproved(
    screen: Screen,
    points: Side,
    group: tl.tensor,
    batch: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    lead: tl.tensor,
    K: tl.constexpr,
) -> None:
    """List the points whose `lead` over the runner-up is within the error of two screened scores.

    With r the rounding errors, <x, p> - <x - r_x, p - r_p> is at most |r_x| |p| + (|x| + |r_x|) |r_p|.
    Tensor cores lose less than 2^-23 |x| |p| for each coordinate that they accumulate.
    """
    norms = screen.norms + 2 * (batch * points.data_stride + at)
    x, x_error = tl.load(norms, live), tl.load(norms + 1, live)
    p = tl.load(screen.largest_norms).to(tl.float32, bitcast=True)
    p_error = tl.load(screen.largest_norms + 1).to(tl.float32, bitcast=True)
    error = x_error * p + (x + x_error) * p_error + K.width * 2.0**-23 * x * p
    unproved = live & ~(lead > 2.002 * error)
    places = (
        tl.cumsum(unproved.to(tl.int32), 0)
        - 1
        + tl.atomic_add(screen.count + group, tl.sum(unproved.to(tl.int32)))
    )
    tl.store(screen.points + group * points.size + places, at, unproved)


@triton.jit
def merge(
    points: Side,
    out: Results,
    screen: Screen,
    K: tl.constexpr,
    unproved: tl.constexpr,
    rows: tl.constexpr,
    most: tl.constexpr,
) -> None:
    """Join up to `most` parts for each of `rows` points."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(points.size, rows)
    group = program // tiles
    at, live, wanted = _select_points(screen, group, program % tiles * rows, points.size, rows, unproved)
    if unproved and not wanted:
        return
    part = tl.arange(0, most)[None, :]
    records = out.parts + (group * points.size + at) * out.count * 3
    present = live[:, None] & (part < out.count)
    tops = tl.load(records[:, None] + 3 * part, present, other=-INF)
    top = largest(tops, 1)
    extra = top
    if K.task == "lse":
        _, rate = read_eps(out.eps, group // out.heads, K)
        masses = tl.load(records[:, None] + 3 * part + 1, present, other=0)
        extra = tl.sum(masses * tl.exp2((tops - _shift(top)[:, None]) * rate), 1)
    elif K.task != "max":
        winner = _first(tops == top[:, None], 1)
        extra = winner.to(tl.int64) * out.span + tl.load(records + 3 * winner + 1, live, other=0).to(tl.int64)
        if K.task == "screen":
            rivals = tl.max(tl.where(part == winner[:, None], -INF, tops), 1)
            second = tl.maximum(rivals, tl.load(records + 3 * winner + 2, live))
            _list_unproved(
                screen, points, group, group // out.heads, at, live & (top == top), top - second, K
            )
    _finish(out, group, at, live, points.size, top, extra, K)
