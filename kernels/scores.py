"""One tile of scores, by any method. Every kernel gets its scores here, so all round alike.

A program owns a tile of one side and walks the other. It usually owns points; with `flipped` it owns neurons,
and the products are taken in the same order, so that a score has the same bits either way.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# The interpreter has no bfloat16 dot, and runs a custom reduction one element at a time.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))


class Side(NamedTuple):
    """The points or the neurons. Each `*_rows` is a stride between clouds, in rows; it may be 0."""

    scored: Any  # `data`, or its planes
    scale: Any  # of each row of planes
    products: Any  # of points with neurons, [group, point, neuron], if they are stored
    data: Any  # x or p
    time: Any  # t or theta
    bias: Any  # gamma
    data_rows: Any
    time_rows: Any
    bias_rows: Any
    size: Any  # rows in a head


class Tile(NamedTuple):
    """Some rows of a side."""

    at: Any  # their numbers within the head
    live: Any  # which of them exist
    scored: Any  # pointers to them
    block: Any  # their high and low terms, if resident
    scale: Any
    columns: Any  # a vector for each coordinate that is multiplied outside the tensor cores
    bias: Any  # -gamma


@triton.jit
def mine(vector: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Broadcast a vector over the own rows against a score tile."""
    return tl.expand_dims(vector, K.axis)


@triton.jit
def theirs(vector: tl.tensor, K: tl.constexpr) -> tl.tensor:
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
    elif K.method == "planes":
        return high, read_block(rows + K.width, live, start, K.width, K.depth, masked)
    else:
        return tf32_terms(high)


@triton.jit
def fetch(
    side: Side,
    cloud: tl.tensor,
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
    base, bias_base = cloud * side.data_rows + start, cloud * side.bias_rows + start
    if neurons and K.method != "fma":
        base, bias_base = base // K.grain * K.grain, bias_base // K.grain * K.grain  # tells the compiler
    scored = side.scored + base * K.pitch + offsets.to(tl.int64) * K.pitch
    block, scale, bias = live, live, live  # placeholders, where a method has no use for them
    columns: tl.tuple = ()
    if K.method == "fma":
        for k in tl.static_range(K.n):
            columns = columns + (read(scored + k, live, masked).to(K.real),)
    elif K.resident:
        block = terms(scored, live, 0, K, masked)
    if K.method == "planes":
        scale = read(side.scale + base + offsets, live, masked)
    for k in tl.static_range(K.times):
        time = read(side.time + (cloud * side.time_rows + start + offsets) * K.times + k, live, masked).to(
            K.real
        )
        columns = columns + (time * -1.0 if neurons else time,)
    if neurons:
        bias = (
            read(side.bias + bias_base + offsets, live, masked).to(K.real) * -1.0
        )  # unlike 0 - gamma, this folds into its user
        if masked:
            bias = tl.where(live, bias, -INF)
    return Tile(first + offsets, live, scored, block, scale, columns, bias)


@triton.jit
def share(side: Side, part: tl.tensor, span: tl.tensor, K: tl.constexpr, neurons: tl.constexpr) -> tl.tuple:
    """Where a part of a side starts, where its masked tiles start, and where it ends."""
    start = (part * (span // K.other) * K.other).to(side.size.dtype)
    end = tl.minimum(start + span, side.size)
    if neurons and K.method != "fma":
        end = end // K.grain * K.grain
    return start, end // K.other * K.other if K.peeled else start, end


@triton.jit
def hold(
    side: Side,
    cloud: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    neurons: tl.constexpr,
) -> Tile:
    """The own tile. Row 0 stands in for the rows that do not exist, so that no load needs a mask."""
    tile = fetch(side, cloud, head, 0, tl.where(live, at, 0), live, K, neurons, False)
    return Tile(at, live, tile.scored, tile.block, tile.scale, tile.columns, tile.bias)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # like tensor cores, and unlike BLAS, round the same way wherever a row lies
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
    if K.method == "planes":
        total = total * mine(own.scale, K) * theirs(other.scale, K)  # powers of two: exact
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
    s = mine(own.bias, K) if flipped else theirs(other.bias, K)
    if K.stored:
        b, i = (other.at, own.at) if flipped else (own.at, other.at)
        rows = points.products + (group * points.size + b) * (neurons.size // K.grain * K.grain)
        where = theirs(rows, K) + mine(i, K) if flipped else mine(rows, K) + theirs(i, K)
        s += tl.load(where, mine(own.live, K) & theirs(other.live, K), other=0)
    elif K.method != "fma":
        # An end that is unknown to the compiler keeps it from unrolling the loop and spilling registers.
        product = multiply(own, other, 0, tl.where(neurons.size > 0, K.width, 0), K, flipped)
        if K.terms == 1 and (K.task == "lse" or K.task == "gradient"):
            # Triton would move a plain sum into the tensor cores, which round unlike a stored plan.
            s = tl.fma(product, tl.full(product.shape, 1, K.real), tl.broadcast_to(s, product.shape))
        else:
            s += product
    for k in tl.static_range(len(own.columns)):
        a, b = tl.broadcast(mine(own.columns[k], K), theirs(other.columns[k], K))
        s = tl.fma(a, b, tl.broadcast_to(s, a.shape))
    return s


@triton.jit
def temperature(eps: tl.tensor, cloud: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """eps, from a float or a tensor, and the finite rate with which exp(z / eps) = exp2(z * rate)."""
    if INTERPRETED:
        eps = tl.full((), eps, tl.float64) if isinstance(eps, float) else eps
    if eps.dtype.is_ptr():
        eps = tl.load(eps + cloud)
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
    own = hold(points, group // heads, 0, at, at < points.size, K, False)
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
