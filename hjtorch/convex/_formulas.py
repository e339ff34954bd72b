"""Closed forms for |M x|: its value, its dual, its proximal map and the projection onto its unit ball.

A matrix M is [m, n], or a diagonal given as [n] or as one number. A diagonal is never expanded.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._inputs.points import in_float64
from hjtorch._precision import matmul
from hjtorch.convex._function import ProximalMap

MATRIX_SHAPES = {0: "a number", 1: "a diagonal [n]", 2: "a matrix [m, n]"}
_DUAL_ORDER = {1: math.inf, 2: 2, math.inf: 1}


def product(matrix: Tensor | None, x: Tensor) -> Tensor:
    """M x, for x [..., n]."""
    if matrix is None:
        return x
    return matmul(x, matrix.to(x).T) if matrix.ndim == 2 else x * matrix.to(x)


def dual_norm(p: Tensor, order: float, matrix: Tensor | None) -> Tensor:
    """The largest <p, x> with |M x| <= 1. That is the least dual norm of a q with M^T q = p, or infinity."""
    if matrix is None:
        return vector_norm(p, _DUAL_ORDER[order], dim=-1)
    if matrix.ndim < 2:
        matrix = matrix.to(p)
        q, unbounded = p / matrix.where(matrix != 0, 1), ((matrix == 0) & (p != 0)).any(-1)
    else:
        q, unbounded, rank = _shortest_solution(matrix, p)
        if order != 2 and rank < len(matrix):
            raise NotImplementedError(
                f"The dual of a {order:g}-norm has a closed form only if the rows of matrix are independent, "
                f"but those of this {list(matrix.shape)} matrix are not."
            )
    norm = vector_norm(q, _DUAL_ORDER[order], dim=-1).masked_fill(unbounded, math.inf)
    return norm.to(p.dtype).to(p.device)


def _shortest_solution(matrix: Tensor, p: Tensor) -> tuple[Tensor, Tensor, int]:
    """In float64, the shortest q [..., m] with M^T q = p, whether there is none [...], and the rank of M."""
    matrix_eps, p_eps = (max(matrix.shape) * torch.finfo(a.dtype).eps for a in (matrix, p))
    p = in_float64(p)
    matrix = in_float64(matrix).to(p.device)
    # With rows and columns of similar lengths, the rank does not depend on the units of either.
    balanced, units = matrix.detach(), p.new_ones(matrix.shape[1])
    for _ in range(16):
        lengths = vector_norm(balanced, dim=0)
        lengths = lengths.where(lengths > 0, 1)
        balanced, units = balanced / lengths, units * lengths
        rows = vector_norm(balanced, dim=1, keepdim=True)
        balanced = balanced / rows.where(rows > 0, 1)
    matrix, p = matrix / units, p / units
    _, gains, axes = torch.linalg.svd(balanced, full_matrices=False)
    rank = int((gains > matrix_eps * gains[0]).sum())
    axes = axes[:rank].T
    along = p.detach() @ axes
    rounding = 16 * max(matrix_eps, p_eps) * vector_norm(along / gains[:rank], 1, dim=-1)
    unbounded = (vector_norm(along @ axes.T - p.detach(), dim=-1) > rounding) & (rank < len(axes))
    # QR keeps the digits of a short row if the longest rows and the longest columns come first.
    axes = axes @ torch.linalg.svd(matrix.detach() @ axes, full_matrices=False).Vh.T
    order = vector_norm(matrix.detach(), dim=1).argsort(descending=True)
    basis, triangle = torch.linalg.qr(matrix[order] @ axes)
    inverse = torch.linalg.solve_triangular(triangle, basis.T, upper=True)
    return p @ axes @ inverse[:, order.argsort()], unbounded, rank


def leading_sums(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each k, the sums of weights * values and of the weights over the k largest values, [..., n].

    The level at which sum_i weights_i (values_i - level)+ = a + b level is the largest over k of
    (first sum - a) / (second sum + b).
    """
    values, order = values.sort(-1, descending=True)
    weights = weights.expand_as(values).gather(-1, order)
    return (weights * values).cumsum(-1), weights.cumsum(-1)


def norm_proximal_map(order: float, squared: bool, matrix: Tensor | None, like: Tensor) -> ProximalMap | None:
    """The proximal map of |M x| or of |M x|^2 / 2, if it has a closed form."""
    matrix = like.new_ones(()) if matrix is None else matrix.to(like)
    if order == 2:
        gains, shrink = _principal_axes(matrix)

        def two_norm(x: Tensor, step: Tensor) -> Tensor:
            cost = step * gains.square()
            if squared:
                return shrink(x, lambda _: cost / (1 + cost))
            return shrink(x, lambda along: _ratio(cost, _secular_root(gains * along, cost) + cost))

        return two_norm
    if matrix.ndim == 2:
        return None
    gains = matrix.abs()
    divisors = gains.where(gains > 0, 1)

    def one_norm(x: Tensor, step: Tensor) -> Tensor:
        if squared:
            totals, weights = leading_sums(x.abs() / divisors, gains.square())
            step = (step * totals / (1 + step * weights)).amax(-1, keepdim=True)
        return x - x.clamp(-step * gains, step * gains)

    def infinity_norm(x: Tensor, step: Tensor) -> Tensor:
        totals, weights = leading_sums(x.abs() * gains, divisors**-2)
        levels = totals / (weights + step) if squared else (totals - step) / weights
        limit = levels.amax(-1, keepdim=True).clamp_min(0) / divisors
        return x.clamp(-limit, limit).where(gains > 0, x)

    return one_norm if order == 1 else infinity_norm


def project_on_ellipsoid(x: Tensor, matrix: Tensor) -> Tensor:
    """The nearest point to x with |M x| <= 1."""
    gains, shrink = _principal_axes(matrix.to(x))
    radii = (gains > 0) / gains.where(gains > 0, 1)

    def share(along: Tensor) -> Tensor:
        multiplier = _secular_root(along * radii, radii.square())
        return multiplier * gains.square() / (1 + multiplier * gains.square())

    return shrink(x, share)


def _principal_axes(matrix: Tensor) -> tuple[Tensor, Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]]:
    """The singular values of M, and a function that removes a share of x along each singular vector.

    That function takes x, and a function from the coordinates of x along these vectors to the shares.
    """
    if matrix.ndim < 2:
        return matrix.abs(), lambda x, share: x * (1 - share(x))
    _, gains, axes = torch.linalg.svd(matrix, full_matrices=False)

    def shrink(x: Tensor, share: Callable[[Tensor], Tensor]) -> Tensor:
        along = matmul(x, axes.T)
        return x - matmul(along * share(along), axes)

    return gains, shrink


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b for b >= 0, where a is 0 whenever b is."""
    return a / b.where(b > 0, 1)


def _secular_root(a: Tensor, shifts: Tensor) -> Tensor:
    """The least r >= 0, [..., 1], with |a / (r + shifts)| <= 1.

    The reciprocal of that norm is concave in r, so Newton's method on it rises to the root.
    """
    if shifts.shape[-1:] in ((), (1,)):
        return (vector_norm(a, dim=-1, keepdim=True) - shifts).clamp_min(0)

    def newton(root: Tensor) -> Tensor:
        terms = _ratio(a, root + shifts)
        length = vector_norm(terms, dim=-1, keepdim=True)
        slope = _ratio(terms.square(), root + shifts).sum(-1, keepdim=True)
        return (root + _ratio((length - 1) * length.square(), slope)).clamp_min(0)

    with torch.no_grad():
        root = (a.abs() - shifts).amax(-1, keepdim=True).clamp_min(0)
        for _ in range(100):
            before, root = root, torch.maximum(root, newton(root))
            if not (root > before * (1 + torch.finfo(a.dtype).eps ** 0.5)).any():
                break
    return newton(root)  # The last step carries the derivatives.
