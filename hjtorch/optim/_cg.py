"""Preconditioned conjugate gradients that keeps its search directions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._ranks import Ranks
from hjtorch.optim._report import CGExit
from hjtorch.optim._space import Operator, wide

BASIS_ELEMENTS = 2**24  # bounds the memory for directions, beyond the two that CG cannot do without


class Solution(NamedTuple):
    step: Tensor
    directions: Tensor  # [k, n], orthonormal under A, so DᵀD inverts A on their span
    images: Tensor  # [k, n], A times each
    iterations: int
    exit: CGExit
    lowest: float = 0.0  # pᵀA p / pᵀp of the direction that showed negative curvature


def conjugate_gradients(
    product: Operator,
    b: Tensor,
    ranks: Ranks,
    *,
    tolerance: float,
    cap: int,
    precondition: Operator | None = None,
    remember: bool = True,
    first: Tensor | None = None,
    stall: float = 0.0,
    patience: int = 3,
) -> Solution:
    """Minimise ½ xᵀA x − bᵀx from x = 0, until ‖b − A x‖ ≤ tolerance.

    Args:
        remember: make each direction conjugate to all earlier ones, not just the last. That changes nothing
            in exact arithmetic; in floating point it stops CG from finding large eigenvalues repeatedly.
        first: a direction to search before any other; needs `remember`.
        stall: also stop once k times the recent gain per iteration is below this fraction of the total gain.
        patience: the fewest iterations that count as recent. A stalled solve has at least twice as many.
    """
    cap = min(cap, len(b) + 1) if remember else cap
    slots = min(cap, max(2, BASIS_ELEMENTS // len(b))) if remember else 1
    directions, images = b.new_empty(slots, len(b)), b.new_empty(slots, len(b))
    x, residual, gains, kept = torch.zeros_like(b), b.clone(), [0.0], 0
    for k in range(1, cap + 1):
        guessing = k == 1 and first is not None
        p = first if k == 1 and first is not None else precondition(residual) if precondition else residual
        if kept:
            p = torch.addmv(p, directions[:kept].T, images[:kept] @ p, alpha=-1)
        # At unit length, since pᵀA p under- or overflows float32 long before the loss does.
        p = p / torch.linalg.vector_norm(p, math.inf).clamp_min_(torch.finfo(p.dtype).tiny)
        q = product(p)
        pq, pr = p @ q, p @ residual
        after = torch.addcmul(residual, q, pr / pq, value=-1)
        curvature, slope, left = ranks.numbers(pq, pr, torch.linalg.vector_norm(after))
        if not math.isfinite(curvature):
            return Solution(x, directions[:kept], images[:kept], k, "not finite")
        if curvature <= 0:
            if guessing:
                continue
            if not slope:  # nothing is left but rounding, and p may be 0
                return Solution(x, directions[:kept], images[:kept], k, "tolerance")
            # Downhill along p, as far as the same curvature with the other sign would allow.
            (square,) = ranks.numbers(p @ p)
            x.add_(p, alpha=slope / (-curvature or square))
            return Solution(x, directions[:kept], images[:kept], k, "negative curvature", curvature / square)
        x.add_(p, alpha=slope / curvature)
        residual, kept = after, min(kept + 1, slots)
        torch.mul(p, curvature**-0.5, out=directions[kept - 1])
        torch.mul(q, curvature**-0.5, out=images[kept - 1])
        if left <= tolerance:
            return Solution(x, directions[:kept], images[:kept], k, "tolerance")
        gains.append(gains[-1] + slope * slope / curvature)
        window = max(patience, k // 5)
        if k >= 2 * patience and k * (gains[-1] - gains[-1 - window]) < stall * window * gains[-1]:
            return Solution(x, directions[:kept], images[:kept], k, "stalled")
    return Solution(x, directions[:kept], images[:kept], cap, "iteration cap")


def shifted(solution: Solution, b: Tensor, shift: float) -> Solution:
    """The minimiser for A + shift within the same directions, which takes no products."""
    directions = solution.directions
    gram = wide(directions @ directions.T).mul_(shift)
    gram.diagonal().add_(1)
    lower = torch.linalg.cholesky_ex(gram).L
    change = torch.linalg.solve_triangular(lower, torch.ones_like(lower[0]).diag(), upper=False).to(b)
    directions, images = change @ directions, change @ solution.images.add(directions, alpha=shift)
    return solution._replace(step=(directions @ b) @ directions, directions=directions, images=images)


def recycle(directions: Tensor, images: Tensor, base: Operator | None) -> Operator:
    """A preconditioner from earlier solves: the L-BFGS update of `base` (Morales and Nocedal, 2000).

    The rows are directions p and their images A p with pᵀA p > 0, the oldest first.
    """
    upper = (directions @ images.T).triu_()
    slopes = upper.diagonal()
    inverse = torch.linalg.solve_triangular(upper, torch.ones_like(slopes).diag(), upper=True)
    scale = 1 if base else (slopes / images.square().sum(1)).median()

    def apply(vector: Tensor) -> Tensor:
        a = inverse @ (directions @ vector)
        rest = vector - a @ images
        rest = base(rest) if base else scale * rest
        return rest + ((slopes * a - images @ rest) @ inverse) @ directions

    return apply
