"""Diagonal gains in plain torch. csrc/hopf/diagonal.h follows the same paths with fewer steps.

Take signs out, so that each coordinate has an excess e_i >= 0 and a gain g_i >= 0. The controls that lower
the level most for their size lie on a path with one parameter: a common level for the largest excess, a
common radius for a cube of controls, and otherwise a multiplier. Along it the control grows, and the size
that the Hamiltonian calls for does not. Bisection finds where the two meet, and mixing its two ends takes in
any jump.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._inputs.norm_forms import NormForm
from hjtorch.pde._hopf.problem import EPS
from hjtorch.pde._norms.forms import DUAL_ORDER, floor, gains_of


def bisect(is_past: Callable[[Tensor], Tensor], early: Tensor, late: Tensor) -> tuple[Tensor, Tensor]:
    """Neighbouring float64 numbers between which `is_past` turns true. It halves their bit patterns."""

    def ordered(bits: Tensor) -> Tensor:
        return bits ^ ((bits >> 63) & (2**63 - 1))

    a, b = (ordered(end.contiguous().view(torch.int64)) for end in (early, late))
    for _ in range(64):
        middle = (a >> 1) + (b >> 1) + (a & b & 1)
        past = is_past(ordered(middle).view(torch.float64))
        a, b = a.where(past, middle), middle.where(past, b)
    return ordered(a).view(torch.float64), ordered(b).view(torch.float64)


def unit(vectors: Tensor, order: float) -> Tensor:
    """Rows scaled to the norm 1, or left at 0."""
    vectors = vectors / vectors.abs().amax(1, keepdim=True).clamp_min(1e-300)
    return vectors / vector_norm(vectors, order, 1, True).clamp_min(1)


def solve(initial: NormForm, hamiltonian: NormForm, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [B, n] of dual norm at most 1, and the control [B, n], for z [B, n] and t [B, 1]."""
    gains, above, below = gains_of(initial, hamiltonian), z - initial.upper, initial.lower - z
    path = _Path(initial, hamiltonian, gains.abs(), torch.maximum(above, below).clamp_min(-1e200), t)
    early, late = bisect(lambda position: path.at(position)[2] >= 0, path.first, path.last)
    # If the control is still too small where it comes to rest, only the weights are left to change.
    never_moves = path.first == path.last
    rests = (path.at(late)[2] < 0) | never_moves
    (w, u, short), (w_late, u_late, long) = (
        path.at(late.where(rests, early), never_moves),
        path.at(path.end.where(rests, late), rests),
    )
    share = (short / (short - long)).nan_to_num(0).clamp(0, 1).where(long > 0, 1).where(short < 0, 0)
    size = vector_norm(u, DUAL_ORDER[hamiltonian.order], 1, True)
    u = u * (1 - short.relu() / size.clamp_min(1e-300))
    sides = torch.where(above >= below, 1, -1)
    return sides * w.lerp(w_late, share), sides * gains.sign() * u.lerp(u_late, share)


class _Path:
    """The path of each point runs from `first` to `last`, and comes to rest at `end`."""

    def __init__(
        self, initial: NormForm, hamiltonian: NormForm, gains: Tensor, excess: Tensor, t: Tensor
    ) -> None:
        self.initial, self.hamiltonian, self.gains, self.excess, self.t = (
            initial,
            hamiltonian,
            gains,
            excess,
            t,
        )
        self.inverse, stuck = gains.reciprocal().where(gains > 0, 0), gains == 0
        top, most = excess.amax(1, keepdim=True), gains.amax()
        # The weights of the coordinates that no control moves.
        self.stuck = stuck * (excess if initial.order == 2 else excess.sign())
        if initial.order == math.inf:
            highest = excess.masked_fill(~stuck, -math.inf).amax(1, keepdim=True)
            self.stuck = (stuck & (excess == highest) & (highest > floor(initial))).double()
            least = highest.maximum(floor(initial))
            lowest = top - 2 * t * most ** (1 + hamiltonian.squared) - 4 * EPS * top.abs() - 1e-90
            self.first, self.last = top.maximum(least), least if initial.squared else least.maximum(lowest)
            self.end = self.last
        elif hamiltonian.order == 1:
            self.end = (excess * self.inverse).amax(1, keepdim=True)
            self.first, self.last = torch.zeros_like(top), self.end * (1 - EPS)
        else:
            if hamiltonian.order == math.inf:
                self.first = (
                    (excess * gains).amax(1, keepdim=True) if initial.order == 2 else most.expand_as(top)
                )
            else:
                self.first = 1e40 * most**2 / top.where((top > 0) & (initial.order == 1), 1)
            self.last, self.end = (
                self.first * (1e-80 if hamiltonian.order == 2 else 1e-40),
                torch.zeros_like(top),
            )

    def at(self, position: Tensor, rests: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the control, and how far its size [B, 1] exceeds what the Hamiltonian calls for."""
        initial, hamiltonian = self.initial, self.hamiltonian
        u, w = self._control_and_weights(position)
        if initial.order != math.inf:
            w = w + self.stuck
        elif rests is not None:
            w = self.stuck.where(rests, w)
        level = vector_norm(w if initial.order == 2 else self.excess - self.gains * u, initial.order, 1, True)
        w = w if initial.order == 1 else unit(w, DUAL_ORDER[initial.order])
        wanted = self.t
        if hamiltonian.squared:
            wanted = wanted * vector_norm(self.gains * w, hamiltonian.order, 1, True)
            wanted = (
                wanted * (position if initial.order == math.inf else level) if initial.squared else wanted
            )
        return w, u, vector_norm(u, DUAL_ORDER[hamiltonian.order], 1, True) - wanted

    def _control_and_weights(self, at: Tensor) -> tuple[Tensor, Tensor]:
        e, g, inverse, order, other = (
            self.excess,
            self.gains,
            self.inverse,
            self.initial.order,
            self.hamiltonian.order,
        )
        if order == math.inf:
            u, started = (e - at).relu() * inverse, (e >= at) * inverse
            pull = u + started * 1e-30 * torch.maximum(
                self.first.abs(), self.last.abs()
            )  # for a direction at u = 0
            if other == 1:
                return u, pull * (pull == pull.amax(1, keepdim=True))
            return u, pull * inverse if other == 2 else started
        if other == 1:
            left = (e * inverse - at).relu()
            return (e * inverse).minimum(at), g * left if order == 2 else left.sign()
        if order == 2 and other == 2:
            ratio = at * inverse**2
            return e * inverse / (1 + ratio), e * ratio / (1 + ratio)
        if order == 2:
            left = e.minimum(at * inverse)
            return (e - left) * inverse, left
        if other == 2:
            return torch.fmin(g / at, e * inverse), (at * e * inverse**2).clamp_max(1)
        return e * inverse * (g > at), e.sign() * (at * inverse).clamp_max(1)
