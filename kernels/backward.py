"""The gradients of log-sum-exp: sums of the other side's rows, under weights that are rebuilt tile by tile.

One launch serves the points and a flipped one the neurons. No atomics are used, so results repeat bitwise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hjtorch.kernels.scores import (
    INF,
    INTERPRETED,
    Side,
    Tile,
    fetch,
    hold,
    mine,
    read,
    read_block,
    score,
    share,
    temperature,
    theirs,
)


class Weights(NamedTuple):
    """A neuron's weight at a point is gain * exp((score - shift) / eps)."""

    state: Any  # [C, B, H, 2]: the shift and the mass
    gain: Any  # [C, B, H]: the value's gradient over the mass
    eps: Any
    heads: Any


class Sums(NamedTuple):
    """The own side's gradients, with a sheet for each part of the other side."""

    data: Any  # of x or p
    time: Any  # of t or theta
    rest: Any  # of eps (each point's share) or gamma
    count: Any  # of parts
    span: Any


@triton.jit
def _weights(
    weights: Weights, points: Side, tile: Tile, cloud: tl.tensor, head: tl.tensor, masked: tl.constexpr
) -> tl.tuple:
    where = (cloud * points.size + tile.at) * weights.heads + head
    shift = read(weights.state + 2 * where, tile.live, masked)
    if masked:
        shift = tl.where(tile.live, shift, INF)
    return (
        shift,
        read(weights.state + 2 * where + 1, tile.live, masked),
        read(weights.gain + where, tile.live, masked),
    )


@triton.jit
def _weigh(w: tl.tensor, rows: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + w @ rows, as accurately as the rows deserve."""
    if INTERPRETED or rows.dtype == tl.float64:
        return tl.dot(w, rows.to(w.dtype), total, out_dtype=w.dtype)
    elif rows.dtype == tl.bfloat16:
        return tl.dot(w.to(tl.bfloat16), rows, total)
    else:  # float16 would flush small weights to zero
        return tl.dot(
            w, rows.to(tl.float32), total, input_precision="bf16x6" if rows.dtype == tl.float32 else "bf16x3"
        )


@triton.jit
def gradients(
    points: Side,
    neurons: Side,
    weights: Weights,
    out: Sums,
    K: tl.constexpr,
    flipped: tl.constexpr,
    with_data: tl.constexpr,
    with_rest: tl.constexpr,
) -> None:
    """Gradients of a tile of the own side, in `depth` of its coordinates, from one part of the other side."""
    home, away = (neurons, points) if flipped else (points, neurons)
    blocks: tl.constexpr = (K.n + K.depth - 1) // K.depth if with_data else 1
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(home.size, K.own)
    column, at = program % blocks * K.depth, program // blocks % tiles * K.own + tl.arange(0, K.own)
    sheet = program // blocks // tiles
    part, group = sheet % out.count, sheet // out.count
    # A neuron belongs to one head; a point collects from all of them.
    cloud, first_head = (group // weights.heads, group % weights.heads) if flipped else (group, group * 0)
    own = hold(home, cloud, first_head, at, at < home.size, K, flipped)
    _, rate = temperature(weights.eps, cloud, K)
    offsets = tl.arange(0, K.other)
    start, ragged, end = share(away, part, out.span, K)

    rest = tl.zeros((K.own,), K.real)
    block = tl.zeros((K.own, K.depth), K.real)
    columns = ()
    for _k in tl.static_range(len(own.columns)):
        columns = columns + (rest,)
    for head in range(first_head, first_head + (1 if flipped else weights.heads)):
        if not flipped:
            shift, mass, gain = _weights(weights, points, own, cloud, head, False)
            shift, mass, gain = mine(shift, K), mine(tl.log2(mass), K), mine(gain, K)
        for masked in tl.static_range(0 if K.peeled else 1, 2):
            for first in tl.range(
                ragged if masked else start,
                end if masked else ragged,
                K.other,
                num_stages=1 if masked and K.peeled else None,
            ):
                other = fetch(
                    away, cloud, head, first, offsets, offsets < end - first, K, not flipped, masked
                )
                if flipped:
                    shifts, _masses, gains = _weights(weights, points, other, cloud, head, masked)
                    shift, gain = theirs(shifts, K), theirs(gains, K)
                z = (
                    score(own, other, points, neurons, cloud * weights.heads + head, K, flipped) - shift
                ) * rate
                w = tl.exp2(z) * gain
                if with_rest and flipped:
                    rest -= tl.sum(w, K.axis)
                elif with_rest:  # the entropy of the weights
                    rest += tl.sum(tl.where(z == -INF, 0, w * (mass - z)), K.axis) * 0.6931471805599453
                summed = ()
                for k in tl.static_range(len(columns)):
                    summed = summed + (columns[k] + tl.sum(w * theirs(other.columns[k], K), K.axis),)
                columns = summed
                if with_data and K.method != "fma":
                    block = _weigh(
                        w,
                        read_block(away.data + other.row * K.n, other.live, column, K.n, K.depth, masked),
                        block,
                    )

    row = sheet * home.size + at
    if with_data and K.method == "fma":
        for k in tl.static_range(K.n):
            tl.store(out.data + row * K.n + k, columns[k], own.live)
    elif with_data:
        k = column + tl.arange(0, K.depth)[None, :]
        tl.store(out.data + row[:, None] * K.n + k, block, own.live[:, None] & (k < K.n))
    if column == 0:
        for j in tl.static_range(K.times):
            time = columns[len(columns) - K.times + j]
            tl.store(out.time + row * K.times + j, -time if flipped else time, own.live)
        if with_rest:
            tl.store(out.rest + row, rest, own.live)
