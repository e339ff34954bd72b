"""Derivatives of a problem so small that Python's time outweighs the arithmetic, in a few torch operations.

The arguments are in the users' shapes, with at most one time and a float eps. Max-plus gets its winners from
the kernel, so the tie rule is the same. Anything that is not finite gives None, and the general path serves.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

SCORES = 2**14  # Where `momentum` on the kernels overtakes; slower general paths do so at a multiple.
POINTS = 1024  # Gradients add up over the points in the inputs' own precision.


def fits(x: Tensor, theta: Any, gamma: Tensor, multiple: float) -> bool:
    """Whether the functions below apply, up to a `multiple` of SCORES. Only a CPU reads values for free."""
    points = x.numel() // x.shape[-1]
    return (
        0 < points <= POINTS
        and points * gamma.numel() <= SCORES * multiple
        and x.is_cpu
        and x.itemsize >= 4
        and (theta is None or theta.ndim == gamma.ndim)
        and not torch.is_autocast_enabled("cpu")
    )


def of_winners(quantity: str, p: Tensor, theta: Tensor, value: Tensor, index: Tensor) -> Tensor | None:
    """Max-plus's "momentum" or "time_derivative", for one head."""
    if not _finite(value):
        return None
    return embedding(index, p) if quantity == "momentum" else -theta.take(index)


def of_weights(quantity: str, x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: float) -> Any:
    """Log-sum-exp's "momentum", "time_derivative" or, without autograd, "laplacian", for one head."""
    w = _exponents(x, t, p, theta, gamma, eps).softmax(-1)
    if quantity == "laplacian":
        # Distances from the mean do not cancel, and about a neuron the mean keeps its digits.
        p = p - p[int(gamma.argmin())]
        distances = torch.cdist(w.view(-1, len(p)) @ p, p, compute_mode="donot_use_mm_for_euclid_dist")
        result = distances.square_().view_as(w).mul_(w).sum(-1).div_(eps)
    else:
        result = w @ p if quantity == "momentum" else -(w @ theta)
    return result if _finite(result) else None


def gradients(
    needs: Sequence[bool], inputs: Sequence[Any], eps: float | None, grad: Tensor, index: Tensor
) -> list[Tensor | None] | None:
    """Differentiable gradients of x, t, p, theta and gamma, from the value's. Max-plus needs the `index`."""
    x, t, p, theta, gamma = inputs
    heads, neurons, dim = (1, *p.shape)[-3:]
    timed = isinstance(t, Tensor)
    if p.ndim == 3:
        p, gamma, theta = p.flatten(0, 1), gamma.flatten(), None if t is None else theta.flatten()
    x, t, grad = x.reshape(-1, dim), t.reshape(-1) if timed else t, grad.reshape(-1, heads, 1)
    if eps is None:
        a = grad.new_zeros(len(x), heads, neurons).scatter(-1, index.view(-1, heads, 1), grad)
    else:
        a = _exponents(x, t, p, theta, gamma, eps).view(-1, heads, neurons).softmax(-1) * grad
    a = a.flatten(1)
    bias = -a.sum(0) if needs[3] or needs[4] else None
    results = [
        a @ p if needs[0] else None,
        -(a @ theta) if needs[1] else None,
        a.T @ x if needs[2] else None,
        (-(t @ a) if timed else bias * t) if needs[3] else None,
        bias if needs[4] else None,
    ]
    if not all(result is None or _finite(result) for result in results):
        return None
    return [
        result if result is None or result.shape == like.shape else result.view(like.shape)
        for result, like in zip(results, inputs, strict=True)
    ]


def _exponents(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: float) -> Tensor:
    """Dividing last keeps equal scores equal."""
    if isinstance(t, Tensor):
        gamma = gamma.addcmul(t[..., None], theta)
    elif t is not None:
        gamma = gamma.add(theta, alpha=t)
    return linear(x, p).sub_(gamma).div_(eps)


def _finite(a: Tensor) -> bool:
    return math.isfinite((a.detach() if a.requires_grad else a).sum().item())
