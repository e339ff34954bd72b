"""Kernels that read only each point's winner: its exact score, and the backward pass of max-plus."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hjtorch.kernels.scores import Side, read_block


class Gradients(NamedTuple):
    """Where the gradients of max-plus are written."""

    x: Any
    t: Any
    p: Any  # [copy, C, H, m, n]
    theta: Any
    gamma: Any
    copies: Any  # How many copies the neurons' gradients have. With several, fewer atomic additions collide.
    batches: Any


@triton.jit
def _points(points: Side, tile: tl.tensor, rows: tl.constexpr) -> tl.tuple:
    tiles = tl.cdiv(points.size, rows)
    at = tile % tiles * rows + tl.arange(0, rows)
    return tile // tiles, at, at < points.size


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, live: tl.tensor, n: tl.constexpr, depth: tl.constexpr) -> tl.tensor:
    total = tl.zeros((live.shape[0], depth), tl.float32)
    for start in range(0, n, depth):
        total += read_block(a, live, start, n, depth, True) * read_block(b, live, start, n, depth, True)
    return tl.sum(total, 1)


@triton.jit
def rescore(
    points: Side,
    neurons: Side,
    index: tl.tensor,
    value: tl.tensor,
    heads: int,
    n: tl.constexpr,
    times: tl.constexpr,
    rows: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Replace each screened value, unless it is NaN, by the winner's score in float32."""
    program = tl.program_id(0).to(tl.int64)
    batch, at, live = _points(points, program // heads, rows)
    where = (batch * points.size + at) * heads + program % heads
    i = program % heads * neurons.size + tl.load(index + where, live, other=0)
    x, p = (
        points.data + (batch * points.data_stride + at) * n,
        neurons.data + (batch * neurons.data_stride + i) * n,
    )
    s = _dot(x, p, live, n, depth) - tl.load(neurons.bias + batch * neurons.bias_stride + i, live)
    if times > 0:
        t = points.time + (batch * points.time_stride + at) * times
        s -= _dot(t, neurons.time + (batch * neurons.time_stride + i) * times, live, times, 1)
    screened = tl.load(value + where, live)
    tl.store(value + where, s, live & (screened == screened))


@triton.jit
def _product_gradients(
    point: tl.tensor,
    neurons: tl.tensor,
    d_point: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    heads: tl.tensor,
    m: tl.tensor,
    start: tl.tensor,
    n: tl.constexpr,
    depth: tl.constexpr,
    sign: tl.constexpr,
    gather: tl.constexpr,
    scatter: tl.constexpr,
) -> None:
    """For the term sign * <point, neuron>: add each factor, times `grad`, to the other's gradient."""
    real: tl.constexpr = tl.float64 if point.dtype.element_ty == tl.float64 else tl.float32
    k = start + tl.arange(0, depth)[None, :]
    inside = live[:, None] & (k < n)
    block = read_block(point, live, start, n, depth, True).to(real)
    total = tl.zeros_like(block)
    for head in range(heads):
        g = sign * tl.load(grad + head, live, other=0).to(real)[:, None]
        i = head * m.to(tl.int64) + tl.load(index + head, live, other=0)
        if gather:
            total += g * read_block(neurons + i * n, live, start, n, depth, True).to(real)
        if scatter:
            tl.atomic_add(sums + i[:, None] * n + k, g * block, inside, sem="relaxed")
    if gather:
        tl.store(d_point[:, None] + k, total, inside)


@triton.jit
def gradients(
    points: Side,
    neurons: Side,
    grad: tl.tensor,
    index: tl.tensor,
    out: Gradients,
    heads: int,
    n: tl.constexpr,
    times: tl.constexpr,
    gather_x: tl.constexpr,
    gather_t: tl.constexpr,
    scatter_p: tl.constexpr,
    scatter_theta: tl.constexpr,
    scatter_gamma: tl.constexpr,
    rows: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """The gradients of max-plus, for a tile of points and `depth` of their coordinates."""
    program = tl.program_id(0).to(tl.int64)
    blocks: tl.constexpr = (n + depth - 1) // depth
    tile, start, m = program // blocks, program % blocks * depth, neurons.size
    batch, at, live = _points(points, tile, rows)
    row = batch * points.size + at
    grad, index = grad + row * heads, index + row * heads
    copy_offset = (tile % out.copies * out.batches + batch) * heads * m
    x, p = points.data + (batch * points.data_stride + at) * n, neurons.data + batch * neurons.data_stride * n
    d_x, d_p = out.x + row * n, out.p + copy_offset * n
    _product_gradients(x, p, d_x, d_p, grad, index, live, heads, m, start, n, depth, 1, gather_x, scatter_p)
    if start == 0:
        t, theta = (
            points.time + (batch * points.time_stride + at) * times,
            neurons.time + batch * neurons.time_stride * times,
        )
        d_t, d_theta = out.t + row * times, out.theta + copy_offset * times
        for k in tl.static_range(times):
            _product_gradients(
                t, theta, d_t, d_theta, grad, index, live, heads, m, k, times, 1, -1, gather_t, scatter_theta
            )
        if scatter_gamma:
            for head in range(heads):
                i = head * m.to(tl.int64) + tl.load(index + head, live, other=0)
                g = tl.load(grad + head, live, other=0).to(out.gamma.dtype.element_ty)
                tl.atomic_add(out.gamma + copy_offset + i, -g, live, sem="relaxed")
