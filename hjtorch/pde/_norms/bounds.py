"""The results that weights and a control prove, in plain torch. csrc/hopf/solve.cpp has the same formulas."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._inputs.norm_forms import NormForm
from hjtorch._inputs.points import describe
from hjtorch.pde._hopf.flow import RELATIVE_TOLERANCE
from hjtorch.pde._hopf.problem import EPS
from hjtorch.pde._norms.forms import DUAL_ORDER, floor, level, phi, times, transposed_times

# (initial, hamiltonian, z, t) -> weights of dual norm at most 1, and a control
Method = Callable[[NormForm, NormForm, Tensor, Tensor], tuple[Tensor, Tensor]]


def table(
    method: Method, initial: NormForm, hamiltonian: NormForm, x: Tensor, t: Tensor, tolerance: float | None
) -> Tensor:
    """For x [B, n] and t [B, 1]: the value, gap, momentum, time derivative, foot, weights and control."""
    a, m, drift, sign = initial.matrix, hamiltonian.matrix, hamiltonian.slope, hamiltonian.sign
    start = x - initial.center - t * drift
    w, u = method(initial, hamiltonian, z := times(a, start), t)

    def total(terms: Tensor) -> Tensor:
        return terms.sum(1, keepdim=True)

    def price_of(p: Tensor, matrix: Tensor = m) -> Tensor:
        return vector_norm(times(matrix, p), hamiltonian.order, 1, True)

    # The lower bound, with the weights at their best length.
    terms = (w * (z - torch.where(w > 0, initial.upper, initial.lower))).where(w != 0, 0)
    if initial.order == math.inf:
        unused = 1 - total(w.abs())
        terms = torch.cat(
            [terms, (unused * floor(initial).nan_to_num(0, 0, 0)).where(unused > 64 * EPS, 0)], 1
        )
    height, price = total(terms), price_of(transposed_times(a, w))
    factor = torch.ones_like(t)
    if initial.squared:
        factor = (
            height / (1 + sign * t * price**2) if hamiltonian.squared else height - sign * t * price
        ).relu()
    w, price = factor * w, factor * price
    lower = factor * height - sign * t * phi(hamiltonian, price) - initial.squared * factor**2 / 2

    # The other bound, at the foot. For a concave H it is a lower one too, and the two agree at the answer.
    size = vector_norm(u, DUAL_ORDER[hamiltonian.order], 1, True)
    u = u if hamiltonian.squared else u * (t / size).nan_to_num(1).clamp_max(1)
    cost = (size**2 / (2 * t)).where(size > 0, 0) * hamiltonian.squared
    move = transposed_times(m, u)
    reached = phi(initial, level(initial, y := times(a, start - move)))

    precision = EPS * (8 + (x.shape[1] + len(m) + len(a)) / 8)
    sizes, lengths = transposed_times(a.abs(), w.abs()), start.abs() + 2 * t * drift.abs()
    rounding = t * (phi(hamiltonian, price + precision * price_of(sizes, m.abs())) - phi(hamiltonian, price))
    slack = precision * times(a.abs(), lengths + transposed_times(m.abs(), u.abs()))
    rounding += phi(initial, level(initial, y, slack)) - reached
    large = (
        factor * total(terms.abs())
        + total(sizes * lengths)
        + t * phi(hamiltonian, price)
        + reached.abs()
        + cost
    )
    rounding += precision * (large + initial.radius.abs() + t * hamiltonian.radius.abs())

    p = transposed_times(a, w)
    value, gap = lower - initial.radius + t * hamiltonian.radius, (reached + sign * cost - lower).abs()
    fall = (phi(initial, level(initial, z)) - lower).abs()
    allowed = tolerance or RELATIVE_TOLERANCE * (total(p * move).abs() + 1e-3 * fall)
    if (wide := ~(gap <= (32 * rounding).clamp_min(allowed))).any():
        raise ArithmeticError(f"The search did not close the gap at {describe(x[wide[:, 0]][0])}.")
    rate = hamiltonian.radius - sign * phi(hamiltonian, price) - total(drift * p)
    return torch.cat([value, gap + rounding, p, rate, x - t * drift - move, w, u], 1)
