"""The formulas in plain, differentiable torch, for a chunk of points whose scores fit in memory.

Shapes are those of `backend.py`. Scores and weights are [C, B, H, m].
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor

# With no more neurons than this, a matrix product with all of them is cheaper than gathering the winners.
FEW_NEURONS = 16
LANES = 8  # Of a CPU's vector.


def total(*terms: Tensor | None) -> Any:
    """The sum of the terms that are not None, or None."""
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def scores(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor) -> Tensor:
    return _bilinear(gamma, [(x, p, 1), (t, theta, -1)])


def _bilinear(gamma: Tensor, terms: Sequence[tuple[Any, Any, int]], across: bool = False) -> Tensor:
    """The sum of sign * <points, neurons> over the terms that have both, minus gamma. With none, B is 1.

    With `across`, the points are the last axis in memory.
    """
    clouds, heads, count = gamma.shape
    flat, scale = gamma.reshape((clouds, heads * count, 1) if across else (clouds, 1, heads * count)), -1
    for points, neurons, sign in terms:
        if points is not None and neurons is not None:
            left, right = (neurons.flatten(1, 2), points) if across else (points, neurons.flatten(1, 2))
            flat, scale = torch.baddbmm(flat, left, right.mT, beta=scale, alpha=sign), 1
    flat = flat if scale == 1 else -flat
    return (flat.mT if across else flat).view(clouds, -1, heads, count)


def _across(x: Tensor, gamma: Tensor) -> bool:
    """Whether to put the points last: a CPU vectorises along that axis, which few neurons would not fill."""
    return x.is_cpu and gamma.shape[-1] < LANES <= x.shape[1]


def column(eps: float | Tensor) -> Any:
    """eps, or a change in it, shaped to meet the scores."""
    return eps.view(-1, 1, 1, 1) if isinstance(eps, Tensor) else eps


def exponents(s: Tensor, top: Tensor, eps: float | Tensor) -> Tensor:
    """(s - top) / eps, in place of s, where top [C, B, H, 1] is the largest score, held constant.

    Exponents too low to matter become one finite number whose exponential is 0. That keeps 0 * inf out of
    every derivative, and slow subnormal numbers out of the matrix products.
    """
    limits, eps = torch.finfo(s.dtype), column(eps)
    fixed = torch.where(eps > 0, eps.detach(), math.nan) if isinstance(eps, Tensor) else eps
    z = torch.threshold_(s.sub_(top.clamp(min=limits.min)).div_(fixed), 0.8 * math.log(limits.tiny), -1e3)
    return z * (fixed / eps) if isinstance(eps, Tensor) and eps.requires_grad else z


def weights(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: Any) -> tuple[Tensor, ...]:
    """The softmax weights, their exponents, and where [C, B, H, 1] every neuron is ignored."""
    across = _across(x, gamma)
    s = _bilinear(gamma, [(x, p, 1), (t, theta, -1)], across)
    top = s.detach().amax(-1, keepdim=True)
    z = exponents(s, top, eps)
    return z.movedim(1, 3).softmax(2).movedim(3, 1) if across else z.softmax(-1), z, top.isneginf()


def entropy(w: Tensor, z: Tensor) -> Tensor:
    """-sum w log w [C, B, H, 1], the derivative of log-sum-exp in eps."""
    return z.exp().sum(-1, keepdim=True).clamp(min=0.5).log() - (w * z).sum(-1, keepdim=True)


def pull_back(a: Tensor, x: Any, t: Any, p: Any, theta: Any, needs: Sequence[bool]) -> list[Tensor | None]:
    """Gradients of sum(a * scores) in x, t, p, theta and gamma. A factor that is None gives None."""
    flat, neurons = a.flatten(2), (a.shape[0], *a.shape[2:])
    return [
        flat.bmm(p.flatten(1, 2)) if needs[0] and p is not None else None,
        -flat.bmm(theta.flatten(1, 2)) if needs[1] and theta is not None else None,
        x.mT.bmm(flat).mT.view(*neurons, -1) if needs[2] and x is not None else None,
        -t.mT.bmm(flat).mT.view(*neurons, -1) if needs[3] and t is not None else None,
        -a.sum(1) if needs[4] else None,
    ]


def gradient(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """Log-sum-exp's gradients in x, t, p, theta, gamma and eps, from these six and that of the value."""
    x, t, p, theta, gamma, eps, grad = tensors
    w, z, ignored = weights(x, t, p, theta, gamma, eps)
    grad = grad.unsqueeze(-1).masked_fill(ignored, 0)
    results = pull_back(w * grad, x, t, p, theta, needs)
    results.append((grad * entropy(w, z)).sum((1, 2, 3)) if needs[5] else None)
    return [result for result in results if result is not None]


def curvature(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """How log-sum-exp's six gradients, and its value, change along a direction.

    The tensors are those of `gradient`, then the direction's six parts, of which any may be None. The Hessian
    is symmetric, so this is both the forward and the reverse derivative of `gradient`.
    """
    x, t, p, theta, gamma, eps, grad, dx, dt, dp, dtheta, dgamma, deps = tensors
    w, z, ignored = weights(x, t, p, theta, gamma, eps)
    if deps is None and not needs[5]:
        del z  # Each matrix goes as soon as it can, so that chunks can be larger.
    terms = [(dx, p, 1), (x, dp, 1), (dt, theta, -1), (t, dtheta, -1)]
    ds = _bilinear(torch.zeros_like(gamma) if dgamma is None else dgamma, terms, _across(x, gamma))
    mean = (w * ds).sum(-1, keepdim=True)

    results: list[Tensor | None] = [None] * 7
    if needs[6]:
        slope = mean if deps is None else mean + column(deps) * entropy(w, z)
        results[6] = slope.masked_fill(ignored, 0).squeeze(-1)
    if any(needs[:6]):
        ds = ds - mean
        if deps is not None:
            ds -= (z - (w * z).sum(-1, keepdim=True)) * column(deps)
        w = w * grad.unsqueeze(-1).masked_fill(ignored, 0)
        dw = (w * ds).div_(column(eps))
        through_weights = pull_back(dw, x, t, p, theta, needs)
        through_factors = pull_back(w, dx, dt, dp, dtheta, (*needs[:4], False))
        results[:5] = map(total, through_weights, through_factors)
        results[5] = -(dw * z).sum((1, 2, 3)) if needs[5] else None
    return [result for result in results if result is not None]


def laplacian(*tensors: Any) -> list[Tensor]:
    """The variance of p under log-sum-exp's weights, over eps.

    E|p|^2 - |E p|^2 cancels where one weight is nearly 1, and where the p are close together. So the moments
    are taken about the winner, whose own term is then exactly 0, from centred p and in float64.
    """
    x, t, p, theta, gamma, eps = tensors
    s = scores(x, t, p, theta, gamma)
    top, index = s.detach().max(-1, keepdim=True)
    w = exponents(s, top, eps).softmax(-1)
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    others = w.to(wide, copy=True).scatter_(-1, index, 0).transpose(1, 2)  # [C, H, B, m]
    p = p.to(wide) - of_winners(p.detach(), gamma.argmin(-1)[:, None]).transpose(1, 2)
    winner = of_winners(p, index.squeeze(-1)).transpose(1, 2)
    first, second = others @ p, others @ (p * p).sum(-1, keepdim=True)
    offset = first - others.sum(-1, keepdim=True) * winner
    variance = second - (winner * (first + offset) + offset * offset).sum(-1, keepdim=True)
    return [(variance.transpose(1, 2).to(x.dtype) / column(eps)).masked_fill(top == -math.inf, 0).squeeze(-1)]


def of_winners(parameter: Tensor, index: Tensor) -> Tensor:
    """Each winner's row of `parameter` [C, H, m, k], as [C, B, H, k]."""
    return parameter.transpose(1, 2).gather(1, index[..., None].expand(-1, -1, -1, parameter.shape[-1]))


def winners_width(neurons: int, dim: int) -> int:
    """How many numbers the two functions below hold for a point and a head."""
    return neurons if neurons <= FEW_NEURONS else dim


def winners_gradient(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    """Max-plus's gradients in x, t, p, theta and gamma, from these five, the value's, and the index."""
    x, t, p, theta, gamma, grad, index = tensors
    grad = grad.unsqueeze(-1)
    if p.shape[2] <= FEW_NEURONS:
        chosen = grad.new_zeros(*index.shape, p.shape[2]).scatter_(-1, index.unsqueeze(-1), grad)
        return [result for result in pull_back(chosen, x, t, p, theta, needs) if result is not None]

    def scatter(terms: Tensor) -> Tensor:
        sums, terms = terms.new_zeros(*gamma.shape, terms.shape[-1]), terms.transpose(1, 2)
        return sums.scatter_add_(2, index.mT.unsqueeze(-1).expand_as(terms), terms)

    rules = (
        lambda: (grad * of_winners(p, index)).sum(2),
        lambda: -(grad * of_winners(theta, index)).sum(2),
        lambda: scatter(grad * x.unsqueeze(2)),
        lambda: scatter(-grad * t.unsqueeze(2)),
        lambda: scatter(-grad).squeeze(-1),
    )
    return [rule() for rule in compress(rules, needs)]


def winners_slope(*tensors: Any) -> list[Tensor]:
    """How max-plus changes along a direction, from the tensors of `curvature` with the index for grad."""
    x, t, p, theta, gamma, _, index, dx, dt, dp, dtheta, dgamma, _ = tensors
    terms = [(dx, p, 1), (x, dp, 1), (dt, theta, -1), (t, dtheta, -1)]
    if p.shape[2] <= FEW_NEURONS:
        ds = _bilinear(torch.zeros_like(gamma) if dgamma is None else dgamma, terms)
        return [ds.expand(*index.shape, -1).gather(-1, index.unsqueeze(-1)).squeeze(-1)]
    slope = x.new_zeros(index.shape) if dgamma is None else -dgamma.mT.gather(1, index)
    for points, neurons, sign in terms:
        if points is not None and neurons is not None:
            slope = slope.add((points.unsqueeze(2) * of_winners(neurons, index)).sum(-1), alpha=sign)
    return [slope]
