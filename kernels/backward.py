"""The gradients of log-sum-exp: sums of the other side's rows, under weights that are rebuilt tile by tile.

One launch serves the points and a flipped one the neurons. No atomics are used, so results repeat bitwise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hjtorch.kernels.halves import balance, powers
from hjtorch.kernels.scores import (
    INF,
    Side,
    Tile,
    dot,
    fetch,
    own_tile,
    part_range,
    per_other,
    per_own,
    read,
    read_eps,
    score,
    terms,
    tf32_terms,
)


class Weights(NamedTuple):
    """A neuron's weight at a point is gain * exp((score - shift) / eps)."""

    eps: Any
    state: Any  # [C, B, H, 2]: the shift (the top score) and the mass, sum exp((score - shift) / eps).
    gain: Any  # [C, B, H]: the value's gradient over the mass.
    heads: Any


class Sums(NamedTuple):
    """The own side's gradients, with one array, or sheet, for each part of the other side."""

    data: Any  # Of x or p.
    time: Any  # Of t or theta.
    rest: Any  # Of gamma, or each point's share of that of eps.
    count: Any  # Of parts.
    span: Any


@triton.jit
def _weights(
    weights: Weights, points: Side, tile: Tile, batch: tl.tensor, head: tl.tensor, masked: tl.constexpr
) -> tl.tuple:
    where = (batch * points.size + tile.at) * weights.heads + head
    shift = read(weights.state + 2 * where, tile.live, masked)
    if masked:
        shift = tl.where(tile.live, shift, INF)
    return (
        shift,
        read(weights.state + 2 * where + 1, tile.live, masked),
        read(weights.gain + where, tile.live, masked),
    )


@triton.jit
def _add_weighted(
    w: tl.tensor, other: Tile, column: tl.tensor, total: tl.tensor, K: tl.constexpr, masked: tl.constexpr
) -> tl.tensor:
    """total + w @ the other tile's rows, in `depth` coordinates from `column` on."""
    high, low = other.block if K.resident else terms(other.scored, other.live, column, K, masked)
    if K.method == "halves":  # The weights become halves too, scaled row by row.
        w *= other.scale[None, :]
        scale, inverse = powers(tl.max(tl.abs(w), 1), 14)
        w *= inverse[:, None]
        coarse = w.to(tl.float16)
        fine = (w - coarse.to(tl.float32)).to(tl.float16)
    elif K.terms == 3:
        coarse, fine = tf32_terms(w)
    if K.terms == 3:
        part = dot(coarse, high, dot(coarse, low, dot(fine, high, tl.zeros_like(total))))
        return total + (part * scale[:, None] if K.method == "halves" else part)
    elif high.dtype == tl.float16:  # As float16, small weights would round to zero.
        return dot(w, high.to(tl.float32), total)
    else:
        return dot(w.to(high.dtype), high, total)


@triton.jit
def gradients(
    points: Side,
    neurons: Side,
    summands: Side,
    units: tl.tensor,
    weights: Weights,
    out: Sums,
    K: tl.constexpr,
    flipped: tl.constexpr,
    with_data: tl.constexpr,
    with_time: tl.constexpr,
    with_rest: tl.constexpr,
) -> None:
    """Gradients of a tile of the own side, in `depth` of its coordinates, from one part of the other side."""
    own_side, other_side = (neurons, points) if flipped else (points, neurons)
    blocks: tl.constexpr = (K.n + K.depth - 1) // K.depth if with_data else 1
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(own_side.size, K.own)
    column, at = program % blocks * K.depth, program // blocks % tiles * K.own + tl.arange(0, K.own)
    sheet = program // blocks // tiles
    part, group = sheet % out.count, sheet // out.count
    # A neuron belongs to one head; a point collects from all of them.
    batch, first_head = (group // weights.heads, group % weights.heads) if flipped else (group, group * 0)
    size = own_side.size // K.grain * K.grain if flipped else own_side.size
    own = own_tile(own_side, batch, first_head, at, at < size, K, flipped)
    _, rate = read_eps(weights.eps, batch, K)
    offsets = tl.arange(0, K.other)
    start, ragged, end = part_range(other_side, part, out.span, K, not flipped)

    rest = tl.zeros((K.own,), K.real)
    block = tl.zeros((K.own, K.depth), K.real)
    columns: tl.tuple = ()
    for _k in tl.static_range(len(own.columns)):
        columns = columns + (rest,)
    for head in range(first_head, first_head + (1 if flipped else weights.heads)):
        if not flipped:
            shift, mass, gain = _weights(weights, points, own, batch, head, True)
            shift, mass, gain = per_own(shift, K), per_own(tl.log2(mass), K), per_own(gain, K)
        for masked in tl.static_range(0 if K.unmasked else 1, 2):
            for first in tl.range(
                ragged if masked else start,
                end if masked else ragged,
                K.other,
                num_stages=1 if masked and K.unmasked else None,
            ):
                other = fetch(
                    other_side, batch, head, first, offsets, offsets < end - first, K, not flipped, masked
                )
                if flipped:
                    shifts, _masses, gains = _weights(weights, points, other, batch, head, masked)
                    shift, gain = per_other(shifts, K), per_other(gains, K)
                z = (
                    score(own, other, points, neurons, batch * weights.heads + head, K, flipped) - shift
                ) * rate
                w = tl.exp2(z) * gain
                if with_rest and flipped:
                    rest -= tl.sum(w, K.axis)
                elif with_rest:  # The derivative in eps is the entropy of the weights.
                    rest += tl.sum(tl.where(z == -INF, 0, w * (mass - z)), K.axis) * 0.6931471805599453
                summed: tl.tuple = ()
                for k in tl.static_range(len(columns)):
                    summed = summed + (columns[k] + tl.sum(w * per_other(other.columns[k], K), K.axis),)
                columns = summed
                if with_data and K.method != "fma":
                    if flipped and K.method == "halves":
                        other = fetch(summands, batch, head, first, offsets, other.live, K, False, masked)
                    block = _add_weighted(w, other, column, block, K, masked)

    row = sheet * own_side.size + at
    if with_data and K.method == "fma":
        for k in tl.static_range(K.n):
            tl.store(out.data + row * K.n + k, columns[k], own.live)
    elif with_data:
        if K.method == "halves":
            block *= balance(units, column, K.n, K.depth, False)
        k = column + tl.arange(0, K.depth)[None, :]
        tl.store(out.data + row[:, None] * K.n + k, block, own.live[:, None] & (k < K.n))
    if column == 0:
        for j in tl.static_range(K.times if with_time else 0):
            time = columns[len(columns) - K.times + j]
            tl.store(out.time + row * K.times + j, -time if flipped else time, own.live)
        if with_rest:
            tl.store(out.rest + row, rest, own.live)
