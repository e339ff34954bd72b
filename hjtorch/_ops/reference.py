"""The backend for any device: plain torch on chunks of points."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import dense
from hjtorch._ops.backend import Gradients
from hjtorch._ops.layout import CPU_CHUNK, INPUTS, narrow, select, spread, sweep


def max_plus(
    x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, indexed: bool = True
) -> tuple[Tensor, Tensor]:
    if not indexed:
        (value,) = sweep(
            lambda *chunk: [dense.scores(*chunk).amax(-1)], "xtphg", "v", (x, t, p, theta, gamma)
        )
        return value.to(x.dtype), value
    value, index = sweep(lambda *chunk: dense.scores(*chunk).max(-1), "xtphg", "vv", (x, t, p, theta, gamma))
    twins = _first_twins([part for part in (p, theta, gamma[..., None]) if part is not None])
    return value.to(x.dtype), twins.mT.gather(1, index)


def max_plus_backward(
    grad: Tensor,
    index: Tensor,
    x: Tensor,
    t: Any,
    p: Tensor,
    theta: Any,
    gamma: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    tensors, kinds = (x, t, p, theta, gamma, grad, index), select("xtphg", needs)
    results = sweep(partial(dense.winners_gradient, needs), "xtphgvv", kinds, tensors, dense.winners_width)
    return spread(narrow(results, kinds, tensors), needs)


def log_sum_exp(
    x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: float | Tensor
) -> tuple[Tensor, Tensor]:
    def reduce(*chunk: Any) -> tuple[Tensor, Tensor]:
        s = dense.scores(*chunk[:5])
        top = s.amax(-1, keepdim=True)
        mass = dense.exponents(s, top, chunk[5]).exp_().sum(-1, keepdim=True)
        return (top + dense.column(chunk[5]) * mass.log()).squeeze(-1), torch.cat([top, mass], -1)

    value, state = sweep(reduce, INPUTS, "vv", (x, t, p, theta, gamma, eps))
    return value.to(x.dtype), state


def log_sum_exp_backward(
    grad: Tensor,
    state: Tensor,
    x: Tensor,
    t: Any,
    p: Tensor,
    theta: Any,
    gamma: Tensor,
    eps: float | Tensor,
    needs: Sequence[bool],
) -> Gradients:
    # The state goes unused: a matrix product need not round as it did in the forward pass.
    tensors, kinds = (x, t, p, theta, gamma, eps, grad), select(INPUTS, needs)
    results = sweep(partial(dense.gradient, needs), INPUTS + "v", kinds, tensors)
    return spread(narrow(results, kinds, tensors), needs)


def _first_twins(parts: list[Tensor]) -> Tensor:
    """For each neuron [C, H, m], the lowest index of a neuron with the same parameters.

    A matrix product rounds identical rows differently, so any of them may win. A 64-bit hash finds them
    without reading a value back from the device.
    """
    if all(part.stride(0) == 0 for part in parts) and len(parts[0]) > 1:
        return _first_twins([part[:1] for part in parts]).expand(parts[0].shape[:3])
    key = parts[0].new_zeros(parts[0].shape[:3], dtype=torch.int64)
    column = 1
    for part in parts:
        for block in part.split(max(1, CPU_CHUNK // key.numel()), -1):
            bits = (block.double() if block.dtype is torch.float64 else block.float()) + 0.0  # -0.0 is 0.0
            words = bits.view(torch.int64 if bits.dtype is torch.float64 else torch.int32).long()
            words += torch.arange(column, column + block.shape[-1], device=key.device) * 0x2545F4914F6CDD1D
            for _ in range(2):
                words.bitwise_xor_(words >> 31).mul_(0x5851F42D4C957F2D)
            key += words.sum(-1)
            column += block.shape[-1]
    ordered, order = key.sort(stable=True)
    return order.gather(-1, torch.searchsorted(ordered, key))
