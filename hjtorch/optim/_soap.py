"""The preconditioner of the stochastic regime: that of SOAP (Vyas et al., 2024).

Each gradient is reshaped to a matrix X. U and W follow the eigenvectors of the running averages of X Xᵀ and
XᵀX, and v is the running average of (UᵀX W)². Then

    P(M) = s U [(UᵀM W) / √(v + FLOOR · mean v)] Wᵀ,

where s is 1, or less for a layer with many more inputs than outputs.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from hjtorch.optim._space import State

DECAY = 0.97
FLOOR = 1e-3
MAX_SIDE = 512  # a longer side keeps the identity as its basis
SHIFT = 1e-3
ROUNDING = 300  # rounding errors of a weight's gradient, below which that of its bias is damped
LEAST_FACTOR = 0.2


@cache
def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest matrix that splits the axes in two, which also suits weights stacked over layers."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
    return min(splits, key=max)


def width_factor(weight: Tensor) -> float:
    """s for a layer's weight. The noise that an update adds to an output grows as the root of its inputs."""
    outputs, inputs = len(weight), weight.numel() / len(weight)
    return min(1.0, max(LEAST_FACTOR, math.sqrt(2 * outputs / inputs)))


def _has_basis(side: int, other: int) -> bool:
    return 1 < side <= MAX_SIDE and other > 1


def work(shape: tuple[int, ...]) -> int:
    """The multiply-adds of `update` and `apply`."""
    m, n = matrix_shape(shape)
    return 4 * m * n * (m * _has_basis(m, n) + n * _has_basis(n, m))


def rotate(x: Tensor, left: Tensor | None, right: Tensor | None, *, back: bool = False) -> Tensor:
    """UᵀX W, or U X Wᵀ on the way back; None is the identity."""
    if left is not None:
        x = (left if back else left.T) @ x
    return x if right is None else x @ (right.T if back else right)


def _follow(covariance: Tensor, basis: Tensor) -> Tensor:
    """One step of orthogonal iteration.

    Unlike an eigendecomposition, it is continuous in a covariance of low rank, thanks to the shift. So runs
    that differ by rounding, such as one process and two, stay together.
    """
    scale = covariance.trace().clamp_min(torch.finfo(basis.dtype).tiny) / len(basis)
    # This is the Q of torch.linalg.qr, without the time that it spends on R.
    return torch.orgqr(*torch.geqrf(torch.addmm(basis, covariance / scale, basis, beta=SHIFT)))


def update(state: State, gradient: Tensor, changes_basis: Callable[[int, int], bool]) -> State:
    """The statistics after one more gradient. `state` is left as it is, so a step can be undone."""
    x = gradient.view(matrix_shape(gradient.shape))
    new = dict(state)
    count = new["count"] = state.get("count", 0) + 1
    weight = max(1 - DECAY, 1 / count)
    variance = state["variance"] if count > 1 else torch.zeros_like(x)
    for side, rows in (("left", x), ("right", x.T)):
        if not _has_basis(*rows.shape):
            continue
        key = f"{side}_covariance"
        if count == 1:
            new[key] = new[side] = torch.eye(len(rows), dtype=x.dtype, device=x.device)
        new[key] = torch.addmm(new[key], rows, rows.T, beta=1 - weight, alpha=weight)
        if changes_basis(count, len(rows)):
            old, new[side] = new[side], _follow(new[key], new[side])
            overlap = (old.T @ new[side]).square_()
            variance = overlap.T @ variance if side == "left" else variance @ overlap
    new["variance"] = variance.lerp(rotate(x, new.get("left"), new.get("right")).square(), weight)
    return new


def apply(state: State, vector: Tensor, weight: State | None, factor: float) -> Tensor:
    """P(vector), as a matrix, for s = `factor`.

    For a bias, `weight` may be the state of its layer's weight. Before batch norm, the gradient of a bias is
    only rounding error. If P enlarged that, the bias would wander, and the running mean would lag behind it.
    """
    variance, left, right = state["variance"], state.get("left"), state.get("right")
    scale, limits = variance.add(variance.mean(), alpha=FLOOR), torch.finfo(variance.dtype)
    if weight is not None:
        scale.add_(weight["variance"].mean(), alpha=(ROUNDING * limits.eps) ** 2)
    scale.clamp_min_(limits.tiny).rsqrt_()
    scale.mul_(rotate(vector.view(variance.shape), left, right))
    if factor != 1:
        scale.mul_(factor)
    return rotate(scale, left, right, back=True)
