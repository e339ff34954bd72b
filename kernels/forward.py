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
    hold,
    larger,
    largest,
    mine,
    score,
    share,
    temperature,
    theirs,
)


class Results(NamedTuple):
    value: Any  # [C, B, H]
    extra: Any  # the index, or the state of log-sum-exp
    parts: Any  # [group, point, part, 3]: the top score; its index or the mass; the runner-up
    eps: Any
    heads: Any
    count: Any  # of parts
    span: Any  # neurons in a part


class Doubts(NamedTuple):
    """The points whose winner a screening pass could not prove."""

    count: Any  # [group]
    points: Any  # [group, point]
    norms: Any  # [point, 2]: the length of each point, and of its float16 rounding error
    ceilings: Any  # [2]: the largest such lengths among the neurons


@triton.jit
def _select(
    doubts: Doubts,
    group: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    rows: tl.constexpr,
    listed: tl.constexpr,
) -> tl.tuple:
    """A tile of points, from all or from the doubtful: their numbers, which exist, and whether any does."""
    at = first + tl.arange(0, rows)
    if listed:
        count = tl.load(doubts.count + group)
        return tl.load(doubts.points + group * size + at, at < count, other=0), at < count, first < count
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
    aux: tl.tensor,
    K: tl.constexpr,
) -> None:
    cloud = group // out.heads
    where = (cloud * size + at) * out.heads + group % out.heads
    if K.task == "lse":
        eps, _ = temperature(out.eps, cloud, K)
        mass = tl.where(aux == 0, 1, aux)  # no live neuron: every weight is then exp(-inf) / 1
        tl.store(out.extra + 2 * where, _shift(top), live)
        tl.store(out.extra + 2 * where + 1, mass, live)
        top += eps * tl.log(tl.where(top == INF, 1, mass))
    elif K.task != "max":
        tl.store(out.extra + where, aux, live)
    tl.store(out.value + where, top, live)


@triton.jit
def scan(
    points: Side, neurons: Side, out: Results, doubts: Doubts, K: tl.constexpr, listed: tl.constexpr
) -> None:
    """Reduce one part of one head's neurons for a tile of points."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(points.size, K.own)
    part, head = program % out.count, program // out.count % out.heads
    tile, cloud = program // out.count // out.heads % tiles, program // out.count // out.heads // tiles
    group = cloud * out.heads + head
    at, live, wanted = _select(doubts, group, tile * K.own, points.size, K.own, listed)
    if listed and not wanted:
        return
    own = hold(points, cloud, 0, at, live, K, False)
    offsets = tl.arange(0, K.other)
    start, ragged, end = share(neurons, part, out.span, K, True)

    top = tl.full((K.own,), -INF, K.real)
    second, mass, peak = top, tl.zeros_like(top), tl.zeros((K.own,), start.dtype) + start
    kept, _ = tl.broadcast(mine(top, K), theirs(offsets, K))
    if K.task == "lse":
        _, rate = temperature(out.eps, cloud, K)
    for masked in tl.static_range(0 if K.peeled else 1, 2):
        for first in tl.range(
            ragged if masked else start,
            end if masked else ragged,
            K.other,
            num_stages=1 if masked and K.peeled else None,
        ):
            other = fetch(neurons, cloud, head, first, offsets, offsets < end - first, K, True, masked)
            s = score(own, other, points, neurons, group, K, False)
            if masked and K.method == "fma":
                s = tl.where(theirs(other.live, K), s, -INF)
            best = largest(s, K.axis)
            if K.task == "lse":
                shift = _shift(larger(top, best))
                mass = mass * tl.exp2((top - shift) * rate) + tl.sum(
                    tl.exp2((s - mine(shift, K)) * rate), K.axis
                )
            elif K.task != "max":
                kept = tl.where(mine(best > top, K), s, kept)
                peak = tl.where(best > top, first, peak)
                if K.task == "screen":
                    second = tl.maximum(second, tl.minimum(top, best))
            top = larger(top, best)

    aux = mass
    if K.task == "argmax" or K.task == "screen":
        slot = _first(kept == mine(top, K), K.axis)
        aux = peak - start + slot
        if K.task == "screen":
            second = tl.maximum(
                second, tl.max(tl.where(theirs(offsets, K) == mine(slot, K), -INF, kept), K.axis)
            )
    if out.count == 1 and K.task != "screen":
        _finish(out, group, at, live, points.size, top, aux, K)
    else:
        record = out.parts + ((group * points.size + at) * out.count + part) * 3
        tl.store(record, top, live)
        if K.task != "max":
            tl.store(record + 1, aux.to(K.real), live)
        if K.task == "screen":
            tl.store(record + 2, second, live)


@triton.jit
def _doubt(
    doubts: Doubts,
    points: Side,
    group: tl.tensor,
    cloud: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    lead: tl.tensor,
    K: tl.constexpr,
) -> None:
    """List the points whose `lead` over the runner-up is within the error of two screened scores.

    With r the rounding errors, <x, p> - <x - r_x, p - r_p> is at most |r_x| |p| + (|x| + |r_x|) |r_p|.
    Tensor cores lose less than 2^-23 |x| |p| for each coordinate that they accumulate.
    """
    norms = doubts.norms + 2 * (cloud * points.data_rows + at)
    x, x_error = tl.load(norms, live), tl.load(norms + 1, live)
    p = tl.load(doubts.ceilings).to(tl.float32, bitcast=True)
    p_error = tl.load(doubts.ceilings + 1).to(tl.float32, bitcast=True)
    error = x_error * p + (x + x_error) * p_error + K.width * 2.0**-23 * x * p
    doubtful = live & ~(lead > 2.002 * error)
    places = (
        tl.cumsum(doubtful.to(tl.int32), 0)
        - 1
        + tl.atomic_add(doubts.count + group, tl.sum(doubtful.to(tl.int32)))
    )
    tl.store(doubts.points + group * points.size + places, at, doubtful)


@triton.jit
def merge(
    points: Side,
    out: Results,
    doubts: Doubts,
    K: tl.constexpr,
    listed: tl.constexpr,
    rows: tl.constexpr,
    most: tl.constexpr,
) -> None:
    """Join up to `most` parts for each of `rows` points."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(points.size, rows)
    group = program // tiles
    at, live, wanted = _select(doubts, group, program % tiles * rows, points.size, rows, listed)
    if listed and not wanted:
        return
    part = tl.arange(0, most)[None, :]
    records = out.parts + (group * points.size + at) * out.count * 3
    present = live[:, None] & (part < out.count)
    tops = tl.load(records[:, None] + 3 * part, present, other=-INF)
    top = largest(tops, 1)
    aux = top
    if K.task == "lse":
        _, rate = temperature(out.eps, group // out.heads, K)
        masses = tl.load(records[:, None] + 3 * part + 1, present, other=0)
        aux = tl.sum(masses * tl.exp2((tops - _shift(top)[:, None]) * rate), 1)
    elif K.task != "max":
        winner = _first(tops == top[:, None], 1)
        aux = winner.to(tl.int64) * out.span + tl.load(records + 3 * winner + 1, live, other=0).to(tl.int64)
        if K.task == "screen":
            rivals = tl.max(tl.where(part == winner[:, None], -INF, tops), 1)
            second = tl.maximum(rivals, tl.load(records + 3 * winner + 2, live))
            _doubt(doubts, points, group, group // out.heads, at, live & (top == top), top - second, K)
    _finish(out, group, at, live, points.size, top, aux, K)
