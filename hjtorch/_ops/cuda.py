"""The Triton backend: from tensors to the schedule for their shapes. See backend.py for the rules."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import reference
from hjtorch._ops.backend import Gradients
from hjtorch._ops.dense import FEW_NEURONS
from hjtorch.kernels import passes, plan
from hjtorch.kernels.problem import Problem

# Products that the backward pass of a wide log-sum-exp holds at once.
WORKSPACE = 2**25
_FLOAT = (), None, True


@lru_cache(maxsize=1024)
def schedule(
    fill: Callable, device: torch.device, clouds: int, operands: tuple, whole: int, *options: Any
) -> Problem:
    job = Problem(device, plan.card(device), clouds, operands, whole)
    fill(job, *options)
    return job


def _run(fill: Callable, tensors: Sequence[Any], *options: Any, whole: int = 0) -> list[Any]:
    """`tensors` are x, t, p, theta and gamma, which may stay expanded over clouds, and then any others."""
    inputs, operands = [], []
    for i, a in enumerate(tensors):
        if a is None or type(a) is float:
            operands.append(None if a is None else _FLOAT)
        else:
            if not a.is_contiguous():
                a = (a[:1] if i < 5 and a.stride(0) == 0 else a).contiguous()
            operands.append((a.shape, a.dtype, a.data_ptr() % 16 == 0))
        inputs.append(a)
    x = tensors[0]
    return schedule(fill, x.device, x.shape[0], tuple(operands), whole, *options)(*inputs)


def _tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def direct(x: Any, p: Any, gamma: Any, t: Any, theta: Any, eps: Any) -> Tensor | None:
    """The value for the plainest arguments of `functional`, with no gradient. None for all others."""
    try:
        dtype, device, shape, neurons = x.dtype, x.device, x.shape, gamma.shape
        plain = (
            p.dtype is dtype
            and gamma.dtype is dtype
            and p.device == device == gamma.device
            and x.is_contiguous()
            and p.is_contiguous()
            and gamma.is_contiguous()
            and (eps is None or (type(eps) is float and 1e-30 < eps < math.inf))
        )
        if t is not None or theta is not None:
            plain = plain and type(t) is float and theta.shape == neurons and theta.device == device
            plain = plain and theta.dtype is dtype and dtype in (torch.float32, torch.float64)
    except AttributeError:
        return None
    if not plain:
        return None
    if t is not None:
        gamma = torch.add(gamma, theta, alpha=t)
    aligned = (x.data_ptr() | p.data_ptr() | gamma.data_ptr()) % 16 == 0
    job = _direct_schedule(device, dtype, shape, p.shape, neurons, aligned, eps is None, _tf32())
    return None if job is None else job(x, None, p, None, gamma, eps)[0]


@lru_cache(maxsize=1024)
def _direct_schedule(
    device: torch.device,
    dtype: torch.dtype,
    x: tuple,
    p: tuple,
    gamma: tuple,
    aligned: bool,
    hard: bool,
    tf32: bool,
) -> Problem | None:
    floats = torch.float32, torch.float64, torch.bfloat16, torch.float16
    if dtype not in floats or not 2 <= len(p) <= 3 or p[:-1] != gamma or x[-1:] != p[-1:] or 0 in x + p:
        return None
    neurons = (1, *gamma) if len(gamma) == 2 else (1, 1, *gamma)
    shapes = (1, math.prod(x[:-1]), x[-1]), None, (*neurons, x[-1]), None, neurons
    operands = (*(shape and (shape, dtype, aligned) for shape in shapes), None if hard else _FLOAT)
    options = (False, tf32) if hard else (False,)
    fill = passes.max_plus if hard else passes.log_sum_exp
    return schedule(fill, device, 1, operands, 0, x[:-1] + gamma[:-1], *options)


def max_plus(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, indexed: bool = True
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], p.shape[1])
    value, index = _run(passes.max_plus, (x, t, p, theta, gamma, None), shape, indexed, _tf32())
    return value, index if indexed else value


def log_sum_exp(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, eps: float | Tensor
) -> tuple[Tensor, Tensor]:
    value, state = _run(passes.log_sum_exp, (x, t, p, theta, gamma, eps), (*x.shape[:2], p.shape[1]), True)
    return value, state


def _like(gradients: Sequence[Any], inputs: Sequence[Any]) -> Gradients:
    return tuple(
        a if a is None or a.dtype is b.dtype else a.to(b.dtype)
        for a, b in zip(gradients, inputs, strict=True)
    )


def _crowded(grad: Tensor, p: Tensor) -> bool:
    """Many points on so few neurons that atomics would collide and tiles stay empty. The backward pass is
    then faster as matrix products over chunks of points, with all the heads side by side."""
    return p.shape[2] <= FEW_NEURONS and p.shape[3] > 8 and grad.numel() >= 2**18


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
    inputs = x, t, p, theta, gamma
    # The kernel adds with atomics, in no fixed order.
    if any(needs[2:]) and (_crowded(grad, p) or torch.are_deterministic_algorithms_enabled()):
        return reference.max_plus_backward(grad, index, *inputs, needs)
    return _like(_run(passes.max_plus_backward, (*inputs, grad, index), tuple(needs)), inputs)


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
    if _crowded(grad, p):
        return reference.log_sum_exp_backward(grad, state, x, t, p, theta, gamma, eps, needs)
    (_, size, n), m = x.shape, p.shape[2]
    store = plan.stores_products(plan.card(x.device), plan.family(x.dtype, size, m, n), n)
    step = (
        max(64, WORKSPACE // gamma.numel() // 64 * 64) if store and not plan.divides_n(size, m, n) else size
    )

    def gradients(x: Tensor, t: Tensor | None, state: Tensor, gain: Tensor) -> list[Any]:
        tensors = x, t, p, theta, gamma, eps, state, gain
        return _run(passes.log_sum_exp_backward, tensors, tuple(needs), store, whole=size)

    of_points = x, t, state, grad / state[..., 1]
    if step >= size:
        results = gradients(*of_points)
    else:
        for start in range(0, size, step):
            part = gradients(*(a if a is None else a[:, start : start + step] for a in of_points))  # type: ignore[arg-type]
            if start == 0:
                results = [
                    a if a is None or 2 <= i <= 4 else a.new_empty(len(a), size, *a.shape[2:])
                    for i, a in enumerate(part)
                ]
            for i, (whole, piece) in enumerate(zip(results, part, strict=True)):
                if piece is not None and not 2 <= i <= 4:
                    whole[:, start : start + step] = piece
                elif piece is not whole:
                    whole += piece
    if needs[5]:
        results[5] = results[5].sum(1)
    return _like(results, (x, t, p, theta, gamma, eps))
