"""Float32 operands as pairs of float16 halves, which tensor cores multiply at twice the rate of TF32.

A value v becomes high = half(v) and low = half(v - high), 22 bits in all, and a product is high * high +
high * low + low * high. Float16 has little range, so powers of two first balance each column between x and p,
then bring each row's largest entry near 2^14. An entry loses at most 2^-22 of itself or 2^-39 of that one.
"""

import triton
import triton.language as tl

from hjtorch.kernels.forward import Screen
from hjtorch.kernels.scores import INF, Side, read_block


@triton.jit
def powers(magnitude: tl.tensor, offset: tl.constexpr) -> tl.tuple:
    """2^(floor(log2(magnitude)) - offset), kept normal, and its reciprocal."""
    exponent = tl.minimum(tl.maximum((magnitude.to(tl.int32, bitcast=True) >> 23) - offset, 1), 253)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _bits(magnitude: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN is the largest."""
    return magnitude.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _magnitudes(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, n: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    block = tl.abs(read_block(rows, live, start, n, depth, True))
    return tl.where(block < INF, block, 0)


@triton.jit
def measure_columns(
    p: tl.tensor, units: tl.tensor, count: int, n: tl.constexpr, rows: tl.constexpr, depth: tl.constexpr
) -> None:
    """Raise `units` [n] to the bits of each column's largest ratio to the largest entry of a row.

    These ratios reveal the columns' units, and one outlying entry cannot distort them.
    """
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    largest = tl.zeros((rows, depth), tl.float32)
    for start in range(0, n, depth):
        largest = tl.maximum(largest, _magnitudes(p + row * n, row < count, start, n, depth))
    inverse = powers(tl.max(largest, 1), 0)[1][:, None]
    for start in range(0, n, depth):
        ratios = tl.max(_magnitudes(p + row * n, row < count, start, n, depth) * inverse, 0)
        k = start + tl.arange(0, depth)
        tl.atomic_max(units + k, _bits(ratios), k < n, sem="relaxed")


@triton.jit
def balance(
    units: tl.tensor, start: tl.tensor, n: tl.constexpr, depth: tl.constexpr, neurons: tl.constexpr
) -> tl.tensor:
    """The factors on a side's columns. Those of the two sides are reciprocal."""
    k = start + tl.arange(0, depth)
    return powers(tl.load(units + k, k < n, other=0), 0)[0 + neurons][None, :]


@triton.jit
def _split_rows(
    side: Side,
    row: tl.tensor,
    live: tl.tensor,
    units: tl.tensor,
    screen: Screen,
    n: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    screened: tl.constexpr,
    neurons: tl.constexpr,
) -> None:
    rows = side.data + row * n
    largest = tl.zeros((row.shape[0], depth), tl.float32)
    for start in range(0, n, depth):
        largest = tl.maximum(
            largest,
            tl.abs(read_block(rows, live, start, n, depth, True) * balance(units, start, n, depth, neurons)),
        )
    scale, inverse = powers(tl.max(largest, 1), 14)
    tl.store(side.scale + row, scale, live)

    squares, error_squares = tl.zeros_like(largest), tl.zeros_like(largest)
    for start in range(0, width, depth):
        value = (
            read_block(rows, live, start, n, depth, True)
            * balance(units, start, n, depth, neurons)
            * inverse[:, None]
        )
        high = value.to(tl.float16)
        error = value - high.to(tl.float32)
        k = start + tl.arange(0, depth)[None, :]
        target = side.scored + row[:, None] * (2 * width) + k
        tl.store(target, high, live[:, None] & (k < width))
        tl.store(target + width, error.to(tl.float16), live[:, None] & (k < width))
        squares += value * value
        error_squares += error * error
    if screened:
        norms = tl.sqrt(tl.sum(squares, 1)) * scale, tl.sqrt(tl.sum(error_squares, 1)) * scale
        for i in tl.static_range(2):
            if neurons:
                tl.atomic_max(screen.largest_norms + i, tl.max(_bits(norms[i])), sem="relaxed")
            else:
                tl.store(screen.norms + 2 * row + i, norms[i], live)


@triton.jit
def split(
    points: Side,
    neurons: Side,
    units: tl.tensor,
    screen: Screen,
    point_rows: int,
    neuron_rows: int,
    n: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    depth: tl.constexpr,
    screened: tl.constexpr,
) -> None:
    """Fill in the halves and scales of both sides."""
    first = tl.program_id(0).to(tl.int64) * rows
    row = first + tl.arange(0, rows)
    if first < neuron_rows:
        _split_rows(neurons, row, row < neuron_rows, units, screen, n, width, depth, screened, True)
    else:
        row -= tl.cdiv(neuron_rows, rows) * rows
        _split_rows(points, row, row < point_rows, units, screen, n, width, depth, screened, False)
