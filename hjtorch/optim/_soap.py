"""The preconditioner of the stochastic regime: that of SOAP (Vyas et al., 2024).

Each gradient is reshaped to a matrix X. U and W follow the eigenvectors of the running averages of X Xᵀ and
XᵀX, and v is the running average of (UᵀX W)². Then

    P(M) = s U [(UᵀM W) / √(v + FLOOR · mean v)] Wᵀ,

where s is 1, or less for a layer with many more inputs than outputs.

A long side has a *partial* basis B, of the leading eigenvectors only. Its U is then [B, I − B Bᵀ], whose rows
are still orthonormal, and its running average is that of X Xᵀ B. It would move rows that never had a
gradient, such as an embedding's padding, so P leaves those out.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hjtorch.optim._space import State

DECAY = 0.97
FLOOR = 1e-3
MAX_SIDE = 512  # with a whole basis
MAX_PARTIAL_SIDE = 4096  # a longer side, such as a vocabulary, keeps the identity
RANK = 64  # of a partial basis
WAIT = 8  # gradients before it first turns. Fitted to fewer, it would leave too little variance outside it.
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


def _rank(side: int, other: int, longest: int) -> int:
    """The number of vectors in the basis of a side. With none, it keeps the identity."""
    return 0 if min(side, other) == 1 or side > longest else side if side <= MAX_SIDE else RANK


def work(shape: tuple[int, ...]) -> int:
    """The multiply-adds of `update` and `apply`."""
    m, n = matrix_shape(shape)
    ranks = (_rank(m, n, MAX_PARTIAL_SIDE), m), (_rank(n, m, MAX_PARTIAL_SIDE), n)
    return 4 * m * n * sum(rank if rank == side else 2 * rank for rank, side in ranks)


def _along(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    return x @ matrix if axis else matrix.T @ x


def rotate(x: Tensor, left: Tensor | None, right: Tensor | None, *, back: bool = False) -> Tensor:
    """UᵀX W, or U X Wᵀ on the way back; None is the identity, and a partial basis B is [B, I − B Bᵀ]."""
    for axis, basis in enumerate((left, right)):
        if basis is None:
            continue
        side, rank = basis.shape
        if side == rank:
            x = _along(x, basis.T if back else basis, axis)
        elif back:
            within, rest = x.split([rank, side], axis)
            x = _along(within - _along(rest, basis, axis), basis.T, axis).add_(rest)
        else:
            within = _along(x, basis, axis)
            x = torch.cat([within, _along(-within, basis.T, axis).add_(x)], axis)
    return x


def _first_basis(side: int, rank: int, like: Tensor) -> Tensor:
    """A partial one has the slowest cosines. Columns of the identity might all belong to dead units."""
    if rank == side:
        return torch.eye(side, dtype=like.dtype, device=like.device)
    places = torch.arange(side, dtype=like.dtype, device=like.device)
    return F.normalize(torch.outer((places + 0.5) * (math.pi / side), places[:rank]).cos(), dim=0)


def _follow(covariance: Tensor, basis: Tensor) -> Tensor:
    """One step of orthogonal iteration. For a partial basis, `covariance` is already multiplied by it.

    Unlike an eigendecomposition, it is continuous in a covariance of low rank, thanks to the shift. So runs
    that differ by rounding, such as one process and two, stay together.
    """
    whole = len(basis) == basis.shape[1]
    trace = covariance.trace() if whole else (covariance * basis).sum()
    covariance = covariance / (trace / len(basis)).clamp_min(torch.finfo(basis.dtype).tiny)
    image = torch.addmm(basis, covariance, basis, beta=SHIFT) if whole else covariance.add(basis, alpha=SHIFT)
    return torch.orgqr(*torch.geqrf(image))  # the Q of torch.linalg.qr, without the time that it spends on R


def update(state: State, gradient: Tensor, changes_basis: Callable[[int, int], bool], partial: bool) -> State:
    """The statistics after one more gradient. `state` is left as it is, so a step can be undone.

    The first gradient fixes the bases, of which some may be `partial`.
    """
    x = gradient.view(matrix_shape(gradient.shape))
    new, variance = dict(state), state.get("variance")
    count = new["count"] = state.get("count", 0) + 1
    weight = max(1 - DECAY, 1 / count)
    for axis, (side, rows) in enumerate((("left", x), ("right", x.T))):
        key = f"{side}_covariance"
        if count == 1 and (
            rank := _rank(len(rows), rows.shape[1], MAX_PARTIAL_SIDE if partial else MAX_SIDE)
        ):
            new[key] = new[side] = _first_basis(len(rows), rank, x)
        if (old := new.get(side)) is None:
            continue
        whole = len(old) == (rank := old.shape[1])
        new[key] = torch.addmm(
            new[key], rows, rows.T if whole else rows.T @ old, beta=1 - weight, alpha=weight
        )
        if not whole:
            new[f"{side}_seen"] = rows.abs().amax(1).add_(state.get(f"{side}_seen", 0)).sign_()
        if changes_basis(count, rank) and (whole or count > WAIT):
            new[side] = _follow(new[key], old)
            overlap = old.T @ new[side]
            new[key] = new[key] if whole else new[key] @ overlap
            if variance is not None:
                within, rest = variance.tensor_split([rank], axis)
                variance = torch.cat([_along(within, overlap.square_(), axis), rest], axis)
    squares = rotate(x, new.get("left"), new.get("right")).square()
    new["variance"] = squares if variance is None else variance.lerp(squares, weight)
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
    scale.mul_(rotate(vector.view(matrix_shape(vector.shape)), left, right))
    if factor != 1:
        scale.mul_(factor)
    result = rotate(scale, left, right, back=True)
    for side, lines in ("left", result.T), ("right", result):
        if (seen := state.get(f"{side}_seen")) is not None:
            lines.mul_(seen)
    return result
