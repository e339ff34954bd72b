"""Work on each point's winning neuron alone: its exact score, and the backward pass of max-plus."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hjtorch.kernels.scores import Side, read_block


class Routes(NamedTuple):
    """Where the gradients of max-plus go."""

    x: Any
    t: Any
    p: Any  # [copy, C, H, m, n]
    theta: Any
    gamma: Any
    copies: Any  # to spread the atomic additions
    clouds: Any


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
    cloud, at, live = _points(points, program // heads, rows)
    where = (cloud * points.size + at) * heads + program % heads
    i = program % heads * neurons.size + tl.load(index + where, live, other=0)
    x, p = (
        points.data + (cloud * points.data_rows + at) * n,
        neurons.data + (cloud * neurons.data_rows + i) * n,
    )
    s = _dot(x, p, live, n, depth) - tl.load(neurons.bias + cloud * neurons.bias_rows + i, live)
    if times > 0:
        t = points.time + (cloud * points.time_rows + at) * times
        s -= _dot(t, neurons.time + (cloud * neurons.time_rows + i) * times, live, times, 1)
    screened = tl.load(value + where, live)
    tl.store(value + where, s, live & (screened == screened))


@triton.jit
def _exchange(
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
    """For the term sign * <point, neuron>: give the point its winners' rows, and the winners the point's."""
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
def route(
    points: Side,
    neurons: Side,
    grad: tl.tensor,
    index: tl.tensor,
    out: Routes,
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
    cloud, at, live = _points(points, tile, rows)
    row = cloud * points.size + at
    grad, index = grad + row * heads, index + row * heads
    sheet = (tile % out.copies * out.clouds + cloud) * heads * m
    x, p = points.data + (cloud * points.data_rows + at) * n, neurons.data + cloud * neurons.data_rows * n
    d_x, d_p = out.x + row * n, out.p + sheet * n
    _exchange(x, p, d_x, d_p, grad, index, live, heads, m, start, n, depth, 1, gather_x, scatter_p)
    if start == 0:
        t, theta = (
            points.time + (cloud * points.time_rows + at) * times,
            neurons.time + cloud * neurons.time_rows * times,
        )
        d_t, d_theta = out.t + row * times, out.theta + sheet * times
        for k in tl.static_range(times):
            _exchange(
                t, theta, d_t, d_theta, grad, index, live, heads, m, k, times, 1, -1, gather_t, scatter_theta
            )
        if scatter_gamma:
            for head in range(heads):
                i = head * m.to(tl.int64) + tl.load(index + head, live, other=0)
                g = tl.load(grad + head, live, other=0).to(out.gamma.dtype.element_ty)
                tl.atomic_add(out.gamma + sheet + i, -g, live, sem="relaxed")
