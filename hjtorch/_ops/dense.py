"""The formulas in plain, differentiable torch, for a chunk of points whose scores fit in memory.

Shapes are those of `backend.py`. Scores and weights are [C, B, H, m].
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor


def total(*terms: Tensor | None) -> Any:
    """The sum of the terms that are not None, or None."""
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def scores(x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor) -> Tensor:
    flat = torch.baddbmm(-gamma.flatten(1)[:, None], x, p.flatten(1, 2).mT)
    if t is not None and theta is not None:
        flat = torch.baddbmm(flat, -t, theta.flatten(1, 2).mT)
    return flat.unflatten(2, p.shape[1:3])


def exponents(s: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """(s - top) / eps, and top [C, B, H, 1]: the largest score, held constant.

    Exponents too low to matter become one finite number whose exponential is 0. That keeps 0 * inf out of
    every derivative, and slow subnormal numbers out of the matrix products.
    """
    eps = eps[:, None, None, None]
    fixed = torch.where(eps > 0, eps.detach(), math.nan)
    top = s.detach().amax(-1, keepdim=True)
    z = (s - top.masked_fill(top == -math.inf, 0)).div_(fixed)
    z = torch.threshold(z, 0.8 * math.log(torch.finfo(s.dtype).tiny), -1e3)
    return z * (fixed / eps) if eps.requires_grad else z, top


def entropy(w: Tensor, z: Tensor) -> Tensor:
    """-sum w log w, the derivative of log-sum-exp in eps. The largest weight is exp(max z) / sum exp z."""
    best, index = w.max(-1, keepdim=True)
    return (z.gather(-1, index) - best.log()).squeeze(-1) - (w * z).sum(-1)


def pull_back(a: Tensor, x: Any, t: Any, p: Any, theta: Any, needs: Sequence[bool]) -> list[Tensor | None]:
    """Gradients of sum(a * scores) in x, t, p, theta and gamma. A factor that is None gives None."""
    flat, neurons = a.flatten(2), a.shape[2:]
    return [
        flat @ p.flatten(1, 2) if needs[0] and p is not None else None,
        -(flat @ theta.flatten(1, 2)) if needs[1] and theta is not None else None,
        (flat.mT @ x).unflatten(1, neurons) if needs[2] and x is not None else None,
        -(flat.mT @ t).unflatten(1, neurons) if needs[3] and t is not None else None,
        -a.sum(1) if needs[4] else None,
    ]


def gradient(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """Log-sum-exp's gradients in x, t, p, theta, gamma and eps, from these six and that of the value."""
    x, t, p, theta, gamma, eps, grad = tensors
    z, top = exponents(scores(x, t, p, theta, gamma), eps)
    w = z.softmax(-1)
    grad = grad.masked_fill(top[..., 0] == -math.inf, 0)
    results = pull_back(w * grad[..., None], x, t, p, theta, needs)
    results.append((grad * entropy(w, z)).sum((1, 2)) if needs[5] else None)
    return [result for result in results if result is not None]


def curvature(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """How log-sum-exp's six gradients, and its value, change along a direction.

    The tensors are those of `gradient`, then the direction's six parts, of which any may be None. The Hessian
    is symmetric, so this is both the forward and the reverse derivative of `gradient`.
    """
    x, t, p, theta, gamma, eps, grad, dx, dt, dp, dtheta, dgamma, deps = tensors
    z, top = exponents(scores(x, t, p, theta, gamma), eps)
    w = z.softmax(-1)
    ignored = top[..., 0] == -math.inf

    ds = (torch.zeros_like(gamma) if dgamma is None else -dgamma).flatten(1)[:, None]
    for left, right, sign in (dx, p, 1), (x, dp, 1), (dt, theta, -1), (t, dtheta, -1):
        if left is not None and right is not None:
            ds = torch.baddbmm(ds, sign * left, right.flatten(1, 2).mT)
    ds = ds.unflatten(2, p.shape[1:3])
    mean = (w * ds).sum(-1)

    results: list[Tensor | None] = [None] * 6
    if any(needs[:6]):
        grad = grad.masked_fill(ignored, 0)
        centred = ds - mean[..., None]
        if deps is not None:
            centred = centred - (z - (w * z).sum(-1, keepdim=True)) * deps[:, None, None, None]
        weighted = w * grad[..., None]
        change = (weighted * centred).div_(eps[:, None, None, None])
        through_weights = pull_back(change, x, t, p, theta, needs)
        through_factors = pull_back(weighted, dx, dt, dp, dtheta, (*needs[:4], False))
        results = [total(*pair) for pair in zip(through_weights, through_factors, strict=True)]
        results.append(-(change * z).sum((1, 2, 3)) if needs[5] else None)
    if needs[6]:
        slope = mean if deps is None else mean + deps[:, None, None] * entropy(w, z)
        results.append(slope.masked_fill(ignored, 0))
    return [result for result in results if result is not None]


def laplacian(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """The variance of p under log-sum-exp's weights, over eps.

    E|p|^2 - |E p|^2 cancels where one weight is nearly 1, and where the p are close together. So the moments
    are taken about the winner, whose own term is then exactly 0, from centred p and in float64.
    """
    x, t, p, theta, gamma, eps = tensors
    z, top = exponents(scores(x, t, p, theta, gamma), eps)
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    w = z.softmax(-1).transpose(1, 2)  # [C, H, B, m]
    index = w.detach().max(-1, keepdim=True).indices
    others = w.scatter(-1, index, 0).to(wide)
    p = p.to(wide)
    p = p - p.gather(2, gamma.argmin(-1)[..., None, None].expand(-1, -1, 1, p.shape[-1])).detach()
    winner = p.gather(2, index.expand(-1, -1, -1, p.shape[-1]))
    mass, first = others.sum(-1, keepdim=True), others @ p
    second = others @ p.square().sum(-1, keepdim=True)
    offset = first - mass * winner
    variance = second[..., 0] - (winner * (first + offset) + offset.square()).sum(-1)
    return [(variance.mT.to(x.dtype) / eps[:, None, None]).masked_fill(top[..., 0] == -math.inf, 0)]


def of_winners(parameter: Tensor, index: Tensor) -> Tensor:
    """Each winner's row of `parameter` [C, H, m, k], as [C, B, H, k]."""
    return parameter.transpose(1, 2).gather(1, index[..., None].expand(-1, -1, -1, parameter.shape[-1]))
