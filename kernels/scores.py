"""One tile of scores, by any method. Every kernel gets its scores here, so all round alike.

A program owns a tile of one side and loops over the other. It usually owns points. With `flipped` it owns
neurons, and the products are taken in the same order, so that a score has the same bits either way.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# The interpreter has no bfloat16 dot, and runs a custom reduction one element at a time.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))


class Side(NamedTuple):
    """The points or the neurons. Each stride is the number of rows from one batch to the next, or 0."""

    scored: Any  # What the products are taken of: `data`, or its halves.
    scale: Any  # Of each row of halves.
    products: Any  # [group, point, neuron]: every <p, x>, if they are stored.
    data: Any  # x or p
    time: Any  # t or theta
    bias: Any  # gamma
    data_stride: Any
    time_stride: Any
    bias_stride: Any
    size: Any  # The rows in a head.


class Tile(NamedTuple):
    """Some rows of a side."""

    at: Any  # Their numbers within the head.
    live: Any  # Which of them exist.
    scored: Any  # Pointers to them.
    block: Any  # Their high and low terms, if the plan is resident.
    scale: Any
    columns: Any  # A vector for each coordinate that is multiplied outside the tensor cores.
    bias: Any  # -gamma


@triton.jit
def per_own(vector: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Broadcast a vector over the own rows against a score tile."""
    return tl.expand_dims(vector, K.axis)


@triton.jit
def per_other(vector: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 - K.axis)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum, or NaN where there is one."""
    if INTERPRETED:
        return tl.max(tile, axis) + tl.sum(tl.where(tile == tile, 0, tile), axis)
    else:
        return tl.reduce(tile, axis, larger)


@triton.jit
def read(pointers: tl.tensor, live: tl.tensor, masked: tl.constexpr) -> tl.tensor:
    if masked:
        return tl.load(pointers, live, other=0)
    else:
        return tl.load(pointers)


@triton.jit
def read_block(
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    masked: tl.constexpr,
) -> tl.tensor:
    """`depth` coordinates of each row from `start` on, with zeros past `width`."""
    k = start + tl.arange(0, depth)
    inside = live[:, None]
    if width % depth != 0:
        inside = inside & (k < width)[None, :]
    return read(rows[:, None] + k[None, :], inside, masked or width % depth != 0)


@triton.jit
def tf32_terms(value: tl.tensor) -> tl.tuple:
    high = ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, value - high


@triton.jit
def terms(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.constexpr, masked: tl.constexpr
) -> tl.tuple:
    high = read_block(rows, live, start, K.width, K.depth, masked)
    if K.terms == 1:
        return high, high
    elif K.method == "halves":
        return high, read_block(rows + K.width, live, start, K.width, K.depth, masked)
    else:
        return tf32_terms(high)


@triton.jit
def fetch(
    side: Side,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    neurons: tl.constexpr,
    masked: tl.constexpr,
) -> Tile:
    """Rows `first + offsets` of a side. Unless `masked`, all must exist, live or not."""
    start = first + head * side.size * neurons
    base, bias_base = batch * side.data_stride + start, batch * side.bias_stride + start
    if neurons and K.method != "fma":
        # The values stay the same, but the compiler learns that they are multiples of the grain.
        base, bias_base = base // K.grain * K.grain, bias_base // K.grain * K.grain
    scored = side.scored + base * K.pitch + offsets.to(tl.int64) * K.pitch
    block, scale, bias = live, live, live  # Placeholders, where a method has no use for them.
    columns: tl.tuple = ()
    if K.method == "fma":
        for k in tl.static_range(K.n):
            columns = columns + (read(scored + k, live, masked).to(K.real),)
    elif K.resident:
        block = terms(scored, live, 0, K, masked)
    if K.method == "halves":
        scale = read(side.scale + base + offsets, live, masked)
    for k in tl.static_range(K.times):
        time = read(side.time + (batch * side.time_stride + start + offsets) * K.times + k, live, masked).to(
            K.real
        )
        columns = columns + (time * -1.0 if neurons else time,)
    if neurons:
        # A product with -1 merges into the next instruction, which 0 - gamma would not.
        bias = read(side.bias + bias_base + offsets, live, masked).to(K.real) * -1.0
        if masked:
            bias = tl.where(live, bias, -INF)
    return Tile(first + offsets, live, scored, block, scale, columns, bias)


@triton.jit
def part_range(
    side: Side, part: tl.tensor, span: tl.tensor, K: tl.constexpr, neurons: tl.constexpr
) -> tl.tuple:
    """Where a part of a side starts, where its masked tiles start, and where it ends."""
    start = (part * (span // K.other) * K.other).to(side.size.dtype)
    end = tl.minimum(start + span, side.size)
    if neurons and K.method != "fma":
        end = end // K.grain * K.grain
    return start, end // K.other * K.other if K.unmasked else start, end


@triton.jit
def own_tile(
    side: Side,
    batch: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    neurons: tl.constexpr,
) -> Tile:
    """The own tile. Row 0 stands in for the rows that do not exist, so that no load needs a mask."""
    tile = fetch(side, batch, head, 0, tl.where(live, at, 0), live, K, neurons, False)
    return Tile(at, live, tile.scored, tile.block, tile.scale, tile.columns, tile.bias)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # Unlike BLAS, this rounds the same way wherever a row lies, as tensor cores do.
        a, b = a.to(total.dtype).to(tl.float64), b.to(total.dtype).to(tl.float64)
        return (tl.sum(a[:, :, None] * b[None, :, :], 1) + total).to(total.dtype)
    else:
        return tl.dot(a, b, total, out_dtype=total.dtype)


@triton.jit
def _step(a: tl.tuple, b: tl.tuple, total: tl.tensor, K: tl.constexpr, flipped: tl.constexpr) -> tl.tensor:
    part = tl.zeros_like(total) if K.carry else total
    if K.terms == 3:
        part = dot(a[1 - flipped], tl.trans(b[0 + flipped]), part)
        part = dot(a[0 + flipped], tl.trans(b[1 - flipped]), part)
    part = dot(a[0], tl.trans(b[0]), part)
    return total + part if K.carry else part


@triton.jit
def multiply(
    own: Tile, other: Tile, start: tl.tensor, end: tl.tensor, K: tl.constexpr, flipped: tl.constexpr
) -> tl.tensor:
    """Products over the coordinates from `start` to `end`, on tensor cores."""
    total = tl.zeros((K.own, K.other), K.real)
    if K.resident:
        total = _step(own.block, other.block, total, K, flipped)
    else:
        for k in range(start, end, K.depth):
            k = tl.multiple_of(k, K.depth)
            a = terms(own.scored, own.live, k, K, False)
            total = _step(a, terms(other.scored, other.live, k, K, True), total, K, flipped)
    if K.method == "halves":  # The scales are powers of two, so this is exact.
        total = total * per_own(own.scale, K) * per_other(other.scale, K)
    return total


@triton.jit
def score(
    own: Tile,
    other: Tile,
    points: Side,
    neurons: Side,
    group: tl.tensor,
    K: tl.constexpr,
    flipped: tl.constexpr,
) -> tl.tensor:
    """The scores of two tiles of head number `group`. A neuron that does not exist scores -inf."""
    s = per_own(own.bias, K) if flipped else per_other(other.bias, K)
    if K.stored:
        b, i = (other.at, own.at) if flipped else (own.at, other.at)
        rows = points.products + (group * points.size + b) * (neurons.size // K.grain * K.grain)
        where = per_other(rows, K) + per_own(i, K) if flipped else per_own(rows, K) + per_other(i, K)
        s += tl.load(where, per_own(own.live, K) & per_other(other.live, K), other=0)
    elif K.method != "fma":
        # An end that is unknown to the compiler keeps it from unrolling the loop and spilling registers.
        product = multiply(own, other, 0, tl.where(neurons.size > 0, K.width, 0), K, flipped)
        if K.terms == 1 and (K.task == "lse" or K.task == "gradient"):
            # Triton would move a plain sum into the tensor cores, which would round it differently.
            s = tl.fma(product, tl.full(product.shape, 1, K.real), tl.broadcast_to(s, product.shape))
        else:
            s += product
    for k in tl.static_range(len(own.columns)):
        a, b = tl.broadcast(per_own(own.columns[k], K), per_other(other.columns[k], K))
        s = tl.fma(a, b, tl.broadcast_to(s, a.shape))
    return s


@triton.jit
def read_eps(eps: tl.tensor, batch: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """eps, from a float or a tensor, and the finite rate with which exp(z / eps) = exp2(z * rate)."""
    if INTERPRETED:
        eps = tl.full((), eps, tl.float64) if isinstance(eps, float) else eps
    if eps.dtype.is_ptr():
        eps = tl.load(eps + batch)
    eps = tl.where(eps > 0, eps.to(tl.float64), float("nan"))
    rate = tl.full((), 1.4426950408889634, tl.float64) / eps
    ceiling = tl.full((), 1e308 if K.real == tl.float64 else 1e38, tl.float64)
    return eps.to(K.real), tl.where(rate > ceiling, ceiling, rate).to(K.real)


@triton.jit
def products(
    points: Side, neurons: Side, out: tl.tensor, groups: int, heads: int, span: int, K: tl.constexpr
) -> None:
    """out[part, group, point, neuron] = <p, x> over the part's `span` coordinates."""
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(neurons.size, K.other), tl.cdiv(points.size, K.own)
    first, at = program % across * K.other, program // across % down * K.own + tl.arange(0, K.own)
    sheet = program // across // down
    group, start = sheet % groups, sheet // groups * span
    offsets, m = tl.arange(0, K.other), neurons.size // K.grain * K.grain
    own = own_tile(points, group // heads, 0, at, at < points.size, K, False)
    other = fetch(
        neurons,
        group // heads,
        group % heads,
        first,
        offsets,
        offsets < (m - first).to(m.dtype),
        K,
        True,
        True,
    )
    start = (start // K.depth * K.depth).to(tl.int32 if K.width < 2**30 else tl.int64)
    tile = multiply(own, other, start, tl.minimum(start + span, K.width), K, False)
    rows = out + (sheet * points.size + at) * m + first
    tl.store(rows[:, None] + offsets[None, :], tile, own.live[:, None] & other.live[None, :])
