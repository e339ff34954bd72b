"""The layers and their derivatives in plain, differentiable torch, for points whose scores fit in memory.

Every axis is present. With C batches, B points, H heads, m neurons, dimension n and N times:

    x [C, B, n]    t [C, B, N]    p [C, H, m, n]    theta [C, H, m, N]    gamma [C, H, m]
    eps [C] or a float    values and indices [C, B, H]    scores and weights [C, B, H, m]
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops.inputs import Inputs

# With no more neurons than this, a matrix product with all of them is cheaper than gathering the winners.
FEW_NEURONS = 16


def total(*terms: Tensor | None) -> Any:
    """The sum of the terms that are not None, or None."""
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def scores(inputs: Inputs) -> Tensor:
    return _bilinear(inputs.gamma, [(inputs.x, inputs.p, 1), (inputs.t, inputs.theta, -1)])


def _changing_products(inputs: Inputs, direction: Inputs) -> list[tuple[Tensor, Tensor, int]]:
    """The terms (points, neurons, sign) by which the scores change along a direction, besides gamma's."""
    x, t, p, theta, _, _ = inputs
    return [(direction.x, p, 1), (x, direction.p, 1), (direction.t, theta, -1), (t, direction.theta, -1)]


def _score_changes(inputs: Inputs, direction: Inputs) -> Tensor:
    gamma = torch.zeros_like(inputs.gamma) if direction.gamma is None else direction.gamma
    return _bilinear(gamma, _changing_products(inputs, direction))


def _bilinear(gamma: Tensor, terms: Sequence[tuple[Any, Any, int]]) -> Tensor:
    """The sum of sign * <points, neurons> over the terms that have both, minus gamma. With none, B is 1."""
    batches, heads, count = gamma.shape
    flat, scale = gamma.reshape(batches, 1, heads * count), -1
    for points, neurons, sign in terms:
        if points is not None and neurons is not None:
            flat, scale = torch.baddbmm(flat, points, neurons.flatten(1, 2).mT, beta=scale, alpha=sign), 1
    return (flat if scale == 1 else -flat).view(batches, -1, heads, count)


def per_score(eps: float | Tensor) -> Any:
    """eps, or a change in it, in a shape that broadcasts with the scores."""
    return eps.view(-1, 1, 1, 1) if isinstance(eps, Tensor) else eps


def exponents(s: Tensor, top: Tensor, eps: float | Tensor) -> Tensor:
    """(s - top) / eps, overwriting s, where top [C, B, H, 1] is the largest score, held constant.

    Exponents too low to matter become one finite number whose exponential is 0. That keeps 0 * inf out of
    every derivative, and slow subnormal numbers out of the matrix products.
    """
    limits, eps = torch.finfo(s.dtype), per_score(eps)
    fixed = torch.where(eps > 0, eps.detach(), math.nan) if isinstance(eps, Tensor) else eps
    z = torch.threshold_(s.sub_(top.clamp(min=limits.min)).div_(fixed), 0.8 * math.log(limits.tiny), -1e3)
    return z * (fixed / eps) if isinstance(eps, Tensor) and eps.requires_grad else z


def weights(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax weights, their exponents, and where [C, B, H, 1] every neuron is ignored."""
    s = scores(inputs)
    top = s.detach().amax(-1, keepdim=True)
    z = exponents(s, top, inputs.eps)
    return z.softmax(-1), z, top.isneginf()


def entropy(w: Tensor, z: Tensor) -> Tensor:
    """-sum w log w [C, B, H, 1], which is the derivative of log-sum-exp in eps."""
    return z.exp().sum(-1, keepdim=True).clamp(min=0.5).log() - (w * z).sum(-1, keepdim=True)


def score_gradients(a: Tensor, factors: Inputs, needs: Inputs) -> Inputs:
    """The gradients of sum(a * scores), other than in eps. A factor that is None gives None."""
    (x, t, p, theta, _, _), flat, neurons = factors, a.flatten(2), (a.shape[0], *a.shape[2:])
    return Inputs(
        x=flat.bmm(p.flatten(1, 2)) if needs.x and p is not None else None,
        t=-flat.bmm(theta.flatten(1, 2)) if needs.t and theta is not None else None,
        p=x.mT.bmm(flat).mT.view(*neurons, -1) if needs.p and x is not None else None,
        theta=-t.mT.bmm(flat).mT.view(*neurons, -1) if needs.theta and t is not None else None,
        gamma=-a.sum(1) if needs.gamma else None,
        eps=None,
    )


def hessian_product(flags: Sequence[bool], inputs: Inputs, grad: Any, _state: Any, *parts: Any) -> list[Any]:
    """How log-sum-exp's six gradients, and then its value, change along a direction of six parts."""
    needs, needs_value, direction = Inputs(*flags[:6]), flags[-1], Inputs(*parts)
    w, z, ignored = weights(inputs)
    if direction.eps is None and not needs.eps:
        del z  # Freeing each matrix early lets the chunks be larger.
    ds = _score_changes(inputs, direction)
    mean = (w * ds).sum(-1, keepdim=True)

    changes, of_value = Inputs(*[None] * 6), None
    if needs_value:
        of_value = mean if direction.eps is None else mean + per_score(direction.eps) * entropy(w, z)
        of_value = of_value.masked_fill(ignored, 0).squeeze(-1)
    if any(needs):
        ds = ds - mean
        if direction.eps is not None:
            ds -= (z - (w * z).sum(-1, keepdim=True)) * per_score(direction.eps)
        w = w * grad.unsqueeze(-1).masked_fill(ignored, 0)
        dw = ds.mul_(w).div_(per_score(inputs.eps))
        through_weights = score_gradients(dw, inputs, needs)
        through_factors = score_gradients(w, direction, needs._replace(gamma=False))
        changes = Inputs(*map(total, through_weights, through_factors))
        if needs.eps:
            changes = changes._replace(eps=-(dw * z).sum((1, 2, 3)))
    return [*changes, of_value]


def laplacian(inputs: Inputs) -> list[Tensor]:
    """The variance of p under log-sum-exp's weights, over eps.

    E|p|^2 - |E p|^2 cancels where one weight is nearly 1, and where the p are close together. So the moments
    are taken about the winner, whose own term is then exactly 0, from centred p and in float64.
    """
    x, _, p, _, gamma, eps = inputs
    s = scores(inputs)
    top, index = s.detach().max(-1, keepdim=True)
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    terms = exponents(s, top, eps).exp_()
    others = terms.to(wide, copy=True).scatter_(-1, index, 0).transpose(1, 2)  # [C, H, B, m]
    p = p.to(wide) - of_winners(p.detach(), gamma.argmin(-1)[:, None]).transpose(1, 2)
    squares = (p * p).sum(-1, keepdim=True)
    sums = (others @ torch.cat([p, squares, torch.ones_like(squares)], -1)).transpose(1, 2)
    mass = (terms.gather(-1, index) + sums[..., -1:]).clamp(min=0.5)  # It is 0 if every neuron is ignored.
    first, second, share = (sums / mass).split([p.shape[-1], 1, 1], -1)
    winner = of_winners(p, index.squeeze(-1))
    offset = first - share * winner
    variance = second - (winner * (first + offset) + offset * offset).sum(-1, keepdim=True)
    return [(variance.to(x.dtype) / per_score(eps)).squeeze(-1)]


def of_winners(parameter: Tensor, index: Tensor) -> Tensor:
    """Each winner's row of `parameter` [C, H, m, k], as [C, B, H, k]."""
    return parameter.transpose(1, 2).gather(1, index[..., None].expand(-1, -1, -1, parameter.shape[-1]))


def winners_width(neurons: int, dim: int) -> int:
    """How many numbers a derivative of max-plus holds for a point and a head."""
    return neurons if neurons <= FEW_NEURONS else dim


def winners_change(inputs: Inputs, index: Tensor, *parts: Any) -> list[Tensor]:
    """How max-plus changes along the direction with these six parts."""
    direction = Inputs(*parts)
    if inputs.gamma.shape[-1] <= FEW_NEURONS:
        ds = _score_changes(inputs, direction)
        return [ds.expand(*index.shape, -1).gather(-1, index.unsqueeze(-1)).squeeze(-1)]
    change = (
        inputs.x.new_zeros(index.shape) if direction.gamma is None else -direction.gamma.mT.gather(1, index)
    )
    for points, neurons, sign in _changing_products(inputs, direction):
        if points is not None and neurons is not None:
            change = change.add((points.unsqueeze(2) * of_winners(neurons, index)).sum(-1), alpha=sign)
    return [change]


# The remaining functions serve export, so they use only operators that ONNX has.


def _shifted(s: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
    """The largest score, and the exponents relative to it. s / eps alone could overflow."""
    top = s.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return top.squeeze(-1), (s - top) / eps


def value(inputs: Inputs) -> tuple[Tensor, Any]:
    """The value, and for max-plus the winner."""
    if inputs.eps is None:
        return scores(inputs).max(-1)
    top, z = _shifted(scores(inputs), inputs.eps)
    return top + inputs.eps * z.logsumexp(-1), None


def average(inputs: Inputs, parameter: Tensor) -> Tensor:
    """The winner's row of `parameter` [C, H, m, k], or the rows' mean under the softmax weights."""
    if inputs.eps is None:
        top, index = value(inputs)
        return of_winners(parameter, index) * top.detach().clamp(1, 1)[..., None]  # NaN stays NaN.
    return (_shifted(scores(inputs), inputs.eps)[1].softmax(-1).transpose(1, 2) @ parameter).transpose(1, 2)
