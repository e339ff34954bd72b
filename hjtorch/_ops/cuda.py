"""The Triton backend: which kernels each op launches. See backend.py for shapes and rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import reference
from hjtorch._ops.backend import Gradients
from hjtorch.kernels import backward, forward, plan, winners
from hjtorch.kernels.launch import launch
from hjtorch.kernels.plan import Plan, shares
from hjtorch.kernels.problem import NO_DOUBTS, Problem, row_tile

# Products that the backward pass of a wide log-sum-exp holds at once.
WORKSPACE = 2**25


def _scan(
    job: Problem, K: Plan, value: Tensor, extra: Any, eps: Any = 1.0, doubts: forward.Doubts = NO_DOUBTS
) -> None:
    """Reduce over the neurons into `value` and `extra`. After a screen, only the doubtful points are done."""
    listed = doubts is not NO_DOUBTS and K.task != "screen"
    tiles = job.groups * -(-job.size // K.own)
    busy = -(-tiles // 16) if listed else tiles
    span, count = shares(busy, min(job.wanted(K), 1024 * busy), job.m, K.other, max(256, 2 * K.other))
    merged = count > 1 or K.task == "screen"
    if merged and span > 2**24:  # a part's index is kept as a float
        span, count = 2**24, -(-job.m // 2**24)
    parts = job.new(job.real, job.groups, job.size, count, 3) if merged else job.real
    out = forward.Results(value, extra, parts, eps, job.heads, count, span)
    job.launch(forward.scan, tiles * count, (job.points, job.neurons, out, doubts), K, listed)
    if merged:
        rows, most = (32, 32) if count <= 32 else (2, 1024)
        programs = job.groups * -(-job.size // rows)
        launch(forward.merge, programs, job.device, (job.points, out, doubts), (K, listed, rows, most))


def _screen(job: Problem, value: Tensor, index: Tensor) -> None:
    """Find the winners from the high planes alone, redo the points left in doubt, and rescore in float32."""
    counters = torch.zeros(4 + job.groups, dtype=torch.int32, device=job.device)
    norms = job.new(torch.float32, job.clouds * job.size, 2)
    doubts = forward.Doubts(counters[4:], job.new(torch.int64, job.groups, job.size), norms, counters)
    job.split_planes(doubts)
    _scan(job, job.plan("screen", rough=True), value, index, doubts=doubts)
    _scan(job, job.plan("argmax"), value, index, doubts=doubts)
    rows, depth = row_tile(job.n)
    arguments = (job.points, job.neurons, index, value, job.heads)
    programs = job.groups * -(-job.size // rows)
    launch(winners.rescore, programs, job.device, arguments, (job.n, job.times, rows, depth))


def max_plus(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, indexed: bool = True
) -> tuple[Tensor, Tensor]:
    job = Problem(x, t, p, theta, gamma)
    planes = job.family == "planes" and not job.divided
    rough = planes and torch.backends.cuda.matmul.fp32_precision == "tf32"
    screened = planes and not rough and plan.screens(job.size, job.m, job.n)
    value = job.new(job.dtype, job.clouds, job.size, job.heads)
    index = torch.empty_like(value, dtype=torch.int64) if indexed or screened else value
    if screened:
        _screen(job, value, index)
    else:
        job.prepare()
        _scan(job, job.plan("argmax" if indexed else "max", rough, job.m), value, index)
    return value, index


def max_plus_backward(
    grad: Tensor,
    index: Tensor,
    x: Tensor,
    t: Tensor | None,
    p: Tensor,
    theta: Tensor | None,
    gamma: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    scatter = any(needs[2:])
    if scatter and torch.are_deterministic_algorithms_enabled():
        return reference.max_plus_backward(grad, index, x, t, p, theta, gamma, needs)  # sorts; no atomics
    job = Problem(x, t, p, theta, gamma)
    rows, depth = row_tile(job.n)
    tiles = job.clouds * -(-job.size // rows)
    d_x = job.new(x.dtype, *x.shape) if needs[0] else None
    d_t = job.new(t.dtype, *t.shape) if t is not None and needs[1] else None
    sums: Any = job.real
    copies = 1
    if scatter:
        # A few neurons may win most points, so small sums get several copies and float64.
        shape = (*gamma.shape, job.n + job.times + 1)
        room = 2**22 // (gamma.numel() * shape[-1])
        copies = max(1, min(room // 8, job.size // 4096, 64))
        sums = torch.zeros((copies, *shape), dtype=torch.float64 if room else job.real, device=job.device)
    out = winners.Routes(
        x.dtype if d_x is None else d_x, x.dtype if d_t is None else d_t, sums, copies, job.clouds
    )
    arguments = (job.points, job.neurons, grad.contiguous(), index.contiguous(), out, job.heads)
    constants = (job.n, job.times, d_x is not None, d_t is not None, scatter, rows, depth)
    launch(winners.route, tiles * -(-job.n // depth), job.device, arguments, constants)
    if not scatter:
        return d_x, d_t, None, None, None
    sums = sums.sum(0) if copies > 1 else sums[0]
    pieces = sums[..., : job.n], sums[..., job.n : -1], sums[..., -1]
    return d_x, d_t, *_like(pieces, (p, theta, gamma), needs[2:])


def _like(gradients: Sequence[Any], inputs: Sequence[Any], needs: Sequence[bool]) -> Gradients:
    return tuple(
        gradient.to(like.dtype, memory_format=torch.contiguous_format).contiguous() if need else None
        for gradient, like, need in zip(gradients, inputs, needs, strict=True)
    )


def _temperature(eps: float | Tensor) -> float | Tensor:
    return eps.contiguous() if isinstance(eps, Tensor) else float(eps)


def log_sum_exp(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, eps: float | Tensor
) -> tuple[Tensor, Tensor]:
    job = Problem(x, t, p, theta, gamma)
    job.prepare()
    value = job.new(job.dtype, job.clouds, job.size, job.heads)
    state = job.new(job.real, job.clouds, job.size, job.heads, 2)
    _scan(job, job.plan("lse", walked=job.m), value, state, _temperature(eps))
    return value, state


def _weighted_sums(
    job: Problem, weights: backward.Weights, flipped: bool, needs: Sequence[bool]
) -> list[Any]:
    """One side's gradients: of x, t and each point's share of eps, or flipped, of p, theta and gamma."""
    if not any(needs):
        return [None] * 3
    K = job.plan("gradient", walked=0 if flipped else job.m)
    lead, walked = ((job.clouds, job.heads), job.size) if flipped else ((job.clouds,), job.m)
    size = job.m if flipped else job.size
    programs = (
        (job.groups if flipped else job.clouds)
        * -(-size // K.own)
        * (-(-job.n // K.depth) if needs[0] else 1)
    )
    span, count = shares(programs, job.wanted(K), walked, K.other, 256)
    wanted = (needs[0], job.times > 0, needs[2])
    data, time, rest = (
        job.new(job.real, *lead, count, size, *tail) if want else job.real
        for tail, want in zip(((job.n,), (job.times,), ()), wanted, strict=True)
    )
    arguments = (job.points, job.neurons, weights, backward.Sums(data, time, rest, count, span))
    job.launch(backward.gradients, programs * count, arguments, K, flipped, needs[0], needs[2])
    join = torch.sum if count > 1 else torch.squeeze
    return [
        join(parts, len(lead)) if need else None
        for parts, need in zip((data, time, rest), needs, strict=True)
    ]  # type: ignore[call-overload]


def log_sum_exp_backward(
    grad: Tensor,
    state: Tensor,
    x: Tensor,
    t: Tensor | None,
    p: Tensor,
    theta: Tensor | None,
    gamma: Tensor,
    eps: float | Tensor,
    needs: Sequence[bool],
) -> Gradients:
    clouds, size, n = x.shape
    # A row too wide for one tile would be scored again for each block of its coordinates. There the products
    # of a slice of the points are stored instead.
    family = plan.family(x.dtype, size, gamma.shape[2], n)
    store = plan.entry(plan.card(x.device).table, family, "gradient", n) is None
    step = (
        max(64, WORKSPACE // gamma.numel() // 64 * 64)
        if store and not plan.divides_n(size, gamma.shape[2], n)
        else size
    )
    gain = grad / state[..., 1]
    of_points, of_neurons = [], [None] * 3
    for start in range(0, size, step):
        xs, ts, states, gains = (
            a if a is None or step >= size else a[:, start : start + step] for a in (x, t, state, gain)
        )
        job = Problem(xs, ts, p, theta, gamma, size)
        job.prepare(store)
        weights = backward.Weights(states.contiguous(), gains.contiguous(), _temperature(eps), job.heads)
        of_points.append(_weighted_sums(job, weights, False, (needs[0], needs[1], needs[5])))
        sums = _weighted_sums(job, weights, True, needs[2:5])
        of_neurons = [
            new if old is None else old.add_(new) for old, new in zip(of_neurons, sums, strict=True)
        ]
    d_x, d_t, d_eps = (
        parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts, 1)
        for parts in zip(*of_points, strict=True)
    )
    gradients = d_x, d_t, *of_neurons, d_eps.sum(1) if needs[5] else None
    return _like(gradients, (x, t, p, theta, gamma, eps), needs)
