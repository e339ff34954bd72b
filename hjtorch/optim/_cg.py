"""Preconditioned conjugate gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._ranks import Ranks
from hjtorch.optim._report import CGExit
from hjtorch.optim._space import Operator


class Solution(NamedTuple):
    step: Tensor
    iterations: int
    exit: CGExit


def conjugate_gradients(
    product: Operator, b: Tensor, precondition: Operator | None, tolerance: float, cap: int, ranks: Ranks
) -> Solution:
    x, r = torch.zeros_like(b), b
    p = z = precondition(r) if precondition else r
    rz = r @ z
    for i in range(1, cap + 1):
        q = product(p)
        pq = p @ q
        alpha = rz / pq
        r = r - alpha * q
        curvature, residual = ranks.numbers(pq, r.norm())
        if not curvature > 0:
            return Solution(x if i > 1 else p, i, "negative curvature")
        x = x + alpha * p
        if residual <= tolerance:
            return Solution(x, i, "tolerance")
        z = precondition(r) if precondition else r
        rz, old = r @ z, rz
        p = z + rz / old * p
    return Solution(x, cap, "iteration cap")
