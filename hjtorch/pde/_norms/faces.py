"""Derivatives for a pair of norms, from the equations of optimality on the faces where the answer lies.

The weights are a subgradient of J's norm at the residual y = z - G u, and the control is one of t H's at
q = G^T w. On a face of a norm, each coordinate of such a pair satisfies alpha y + beta w = gamma, with
coefficients that depend on the level alone, and one more equation gives the level.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._inputs.norm_forms import NormForm
from hjtorch.pde._hopf.flow import Quantity
from hjtorch.pde._hopf.implicit import root
from hjtorch.pde._norms.forms import DUAL_ORDER, floor, gains_of, level, phi, times, transposed_times

# Numbers that differ by this share of their terms count as equal.
_TIE = 1e-10


class Problem(NamedTuple):
    initial: NormForm
    hamiltonian: NormForm
    x: Tensor  # [B, n]
    times: Tensor  # [B, 1]

    def start(self) -> Tensor:
        return self.x - self.initial.center - self.times * self.hamiltonian.slope


class Face:
    """The face on which y [B, m] and a subgradient w of `scale` phi(level) lie. `terms` bound y's sums."""

    def __init__(self, form: NormForm, y: Tensor, w: Tensor, scale: Tensor, terms: Tensor | None) -> None:
        self.order, self.squared = form.order, form.squared
        self.signs = torch.where(
            w == 0, torch.where(y - form.upper >= form.lower - y, 1, -1), (w * scale).sign()
        )
        self.signs = self.signs.where(self.signs != 0, 1)
        self.level = level(form, y)
        excess, total = torch.maximum(y - form.upper, form.lower - y), self._total(self.level, scale).abs()
        # Without terms, only the weights show a tie.
        noise = torch.full_like(y, -math.inf) if terms is None else _TIE * terms
        self.lowest = vector_norm(w, DUAL_ORDER[form.order], 1, True) < (1 - 10 * _TIE) * total
        self.lowest |= (excess <= floor(form) + noise).all(1, keepdim=True)
        if form.order == math.inf:
            self.lowest &= floor(form) > -math.inf
            self.tied = (w.abs() > _TIE * total) | (excess >= self.level - noise)
            self.tied |= self.lowest & ((form.lower - form.upper) / 2 == floor(form))
        elif form.order == 1:
            self.tied = (w.abs() < (1 - 10 * _TIE) * total) | (excess <= noise)
        else:
            self.lowest &= not form.squared
            self.tied, self.level = torch.ones_like(y, dtype=torch.bool), phi(form, self.level)

    def _total(self, level: Tensor, scale: Tensor) -> Tensor:
        """The dual norm of the subgradient."""
        return scale * level if self.squared else scale

    def energy(self, level: Tensor) -> Tensor:
        """phi of the norm. For a squared 2-norm the unknown level is that already, to be smooth at 0."""
        return level.square() / 2 if self.squared and self.order != 2 else level

    def bounds(self, form: NormForm) -> Tensor:
        """The bound from which each row is measured."""
        bounds = torch.where(self.signs > 0, form.upper, form.lower)
        return bounds.where(bounds.isfinite(), 0)

    def equations(self, level: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """alpha, beta and gamma, for y less its `bounds`."""
        if self.order == 2:
            beta = -torch.ones_like(level) if self.squared else -level
            return scale.where(~self.lowest, 1), beta.where(~self.lowest, 0), torch.zeros_like(level)
        alpha = self.tied.to(level)
        gamma = alpha * level if self.order == math.inf else (alpha - 1) * self._total(level, scale)
        return alpha, alpha - 1, self.signs * gamma

    def residual(self, y: Tensor, w: Tensor, level: Tensor, scale: Tensor) -> Tensor:
        alpha, beta, gamma = self.equations(level, scale)
        return alpha * y + beta * w - gamma

    def closure(self, form: NormForm, y: Tensor, w: Tensor, level: Tensor, scale: Tensor) -> Tensor:
        """The residual [B, 1] of the equation for the level."""
        if self.order == math.inf:
            missing = (self.signs * w).sum(1, keepdim=True) - self._total(level, scale)
            return torch.where(self.lowest, level - floor(form).nan_to_num(0, 0, 0), missing)
        if self.order == 1:
            return level - (self.signs * y * ~self.tied).sum(1, keepdim=True)
        squares = y.square().sum(1, keepdim=True)
        return level - (squares / 2 if self.squared else squares.where(~self.lowest, 1).sqrt())


def model(quantity: Quantity, direct: Problem, implicit: Problem | None, w: Tensor, u: Tensor) -> Tensor:
    """A tensor with the derivatives of the quantity, as `recomputed` asks, from the answer (w, u)."""
    with torch.no_grad():
        near = _Diagonal(direct, w, u) if gains_of(*direct[:2]).ndim == 1 else _Full(direct, w, u)
    price = near.control.level
    if moving := implicit if quantity == "value" else direct:
        unknowns = root(
            lambda unknowns, *data: near.residual(_rebuilt(moving, data), unknowns),
            near.unknowns,
            *_flat(moving),
        )
        w, u, price = near.answer(moving, unknowns)
    initial, hamiltonian, x, t = direct
    p, move = transposed_times(initial.matrix, w), transposed_times(hamiltonian.matrix, u)
    energy = hamiltonian.sign * near.control.energy(price) - hamiltonian.radius
    if quantity == "momentum":
        return p
    if quantity == "foot":
        return x - t * hamiltonian.slope - move
    if quantity == "rates":
        return -energy - p @ hamiltonian.slope[:, None]
    # The Lagrangian. Weight that no row holds is shared by the two bounds of the narrowest one.
    value = (p * (direct.start() - move)).sum(1) - (w * near.rows.bounds(initial)).sum(1)
    if initial.order == math.inf and not initial.squared:
        value = value + near.rows.lowest[:, 0] * (1 - (near.rows.signs * w).sum(1)) * floor(
            initial
        ).nan_to_num(0, 0, 0)
    return value - initial.radius - (t * energy)[:, 0]


def _flat(problem: Problem) -> tuple[Tensor, ...]:
    return *problem.initial[3:], *problem.hamiltonian[3:], problem.x, problem.times


def _rebuilt(like: Problem, data: tuple[Tensor, ...]) -> Problem:
    return Problem(
        NormForm(*like.initial[:3], *data[:6]), NormForm(*like.hamiltonian[:3], *data[6:12]), *data[12:]
    )


class _Near:
    """The equations of optimality near an answer, in a few `unknowns` [B, N]. Two are the levels."""

    unknowns: Tensor

    def __init__(self, problem: Problem, w: Tensor, u: Tensor) -> None:
        initial, hamiltonian, _, t = problem
        a, m, start = initial.matrix, hamiltonian.matrix, problem.start()
        y, q = times(a, start - transposed_times(m, u)), times(m, transposed_times(a, w))
        y_terms = times(a.abs(), start.abs() + transposed_times(m.abs(), u.abs()))
        q_terms = times(m.abs(), transposed_times(a.abs(), w.abs()))
        ties = hamiltonian.sign > 0  # The maximum of a convex function does not stay on a tie.
        self.rows = Face(initial, y, w, torch.ones_like(t), y_terms if ties else None)
        self.control = Face(hamiltonian, q, u, hamiltonian.sign * t, q_terms if ties else None)
        self.w, self.u = w, u

    def z(self, problem: Problem) -> Tensor:
        return times(problem.initial.matrix, problem.start()) - self.rows.bounds(problem.initial)

    def answer(self, problem: Problem, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the control, and the level of the Hamiltonian."""
        raise NotImplementedError

    def condensed(self, problem: Problem, rows: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        """Of the residuals of all coordinates, those that `answer` does not make 0 by itself."""
        raise NotImplementedError

    def residual(self, problem: Problem, unknowns: Tensor) -> Tensor:
        initial, hamiltonian, _, t = problem
        w, u, price = self.answer(problem, unknowns)
        y = self.z(problem) - times(initial.matrix, transposed_times(hamiltonian.matrix, u))
        q = times(hamiltonian.matrix, transposed_times(initial.matrix, w))
        first, second = (y, w, unknowns[:, :1], torch.ones_like(t)), (q, u, price, hamiltonian.sign * t)
        closures = self.rows.closure(initial, *first), self.control.closure(hamiltonian, *second)
        return torch.cat(
            [*closures, *self.condensed(problem, self.rows.residual(*first), self.control.residual(*second))],
            1,
        )

    def equations(self, problem: Problem, unknowns: Tensor) -> tuple[Tensor, ...]:
        scale = problem.hamiltonian.sign * problem.times
        return *self.rows.equations(unknowns[:, :1], torch.ones_like(scale)), *self.control.equations(
            unknowns[:, 1:2], scale
        )


class _Diagonal(_Near):
    """Given the levels, each coordinate has two equations of its own. Where they leave its weight or its
    control free, that changes by a share which all such coordinates have in common. The largest free weight
    has its own share, since a squared 1-norm in H can hold two rows at a tie."""

    def __init__(self, problem: Problem, w: Tensor, u: Tensor) -> None:
        super().__init__(problem, w, u)
        self.unknowns = torch.cat([self.rows.level, self.control.level, w.new_ones(len(w), 3)], 1)
        alpha, beta, _, alpha_h, beta_h, _ = self.equations(problem, self.unknowns)
        gains, z = gains_of(*problem[:2]), self.z(problem)
        self.free_weight, self.free_control = (
            (beta == 0) & (alpha_h * gains == 0),
            (beta_h == 0) & (alpha * gains == 0),
        )
        largest = (w.abs() * self.free_weight).argmax(1, keepdim=True)
        self.largest = torch.zeros_like(self.free_weight).scatter_(1, largest, True)
        self.control_per_z = (u / z).where(z != 0, 0)

    def answer(self, problem: Problem, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        alpha, beta, gamma, alpha_h, beta_h, gamma_h = self.equations(problem, unknowns)
        g, z, fixed, fixed_h = gains_of(*problem[:2]), self.z(problem), ~self.free_weight, ~self.free_control
        gamma = gamma.where(fixed, -self.w * unknowns[:, 2:3].where(self.largest, unknowns[:, 3:4]))
        gamma_h = gamma_h.where(fixed_h, -self.control_per_z * z * unknowns[:, 4:])
        alpha, beta, alpha_h, beta_h = (
            alpha * fixed,
            beta.where(fixed, -1),
            alpha_h * fixed_h,
            beta_h.where(fixed_h, -1),
        )
        rest, determinant = gamma - alpha * z, beta * beta_h + alpha * alpha_h * g * g
        w, u = rest * beta_h + alpha * g * gamma_h, beta * gamma_h - alpha_h * g * rest
        return w / determinant, u / determinant, unknowns[:, 1:2]

    def condensed(self, problem: Problem, rows: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        rows, controls = rows * self.w * self.free_weight, controls * self.u * self.free_control
        return torch.stack([(rows * part).sum(1) for part in (self.largest, ~self.largest)], 1), controls.sum(
            1, keepdim=True
        )


class _Full(_Near):
    """The weights and the controls of tied coordinates are unknowns, and the levels give the others.

    A control in a 2-norm lies in the span of the gains' rows. If those are fewer, it is written in them.
    """

    def __init__(self, problem: Problem, w: Tensor, u: Tensor) -> None:
        super().__init__(problem, w, u)
        self.places = [
            tied.byte().topk(int(tied.sum(1).max()), 1).indices
            for tied in (self.rows.tied, self.control.tied)
        ]
        self.in_rows = problem.hamiltonian.order == 2 and u.shape[1] > w.shape[1]
        control = (
            u @ torch.linalg.pinv(gains_of(*problem[:2])) if self.in_rows else u.gather(1, self.places[1])
        )
        self.unknowns = torch.cat(
            [self.rows.level, self.control.level, w.gather(1, self.places[0]), control], 1
        )

    def answer(self, problem: Problem, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, _, gamma, _, _, gamma_h = self.equations(problem, unknowns)
        weights, control = unknowns[:, 2:].tensor_split([self.places[0].shape[1]], 1)
        w = torch.zeros_like(self.w).scatter(1, self.places[0], weights).where(self.rows.tied, -gamma)
        if self.in_rows:
            return w, control @ gains_of(*problem[:2]), unknowns[:, 1:2]
        u = torch.zeros_like(self.u).scatter(1, self.places[1], control).where(self.control.tied, -gamma_h)
        return w, u, unknowns[:, 1:2]

    def condensed(self, problem: Problem, rows: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        rows = (rows * self.rows.tied).gather(1, self.places[0])
        if self.in_rows:
            return rows, controls @ gains_of(*problem[:2]).T
        return rows, (controls * self.control.tied).gather(1, self.places[1])
